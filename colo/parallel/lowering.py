"""Turn a `Program` into this rank's FX graphs on plain local tensors, for one shape of batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from colo.parallel.blocks import checkpointed
from colo.planner.costs import conversions
from colo.planner.graph import Operator, Sizes, Value, as_call, substitute
from colo.planner.handlers import Site, handler_for
from colo.planner.inventory import Inventory, install, tensor_at
from colo.planner.program import Program, result_layout, stages_using, whole_layout
from colo.planner.segments import Segment
from colo.tensor import ColoParameter, Conversion, Shard, ShardingSpec
from colo.tensor.mesh import world_rank
from colo.tensor.seeds import reseed
from colo.tensor.spec import Layout, value_layout

Operand = tuple[Value, Layout]


@dataclass(frozen=True)
class Runtime:
    """What lowered code needs from the engine."""

    model: nn.Module
    inventory: Inventory
    device: torch.device
    autocasts: bool
    fetch_ahead: Callable[[Tensor], Tensor]
    catch_up: Callable[[], None]  # does work that backward has put off


class _Convert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, there: Conversion, back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return there(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.back(grad), None, None


class _Lowering:
    """Shared by the stages of one program at one shape."""

    def __init__(self, program: Program, sizes: Sizes, runtime: Runtime) -> None:
        self.program, self.sizes, self.runtime = program, sizes, runtime
        self.site = functools.cache(self._site)
        self._conversions: dict[Any, Callable[[Tensor], Tensor] | None] = {}

    def layout(self, value: Value) -> Layout:
        """As it is made."""
        if value.producer:
            return self.site(value.producer).outputs[value.producer.outputs.index(value)]
        return self.program.weight_layouts[value.name] if value.kind == "weight" else whole_layout(self.program.mesh)

    def converter(self, value: Value, target: Layout) -> Callable[[Tensor], Tensor] | None:
        key = value.shape, value.requires_grad, self.layout(value), target
        if key not in self._conversions:
            self._conversions[key] = None if key[2] == target else self._converter(value, target)
        return self._conversions[key]

    def _converter(self, value: Value, target: Layout) -> Callable[[Tensor], Tensor] | None:
        there, back = conversions(self.program.mesh, self.sizes, value, self.layout(value), target)
        if not there.steps and not (value.requires_grad and back.steps):
            return None

        def convert(tensor: Tensor) -> Tensor:
            return _Convert.apply(tensor, there, functools.partial(back, meanwhile=self.runtime.catch_up))

        return torch.compiler.disable(convert)

    def operands(self, segment: Segment) -> list[Operand]:
        """What a segment is called with. Its caller converts them, so that segments can share a conversion."""
        outside = set(segment.inputs)
        wanted = ((v, at) for op in segment.operators for v, at in zip(op.inputs, self.site(op).inputs, strict=True))
        return list(dict.fromkeys(operand for operand in wanted if operand[0] in outside))

    def products(self, segment: Segment) -> list[Operand]:
        """What a segment computes, in every layout that it has it in."""
        ends = ((op.outputs + op.inputs, self.site(op).outputs + self.site(op).inputs) for op in segment.operators)
        outside = set(segment.inputs)
        return list(dict.fromkeys(each for end in ends for each in zip(*end, strict=True) if each[0] not in outside))

    def forms(self, operand: Operand) -> tuple[Operand, Operand]:
        """An operand, and what it is converted from."""
        return operand, (operand[0], self.layout(operand[0]))

    def module(self, segment: Segment, results: Sequence[Operand]) -> fx.GraphModule:
        """``module(seed, *operands)`` gives the results."""
        graph = fx.Graph()
        seed = graph.placeholder("seed")
        nodes = {operand: graph.placeholder(f"x{at}") for at, operand in enumerate(self.operands(segment))}
        for position, op in enumerate(segment.operators):
            site = self.site(op)
            for value, layout in zip(op.inputs, site.inputs, strict=True):
                if (value, layout) not in nodes:
                    made, convert = nodes[value, self.layout(value)], self.converter(value, layout)
                    nodes[value, layout] = graph.call_function(convert, (made,)) if convert else made
            if op.is_random:
                graph.call_function(self._seeder(position, site), (seed,))
            result = self._emit(graph, site, [nodes[operand] for operand in zip(op.inputs, site.inputs, strict=True)])
            for index, operand in enumerate(zip(op.outputs, site.outputs, strict=True)):
                nodes[operand] = graph.call_function(_pick, (result, index)) if _returns_many(op) else result
        graph.output([nodes[operand] for operand in results])
        return fx.GraphModule(nn.Module(), graph)

    def _site(self, op: Operator) -> Site:
        return Site(op, self.program.strategies[op], self.program.mesh, self.sizes, world_rank())

    def _emit(self, graph: fx.Graph, site: Site, operands: list[fx.Node]) -> fx.Node:
        op, handler, remaining = site.op, handler_for(site.op), iter(operands)
        function, arguments = handler.localize(site)
        exact = self.runtime.autocasts and not op.autocasts
        widens = exact or (self.runtime.autocasts and handler.precision(op) == "fp32")

        def concrete(item: Any) -> Any:
            if isinstance(item, Value):
                node = next(remaining)
                return graph.call_method("float", (node,)) if widens and item.narrow else node
            return self.runtime.device if isinstance(item, torch.device) else self.sizes(item)

        # Groups and windows are no literals that FX could print, so they are bound to the function.
        bound = {key: value for key, value in arguments.items() if key in ("group", "window")}
        args, kwargs = as_call(function, substitute({k: v for k, v in arguments.items() if k not in bound}, concrete))
        if any(value is not None for value in bound.values()) or exact:
            function = _wrapped(function, bound, self.runtime.device.type if exact else None)
        return graph.call_function(function, tuple(args), kwargs)

    def _seeder(self, position: int, site: Site) -> Callable[[Any], None]:
        """Replicas must draw the same numbers, and shards different ones."""
        here = self.program.mesh.coordinates()
        part = [here[axis] for axis, at in enumerate(site.outputs[0]) if isinstance(at, Shard)]

        def seed_operator(seed: Any) -> None:
            reseed(self.runtime.device, seed.keys, position, part)

        return torch.compiler.disable(seed_operator)


@dataclass
class _Seed:
    """An object, because a compiled block would take plain numbers for constants."""

    keys: tuple[int, int]


def _pick(results: Sequence[Tensor], index: int) -> Tensor:
    return results[index]


def _returns_many(op: Operator) -> bool:
    returns = getattr(getattr(op.function, "_schema", None), "returns", None)
    return len(op.outputs) > 1 or bool(returns and str(returns[0].type).startswith("List"))


def _wrapped(function: Callable[..., Any], bound: dict[str, Any], exact_on: str | None) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if exact_on is None:
            return function(*args, **kwargs, **bound)
        with torch.autocast(exact_on, enabled=False):
            return function(*args, **kwargs, **bound)

    return call


@dataclass
class _Call:
    number: int
    function: Callable[..., Sequence[Tensor]]
    operands: list[Operand]
    results: list[Operand]
    recomputed: bool
    done_with: set[Operand]


class LoweredStage:
    """Calls its segments in turn. Blocks of one kind share one module, and so one compilation."""

    def __init__(
        self, program: Program, index: int, sizes: Sizes, runtime: Runtime, compiles: bool, shared: dict[Any, Any]
    ) -> None:
        self._lowering = lowering = shared.setdefault("lowering", _Lowering(program, sizes, runtime))
        self._runtime, self._graph, graph = runtime, program.graph, program.graph
        made_in = {
            v: n
            for n, seg in zip(program.stages, program.segments, strict=True)
            for op in seg.operators
            for v in op.outputs
        }
        self._is_last, using = index == max(program.stages), stages_using(program.segments, program.stages)
        for value in graph.outputs.values():
            using.setdefault(value, set()).add(max(program.stages))
        crossing = [(v, made_in[v], max(stages)) for v, stages in using.items() if v.producer and v.varies]
        self._received, self._sent = (
            [(value, lowering.layout(value)) for value, first, last in crossing if first < border <= last]
            for border in (index, index + 1)
        )
        self.incoming, self.outgoing = (
            [self._describe(*operand) for operand in side] for side in (self._received, self._sent)
        )
        self._outputs = {name: (v, result_layout(program.mesh)) for name, v in graph.outputs.items() if self._is_last}
        self._updates = {
            n: (v, whole_layout(program.mesh)) for n, v in graph.updates.items() if made_in.get(v, 0) == index
        }
        final = [*self._sent, *self._outputs.values(), *self._updates.values()]
        self._calls = self._plan_calls(self._segments(index, final), final, compiles, shared)
        wanted = (*final, *(operand for call in self._calls for operand in call.operands))
        self._converters = {
            operand: (lowering.layout(operand[0]), lowering.converter(*operand)) for operand in dict.fromkeys(wanted)
        }
        self._constants = {name: constant.to(runtime.device) for name, constant in graph.constants.items()}

    def __call__(self, inputs: Sequence[Tensor], received: Sequence[Tensor], seed: int) -> Any:
        whole = whole_layout(self._lowering.program.mesh)
        known = {(value, whole): tensor for value, tensor in zip(self._graph.inputs, inputs, strict=True)}
        known.update(zip(self._received, received, strict=True))

        def get(operand: Operand) -> Tensor:
            if operand not in known:
                source, convert = self._converters[operand]
                tensor = known[operand[0], source] if (operand[0], source) in known else self._stored(operand[0])
                known[operand] = convert(tensor) if convert else tensor
            return known[operand]

        for call in self._calls:
            arguments = _Seed((seed, call.number)), *map(get, call.operands)
            if call.recomputed:
                results = checkpointed(call.function, arguments, preserve_rng_state=False)
            else:
                results = call.function(*arguments)
            known.update(zip(call.results, results, strict=True))
            del arguments, results
            for operand in call.done_with:
                known.pop(operand, None)
        for name, operand in self._updates.items():
            # A new tensor, since backward may still need the old one.
            install(self._runtime.model, self._runtime.inventory.buffers[name], get(operand).detach().clone())
        if self._is_last:
            return {name: get(operand) for name, operand in self._outputs.items()}
        return [get(operand).to(dtype) for operand, (_, dtype, _) in zip(self._sent, self.outgoing, strict=True)]

    def _stored(self, value: Value) -> Tensor:
        if value.kind == "constant":
            return self._constants[value.name]
        inventory = self._runtime.inventory
        entry = (inventory.weights if value.kind == "weight" else inventory.buffers)[value.name]
        return tensor_at(self._runtime.model, entry.paths[0])

    def _describe(self, value: Value, layout: Layout) -> tuple[tuple[int, ...], torch.dtype, bool]:
        sizes, spec = self._lowering.sizes, ShardingSpec(self._lowering.program.mesh, value_layout(layout))
        dtype = torch.bfloat16 if value.narrow and self._runtime.autocasts else value.dtype
        return spec.local_shape(sizes.shape(value), units=sizes.units(value)), dtype, value.requires_grad

    def _segments(self, index: int, final: Sequence[Operand]) -> list[tuple[int, Segment]]:
        """This stage's own, after one that computes the masks and tables that they need from the batch."""
        program = self._lowering.program
        mine = [(n, segment) for n, segment in enumerate(program.segments) if n and program.stages[n] == index]
        wanted = [*(value for _, segment in mine for value in segment.inputs), *(value for value, _ in final)]
        fixed = self._graph.needed_for(wanted, stop=lambda value: value.varies)
        sources = dict.fromkeys(value for op in fixed for value in op.inputs if not value.producer)
        return [(0, Segment("", False, fixed, list(sources), kind=-1 - index)), *mine]

    def _plan_calls(
        self, segments: list[tuple[int, Segment]], final: Sequence[Operand], compiles: bool, shared: dict[Any, Any]
    ) -> list[_Call]:
        lowering, calls = self._lowering, []
        later = {form for operand in final for form in lowering.forms(operand)}
        for number, segment in reversed(segments):
            made = lowering.products(segment)
            results = [operand for operand in made if operand in later]
            key = segment.kind, tuple(operand in later for operand in made)
            if key not in shared:
                module = lowering.module(segment, results)
                shared[key] = self._compile(module) if compiles and segment.is_block else module.forward
            operands = lowering.operands(segment)
            done_with = {form for operand in operands for form in lowering.forms(operand)} - later
            later |= done_with
            recomputed = segment.is_block and segment.name in lowering.program.recomputed
            calls.append(_Call(number, shared[key], operands, results, recomputed, done_with))
        return calls[::-1]

    def _compile(self, module: fx.GraphModule) -> Callable[..., Sequence[Tensor]]:
        compiled, fetch = torch.compile(module.forward, dynamic=False), self._runtime.fetch_ahead
        return lambda *operands: compiled(*(fetch(x) if isinstance(x, ColoParameter) else x for x in operands))
