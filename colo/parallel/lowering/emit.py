"""Write one segment as this rank's FX graph on plain local tensors, for one shape of batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from colo.comm.mesh import world_rank
from colo.kernels import operators as kernels
from colo.parallel.lowering.wiring import Call, Operand, OperandLayouts
from colo.parallel.weights.collectives import ManagedWeight
from colo.parallel.weights.fetcher import Fetcher
from colo.parallel.weights.inventory import Inventory
from colo.planner.cost.pricing import conversions
from colo.planner.graph import Operator, Sizes, Value, as_call, substitute
from colo.planner.handlers import Site, handler_for
from colo.tensor import Shard
from colo.tensor.conversion import Converted
from colo.tensor.seeds import reseed

Converter = Callable[[Any], Tensor]


@dataclass(frozen=True)
class Runtime:
    """What lowered code needs from the engine."""

    model: nn.Module
    inventory: Inventory
    device: torch.device
    narrow_dtype: torch.dtype | None  # of products under autocast, or None without it
    fetcher: Fetcher
    weight: Callable[..., ManagedWeight | Tensor]  # `ManagedModel.operand`


@dataclass
class Seed:
    """An object, because a compiled block would take plain numbers for constants."""

    keys: tuple[int, int]


def plain_weight(fetcher: Fetcher, weight: Any, for_product: bool = False) -> Tensor:
    """A weight that was converted is a tensor already, and so is a parameter that goes through op hooks."""
    return fetcher.fetch(weight, for_product) if isinstance(weight, ManagedWeight) else weight


def converter(layouts: OperandLayouts, sizes: Sizes, fetcher: Fetcher, operand: Operand) -> Converter | None:
    """What makes an operand from its value as that was made, unless the two are the same in both passes."""
    value, source = layouts.as_made(operand[0])
    if source == operand[1]:
        return None
    there, back = conversions(layouts.program.mesh, sizes, value, source, operand[1])
    if not there.steps and not (value.requires_grad and back.steps):
        return None

    def convert(tensor: Any) -> Tensor:
        return Converted.apply(
            plain_weight(fetcher, tensor), there, functools.partial(back, meanwhile=fetcher.catch_up)
        )

    return convert


class Emitter:
    """Builds one graph. Its module is called with a `Seed` and the call's operands, and gives the call's results."""

    def __init__(self, layouts: OperandLayouts, sizes: Sizes, runtime: Runtime, call: Call) -> None:
        self._layouts, self._sizes, self._runtime, self._call = layouts, sizes, runtime, call
        self._graph = fx.Graph()
        self._seed = self._graph.placeholder("seed")
        self._nodes = {operand: self._graph.placeholder(f"x{at}") for at, operand in enumerate(call.operands)}

    def graph(self) -> fx.Graph:
        layouts, nodes, program = self._layouts, self._nodes, self._layouts.program
        for position, op in enumerate(self._call.segment.operators):
            for operand in layouts.inputs(op):
                if operand not in nodes:
                    nodes[operand] = self._convert(nodes[layouts.as_made(operand[0])], operand)
            result = self._operator(position, Site(op, program.strategies[op], program.mesh, self._sizes, world_rank()))
            for index, operand in enumerate(layouts.outputs(op)):
                nodes[operand] = self._graph.call_function(_pick, (result, index)) if _returns_many(op) else result
        self._graph.output([nodes[operand] for operand in self._call.results])
        return self._graph

    def _convert(self, made: fx.Node, operand: Operand) -> fx.Node:
        convert = converter(self._layouts, self._sizes, self._runtime.fetcher, operand)
        return self._graph.call_function(convert, (made,)) if convert else made

    def _operator(self, position: int, site: Site) -> fx.Node:
        if site.op.is_random:
            self._reseed(position, site)
        function, arguments = handler_for(site.op).localize(site)
        fetching = _fetching_form(self._runtime.fetcher, function) if _has_own_weight(site.op) else None
        arguments = self._arguments(site, arguments, unfetched=site.op["weight"] if fetching else None)
        return self._apply(site.op, fetching or function, arguments)

    def _reseed(self, position: int, site: Site) -> None:
        device, part = self._runtime.device, own_part(site)

        def seed_operator(seed: Seed) -> None:
            reseed(device, seed.keys, position, part)

        self._graph.call_function(torch.compiler.disable(seed_operator), (self._seed,))

    def _arguments(self, site: Site, arguments: dict[str, Any], unfetched: Value | None) -> dict[str, Any]:
        """With a node for each value and a number for each size."""
        op, runtime = site.op, self._runtime
        remaining = iter(self._layouts.inputs(op))
        autocasts = runtime.narrow_dtype is not None
        widens = autocasts and (not op.autocasts or handler_for(op).precision(op) == "fp32")
        multiplies = autocasts and self._layouts.only_multiplies(op)
        # Autocast's lists differ between devices. Where one misses a product, a 16-bit weight would meet fp32.
        narrows = multiplies and op.target.startswith("aten.") and not handler_for(op).is_view(op)

        def concrete(item: Any) -> Any:
            if isinstance(item, torch.device):
                return runtime.device
            if not isinstance(item, Value):
                return self._sizes(item)
            node = self._nodes[next(remaining)]
            if item.kind == "weight" and item is not unfetched:
                node = self._fetch(node, multiplies)
            if widens and item.narrow:
                return self._graph.call_method("float", (node,))
            if narrows and item.dtype is torch.float32:
                return self._graph.call_method("to", (node, runtime.narrow_dtype))
            return node

        return {key: item if key in _BOUND else substitute(item, concrete) for key, item in arguments.items()}

    def _fetch(self, weight: fx.Node, for_product: bool) -> fx.Node:
        fetcher = self._runtime.fetcher

        def fetch(weight: Any) -> Tensor:
            return plain_weight(fetcher, weight, for_product)

        return self._graph.call_function(fetch, (weight,))

    def _apply(self, op: Operator, function: Callable[..., Any], arguments: dict[str, Any]) -> fx.Node:
        bound = {key: arguments[key] for key in _BOUND if arguments.get(key) is not None}
        args, kwargs = as_call(function, {key: item for key, item in arguments.items() if key not in _BOUND})
        exact = self._runtime.narrow_dtype is not None and not op.autocasts
        if bound or exact:
            function = _wrapped(function, bound, self._runtime.device.type if exact else None)
        return self._graph.call_function(function, tuple(args), kwargs)


# Groups and windows are no literals that FX could print, so they are bound to the function.
_BOUND = ("group", "window")


def own_part(site: Site) -> list[int]:
    """This rank's place on the axes that split an operator's result. Replicas draw alike, and shards do not."""
    here = site.mesh.coordinates()
    return [here[axis] for axis, at in enumerate(site.outputs[0]) if isinstance(at, Shard)]


def _has_own_weight(op: Operator) -> bool:
    """Whether the argument `weight` is a weight of the model, and no other argument is the same one."""
    weight = op.arguments.get("weight")
    return isinstance(weight, Value) and weight.kind == "weight" and op.inputs.count(weight) == 1


def _fetching_form(fetcher: Fetcher, function: Callable[..., Any]) -> Callable[..., Any] | None:
    """For the operators whose gradient is as large as their weight: a form that adds it up with no copy."""

    def linear(x: Tensor, weight: Any, bias: Tensor | None, transposed: bool) -> Tensor:
        if isinstance(weight, ManagedWeight):
            return fetcher.project(x, weight, bias, transposed)
        return kernels.linear(x, weight, bias, transposed)

    def embedding(weight: Any, **others: Any) -> Tensor:
        look_up = fetcher.look_up if isinstance(weight, ManagedWeight) else F.embedding
        return kernels.embedding(weight, **others, look_up=look_up)

    def head(weight: Any, **others: Any) -> Tensor:
        if not isinstance(weight, ManagedWeight):
            return kernels.linear_cross_entropy(weight=weight, **others)
        values = fetcher.value(weight, fetcher.product_dtype())
        return kernels.linear_cross_entropy(weight=fetcher.receiver(weight), values=values, **others)

    forms: dict[Any, Any] = {kernels.linear: linear, kernels.embedding: embedding, kernels.linear_cross_entropy: head}
    return forms.get(function)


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
