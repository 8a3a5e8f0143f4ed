"""The gathers of weights and the reductions of their gradients, in buckets that overlap compute."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from colo.parallel.weight import Weight
from colo.planner.layouts import WeightLayout
from colo.precision.update import squares_of
from colo.tensor import Mesh, ShardingSpec
from colo.tensor.collectives import Group, Pending, Split
from colo.tensor.spec import cut, value_layout


@dataclass(eq=False, kw_only=True)
class ManagedWeight(Weight):
    """A weight that colo gathers and reduces itself."""

    layout: WeightLayout
    unreduced: Tensor | None = None  # this rank's gradient so far, in the shape that operators see
    open_uses: int = 0  # forward uses that backward has yet to reach
    used_shape: tuple[int, ...] = field(init=False)
    _grad_home: Tensor | None = None

    def __post_init__(self) -> None:
        self.used_shape = ShardingSpec(self.spec.mesh, value_layout(self.layout.used)).local_shape(self.shape)
        self.used_numel = torch.Size(self.used_shape).numel()
        mesh, axes, dim = self.spec.mesh, self.layout.gathered_axes, self.layout.dim
        cuts = ([(mesh.coordinates(rank)[a], mesh.shape[a]) for a in axes] for rank in mesh.peers(axes))
        self.split = Split(dim, tuple(cut(self.used_shape[dim], each) for each in cuts) if axes else ())

    def add_grad(self, grad: Tensor) -> None:
        """Take over a piece of the gradient that has the stored shape."""
        if self.grad is not None:
            self.grad.add_(grad.to(self.grad.device))
        elif self.memory.offloaded:
            if self._grad_home is None:
                self._grad_home = self.memory.allocate(grad.shape, torch.float32)
            self.grad = self._grad_home.copy_(grad)
        else:
            self.grad = grad
        self.memory.release(self.grad)


class Arrival:
    """One bucket of weights on its way. Each is handed out, and can be freed, on its own."""

    def __init__(self, weights: Sequence[ManagedWeight], pending: Pending) -> None:
        self._weights, self._pending = weights, pending
        self._tensors: dict[ManagedWeight, Tensor] | None = None

    @property
    def tensors(self) -> dict[ManagedWeight, Tensor]:
        if self._tensors is None:
            self._tensors = dict(zip(self._weights, self._pending.wait(), strict=True))
        return self._tensors


def in_buckets(weights: Iterable[ManagedWeight], key: Callable[[ManagedWeight], Any]) -> list[tuple[Any, list[Any]]]:
    buckets = defaultdict(list)
    for weight in weights:
        buckets[key(weight)].append(weight)
    return list(buckets.items())


class Traffic:
    """Starts collectives in the same order on every rank.

    A captured graph runs the same code everywhere. Eager code may use different weights on different ranks, so with
    ``negotiate`` the ranks first swap their wishes, and all serve the union.
    """

    def __init__(
        self, weights: Sequence[ManagedWeight], mesh: Mesh, device: torch.device, bucket_bytes: int, negotiate: bool
    ) -> None:
        self._weights, self._mesh, self._device, self.bucket_bytes = weights, mesh, device, bucket_bytes
        self._index = {weight: index for index, weight in enumerate(weights)}
        self._voters = Group.over(mesh, mesh.active_axes) if negotiate and mesh.size > 1 else None
        self._queue: dict[ManagedWeight, None] = {}
        self._queued_bytes = 0
        self._reductions: list[tuple[list[ManagedWeight], Pending]] = []
        self._last_passes = False

    def begin(self) -> None:
        """Start afresh, whatever a step that failed has left behind."""
        self._last_passes, self._queue, self._queued_bytes, self._reductions = False, {}, 0, []
        for weight in self._weights:
            weight.open_uses, weight.unreduced = 0, None

    def forwards_done(self) -> None:
        self._last_passes = True

    def gather(self, weights: Sequence[ManagedWeight]) -> dict[ManagedWeight, Arrival]:
        return self._serve(weights, (), busy=True)[0]

    def gradient_added(self, weight: ManagedWeight) -> bool:
        """Note that one more use has added to ``weight.unreduced``. Returns whether that was the step's last."""
        weight.open_uses -= 1
        complete = self._last_passes and weight.open_uses == 0
        local = not (weight.layout.gathered_axes or weight.layout.summed_axes or weight.memory.offloaded)
        if complete and local and weight.unreduced is not None and weight.unreduced.is_cpu:
            squares_of(weight.unreduced)  # for the norm, while the gradient is still in cache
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
        while self._voters and self._serve((), (), busy=False)[1]:
            pass
        self._land()
        twice = (w for w in self._weights if w.grad is not None and w.layout.gathered_axes and w.layout.summed_axes)
        for axes, bucket in in_buckets(twice if training else (), lambda weight: weight.layout.summed_axes):
            self.sum_grads(bucket, Group.over(self._mesh, axes))

    def sum_grads(self, weights: Sequence[ManagedWeight], group: Group) -> None:
        """All-reduce gradients that already have their stored shape, a bucket at a time."""
        bucket: list[ManagedWeight] = []
        size = 0
        for weight in weights:
            bucket.append(weight)
            size += 4 * weight.store.value.numel()
            if size >= self.bucket_bytes or weight is weights[-1]:
                grads = [w.grad.to(self._device) for w in bucket if w.grad is not None]
                for member, total in zip(bucket, group.all_reduce(grads).wait(), strict=True):
                    member.grad = None
                    member.add_grad(total)
                bucket, size = [], 0

    def _flush(self) -> None:
        queue, self._queue, self._queued_bytes = list(self._queue), {}, 0
        self._serve((), queue, busy=True)

    def _serve(
        self, wanted: Sequence[ManagedWeight], finished: Sequence[ManagedWeight], busy: bool
    ) -> tuple[dict[ManagedWeight, Arrival], bool]:
        gathered = wanted
        if self._voters:
            gathered, finished, busy = self._vote(self._voters, wanted, finished, busy)
        arrivals = {}
        for (axes, _), bucket in in_buckets(gathered, lambda w: (w.layout.gathered_axes, w.store.value.dtype)):
            parts = [self.resident(weight).contiguous() for weight in bucket]
            arrival = Arrival(bucket, Group.over(self._mesh, axes).all_gather(parts, [w.split for w in bucket]))
            arrivals.update(dict.fromkeys(bucket, arrival))
        for weight in set(gathered).difference(wanted):
            del arrivals.pop(weight).tensors[weight]
        if finished:
            self._reduce(finished)
        return arrivals, busy

    def _vote(
        self, voters: Group, wanted: Sequence[ManagedWeight], finished: Sequence[ManagedWeight], busy: bool
    ) -> tuple[list[ManagedWeight], list[ManagedWeight], bool]:
        count = len(self._weights)
        wishes = torch.zeros(2 * count + 1, dtype=torch.bool)
        marks = [self._index[w] for w in wanted] + [count + self._index[w] for w in finished] + [2 * count] * busy
        wishes[marks] = True
        union = voters.all_reduce([wishes]).wait()[0].nonzero().view(-1).tolist()
        gathers = [self._weights[mark] for mark in union if mark < count]
        return gathers, [self._weights[mark - count] for mark in union if count <= mark < 2 * count], bool(union)

    def resident(self, weight: ManagedWeight) -> Tensor:
        """This rank's shard, on the computing device."""
        value = weight.store.value
        if weight.memory.offloaded:
            value = value.to(self._device, non_blocking=True, copy=True)
            weight.memory.release(weight.store.value)
        return value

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
        return torch.zeros(weight.used_shape, device=self._device) if grad is None else grad

    def _land(self) -> None:
        while self._reductions:
            bucket, pending = self._reductions.pop(0)
            for weight, grad in zip(bucket, pending.wait(), strict=True):
                weight.add_grad(grad)


def _first_reduction(weight: ManagedWeight) -> tuple[bool, tuple[int, ...]]:
    return bool(weight.layout.gathered_axes), weight.layout.gathered_axes or weight.layout.summed_axes
