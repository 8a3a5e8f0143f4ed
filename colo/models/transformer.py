"""A transformers config, fitted to a task and built on meta."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from colo.data import Corpus
from colo.data.tokenizer import Pretrained
from colo.errors import ColoError
from colo.models import sampling
from colo.models.built import BuiltModel
from colo.models.processor import copy_processor
from colo.models.saving import PretrainedFormat, WeightFormat
from colo.models.skeleton import Blueprint
from colo.models.weights import PretrainedFiles, StartingWeights
from colo.reparam import adapter
from colo.tasks import CausalLM, Task, TextClassification
from colo.tasks.base import tokenizer_of

_AUTO_CLASSES = {
    "causal_lm": "AutoModelForCausalLM",
    "dpo": "AutoModelForCausalLM",
    "distill": "AutoModelForCausalLM",
    "masked_lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "text_classification": "AutoModelForSequenceClassification",
    "token_classification": "AutoModelForTokenClassification",
    "image_classification": "AutoModelForImageClassification",
}
# Entries of a config that may differ between two saves of one model, and so are no part of its fingerprint.
_INCIDENTAL = {"_name_or_path", "transformers_version", "dtype", "architectures", "use_cache"}


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would otherwise repeat its progress bars and advice on every rank."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@dataclass(frozen=True)
class ModelOrigin:
    """Where a config comes from. The default is a config that was made in code."""

    name: str | None = None  # a hub id or an absolute path, by which another program finds the model
    revision: str | None = None
    folder: Path | None = None  # has config.json
    pretrained: PretrainedFiles | None = None
    trust_remote_code: bool = False


class BuiltTransformer(BuiltModel):
    """A transformers model with its parameters on meta. Its export is what `save_pretrained` would write."""

    def __init__(self, config: Any, task: Task, corpus: Corpus | None, seed: int, origin: ModelOrigin) -> None:
        self._origin = origin
        auto_class = _auto_class(config, task)
        self._blueprint = Blueprint(auto_class, _fitted_config(config, task, corpus), origin.trust_remote_code, seed)
        try:
            module = self._blueprint.build()
        except (ValueError, AssertionError, ImportError) as error:
            raise ColoError(f"This {config.model_type} model cannot be built: {error} Check its config.") from None
        if isinstance(task, CausalLM) and module.loss_type is None:
            # transformers falls back on this anyway, with a warning from every rank.
            module.loss_type = "ForCausalLM"
        weights = StartingWeights(module, self._blueprint, origin.pretrained, new_head=task.classifies)
        super().__init__(module, weights, task, corpus)
        _check_positions(module, corpus)
        self._class = type(module)
        self._config = copy.deepcopy(module.config)
        # A causal model may be made of a multimodal checkpoint's text part alone, and then has that part's config.
        self._is_whole_model = type(module.config) is type(config)
        self._conversions = weights.conversions
        self._new_names = weights.new_names
        self._notices += weights.notices
        self._fingerprint["config"] = _without_incidentals(module.config.to_diff_dict())

    def fingerprint(self) -> dict[str, Any]:
        # Only on request, since the digest samples every file, and the ranks have no use for it.
        pretrained = self._origin.pretrained
        return super().fingerprint() | {"checkpoint": pretrained.files.digest() if pretrained else None}

    def save_assets(self, folder: str | Path) -> None:
        """Also carries over a multimodal model's processor."""
        super().save_assets(folder)
        trained_on_images = self.corpus is not None and self.corpus.encoding.image is not None
        # The source's processor still fits only if the run has not brought its own way to encode images or text.
        processor_fits = self._is_whole_model and not trained_on_images and not self._has_own_vocabulary()
        if self._origin.folder and processor_fits:
            copy_processor(self._origin.folder, Path(folder))

    def _weight_format(self) -> WeightFormat:
        with _quiet():
            return PretrainedFormat(self._rebuild(), self._conversions)

    def _adapter_base(self) -> adapter.AdapterBase:
        return adapter.AdapterBase(self._origin.name, self._origin.revision, tuple(self._new_names))

    def _save_adapter_assets(self, folder: Path) -> None:
        """The tokenizer and the generation settings, so that the adapter's folder can be used by itself."""
        tokenizer = self._tokenizer_to_save()
        # AutoPeftModel grows the base model's embedding to the size of this tokenizer, which must not overshoot ours.
        if tokenizer is not None and len(tokenizer) <= self._config.get_text_config().vocab_size:
            tokenizer.save_pretrained(folder)
        if (generation := folder.parent / "generation_config.json").is_file():
            shutil.copyfile(generation, folder / generation.name)

    def _rebuild(self) -> nn.Module:
        return self._blueprint.build()

    def _has_own_vocabulary(self) -> bool:
        """Whether the text is read as bytes or chars, to which the config's special ids mean nothing."""
        if self.corpus is None or self.corpus.encoding.kind == "ids":
            return False
        tokenizer = self.corpus.encoding.tokenizer
        return tokenizer is not None and not isinstance(tokenizer, Pretrained)

    def _save_config(self, folder: Path) -> None:
        """Writes config.json and generation_config.json for inference, with the key-value cache on again."""
        from transformers.dynamic_module_utils import custom_object_save

        config = copy.deepcopy(self._config)
        config.architectures = [self._class.__name__]
        config.dtype = torch.float32
        _set_use_cache(config, True)
        if self.corpus and self._has_own_vocabulary() and self._class.can_generate():
            config.eos_token_id = tokenizer_of(self.corpus.encoding).eos_id
        with _quiet():
            if self._class.is_remote_code():
                custom_object_save(self._class, folder)
                # The code is now beside the config, and no longer in the repository that a name may start with.
                config.auto_map = {auto: name.rpartition("--")[2] for auto, name in config.auto_map.items()}
            config.save_pretrained(folder)
            if self._class.can_generate():
                # save_pretrained refuses settings that many published models have, such as an unused temperature.
                self._generation_config(config).to_json_file(folder / "generation_config.json")

    def _generation_config(self, config: Any) -> Any:
        """The model's own, which also stops at each token that training has put at the end of a turn."""
        from transformers import GenerationConfig

        folder = self._origin.folder
        if folder and (folder / "generation_config.json").is_file():
            generation = GenerationConfig.from_pretrained(folder)
        else:
            generation = GenerationConfig.from_model_config(config)
        if self._has_own_vocabulary():
            generation.eos_token_id = config.eos_token_id

        stops = _as_list(generation.eos_token_id)
        learnt = self.corpus.stop_token_ids if self.corpus else ()
        new_stops = [token for token in learnt if token not in stops]
        if new_stops:
            generation.eos_token_id = stops + new_stops
            generation._from_model_config = False  # or `generate` may make it anew from config.json
        return generation

    def _sample(self, folder: Path, corpus: Corpus, seed: int) -> str | None:
        if not self._class.can_generate():
            return None
        with _quiet():
            return sampling.generate(self._class.from_pretrained(folder, dtype=torch.float32), corpus, seed)


def _as_list(ids: int | list[int] | None) -> list[int]:
    """A config's `eos_token_id` may be missing, one id or several."""
    if ids is None:
        return []
    if isinstance(ids, int):
        return [ids]
    return list(ids)


def _without_incidentals(settings: Any) -> Any:
    """A config as nested dicts, without the `_INCIDENTAL` keys at any depth."""
    if not isinstance(settings, dict):
        return settings
    return {key: _without_incidentals(value) for key, value in settings.items() if key not in _INCIDENTAL}


def _auto_class(config: Any, task: Task) -> Any:
    """The `AutoModelFor...` class for the task. A model that cannot do it is refused, with the tasks that it can."""
    import transformers

    if task.name == "custom":
        return _class_it_was_saved_as(config)
    if task.name not in _AUTO_CLASSES:
        raise ColoError(f"transformers has no model for the task {task.name}. Use model=custom.")
    if not _can_do(config, task.name):
        others = [f"task={name}" for name in _AUTO_CLASSES if _can_do(config, name)]
        advice = " or ".join(others) or "model=custom"
        raise ColoError(f"A {config.model_type} model cannot do task={task.name}. Use {advice}.")
    return getattr(transformers, _AUTO_CLASSES[task.name])


def _class_it_was_saved_as(config: Any) -> Any:
    """The `AutoModel...` class that makes the config's own architecture. With none named, a causal model if it can."""
    import transformers

    for name in sorted(name for name in dir(transformers) if name.startswith("AutoModel")):
        auto_class = getattr(transformers, name)
        if type(config) in auto_class._model_mapping:
            made = auto_class._model_mapping[type(config)]
            if getattr(made, "__name__", None) in (config.architectures or ()):
                return auto_class
    return transformers.AutoModelForCausalLM if _can_do(config, "causal_lm") else transformers.AutoModel


def _can_do(config: Any, task_name: str) -> bool:
    """Whether transformers, or the model's own code, has a class of this family for the task."""
    import transformers

    class_name = _AUTO_CLASSES[task_name]
    classes_in_its_own_code = getattr(config, "auto_map", None) or {}
    if class_name in classes_in_its_own_code:
        return True
    if class_name == "AutoModelForCausalLM":
        # These have a causal class too, but it would see the token that it is to predict.
        if config.is_encoder_decoder:
            return False
        is_decoder = getattr(config, "is_decoder", True)
        if not is_decoder and type(config) in transformers.AutoModelForMaskedLM._model_mapping:
            return False
    return type(config) in getattr(transformers, class_name)._model_mapping


def _set_use_cache(config: Any, value: bool) -> None:
    """Turns the key-value cache on or off, also in sections such as a multimodal model's `text_config`."""
    sections = [getattr(config, key, None) for key in config.sub_configs]
    for section in (config, *sections):
        if section is not None and hasattr(section, "use_cache"):
            section.use_cache = value


def _fitted_config(config: Any, task: Task, corpus: Corpus | None) -> Any:
    """A copy of the config for training: with no cache, and with the data's padding id and classes."""
    config = copy.deepcopy(config)
    _set_use_cache(config, False)
    config.return_dict = True

    text = config.get_text_config()
    # A decoder classifies by its last token that is not padding, and an encoder-decoder pads its shifted labels.
    if task.name in ("text_classification", "seq2seq"):
        if corpus and corpus.encoding.pad_id is not None:
            text.pad_token_id = corpus.encoding.pad_id
        elif getattr(text, "pad_token_id", None) is None:
            text.pad_token_id = 0
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = text.pad_token_id

    if task.classifies:
        if corpus and corpus.label_names:
            config.id2label = dict(enumerate(corpus.label_names))
            config.label2id = {name: number for number, name in enumerate(corpus.label_names)}
        kind = task.kind if isinstance(task, TextClassification) else "single_label"
        if kind == "regression":
            config.id2label, config.label2id, config.problem_type = {0: "score"}, {"score": 0}, "regression"
        elif config.num_labels > 1:
            config.problem_type = f"{kind}_classification"
    return config


def _check_positions(module: nn.Module, corpus: Corpus | None) -> None:
    """RoBERTa's kin count positions from after the padding id, so they have fewer than their config says."""
    if not corpus or corpus.encoding.kind == "custom":
        return
    for name, table in module.named_modules():
        if name.endswith("position_embeddings") and isinstance(table, nn.Embedding) and table.padding_idx:
            usable = table.num_embeddings - table.padding_idx - 1
            if corpus.seq_len > usable:
                raise ColoError(
                    f"Rows of {corpus.seq_len} tokens are more than the model's {usable} positions. "
                    f"Use data.seq_len={usable} or less."
                )
