"""A transformers config, fitted to a task and built on meta."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from colo.data import Corpus
from colo.data.tokenizer import Pretrained
from colo.errors import ColoError
from colo.models import sampling
from colo.models.built import BuiltModel
from colo.models.files import WeightFiles
from colo.models.skeleton import Blueprint
from colo.models.weights import Weights
from colo.tasks import Task

_AUTO_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "text_classification": "AutoModelForSequenceClassification",
    "image_classification": "AutoModelForImageClassification",
}
_INCIDENTAL = {"_name_or_path", "transformers_version", "dtype", "architectures", "use_cache"}


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would otherwise repeat its progress bars and advice on every rank."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


class BuiltTransformer(BuiltModel):
    def __init__(
        self,
        config: Any,
        task: Task,
        corpus: Corpus | None,
        seed: int,
        files: WeightFiles | None = None,
        folder: Path | None = None,
        trust_remote_code: bool = False,
        known_ties: dict[tuple[str, str], bool] | None = None,
    ) -> None:
        self._folder, self._files = folder, files
        self._blueprint = Blueprint(_auto_class(config, task), _fit(config, task, corpus), trust_remote_code, seed)
        try:
            module = self._blueprint.build()
        except (ValueError, AssertionError, ImportError) as error:
            raise ColoError(f"This {config.model_type} model cannot be built: {error} Check its config.") from None
        if task.name == "causal_lm" and getattr(module, "loss_type", "") is None:
            # transformers falls back on this anyway, with a warning from every rank.
            module.loss_type = "ForCausalLM"
        weights = Weights(module, self._blueprint, files, task.classifies, known_ties)
        super().__init__(module, weights, task, corpus)
        _check_positions(module, corpus)
        self._class = type(module)
        self._config = copy.deepcopy(module.config)
        self._notices += weights.notices
        settings = _without_incidentals(module.config.to_diff_dict())
        self._fingerprint |= {"config": settings}

    def fingerprint(self) -> dict[str, Any]:
        # Only on request, since the digest samples every file, and the ranks have no use for it.
        return super().fingerprint() | {"checkpoint": self._files.digest() if self._files else None}

    def _rebuild(self) -> nn.Module:
        return self._blueprint.build()

    def _save_config(self, folder: Path) -> None:
        from transformers import GenerationConfig
        from transformers.dynamic_module_utils import custom_object_save

        config = copy.deepcopy(self._config)
        config.architectures, config.dtype = [self._class.__name__], torch.float32
        _set_use_cache(config, True)
        tokenizer = self.corpus.encoding.tokenizer if self.corpus else None
        ids: dict[str, int | None] = {}
        if tokenizer and self.corpus and self.corpus.encoding.kind != "ids" and not isinstance(tokenizer, Pretrained):
            # The config's own special ids mean nothing to bytes or chars.
            ids = {"eos_token_id": tokenizer.eos_id} if self._class.can_generate() else {}
            config.update(ids)
        with _quiet():
            if self._class.is_remote_code():
                custom_object_save(self._class, folder)
                # The code is now beside the config, and no longer in the repository that a name may start with.
                config.auto_map = {auto: name.rpartition("--")[2] for auto, name in config.auto_map.items()}
            config.save_pretrained(folder)
            if self._class.can_generate():
                if self._folder and (self._folder / "generation_config.json").is_file():
                    generation = GenerationConfig.from_pretrained(self._folder)
                else:
                    generation = GenerationConfig.from_model_config(config)
                generation.update(**ids)
                # save_pretrained refuses settings that many published models have, such as an unused temperature.
                generation.to_json_file(folder / "generation_config.json")

    def _sample(self, folder: Path, corpus: Corpus, seed: int) -> str | None:
        if not self._class.can_generate():
            return None
        with _quiet():
            return sampling.generate(self._class.from_pretrained(folder, dtype=torch.float32), corpus, seed)


def _without_incidentals(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _without_incidentals(value) for key, value in settings.items() if key not in _INCIDENTAL}


def _auto_class(config: Any, task: Task) -> Any:
    import transformers

    def suits(name: str) -> bool:
        auto = _AUTO_CLASSES[name]
        if auto in (getattr(config, "auto_map", None) or {}):
            return True
        if name == "causal_lm" and (config.is_encoder_decoder or not getattr(config, "is_decoder", True)):
            # These have a causal class too, but it would see the token that it is to predict.
            encodes = type(config) in transformers.AutoModelForMaskedLM._model_mapping
            if config.is_encoder_decoder or encodes:
                return False
        return type(config) in getattr(transformers, auto)._model_mapping

    if task.name not in _AUTO_CLASSES:
        raise ColoError(f"transformers has no model for the task {task.name}. Use model=custom.")
    if not suits(task.name):
        others = " or ".join(f"task={name}" for name in _AUTO_CLASSES if suits(name)) or "model=custom"
        raise ColoError(f"A {config.model_type} model cannot do task={task.name}. Use {others}.")
    return getattr(transformers, _AUTO_CLASSES[task.name])


def _set_use_cache(config: Any, value: bool) -> None:
    for each in (config, *(getattr(config, key, None) for key in config.sub_configs)):
        if each is not None and hasattr(each, "use_cache"):
            each.use_cache = value


def _fit(config: Any, task: Task, corpus: Corpus | None) -> Any:
    config = copy.deepcopy(config)
    _set_use_cache(config, False)
    config.return_dict = True
    pad_id = corpus.encoding.pad_id if corpus else None
    text = config.get_text_config()
    # A decoder classifies by its last token that is not padding, and an encoder-decoder pads its shifted labels.
    if task.name in ("text_classification", "seq2seq"):
        current = getattr(text, "pad_token_id", None)
        text.pad_token_id = next(each for each in (pad_id, current, 0) if each is not None)
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = text.pad_token_id
    if task.classifies:
        if corpus and corpus.label_names:
            config.id2label = dict(enumerate(corpus.label_names))
            config.label2id = {name: number for number, name in enumerate(corpus.label_names)}
        if config.num_labels > 1:
            config.problem_type = "single_label_classification"
    return config


def _check_positions(module: nn.Module, corpus: Corpus | None) -> None:
    """RoBERTa's kin count positions from after the padding id, so they have fewer than their config says."""
    for name, table in module.named_modules():
        if corpus and name.endswith("position_embeddings") and isinstance(table, nn.Embedding) and table.padding_idx:
            usable = table.num_embeddings - table.padding_idx - 1
            if corpus.seq_len > usable:
                raise ColoError(
                    f"Rows of {corpus.seq_len} tokens are more than the model's {usable} positions. "
                    f"Use data.seq_len={usable} or less."
                )
