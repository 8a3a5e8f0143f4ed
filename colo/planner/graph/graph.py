"""A whole forward pass, with the conditions under which it computes what the model computes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from colo.errors import ColoError
from colo.planner.graph.mask_facts import MaskFact
from colo.planner.graph.operators import Operator, Value
from colo.planner.graph.sizes import ROWS, Sizes


class CaptureError(ColoError):
    """The reason why a model has no graph. It completes a sentence about the model, so it starts with "it" or "its"."""


@dataclass(eq=False)
class Graph:
    """The operators of one forward pass, in an order in which they can run."""

    operators: list[Operator]  # the first field, so that pickle meets them in order and does not recurse deeply
    inputs: list[Value]  # the batch's tensors
    outputs: dict[str, Value]  # the loss and any metrics
    updates: dict[str, Value] = field(default_factory=dict)  # the new value of each buffer that the pass changes
    constants: dict[str, Tensor] = field(default_factory=dict)  # tensors that are neither weights nor buffers
    guards: list[Any] = field(default_factory=list)  # sympy conditions: what the model's code assumed of the sizes
    masks: list[MaskFact] = field(default_factory=list)  # what was found of the attention masks
    example: Sizes = field(default_factory=lambda: Sizes({}))  # the sizes at which it was traced
    reads: list[tuple[str, str]] = field(default_factory=list)  # the module path and name of each attribute baked in
    filled: list[str] = field(default_factory=list)  # lists and dicts that the model changes, and the graph does not

    @property
    def results(self) -> list[Value]:
        return [*self.outputs.values(), *self.updates.values()]

    def users(self) -> dict[Value, list[Operator]]:
        """The operators that read each value, once for each time that they read it."""
        users = defaultdict(list)
        for operator in self.operators:
            for value in operator.inputs:
                users[value].append(operator)
        return users

    def weights(self) -> dict[str, Value]:
        """The weights that some operator reads, in the order of their first use."""
        weights = {}
        for operator in self.operators:
            for value in operator.inputs:
                if value.kind == "weight":
                    weights[value.name] = value
        return weights

    def needed_for(self, values: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Operator]:
        """The operators that these values depend on, in order, without looking behind values where ``stop`` holds."""
        needed = set()
        frontier = list(values)
        while frontier:
            value = frontier.pop()
            if value.producer and value.producer not in needed and not stop(value):
                needed.add(value.producer)
                frontier.extend(value.producer.inputs)
        return [operator for operator in self.operators if operator in needed]

    def bind(self, shapes: Sequence[Sequence[int]]) -> Sizes | None:
        """The sizes for inputs of these shapes, or None if the graph does not hold for them."""
        bindings: dict[Any, int] = {}
        for value, shape in zip(self.inputs, shapes, strict=True):
            if len(shape) != value.ndim:
                return None
            for size, actual in zip(value.shape, shape, strict=True):
                expected = size if isinstance(size, int) else bindings.setdefault(size, actual)
                if actual != expected:
                    return None
        sizes = Sizes(bindings)
        # One row is checked as if it were two: it is part of a larger batch, and must be treated like the others.
        if not self._holds_for(sizes.with_rows(max(2, bindings.get(ROWS, 2)))):
            return None
        return sizes

    def _holds_for(self, sizes: Sizes) -> bool:
        # Export assumes that no symbolic size is 0 or 1, and records no guard for that.
        if min(sizes.key, default=2) < 2:
            return False
        if not all(map(sizes, self.guards)):
            return False
        return all(fact.holds_for(sizes) for fact in self.masks)
