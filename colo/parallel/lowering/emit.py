"""Write one segment as this rank's FX graph on plain local tensors, for one shape of batch.

Each operator of the captured graph becomes the local call that its handler gives. Before it come a conversion for each
input that has another layout, a fetch for each weight, and the casts that the plan's precision asks for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from colo import compat
from colo.comm.mesh import world_rank
from colo.kernels import operators as kernels
from colo.parallel.lowering import self_fetching
from colo.parallel.lowering.low_rank import LowRankLayer, low_rank_layers
from colo.parallel.lowering.wiring import Operand, OperandLayouts, SegmentCall
from colo.parallel.weights.fetcher import Fetcher
from colo.parallel.weights.inventory import Inventory
from colo.parallel.weights.managed_weight import ManagedWeight
from colo.planner.cost.pricing import conversions
from colo.planner.graph import Operator, Sizes, Value, as_call, substitute
from colo.planner.handlers import Site, handler_for
from colo.tensor import Shard
from colo.tensor.conversion import Converted
from colo.tensor.seeds import reseed

Converter = Callable[[Any], Tensor]
SegmentFunction = Callable[..., Sequence[Tensor]]  # takes a `Seed` and a call's operands, and gives its results

# Groups, windows and places are no literals that FX could print, so these arguments are bound to the function.
_BOUND_ARGUMENTS = ("group", "window", "places")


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
    """The micro-batch's seed and the segment's number. It is an object, or a compiler would take them for constants."""

    keys: tuple[int, int]


def plain_weight(fetcher: Fetcher, weight: Any, for_product: bool = False) -> Tensor:
    """Fetch a `ManagedWeight`. A weight that was converted is a tensor already, and so is a hooked parameter."""
    if isinstance(weight, ManagedWeight):
        return fetcher.fetch(weight, for_product)
    return weight


def converter(layouts: OperandLayouts, sizes: Sizes, fetcher: Fetcher, operand: Operand) -> Converter | None:
    """What makes an operand from its value as that was made. None if neither pass has anything to do."""
    value, source = layouts.as_made(operand.value)
    if source == operand.layout:
        return None
    forward, backward = conversions(layouts.program.mesh, sizes, value, source, operand.layout)
    if not forward.steps and not (value.requires_grad and backward.steps):
        return None
    # While the gradient's collective runs, the weight gradients that were delayed are computed.
    overlapped_backward = functools.partial(backward, meanwhile=fetcher.run_delayed)

    def convert(tensor: Any) -> Tensor:
        return Converted.apply(plain_weight(fetcher, tensor), forward, overlapped_backward)

    return convert


def shard_coordinates(site: Site) -> list[int]:
    """This rank's place on the axes that split an operator's result. Replicas draw alike, and shards do not."""
    here = site.mesh.coordinates()
    return [here[axis] for axis, placement in enumerate(site.outputs[0]) if isinstance(placement, Shard)]


class Emitter:
    """Builds the graph of one `SegmentFunction`."""

    def __init__(self, layouts: OperandLayouts, sizes: Sizes, runtime: Runtime, call: SegmentCall) -> None:
        self._layouts = layouts
        self._sizes = sizes
        self._runtime = runtime
        self._call = call
        self._graph = fx.Graph()
        self._seed = self._graph.placeholder("seed")
        self._nodes: dict[Operand, fx.Node] = {}
        self._links: dict[Operand, fx.Node] = {}  # for each input of a chain of linear layers, its latest link
        self._low_rank = self._find_low_rank_layers()
        for position, operand in enumerate(call.operands):
            self._nodes[operand] = self._graph.placeholder(f"x{position}")

    def graph(self) -> fx.Graph:
        program = self._layouts.program
        for position, op in enumerate(self._call.segment.operators):
            if self._is_absorbed(op):
                continue
            for operand in self._layouts.inputs(op):
                if operand not in self._nodes:
                    made = self._nodes[self._layouts.as_made(operand.value)]
                    self._nodes[operand] = self._convert(made, operand)
            site = Site(op, program.strategies[op], program.mesh, self._sizes, world_rank())
            if layer := self._low_rank.get(op):
                self._record_outputs(layer.total, self._adapted_linear(site, layer))
            else:
                self._record_outputs(op, self._operator(position, site))
        self._graph.output([self._nodes[operand] for operand in self._call.results])
        return self._graph

    def _find_low_rank_layers(self) -> dict[Operator, LowRankLayer]:
        # Where bf16 is emulated, each product's result has to be rounded by itself.
        return {} if self._runtime.fetcher.bf16_activations else low_rank_layers(self._layouts, self._call)

    def _is_absorbed(self, op: Operator) -> bool:
        """Whether it is part of a LoRA layer, all of which is emitted in the place of its base."""
        return op in self._low_rank and op is not self._low_rank[op].base

    def _record_outputs(self, op: Operator, result: fx.Node) -> None:
        is_sequence = len(op.outputs) > 1 or compat.returns_a_list(op.function)
        for index, operand in enumerate(self._layouts.outputs(op)):
            self._nodes[operand] = self._graph.call_function(_pick, (result, index)) if is_sequence else result

    def _convert(self, made: fx.Node, operand: Operand) -> fx.Node:
        convert = converter(self._layouts, self._sizes, self._runtime.fetcher, operand)
        if convert is None:
            return made
        return self._graph.call_function(convert, (made,))

    def _operator(self, position: int, site: Site) -> fx.Node:
        op = site.op
        if op.is_random:
            self._reseed(position, site)
        function, arguments = handler_for(op).localize(site)
        if function is kernels.linear and len(self._linear_layers_beside(op)) > 1:
            arguments = self._arguments(site, arguments, unfetched=op["weight"])
            return self._in_chain(op, self_fetching.chained_linear(self._runtime.fetcher), arguments)
        if function is kernels.rms_norm and op.autocasts:
            return self._norm_on_residual(site, arguments)
        unfetched = None
        if function in self_fetching.FORMS and _has_own_weight(op):
            function = self_fetching.FORMS[function](self._runtime.fetcher)
            unfetched = op["weight"]
        return self._apply(op, function, self._arguments(site, arguments, unfetched))

    def _linear_layers_beside(self, op: Operator) -> list[Operator]:
        """The segment's linear layers that read the very tensor that this one does, in order and itself included."""
        if not _may_be_chained(op):
            return []
        x = self._layouts.inputs(op)[0]
        layers = []
        for other in filter(_may_be_chained, self._call.segment.operators):
            if self._layouts.inputs(other)[0] == x and not self._is_absorbed(other):
                layers.append(other)
        return layers

    def _in_chain(self, op: Operator, function: Callable[..., Any], arguments: dict[str, Any]) -> fx.Node:
        """Call a linear layer that takes the link of the one before it, and gives its result and the next link."""
        x = self._layouts.inputs(op)[0]
        place = {"link": self._links.get(x), "is_last": op is self._linear_layers_beside(op)[-1]}
        both = self._graph.call_function(function, (), arguments | place)
        self._links[x] = self._graph.call_function(_pick, (both, 1))
        return self._graph.call_function(_pick, (both, 0))

    def _adapted_linear(self, site: Site, layer: LowRankLayer) -> fx.Node:
        of_base = self._arguments(site, layer.base.arguments, unfetched=layer.base["weight"])
        arguments = {
            "x": of_base["x"],
            "base": of_base["weight"],
            "down": self._nodes[self._layouts.as_made(layer.down["weight"])],
            "up": self._nodes[self._layouts.as_made(layer.scaling["self"])],
            "scale": layer.scaling["other"],
            "bias": of_base["bias"],
        }
        return self._in_chain(layer.base, self_fetching.adapted_linear(self._runtime.fetcher), arguments)

    def _norm_on_residual(self, site: Site, arguments: dict[str, Any]) -> fx.Node:
        """A norm that takes over the addition before it, if it is the sum's first reader, and passes its input on."""
        arguments = self._arguments(site, arguments, unfetched=None)
        x = arguments["x"]
        arguments["branch"] = None
        takes_the_sum = x.target is kernels.add and not x.users
        if takes_the_sum:
            arguments["x"], arguments["branch"] = x.kwargs["left"], x.kwargs["right"]
        both = self._graph.call_function(kernels.residual_rms_norm, (), arguments)
        passed_on = self._graph.call_function(_pick, (both, 1))
        for operand, node in self._nodes.items():
            if node is x:
                self._nodes[operand] = passed_on
        if takes_the_sum:
            self._graph.erase_node(x)
        return self._graph.call_function(_pick, (both, 0))

    def _reseed(self, position: int, site: Site) -> None:
        device = self._runtime.device
        coordinates = shard_coordinates(site)

        def seed_operator(seed: Seed) -> None:
            reseed(device, seed.keys, position, coordinates)

        self._graph.call_function(torch.compiler.disable(seed_operator), (self._seed,))

    def _arguments(self, site: Site, arguments: dict[str, Any], unfetched: Value | None) -> dict[str, Any]:
        """With a node for each value and a number for each size. All weights but ``unfetched`` are fetched."""
        op = site.op
        handler = handler_for(op)
        narrow_dtype = self._runtime.narrow_dtype
        autocast_is_on = narrow_dtype is not None
        needs_fp32 = autocast_is_on and (not op.autocasts or handler.precision(op) == "fp32")
        is_product = autocast_is_on and self._layouts.only_multiplies(op)
        # Autocast's lists differ between devices. Where one misses a product, a 16-bit weight would meet fp32.
        needs_16_bits = is_product and op.target.startswith("aten.") and not handler.is_view(op)
        operands = iter(self._layouts.inputs(op))  # in the order in which `substitute` meets their values

        def concrete(item: Any) -> Any:
            if isinstance(item, torch.device):
                return self._runtime.device
            if not isinstance(item, Value):
                return self._sizes(item)
            node = self._nodes[next(operands)]
            if item.kind == "weight" and item is not unfetched:
                node = self._fetch(node, is_product)
            if needs_fp32 and item.narrow:
                return self._graph.call_method("float", (node,))
            if needs_16_bits and item.dtype is torch.float32:
                return self._graph.call_method("to", (node, narrow_dtype))
            return node

        found = dict(arguments)
        for key, item in arguments.items():
            if key not in _BOUND_ARGUMENTS:
                found[key] = substitute(item, concrete)
        return found

    def _fetch(self, weight: fx.Node, for_product: bool) -> fx.Node:
        fetcher = self._runtime.fetcher

        def fetch(weight: Any) -> Tensor:
            return plain_weight(fetcher, weight, for_product)

        return self._graph.call_function(fetch, (weight,))

    def _apply(self, op: Operator, function: Callable[..., Any], arguments: dict[str, Any]) -> fx.Node:
        bound = {}
        printable = {}
        for key, item in arguments.items():
            if key not in _BOUND_ARGUMENTS:
                printable[key] = item
            elif item is not None:
                bound[key] = item
        args, kwargs = as_call(function, printable)
        if self._runtime.narrow_dtype is not None and not op.autocasts:
            function = _outside_autocast(function, bound, self._runtime.device.type)
        elif bound:
            function = _with_bound(function, bound)
        return self._graph.call_function(function, tuple(args), kwargs)


def _has_own_weight(op: Operator) -> bool:
    """Whether the argument `weight` is a weight of the model, and no other argument is the same one."""
    weight = op.arguments.get("weight")
    return isinstance(weight, Value) and weight.kind == "weight" and op.inputs.count(weight) == 1


def _may_be_chained(op: Operator) -> bool:
    return op.target == "colo.linear" and op.autocasts and _has_own_weight(op) and op["x"].kind != "weight"


def _pick(results: Sequence[Tensor], index: int) -> Tensor:
    return results[index]


def _with_bound(function: Callable[..., Any], bound: dict[str, Any]) -> Callable[..., Any]:
    """As `functools.partial`, whose result has no name for FX to print."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs, **bound)

    return call


def _outside_autocast(function: Callable[..., Any], bound: dict[str, Any], device_type: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_type, enabled=False):
            return function(*args, **kwargs, **bound)

    return call
