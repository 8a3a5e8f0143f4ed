"""The narrow view through which clipping, the optimizer and checkpoints see a parameter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from colo.pipeline.weight_runtime import WeightRuntime
from colo.precision.stores import Memory, Store
from colo.tensor import LocalShard, ShardingSpec

ReadShare = Callable[[str, ShardingSpec], Tensor]  # this rank's shard of a weight's starting value, in fp32


class WeightOrigin(NamedTuple):
    """This rank's terms of two digests of a frozen weight that was read from the model's files. See `digest`."""

    in_files: int
    as_stored: int  # which differs where only 16 bits are kept


@dataclass(eq=False)
class Weight:
    """One weight, tied or not: this rank's shard of it and of its fully reduced fp32 gradient."""

    name: str
    shape: tuple[int, ...]  # of the whole weight
    spec: ShardingSpec  # how it is stored on the mesh
    trainable: bool
    store: Store  # `store.value` is the shard that operators read, perhaps in 16 bits
    memory: Memory  # where the store lies: on the device, on the host or on disk
    grad: Tensor | None = None  # shaped like the shard. None if no rank used the weight, so that the update skips it
    average: Tensor | None = None  # of a trained weight under `ema`: in fp32, and shaped like the shard
    origin: WeightOrigin | None = None  # None unless a checkpoint may leave the weight out

    def read(self) -> Tensor:
        """The shard's master value, in fp32."""
        master = self.store.read()
        if self.memory.offloaded:
            master = master.clone()
            self.memory.release(*self.store.tensors)
        return master

    def write(self, master: Tensor) -> None:
        self.store.write(master)
        self.memory.release(*self.store.tensors)

    def free(self) -> None:
        """Release the memory even where FSDP2 or a compiled block still refers to it."""
        tensors = list(self.store.tensors)
        if self.grad is not None:
            tensors.append(self.grad)
        for tensor in tensors:
            if tensor.untyped_storage().resizable():
                tensor.untyped_storage().resize_(0)
        self.grad = self.average = None
        del self.store

    def shard(self) -> LocalShard:
        """The shard as a checkpoint reads and writes it."""
        return LocalShard(self.shape, torch.float32, self.spec, self.read, self.write)

    def view_of(self, state: Tensor) -> LocalShard:
        """The shard of the average, or of some optimizer state that is laid out like this weight."""
        like = Weight(self.name, self.shape, self.spec, False, Store(state), self.memory)
        return LocalShard(self.shape, state.dtype, self.spec, like.read, like.write)


class ShardedModel(WeightRuntime, Protocol):
    """What the engine needs from a strategy. `ManagedModel` and `FullyShardedModel` provide it."""

    weights: dict[str, Weight]

    def take_changes(self) -> None:
        """Take over, or refuse, what the caller has done to the model's weights since the engine last ran."""

    def show_changes(self) -> None:
        """After an update, refresh the copies of weights that the caller still holds."""

    def allow_for(self, changed_weights: list[str], uses_data: bool) -> None:
        """Allow for, or refuse, a forward pass that changes the weights at these paths, or takes a tensor's `.data`."""
