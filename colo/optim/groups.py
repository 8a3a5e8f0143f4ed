"""From `optim.groups` to an optimizer's parameter groups.

The groups are formed from the whole model, so every rank has the same ones in the same order. A pipeline stage that
holds none of a group's weights has it empty.
"""

import enum
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from colo.errors import ColoError
from colo.optim.arguments import require_number
from colo.optim.patterns import as_patterns, weights_matching

NamedWeights: TypeAlias = Iterable[tuple[str, Tensor]]


class WeightKind(enum.Enum):
    """What a weight is to an optimizer that treats matrices apart."""

    OTHER = enum.auto()  # a vector, an embedding, or the model's first or last layer
    HIDDEN = enum.auto()  # a hidden layer's matrix, or its convolution kernel
    EXPERTS = enum.auto()  # hidden matrices in a stack: [experts, rows, columns]


class WeightFacts(NamedTuple):
    """What the groups are formed by."""

    names: tuple[str, ...]  # a tied weight has several
    shape: tuple[int, ...]
    trainable: bool = True
    kind: WeightKind = WeightKind.OTHER


@dataclass
class NamedGroup:
    """A parameter group that has no tensors yet. `options` are the settings in which it differs from the optimizer."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    weights: list[str] = field(default_factory=list)


class GroupedFactory(ABC):
    """Settings that make an optimizer with named groups, when they are called with `(name, weight)` pairs."""

    groups: Sequence[Mapping[str, Any]]
    decay_vectors: bool
    _GROUP_KEYS: ClassVar[tuple[str, ...]] = ("match", "name", "lr", "weight_decay")

    def __call__(self, parameters: NamedWeights) -> torch.optim.Optimizer:
        """Takes these for all of the model's weights. The engine calls `_fitted_to` instead."""
        named = list(parameters)
        facts = {name: WeightFacts((name,), tuple(weight.shape)) for name, weight in named}
        return self._fitted_to(facts)(named)

    def _fitted_to(self, weights: Mapping[str, WeightFacts]) -> Callable[[NamedWeights], torch.optim.Optimizer]:
        """A factory for any part of the model that has these weights."""
        return functools.partial(self._fill_groups, self._named_groups(weights))

    @abstractmethod
    def _make(self, param_groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """The optimizer itself."""

    def _fill_groups(self, groups: list[NamedGroup], parameters: NamedWeights) -> torch.optim.Optimizer:
        tensors = dict(parameters)
        param_groups = []
        for group in groups:
            held = [tensors[name] for name in group.weights if name in tensors]
            param_groups.append({"params": held, "name": group.name, **group.options})
        return self._make(param_groups)

    def _named_groups(self, weights: Mapping[str, WeightFacts]) -> list[NamedGroup]:
        """The default group and then the user's, each cut further where its weights need other settings."""
        groups = []
        for matched in _matched_groups(self.groups, weights):
            for part in self._parts_of(matched, weights):
                groups += self._with_vectors_apart(part, weights)
        groups = [group for group in groups if group.weights]
        names = [group.name for group in groups]
        for name in names:
            if names.count(name) > 1:
                raise ColoError(f"optim.groups makes two groups that are called '{name}'. Give one another name.")
        return groups

    def _parts_of(self, group: NamedGroup, weights: Mapping[str, WeightFacts]) -> list[NamedGroup]:
        """A subclass cuts a group here, if it has different rules for different weights."""
        return [group]

    def _with_vectors_apart(self, group: NamedGroup, weights: Mapping[str, WeightFacts]) -> list[NamedGroup]:
        """`decay_vectors=false` spares a group's vectors, unless the group has a weight decay of its own."""
        if self.decay_vectors or "weight_decay" in group.options:
            return [group]
        matrices = [name for name in group.weights if len(weights[name].shape) >= 2]
        vectors = [name for name in group.weights if len(weights[name].shape) < 2]
        vectors_name = f"{group.name}/vectors" if matrices else group.name
        return [
            NamedGroup(group.name, group.options, matrices),
            NamedGroup(vectors_name, {**group.options, "weight_decay": 0.0}, vectors),
        ]

    def _check_groups(self) -> None:
        """Refuses what can be told without the model."""
        example = "such as [{match:'*.bias',weight_decay:0}]"
        if isinstance(self.groups, str | Mapping) or not isinstance(self.groups, Sequence):
            raise ColoError(f"optim.groups={self.groups} must be a list of groups, {example}.")
        for number, group in enumerate(self.groups):
            key = f"optim.groups[{number}]"
            if not isinstance(group, Mapping) or "match" not in group:
                raise ColoError(f"{key}={group} must say which weights it matches. Give a list {example}.")
            for name in group:
                if name not in self._GROUP_KEYS:
                    raise ColoError(f"{key}.{name} is not a known key. A group takes {', '.join(self._GROUP_KEYS)}.")
            if not as_patterns(f"{key}.match", group["match"]):
                raise ColoError(f"{key}.match is an empty list. Name some weights, or drop the group.")
            for name in ("lr", "weight_decay"):
                if name in group:
                    require_number(f"{key}.{name}", group[name])


def _matched_groups(settings: Sequence[Mapping[str, Any]], weights: Mapping[str, WeightFacts]) -> list[NamedGroup]:
    """The default group, and one for each of the user's. A weight goes to the first group that matches it."""
    names = {name: facts.names for name, facts in weights.items()}
    taken: set[str] = set()
    groups = []
    for number, setting in enumerate(settings):
        key = f"optim.groups[{number}]"
        patterns = as_patterns(f"{key}.match", setting["match"])
        members: set[str] = set()
        for pattern in patterns:
            trained = {name for name in weights_matching(key, pattern, names) if weights[name].trainable}
            if not trained:
                raise ColoError(f"{key} has the pattern '{pattern}', which matches only frozen weights. Drop it.")
            if trained <= taken:
                raise ColoError(
                    f"{key} has the pattern '{pattern}', but all that it matches is in an earlier group, and the "
                    "first match counts. Put the narrower pattern first."
                )
            members |= trained - taken
        taken |= members
        options = {name: value for name, value in setting.items() if name not in ("match", "name")}
        group_name = str(setting.get("name") or ",".join(patterns))
        groups.append(NamedGroup(group_name, options, [name for name in weights if name in members]))
    rest = [name for name, facts in weights.items() if facts.trainable and name not in taken]
    return [NamedGroup("default", {}, rest), *groups]
