"""A block as one graph for torch.compile, with its collectives, its dropout and its weights' gradients inside.

The first shape of batch gets a compilation of its own, since many runs see no other. All later shapes share one in
which the sizes are arguments.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from colo import compat
from colo.kernels import operators as kernels
from colo.parallel.lowering import custom_ops
from colo.parallel.lowering.emit import Emitter, Runtime, Seed, own_part, plain_weight
from colo.parallel.lowering.wiring import Call, Operand, OperandLayouts
from colo.parallel.weights.collectives import ManagedWeight
from colo.planner.cost.pricing import conversions
from colo.planner.graph import Operator, Sizes, Value
from colo.planner.handlers import Site, handler_for
from colo.tensor import Conversion, Shard, ShardingSpec
from colo.tensor.seeds import derive, reseed
from colo.tensor.spec import Layout, describe, gradient_layout, value_layout


class _BlockEmitter(Emitter):
    """Its module is called with a `Seed`, the operands, a token, the seed as a tensor, and the sizes that vary.

    A weight that only linear layers read comes as an `custom_ops.Handle`'s number, and any other as a plain tensor.
    """

    def __init__(self, layouts: OperandLayouts, sizes: Sizes, runtime: Runtime, call: Call) -> None:
        super().__init__(layouts, sizes, runtime, call)
        self._token, self._seed_tensor = self._graph.placeholder("token"), self._graph.placeholder("seed_tensor")
        self.varying = self._graph.placeholder("sizes")
        self.projections = _projections(layouts, call)
        self.shared_axes = _axes_of_shared_generator(layouts, call)

    def _convert(self, made: fx.Node, operand: Operand) -> fx.Node:
        (value, source), target, mesh = self._layouts.as_made(operand[0]), operand[1], self._layouts.program.mesh
        there, back = conversions(mesh, self._sizes, value, source, target)

        def route(conversion: Conversion, start: Layout, end: Layout) -> str:
            return f"{mesh} {describe(start)} {describe(end)}" if conversion.steps else ""

        forward = route(there, value_layout(source), value_layout(target))
        backward = route(back, gradient_layout(target), gradient_layout(source)) if value.requires_grad else ""
        if not (forward or backward):
            return made
        result_shape = ShardingSpec(mesh, value_layout(target)).local_shape(there.shape, units=there.units)
        sizes = list(there.shape), list(there.units), list(result_shape)
        return self._in_order(
            self._graph.call_function(custom_ops.convert, (made, self._token, forward, backward, *sizes))
        )

    def _operator(self, position: int, site: Site) -> fx.Node:
        op = site.op
        function, arguments = handler_for(op).localize(site)
        if op.target == "colo.linear" and op["weight"] in self.projections:
            return self._project(site, self._arguments(site, arguments, unfetched=op["weight"]))
        arguments = self._arguments(site, arguments, unfetched=None)
        if op.is_random and self.shared_axes is None:
            self._reseed(position, site)
        elif op.is_random and _split_axes(self._layouts, op) != self.shared_axes:
            key = f"{position} {own_part(site)}"
            return self._graph.call_function(
                custom_ops.dropout, (arguments["input"], op["p"], self._seed_tensor, self._token, key)
            )
        return self._apply(op, function, arguments)

    def _fetch(self, weight: fx.Node, for_product: bool) -> fx.Node:
        return weight

    def _project(self, site: Site, arguments: dict[str, Any]) -> fx.Node:
        op = site.op
        dtype = self._runtime.narrow_dtype if self._runtime.narrow_dtype and op.autocasts else op.output.dtype
        x, bias = self._graph.call_method("to", (arguments["x"], dtype)), arguments["bias"]
        if bias is not None:
            bias = self._graph.call_method("to", (bias, dtype))
        facts = op["transposed"], site.shape(op.output)[-1], op["weight"].requires_grad
        return self._in_order(
            self._graph.call_function(custom_ops.project, (x, bias, arguments["weight"], self._token, *facts))
        )

    def _in_order(self, result_and_token: fx.Node) -> fx.Node:
        self._token = self._graph.call_function(operator.getitem, (result_and_token, 1))
        return self._graph.call_function(operator.getitem, (result_and_token, 0))


def _projections(layouts: OperandLayouts, call: Call) -> dict[Value, int]:
    """The weights that the block reads only as the matrix of linear layers, just as they lie, and how often."""
    counts: dict[Value, int] = {}
    others: set[Value] = set()
    for op in call.segment.operators:
        for operand in layouts.inputs(op):
            value = operand[0]
            is_matrix = op.function is kernels.linear and op["weight"] is value and op.inputs.count(value) == 1
            if value.kind == "weight" and is_matrix and operand == layouts.as_made(value):
                counts[value] = counts.get(value, 0) + 1
            else:
                others.add(value)
    return {value: count for value, count in counts.items() if value not in others}


def _split_axes(layouts: OperandLayouts, op: Operator) -> tuple[int, ...]:
    return tuple(axis for axis, at in enumerate(layouts.outputs(op)[0][1]) if isinstance(at, Shard))


def _axes_of_shared_generator(layouts: OperandLayouts, call: Call) -> tuple[int, ...] | None:
    """The mesh axes along which torch's generator must differ while the block runs.

    One seed, set before the call, serves all the random operators that are split along the same axes. A dropout that is
    split otherwise draws its mask apart. If another operator is, there is no answer: each is then seeded as in an
    uncompiled block, which breaks the graph.
    """
    random = [op for op in call.segment.operators if op.is_random]
    bound = [_split_axes(layouts, op) for op in random if op.family != "aten.dropout"]
    if len(set(bound)) > 1:
        return None
    return (bound or [_split_axes(layouts, op) for op in random] or [()])[0]


def _hoist_sizes(graph: fx.Graph, at_other_sizes: fx.Graph, sizes: fx.Node) -> list[Any]:
    """Make each number that differs between two graphs of one block an element of ``sizes``. Returns the elements."""
    numbers: list[Any] = []

    def hoist(mine: Any, other: Any) -> Any:
        if isinstance(mine, dict):
            return {key: hoist(item, other[key]) for key, item in mine.items()}
        if isinstance(mine, list | tuple):
            items = [hoist(*pair) for pair in zip(mine, other, strict=True)]
            return tuple(items) if isinstance(mine, tuple) else items
        if type(mine) not in (int, float) or repr(mine) == repr(other):
            return mine
        numbers.append(mine)
        return graph.call_function(operator.getitem, (sizes, len(numbers) - 1))

    for node, other in list(zip(graph.nodes, at_other_sizes.nodes, strict=True)):
        with graph.inserting_before(node):
            node.args, node.kwargs = hoist(node.args, other.args), hoist(node.kwargs, other.kwargs)
    return numbers


class BlockCompiler:
    """Compiles one program's blocks. Those of one kind share their compilations."""

    def __init__(self, layouts: OperandLayouts, runtime: Runtime) -> None:
        self._layouts, self._runtime = layouts, runtime
        self._first_sizes: tuple[int, ...] | None = None
        self._compiled: dict[Any, Callable[..., Sequence[Tensor]]] = {}
        self._handles: dict[ManagedWeight, custom_ops.Handle] = {}

    def function(self, call: Call, sizes: Sizes) -> Callable[..., Sequence[Tensor]]:
        """As the module of an `Emitter`, except that no weight may be a parameter."""
        layouts, runtime = self._layouts, self._runtime
        if self._first_sizes is None:
            self._first_sizes = sizes.key
        dynamic = sizes.key != self._first_sizes
        emitter = _BlockEmitter(layouts, sizes, runtime, call)
        graph, numbers = emitter.graph(), []
        if dynamic:
            # So much larger that every rank's share of each size differs too.
            larger = Sizes(
                {symbol: 2 * (size + 1) * layouts.program.mesh.size for symbol, size in sizes.bindings.items()}
            )
            numbers = _hoist_sizes(graph, _BlockEmitter(layouts, larger, runtime, call).graph(), emitter.varying)
        # Any size that was not found to vary is in the code, so equal code is safe to share.
        key = call.likeness, dynamic, graph.python_code("self").src
        if key not in self._compiled:
            self._compiled[key] = torch.compile(fx.GraphModule(nn.Module(), graph).forward, dynamic=dynamic)
        compiled = self._compiled[key]

        here = layouts.program.mesh.coordinates()
        part = [here[axis] for axis in emitter.shared_axes or ()]
        is_random = any(op.is_random for op in call.segment.operators)
        inputs = [
            self._input(call, operand, emitter.projections.get(operand[0], 0), dynamic) for operand in call.operands
        ]

        def run(seed: Seed, *operands: Any) -> Sequence[Tensor]:
            tensors = [prepare(operand) for prepare, operand in zip(inputs, operands, strict=True)]
            token = torch.empty((), device=runtime.device, requires_grad=True)
            if is_random:
                reseed(runtime.device, seed.keys, part)
            return compiled(seed, *tensors, token, torch.tensor(derive(seed.keys)), numbers)

        return run

    def _input(self, call: Call, operand: Operand, projections: int, dynamic: bool) -> Callable[[Any], Tensor]:
        """What turns an operand into the tensor that the compiled graph takes."""
        layouts, fetcher, value = self._layouts, self._runtime.fetcher, operand[0]
        for_product = all(layouts.only_multiplies(op) for op in call.segment.operators if operand in layouts.inputs(op))
        fixed_dims = [dim for dim, size in enumerate(value.shape) if isinstance(size, int)]

        def handle(weight: ManagedWeight) -> Tensor:
            for _ in range(projections):
                fetcher.track(weight)
            if weight not in self._handles:
                self._handles[weight] = custom_ops.Handle(fetcher, weight)
            return self._handles[weight].number

        def tensor(given: Any) -> Tensor:
            plain = plain_weight(fetcher, given, for_product)
            if dynamic:
                compat.mark_static(plain, fixed_dims)
            return plain

        return handle if projections else tensor
