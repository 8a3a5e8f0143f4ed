"""Start the all-gathers of weights and the reductions of their gradients in the same order on every rank."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import torch

from colo.comm.collectives import Group
from colo.parallel.weights.copies import Copier, StreamCopier
from colo.parallel.weights.gatherer import PendingGather, WeightGatherer
from colo.parallel.weights.managed_weight import ManagedWeight
from colo.parallel.weights.negotiation import Negotiator, Round
from colo.parallel.weights.reducer import GradientReducer
from colo.tensor import Mesh


class WeightCollectives:
    """Decides when the `WeightGatherer` and the `GradientReducer` start their collectives.

    Ranks that start collectives in different orders hang, or mix up their weights. A captured graph runs the same code
    everywhere, so a rank simply starts what it needs. Eager code may use different weights on different ranks, so with
    ``negotiate`` each request goes through a `Negotiator`, and a rank also takes part in what only its peers need.
    """

    def __init__(
        self,
        weights: Sequence[ManagedWeight],
        mesh: Mesh,
        device: torch.device,
        bucket_bytes: int,
        negotiate: bool,
        reduce_in_bf16: bool = False,
    ) -> None:
        self.bucket_bytes = bucket_bytes
        self._weights = weights
        self._numbers = {weight: number for number, weight in enumerate(weights)}
        self._negotiator: Negotiator | None = None
        if negotiate and mesh.size > 1:
            self._negotiator = Negotiator(Group.over(mesh, mesh.active_axes), len(weights))
        self._uploads = device.type == "cuda" and any(weight.memory.offloaded for weight in weights)
        self._copier = StreamCopier(device, bucket_bytes) if self._uploads else Copier()
        self.gatherer = WeightGatherer(mesh, device, self._copier)
        self.reducer = GradientReducer(weights, mesh, device, bucket_bytes, self._copier, reduce_in_bf16)

    def begin_step(self, training: bool) -> None:
        self.reducer.begin_step()
        if self._negotiator:
            self._negotiator.begin_step(training)

    def needs_gather(self, weight: ManagedWeight) -> bool:
        """Whether the weight comes from other ranks or from the host's memory, and so is worth asking for early."""
        return self._uploads or bool(weight.layout.gathered_axes)

    def gather(self, weights: Sequence[ManagedWeight]) -> dict[ManagedWeight, PendingGather]:
        """Collective: start to gather these weights."""
        return self._request(to_gather=weights)

    def gradient_added(self, weight: ManagedWeight) -> bool:
        """As `GradientReducer.gradient_added`. If that fills a bucket, its reduction starts."""
        is_complete = self.reducer.gradient_added(weight)
        if self.reducer.bucket_is_full():
            self._request(to_reduce=self.reducer.take_bucket())
        return is_complete

    def finish_step(self, training: bool) -> None:
        """Collective: reduce all that is left. After training, each `Weight.grad` is then the sum over the mesh."""
        if rest := self.reducer.take_all_unreduced():
            self._request(to_reduce=rest)
        if self._negotiator:
            # Ranks that are still computing need this one's shards.
            for peers_round in self._negotiator.closing_rounds():
                self._start(peers_round, wanted=())
        self.reducer.wait()
        self._copier.finish()
        if training:
            self._drop_grads_of_unused_weights()
            self.reducer.all_reduce_replicas()

    def _request(
        self, to_gather: Collection[ManagedWeight] = (), to_reduce: Collection[ManagedWeight] = ()
    ) -> dict[ManagedWeight, PendingGather]:
        """Start the collectives that this rank needs, and any that must come before them."""
        request = Round(self._numbers_of(to_gather), self._numbers_of(to_reduce))
        rounds = self._negotiator.rounds_for(request) if self._negotiator else [request]
        gathers: dict[ManagedWeight, PendingGather] = {}
        for agreed in rounds:
            gathers.update(self._start(agreed, wanted=set(to_gather).difference(gathers)))
        return gathers

    def _start(self, agreed: Round, wanted: Collection[ManagedWeight]) -> dict[ManagedWeight, PendingGather]:
        """Start one round's collectives. Of the weights that it gathers, only the ``wanted`` are kept."""
        to_gather = [self._weights[number] for number in agreed.gathers]
        gathers = self.gatherer.start(to_gather)
        for weight in to_gather:
            if weight not in wanted:
                gathers.pop(weight).free(weight)

        if agreed.reductions:
            if self._negotiator:
                for number in agreed.reductions:
                    if self._weights[number].unreduced_grad is not None:
                        self._negotiator.has_gradient[number] = True
            self.reducer.start([self._weights[number] for number in agreed.reductions])
        return gathers

    def _numbers_of(self, weights: Iterable[ManagedWeight]) -> tuple[int, ...]:
        return tuple(sorted(self._numbers[weight] for weight in weights))

    def _drop_grads_of_unused_weights(self) -> None:
        """Replayed rounds also reduce weights that no rank used this time. Decay and momentum must not move those."""
        if self._negotiator:
            for weight, has_gradient in zip(self._weights, self._negotiator.has_gradient, strict=True):
                if not has_gradient:
                    weight.grad = None
