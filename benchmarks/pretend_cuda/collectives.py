"""Hands every collective, send and receive to the `Gpu`, whichever backend its process group was asked to have."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from benchmarks.pretend_cuda import gpu
from benchmarks.pretend_cuda.memory import map_tensors, on_device, tensors_in

# For each method of ProcessGroup: its usual name, and the positions of the arguments that it reads and that it writes.
_METHODS = {
    "allreduce": ("all_reduce", 0, 0),
    "allreduce_coalesced": ("all_reduce", 0, 0),
    "broadcast": ("broadcast", 0, 0),
    "reduce": ("reduce", 0, 0),
    "allgather": ("all_gather", 1, 0),
    "_allgather_base": ("all_gather", 1, 0),
    "all_gather_single": ("all_gather", 1, 0),
    "allgather_into_tensor_coalesced": ("all_gather", 1, 0),
    "all_gather_single_coalesced": ("all_gather", 1, 0),
    "reduce_scatter": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base": ("reduce_scatter", 1, 0),
    "reduce_scatter_single": ("reduce_scatter", 1, 0),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter", 1, 0),
    "reduce_scatter_single_coalesced": ("reduce_scatter", 1, 0),
    "alltoall": ("all_to_all", 1, 0),
    "alltoall_base": ("all_to_all", 1, 0),
    "all_to_all_single": ("all_to_all", 1, 0),
    "gather": ("gather", 1, 0),
    "scatter": ("scatter", 1, 0),
    "send": ("send", 0, None),
    "recv": ("recv", None, 0),
}
_asked_for: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


@dataclass
class Message:
    """One call of a process group."""

    kind: str
    group: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    method: Callable[..., Any]  # the group's own, which takes host tensors
    args: tuple[Any, ...]

    @property
    def tensors(self) -> list[Tensor]:
        return self.inputs + self.outputs

    @property
    def on_device(self) -> bool:
        return any(on_device(tensor) for tensor in self.tensors)

    @property
    def nbytes(self) -> int:
        return max(sum(tensor.nbytes for tensor in side) for side in (self.inputs, self.outputs))

    @property
    def peer(self) -> int | None:
        """The other end of a send or a receive, as a rank of the group."""
        return self.args[1] if self.kind in ("send", "recv") else None

    def start_on_host(self, stand_in: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
        return self.method(self.group, *map_tensors(stand_in, self.args))


class Work(dist.Work):
    """A message under way. Like NCCL's, it keeps the tensors alive until it is waited for."""

    def __init__(self, message: Message, finish: Callable[[], None]) -> None:
        super().__init__()
        self._held: tuple[Message, Callable[[], None]] | None = message, finish

    def wait(self, timeout: Any = None) -> bool:
        if self._held:
            (_, finish), self._held = self._held, None
            with gpu.current().simulating(), torch._C.DisableTorchFunction(), torch.no_grad():
                finish()
        return True

    def is_completed(self) -> bool:
        return self._held is None


def install() -> None:
    for name, (kind, reads, writes) in _METHODS.items():
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _intercepted(getattr(dist.ProcessGroup, name), kind, reads, writes))
    true_barrier, make_group = dist.ProcessGroup.barrier, c10d._new_process_group_helper

    def barrier(group: Any, opts: Any) -> Any:
        opts.device, opts.device_ids = torch.device("cpu"), []
        return true_barrier(group, opts)

    def make_host_group(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(make_group).bind(*args, **kwargs).arguments
        asked = str(arguments["backend"]).replace("undefined", "cpu:gloo,cuda:nccl")
        group, store = make_group(**{**arguments, "backend": gpu.current().host_backend, "device_id": None})
        if isinstance(group, dist.ProcessGroup):
            _asked_for[group] = asked
            c10d._world.pg_map[group] = asked, store
            c10d._world.pg_backend_config[group] = str(dist.BackendConfig(asked))  # type: ignore[arg-type]
        return group, store

    dist.ProcessGroup.barrier = barrier  # type: ignore[method-assign, assignment]
    c10d._new_process_group_helper = make_host_group


def _intercepted(method: Callable[..., Any], kind: str, reads: int | None, writes: int | None) -> Callable[..., Any]:
    def call(group: Any, *args: Any) -> Any:
        with gpu.current().simulating(), torch._C.DisableTorchFunction(), torch.no_grad():
            inputs = [] if reads is None else tensors_in(args[reads])
            outputs = [] if writes is None else tensors_in(args[writes])
            message = Message(kind, group, inputs, outputs, method, args)
            needed = "nccl" if message.on_device else "gloo"
            if needed not in _asked_for.get(group, needed):
                raise RuntimeError(f"This {kind} needs {needed}, but its group's backend is {_asked_for[group]}.")
            return gpu.current().communicate(message)

    return call
