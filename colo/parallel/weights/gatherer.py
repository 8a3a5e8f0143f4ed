"""Bring weights from their stored shards to the shape that operators use: upload them, then all-gather them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from colo.comm.collectives import Group
from colo.parallel.weights.copies import Copier
from colo.parallel.weights.managed_weight import ManagedWeight, group_by
from colo.tensor import Mesh


class PendingGather:
    """One bucket of weights on its way. Each is handed out, and can be freed, on its own."""

    def __init__(self, bucket: Sequence[ManagedWeight], wait: Callable[[], list[Tensor]]) -> None:
        self._bucket = bucket
        self._wait: Callable[[], list[Tensor]] | None = wait
        self._tensors: dict[ManagedWeight, Tensor] = {}

    def tensor_of(self, weight: ManagedWeight) -> Tensor:
        self._wait_once()
        return self._tensors[weight]

    def free(self, weight: ManagedWeight) -> None:
        self._wait_once()
        del self._tensors[weight]

    def _wait_once(self) -> None:
        if self._wait is not None:
            self._tensors = dict(zip(self._bucket, self._wait(), strict=True))
            self._wait = None  # it holds the tensors too


class WeightGatherer:
    """Starts the all-gathers that `WeightCollectives` has put in order."""

    def __init__(self, mesh: Mesh, device: torch.device, copier: Copier) -> None:
        self._mesh = mesh
        self._device = device
        self._copier = copier

    def shard_on_device(self, weight: ManagedWeight) -> Tensor:
        """This rank's stored shard itself, or a copy if it is offloaded."""
        if not weight.memory.offloaded:
            return weight.store.value
        shard = weight.store.value.to(self._device, non_blocking=True, copy=True)
        weight.memory.release(weight.store.value)
        return shard

    def start(self, weights: Sequence[ManagedWeight]) -> dict[ManagedWeight, PendingGather]:
        """Collective: one all-gather for each set of weights with the same mesh axes and dtype."""
        gathers: dict[ManagedWeight, PendingGather] = {}
        buckets = group_by(weights, lambda weight: (weight.layout.gathered_axes, weight.store.value.dtype))
        for (axes, _), bucket in buckets.items():
            gathers.update(dict.fromkeys(bucket, self._start_bucket(bucket, axes)))
        return gathers

    def _start_bucket(self, bucket: Sequence[ManagedWeight], axes: tuple[int, ...]) -> PendingGather:
        with self._copier.uploading():
            shards = [self.shard_on_device(weight).contiguous() for weight in bucket]
            if axes:
                all_gather = Group.over(self._mesh, axes).all_gather(shards, [weight.split for weight in bucket])
                return PendingGather(bucket, all_gather.wait)

        # These weights are offloaded and not sharded, so there is only the upload to wait for.
        wait_for_upload = self._copier.uploaded()

        def wait() -> list[Tensor]:
            wait_for_upload()
            return shards

        return PendingGather(bucket, wait)
