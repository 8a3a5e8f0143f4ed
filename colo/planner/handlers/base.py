"""What the planner asks about an operator: how it can be split, what that costs, and how to run one rank's share.

An operator without a handler still works, but every rank computes all of it. To have it split, give a *label* to each
dim of each tensor, as in an einsum. This is a whole handler for ``torch.mm``:

    @register_handler(torch.ops.aten.mm)
    class ProductOfTwoHandler(OperatorHandler):
        def strategies(self, op):
            left, right, output = ["rows", "inner"], ["inner", "columns"], ["rows", "columns"]
            return by_label(op, [left, right], [output])

Dims with the same label are cut together, and a dim labelled None is never cut. For each label, `by_label` makes one
`Strategy`, which says how each tensor is placed on the ranks of one mesh axis:

    name             left           right          output
    split rows       Shard(0)       PARTIAL_GRAD   Shard(0)
    split columns    PARTIAL_GRAD   Shard(1)       Shard(1)
    split inner      Shard(1)       Shard(0)       PARTIAL_SUM

- ``Shard(d)``: each rank has a slice of dim ``d``.
- ``PARTIAL_GRAD``: each rank has the whole input, but computes only a term of its gradient.
- ``PARTIAL_SUM``: each rank has a term of the output. So a label that no output has must be one that the operator
  *sums* over. Label the dim of a maximum, a softmax or a norm None.

A strategy promises that the operator, called on each rank's inputs, gives that rank's output. The planner picks one for
each mesh axis, and adds the collectives between operators, in forward and in backward. A handler does neither.

A `Site` is the operator with those picks made, as one rank sees it. For [8, 6] @ [6, 4] on a 2x2 mesh, under "split
rows" and "split inner", ``site.shape(op["self"])`` is (4, 3) and ``site.axes(op["self"], 1)`` is (1,). The methods that
price or run one rank's share are given a site:

        def flops(self, site):
            rows, inner = site.shape(site.op["self"])
            return 2.0 * rows * inner * site.shape(site.op.output)[1]

To add a handler to colo itself, put it in the module here that fits its subject, and call its operator in one of the
zoos in tests/planner/test_handlers.py. That test runs every strategy on real ranks against one process.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.flop_counter import FlopCounterMode

from colo import compat
from colo.comm.collectives import Group
from colo.planner.graph import Operator, Sizes, Value, as_call, substitute, tags_of
from colo.tensor import PARTIAL_GRAD, REPLICATED, Mesh, Shard, ShardingSpec
from colo.tensor.moves import Move
from colo.tensor.spec import Layout, Placement, axes_of


@dataclass(frozen=True)
class Strategy:
    """One way to run an operator along one mesh axis: a placement for each of its tensors."""

    name: str  # as plans show it. It is unique among the operator's strategies
    inputs: tuple[Placement, ...]  # in the order of `Operator.inputs`
    output: Placement | list[Placement]  # one for all outputs, or a list with one for each
    # If set, the number of ranks that split this way must divide it. Otherwise shards may differ in size.
    even: int | None = None


class Site:
    """An operator under one strategy for each mesh axis, as one rank sees it.

    ``inputs`` and ``outputs`` hold each tensor's layout, which is its placement on each axis. Pricing looks at rank 0,
    whose share is the largest.
    """

    def __init__(
        self,
        op: Operator,
        strategies: Sequence[Strategy],
        mesh: Mesh,
        sizes: Sizes,
        rank: int = 0,
        product_itemsize: int = 4,
        on_cpu: bool = True,
    ) -> None:
        self.on_cpu = on_cpu  # for pricing
        self.product_itemsize = product_itemsize  # the bytes of an element of a product's operands, for pricing
        self.op = op
        self.strategies = strategies
        self.mesh = mesh
        self.sizes = sizes
        self.rank = rank
        self.inputs: list[Layout] = []
        for index, value in enumerate(op.inputs):
            self.inputs.append(_layout_of(value, [strategy.inputs[index] for strategy in strategies]))
        self.outputs: list[Layout] = []
        for index, value in enumerate(op.outputs):
            self.outputs.append(_layout_of(value, [_output_placement(strategy, index) for strategy in strategies]))
        self._layouts = dict(zip(op.inputs + op.outputs, self.inputs + self.outputs, strict=True))

    def layout(self, value: Value) -> Layout:
        return self._layouts[value]

    def shape(self, value: Value) -> tuple[int, ...]:
        """The shape of this rank's share of an input or output. ``sizes.shape(value)`` is that of the whole."""
        spec = ShardingSpec(self.mesh, self.layout(value))
        return spec.local_shape(self.sizes.shape(value), self.rank, self.sizes.units(value))

    def numel(self, value: Value) -> int:
        return math.prod(self.shape(value))

    def axes(self, value: Value, dim: int) -> tuple[int, ...]:
        """The mesh axes that split a dim, which is counted from 0. There are none if the dim is whole."""
        return axes_of(self.layout(value), dim)

    def start(self, value: Value, dim: int) -> int:
        """The index in the whole tensor at which this rank's share of a dim begins."""
        spec = ShardingSpec(self.mesh, self.layout(value))
        start, _ = spec.ranges(dim, self.sizes.shape(value)[dim], self.rank, self.sizes.units(value)[dim])[0]
        return start

    def group(self, axes: Iterable[int]) -> Group:
        """The ranks that differ from this one only along these axes, for a collective inside the operator."""
        return Group.over(self.mesh, axes)

    def is_possible(self) -> bool:
        """Whether these strategies can be combined on this mesh, at these sizes."""
        for strategy in self.strategies:
            if strategy.even is not None and strategy.even % self._ranks_under(strategy):
                return False
        for value, layout in zip(self.op.inputs + self.op.outputs, self.inputs + self.outputs, strict=True):
            if not fits(value, layout, self.mesh, self.sizes):
                return False
        return True

    def _ranks_under(self, strategy: Strategy) -> int:
        """Several axes may have the same strategy, and then they cut one dim together."""
        ranks = 1
        for axis_size, picked in zip(self.mesh.shape, self.strategies, strict=True):
            if picked == strategy:
                ranks *= axis_size
        return ranks


def _output_placement(strategy: Strategy, index: int) -> Placement:
    if isinstance(strategy.output, list):
        return strategy.output[index]
    return strategy.output


def _layout_of(value: Value, placements: Sequence[Placement]) -> Layout:
    """The placements as a layout. A value without a gradient has no partial one, and so is simply replicated."""
    if value.requires_grad:
        return tuple(placements)
    return tuple(REPLICATED if placement is PARTIAL_GRAD else placement for placement in placements)


def fits(value: Value, layout: Layout, mesh: Mesh, sizes: Sizes) -> bool:
    """Whether a value can have this layout: each dim is cut in one way only, and leaves something for the last rank."""
    shards = {placement for placement in layout if isinstance(placement, Shard)}
    dims = {shard.dim for shard in shards}
    if len(dims) < len(shards):  # one dim is cut both in sections and as a whole
        return False
    spec = ShardingSpec(mesh, layout)
    for dim in dims:
        if not isinstance(value.shape[dim], int):  # a short batch may leave a rank no rows, or no positions
            continue
        _, length_on_last_rank = spec.ranges(dim, sizes(value.shape[dim]), mesh.size - 1)[0]
        if not length_on_last_rank:
            return False
    return True


class OperatorHandler:
    """What the planner knows about one family of operators. A subclass needs only `strategies`.

    A mistake in `strategies` or `localize` gives wrong numbers. One in `flops`, `saved`, `extra_bytes` or `collectives`
    gives a worse plan. One instance serves all of its operators, so it keeps no state.
    """

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        """The ways to split the operator along one mesh axis. Running it whole on every rank is always allowed too."""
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

    def extra_traffic(self, site: Site) -> float:
        """The bytes that forward reads and writes in passes of its own, besides its inputs and outputs once."""
        return 0.0

    def collectives(self, site: Site) -> list[tuple[Move, int, int, bool]]:
        """What the function from `localize` communicates: the kind, the axis, the bytes, and whether in backward."""
        return []

    def is_view(self, op: Operator) -> bool:
        """Whether the outputs share the first input's memory."""
        return False

    def precision(self, op: Operator) -> str:
        """How the operator runs under autocast.

        "bf16": it is a product, and computes in 16 bits. "fp32": its inputs are widened first. "any": it takes them as
        they come.
        """
        return "fp32"

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        """The function, and its arguments by name, that compute one rank's share.

        Override this if an argument holds a size or an index of the whole tensor, as a reshape's does. Leave tensors as
        `Value`s, and keep them in their order: each is replaced by the rank's share when the function is called.
        """
        return site.op.function, site.op.arguments


_Handler = TypeVar("_Handler", bound=type[OperatorHandler])
_registry: dict[str, OperatorHandler] = {}  # by target or by family
_fallbacks: dict[str, OperatorHandler] = {}  # by family


class _UnknownHandler(OperatorHandler):
    """For an operator that has none. It is never split, but its arithmetic is not taken to be free."""

    def flops(self, site: Site) -> float:
        """What torch counts for it, or else what it would take if it multiplied by each of its weight matrices."""
        op = site.op
        positions = math.prod(site.shape(op.output)[:-1])
        matrices = [value for value in op.inputs if value.varies and not value.from_batch and value.ndim > 1]
        is_applied = any(value.from_batch and value.dtype.is_floating_point for value in op.inputs)
        guess = 2.0 * positions * sum(math.prod(site.shape(value)[-2:]) for value in matrices) * is_applied
        return _counted_flops(site) or guess


def _counted_flops(site: Site) -> float:
    def concrete(argument: Any) -> Any:
        if isinstance(argument, Value):
            return torch.empty(site.shape(argument), dtype=argument.dtype, device="meta")
        return torch.device("meta") if isinstance(argument, torch.device) else site.sizes(argument)

    args, kwargs = as_call(site.op.function, substitute(site.op.arguments, concrete))
    try:
        with FlopCounterMode(display=False) as counter:
            site.op.function(*args, **kwargs)
    except Exception:  # it cannot run without data, for whatever reason
        return 0.0
    return counter.get_total_flops()


_DEFAULT = _UnknownHandler()


def register_handler(*operators: Any) -> Callable[[_Handler], _Handler]:
    """A class decorator that makes a handler serve these operators, in place of any earlier one.

    Name each as ``torch.ops.aten.add`` or ``"aten.add"``, or name one overload, such as ``"aten.max.other"``. The
    result of ``torch.library.custom_op`` serves too.
    """
    return _registering(_registry, operators)


def register_fallback(*families: str) -> Callable[[_Handler], _Handler]:
    """As `register_handler`, for a handler that splits nothing. Plans go on listing its operators as fallbacks."""
    return _registering(_fallbacks, families)


def _registering(table: dict[str, OperatorHandler], operators: Sequence[Any]) -> Callable[[_Handler], _Handler]:
    def register(handler_class: _Handler) -> _Handler:
        handler = handler_class()
        for operator in operators:
            name = compat.operator_name(operator)
            if not all(part.isidentifier() for part in name.split(".")):
                warnings.warn(f"{name} is not in torch.ops, so this handler will never be used.", stacklevel=2)
            table[name] = handler
        return handler_class

    return register


def aten(names: str) -> list[str]:
    """A short way to list families: ``aten("add mul")`` is ["aten.add", "aten.mul"]."""
    return [f"aten.{name}" for name in names.split()]


def registered(op: Operator) -> OperatorHandler | None:
    """The handler that can split an operator, or None if the operator is a fallback, which runs whole on every rank."""
    for name in (op.target, op.family):
        if name in _registry:
            return _registry[name]
    if torch.Tag.pointwise in tags_of(op.target):
        return _registry["aten.add"]
    return None


def handler_for(op: Operator) -> OperatorHandler:
    """The handler of any operator, also of a fallback."""
    return registered(op) or _fallbacks.get(op.family, _DEFAULT)


def rounds_its_operands(op: Operator) -> bool:
    """Whether it is a product under autocast. A user's operator may compute in bf16 and still take fp32 operands."""
    is_known = op.target.startswith(("aten.", "colo.")) or registered(op) is None
    return is_known and op.autocasts and handler_for(op).precision(op) == "bf16"


def all_strategies(op: Operator) -> list[Strategy]:
    """The strategies that every operator has, and then its handler's."""
    count = len(op.inputs)
    strategies = [Strategy("replicate", (REPLICATED,) * count, REPLICATED)]
    if any(output.requires_grad for output in op.outputs):
        # Backward is linear in the gradient, so any operator can pass a partial gradient on to its inputs.
        strategies.append(Strategy("replicate with partial gradient", (PARTIAL_GRAD,) * count, PARTIAL_GRAD))
    strategies.extend(handler_for(op).strategies(op))
    return strategies
