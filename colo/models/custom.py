"""A user's own `nn.Module`."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from colo.data import Corpus
from colo.data.tokenizer import has_tokenizer_files
from colo.errors import ColoError
from colo.models import sampling
from colo.models.built import BuiltModel, ModelSource
from colo.models.files import WeightFiles, find_weight_files
from colo.models.modes import eval_mode_notice, set_train_mode
from colo.models.runs import export_of, load_into
from colo.tasks import DPO, CausalLM, Distill, Task
from colo.tasks.base import ModelLimits
from colo.tensor.seeds import all_generators_seeded


@dataclass(frozen=True)
class Custom(ModelSource):
    """`factory()` makes the module for real, under the seed.

    It keeps the weights that it is made with, but for those in `start_from`: an earlier run's folder, export or
    checkpoint.
    """

    factory: Callable[[], nn.Module]
    start_from: str | None = None

    @property
    def _folder(self) -> Path | None:
        """The export to start from."""
        if self.start_from is None:
            return None
        path = Path(self.start_from).expanduser().absolute()
        if not path.is_dir():
            raise ColoError(f"model.start_from={self.start_from} is no folder. Name a run's folder, or its export.")
        return export_of(path, f"model.start_from={self.start_from}")

    @property
    def tokenizer_source(self) -> str | None:
        folder = self._folder
        return str(folder) if folder and has_tokenizer_files(folder) else None

    def limits(self) -> ModelLimits:
        """An earlier run's classes keep their numbers, and its images their format."""
        folder = self._folder
        if folder is None:
            return ModelLimits()
        label_names = None
        if (folder / "labels.json").is_file():
            label_names = tuple(json.loads((folder / "labels.json").read_bytes())["id2label"].values())
        if not (folder / "preprocessor_config.json").is_file():
            return ModelLimits(label_names=label_names)
        processor = json.loads((folder / "preprocessor_config.json").read_bytes())
        channels = 1 if processor.get("do_convert_rgb") is False else 3
        return ModelLimits(label_names=label_names, channels=channels, image_processor=str(folder))

    def build(self, task: Task, corpus: Corpus | None, seed: int) -> BuiltModel:
        built = _BuiltCustom(self.factory, task, corpus, seed)
        if self.start_from is not None:
            built.load(self._earlier_weights(built.module), f"model.start_from={self.start_from}")
        return built

    def _earlier_weights(self, module: nn.Module) -> WeightFiles:
        folder = self._folder
        paths = find_weight_files(folder) if folder else []
        if not paths:
            raise ColoError(f"model.start_from={self.start_from} holds no weights. Name a run's folder, or its export.")
        return WeightFiles(paths)


class _BuiltCustom(BuiltModel):
    """A module with real weights. Its export is its `state_dict`."""

    def __init__(self, factory: Callable[[], nn.Module], task: Task, corpus: Corpus | None, seed: int) -> None:
        self._factory = factory
        self._seed = seed
        self._started_from: WeightFiles | None = None
        # `_rebuild` reads these two before the base class has set them.
        self.task = task
        self.corpus = corpus
        module = self._rebuild()
        super().__init__(module, None, task, corpus)
        for notice in (_vocabulary_notice(module, corpus), eval_mode_notice(module)):
            if notice:
                self._notices.append(notice)

    def load(self, files: WeightFiles, setting: str) -> None:
        """Replaces the constructor's weights by those in `files`. `setting` names them in messages."""
        self._notices += load_into(self.module, files, setting)
        self._started_from = files

    def fingerprint(self) -> dict[str, Any]:
        if self._started_from is None:
            return super().fingerprint()
        return super().fingerprint() | {"checkpoint": self._started_from.digest()}

    def _rebuild(self) -> nn.Module:
        """Calls the factory, and checks that what it returns can be trained on this task's batches."""
        with all_generators_seeded(self._seed):
            module = self._factory()
        if not isinstance(module, nn.Module):
            raise ColoError(f"model._target_ returned {type(module).__name__}. It must return a torch.nn.Module.")
        if not any(weight.requires_grad for weight in module.parameters()):
            raise ColoError(f"{type(module).__name__} has no parameter to train. Leave at least one unfrozen.")
        _turn_off_key_value_cache(module)
        # `paired` calls a model with what it asks for.
        if self.corpus and not isinstance(self.task, DPO | Distill):
            batch = self.corpus.example_batch(1)
            if isinstance(batch, Mapping):
                _fit_forward(module, self.task, set(batch))
        set_train_mode(module)
        return module

    def _save_config(self, folder: Path) -> None:
        """The module's code is its config, so only a classifier's class names are written."""
        if self.corpus and self.corpus.label_names:
            labels = {"format_version": 1, "id2label": dict(enumerate(self.corpus.label_names))}
            (folder / "labels.json").write_text(json.dumps(labels, indent=2))

    def _sample(self, folder: Path, corpus: Corpus, seed: int) -> str | None:
        from safetensors.torch import load_model

        module = self._rebuild()
        load_model(module, folder / "model.safetensors", strict=False)
        return sampling.generate_from_logits(module.eval(), corpus, seed)


def _turn_off_key_value_cache(module: nn.Module) -> None:
    """A transformers model would otherwise return a cache, which training does not use and tracing cannot follow."""
    config: Any = getattr(module, "config", None)
    is_from_transformers = hasattr(config, "save_pretrained")
    if is_from_transformers and hasattr(config, "use_cache"):
        config.use_cache = False


def _add_mask(module: nn.Module, args: Any, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A forward pre-hook that gives packed rows, which have no padding, a mask of ones."""
    if "input_ids" not in batch:
        return args, batch
    return args, {"attention_mask": torch.ones_like(batch["input_ids"]), **batch}


def _drop_mask(module: nn.Module, args: Any, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A forward pre-hook for a model that takes no mask."""
    return args, {name: value for name, value in batch.items() if name != "attention_mask"}


def _fit_forward(module: nn.Module, task: Task, keys: set[str]) -> None:
    """Let one `forward` serve packed and padded rows, and refuse one that cannot take the batch."""
    signature = inspect.signature(module.forward)
    mask = signature.parameters.get("attention_mask")
    requires_mask = mask is not None and mask.default is mask.empty
    accepts_mask = mask is not None or any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())

    given = set(keys)
    if requires_mask and "attention_mask" not in keys and "input_ids" in keys:
        module.register_forward_pre_hook(_add_mask, with_kwargs=True)
        given.add("attention_mask")
    elif not accepts_mask and "attention_mask" in keys and isinstance(task, CausalLM):
        # Padding is on the right, where a causal model cannot see it.
        module.register_forward_pre_hook(_drop_mask, with_kwargs=True)
        given.remove("attention_mask")
    try:
        signature.bind(**dict.fromkeys(given))
    except TypeError as error:
        raise ColoError(
            f"{type(module).__name__}.forward cannot take a batch of task={task.name}: {error}. "
            f"Give it the keywords {', '.join(sorted(keys))}, and return the mean loss."
        ) from None


def _vocabulary_notice(module: nn.Module, corpus: Corpus | None) -> str | None:
    """A warning of ids that no embedding has a row for. It is no error, since a model may fold its ids."""
    rows = max((each.num_embeddings for each in module.modules() if isinstance(each, nn.Embedding)), default=0)
    if corpus is None or not 0 < rows <= corpus.largest_id:
        return None
    return (
        f"The data holds ids up to {corpus.largest_id}, but the largest embedding of {type(module).__name__} has "
        f"{rows} rows. If a lookup fails, give it {corpus.largest_id + 1} rows or choose another data.tokenizer."
    )
