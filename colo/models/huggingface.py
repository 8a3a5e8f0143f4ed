"""Any Hugging Face model, by hub id or folder. An earlier run's folder and a PEFT adapter stand for one too.

This file finds a model's files and reads its config. `transformer` builds the model from them. The first process to ask
downloads what is needed, and what it found is pickled to the ranks with the object.
"""

import logging
import socket
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from textwrap import shorten
from typing import Any

from colo.data import Corpus
from colo.data.tokenizer import has_tokenizer_files
from colo.errors import ColoError
from colo.models import configs, hub
from colo.models.built import BuiltModel, ModelSource
from colo.models.files import WeightFiles, find_weight_files
from colo.models.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PeftAdapter, read_adapter_config
from colo.models.runs import export_of, is_checkpoint
from colo.models.transformer import BuiltTransformer, ModelOrigin
from colo.models.weights import PretrainedFiles
from colo.tasks import Task
from colo.tasks.base import ModelLimits

logger = logging.getLogger(__name__)


class BuiltOnOwnWeights(BuiltTransformer):
    """A model that starts from weights that `from_pretrained` cannot load: a merged adapter, or a checkpoint."""

    def fingerprint(self) -> dict[str, Any]:
        pretrained = self._origin.pretrained
        adapter = pretrained.adapter if pretrained else None
        return super().fingerprint() | {"adapter": adapter.digest() if adapter else None}


@dataclass(frozen=True)
class HuggingFace(ModelSource):
    """A model on the hub or in a folder, by `name`: also a PEFT adapter, or an earlier run's folder or checkpoint.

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
        """The folder with the config. Once found, it travels to the ranks, which need not ask the hub."""
        path = Path(self.name).expanduser()
        if path.is_file():
            raise ColoError(f"model.name={self.name} is a file. Give the folder that holds config.json.")
        if not self._is_local:
            is_spelt_as_a_path = self.name.startswith((".", "/", "~")) or len(path.parts) > 2
            if is_spelt_as_a_path:
                raise ColoError(f"model.name={self.name} is no folder (looking from {Path.cwd()}). Check the path.")
            patterns = [*hub.SMALL_FILES, "*.py"] if self.trust_remote_code else hub.SMALL_FILES
            path = hub.download(self.name, patterns, self.revision)
        path = export_of(path, f"model.name={self.name}")
        if not (path / "config.json").is_file() and not (path / ADAPTER_CONFIG).is_file():
            advice = "Give a model that save_pretrained wrote, a PEFT adapter, or a run's folder or checkpoint."
            if is_checkpoint(path):
                advice = "It is a checkpoint, which only a run can start from. Name that run's export."
            elif (path / "model.safetensors").is_file():
                advice = f"If it is a model=custom, name its class again, and add model.start_from={self.name}."
            raise ColoError(f"model.name={self.name} has no config.json. {advice}")
        return path.absolute()

    @cached_property
    def _base(self) -> "HuggingFace | None":
        """If `name` is an adapter, the model that it adapts."""
        if not self._is_adapter():
            return None
        config = read_adapter_config(self._folder, self.name)
        name = str(config["base_model_name_or_path"])
        base = HuggingFace(name, config.get("revision"), self.pretrained, self.trust_remote_code)
        try:
            if base._is_adapter():
                raise ColoError(f"{name} is an adapter too.")
            base._load_config()
        except ColoError as error:
            raise ColoError(
                f"The adapter {self.name} cannot use its base model: {error} To name another, change "
                f"base_model_name_or_path in {self._folder / ADAPTER_CONFIG}."
            ) from None
        return base

    def _is_adapter(self) -> bool:
        """A folder that also has a whole model is that model, into which the adapter has usually been merged."""
        if not (self._folder / ADAPTER_CONFIG).is_file():
            return False
        if not (self._folder / "config.json").is_file():
            return True
        if not self.pretrained:
            return False
        if self._is_local:
            return not any(hub.has_any(self._folder, patterns) for patterns in hub.MODEL_WEIGHTS)
        return not hub.download_weights(self.name, self._folder, hub.MODEL_WEIGHTS)

    @cached_property
    def _weight_paths(self) -> list[Path]:
        """The weight files, downloaded if need be. Only a local model's folder may have none."""
        if self._base is not None:
            if not self._is_local:
                hub.download_weights(self.name, self._folder, [[name] for name in ADAPTER_WEIGHTS])
            for name in ADAPTER_WEIGHTS:
                if (self._folder / name).is_file():
                    logger.info("The adapter %s is merged into %s.", self.name, self._base.name)
                    return [self._folder / name]
            raise ColoError(f"The adapter {self.name} has no {' or '.join(ADAPTER_WEIGHTS)}. Fetch it again.")
        if self._is_local:
            paths = find_weight_files(self._folder)
            if not paths:
                logger.info("%s holds no weights, so they are initialised from the seed.", self.name)
            return paths
        if hub.download_weights(self.name, self._folder, hub.MODEL_WEIGHTS):
            return find_weight_files(self._folder)
        raise ColoError(
            f"{self.name} has no safetensors or PyTorch weights on the hub. Choose another model, or set "
            "model.pretrained=false to start from random weights."
        )

    def _adapter(self) -> PeftAdapter:
        return PeftAdapter(self.name, read_adapter_config(self._folder, self.name), WeightFiles(self._weight_paths))

    @cached_property
    def _adapter_vocab_size(self) -> int | None:
        return self._adapter().vocab_size(self._base._load_config()) if self._base else None

    def _model_folder(self) -> Path:
        """Where a processor and the settings for generating are. An adapter has them only if its author saved them."""
        if self._base is None:
            return self._folder
        for name in ("preprocessor_config.json", "processor_config.json", "generation_config.json"):
            for folder in (self._folder, self._base._folder):
                if (folder / name).is_file():
                    return folder
        return self._base._folder

    @cached_property
    def _known_ties(self) -> dict[tuple[str, str], bool]:
        """Which tied weights the checkpoint holds alike. It travels too, so that no rank reads both whole."""
        return {}

    def _read_config(self, **changes: Any) -> Any:
        from transformers import AutoConfig

        if self._base is None:
            return AutoConfig.from_pretrained(self._folder, trust_remote_code=self.trust_remote_code, **changes)
        config = self._base._read_config(**changes)
        is_set_by_user = "vocab_size" in self.config or "vocab_size" in self.config.get("text_config", {})
        if self._adapter_vocab_size and not is_set_by_user:
            config.get_text_config().vocab_size = self._adapter_vocab_size
        return config

    def _load_config(self) -> Any:
        """config.json with the user's changes."""
        try:
            config = self._read_config()
            if self.config:
                configs.check_keys(config, self.config, "model.config")
                config = self._read_config(**configs.merged(config, self.config))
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
        if has_tokenizer_files(self._folder):
            return str(self._folder)
        return self._base.tokenizer_source if self._base else None

    def limits(self) -> ModelLimits:
        """Read from config.json alone, so that the data can be checked before any weight is downloaded."""
        config = self._load_config()
        # Each family's config has its own set of fields, so all of these are optional.
        text = config.get_text_config()
        vision = getattr(config, "vision_config", None) or config
        positions = getattr(text, "max_position_embeddings", None)
        if not positions or positions < 0:
            positions = None
        processor_folder = self._model_folder()
        has_image_processor = (processor_folder / "preprocessor_config.json").is_file()
        return ModelLimits(
            vocab_size=getattr(text, "vocab_size", None),
            max_positions=positions,
            can_extrapolate=bool(getattr(text, "rope_parameters", None)),
            pad_id=getattr(text, "pad_token_id", None),
            label_names=configs.label_names(config),
            image_size=configs.image_size(vision),
            channels=getattr(vision, "num_channels", 3),
            image_processor=str(processor_folder) if has_image_processor else None,
            trust_remote_code=self.trust_remote_code,
        )

    def build(self, task: Task, corpus: Corpus | None, seed: int) -> BuiltModel:
        # Planning without data needs only shapes, so it downloads no weights.
        shapes_only = self.pretrained and corpus is None and not (self._base or self)._is_local
        built = self._build(self._load_config(), task, corpus, seed, with_files=self.pretrained and not shapes_only)
        if shapes_only:
            built.weights = None
        return built

    def _build(self, config: Any, task: Task, corpus: Corpus | None, seed: int, with_files: bool) -> BuiltTransformer:
        pretrained = self._pretrained_files() if with_files else None
        origin = ModelOrigin(
            name=str(self._folder) if self._is_local else self.name,
            revision=self.revision,
            folder=self._model_folder(),
            pretrained=pretrained,
            trust_remote_code=self.trust_remote_code,
        )
        if pretrained and (pretrained.adapter or pretrained.files.has_names_in_memory):
            return BuiltOnOwnWeights(config, task, corpus, seed, origin)
        return BuiltTransformer(config, task, corpus, seed, origin)

    def _pretrained_files(self) -> PretrainedFiles | None:
        """The checkpoint to start from, or None for a folder that has only a config."""
        if self._base is not None:
            return self._adapted_files(self._base)
        if not self._weight_paths:
            return None
        # Only a changed config can have a larger vocabulary than the files.
        vocab_size = self._stored_vocab_size() if self.config else None
        return PretrainedFiles(WeightFiles(self._weight_paths), vocab_size, self._known_ties)

    def _adapted_files(self, base: "HuggingFace") -> PretrainedFiles:
        files = base._pretrained_files()
        if files is None:
            raise ColoError(f"The adapter {self.name} needs the weights of {base.name}, which holds none.")
        return replace(
            files,
            vocab_size=base._stored_vocab_size(),
            known_ties=self._known_ties,
            adapter=self._adapter(),
            adapter_vocab_size=self._adapter_vocab_size,
        )

    def _stored_vocab_size(self) -> int | None:
        return getattr(self._read_config().get_text_config(), "vocab_size", None)
