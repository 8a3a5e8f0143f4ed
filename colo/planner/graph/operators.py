"""The two things that a graph is made of: a `Value` is a tensor, and an `Operator` is a call that computes some."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from colo.planner.graph.targets import resolve, signature, tags_of

Size: TypeAlias = Any  # an int, or a sympy expression in the sizes of the graph's inputs


@dataclass(eq=False, repr=False)
class Value:
    """A whole tensor, as one device would hold it. It is computed once and never changed, and compares by identity."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    # "computed" if it has a producer. Otherwise it is a source: an "input", "weight", "buffer" or "constant".
    kind: str = "computed"
    name: str = ""  # only a source has one
    producer: Operator | None = None
    requires_grad: bool = False
    in_frozen_model: bool = False  # as a weight's `Entry` has it

    # `capture.annotations` fills in the rest.

    # It depends on weights, changing buffers or chance, so another pipeline stage cannot just compute it again.
    varies: bool = False
    from_batch: bool = False  # it depends on the batch's values, and not only on its sizes
    narrow: bool = False  # it was traced in fp32, but autocast will make it 16 bits wide
    # The sizes of the parts that its last dim is about to be cut into, as for a fused query, key and value.
    sections: tuple[int, ...] = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{self.name or 'Value'}{list(self.shape)}"


@dataclass(eq=False, repr=False)
class Operator:
    """One call, which changes none of its arguments."""

    target: str  # such as "aten.add.Tensor" or "colo.linear": see `targets`
    arguments: dict[str, Any]  # by name, with a `Value` for each tensor. Read them as ``op["dim"]``
    outputs: list[Value]
    module: str = ""  # the path of the innermost module that was running
    block: str = ""  # the call of a repeated block that it belongs to
    name: str = ""  # unique in its graph, and the key of its strategy in plan.json
    autocasts: bool = True  # False where the model has turned autocast off

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.producer = self

    @property
    def family(self) -> str:
        """The target without its overload: "aten.add" for "aten.add.Tensor"."""
        return ".".join(self.target.split(".")[:2])

    @property
    def inputs(self) -> list[Value]:
        """Its tensor arguments in order, including those inside lists. An optional one that is None is left out."""
        return list(values_in(self.arguments.values()))

    @property
    def output(self) -> Value:
        """The first output. Most operators have only one."""
        return self.outputs[0]

    @property
    def function(self) -> Callable[..., Any]:
        return resolve(self.target)

    @property
    def is_random(self) -> bool:
        if self.target == "colo.attention":
            return self["dropout"] > 0
        return torch.Tag.nondeterministic_seeded in tags_of(self.target)

    def __getitem__(self, name: str) -> Any:
        """An argument by name, or its default if the call leaves it out."""
        if name in self.arguments:
            return self.arguments[name]
        return signature(self.target)[name]

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self.arguments.items())
        return f"{self.target}({arguments})"


def values_in(tree: Iterable[Any]) -> Iterator[Value]:
    """The values in nested lists and tuples, in order."""
    for item in tree:
        if isinstance(item, Value):
            yield item
        elif isinstance(item, list | tuple):
            yield from values_in(item)


def substitute(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments, with ``change`` applied to each leaf in order. Tuples become lists."""
    if isinstance(tree, dict):
        return {key: substitute(item, change) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [substitute(item, change) for item in tree]
    return change(tree)
