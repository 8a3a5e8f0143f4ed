"""A captured forward pass: pure operators on values with symbolic sizes. It pickles, and holds no weights."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor

from colo.errors import ColoError
from colo.kernels import operators as kernels

Size: TypeAlias = Any  # an int, or a sympy expression in the sizes of the inputs
ROWS = sympy.Symbol("rows", integer=True, positive=True)


class CaptureError(ColoError):
    """Why a model has no graph that would compute what it computes."""


@dataclass(eq=False, repr=False)
class Value:
    """A tensor. ``kind`` is input, weight, buffer, constant or computed."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    kind: str = "computed"
    name: str = ""
    producer: Operator | None = None
    requires_grad: bool = False
    varies: bool = False  # depends on weights, changing buffers or chance, so another stage cannot just recompute it
    from_batch: bool = False
    narrow: bool = False  # is bf16 where products are
    sections: tuple[int, ...] = ()  # the sizes of the parts that its last dim is about to be cut into

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{self.name or 'Value'}{list(self.shape)}"


@dataclass(eq=False, repr=False)
class Operator:
    """One call. ``target`` is an overload such as ``aten.add.Tensor``, or ``colo.`` and a function in `kernels`."""

    target: str
    arguments: dict[str, Any]
    outputs: list[Value]
    module: str = ""  # the innermost module that was running
    block: str = ""  # the call of a repeated block that it belongs to
    name: str = ""
    autocasts: bool = True

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.producer = self

    @property
    def family(self) -> str:
        """The target without its overload."""
        return ".".join(self.target.split(".")[:2])

    @property
    def inputs(self) -> list[Value]:
        """Its tensor arguments, in order."""
        return list(values_in(self.arguments.values()))

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def function(self) -> Callable[..., Any]:
        return resolve(self.target)

    @property
    def is_random(self) -> bool:
        if self.target == "colo.attention":
            return self["dropout"] > 0
        return torch.Tag.nondeterministic_seeded in getattr(self.function, "tags", ())

    def __getitem__(self, name: str) -> Any:
        """An argument by name, or its default."""
        return self.arguments[name] if name in self.arguments else signature(self.target)[name]

    def __repr__(self) -> str:
        return f"{self.target}({', '.join(f'{key}={value}' for key, value in self.arguments.items())})"


@functools.cache
def resolve(target: str) -> Any:
    space, *names = target.split(".")
    return functools.reduce(getattr, names, kernels if space == "colo" else getattr(torch.ops, space))


@functools.cache
def signature(target: str) -> dict[str, Any]:
    """Each argument's default, in order."""
    function = resolve(target)
    if hasattr(function, "_schema"):
        return {argument.name: argument.default_value for argument in function._schema.arguments}
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def as_call(function: Any, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Arguments by name as positional and keyword ones."""
    args, kwargs = [], dict(arguments)
    for argument in function._schema.arguments if hasattr(function, "_schema") else ():
        if argument.kwarg_only or argument.name not in kwargs:
            break
        args.append(kwargs.pop(argument.name))
    return args, kwargs


def values_in(tree: Iterable[Any]) -> Iterator[Value]:
    for item in tree:
        if isinstance(item, Value):
            yield item
        elif isinstance(item, list | tuple):
            yield from values_in(item)


def substitute(tree: Any, change: Callable[[Any], Any]) -> Any:
    """The same nest of arguments, with ``change`` applied to each leaf in order."""
    if isinstance(tree, dict):
        return {key: substitute(item, change) for key, item in tree.items()}
    return [substitute(item, change) for item in tree] if isinstance(tree, list | tuple) else change(tree)


def rows_in(size: Size) -> Size | None:
    """How long one row of the batch is along a dim of this size, or None if the dim does not count rows."""
    if isinstance(size, int) or ROWS not in size.free_symbols:
        return None
    return _per_row(size)


@functools.cache
def _per_row(size: Size) -> Size | None:
    unit = sympy.cancel(size / ROWS) if size.is_polynomial(ROWS) else size
    return None if ROWS in unit.free_symbols else unit


class Sizes:
    """Numbers for the symbols."""

    def __init__(self, bindings: Mapping[Any, int]) -> None:
        self.bindings = dict(bindings)
        self.key = tuple(self.bindings.values())
        self._known: dict[Any, Any] = {}

    def __call__(self, size: Any) -> Any:
        """A number for a symbolic size, and anything else as it is."""
        if not isinstance(size, sympy.Basic):
            return size
        if size not in self._known:
            number = size.xreplace({symbol: sympy.Integer(value) for symbol, value in self.bindings.items()})
            is_boolean = isinstance(number, bool | sympy.logic.boolalg.BooleanAtom)
            self._known[size] = bool(number) if is_boolean else int(number) if number.is_integer else float(number)
        return self._known[size]

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self, value.shape))

    def units(self, value: Value) -> tuple[int, ...]:
        """A dim that counts rows is cut only between rows, so that it lines up with the batch however it is folded."""
        return tuple(max(1, self(rows_in(size) or 1)) for size in value.shape)

    def with_rows(self, rows: int) -> Sizes:
        return Sizes({symbol: rows if symbol == ROWS else size for symbol, size in self.bindings.items()})


@dataclass(eq=False)
class Graph:
    operators: list[Operator]  # first, so that pickle meets them in order and does not recurse deeply
    inputs: list[Value]
    outputs: dict[str, Value]
    updates: dict[str, Value] = field(default_factory=dict)  # new values for buffers
    constants: dict[str, Tensor] = field(default_factory=dict)
    guards: list[Any] = field(default_factory=list)  # what the model's Python code assumed of the sizes
    masks: list[tuple[list[Operator], str]] = field(default_factory=list)  # removed masks, and what each came to
    example: Sizes = field(default_factory=lambda: Sizes({}))
    reads: list[tuple[str, str]] = field(default_factory=list)  # the path and name of each attribute that it bakes in
    filled: list[str] = field(default_factory=list)  # containers that the model's forward changes, and the graph not

    @property
    def results(self) -> list[Value]:
        return [*self.outputs.values(), *self.updates.values()]

    def users(self) -> dict[Value, list[Operator]]:
        users = defaultdict(list)
        for operator in self.operators:
            for value in operator.inputs:
                users[value].append(operator)
        return users

    def weights(self) -> dict[str, Value]:
        return {value.name: value for op in self.operators for value in op.inputs if value.kind == "weight"}

    def needed_for(self, values: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Operator]:
        """The operators that these values depend on, in order, without looking behind values where ``stop`` holds."""
        needed, frontier = set(), list(values)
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
                if actual != (size if isinstance(size, int) else bindings.setdefault(size, actual)):
                    return None
        # Export assumes that no size is 1. One row must be treated like many, since it is part of a larger batch.
        checked = Sizes(bindings).with_rows(max(2, bindings.get(ROWS, 2)))
        if min(checked.key, default=2) < 2 or not all(map(checked, self.guards)):
            return None
        same_masks = all(self.mask_kind(operators, checked) == kind for operators, kind in self.masks)
        return Sizes(bindings) if same_masks else None

    def mask_kind(self, operators: Sequence[Operator], sizes: Sizes) -> str:
        """Compute an attention mask that depends on sizes alone, and say if it is "causal", "open" or "other"."""
        sizes = sizes.with_rows(2)
        known: dict[Value, Tensor] = {}

        def concrete(item: Any) -> Any:
            if isinstance(item, Value):
                return known[item] if item.producer else self.constants[item.name]
            return sizes(item)

        for operator in operators:
            args, kwargs = as_call(operator.function, substitute(operator.arguments, concrete))
            result = operator.function(*args, **kwargs)
            known.update(zip(operator.outputs, [result] if isinstance(result, Tensor) else result, strict=True))
        mask = known[operators[-1].output]
        allowed = mask if mask.dtype is torch.bool else mask == 0
        if mask.dtype is not torch.bool and not (allowed | (mask <= torch.finfo(mask.dtype).min / 2)).all():
            return "other"
        if allowed.all():
            return "open"
        square = mask.ndim >= 2 and mask.shape[-1] == mask.shape[-2]
        return (
            "causal" if square and (allowed == torch.ones(mask.shape[-2:], dtype=torch.bool).tril()).all() else "other"
        )
