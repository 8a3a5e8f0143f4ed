"""A model ready for the engine, with what the trainer needs to know about it."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from colo.data import Corpus
from colo.data.cache import digest_of
from colo.data.packing import STARTS
from colo.models import flops, sampling
from colo.models.packed import keep_rows_apart
from colo.models.saving import WeightFormat
from colo.reparam import adapter
from colo.tasks import Task
from colo.tasks.base import ModelLimits
from colo.tasks.chat import PLAIN_TEMPLATE
from colo.tasks.packing import PackedCausalLM

_SEQUENCES_SAMPLED = 16


class BuiltModel(ABC):
    """A module that has been built for a task, with what the trainer and the export need to know about it.

    `module` is in train mode. If its parameters are on meta, `weights(name)` gives each one's starting value.
    Whatever describes the module is worked out here and now, since the engine goes on to change it.
    """

    def __init__(
        self, module: nn.Module, weights: Callable[[str], Tensor] | None, task: Task, corpus: Corpus | None
    ) -> None:
        self.module = module
        self.weights = weights
        self.task = task
        self.corpus = corpus
        # `paired` sets these, for a task that also runs a frozen model.
        self.teacher: BuiltModel | None = None
        self.frozen_flops: Callable[[int], float] | None = None
        shapes = {name: list(weight.shape) for name, weight in module.named_parameters()}
        self._size = sum(weight.numel() for weight in module.parameters())
        self._fingerprint = {"class": type(module).__name__, "parameters": self._size, "shapes": digest_of(shapes)}
        self._state_names = list(module.state_dict())
        self._notices = _router_notices(module)
        self._cost = flops.token_cost(module)
        if corpus is not None and isinstance(corpus.task, PackedCausalLM):
            most_rows = max(split.longest(STARTS) for split in (corpus.train, corpus.val) if split is not None)
            self._notices += keep_rows_apart(module, most_rows, corpus.task.pad_id)

    def fingerprint(self) -> dict[str, Any]:
        """Identifies the model for a resumed run."""
        fingerprint = json.loads(json.dumps(self._fingerprint, default=str))  # as a checkpoint would give it back
        if self.teacher:
            fingerprint["teacher"] = self.teacher.fingerprint()
        return fingerprint

    def notices(self) -> list[str]:
        """What the user should hear before training starts."""
        if self.teacher and self.teacher.fingerprint().get("checkpoint", "") is None:
            return [*self._notices, "task.teacher has no weights, so the model learns from a random one."]
        return list(self._notices)

    def flops_per_token(self, seq_len: int) -> float:
        """Matrix-product FLOPs of the forward and backward passes, for a token or for an image."""
        if self.corpus and self.corpus.encoding.image:
            return flops.per_image(self._rebuild, self.corpus.example_batch(2)) or self._cost.per_token(1)
        return self._cost.per_token(self._packed_row_length or seq_len)

    def _step_flops_per_token(self, seq_len: int) -> float:
        """With those of a frozen model, whose forward pass is a third of what training it would take."""
        frozen = self.frozen_flops(seq_len) / 3 if self.frozen_flops else 0
        return self.flops_per_token(seq_len) + frozen

    @cached_property
    def _packed_row_length(self) -> int | None:
        """The mean length of the row that a packed token is in, which is as far as its attention reaches."""
        if self.corpus is None or not isinstance(self.corpus.task, PackedCausalLM):
            return None
        positions = self.corpus.train_batch(0, _SEQUENCES_SAMPLED)["position_ids"]
        return round(2 * positions.float().mean().item() + 1)

    def save_assets(self, folder: str | Path) -> None:
        """Writes all of the export but its weights."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._save_config(folder)
        if self.corpus and self.corpus.encoding.image:
            self.corpus.encoding.image.save(folder)
        if (tokenizer := self._tokenizer_to_save()) is not None:
            tokenizer.save_pretrained(folder)

    def sample(self, export_folder: str | Path, seed: int) -> str | None:
        """Text from the exported model, made on this process's CPU; None where there is no way to make any."""
        if self.corpus is None or not sampling.is_possible(self.task, self.corpus, self._size):
            return None
        return self._sample(Path(export_folder), self.corpus, seed)

    # The export calls the next three. They are no part of the public API.

    def _weight_format(self) -> WeightFormat:
        """The names and shapes that the weights have in the export."""
        return WeightFormat(self._state_names)

    def _adapter_base(self) -> adapter.AdapterBase:
        """The model that a LoRA adapter is to be loaded onto."""
        return adapter.AdapterBase()

    def _save_adapter_assets(self, folder: Path) -> None:  # noqa: B027
        """Writes what the loaders of an adapter look for beside it."""

    def _tokenizer_to_save(self) -> Any:
        """A transformers tokenizer that writes and pads rows as training did, or None if there is no tokenizer."""
        if self.corpus is None or self.corpus.encoding.tokenizer is None:
            return None
        encoding = self.corpus.encoding
        own = self.corpus.encoding.tokenizer
        tokenizer = copy.deepcopy(own.as_transformers())
        if encoding.kind == "answers" and not tokenizer.chat_template:
            # Training wrote the turns in colo's plain format, so whoever prompts the export must do so too.
            start = "{{ bos_token }}" if own.prefix else ""
            tokenizer.chat_template = start + PLAIN_TEMPLATE
        if self.task.classifies and tokenizer.pad_token_id is None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(encoding.pad_id)
        return tokenizer

    @abstractmethod
    def _rebuild(self) -> nn.Module:
        """Another module like the first, which the engine has not touched."""

    @abstractmethod
    def _save_config(self, folder: Path) -> None:
        """Writes what a reader needs in order to construct the module."""

    @abstractmethod
    def _sample(self, folder: Path, corpus: Corpus, seed: int) -> str | None:
        """Loads the export in `folder`, and generates from it."""


class ModelSource(ABC):
    """Where a model comes from. It is cheap to make and to pickle, and builds the model on each rank."""

    @property
    def tokenizer_source(self) -> str | None:
        """Where the model's own tokenizer files are, if it has any."""
        return None

    @abstractmethod
    def limits(self) -> ModelLimits:
        """What the model asks of its data. It is called before the data is read, and builds nothing."""

    @abstractmethod
    def build(self, task: Task, corpus: Corpus | None, seed: int) -> BuiltModel:
        """The model for this task. `corpus` is None when planning without data."""


def _router_notices(module: nn.Module) -> list[str]:
    """A warning for a mixture of experts whose config turns its balancing loss off, as most published ones do."""
    config = getattr(module, "config", None)
    if getattr(config, "output_router_logits", True):
        return []
    return [
        "The router's auxiliary loss is off, so nothing balances the experts. "
        "Turn it on with +model.config.output_router_logits=true."
    ]
