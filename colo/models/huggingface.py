"""Any Hugging Face model, by hub id or folder."""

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
from colo.models.transformer import BuiltTransformer, Origin
from colo.models.weights import PretrainedFiles
from colo.tasks import Task
from colo.tasks.base import ModelLimits

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.spm", "*.codes", "*.tiktoken"]
_WEIGHT_FILES = (["model.safetensors", "model-*.safetensors", "model.safetensors-*"], ["pytorch_model*.bin"])


@dataclass(frozen=True)
class HuggingFace(ModelSource):
    """`config` overrides values of config.json. Without `pretrained`, or without weight files, it starts at random."""

    name: str
    revision: str | None = None
    pretrained: bool = True
    trust_remote_code: bool = False
    config: dict[str, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_host": socket.gethostname()}

    def __setstate__(self, state: dict[str, Any]) -> None:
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
        """Once found, this travels to the ranks with the object, so that they need not ask the hub."""
        path = Path(self.name).expanduser()
        if path.is_file():
            raise ColoError(f"model.name={self.name} is a file. Give the folder that holds config.json.")
        if not self._is_local:
            if self.name.startswith((".", "/", "~")) or len(path.parts) > 2:
                raise ColoError(f"model.name={self.name} is no folder (looking from {Path.cwd()}). Check the path.")
            path = self._download(_SMALL_FILES + ["*.py"] * self.trust_remote_code, self.revision)
        if not (path / "config.json").is_file():
            raise ColoError(f"model.name={self.name} has no config.json. Give a model that save_pretrained wrote.")
        return path.absolute()

    def _download(self, patterns: list[str], revision: str | None, progress: bool = False) -> Path:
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
        if self._is_local:
            if not (paths := find_weight_files(self._folder)):
                logger.info("%s holds no weights, so they are initialised from the seed.", self.name)
            return paths
        fresh = not any(path for patterns in _WEIGHT_FILES for each in patterns for path in self._folder.glob(each))
        if fresh:
            logger.info("Downloading the weights of %s.", self.name)
        for patterns in _WEIGHT_FILES:
            # A snapshot's folder is named after its commit, so the weights are those of the config already read.
            self._download(patterns, self._folder.name, progress=fresh and sys.stderr.isatty())
            if any(path for pattern in patterns for path in self._folder.glob(pattern)):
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
        config = self._load_config()
        text, vision = config.get_text_config(), getattr(config, "vision_config", None) or config
        positions = getattr(text, "max_position_embeddings", None)
        size = getattr(vision, "image_size", None)
        names = tuple(str(name) for _, name in sorted((config.id2label or {}).items()))
        heads = ("SequenceClassification", "ImageClassification")
        classifies = any(name.endswith(heads) for name in config.architectures or ())
        declares = classifies or (not config.architectures and names != ("LABEL_0", "LABEL_1"))
        return ModelLimits(
            vocab_size=getattr(text, "vocab_size", None),
            max_positions=positions if positions and positions > 0 else None,
            can_extrapolate=bool(getattr(text, "rope_parameters", None)),
            pad_id=getattr(text, "pad_token_id", None),
            label_names=names if declares and len(names) > 1 else None,
            image_size=(size, size) if isinstance(size, int) else size and (size[0], size[1]),
            channels=getattr(vision, "num_channels", 3),
            image_processor=str(self._folder) if (self._folder / "preprocessor_config.json").is_file() else None,
            trust_remote_code=self.trust_remote_code,
        )

    def build(self, task: Task, corpus: Corpus | None, seed: int) -> BuiltModel:
        config = self._load_config()
        # Planning without data needs only shapes, so it downloads no weights.
        shapes_only = self.pretrained and corpus is None and not self._is_local
        origin = Origin(
            name=str(self._folder) if self._is_local else self.name,
            revision=self.revision,
            folder=self._folder,
            pretrained=self._pretrained_files() if self.pretrained and not shapes_only else None,
            trust_remote_code=self.trust_remote_code,
        )
        built = BuiltTransformer(config, task, corpus, seed, origin)
        if shapes_only:
            built.weights = None
        return built

    def _pretrained_files(self) -> PretrainedFiles | None:
        if not self._weight_paths:
            return None
        # Only a changed config can have a larger vocabulary than the files.
        vocab_size = getattr(self._read_config().get_text_config(), "vocab_size", None) if self.config else None
        return PretrainedFiles(WeightFiles(self._weight_paths), vocab_size, self._known_ties)


def _check_keys(config: Any, changes: Mapping[str, Any], prefix: str) -> None:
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
        merged[key] = {**current, **value} if isinstance(current, dict) and isinstance(value, Mapping) else value
    return merged
