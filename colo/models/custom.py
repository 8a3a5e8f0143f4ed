"""A user's own `nn.Module`."""

import inspect
import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from colo.data import Corpus
from colo.errors import ColoError
from colo.models import sampling
from colo.models.built import BuiltModel, ModelSource
from colo.models.modes import eval_mode_notice, set_train_mode
from colo.models.skeleton import seeded
from colo.tasks import CausalLM, Task
from colo.tasks.base import ModelLimits


@dataclass(frozen=True)
class Custom(ModelSource):
    """`factory()` makes the module for real, under the seed, and it keeps the weights that it is made with."""

    factory: Callable[[], nn.Module]

    def limits(self) -> ModelLimits:
        return ModelLimits()

    def build(self, task: Task, corpus: Corpus | None, seed: int) -> BuiltModel:
        return _BuiltCustom(self.factory, task, corpus, seed)


class _BuiltCustom(BuiltModel):
    """A module with real weights. Its export is its `state_dict`."""

    def __init__(self, factory: Callable[[], nn.Module], task: Task, corpus: Corpus | None, seed: int) -> None:
        self._factory = factory
        self._seed = seed
        # `_rebuild` reads these two before the base class has set them.
        self.task = task
        self.corpus = corpus
        module = self._rebuild()
        super().__init__(module, None, task, corpus)
        for notice in (_vocabulary_notice(module, corpus), eval_mode_notice(module)):
            if notice:
                self._notices.append(notice)

    def _rebuild(self) -> nn.Module:
        """Calls the factory, and checks that what it returns can be trained on this task's batches."""
        with _all_generators_seeded(self._seed):
            module = self._factory()
        if not isinstance(module, nn.Module):
            raise ColoError(f"model._target_ returned {type(module).__name__}. It must return a torch.nn.Module.")
        if not any(weight.requires_grad for weight in module.parameters()):
            raise ColoError(f"{type(module).__name__} has no parameter to train. Leave at least one unfrozen.")
        _turn_off_key_value_cache(module)
        if self.corpus:
            _fit_forward(module, self.task, set(self.corpus.example_batch(1)))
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


@contextmanager
def _all_generators_seeded(seed: int) -> Iterator[None]:
    """Every rank must make the same weights, whether the constructor draws from torch, NumPy or `random`."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with seeded(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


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
