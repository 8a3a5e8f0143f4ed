"""What the planner asks about an operator: how it can be split, what that costs, and how to run one share."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from colo.comm.collectives import Group
from colo.kernels.products import grouped_product
from colo.planner.graph import Operator, Sizes, Value, rows_in
from colo.tensor import PARTIAL_GRAD, PARTIAL_SUM, REPLICATED, Mesh, Shard, ShardingSpec
from colo.tensor.moves import Move
from colo.tensor.spec import Layout, Placement, axes_of

Labels = Sequence[Hashable | None]


@dataclass(frozen=True)
class Strategy:
    """One way to run an operator along one mesh axis.

    ``inputs`` follow `Operator.inputs`. ``output`` is one placement for all outputs, or a list with one for each. If
    ``even`` is set, the number of ranks that split this way must divide it.
    """

    name: str
    inputs: tuple[Placement, ...]
    output: Placement | list[Placement]
    even: int | None = None


class Site:
    """An operator under one strategy for each mesh axis, as one rank sees it."""

    def __init__(self, op: Operator, strategies: Sequence[Strategy], mesh: Mesh, sizes: Sizes, rank: int = 0) -> None:
        self.op, self.strategies, self.mesh, self.sizes, self.rank = op, strategies, mesh, sizes, rank
        self.inputs = [plain(value, (s.inputs[at] for s in strategies)) for at, value in enumerate(op.inputs)]
        self.outputs = [
            plain(value, (s.output[at] if isinstance(s.output, list) else s.output for s in strategies))
            for at, value in enumerate(op.outputs)
        ]
        self._layouts = dict(zip(op.inputs + op.outputs, self.inputs + self.outputs, strict=True))

    def layout(self, value: Value) -> Layout:
        return self._layouts[value]

    def shape(self, value: Value) -> tuple[int, ...]:
        """This rank's share of an input or output."""
        spec = ShardingSpec(self.mesh, self.layout(value))
        return spec.local_shape(self.sizes.shape(value), self.rank, self.sizes.units(value))

    def numel(self, value: Value) -> int:
        return math.prod(self.shape(value))

    def axes(self, value: Value, dim: int) -> tuple[int, ...]:
        """The mesh axes that split a dim."""
        return axes_of(self.layout(value), dim)

    def start(self, value: Value, dim: int) -> int:
        """Where this rank's share of a dim begins."""
        spec = ShardingSpec(self.mesh, self.layout(value))
        return spec.ranges(dim, self.sizes.shape(value)[dim], self.rank, self.sizes.units(value)[dim])[0][0]

    def group(self, axes: Iterable[int]) -> Group:
        return Group.over(self.mesh, axes)

    def is_possible(self) -> bool:
        for strategy in self.strategies:
            ranks = math.prod(n for n, other in zip(self.mesh.shape, self.strategies, strict=True) if other == strategy)
            if strategy.even is not None and strategy.even % ranks:
                return False
        pairs = zip(self.op.inputs + self.op.outputs, self.inputs + self.outputs, strict=True)
        return all(fits(value, layout, self.mesh, self.sizes) for value, layout in pairs)


def plain(value: Value, placements: Iterable[Placement]) -> Layout:
    """A value without a gradient has no partial one."""
    return tuple(REPLICATED if at is PARTIAL_GRAD and not value.requires_grad else at for at in placements)


def fits(value: Value, layout: Layout, mesh: Mesh, sizes: Sizes) -> bool:
    """Whether each dim is cut in one way only, and leaves something for the last rank. Only rows may run out."""
    shards = {at for at in layout if isinstance(at, Shard)}
    if len({shard.dim for shard in shards}) < len(shards):
        return False
    last = ShardingSpec(mesh, layout)
    cut = [shard.dim for shard in shards if rows_in(value.shape[shard.dim]) is None]
    return all(last.ranges(dim, sizes(value.shape[dim]), mesh.size - 1)[0][1] for dim in cut)


class OperatorHandler:
    """Knows one family of operators. Only `strategies` must be written; running replicated is always allowed too."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        """The ways to split the operator along one mesh axis. Those for a whole mesh are their product."""
        yield from ()

    def flops(self, site: Site) -> float:
        """The matrix-product work of one rank's forward pass. Moving the operands through memory is priced anyway."""
        return 0.0

    def saved(self, op: Operator) -> list[Value]:
        """The inputs and outputs that autograd keeps for backward."""
        return op.inputs

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        """Memory besides the operands: what is kept for backward, and what is needed only while it runs."""
        return 0.0, 0.0

    def collectives(self, site: Site) -> list[tuple[Move, int, int, bool]]:
        """What `localize` itself communicates: the kind, the axis, the bytes, and whether in backward."""
        return []

    def is_view(self, op: Operator) -> bool:
        """Whether the outputs share the first input's memory."""
        return False

    def precision(self, op: Operator) -> str:
        """With bf16 products, whether it computes in "bf16", needs "fp32" inputs, or takes "any"."""
        return "fp32"

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        """The function and arguments for one rank's share. Keep the tensor arguments in their order."""
        return site.op.function, site.op.arguments


class _GroupedProductHandler(OperatorHandler):
    """The experts of a layer. They are not split, so this is a fallback too, but they multiply as other products do."""

    def precision(self, op: Operator) -> str:
        return "bf16"

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        if len(op.inputs) != 3 or op.arguments.get("bias") or op.arguments.get("out_dtype"):
            return super().localize(site)

        def experts(x: Any, weight: Any, offsets: Any) -> Any:
            return grouped_product(x, weight, offsets, otherwise=op.function)

        return experts, dict(zip(("x", "weight", "offsets"), op.inputs, strict=True))


_Handler = TypeVar("_Handler", bound=type[OperatorHandler])
_registry: dict[str, OperatorHandler] = {}
_FALLBACK = OperatorHandler()
_UNSPLIT = dict.fromkeys(("aten._grouped_mm", "transformers.grouped_mm_fallback"), _GroupedProductHandler())


def register_handler(*operators: Any) -> Callable[[_Handler], _Handler]:
    """A class decorator. Name operators as ``torch.ops.aten.add``, ``"aten.add"`` or one overload of them."""

    def register(kind: _Handler) -> _Handler:
        _registry.update(dict.fromkeys(map(str, operators), kind()))
        return kind

    return register


def aten(names: str) -> list[str]:
    return [f"aten.{name}" for name in names.split()]


def registered(op: Operator) -> OperatorHandler | None:
    found = _registry.get(op.target) or _registry.get(op.family)
    tagged = any(tag.name == "pointwise" for tag in getattr(op.function, "tags", ())) if found is None else False
    return _registry["aten.add"] if tagged else found


def handler_for(op: Operator) -> OperatorHandler:
    return registered(op) or _UNSPLIT.get(op.family, _FALLBACK)


def all_strategies(op: Operator) -> list[Strategy]:
    """Backward is linear in the gradient, so any operator can pass a partial gradient on to its inputs."""
    count = len(op.inputs)
    found = [Strategy("replicate", (REPLICATED,) * count, REPLICATED)]
    if any(output.requires_grad for output in op.outputs):
        found.append(Strategy("replicate with partial gradient", (PARTIAL_GRAD,) * count, PARTIAL_GRAD))
    return found + list(handler_for(op).strategies(op))


def by_label(
    op: Operator, inputs: Sequence[Labels], outputs: Sequence[Labels], names: Mapping[Any, str] | None = None
) -> Iterator[Strategy]:
    """A strategy for each label, as in an einsum: split the dims that have it, and sum if no output has it.

    A dim that is labelled None is never split, and one of size 1 is broadcast.
    """
    operands = list(zip(op.inputs, inputs, strict=True))
    longer = [[label if size != 1 else None for label, size in zip(ls, v.shape, strict=True)] for v, ls in operands]
    results = [
        [label if size != 1 else None for label, size in zip(ls, v.shape, strict=True)]
        for v, ls in zip(op.outputs, outputs, strict=True)
    ]
    for label in dict.fromkeys(label for labels in (*results, *longer) for label in labels if label is not None):
        if all(labels.count(label) <= 1 for labels in longer):
            yield Strategy(
                f"split {(names or {}).get(label) or (label if isinstance(label, str) else f'dim {label}')}",
                tuple(Shard(labels.index(label)) if label in labels else PARTIAL_GRAD for labels in longer),
                [Shard(labels.index(label)) if label in labels else PARTIAL_SUM for labels in results],
            )


def broadcast(value: Value, labels: Labels) -> Labels:
    """The labels of an operand whose dims line up with the last of ``labels``."""
    return labels[len(labels) - value.ndim :]


def all_but(value: Value, *dims: int) -> list[int | None]:
    """Each dim labelled by its number, except these."""
    return [None if value.ndim and dim in [d % value.ndim for d in dims] else dim for dim in range(value.ndim)]
