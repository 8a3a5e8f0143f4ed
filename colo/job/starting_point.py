"""Starting a new run from another run's checkpoint, which `model.name` or `model.start_from` names.

`colo.models` reads exports and adapters by itself, but lies below `colo.checkpoint`. So a model that names a
checkpoint is exchanged here for a subclass that can read one.
"""

from __future__ import annotations

import json
import pkgutil
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from colo.checkpoint.folder import Checkpoint
from colo.data.cache import cache_folder, digest_of
from colo.data.tokenizer import Bytes, Pretrained, Tokenizer, has_tokenizer_files
from colo.errors import ColoError
from colo.job.checkpoint_weights import EXPORT_IT, CheckpointWeights, open_checkpoint, require_intact_weights
from colo.models import Custom, HuggingFace, ModelSource
from colo.models.files import WeightFiles
from colo.models.runs import is_checkpoint
from colo.models.transformer import BuiltTransformer, ModelOrigin
from colo.models.weights import PretrainedFiles, StartingWeights
from colo.tasks.base import ModelLimits
from colo.tasks.choices import _read_template


def reading_checkpoints(model: ModelSource, cache_dir: str | None = None) -> ModelSource:
    """`model`, or its like that can read a checkpoint if it names one. `cache_dir` is `data.cache_dir`."""
    if type(model) is HuggingFace and is_checkpoint(Path(model.name).expanduser()):
        arguments = {each.name: getattr(model, each.name) for each in fields(model)}
        return _TransformerFromCheckpoint(**arguments, cache_dir=cache_dir)
    if type(model) is Custom and model.start_from and is_checkpoint(Path(model.start_from).expanduser()):
        return _CustomFromCheckpoint(model.factory, model.start_from, cache_dir)
    return model


class _EarlierRun:
    """The run that wrote a checkpoint, by its manifest. It travels to the ranks with what it has checked."""

    def __init__(self, name: str, cache_dir: str | None, trust_remote_code: bool = False) -> None:
        self.checkpoint: Checkpoint = open_checkpoint(Path(name).expanduser().absolute())
        self.config: dict[str, Any] = self.checkpoint.manifest["identity"]["config"]
        self.fingerprint: dict[str, Any] = self.checkpoint.manifest["identity"]["model"]
        self._cache_dir = cache_dir
        self._trust_remote_code = trust_remote_code
        self._is_checked = False

    @cached_property
    def model(self) -> HuggingFace | None:
        """The model that it started from, if that was one with files."""
        section: dict[str, Any] = dict(self.config.get("model") or {})
        if not str(section.pop("_target_", "")).endswith(".HuggingFace"):
            return None
        # Whether to run a model's code is for this run's user to say.
        section["trust_remote_code"] = self._trust_remote_code
        model = HuggingFace(**section)
        source = reading_checkpoints(model, self._cache_dir)
        assert isinstance(source, HuggingFace)
        try:
            source.limits()
        except ColoError as error:
            raise ColoError(f"{self.checkpoint.path} needs the model that its run started from: {error}") from None
        return source

    def weights(self, earlier: Any) -> CheckpointWeights:
        if not self._is_checked:
            require_intact_weights(self.checkpoint)
            self._is_checked = True
        return CheckpointWeights(self.checkpoint, earlier)

    def assets(self) -> Path:
        """A folder with all of an export but the weights: the run's own export, or else one made in the cache."""
        made = cache_folder(self._cache_dir) / f"checkpoint-{digest_of(self.checkpoint.manifest['identity'])}"
        export = self.checkpoint.run_dir / "export"
        # Once made, it is preferred, so that a run which started without the export also resumes without it.
        if made.is_dir():
            return made
        if self.checkpoint.path.parent.name == "checkpoints" and export.is_dir():
            return export
        made.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=made.parent) as scratch:
            folder = Path(scratch, "assets")
            folder.mkdir()
            self._write_assets(folder)
            with suppress(OSError):  # another process was first
                folder.rename(made)
        return made

    def tokenizer_source(self) -> str | None:
        folder = self.assets()
        if has_tokenizer_files(folder):
            return str(folder)
        if self.config.get("data", {}).get("tokenizer") == "chars":
            raise ColoError(
                f"{self.checkpoint.path} was trained with data.tokenizer=chars, whose alphabet only an export holds. "
                f"Give data.tokenizer=chars with the same text. Or: {EXPORT_IT}"
            )
        return None

    def _write_assets(self, folder: Path) -> None:
        if self.model is not None:
            # The settings for generating, an image processor, and any code of the model's own.
            source = self.model._model_folder()
            for pattern in ("generation_config.json", "*processor_config.json", "*.py"):
                for path in source.glob(pattern):
                    shutil.copyfile(path, folder / path.name)
        if "config" in self.fingerprint:
            config = self.fingerprint["config"] | {"architectures": [self.fingerprint["class"]]}
            (folder / "config.json").write_text(json.dumps(config))
        if tokenizer := self._tokenizer():
            tokenizer.as_transformers().save_pretrained(folder)

    def _tokenizer(self) -> Tokenizer | None:
        """The tokenizer that the run's config chooses, with its chat template. That of `chars` needs the run's text."""
        data = self.config.get("data", {})
        name = data.get("tokenizer", "auto")
        if name in ("auto", "model"):
            name = self._own_tokenizer() or "bytes"
        if name == "chars":
            return None
        tokenizer = Bytes() if name == "bytes" else Pretrained(str(Path(name).expanduser()), self._trust_remote_code)
        if data.get("chat_template") not in (None, "model"):
            limits = ModelLimits(trust_remote_code=self._trust_remote_code)
            tokenizer.use_chat_template(_read_template(str(data["chat_template"]), limits))
        return tokenizer

    def _own_tokenizer(self) -> str | None:
        """The folder of the tokenizer that came with the run's model."""
        if self.model is not None:
            return self.model.tokenizer_source
        start_from = self.config.get("model", {}).get("start_from")
        return reading_checkpoints(Custom(nn.Module, start_from), self._cache_dir).tokenizer_source


@dataclass(frozen=True)
class _TransformerFromCheckpoint(HuggingFace):
    """A checkpoint of a run of `model=hf` or `model=tiny`."""

    cache_dir: str | None = None

    @cached_property
    def _run(self) -> _EarlierRun:
        return _EarlierRun(self.name, self.cache_dir, self.trust_remote_code)

    @cached_property
    def _folder(self) -> Path:
        folder = self._run.assets()
        if not (folder / "config.json").is_file():
            raise ColoError(
                f"model.name={self.name} is a checkpoint of a model=custom. Name its class again, and add "
                f"model.start_from={self.name}."
            )
        return folder

    @property
    def tokenizer_source(self) -> str | None:
        return self._run.tokenizer_source()

    def _pretrained_files(self) -> PretrainedFiles:
        return PretrainedFiles(self._run.weights(self._earlier), self._stored_vocab_size(), self._known_ties)

    def _earlier(self) -> tuple[nn.Module, StartingWeights | None]:
        """The run's model on meta. It has its starting weights only if the checkpoint needs some of them."""
        run = self._run
        section = dict(run.config["task"])
        target = section.pop("_target_")
        if not target.startswith("colo."):
            raise ColoError(f"{self.name} was trained for {target}, which only its own run can build. {EXPORT_IT}")
        task = pkgutil.resolve_name(target)(**section)
        config, seed = self._read_config(), run.config["seed"]
        if not run.checkpoint.manifest.get("left_out") or run.model is None:
            built = BuiltTransformer(config, task, None, seed, ModelOrigin(trust_remote_code=self.trust_remote_code))
        else:
            built = run.model._build(config, task, None, seed, with_files=run.model.pretrained)
            now = built.fingerprint()
            if any(now.get(key) != run.fingerprint.get(key) for key in ("checkpoint", "adapter")):
                raise ColoError(
                    f"{self.name} leaves out the frozen weights of {run.model.name}, whose files have changed since. "
                    "Restore them, or start from that run's export."
                )
        assert isinstance(built.weights, StartingWeights)
        return built.module, built.weights


@dataclass(frozen=True)
class _CustomFromCheckpoint(Custom):
    """A user's module that starts from a checkpoint."""

    cache_dir: str | None = None

    @cached_property
    def _run(self) -> _EarlierRun:
        return _EarlierRun(str(self.start_from), self.cache_dir)

    @property
    def _folder(self) -> Path:
        return self._run.assets()

    @property
    def tokenizer_source(self) -> str | None:
        return self._run.tokenizer_source()

    def _earlier_weights(self, module: nn.Module) -> WeightFiles:
        return self._run.weights(lambda: (module, None))
