"""The cost model: the seconds and bytes of one operator, one conversion or one weight, on a given cluster.

An operator's time is a roofline of its products and its memory traffic, plus the host's time to call it. Prices are for
the rank that has the most to do. How often each is paid in a step is for `search.accounts` to say.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from colo.planner.cost.cluster import Cluster
from colo.planner.cost.optimizer import OptimizerNeeds
from colo.planner.cost.prices import Footprint, PricedStrategy, PricedWeight, Resharding, Transfer
from colo.planner.entry import Entry
from colo.planner.graph import Operator, Sizes, Value
from colo.planner.handlers import Site, Strategy, handler_for
from colo.planner.layouts import WeightLayout
from colo.precision import FP32, Precision
from colo.tensor import Conversion, Mesh, Shard, ShardingSpec
from colo.tensor.moves import Move
from colo.tensor.spec import Layout, gradient_layout, value_layout

BUCKET_MB = 25.0

_FP32_BYTES = 4  # gradients and optimizer state are always fp32
_HALF_BYTES = 2  # bf16 or fp16
_LOOK_UPS = ("colo.embedding", "aten.index")

# The host's time for colo's own bookkeeping, in calls of a plain operator.
_CALLS_PER_WEIGHT_READ = 8
_CALLS_PER_CONVERSION_STEP = 12
_CALLS_PER_PACKING = 10

# The update's memory traffic, in bytes for each element. The norm reads the gradient, and the optimizer reads and
# writes the gradient, the weight and each tensor of its state.
_UPDATE_BYTES = 20
_UPDATE_BYTES_PER_STATE = 8
_UPDATE_BYTES_TO_JOIN = 24  # only a CPU needs more passes, to join and split the halves of a 16-bit weight
# Of a weight on its owner: itself and its gradient, what is sent and received, and the optimizer's own temporary.
_WHOLE_COPIES = 5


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

    def __post_init__(self) -> None:
        cluster = self.cluster
        self._on_cpu = cluster.device == "cpu"
        # A CPU without 16-bit instructions emulates such a product: it widens the operands and multiplies in fp32.
        is_half = self.precision.dtype.itemsize == _HALF_BYTES
        self._emulated_half = is_half and self._on_cpu and self.precision.is_emulated("cpu")
        self._native_half = is_half and not self._emulated_half

        tflops = cluster.tflops_bf16 if self._native_half else cluster.tflops_fp32
        self.flops_per_s = 1e12 * cluster.efficiency * tflops
        self._bytes_per_s = 1e9 * cluster.efficiency * cluster.memory_gb_per_s
        self._call_s = 1e-6 * cluster.op_overhead_us
        self._links = cluster.links(self.mesh)
        self._reshardings: dict[object, Resharding] = {}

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
        site = Site(op, strategies, self.mesh, self.sizes, product_itemsize=_HALF_BYTES if self._native_half else 4)
        handler = handler_for(op)
        is_view = handler.is_view(op)
        has_backward = not self.forward_only and any(output.requires_grad for output in op.outputs)

        nbytes = {value: site.numel(value) * self.itemsize(value) for value in (*op.inputs, *op.outputs)}
        weights = [value for value in op.inputs if value.kind == "weight"]
        weight_bytes = sum(nbytes[value] for value in weights)
        output_bytes = sum(nbytes[value] for value in op.outputs)

        product_s = handler.flops(site) / self.flops_per_s
        memory_s = 0.0 if is_view else _bytes_touched(op, nbytes) / self._bytes_per_s
        # Large products hide their reads on a GPU. A CPU first repacks the operands.
        work_s = product_s + memory_s if self._on_cpu else max(product_s, memory_s)
        work_s += handler.extra_traffic(site) / self._bytes_per_s
        call_s = self._call_s * (1 + _CALLS_PER_WEIGHT_READ * len(weights))
        transfers = []
        for move, axis, size, backward in handler.collectives(site):
            if has_backward or not backward:
                transfers.append(self._transfer(move, axis, size, backward))

        priced = PricedStrategy(
            forward_s=work_s + call_s + _seconds(transfers, backward=False),
            transfers=transfers,
            name=" | ".join(strategy.name for strategy in strategies),
            inputs=site.inputs,
            outputs=site.outputs,
            forward_memory=Footprint(0.0, weight_bytes),
            backward_memory=Footprint(),
            output_bytes=output_bytes,
        )
        if not has_backward:
            return priced

        # Backward is about twice forward's work, but a product is repeated only for the operands that need a gradient.
        passes = min(2, sum(value.requires_grad for value in op.inputs)) if product_s else 2
        priced.backward_s = passes * work_s + call_s + _seconds(transfers, backward=True)
        held_bytes, workspace_bytes = handler.extra_bytes(site, self._on_cpu)
        priced.forward_memory = Footprint(held_bytes + self._saved_bytes(site, kept), weight_bytes)
        if is_view:  # its gradient is a view too
            priced.backward_memory = Footprint(workspace_bytes, weight_bytes)
        else:
            input_gradients = self._input_gradient_bytes(site)
            priced.backward_memory = Footprint(output_bytes + workspace_bytes, weight_bytes, input_gradients)
        return priced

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
        # A weight is widened before it is converted.
        itemsize = _FP32_BYTES if value.kind == "weight" else self.itemsize(value)
        key = (value.shape, itemsize, value.requires_grad, source, target)
        if key in self._reshardings:
            return self._reshardings[key]

        cost = Resharding()
        of_value, of_gradient = conversions(self.mesh, self.sizes, value, source, target)
        cost.forward_s, cost.transfers = self._convert(of_value, itemsize, backward=False)
        if value.requires_grad and not self.forward_only:
            cost.backward_s, transfers = self._convert(of_gradient, itemsize, backward=True)
            cost.transfers += transfers
        if of_value.elements_moved():
            cost.copy_bytes = itemsize * ShardingSpec(self.mesh, target).largest_numel(of_value.shape, of_value.units)
        self._reshardings[key] = cost
        return cost

    def _convert(self, conversion: Conversion, itemsize: int, backward: bool) -> tuple[float, list[Transfer]]:
        """The seconds that a conversion takes, and its collectives."""
        transfers = []
        for move, axis, size in conversion.collectives(itemsize):
            transfers.append(self._transfer(move, axis, size, backward))
        copying_s = conversion.elements_moved() * itemsize / self._bytes_per_s
        calls_s = _CALLS_PER_CONVERSION_STEP * self._call_s * len(conversion.steps)
        return _seconds(transfers, backward) + copying_s + calls_s, transfers

    def _transfer(self, move: Move, axis: int, size: float, backward: bool) -> Transfer:
        return Transfer(move, axis, size, self._links[axis].seconds(move, size, self.mesh.shape[axis]), backward)

    # Weights

    def weight(self, entry: Entry, layout: WeightLayout, uses: int, exact: bool) -> PricedWeight:
        """The price of a weight that ``uses`` operators read. An ``exact`` one keeps all 32 bits in storage."""
        stored = ShardingSpec(self.mesh, layout.stored).largest_numel(entry.shape)
        used = ShardingSpec(self.mesh, value_layout(layout.used)).largest_numel(entry.shape)
        itemsize = self.precision.dtype.itemsize if entry.matrix else _FP32_BYTES
        stored_itemsize = self.precision.exact_bytes if entry.matrix and exact else itemsize
        trains = entry.trainable and not self.forward_only

        # Elements that last on the device: of the weight, of its gradient, and of that gradient before it is reduced.
        resident = 0 if self.offloaded else stored
        gradient = unreduced = 0
        if trains and not self.offloaded:
            gradient = stored
            unreduced = used if layout.kept else stored

        state_tensors = self.optimizer.state_tensors(entry.name, self.optimizer_tensors)
        priced = PricedWeight(
            layout=layout,
            weight_bytes=resident * stored_itemsize,
            gradient_bytes=gradient * _FP32_BYTES,
            optimizer_bytes=gradient * _FP32_BYTES * state_tensors,
            owned_bytes=0,
            kept_bytes=used * itemsize if layout.kept else 0,
            unreduced_bytes=unreduced * _FP32_BYTES,
            gathered_bytes=self._gathered_bytes(layout, used, itemsize),
            reducing_bytes=self._reducing_bytes(layout, stored, used) if trains else 0,
            updating_bytes=0,
        )

        all_gathers, reduce_scatters, all_reduces = self._weight_collectives(layout, stored, itemsize, trains)
        packing_s = 0.0  # copying into and out of a bucket, and the bookkeeping
        if all_gathers or all_reduces:
            packing_s = 2 * used * _FP32_BYTES / self._bytes_per_s + _CALLS_PER_PACKING * self._call_s
        priced.step_transfers = all_reduces
        step_packings = 1
        if layout.streams:  # gathered for forward, gathered again for backward, and reduced after each use
            again = [] if self.forward_only else [transfer._replace(backward=True) for transfer in all_gathers]
            priced.transfers = (all_gathers + again + reduce_scatters) * uses
            priced.forward_s = _seconds(priced.transfers, backward=False) + packing_s
            priced.backward_s = _seconds(priced.transfers, backward=True) + 2 * packing_s
            step_packings = 0
        elif layout.kept:  # gathered and reduced once a step
            priced.step_transfers = all_reduces + all_gathers + reduce_scatters
            step_packings = 2
        update_s = 0.0
        if trains:
            update_s = self._update_seconds(stored, itemsize, state_tensors)
            if entry.name in self.optimizer.matrix_flops:
                update_s += self._add_orthogonalization(priced, entry, stored)
            elif self.optimizer.needs_whole_weights:
                self._add_whole_update(priced, entry, stored)
        priced.step_s = update_s + sum(each.seconds for each in priced.step_transfers) + packing_s * step_packings
        return priced

    def _add_orthogonalization(self, priced: PricedWeight, entry: Entry, stored: int) -> float:
        """Adds the memory and messages of Muon's owners. Returns the seconds of a rank's share of their products."""
        priced.updating_bytes = self.optimizer.orthogonalizing_bytes(self.mesh.size)
        for axis in self.mesh.active_axes:
            if isinstance(priced.layout.stored[axis], Shard):
                moves = [Move.ALL_TO_ALL, Move.ALL_TO_ALL]  # to the owner and back
            else:
                moves = [Move.ALL_REDUCE]
            priced.step_transfers += [self._after_backward(move, axis, stored * _HALF_BYTES) for move in moves]
        tflops = max(self.cluster.tflops_bf16, self.cluster.tflops_fp32)
        return self.optimizer.matrix_flops[entry.name] / self.mesh.size / (1e12 * self.cluster.efficiency * tflops)

    def _add_whole_update(self, priced: PricedWeight, entry: Entry, stored: int) -> None:
        """Adds the memory and messages of an optimizer that is given whole weights, all in one call."""
        is_sharded = stored < entry.numel
        if is_sharded:
            priced.updating_bytes = entry.numel * _FP32_BYTES * _WHOLE_COPIES
            for axis in ShardingSpec(self.mesh, priced.layout.stored).split_axes:
                # The gradient and the weight go to the owner, and the weight comes back.
                priced.step_transfers += 3 * [self._after_backward(Move.ALL_TO_ALL, axis, stored * _FP32_BYTES)]
        if self.offloaded:
            return
        if is_sharded or (entry.matrix and self.precision.dtype is not torch.float32):
            priced.gradient_bytes += stored * _FP32_BYTES  # the fp32 copy that the optimizer changes
        if is_sharded:
            # Owners are balanced, so none has more than its share and one more weight.
            priced.owned_bytes = entry.numel * _FP32_BYTES * self.optimizer_tensors

    def _after_backward(self, move: Move, axis: int, size: float) -> Transfer:
        """As `_bucketed`, for a collective of the update, which no compute overlaps."""
        bucket = max(size, self.bucket_bytes)
        seconds = self._links[axis].seconds(move, bucket, self.mesh.shape[axis]) * size / bucket
        return Transfer(move, axis, size, seconds, backward=True)

    def _weight_collectives(
        self, layout: WeightLayout, stored: int, itemsize: int, trains: bool
    ) -> tuple[list[Transfer], list[Transfer], list[Transfer]]:
        """The all-gathers of a shard of ``stored`` elements, and its gradient's reduce-scatters and all-reduces."""
        all_gathers = []
        reduce_scatters = []
        numel = stored
        for axis in layout.gathered_axes:
            numel *= self.mesh.shape[axis]
            all_gathers.append(self._bucketed(Move.ALL_GATHER, axis, numel * itemsize, backward=False))
            if trains:
                reduce_scatters.append(self._bucketed(Move.REDUCE_SCATTER, axis, numel * _FP32_BYTES, backward=True))
        all_reduces = []
        if trains:
            for axis in layout.all_reduced_axes(self.mesh):
                all_reduces.append(self._bucketed(Move.ALL_REDUCE, axis, stored * _FP32_BYTES, backward=True))
        return all_gathers, reduce_scatters, all_reduces

    def _bucketed(self, move: Move, axis: int, size: float, backward: bool) -> Transfer:
        """A weight's collective. It pays its share of a bucket's time, less what overlaps compute."""
        seconds = self._after_backward(move, axis, size).seconds
        return Transfer(move, axis, size, seconds * (1 - self.cluster.overlap), backward)

    def _update_seconds(self, stored: int, itemsize: int, state_tensors: int) -> float:
        bytes_per_element = _UPDATE_BYTES + _UPDATE_BYTES_PER_STATE * state_tensors
        if itemsize == _HALF_BYTES and self._on_cpu:
            bytes_per_element += _UPDATE_BYTES_TO_JOIN
        return stored * bytes_per_element / self._bytes_per_s

    def _gathered_bytes(self, layout: WeightLayout, used: int, itemsize: int) -> float:
        total = 0.0
        if layout.streams or self.offloaded:
            total += used * itemsize
            total += min(used * itemsize, self.bucket_bytes)  # the next bucket is prefetched meanwhile
        if self._emulated_half and itemsize == _HALF_BYTES:
            total += used * _FP32_BYTES  # the widened copy
        return total

    def _reducing_bytes(self, layout: WeightLayout, stored: int, used: int) -> int:
        total = 0
        if layout.gathered_axes or self.offloaded:
            total += used * _FP32_BYTES  # the gradient as backward makes it
        if layout.gathered_axes or layout.all_reduced_axes(self.mesh):
            total += stored * _FP32_BYTES  # the collective's result
        return total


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


def _seconds(transfers: Sequence[Transfer], backward: bool) -> float:
    return math.fsum(transfer.seconds for transfer in transfers if transfer.backward == backward)
