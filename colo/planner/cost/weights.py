"""What a weight costs in one layout: its state's memory, its collectives, its way to and from offload, its update."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from colo.planner.cost.cluster import Cluster
from colo.planner.cost.optimizer import OptimizerNeeds
from colo.planner.cost.prices import PricedWeight, Transfer, total_seconds
from colo.planner.entry import Entry
from colo.planner.layouts import WeightLayout
from colo.precision import Precision
from colo.tensor import Link, Mesh, Shard, ShardingSpec
from colo.tensor.moves import Move
from colo.tensor.spec import value_layout

_FP32_BYTES = 4  # gradients and optimizer state are always fp32
_HALF_BYTES = 2  # bf16 or fp16
_CALLS_PER_PACKING = 10  # the host's time to put a weight in a bucket, in calls of a plain operator

# The update's memory traffic, in bytes for each element. The norm reads the gradient, and the optimizer reads and
# writes the gradient, the weight and each tensor of its state.
_UPDATE_BYTES = 20
_UPDATE_BYTES_PER_STATE = 8
_UPDATE_BYTES_TO_JOIN = 24  # only a CPU needs more passes, to join and split the halves of a 16-bit weight
# Of a weight on its owner: itself and its gradient, what is sent and received, and the optimizer's own temporary.
_WHOLE_COPIES = 5
# Estimates, for one rank of several on a host, of how fast offloaded state is read and written.
_OFFLOADED_BYTES_PER_S = {"host": 20e9, "disk": 2e9}


@dataclass
class WeightPricing:
    """The part of `Pricing` for weights, whose fields these are. ``storage`` is "device", "host" or "disk"."""

    mesh: Mesh
    cluster: Cluster
    precision: Precision
    optimizer: OptimizerNeeds
    optimizer_tensors: int
    bucket_bytes: float
    forward_only: bool
    storage: str
    reduce_in_bf16: bool = False
    _links: dict[tuple[int, ...], Link] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._on_cpu = self.cluster.device == "cpu"
        self._reduced_itemsize = _HALF_BYTES if self.reduce_in_bf16 else _FP32_BYTES
        self._offloaded = self.storage != "device"
        self._bytes_per_s = 1e9 * self.cluster.bandwidth_share * self.cluster.memory_gb_per_s

    def price(self, entry: Entry, layout: WeightLayout, uses: int, exact: bool) -> PricedWeight:
        stored = ShardingSpec(self.mesh, layout.stored).largest_numel(entry.shape)
        used = ShardingSpec(self.mesh, value_layout(layout.used)).largest_numel(entry.shape)
        itemsize = self.precision.dtype.itemsize if entry.matrix else _FP32_BYTES
        stored_itemsize = self.precision.exact_bytes if entry.matrix and exact else itemsize
        trains = entry.trainable and not self.forward_only

        # Elements that last on the device: of the weight, of its gradient, and of that gradient before it is reduced.
        resident = 0 if self._offloaded else stored
        gradient = unreduced = 0
        if trains and not self._offloaded:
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
            recomputing_bytes=used * itemsize if layout.streams or self._offloaded else 0,
            reducing_bytes=self._reducing_bytes(layout, stored, used) if trains else 0,
            updating_bytes=0,
            is_repeated=False,  # recomputation gathers it for backward too
        )
        self._add_collectives(priced, stored, itemsize, uses, trains)
        self._add_packing(priced, used)
        if self._offloaded:
            self._add_offload_traffic(priced, stored, itemsize, trains)
        if trains:
            priced.step_s += self._update_seconds(stored, itemsize, state_tensors)
            if entry.name in self.optimizer.matrix_flops:
                self._add_orthogonalization(priced, entry, stored)
            elif self.optimizer.needs_whole_weights:
                self._add_whole_update(priced, entry, stored)
        return priced

    def _add_collectives(self, priced: PricedWeight, stored: int, itemsize: int, uses: int, trains: bool) -> None:
        """Each is one collective, however many axes it spans."""
        layout = priced.layout
        all_gathers, reduce_scatters = [], []
        if axes := layout.gathered_axes:
            gathered = stored * math.prod(self.mesh.shape[axis] for axis in axes)
            all_gathers = self._bucketed(Move.ALL_GATHER, axes, gathered * itemsize, backward=False)
            if trains:
                reduce_scatters = self._bucketed(Move.REDUCE_SCATTER, axes, gathered * self._reduced_itemsize)
        if trains and (axes := layout.all_reduced_axes(self.mesh)):
            priced.step_transfers += self._bucketed(Move.ALL_REDUCE, axes, stored * self._reduced_itemsize)

        if layout.streams:  # gathered for forward, gathered again for backward, and reduced after each use
            again = [] if self.forward_only else [transfer._replace(backward=True) for transfer in all_gathers]
            priced.transfers = (all_gathers + again + reduce_scatters) * uses
        else:
            priced.step_transfers += all_gathers + reduce_scatters
        priced.background_forward_s = total_seconds(priced.transfers, backward=False)
        priced.background_backward_s = total_seconds(priced.transfers, backward=True)
        priced.background_first_s = total_seconds(priced.step_transfers, backward=False)
        priced.background_last_s = total_seconds(priced.step_transfers, backward=True)

    def _add_packing(self, priced: PricedWeight, used: int) -> None:
        """Copying into and out of a bucket, and the bookkeeping. On a GPU a weight that fills one travels as it is."""
        if not priced.transfers and not priced.step_transfers:
            return
        size = used * _FP32_BYTES
        calls_s = _CALLS_PER_PACKING * 1e-6 * self.cluster.op_overhead_us
        seconds = 2 * size / self._bytes_per_s if self._on_cpu or size < self.bucket_bytes else 0.0
        if self.reduce_in_bf16:
            seconds = max(seconds, size / self._bytes_per_s)  # the casts are copies too
        if not priced.layout.streams:
            priced.step_s += (seconds + calls_s * self._on_cpu) * (2 if priced.layout.kept else 1)
        elif self._on_cpu:
            priced.forward_s += seconds + calls_s
            priced.backward_s += 2 * (seconds + calls_s)
        else:
            priced.forward_s += seconds
            priced.backward_s += 2 * seconds
            priced.host_s += 1.5 * calls_s  # once in forward, and twice in backward

    def _add_offload_traffic(self, priced: PricedWeight, stored: int, itemsize: int, trains: bool) -> None:
        """The shard comes to the device for each pass, and its gradient leaves after each backward."""
        rate = 1e9 * self.cluster.host_link_gb_per_s * self.cluster.bandwidth_share
        if self.storage == "disk":
            rate = _OFFLOADED_BYTES_PER_S["disk"]
        priced.background_forward_s += stored * itemsize / rate
        if not self.forward_only:
            priced.background_backward_s += stored * (itemsize + _FP32_BYTES * trains) / rate

    def _update_seconds(self, stored: int, itemsize: int, state_tensors: int) -> float:
        bytes_per_element = _UPDATE_BYTES + _UPDATE_BYTES_PER_STATE * state_tensors
        if itemsize == _HALF_BYTES and (self._on_cpu or self._offloaded):
            bytes_per_element += _UPDATE_BYTES_TO_JOIN
        return stored * bytes_per_element / _OFFLOADED_BYTES_PER_S.get(self.storage, self._bytes_per_s)

    def _add_orthogonalization(self, priced: PricedWeight, entry: Entry, stored: int) -> None:
        """The memory and messages of Muon's owners, and a rank's share of their products."""
        priced.updating_bytes = self.optimizer.orthogonalizing_bytes(self.mesh.size)
        for axis in self.mesh.active_axes:
            if isinstance(priced.layout.stored[axis], Shard):
                moves = [Move.ALL_TO_ALL, Move.ALL_TO_ALL]  # to the owner and back
            else:
                moves = [Move.ALL_REDUCE]
            for move in moves:
                self._add_to_update(priced, move, axis, stored * _HALF_BYTES)
        flops_per_s = 1e12 * self.cluster.efficiency * max(self.cluster.tflops_bf16, self.cluster.tflops_fp32)
        priced.step_s += self.optimizer.matrix_flops[entry.name] / self.mesh.size / flops_per_s

    def _add_whole_update(self, priced: PricedWeight, entry: Entry, stored: int) -> None:
        """The memory and messages of an optimizer that is given whole weights, all in one call."""
        is_sharded = stored < entry.numel
        if is_sharded:
            priced.updating_bytes = entry.numel * _FP32_BYTES * _WHOLE_COPIES
            for axis in ShardingSpec(self.mesh, priced.layout.stored).split_axes:
                for _ in range(3):  # the gradient and the weight go to the owner, and the weight comes back
                    self._add_to_update(priced, Move.ALL_TO_ALL, axis, stored * _FP32_BYTES)
        if self._offloaded:
            return
        if is_sharded or (entry.matrix and self.precision.dtype is not torch.float32):
            priced.gradient_bytes += stored * _FP32_BYTES  # the fp32 copy that the optimizer changes
        if is_sharded:
            # Owners are balanced, so none has more than its share and one more weight.
            priced.owned_bytes = entry.numel * _FP32_BYTES * self.optimizer_tensors

    def _add_to_update(self, priced: PricedWeight, move: Move, axis: int, size: float) -> None:
        """A collective of the update, which no compute overlaps."""
        (transfer,) = self._bucketed(move, (axis,), size)
        priced.step_transfers.append(transfer)
        priced.step_s += transfer.seconds

    def _bucketed(self, move: Move, axes: Sequence[int], size: float, backward: bool = True) -> list[Transfer]:
        """A weight's collective, which pays its share of a bucket's time. It is listed as what each axis carries."""
        axes = tuple(axes)
        if axes not in self._links:
            self._links[axes] = self.cluster.link(self.mesh, axes)
        bucket = max(size, self.bucket_bytes)
        ranks = math.prod(self.mesh.shape[axis] for axis in axes)
        seconds = self._links[axes].seconds(move, bucket, ranks) * size / bucket
        sizes = {}
        for axis in reversed(axes):
            sizes[axis] = size
            if move is not Move.ALL_REDUCE:
                size /= self.mesh.shape[axis]
        total = sum(sizes.values()) or 1
        return [Transfer(move, axis, part, seconds * part / total, backward) for axis, part in sizes.items()]

    def _gathered_bytes(self, layout: WeightLayout, used: int, itemsize: int) -> float:
        total = 0.0
        if layout.streams or self._offloaded:
            total += used * itemsize
            total += min(used * itemsize, self.bucket_bytes)  # the next bucket is prefetched meanwhile
        if itemsize == _HALF_BYTES and self._on_cpu and self.precision.is_emulated("cpu"):
            total += used * _FP32_BYTES  # the widened copy
        return total

    def _reducing_bytes(self, layout: WeightLayout, stored: int, used: int) -> int:
        total = 0
        if layout.gathered_axes or self._offloaded:
            total += used * _FP32_BYTES  # the gradient as backward makes it
        if layout.gathered_axes or layout.all_reduced_axes(self.mesh):
            total += stored * _FP32_BYTES  # the collective's result
        return total
