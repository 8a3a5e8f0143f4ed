"""Turn each rank's `unreduced_grad` into its shard of the sum over ranks, `Weight.grad`, while backward goes on.

A gradient takes these steps:

1. `gradient_added` puts its weight in the open bucket.
2. Once the bucket is full, `start` begins a reduce-scatter for sharded weights and an all-reduce for replicated ones.
3. The next `start`, or the end of the step, calls `wait`, which adds the result to `Weight.grad`.
4. A weight that is sharded along some axes and replicated along others gets `all_reduce_replicas` at the very end.

Reductions sum and do not average: the runner has already weighted each micro-batch by its share of the targets.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from colo.comm import pool
from colo.comm.collectives import Group
from colo.comm.pending import Pending
from colo.parallel.weights.copies import Copier
from colo.parallel.weights.managed_weight import ManagedWeight, group_by
from colo.tensor import Mesh

_GRAD_ITEMSIZE = torch.float32.itemsize


class GradientReducer:
    """Fills buckets of gradients, and runs the reductions that `WeightCollectives` has put in order."""

    def __init__(
        self,
        weights: Sequence[ManagedWeight],
        mesh: Mesh,
        device: torch.device,
        bucket_bytes: int,
        copier: Copier,
        in_bf16: bool = False,
    ) -> None:
        self._weights = weights
        self._mesh = mesh
        self._device = device
        self._bucket_bytes = bucket_bytes
        self._copier = copier
        self.in_bf16 = in_bf16
        self._open_bucket: set[ManagedWeight] = set()
        self._open_bytes = 0
        self._in_flight: list[tuple[list[ManagedWeight], Pending]] = []
        self._forwards_done = False

    def begin_step(self) -> None:
        """Start afresh, whatever a step that failed has left behind."""
        self.take_bucket()
        self._in_flight = []
        self._forwards_done = False
        for weight in self._weights:
            weight.pending_uses = 0
            weight.unreduced_grad = None

    def forwards_done(self) -> None:
        self._forwards_done = True

    def gradient_added(self, weight: ManagedWeight) -> bool:
        """Note that backward has added one use's term to ``unreduced_grad``. Returns whether that was the step's last.

        Most gradients add up over all micro-batches and are reduced once. That of a weight which is gathered for each
        use, or offloaded, leaves after each use instead, since a rank has no room for all of them whole.
        """
        weight.pending_uses -= 1
        is_complete = self._forwards_done and weight.pending_uses == 0
        leaves_now = is_complete or weight.layout.streams or weight.memory.offloaded
        if leaves_now and weight not in self._open_bucket:
            self._open_bucket.add(weight)
            self._open_bytes += _GRAD_ITEMSIZE * weight.used_numel
        return is_complete

    def bucket_is_full(self) -> bool:
        return bool(self._open_bucket) and self._open_bytes >= self._bucket_bytes

    def take_bucket(self) -> set[ManagedWeight]:
        """The weights of the open bucket, which is then empty."""
        bucket = self._open_bucket
        self._open_bucket = set()
        self._open_bytes = 0
        return bucket

    def take_all_unreduced(self) -> set[ManagedWeight]:
        """The open bucket, and the weights that never joined one because backward did not reach all of their uses."""
        bucket = self.take_bucket()
        for weight in self._weights:
            if weight.unreduced_grad is not None:
                bucket.add(weight)
        return bucket

    def start(self, weights: Sequence[ManagedWeight]) -> None:
        """Collective: begin to reduce these weights' gradients."""
        # One call's reductions are in flight at a time, which bounds the memory that whole gradients hold.
        self.wait()
        for (is_sharded, axes), bucket in group_by(weights, _first_reduction).items():
            group = Group.over(self._mesh, axes)
            grads = [self._to_send(self._take_unreduced_grad(weight), group) for weight in bucket]
            if is_sharded:
                pending = group.reduce_scatter(grads, [weight.split for weight in bucket])
            else:
                pending = group.all_reduce(grads)
            self._in_flight.append((bucket, pending))

    def wait(self) -> None:
        """Add the results of the reductions in flight to each `Weight.grad`."""
        while self._in_flight:
            bucket, pending = self._in_flight.pop(0)
            for weight, shard_grad in zip(bucket, pending.wait(), strict=True):
                self._add_to_grad(weight, shard_grad)

    def all_reduce_replicas(self) -> None:
        """Collective: sum each reduce-scattered gradient over the other axes, where its shard has replicas."""
        hybrid = []
        for weight in self._weights:
            if weight.grad is not None and weight.layout.gathered_axes and weight.all_reduced_axes:
                hybrid.append(weight)
        for axes, weights in group_by(hybrid, lambda weight: weight.all_reduced_axes).items():
            self.all_reduce(weights, Group.over(self._mesh, axes))

    def all_reduce(self, weights: Sequence[ManagedWeight], group: Group) -> None:
        """Collective: sum each `Weight.grad` over the group, a bucket at a time. A missing one counts as 0."""
        bucket: list[ManagedWeight] = []
        size = 0
        for weight in weights:
            bucket.append(weight)
            size += _GRAD_ITEMSIZE * weight.store.value.numel()
            if size >= self._bucket_bytes or weight is weights[-1]:
                self._all_reduce_bucket(bucket, group)
                bucket = []
                size = 0
        self._copier.finish()

    def _all_reduce_bucket(self, bucket: Sequence[ManagedWeight], group: Group) -> None:
        grads = []
        for weight in bucket:
            if weight.grad is None:
                grads.append(torch.zeros(weight.store.value.shape, device=self._device))
            else:
                grads.append(weight.grad.to(self._device, non_blocking=True))
        grads = [self._to_send(grad, group) for grad in grads]
        for weight, total in zip(bucket, group.all_reduce(grads).wait(), strict=True):
            weight.grad = None
            self._add_to_grad(weight, total)

    def _to_send(self, grad: Tensor, group: Group) -> Tensor:
        return pool.cast(grad, torch.bfloat16) if self.in_bf16 and group.size > 1 else grad

    def _take_unreduced_grad(self, weight: ManagedWeight) -> Tensor:
        """This rank's term of the sum, in `used_shape`. It is zero where only other ranks used the weight."""
        grad = weight.unreduced_grad
        weight.unreduced_grad = None
        if weight in self._open_bucket:  # another rank asked for it before this rank's bucket was full
            self._open_bucket.remove(weight)
            self._open_bytes -= _GRAD_ITEMSIZE * weight.used_numel
        if grad is None:
            return torch.zeros(weight.used_shape, device=self._device)
        if weight.duplicates > 1:
            grad.div_(weight.duplicates)
        return grad

    def _add_to_grad(self, weight: ManagedWeight, shard_grad: Tensor) -> None:
        """``shard_grad`` is shaped like the stored shard, and is used up."""
        shard_grad = pool.cast(shard_grad, torch.float32)
        if weight.memory.offloaded:
            if weight.offloaded_grad is None:
                weight.offloaded_grad = weight.memory.allocate(shard_grad.shape, torch.float32, travels=True)
            self._copier.download(shard_grad, weight.offloaded_grad, accumulate=weight.grad is not None)
            weight.grad = weight.offloaded_grad
            weight.memory.release(weight.grad)
        elif weight.grad is None:
            weight.grad = shard_grad
        else:
            weight.grad.add_(shard_grad)


def _first_reduction(weight: ManagedWeight) -> tuple[bool, tuple[int, ...]]:
    """Whether it is a reduce-scatter, and its mesh axes."""
    if weight.layout.gathered_axes:
        return True, weight.layout.gathered_axes
    return False, weight.all_reduced_axes
