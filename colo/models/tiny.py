"""A small model that needs no download."""

from dataclasses import dataclass
from typing import Any

from colo.data import Corpus
from colo.errors import ColoError
from colo.models.built import BuiltModel, ModelSource
from colo.models.transformer import BuiltTransformer, ModelOrigin
from colo.tasks import ImageClassification, Task
from colo.tasks.base import ModelLimits

_IMAGE_SIDE = 32
_PATCHES_A_SIDE = 8
_LEAST_POSITIONS = 2048


@dataclass(frozen=True)
class Tiny(ModelSource):
    """A Llama; or for the tasks that a Llama cannot do, a BERT, a T5 or a ViT of the same size."""

    hidden_size: int = 64
    layers: int = 4
    heads: int = 4
    kv_heads: int | None = None
    intermediate_size: int | None = None
    vocab_size: int | None = None
    tie_embeddings: bool = True
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for key in ("hidden_size", "layers", "heads", "kv_heads", "intermediate_size", "vocab_size"):
            value = getattr(self, key)
            if value is not None and value < 1:
                raise ColoError(f"model.{key}={value} is not a size. Use 1 or more.")
        if self.hidden_size % (2 * self.heads):
            raise ColoError(
                f"model.hidden_size={self.hidden_size} does not give model.heads={self.heads} heads an even width. "
                f"Use a multiple of {2 * self.heads}."
            )
        if self.heads % (self.kv_heads or self.heads):
            raise ColoError(f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}.")
        if not 0 <= self.dropout < 1:
            raise ColoError(f"model.dropout={self.dropout} is not a probability. Use a number from 0 to below 1.")

    def limits(self) -> ModelLimits:
        return ModelLimits(vocab_size=self.vocab_size, image_size=(_IMAGE_SIDE, _IMAGE_SIDE))

    def build(self, task: Task, corpus: Corpus | None, seed: int) -> BuiltModel:
        return BuiltTransformer(self._config(task, corpus), task, corpus, seed, ModelOrigin())

    def _config(self, task: Task, corpus: Corpus | None) -> Any:
        """The transformers config of the family that suits the task."""
        import transformers

        if task.name == "image_classification":
            side = _image_side(task, corpus)
            patch = max(1, side // _PATCHES_A_SIDE)
            return transformers.ViTConfig(**self._sizes(), **self._encoder_dropout(), image_size=side, patch_size=patch)

        vocabulary = self._vocabulary(corpus)
        positions = max(corpus.seq_len if corpus else 0, _LEAST_POSITIONS)
        if task.name in ("masked_lm", "token_classification"):
            return transformers.BertConfig(
                **self._sizes(), **self._encoder_dropout(), **vocabulary, max_position_embeddings=positions
            )
        if task.name == "seq2seq":
            if not self.tie_embeddings:
                raise ColoError("transformers always ties a T5's embeddings. Leave model.tie_embeddings=true.")
            return transformers.T5Config(
                **vocabulary,
                d_model=self.hidden_size,
                d_kv=self.hidden_size // self.heads,
                d_ff=self._sizes()["intermediate_size"],
                num_layers=self.layers,
                num_heads=self.heads,
                dropout_rate=self.dropout,
            )
        return transformers.LlamaConfig(
            **self._sizes(),
            **vocabulary,
            num_key_value_heads=self.kv_heads or self.heads,
            max_position_embeddings=positions,
            attention_dropout=self.dropout,
        )

    def _sizes(self) -> dict[str, Any]:
        """Under the names that Llama, BERT and ViT share."""
        return {
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "intermediate_size": self.intermediate_size or 3 * self.hidden_size,
        }

    def _encoder_dropout(self) -> dict[str, Any]:
        return {"hidden_dropout_prob": self.dropout, "attention_probs_dropout_prob": self.dropout}

    def _vocabulary(self, corpus: Corpus | None) -> dict[str, Any]:
        """The settings that follow the tokenizer. Without one, there is room for bytes and for the data's ids."""
        size = 256
        eos_id = None
        if corpus is not None:
            if tokenizer := corpus.encoding.tokenizer:
                size = tokenizer.vocab_size
                eos_id = tokenizer.eos_id
            size = max(size, corpus.largest_id + 1)
        return {
            "vocab_size": self.vocab_size or size,
            "tie_word_embeddings": self.tie_embeddings,
            "bos_token_id": None,
            "eos_token_id": eos_id,
            "pad_token_id": None,
        }


def _image_side(task: Task, corpus: Corpus | None) -> int:
    """The height of the images in pixels: as they are encoded, or as they would be when planning without data."""
    if corpus and corpus.encoding.image:
        return corpus.encoding.image.shape[1]
    if isinstance(task, ImageClassification) and task.image_size:
        return task.image_size
    return _IMAGE_SIDE
