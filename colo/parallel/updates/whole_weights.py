"""Any optimizer that looks at whole tensors, such as Adafactor, LAMB or Shampoo, on sharded weights.

Nothing is known of its state, so that stays whole, on the weight's owner. In each step the owner gathers the weight and
its gradient, runs the optimizer, and scatters the new weight. Every rank's optimizer has a handle of the whole shape
for every weight, so the groups are the same everywhere, but only an owner's handle ever gets memory and a gradient.

A weight that is not sharded is updated where it lies, and so are the replicas of one that is.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, optim

from colo.comm.mesh import world_rank
from colo.parallel.updates.exchange import Exchange, ExchangeRound, Parcel, exchanges_for
from colo.parallel.weights.weight import Weight
from colo.planner.plan import Plan
from colo.precision.stores import Memory
from colo.precision.update import OptimizerFactory, Trained, Updater


class WholeWeightUpdater(Updater):
    """Gives the optimizer whole weights, each on one rank. Every step is collective."""

    def __init__(
        self, weights: Sequence[Weight], factory: OptimizerFactory, memory: Memory, plan: Plan, device: torch.device
    ) -> None:
        self._sharded = {weight.name: weight for weight in weights if weight.spec.split_axes}
        # The cost of an unknown optimizer is taken to go with the size, which also balances its state.
        parcels = [Parcel(each, each.shape, each.spec, math.prod(each.shape)) for each in self._sharded.values()]
        self._rounds: list[tuple[Exchange, ExchangeRound]] = []
        for exchange in exchanges_for(parcels, plan, device, replicas_share=False):
            self._rounds += [(exchange, this_round) for this_round in exchange.rounds]
        super().__init__(weights, factory, memory, plan.optimizer.takes_a_few_weights)

        for exchange, this_round in self._rounds:
            for parcel, place in this_round.places.items():
                self.owners[parcel.weight.name] = exchange.group.ranks[place.member]
        for name, owner in self.owners.items():
            if owner != world_rank():
                self.optimizer.state.pop(self.handles[name], None)  # some optimizers make their state at once

    def _make_optimizer(self, factory: OptimizerFactory) -> optim.Optimizer:
        """An optimizer may keep a copy of the starting weights, so it must find those that it owns in their handles."""
        if self._in_one_call:
            for exchange, this_round in self._rounds:
                self._gather_weights(exchange, this_round, list(this_round.places))
        optimizer = super()._make_optimizer(factory)
        for name, weight in self._sharded.items():
            self.handles[name].data = self._idle_data(weight)
        return optimizer

    def _idle_data(self, weight: Trained) -> Tensor:
        if weight.name not in self._sharded:
            return super()._idle_data(weight)
        return torch.zeros((), device=self._memory.device).expand(self._sharded[weight.name].shape)

    def _can_skip_on_device(self, weights: Sequence[Trained]) -> bool:
        # The answer depends on the optimizer's state, which differs between owners. All must take the same branch.
        return not self._sharded and super()._can_skip_on_device(weights)

    def _buckets(self, weights: Sequence[Trained]) -> Iterator[list[Trained]]:
        if self._in_one_call:
            yield list(weights)
            return
        for _, this_round in self._rounds:
            yield [parcel.weight for parcel in this_round.places if parcel.weight.grad is not None]
        yield from super()._buckets([weight for weight in weights if weight.name not in self._sharded])

    def _update(self, bucket: Sequence[Trained], divisor: Tensor | None) -> None:
        """One call of the optimizer, on the bucket's whole weights and on the sharded ones that this rank owns."""
        names = {weight.name for weight in bucket}
        travelling = []
        for exchange, this_round in self._rounds:
            if parcels := [parcel for parcel in this_round.places if parcel.weight.name in names]:
                travelling.append((exchange, this_round, parcels))

        for exchange, this_round, parcels in travelling:
            self._gather_weights(exchange, this_round, parcels)
            self._gather_gradients(exchange, this_round, parcels, divisor)
        super()._update([weight for weight in bucket if weight.name not in self._sharded], divisor)
        for exchange, this_round, parcels in travelling:
            self._scatter_weights(exchange, this_round, parcels)

    def _gather_weights(self, exchange: Exchange, this_round: ExchangeRound, parcels: list[Parcel]) -> None:
        shards = {parcel: parcel.weight.read() for parcel in parcels}
        for name, whole in self._gather(exchange, this_round, shards):
            self.handles[name].data = whole

    def _gather_gradients(
        self, exchange: Exchange, this_round: ExchangeRound, parcels: list[Parcel], divisor: Tensor | None
    ) -> None:
        shards = {}
        for parcel in parcels:
            assert parcel.weight.grad is not None
            shards[parcel] = parcel.weight.grad
            parcel.weight.grad = None
        for name, whole in self._gather(exchange, this_round, shards):
            self.handles[name].grad = whole if divisor is None else whole.div_(divisor)
        self._memory.release(*shards.values())

    def _gather(
        self, exchange: Exchange, this_round: ExchangeRound, shards: Mapping[Parcel, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """Each whole tensor is copied, since a view would keep the round's padded buffer alive."""
        for parcel, whole in exchange.gather(this_round, shards, torch.float32).items():
            yield parcel.weight.name, whole.to(self._memory.device, copy=True)

    def _scatter_weights(self, exchange: Exchange, this_round: ExchangeRound, parcels: list[Parcel]) -> None:
        wholes = {}
        for parcel in parcels:
            if self.owners[parcel.weight.name] != world_rank():
                continue
            handle = self.handles[parcel.weight.name]
            wholes[parcel] = handle.detach()
            handle.grad = None
            handle.data = self._idle_data(parcel.weight)
            if self._memory.offloaded:
                self._memory.release(*self._offload_state(handle))
        for parcel, shard in exchange.scatter(this_round, parcels, wholes, torch.float32).items():
            parcel.weight.write(shard)
