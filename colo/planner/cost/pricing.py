"""Seconds and bytes, for the rank that has the most to do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from colo.planner.cost.cluster import Cluster
from colo.planner.entry import Entry
from colo.planner.graph import Operator, Sizes, Value
from colo.planner.handlers import Site, Strategy, handler_for
from colo.planner.layouts import WeightLayout
from colo.precision import FP32, Precision
from colo.tensor import Conversion, Mesh, ShardingSpec
from colo.tensor.moves import Move
from colo.tensor.spec import Layout, gradient_layout, value_layout

BUCKET_MB = 25.0


class Transfer(NamedTuple):
    move: Move
    axis: int
    size_bytes: float
    seconds: float
    backward: bool


class Footprint(NamedTuple):
    """The bytes that one pass of an operator needs."""

    activation: float = 0.0
    weight: float = 0.0
    input_gradient: float = 0.0


@dataclass
class Cost:
    """Times are for one micro-batch, except ``step_s``, and include the transfers."""

    forward_s: float = 0.0
    backward_s: float = 0.0
    step_s: float = 0.0
    transfers: list[Transfer] = field(default_factory=list)
    step_transfers: list[Transfer] = field(default_factory=list)


@dataclass
class Resharding(Cost):
    copy_bytes: float = 0.0


@dataclass(kw_only=True)
class PricedStrategy(Cost):
    """An operator under one strategy for each mesh axis."""

    name: str
    inputs: list[Layout]
    outputs: list[Layout]
    forward_memory: Footprint  # its activation is what stays for backward
    backward_memory: Footprint  # its activation is the outputs' gradients and any workspace
    output_bytes: float


@dataclass(kw_only=True)
class PricedWeight(Cost):
    layout: WeightLayout
    weight_bytes: float
    gradient_bytes: float
    optimizer_bytes: float
    kept_bytes: float  # from its first use in a step to its last
    unreduced_bytes: float  # its gradient between micro-batches
    gathered_bytes: float  # only while it is in use
    reducing_bytes: float  # only while its gradient is reduced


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
    offloaded: bool = False

    def __post_init__(self) -> None:
        cluster = self.cluster
        self._on_cpu = cluster.device == "cpu"
        is_bf16 = self.precision.dtype.itemsize == 2
        self._emulated = is_bf16 and self._on_cpu and self.precision.is_emulated("cpu")
        self._native = is_bf16 and not self._emulated
        self.flops_per_s = 1e12 * cluster.efficiency * (cluster.tflops_bf16 if self._native else cluster.tflops_fp32)
        self._bytes_per_s = 1e9 * cluster.efficiency * cluster.memory_gb_per_s
        self._call_s = 1e-6 * cluster.op_overhead_us
        self._links = cluster.links(self.mesh)
        self._reshardings: dict[object, Resharding] = {}

    def strategy(
        self, op: Operator, strategies: Sequence[Strategy], kept: Sequence[Value] | None = None
    ) -> PricedStrategy:
        """``kept`` are the saved values to charge here; by default all that are not weights."""
        site, handler = Site(op, strategies, self.mesh, self.sizes), handler_for(op)
        size = {value: site.numel(value) * self.itemsize(value) for value in (*op.inputs, *op.outputs)}
        trains = not self.forward_only and any(output.requires_grad for output in op.outputs)
        made, is_view = sum(size[output] for output in op.outputs), handler.is_view(op)
        # A look-up reads only what it returns.
        touched = 2 * made if op.family in ("colo.embedding", "aten.index") else sum(size.values())
        product_s, memory_s = handler.flops(site) / self.flops_per_s, 0.0 if is_view else touched / self._bytes_per_s
        # Large products hide their reads on a GPU; a CPU first repacks the operands.
        work_s = product_s + memory_s if self._on_cpu else max(product_s, memory_s)
        passes = min(2, sum(value.requires_grad for value in op.inputs)) if product_s else 2
        weights = [value for value in op.inputs if value.kind == "weight"]
        call_s = self._call_s * (1 + 8 * len(weights))
        held, workspace = handler.extra_bytes(site, self._on_cpu)
        kept = [value for value in handler.saved(op) if value.kind != "weight"] if kept is None else kept
        saved = (held + sum(site.numel(value) * self._saved_itemsize(op, value) for value in kept)) * trains
        weight_bytes = sum(size[value] for value in weights)
        with_gradient = [v for v in op.inputs if v.requires_grad and v.kind != "weight" and not is_view]
        input_gradients = sum(site.numel(v) * max(self.itemsize(v), self._read_itemsize(op, v)) for v in with_gradient)
        transfers = [self._transfer(*each) for each in handler.collectives(site) if trains or not each[3]]
        return PricedStrategy(
            forward_s=work_s + call_s + _seconds(transfers, backward=False),
            backward_s=(passes * work_s + call_s + _seconds(transfers, backward=True)) * trains,
            transfers=transfers,
            name=" | ".join(strategy.name for strategy in strategies),
            inputs=site.inputs,
            outputs=site.outputs,
            forward_memory=Footprint(saved, weight_bytes),
            backward_memory=Footprint(made * (not is_view) + workspace, weight_bytes, input_gradients)
            if trains
            else Footprint(),
            output_bytes=made,
        )

    def resharding(self, value: Value, source: Layout, target: Layout) -> Resharding:
        """The price of giving an operator an input in another layout than it was made in."""
        # A weight is widened before it is converted.
        itemsize = 4 if value.kind == "weight" else self.itemsize(value)
        key = value.shape, itemsize, value.requires_grad, source, target
        if key not in self._reshardings:
            cost = self._reshardings[key] = Resharding()
            there, back = conversions(self.mesh, self.sizes, value, source, target)
            for conversion in (there, back) if value.requires_grad and not self.forward_only else (there,):
                backward = conversion is back
                transfers = [self._transfer(*each, backward) for each in conversion.collectives(itemsize)]
                local_s = conversion.elements_moved() * itemsize / self._bytes_per_s
                seconds = _seconds(transfers, backward) + local_s + 12 * self._call_s * len(conversion.steps)
                cost.transfers += transfers
                setattr(cost, "backward_s" if backward else "forward_s", seconds)
            if there.elements_moved():
                cost.copy_bytes = itemsize * ShardingSpec(self.mesh, target).largest_numel(there.shape, there.units)
        return self._reshardings[key]

    def weight(self, entry: Entry, layout: WeightLayout, uses: int, exact: bool) -> PricedWeight:
        stored = ShardingSpec(self.mesh, layout.stored).largest_numel(entry.shape)
        used = ShardingSpec(self.mesh, value_layout(layout.used)).largest_numel(entry.shape)
        itemsize = self.precision.dtype.itemsize if entry.matrix else 4
        at_rest = self.precision.exact_bytes if entry.matrix and exact else itemsize
        trains, resident = entry.trainable and not self.forward_only, not self.offloaded
        gathers, scatters, size = [], [], stored
        for axis in layout.gathered_axes:
            size *= self.mesh.shape[axis]
            gathers.append(self._bucketed(Move.ALL_GATHER, axis, size * itemsize, False))
            scatters += [self._bucketed(Move.REDUCE_SCATTER, axis, size * 4, True)] * trains
        replicated = layout.all_reduced_axes(self.mesh) if trains else ()
        sums = [self._bucketed(Move.ALL_REDUCE, axis, stored * 4, True) for axis in replicated]
        again = [transfer._replace(backward=True) for transfer in gathers] * (not self.forward_only)
        each_time = (gathers + again + scatters) * uses if layout.streams else []
        once = sums + (gathers + scatters if layout.kept else [])
        # Packing and adding on this rank, and Python's bookkeeping.
        handling_s = (2 * used * 4 / self._bytes_per_s + 10 * self._call_s) if gathers or sums else 0.0
        # The norm reads the gradient; the update reads and writes it, the weight and the state.
        # Only a CPU needs more passes to join and split a 16-bit weight.
        joining = 24 if itemsize == 2 and self._on_cpu else 0
        update_s = stored * (20 + 8 * self.optimizer_tensors + joining) / self._bytes_per_s * trains
        fetched = used * itemsize if layout.streams or not resident else 0
        prefetched = min(fetched, self.bucket_bytes)  # the next bucket is on its way meanwhile
        return PricedWeight(
            forward_s=_seconds(each_time, backward=False) + handling_s * layout.streams,
            backward_s=_seconds(each_time, backward=True) + 2 * handling_s * layout.streams,
            step_s=update_s + sum(t.seconds for t in once) + handling_s * (2 if layout.kept else not layout.streams),
            transfers=each_time,
            step_transfers=once,
            layout=layout,
            weight_bytes=stored * at_rest * resident,
            gradient_bytes=stored * 4 * trains * resident,
            optimizer_bytes=stored * 4 * self.optimizer_tensors * trains * resident,
            kept_bytes=used * itemsize * layout.kept,
            unreduced_bytes=(used if layout.kept else stored) * 4 * trains * resident,
            gathered_bytes=fetched + prefetched + 4 * used * (self._emulated and itemsize == 2),
            reducing_bytes=(used * 4 * (bool(gathers) or not resident) + stored * 4 * bool(scatters or sums)) * trains,
        )

    def itemsize(self, value: Value) -> int:
        is_bf16 = value.narrow or (value.kind == "weight" and value.ndim > 1)
        return 2 if self._native and is_bf16 else value.dtype.itemsize

    def _read_itemsize(self, op: Operator, value: Value) -> int:
        """Of an input as the operator computes with it: under autocast, that may be a narrowed or widened copy."""
        precision = handler_for(op).precision(op) if op.autocasts else "fp32"
        if not self._native or value.dtype is not torch.float32 or precision == "any":
            return self.itemsize(value)
        return 2 if precision == "bf16" else 4

    def _saved_itemsize(self, op: Operator, value: Value) -> int:
        if self._native:
            return self.itemsize(value) if value in op.outputs else self._read_itemsize(op, value)
        # Where bf16 products are emulated, a linear layer's input and result are still kept in bf16.
        projected = op.family == "colo.linear" or (value.producer and value.producer.family == "colo.linear")
        return self.precision.dtype.itemsize if projected else self.itemsize(value)

    def _transfer(self, move: Move, axis: int, size: float, backward: bool) -> Transfer:
        return Transfer(move, axis, size, self._links[axis].seconds(move, size, self.mesh.shape[axis]), backward)

    def _bucketed(self, move: Move, axis: int, size: float, backward: bool) -> Transfer:
        """A weight pays its share of a bucket's time, less what overlaps compute."""
        bucket = max(size, self.bucket_bytes)
        seconds = self._links[axis].seconds(move, bucket, self.mesh.shape[axis]) * size / bucket
        return Transfer(move, axis, size, seconds * (1 - self.cluster.overlap), backward)


def conversions(
    mesh: Mesh, sizes: Sizes, value: Value, source: Layout, target: Layout
) -> tuple[Conversion, Conversion]:
    """What an edge does to a value in forward, and to its gradient in backward. Lowering runs these very objects."""
    shape, units = sizes.shape(value), sizes.units(value)
    ends = (value_layout(source), value_layout(target)), (gradient_layout(target), gradient_layout(source))
    there, back = (Conversion(ShardingSpec(mesh, a), ShardingSpec(mesh, b), shape, units) for a, b in ends)
    return there, back


def _seconds(transfers: Sequence[Transfer], backward: bool) -> float:
    return math.fsum(transfer.seconds for transfer in transfers if transfer.backward == backward)
