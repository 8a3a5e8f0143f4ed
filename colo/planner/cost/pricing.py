"""The cost model: the seconds and bytes of one operator, one conversion or one weight, on a given cluster.

An operator's time is a roofline of its products and its memory traffic, and the host takes time to call it. Prices are
for the rank that has the most to do. `weights` prices the weights, and `search.accounts` says how often each is paid.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from colo.planner.cost.cluster import Cluster
from colo.planner.cost.optimizer import OptimizerNeeds
from colo.planner.cost.prices import Cost, Footprint, PricedStrategy, PricedWeight, Resharding, Transfer, total_seconds
from colo.planner.cost.weights import WeightPricing
from colo.planner.entry import Entry
from colo.planner.graph import Operator, Sizes, Value
from colo.planner.handlers import Site, Strategy, handler_for
from colo.planner.layouts import WeightLayout
from colo.precision import FP32, Precision
from colo.tensor import Conversion, Mesh, ShardingSpec
from colo.tensor.moves import Move
from colo.tensor.spec import Layout, gradient_layout, value_layout

BUCKET_MB = 25.0

_FP32_BYTES = 4  # gradients and optimizer state are always fp32
_HALF_BYTES = 2  # bf16 or fp16
_LOOK_UPS = ("colo.embedding", "aten.index")
_FREE = Resharding()

# The host's time for colo's own bookkeeping, in calls of a plain operator.
_CALLS_PER_WEIGHT_READ = 8
_CALLS_PER_CONVERSION_STEP = 12

# A GPU's product does not quite hide its reads and writes. So a thin one reaches less of the peak than a square one.
_UNHIDDEN_SHARE = 0.5
_KERNEL_S = 3e-6  # to start a kernel on a GPU and to drain it, however little it does
_ATTENTION_BACKWARD = 2.5  # times forward, since it computes the scores again
# What compiling leaves of a block's elementwise traffic, which it fuses, and of the host's time.
_COMPILED_TRAFFIC = 0.6
_COMPILED_CALLS = 0.5


@dataclass
class Pricing:
    """Prices on one mesh and cluster. With ``forward_only``, backward and the update cost nothing."""

    mesh: Mesh
    cluster: Cluster
    sizes: Sizes
    precision: Precision = field(default_factory=FP32)
    forward_only: bool = False
    optimizer_tensors: int = 2  # of state, for each weight
    bucket_bytes: float = BUCKET_MB * 2**20
    offloaded: bool = False  # whether weights, gradients and optimizer state are stored off the device
    optimizer: OptimizerNeeds = field(default_factory=OptimizerNeeds)  # beyond `optimizer_tensors`
    compiled: bool = False  # whether the blocks are
    offload_to_disk: bool = False
    reduce_in_bf16: bool = False

    def __post_init__(self) -> None:
        cluster = self.cluster
        self._on_cpu = cluster.device == "cpu"
        # A CPU without 16-bit instructions emulates such a product: it widens the operands and multiplies in fp32.
        is_half = self.precision.dtype.itemsize == _HALF_BYTES
        self._emulated_half = is_half and self._on_cpu and self.precision.is_emulated("cpu")
        self._native_half = is_half and not self._emulated_half

        tflops = cluster.tflops_bf16 if self._native_half else cluster.tflops_fp32
        self.flops_per_s = 1e12 * cluster.efficiency * tflops
        self._attention_flops_per_s = 1e12 * (cluster.attention_efficiency or cluster.efficiency) * tflops
        self._bytes_per_s = 1e9 * cluster.bandwidth_share * cluster.memory_gb_per_s
        self._call_s = 1e-6 * cluster.op_overhead_us
        self._links = cluster.links(self.mesh)
        self._reshardings: dict[object, Resharding] = {}
        self._weights = WeightPricing(
            self.mesh,
            cluster,
            self.precision,
            self.optimizer,
            self.optimizer_tensors,
            self.bucket_bytes,
            self.forward_only,
            storage=("disk" if self.offload_to_disk else "host") if self.offloaded else "device",
            reduce_in_bf16=self.reduce_in_bf16,
        )

    def itemsize(self, value: Value) -> int:
        """The bytes of one element at run time. A graph's dtypes are those of the fp32 model."""
        is_half = value.narrow or (value.kind == "weight" and value.ndim > 1)
        return _HALF_BYTES if self._native_half and is_half else value.dtype.itemsize

    # Operators

    def strategy(
        self, op: Operator, strategies: Sequence[Strategy], kept: Sequence[Value] | None = None
    ) -> PricedStrategy:
        """The price of an operator under one strategy for each mesh axis.

        ``kept`` are the values saved for backward whose memory is charged here. By default, all that are not weights.
        """
        product_itemsize = _HALF_BYTES if self._native_half else _FP32_BYTES
        site = Site(op, strategies, self.mesh, self.sizes, product_itemsize=product_itemsize, on_cpu=self._on_cpu)
        handler = handler_for(op)
        is_view = handler.is_view(op)
        has_backward = not self.forward_only and any(output.requires_grad for output in op.outputs)

        nbytes = {value: site.numel(value) * self.itemsize(value) for value in (*op.inputs, *op.outputs)}
        weights = [value for value in op.inputs if value.kind == "weight"]
        weight_bytes = sum(nbytes[value] for value in weights)
        output_bytes = sum(nbytes[value] for value in op.outputs)

        flops = handler.flops(site)
        work_s = 0.0 if is_view else self._work_seconds(site, flops, _bytes_touched(op, nbytes))
        call_s = self._call_s * (1 + _CALLS_PER_WEIGHT_READ * len(weights))
        if self.compiled and op.block:
            call_s *= _COMPILED_CALLS
        transfers = []
        for move, axis, size, backward in handler.collectives(site):
            if has_backward or not backward:
                transfers.append(self._transfer(move, axis, size, backward))

        priced = PricedStrategy(
            forward_s=work_s + total_seconds(transfers, backward=False),
            transfers=transfers,
            name=" | ".join(strategy.name for strategy in strategies),
            inputs=site.inputs,
            outputs=site.outputs,
            forward_memory=Footprint(0.0, weight_bytes),
            backward_memory=Footprint(),
            output_bytes=output_bytes,
        )
        self._add_host_time(priced, call_s, has_backward)
        if not has_backward:
            return priced

        # Backward is about twice forward's work, but a product is repeated only for the operands that need a gradient.
        passes: float = min(2, sum(value.requires_grad for value in op.inputs)) if flops else 2
        if op.family == "colo.attention":
            passes = _ATTENTION_BACKWARD
        priced.backward_s += passes * work_s + total_seconds(transfers, backward=True)
        if op.family == "colo.linear" and op["weight"].kind == "weight" and op["weight"].requires_grad:
            priced.deferrable_s = work_s
        held_bytes, workspace_bytes = handler.extra_bytes(site, self._on_cpu)
        priced.forward_memory = Footprint(held_bytes + self._saved_bytes(site, kept), weight_bytes)
        if is_view:  # its gradient is a view too
            priced.backward_memory = Footprint(workspace_bytes, weight_bytes)
        else:
            input_gradients = self._input_gradient_bytes(site)
            priced.backward_memory = Footprint(output_bytes + workspace_bytes, weight_bytes, input_gradients)
        return priced

    def _work_seconds(self, site: Site, flops: float, touched_bytes: float) -> float:
        """The device's time for an operator's forward pass."""
        op = site.op
        extra_bytes = handler_for(op).extra_traffic(site)
        if self.compiled and op.block and not flops:
            touched_bytes, extra_bytes = touched_bytes * _COMPILED_TRAFFIC, 0.0
        product_s = flops / (self._attention_flops_per_s if op.family == "colo.attention" else self.flops_per_s)
        memory_s = touched_bytes / self._bytes_per_s
        extra_s = extra_bytes / self._bytes_per_s
        if self._on_cpu:  # which first repacks a product's operands
            return product_s + memory_s + extra_s
        return max(product_s, memory_s) + _UNHIDDEN_SHARE * min(product_s, memory_s) + extra_s + _KERNEL_S

    def _add_host_time(self, cost: Cost, seconds: float, has_backward: bool) -> None:
        """A CPU is its own host, so the time adds to each pass. A GPU's host works beside it."""
        if not self._on_cpu:
            cost.host_s += seconds if has_backward else seconds / 2
            return
        cost.forward_s += seconds
        cost.backward_s += seconds * has_backward

    def _saved_bytes(self, site: Site, kept: Sequence[Value] | None) -> int:
        if kept is None:
            kept = [value for value in handler_for(site.op).saved(site.op) if value.kind != "weight"]
        return sum(site.numel(value) * self._saved_itemsize(site.op, value) for value in kept)

    def _input_gradient_bytes(self, site: Site) -> int:
        total = 0
        for value in site.op.inputs:
            if value.requires_grad and value.kind != "weight":
                total += site.numel(value) * max(self.itemsize(value), self._read_itemsize(site.op, value))
        return total

    def _read_itemsize(self, op: Operator, value: Value) -> int:
        """The bytes of an input's element as the operator computes with it, which autocast may narrow or widen."""
        precision = handler_for(op).precision(op) if op.autocasts else "fp32"
        if not self._native_half or value.dtype is not torch.float32 or precision == "any":
            return self.itemsize(value)
        return _HALF_BYTES if precision == "bf16" else _FP32_BYTES

    def _saved_itemsize(self, op: Operator, value: Value) -> int:
        """The bytes of an element of a value that the operator keeps for backward."""
        if self._native_half:
            return self.itemsize(value) if value in op.outputs else self._read_itemsize(op, value)
        # Where products are emulated, a linear layer's input and result are still kept in 16 bits.
        if op.family == "colo.linear" or (value.producer and value.producer.family == "colo.linear"):
            return self.precision.dtype.itemsize
        return self.itemsize(value)

    # Conversions

    def resharding(self, value: Value, source: Layout, target: Layout) -> Resharding:
        """The price of giving an operator an input in another layout than it was made in."""
        if source == target:
            return _FREE
        # A weight is widened before it is converted.
        itemsize = _FP32_BYTES if value.kind == "weight" else self.itemsize(value)
        key = (value.shape, itemsize, value.requires_grad, source, target)
        if key in self._reshardings:
            return self._reshardings[key]

        cost = Resharding()
        of_value, of_gradient = conversions(self.mesh, self.sizes, value, source, target)
        self._add_conversion(cost, of_value, itemsize, backward=False)
        if value.requires_grad and not self.forward_only:
            self._add_conversion(cost, of_gradient, itemsize, backward=True)
        if of_value.elements_moved():
            cost.copy_bytes = itemsize * ShardingSpec(self.mesh, target).largest_numel(of_value.shape, of_value.units)
        self._reshardings[key] = cost
        return cost

    def _add_conversion(self, cost: Resharding, conversion: Conversion, itemsize: int, backward: bool) -> None:
        transfers = []
        for move, axis, size in conversion.collectives(itemsize):
            transfers.append(self._transfer(move, axis, size, backward))
        copying_s = conversion.elements_moved() * itemsize / self._bytes_per_s
        calls_s = _CALLS_PER_CONVERSION_STEP * self._call_s * len(conversion.steps)
        seconds = total_seconds(transfers, backward) + copying_s
        if self._on_cpu:
            seconds += calls_s
        else:
            cost.host_s += calls_s / 2  # which is the mean of the two passes
        if backward:
            cost.backward_s += seconds
        else:
            cost.forward_s += seconds
        cost.transfers += transfers

    def between_stages(self, positions: int, size_bytes: float) -> float:
        """The seconds that a rank takes to send so much to the next stage of a pipeline over so many positions."""
        cluster = self.cluster
        if positions * self.mesh.size <= cluster.devices_per_host:
            latency_us, gb_per_s = cluster.intra_host_latency_us, cluster.intra_host_gb_per_s
        else:
            latency_us, gb_per_s = cluster.inter_host_latency_us, cluster.inter_host_gb_per_s
        return 1e-6 * latency_us + size_bytes / (1e9 * gb_per_s * cluster.bandwidth_share)

    def _transfer(self, move: Move, axis: int, size: float, backward: bool) -> Transfer:
        return Transfer(move, axis, size, self._links[axis].seconds(move, size, self.mesh.shape[axis]), backward)

    # Weights

    def weight(self, entry: Entry, layout: WeightLayout, uses: int, exact: bool) -> PricedWeight:
        """The price of a weight that ``uses`` operators read. An ``exact`` one keeps all 32 bits in storage."""
        return self._weights.price(entry, layout, uses, exact)


def conversions(
    mesh: Mesh, sizes: Sizes, value: Value, source: Layout, target: Layout
) -> tuple[Conversion, Conversion]:
    """What an edge does to a value in forward, and to its gradient in backward. Lowering runs these very objects."""
    shape = sizes.shape(value)
    units = sizes.units(value)

    def convert(before: Layout, after: Layout) -> Conversion:
        return Conversion(ShardingSpec(mesh, before), ShardingSpec(mesh, after), shape, units)

    of_value = convert(value_layout(source), value_layout(target))
    of_gradient = convert(gradient_layout(target), gradient_layout(source))
    return of_value, of_gradient


def _bytes_touched(op: Operator, nbytes: Mapping[Value, int]) -> int:
    """What an operator reads and writes in forward. A look-up reads only the rows that it returns."""
    if op.family in _LOOK_UPS:
        return 2 * sum(nbytes[output] for output in op.outputs)
    return sum(nbytes.values())
