"""A block as one graph for torch.compile, with its collectives, its dropout and its weights' gradients inside.

The first shape of batch gets a compilation of its own, since many runs see no other. All later shapes share one in
which the sizes are arguments.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from colo import compat
from colo.kernels import operators as kernels
from colo.parallel.lowering import custom_ops
from colo.parallel.lowering.emit import Emitter, Runtime, Seed, SegmentFunction, plain_weight, shard_coordinates
from colo.parallel.lowering.low_rank import LowRankLayer
from colo.parallel.lowering.wiring import Operand, OperandLayouts, SegmentCall
from colo.parallel.weights.managed_weight import ManagedWeight
from colo.planner.cost.pricing import conversions
from colo.planner.graph import Operator, Sizes, Value
from colo.planner.handlers import Site, handler_for
from colo.tensor import Shard, ShardingSpec
from colo.tensor.seeds import derive, reseed
from colo.tensor.spec import gradient_layout, value_layout


class BlockCompiler:
    """Compiles one program's blocks. Those of one kind share their compilations."""

    def __init__(self, layouts: OperandLayouts, runtime: Runtime) -> None:
        self._layouts = layouts
        self._runtime = runtime
        self._first_sizes: tuple[int, ...] | None = None
        self._compiled: dict[Any, SegmentFunction] = {}
        self._handles: dict[ManagedWeight, custom_ops.WeightHandle] = {}

    def function(self, call: SegmentCall, sizes: Sizes) -> SegmentFunction:
        """As the function of an `Emitter`'s graph, except that no weight may come as a parameter."""
        if self._first_sizes is None:
            self._first_sizes = sizes.key
        is_dynamic = sizes.key != self._first_sizes
        emitter = _BlockEmitter(self._layouts, sizes, self._runtime, call)
        graph = emitter.graph()
        varying_sizes = []
        if is_dynamic:
            varying_sizes = _hoist_sizes(graph, self._graph_at_larger_sizes(call, sizes), emitter.varying_sizes)
        compiled = self._compile(call, graph, is_dynamic)

        preparers = []
        for operand in call.operands:
            if linear_uses := emitter.linear_uses[operand.value]:
                preparers.append(self._as_handle(linear_uses))
            else:
                preparers.append(self._as_tensor(call, operand, is_dynamic))
        device = self._runtime.device
        here = self._layouts.program.mesh.coordinates()
        coordinates = [here[axis] for axis in emitter.generator_axes or ()]
        is_random = any(op.is_random for op in call.segment.operators)

        def run(seed: Seed, *operands: Any) -> Sequence[Tensor]:
            tensors = [prepare(operand) for prepare, operand in zip(preparers, operands, strict=True)]
            token = torch.empty((), device=device, requires_grad=True)
            if is_random:
                reseed(device, seed.keys, coordinates)
            return compiled(seed, *tensors, token, torch.tensor(derive(seed.keys)), varying_sizes)

        return run

    def _graph_at_larger_sizes(self, call: SegmentCall, sizes: Sizes) -> fx.Graph:
        """So much larger that every rank's share of each size differs too."""
        ranks = self._layouts.program.mesh.size
        larger = Sizes({symbol: 2 * (size + 1) * ranks for symbol, size in sizes.bindings.items()})
        return _BlockEmitter(self._layouts, larger, self._runtime, call).graph()

    def _compile(self, call: SegmentCall, graph: fx.Graph, is_dynamic: bool) -> SegmentFunction:
        # Any size that was not found to vary is in the code, so equal code is safe to share.
        key = call.code_key, is_dynamic, graph.python_code("self").src
        if key not in self._compiled:
            self._compiled[key] = torch.compile(fx.GraphModule(nn.Module(), graph).forward, dynamic=is_dynamic)
        return self._compiled[key]

    def _as_handle(self, linear_uses: int) -> Callable[[Any], Tensor]:
        """What prepares a weight that the graph fetches itself, in `custom_ops.linear`."""
        fetcher = self._runtime.fetcher

        def prepare(weight: ManagedWeight) -> Tensor:
            for _ in range(linear_uses):
                fetcher.register_use(weight)
            if weight not in self._handles:
                self._handles[weight] = custom_ops.WeightHandle(fetcher, weight)
            return self._handles[weight].number

        return prepare

    def _as_tensor(self, call: SegmentCall, operand: Operand, is_dynamic: bool) -> Callable[[Any], Tensor]:
        """What prepares any other operand. A weight is fetched ahead of the block."""
        fetcher = self._runtime.fetcher
        readers = [op for op in call.segment.operators if operand in self._layouts.inputs(op)]
        for_product = all(map(self._layouts.only_multiplies, readers))
        fixed_dims = [dim for dim, size in enumerate(operand.value.shape) if isinstance(size, int)]

        def prepare(given: Any) -> Tensor:
            tensor = plain_weight(fetcher, given, for_product)
            if is_dynamic:
                compat.mark_static(tensor, fixed_dims)
            return tensor

        return prepare


class _BlockEmitter(Emitter):
    """Its graph takes a `Seed`, the operands, a token, the seed as a tensor, and the sizes that vary.

    A weight that only linear layers read comes as a `WeightHandle`'s number, and any other as a plain tensor.
    """

    def __init__(self, layouts: OperandLayouts, sizes: Sizes, runtime: Runtime, call: SegmentCall) -> None:
        super().__init__(layouts, sizes, runtime, call)
        self._token = self._graph.placeholder("token")
        self._seed_tensor = self._graph.placeholder("seed_tensor")
        self.varying_sizes = self._graph.placeholder("sizes")
        self.linear_uses = _linear_uses(layouts, call)
        self.generator_axes = _generator_axes(layouts, call)

    def _find_low_rank_layers(self) -> dict[Operator, LowRankLayer]:
        return {}  # the compiler fuses their additions

    def _convert(self, made: fx.Node, operand: Operand) -> fx.Node:
        mesh = self._layouts.program.mesh
        value, source = self._layouts.as_made(operand.value)
        target = operand.layout
        forward, backward = conversions(mesh, self._sizes, value, source, target)
        forward_route = backward_route = ""
        if forward.steps:
            forward_route = custom_ops.route(mesh, value_layout(source), value_layout(target))
        if value.requires_grad and backward.steps:
            backward_route = custom_ops.route(mesh, gradient_layout(target), gradient_layout(source))
        if not (forward_route or backward_route):
            return made
        result_shape = ShardingSpec(mesh, value_layout(target)).local_shape(forward.shape, units=forward.units)
        sizes = list(forward.shape), list(forward.units), list(result_shape)
        return self._call_in_order(custom_ops.convert, made, self._token, forward_route, backward_route, *sizes)

    def _operator(self, position: int, site: Site) -> fx.Node:
        op = site.op
        function, arguments = handler_for(op).localize(site)
        if op.target == "colo.linear" and op["weight"] in self.linear_uses:
            return self._linear(site, self._arguments(site, arguments, unfetched=op["weight"]))
        arguments = self._arguments(site, arguments, unfetched=None)
        if op.is_random and self.generator_axes is None:
            self._reseed(position, site)
        elif op.is_random and _split_axes(self._layouts, op) != self.generator_axes:
            key = f"{position} {shard_coordinates(site)}"
            dropout_arguments = arguments["input"], op["p"], self._seed_tensor, self._token, key
            return self._graph.call_function(custom_ops.dropout, dropout_arguments)
        return self._apply(op, function, arguments)

    def _fetch(self, weight: fx.Node, for_product: bool) -> fx.Node:
        return weight  # `BlockCompiler` has fetched it

    def _linear(self, site: Site, arguments: dict[str, Any]) -> fx.Node:
        """Autocast does not know `custom_ops.linear`, so its operands are cast here."""
        op = site.op
        dtype = op.output.dtype
        if self._runtime.narrow_dtype and op.autocasts:
            dtype = self._runtime.narrow_dtype
        x = self._graph.call_method("to", (arguments["x"], dtype))
        bias = arguments["bias"]
        if bias is not None:
            bias = self._graph.call_method("to", (bias, dtype))
        out_features = site.shape(op.output)[-1]
        trains = op["weight"].requires_grad
        return self._call_in_order(
            custom_ops.linear, x, bias, arguments["weight"], self._token, op["transposed"], out_features, trains
        )

    def _call_in_order(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        """Call a function that takes the token and returns a result and the next token."""
        result_and_token = self._graph.call_function(function, args)
        self._token = self._graph.call_function(operator.getitem, (result_and_token, 1))
        return self._graph.call_function(operator.getitem, (result_and_token, 0))


def _linear_uses(layouts: OperandLayouts, call: SegmentCall) -> Counter[Value]:
    """The weights that the block reads only as the matrix of linear layers, with no conversion, and how often."""
    uses: Counter[Value] = Counter()
    used_otherwise: set[Value] = set()
    for op in call.segment.operators:
        for operand in layouts.inputs(op):
            value = operand.value
            is_matrix = op.function is kernels.linear and op["weight"] is value and op.inputs.count(value) == 1
            if value.kind == "weight" and is_matrix and not layouts.is_converted(operand):
                uses[value] += 1
            else:
                used_otherwise.add(value)
    for value in used_otherwise:
        uses.pop(value, None)
    return uses


def _split_axes(layouts: OperandLayouts, op: Operator) -> tuple[int, ...]:
    """The mesh axes along which the operator's result is split."""
    layout = layouts.outputs(op)[0].layout
    return tuple(axis for axis, placement in enumerate(layout) if isinstance(placement, Shard))


def _generator_axes(layouts: OperandLayouts, call: SegmentCall) -> tuple[int, ...] | None:
    """The mesh axes along which torch's generator must differ while the block runs.

    One seed, set before the call, serves all the random operators that are split along the same axes. A dropout that is
    split otherwise draws its mask apart. If another operator is, there is no answer: each is then seeded as in an
    uncompiled block, which breaks the graph.
    """
    random_ops = [op for op in call.segment.operators if op.is_random]
    if not random_ops:
        return ()
    required = {_split_axes(layouts, op) for op in random_ops if op.family != "aten.dropout"}
    if not required:
        return _split_axes(layouts, random_ops[0])
    if len(required) == 1:
        return required.pop()
    return None


def _hoist_sizes(graph: fx.Graph, at_other_sizes: fx.Graph, sizes: fx.Node) -> list[Any]:
    """Make each number that differs between two graphs of one block an element of ``sizes``. Returns the elements."""
    numbers: list[Any] = []

    def hoist(mine: Any, other: Any) -> Any:
        if isinstance(mine, dict):
            return {key: hoist(item, other[key]) for key, item in mine.items()}
        if isinstance(mine, list | tuple):
            items = [hoist(*pair) for pair in zip(mine, other, strict=True)]
            return tuple(items) if isinstance(mine, tuple) else items
        if type(mine) not in (int, float) or repr(mine) == repr(other):  # by `repr`, since NaN is not equal to itself
            return mine
        numbers.append(mine)
        return graph.call_function(operator.getitem, (sizes, len(numbers) - 1))

    for node, other in list(zip(graph.nodes, at_other_sizes.nodes, strict=True)):
        with graph.inserting_before(node):
            node.args = hoist(node.args, other.args)
            node.kwargs = hoist(node.kwargs, other.kwargs)
    return numbers
