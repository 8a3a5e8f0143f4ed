"""Give each matrix an owner rank, and move its shards there and back.

The matrices travel in *rounds*. In one round every owner takes in a bounded number of elements, all by one all-to-all,
and all owners then compute at the same time. So more ranks mean fewer rounds, and nothing here loops over the ranks
during a step. Every rank works out the same owners by itself.
"""

from __future__ import annotations

import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from colo.comm.collectives import Group
from colo.comm.flat import EqualParts
from colo.comm.split import Split
from colo.parallel.weights.weight import Weight
from colo.planner.cost import optimizer as needs
from colo.planner.plan import Plan
from colo.tensor import ShardingSpec
from colo.tensor.spec import axes_of


@dataclass(frozen=True, eq=False)
class Parcel:
    """What one owner gets whole: a weight, or some experts out of a stack."""

    weight: Weight
    shape: tuple[int, ...]  # on the owner
    spec: ShardingSpec  # how it is split until then
    cost: float  # of the owner's work, in any unit
    experts: slice | None = None  # of dim 0 of this rank's shard

    def part_of(self, shard: Tensor) -> Tensor:
        """This parcel's view of a tensor that is shaped like the weight's shard."""
        return shard if self.experts is None else shard[self.experts]


class _Place(NamedTuple):
    """Where a parcel lies in a round's [members, length] buffer."""

    member: int  # its owner
    offset: int


@dataclass(eq=False)
class ExchangeRound:
    """The parcels that travel in one all-to-all."""

    places: dict[Parcel, _Place] = field(default_factory=dict)
    length: int = 0  # of the fullest member's row


class Exchange:
    """The rounds of some parcels that are all split over the same axes. Its methods are collective over those axes.

    The ranks along ``replica_axes`` hold the same shards. They divide the parcels between them too, and `elsewhere`
    lists those that other replicas take.
    """

    def __init__(self, parcels: Sequence[Parcel], replica_axes: tuple[int, ...], device: torch.device) -> None:
        spec = parcels[0].spec
        self.group = Group.over(spec.mesh, spec.split_axes)
        self.rounds: list[ExchangeRound] = []
        self.elsewhere: list[Parcel] = []
        self._device = device
        one_each = tuple(((member, 1),) for member in range(self.group.size))
        self._by_sender, self._by_receiver = Split(0, one_each), Split(1, one_each)

        replicas = Group.over(spec.mesh, replica_axes)
        for owners in assign_owners(parcels, replicas.size * self.group.size):
            this_round = ExchangeRound()
            filled: dict[int, int] = defaultdict(int)  # elements, by member
            for parcel, owner in owners.items():
                member, replica = divmod(owner, replicas.size)
                if replica != replicas.index:
                    self.elsewhere.append(parcel)
                    continue
                this_round.places[parcel] = _Place(member, filled[member])
                filled[member] += _shards_of(parcel.spec, parcel.shape).numel
                this_round.length = max(this_round.length, filled[member])
            if this_round.places:
                self.rounds.append(this_round)

    def gather(
        self, this_round: ExchangeRound, shards: Mapping[Parcel, Tensor], dtype: torch.dtype
    ) -> dict[Parcel, Tensor]:
        """From this rank's shards of some of a round's parcels to the whole of those that it owns, on the device."""
        if self.group.size == 1:
            return {parcel: shard.to(self._device, dtype) for parcel, shard in shards.items()}
        sent = torch.zeros(self.group.size, this_round.length, dtype=dtype, device=self._device)  # row m is for m
        for parcel, shard in shards.items():
            place = this_round.places[parcel]
            _unpadded(_slot(sent[place.member], parcel, place), shard.shape).copy_(shard)
        received = self._all_to_all(sent)  # row m is from m

        wholes = {}
        for parcel in shards:
            place = this_round.places[parcel]
            if place.member == self.group.index:
                wholes[parcel] = _shards_of(parcel.spec, parcel.shape).join(_slot(received, parcel, place))
        return wholes

    def scatter(
        self, this_round: ExchangeRound, parcels: Iterable[Parcel], wholes: Mapping[Parcel, Tensor], dtype: torch.dtype
    ) -> Mapping[Parcel, Tensor]:
        """The reverse of `gather`: this rank's shard of each of ``parcels``, from the ``wholes`` of their owners."""
        if self.group.size == 1:
            return wholes
        sent = torch.zeros(self.group.size, this_round.length, dtype=dtype, device=self._device)
        for parcel, whole in wholes.items():
            stacked = _shards_of(parcel.spec, parcel.shape).stack(whole)
            _slot(sent, parcel, this_round.places[parcel]).copy_(stacked)
        received = self._all_to_all(sent)

        shards = {}
        for parcel in parcels:
            place = this_round.places[parcel]
            padded = _slot(received[place.member], parcel, place)
            shards[parcel] = _unpadded(padded, parcel.spec.local_shape(parcel.shape))
        return shards

    def _all_to_all(self, sent: Tensor) -> Tensor:
        """[members, length] in and out."""
        (received,) = self.group.all_to_all(sent[None], self._by_sender, self._by_receiver).wait()
        return received[:, 0]


def exchanges_for(parcels: Iterable[Parcel], plan: Plan, device: torch.device, replicas_share: bool) -> list[Exchange]:
    """One exchange for each way in which these parcels are split, in an order that all ranks of a stage agree on."""
    by_placement = defaultdict(list)
    for parcel in parcels:
        weight = parcel.weight
        replica_axes = replicated_axes(weight) if replicas_share else ()
        # Weights that several stages hold keep to themselves. Each stage then computes on the same batches of them,
        # and gets the same bits.
        by_placement[plan.holders(weight.name), parcel.spec.split_axes, replica_axes].append(parcel)
    exchanges = []
    for holders, split_axes, replica_axes in sorted(by_placement):
        exchanges.append(Exchange(by_placement[holders, split_axes, replica_axes], replica_axes, device))
    return exchanges


def replicated_axes(weight: Weight) -> tuple[int, ...]:
    return tuple(axis for axis in weight.spec.mesh.active_axes if axis not in weight.spec.split_axes)


def assign_owners(parcels: Sequence[Parcel], owners: int) -> list[dict[Parcel, int]]:
    """For each round, the owner of each of its parcels.

    The costliest parcel that is left goes to the owner with the least work in this round, and among those to the one
    with the least in all. A round ends when that owner has no room for it.
    """
    rounds: list[dict[Parcel, int]] = []
    total_costs = [0.0] * owners
    queue: list[tuple[float, float, int]] = []  # each owner's cost in this round, its total cost and its number
    elements: dict[int, int] = defaultdict(int)  # in this round, by owner
    for parcel in sorted(parcels, key=lambda parcel: -parcel.cost):
        size = math.prod(parcel.shape)
        taken = elements[queue[0][2]] if queue else 0
        if not rounds or (taken and taken + size > needs.ROUND_ELEMENTS):
            rounds.append({})
            queue = sorted((0.0, total, owner) for owner, total in enumerate(total_costs))
            elements.clear()
        cost, _, owner = queue[0]
        rounds[-1][parcel] = owner
        elements[owner] += size
        total_costs[owner] += parcel.cost
        heapq.heapreplace(queue, (cost + parcel.cost, total_costs[owner], owner))
    return rounds


class _PaddedShards:
    """All members' shards of one tensor, each padded to the largest: [members, *padded shape].

    Members count in the mesh's order, with the last of the split axes fastest. Several dims may be split.
    """

    def __init__(self, spec: ShardingSpec, shape: tuple[int, ...]) -> None:
        mesh = spec.mesh
        padded_shape = list(shape)
        axes_by_dim = {}
        for dim in range(len(shape)):
            if axes := [axis for axis in axes_of(spec.placements, dim) if axis in spec.split_axes]:
                axes_by_dim[dim] = axes

        # The members are unfolded into one leading dim for each split dim. Each join removes the first of them.
        self._parts = []
        for number, (dim, axes) in enumerate(axes_by_dim.items()):
            ranges = [spec.ranges(dim, shape[dim], rank) for rank in mesh.peers(axes, 0)]
            leading_dims_left = len(axes_by_dim) - 1 - number
            self._parts.append(EqualParts(leading_dims_left + dim, ranges))
            padded_shape[dim] = self._parts[-1].longest
        self.shape = tuple(padded_shape)
        self.numel = math.prod(padded_shape)

        # The sizes of the split axes in the mesh's order, and their order when they are sorted by the dim they split.
        self._axis_sizes = [mesh.shape[axis] for axis in spec.split_axes]
        self._order = [spec.split_axes.index(axis) for axes in axes_by_dim.values() for axis in axes]

    def join(self, stacked: Tensor) -> Tensor:
        """The whole tensor, contiguous."""
        by_axis = stacked.unflatten(0, self._axis_sizes).movedim(self._order, list(range(len(self._order))))
        tensor = by_axis.reshape(*(len(parts.lengths) for parts in self._parts), *self.shape)
        for parts in self._parts:
            tensor = parts.join(tensor)
        return tensor

    def stack(self, whole: Tensor) -> Tensor:
        """The reverse of `join`."""
        tensor = whole
        for parts in reversed(self._parts):
            tensor = parts.stack(tensor)
        by_axis = tensor.reshape(*(self._axis_sizes[position] for position in self._order), *self.shape)
        return by_axis.movedim(list(range(len(self._order))), self._order).flatten(0, len(self._order) - 1)


# Cached, since making one takes a loop over the ranks, and most parcels share their shape with others.
_shards_of = functools.cache(_PaddedShards)


def _slot(rows: Tensor, parcel: Parcel, place: _Place) -> Tensor:
    """A parcel's view of one row of a buffer, or of all rows: [..., *padded shape]."""
    shards = _shards_of(parcel.spec, parcel.shape)
    return rows.narrow(-1, place.offset, shards.numel).unflatten(-1, shards.shape)


def _unpadded(padded: Tensor, shape: Sequence[int]) -> Tensor:
    if padded.shape == tuple(shape):
        return padded
    return padded[tuple(slice(size) for size in shape)]
