"""Any Hugging Face model, by hub id or folder.

This file finds a model's files and reads its config. `transformer` builds the model from them. The first process to ask
downloads what is needed, and what it found is pickled to the ranks with the object.
"""

import logging
import socket
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from textwrap import shorten
from typing import Any

from colo.data import Corpus
from colo.data.tokenizer import has_tokenizer_files
from colo.errors import ColoError
from colo.models.built import BuiltModel, ModelSource
from colo.models.files import WeightFiles, find_weight_files
from colo.models.transformer import BuiltTransformer, ModelOrigin
from colo.models.weights import PretrainedFiles
from colo.tasks import Task
from colo.tasks.base import ModelLimits

logger = logging.getLogger(__name__)

# What is downloaded from the hub: first the config and the tokenizer, and later the weights in the first form found.
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.spm", "*.codes", "*.tiktoken"]
_WEIGHT_FILES = (["model.safetensors", "model-*.safetensors", "model.safetensors-*"], ["pytorch_model*.bin"])


@dataclass(frozen=True)
class HuggingFace(ModelSource):
    """A model on the hub or in a folder, by `name`.

    `config` overrides values of config.json. Without `pretrained`, or without weight files, it starts at random.
    """

    name: str
    revision: str | None = None
    pretrained: bool = True
    trust_remote_code: bool = False
    config: dict[str, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_host": socket.gethostname()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Keeps the paths that were found before pickling only if they still hold here."""
        host = state.pop("_host", None)
        # Another host may have a download cache of its own, and must find the files for itself.
        if "_folder" in state and (host != socket.gethostname() or not state["_folder"].exists()):
            del state["_folder"]
            state.pop("_weight_paths", None)
        vars(self).update(state)

    @property
    def _is_local(self) -> bool:
        return Path(self.name).expanduser().exists()

    @cached_property
    def _folder(self) -> Path:
        """The folder with config.json. Once found, it travels to the ranks, which need not ask the hub."""
        path = Path(self.name).expanduser()
        if path.is_file():
            raise ColoError(f"model.name={self.name} is a file. Give the folder that holds config.json.")
        if not self._is_local:
            is_spelt_as_a_path = self.name.startswith((".", "/", "~")) or len(path.parts) > 2
            if is_spelt_as_a_path:
                raise ColoError(f"model.name={self.name} is no folder (looking from {Path.cwd()}). Check the path.")
            patterns = [*_SMALL_FILES, "*.py"] if self.trust_remote_code else _SMALL_FILES
            path = self._download(patterns, self.revision)
        if not (path / "config.json").is_file():
            raise ColoError(f"model.name={self.name} has no config.json. Give a model that save_pretrained wrote.")
        return path.absolute()

    def _download(self, patterns: list[str], revision: str | None, progress: bool = False) -> Path:
        """Fetches the top-level files that fit `patterns` into the hub's cache, and returns their folder."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        try:
            with nullcontext() if progress else disable_progress_bars():
                folder = snapshot_download(self.name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            raise ColoError(
                f"model.name={self.name} is no folder in {Path.cwd()}, and cannot be fetched from the hub "
                f"({shorten(str(error), 200)}). Check the name and the network; for a gated model, "
                "run `hf auth login`."
            ) from None
        return Path(folder)

    @cached_property
    def _weight_paths(self) -> list[Path]:
        """The weight files, downloaded if need be. Only a local folder may have none."""
        if self._is_local:
            paths = find_weight_files(self._folder)
            if not paths:
                logger.info("%s holds no weights, so they are initialised from the seed.", self.name)
            return paths
        is_cached = any(_has_any(self._folder, patterns) for patterns in _WEIGHT_FILES)
        if not is_cached:
            logger.info("Downloading the weights of %s.", self.name)
        for patterns in _WEIGHT_FILES:
            # A snapshot's folder is named after its commit, so the weights are those of the config already read.
            self._download(patterns, self._folder.name, progress=not is_cached and sys.stderr.isatty())
            if _has_any(self._folder, patterns):
                return find_weight_files(self._folder)
        raise ColoError(
            f"{self.name} has no safetensors or PyTorch weights on the hub. Choose another model, or set "
            "model.pretrained=false to start from random weights."
        )

    @cached_property
    def _known_ties(self) -> dict[tuple[str, str], bool]:
        """Which tied weights the checkpoint holds alike. It travels too, so that no rank reads both whole."""
        return {}

    def _read_config(self, **changes: Any) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self._folder, trust_remote_code=self.trust_remote_code, **changes)

    def _load_config(self) -> Any:
        """config.json with the user's changes."""
        try:
            config = self._read_config()
            if self.config:
                _check_keys(config, self.config, "model.config")
                config = self._read_config(**_merged(config, self.config))
        except ColoError:
            raise
        except Exception as error:  # Configs are checked by huggingface_hub, whose errors derive from Exception.
            if "trust_remote_code" in str(error):
                raise ColoError(
                    f"{self.name} needs code of its own to run. Read that code, and if you trust it, add "
                    "model.trust_remote_code=true."
                ) from None
            raise ColoError(f"The config of {self.name} cannot be used: {shorten(str(error), 300)}") from None
        if getattr(config, "quantization_config", None):
            raise ColoError(f"{self.name} is quantized, and cannot be trained. Use the model that it was made from.")
        return config

    @property
    def tokenizer_source(self) -> str | None:
        return str(self._folder) if has_tokenizer_files(self._folder) else None

    def limits(self) -> ModelLimits:
        """Read from config.json alone, so that the data can be checked before any weight is downloaded."""
        config = self._load_config()
        # Each family's config has its own set of fields, so all of these are optional.
        text = config.get_text_config()
        vision = getattr(config, "vision_config", None) or config
        positions = getattr(text, "max_position_embeddings", None)
        if not positions or positions < 0:
            positions = None
        has_image_processor = (self._folder / "preprocessor_config.json").is_file()
        return ModelLimits(
            vocab_size=getattr(text, "vocab_size", None),
            max_positions=positions,
            can_extrapolate=bool(getattr(text, "rope_parameters", None)),
            pad_id=getattr(text, "pad_token_id", None),
            label_names=_label_names(config),
            image_size=_image_size(vision),
            channels=getattr(vision, "num_channels", 3),
            image_processor=str(self._folder) if has_image_processor else None,
            trust_remote_code=self.trust_remote_code,
        )

    def build(self, task: Task, corpus: Corpus | None, seed: int) -> BuiltModel:
        config = self._load_config()
        # Planning without data needs only shapes, so it downloads no weights.
        shapes_only = self.pretrained and corpus is None and not self._is_local
        pretrained = None
        if self.pretrained and not shapes_only:
            pretrained = self._pretrained_files()
        origin = ModelOrigin(
            name=str(self._folder) if self._is_local else self.name,
            revision=self.revision,
            folder=self._folder,
            pretrained=pretrained,
            trust_remote_code=self.trust_remote_code,
        )
        built = BuiltTransformer(config, task, corpus, seed, origin)
        if shapes_only:
            built.weights = None
        return built

    def _pretrained_files(self) -> PretrainedFiles | None:
        """The checkpoint to start from, or None for a folder that has only a config."""
        if not self._weight_paths:
            return None
        vocab_size = None
        if self.config:  # only a changed config can have a larger vocabulary than the files
            vocab_size = getattr(self._read_config().get_text_config(), "vocab_size", None)
        return PretrainedFiles(WeightFiles(self._weight_paths), vocab_size, self._known_ties)


def _has_any(folder: Path, patterns: list[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _label_names(config: Any) -> tuple[str, ...] | None:
    """The classes that the model was made for. Every config has an `id2label`, but only a classifier's counts."""
    names = tuple(str(name) for _, name in sorted((config.id2label or {}).items()))
    if config.architectures:
        heads = ("SequenceClassification", "ImageClassification")
        is_classifier = any(name.endswith(heads) for name in config.architectures)
    else:
        is_classifier = names != ("LABEL_0", "LABEL_1")  # the default
    if is_classifier and len(names) > 1:
        return names
    return None


def _image_size(vision_config: Any) -> tuple[int, int] | None:
    """Height and width. A config gives one number for a square."""
    size = getattr(vision_config, "image_size", None)
    if isinstance(size, int):
        return size, size
    if size:
        return size[0], size[1]
    return None


def _check_keys(config: Any, changes: Mapping[str, Any], prefix: str) -> None:
    """Refuses a misspelt key, which transformers would accept and ignore."""
    for key, value in changes.items():
        if not hasattr(config, key):
            close = get_close_matches(key, list(config.to_dict()), n=3, cutoff=0.5)
            hint = f"Did you mean {' or '.join(close)}?" if close else "See the model's config.json."
            raise ColoError(f"{prefix}.{key} is not a setting of a {config.model_type} model. {hint}")
        if key in config.sub_configs and isinstance(value, Mapping):
            _check_keys(getattr(config, key), value, f"{prefix}.{key}")


def _merged(config: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change to one entry of a dict, such as `rope_parameters`, keeps the others."""
    merged = {}
    for key, value in changes.items():
        current = getattr(config, key)
        if isinstance(current, dict) and isinstance(value, Mapping):
            merged[key] = {**current, **value}
        else:
            merged[key] = value
    return merged
