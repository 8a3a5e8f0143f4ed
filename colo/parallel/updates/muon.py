"""Muon on sharded weights.

The momentum is sharded like its weight, and is checkpointed like any other state. Only the update travels, in bf16:

1. Each rank advances its shard of the momentum, and overwrites `Weight.grad` with its shard of the update.
2. Round by round, the owners gather their matrices, orthogonalise them and scatter them back into `Weight.grad`.
3. Replicas have divided the matrices between them, so they add up their results. Each rank then updates its shard.

The host never asks whether the step is skipped. A skipped step does all this on zeros, at a rate of 0.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from colo.comm.collectives import Group
from colo.kernels import update_muon
from colo.optim.muon import MuonWithAdamW, advance_momentum, apply_update, as_matrices
from colo.parallel.updates.exchange import Exchange, Parcel, exchanges_for, replicated_axes
from colo.parallel.weights.weight import Weight
from colo.planner.plan import Plan
from colo.precision.stores import Memory
from colo.precision.update import OptimizerFactory, Trained, Updater
from colo.tensor import REPLICATED, Shard, ShardingSpec

# A stack of experts is cut into parcels of about this many elements, so that several owners share it.
_PARCEL_ELEMENTS = 1 << 24
_ALL_REDUCE_ELEMENTS = 1 << 26


class MuonUpdater(Updater):
    """Steps the hidden matrices of a `MuonWithAdamW` itself, and leaves the other weights to its AdamW."""

    _ADAMW_KINDS = (MuonWithAdamW,)

    def __init__(
        self, weights: Sequence[Weight], factory: OptimizerFactory, memory: Memory, plan: Plan, device: torch.device
    ) -> None:
        super().__init__(weights, factory, memory)
        self._device = device
        self._hidden = [weight for weight in weights if weight.name in plan.optimizer.matrix_flops]
        # By number, since `optimizer.load_state_dict` replaces the groups themselves.
        numbers = {}
        for number, group in enumerate(self.optimizer.param_groups):
            numbers.update(dict.fromkeys(group["params"], number))
        self._group_numbers = {weight.name: numbers[self.handles[weight.name]] for weight in self._hidden}

        parcels: list[Parcel] = []
        for weight in self._hidden:
            parcels += _parcels_of(weight, self._group_of(weight))
        self._exchanges = exchanges_for(parcels, plan, device, replicas_share=True)

    def _step(self, weights: Sequence[Trained], divisor: Tensor | None, skip: Tensor) -> None:
        super()._step([weight for weight in weights if weight.name not in self._group_numbers], divisor, skip)
        skip = skip.to(self._memory.device)
        if skip.is_cpu and skip:
            return
        applied = (~skip).float()
        hidden = [weight for weight in self._hidden if weight.grad is not None]

        for weight in hidden:
            grad = _grad_of(weight)
            if divisor is not None:
                grad.div_(divisor)
            if not skip.is_cpu:
                grad.masked_fill_(skip, 0)  # a rate of 0 would not stop a NaN
            momentum = self._momentum_of(weight)
            advance_momentum(self._group_of(weight), momentum, grad, applied)
            self._memory.release(momentum, grad)
        for exchange in self._exchanges:
            self._orthogonalize(exchange)
        for weight, update in self._summed_over_replicas(hidden):
            with weight.store.opened() as exact:
                apply_update(self._group_of(weight), exact, update.to(exact.device), weight.shape, applied)
            self._memory.release(*weight.store.tensors, _grad_of(weight))
            weight.grad = None

    def _orthogonalize(self, exchange: Exchange) -> None:
        """Collective. What other replicas orthogonalise is set to 0, ready for the sum."""
        for this_round in exchange.rounds:
            shards = {}
            for parcel in this_round.places:
                if parcel.weight.grad is not None:
                    shards[parcel] = parcel.part_of(parcel.weight.grad)
            if not shards:
                continue
            wholes = self._orthogonalize_whole(exchange.gather(this_round, shards, update_muon.DTYPE))
            for parcel, shard in exchange.scatter(this_round, shards, wholes, update_muon.DTYPE).items():
                shards[parcel].copy_(shard)
                self._memory.release(_grad_of(parcel.weight))
        for parcel in exchange.elsewhere:
            if parcel.weight.grad is not None:
                parcel.part_of(parcel.weight.grad).zero_()
                self._memory.release(parcel.weight.grad)

    def _orthogonalize_whole(self, wholes: Mapping[Parcel, Tensor]) -> dict[Parcel, Tensor]:
        """Matrices of one shape go through the iteration as one batch."""
        batches: dict[tuple[int, int, int], dict[Parcel, Tensor]] = defaultdict(dict)
        for parcel, whole in wholes.items():
            group = self._group_of(parcel.weight)
            count, rows, columns = as_matrices(group, parcel.shape)
            batches[rows, columns, group["ns_steps"]][parcel] = whole.reshape(count, rows, columns)
        results = {}
        for (_, _, steps), batch in batches.items():
            stacks = list(batch.values())
            orthogonal = update_muon.orthogonalize(torch.cat(stacks), steps)
            for parcel, stack in zip(batch, orthogonal.split([len(stack) for stack in stacks]), strict=True):
                results[parcel] = stack.reshape(parcel.shape)
        return results

    def _summed_over_replicas(self, weights: Sequence[Weight]) -> Iterator[tuple[Weight, Tensor]]:
        """Collective: each weight with its shard of the update. All terms but one are 0, so the sum is exact."""
        by_axes = defaultdict(list)
        for weight in weights:
            by_axes[replicated_axes(weight)].append(weight)
        for axes, replicated in by_axes.items():
            if not axes:
                yield from ((weight, _grad_of(weight)) for weight in replicated)
                continue
            replicas = Group.over(replicated[0].spec.mesh, axes)
            bucket: dict[Weight, Tensor] = {}
            elements = 0
            for weight in replicated:
                bucket[weight] = _grad_of(weight).to(self._device, update_muon.DTYPE).contiguous()
                elements += bucket[weight].numel()
                if elements >= _ALL_REDUCE_ELEMENTS or weight is replicated[-1]:
                    yield from zip(bucket, replicas.all_reduce(list(bucket.values())).wait(), strict=True)
                    bucket = {}
                    elements = 0

    def _group_of(self, weight: Weight) -> dict[str, Any]:
        return self.optimizer.param_groups[self._group_numbers[weight.name]]

    def _momentum_of(self, weight: Weight) -> Tensor:
        state = self.optimizer.state[self.handles[weight.name]]
        if not state:
            state["momentum_buffer"] = self._memory.allocate(weight.store.value.shape, torch.float32).zero_()
        return state["momentum_buffer"]


def _parcels_of(weight: Weight, group: Mapping[str, Any]) -> Iterator[Parcel]:
    """A matrix is one parcel. Of a stack, a rank counts only the experts that it has a part of."""
    if not group["stacked"]:
        cost = update_muon.flops(*as_matrices(group, weight.shape), group["ns_steps"])
        yield Parcel(weight, weight.shape, weight.spec, cost)
        return

    # An axis that splits dim 0 leaves each expert whole, so nothing travels along it.
    placements = []
    for placement in weight.spec.placements:
        splits_experts = isinstance(placement, Shard) and placement.dim == 0
        placements.append(REPLICATED if splits_experts else placement)
    spec = ShardingSpec(weight.spec.mesh, tuple(placements))
    experts = weight.spec.local_shape(weight.shape)[0]
    per_parcel = max(_PARCEL_ELEMENTS // math.prod(weight.shape[1:]), 1)
    for start in range(0, experts, per_parcel):
        stop = min(start + per_parcel, experts)
        shape = (stop - start, *weight.shape[1:])
        cost = update_muon.flops(*as_matrices(group, shape), group["ns_steps"])
        yield Parcel(weight, shape, spec, cost, slice(start, stop))


def _grad_of(weight: Weight) -> Tensor:
    assert weight.grad is not None
    return weight.grad
