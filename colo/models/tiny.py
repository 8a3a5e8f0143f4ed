"""A small model that needs no download."""

from dataclasses import dataclass
from typing import Any

from colo.data import Corpus
from colo.errors import ColoError
from colo.models.built import BuiltModel, ModelSource
from colo.models.transformer import BuiltTransformer, Origin
from colo.tasks import Task
from colo.tasks.base import ModelLimits

_IMAGE_SIDE, _PATCHES_A_SIDE = 32, 8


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
            if (value := getattr(self, key)) is not None and value < 1:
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
        return BuiltTransformer(self._config(task, corpus), task, corpus, seed, Origin())

    def _config(self, task: Task, corpus: Corpus | None) -> Any:
        import transformers

        inner = self.intermediate_size or 3 * self.hidden_size
        sizes: dict[str, Any] = {
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "intermediate_size": inner,
        }
        dropouts: dict[str, Any] = {"hidden_dropout_prob": self.dropout, "attention_probs_dropout_prob": self.dropout}
        if task.name == "image_classification":
            image = corpus.encoding.image if corpus else None
            side = image.shape[1] if image else getattr(task, "image_size", None) or _IMAGE_SIDE
            patch = max(1, side // _PATCHES_A_SIDE)
            return transformers.ViTConfig(**sizes, **dropouts, image_size=side, patch_size=patch)

        tokenizer = corpus.encoding.tokenizer if corpus else None
        needed = max(tokenizer.vocab_size if tokenizer else 256, corpus.largest_id + 1 if corpus else 0)
        vocabulary: dict[str, Any] = {
            "vocab_size": self.vocab_size or needed,
            "tie_word_embeddings": self.tie_embeddings,
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_id if tokenizer else None,
            "pad_token_id": None,
        }
        positions = max(corpus.seq_len if corpus else 0, 2048)
        if task.name == "masked_lm":
            return transformers.BertConfig(**sizes, **dropouts, **vocabulary, max_position_embeddings=positions)
        if task.name == "seq2seq":
            if not self.tie_embeddings:
                raise ColoError("transformers always ties a T5's embeddings. Leave model.tie_embeddings=true.")
            return transformers.T5Config(
                **vocabulary,
                d_model=self.hidden_size,
                d_kv=self.hidden_size // self.heads,
                d_ff=inner,
                num_layers=self.layers,
                num_heads=self.heads,
                dropout_rate=self.dropout,
            )
        return transformers.LlamaConfig(
            **sizes,
            **vocabulary,
            num_key_value_heads=self.kv_heads or self.heads,
            max_position_embeddings=positions,
            attention_dropout=self.dropout,
        )
