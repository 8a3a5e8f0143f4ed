"""The gathers of weights and the reductions of their gradients, in buckets that overlap compute."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from colo import compat
from colo.comm.collectives import Group, Pending, Split
from colo.parallel.weights.copies import Copier, StreamCopier
from colo.parallel.weights.negotiation import Negotiator, Round
from colo.parallel.weights.weight import Weight
from colo.planner.layouts import WeightLayout
from colo.tensor import Mesh, ShardingSpec
from colo.tensor.spec import cut, value_layout


@dataclass(eq=False, kw_only=True)
class ManagedWeight(Weight):
    """A weight that colo gathers and reduces itself."""

    layout: WeightLayout
    unreduced: Tensor | None = None  # this rank's gradient so far, in the shape that operators see
    open_uses: int = 0  # forward uses that backward has yet to reach
    grad_home: Tensor | None = None  # where an offloaded weight's gradient rests
    loan: Tensor | None = None  # the exact value of a 16-bit weight, while the caller's loop looks at it
    used_shape: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        mesh, layout = self.spec.mesh, self.layout
        self.used_shape = ShardingSpec(mesh, value_layout(layout.used)).local_shape(self.shape)
        self.used_numel = math.prod(self.used_shape)
        self.all_reduced_axes = layout.all_reduced_axes(mesh)
        # How many ranks compute the same share of its gradient.
        self.copies = math.prod(mesh.shape[axis] for axis in layout.averaged_axes(mesh))

    def lend(self) -> Tensor:
        if self.loan is None:
            with torch.inference_mode(False):
                self.loan = self.read().clone()
        return self.loan

    def take_back(self) -> None:
        """Store what the caller has made of the loan. It stays open for as long as the caller holds a view of it."""
        if self.loan is not None:
            super().write(self.loan)
            if not compat.has_other_holders(self.loan):
                self.loan = None

    def write(self, exact: Tensor) -> None:
        super().write(exact)
        if self.loan is not None:
            self.loan.copy_(exact)

    @functools.cached_property
    def split(self) -> Split:
        """How the weight as it is used is divided at rest."""
        return _split_at_rest(self.spec.mesh, self.layout.gathered_axes, self.layout.dim, self.used_shape)


@functools.cache
def _split_at_rest(mesh: Mesh, axes: tuple[int, ...], dim: int, shape: tuple[int, ...]) -> Split:
    ranges = []
    for rank in mesh.peers(axes, 0):
        here = mesh.coordinates(rank)
        ranges.append(cut(shape[dim], [(here[axis], mesh.shape[axis]) for axis in axes]))
    return Split(dim, tuple(ranges))


class PendingGather:
    """One bucket of weights on its way. Each is handed out, and can be freed, on its own."""

    def __init__(self, weights: Sequence[ManagedWeight], wait: Callable[[], list[Tensor]]) -> None:
        self._weights = weights
        self._wait: Callable[[], list[Tensor]] | None = wait
        self._tensors: dict[ManagedWeight, Tensor] = {}

    @property
    def tensors(self) -> dict[ManagedWeight, Tensor]:
        if self._wait is not None:
            self._tensors, self._wait = dict(zip(self._weights, self._wait(), strict=True)), None
        return self._tensors


def in_buckets(weights: Iterable[ManagedWeight], key: Callable[[ManagedWeight], Any]) -> list[tuple[Any, list[Any]]]:
    buckets = defaultdict(list)
    for weight in weights:
        buckets[key(weight)].append(weight)
    return list(buckets.items())


class WeightCollectives:
    """Starts collectives in the same order on every rank.

    A captured graph runs the same code everywhere. Eager code may use different weights on different ranks, so with
    ``negotiate`` the ranks settle the order by `Negotiator`.
    """

    def __init__(
        self, weights: Sequence[ManagedWeight], mesh: Mesh, device: torch.device, bucket_bytes: int, negotiate: bool
    ) -> None:
        self._weights, self._mesh, self._device, self.bucket_bytes = weights, mesh, device, bucket_bytes
        self._numbers = {weight: number for number, weight in enumerate(weights)}
        self._votes = (
            Negotiator(Group.over(mesh, mesh.active_axes), len(weights)) if negotiate and mesh.size > 1 else None
        )
        self._uploads = device.type == "cuda" and any(weight.memory.offloaded for weight in weights)
        self._copier = StreamCopier(device, bucket_bytes) if self._uploads else Copier()
        self._queue: dict[ManagedWeight, None] = {}
        self._queued_bytes = 0
        self._reductions: list[tuple[list[ManagedWeight], Pending]] = []
        self._last_passes = False

    def begin(self, training: bool) -> None:
        """Start afresh, whatever a step that failed has left behind."""
        self._last_passes, self._queue, self._queued_bytes, self._reductions = False, {}, 0, []
        for weight in self._weights:
            weight.open_uses, weight.unreduced = 0, None
        if self._votes:
            self._votes.begin(training)

    def forwards_done(self) -> None:
        self._last_passes = True

    def must_travel(self, weight: ManagedWeight) -> bool:
        """Whether the weight comes from other ranks or from the host's memory, and so is worth asking for early."""
        return self._uploads or bool(weight.layout.gathered_axes)

    def gather(self, weights: Sequence[ManagedWeight]) -> dict[ManagedWeight, PendingGather]:
        return self._request(weights, ())

    def gradient_added(self, weight: ManagedWeight) -> bool:
        """Note that one more use has added to ``weight.unreduced``. Returns whether that was the step's last."""
        weight.open_uses -= 1
        complete = self._last_passes and weight.open_uses == 0
        if (complete or weight.layout.streams or weight.memory.offloaded) and weight not in self._queue:
            self._queue[weight] = None
            self._queued_bytes += 4 * weight.used_numel
            if self._queued_bytes >= self.bucket_bytes:
                self._flush()
        return complete

    def finish(self, training: bool) -> None:
        """Reduce all that is left, and serve other ranks until they have finished too."""
        for weight in self._weights:
            if weight.unreduced is not None:
                self._queue[weight] = None
        if self._queue:
            self._flush()
        if self._votes:
            for others in self._votes.closing_rounds():
                self._serve(others, wanted=())
        self._land()
        self._copier.finish()
        if not training:
            return
        if self._votes:
            # A replayed script also reduces the weights that no rank used this time. The optimizer must skip those.
            for weight, has_gradient in zip(self._weights, self._votes.has_gradient, strict=True):
                if not has_gradient:
                    weight.grad = None
        twice = (w for w in self._weights if w.grad is not None and w.layout.gathered_axes and w.all_reduced_axes)
        for axes, bucket in in_buckets(twice, lambda weight: weight.all_reduced_axes):
            self.sum_grads(bucket, Group.over(self._mesh, axes))

    def sum_grads(self, weights: Sequence[ManagedWeight], group: Group) -> None:
        """All-reduce gradients that already have their stored shape, a bucket at a time. A missing one counts as 0."""
        bucket: list[ManagedWeight] = []
        grads: list[Tensor] = []
        size = 0
        for weight in weights:
            bucket.append(weight)
            if weight.grad is None:
                grads.append(torch.zeros(weight.store.value.shape, device=self._device))
            else:
                grads.append(weight.grad.to(self._device, non_blocking=True))
            size += 4 * weight.store.value.numel()
            if size >= self.bucket_bytes or weight is weights[-1]:
                for member, total in zip(bucket, group.all_reduce(grads).wait(), strict=True):
                    member.grad = None
                    self._add_grad(member, total)
                bucket, grads, size = [], [], 0
        self._copier.finish()

    def resident(self, weight: ManagedWeight) -> Tensor:
        """This rank's shard, on the computing device."""
        value = weight.store.value
        if weight.memory.offloaded:
            value = value.to(self._device, non_blocking=True, copy=True)
            weight.memory.release(weight.store.value)
        return value

    def _flush(self) -> None:
        queue, self._queue, self._queued_bytes = list(self._queue), {}, 0
        self._request((), queue)

    def _request(
        self, wanted: Sequence[ManagedWeight], finished: Sequence[ManagedWeight]
    ) -> dict[ManagedWeight, PendingGather]:
        gathers = sorted(self._numbers[weight] for weight in wanted)
        reductions = sorted(self._numbers[weight] for weight in finished)
        request = Round(tuple(gathers), tuple(reductions))
        arrivals = {}
        for agreed in self._votes.rounds_for(request) if self._votes else [request]:
            arrivals.update(self._serve(agreed, [weight for weight in wanted if weight not in arrivals]))
        return arrivals

    def _serve(self, agreed: Round, wanted: Sequence[ManagedWeight]) -> dict[ManagedWeight, PendingGather]:
        """Start a round's collectives. Of the weights that it gathers, only the ``wanted`` are kept."""
        gathered = [self._weights[number] for number in agreed.gathers]
        arrivals = {}
        for (axes, _), bucket in in_buckets(gathered, lambda w: (w.layout.gathered_axes, w.store.value.dtype)):
            arrivals.update(dict.fromkeys(bucket, self._start_gather(bucket, axes)))
        for weight in gathered:
            if weight not in wanted:
                del arrivals.pop(weight).tensors[weight]
        if agreed.reductions:
            self._reduce([self._weights[number] for number in agreed.reductions])
        return arrivals

    def _start_gather(self, bucket: Sequence[ManagedWeight], axes: tuple[int, ...]) -> PendingGather:
        with self._copier.uploading():
            parts = [self.resident(weight).contiguous() for weight in bucket]
            if axes:
                return PendingGather(
                    bucket, Group.over(self._mesh, axes).all_gather(parts, [w.split for w in bucket]).wait
                )
        wait_for_upload = self._copier.uploaded()

        def wait() -> list[Tensor]:
            wait_for_upload()
            return parts

        return PendingGather(bucket, wait)

    def _reduce(self, weights: Sequence[ManagedWeight]) -> None:
        # One round is in flight at a time, which bounds the memory that it holds.
        self._land()
        for (scatters, axes), bucket in in_buckets(weights, _first_reduction):
            grads = [self._take_gradient(weight) for weight in bucket]
            group = Group.over(self._mesh, axes)
            pending = group.reduce_scatter(grads, [w.split for w in bucket]) if scatters else group.all_reduce(grads)
            self._reductions.append((bucket, pending))

    def _take_gradient(self, weight: ManagedWeight) -> Tensor:
        grad, weight.unreduced = weight.unreduced, None
        if weight in self._queue:
            del self._queue[weight]
            self._queued_bytes -= 4 * weight.used_numel
        if grad is None:
            return torch.zeros(weight.used_shape, device=self._device)
        if self._votes:
            self._votes.has_gradient[self._numbers[weight]] = True
        return grad if weight.copies == 1 else grad.div_(weight.copies)

    def _land(self) -> None:
        while self._reductions:
            bucket, pending = self._reductions.pop(0)
            for weight, grad in zip(bucket, pending.wait(), strict=True):
                self._add_grad(weight, grad)

    def _add_grad(self, weight: ManagedWeight, grad: Tensor) -> None:
        """Take over a piece of the gradient that has the stored shape."""
        if weight.memory.offloaded:
            if weight.grad_home is None:
                weight.grad_home = weight.memory.allocate(grad.shape, torch.float32, travels=True)
            self._copier.download(grad, weight.grad_home, accumulate=weight.grad is not None)
            weight.grad = weight.grad_home
            weight.memory.release(weight.grad)
        elif weight.grad is None:
            weight.grad = grad
        else:
            weight.grad.add_(grad)


def _first_reduction(weight: ManagedWeight) -> tuple[bool, tuple[int, ...]]:
    return bool(weight.layout.gathered_axes), weight.layout.gathered_axes or weight.all_reduced_axes
