"""Device tensors, and the host or meta tensors that stand behind them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

NAME = "pretend"  # what C++ calls the device; Python is told "cuda"
CUDA = torch.device("cuda", 0)
# Kernels that only touch sizes and strides work on any device, so the CPU's are borrowed.
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

true_device: Callable[[Tensor], torch.device] = torch._C.TensorBase.device.__get__  # type: ignore[attr-defined]
_empty = torch.empty  # before it is patched
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset


class Block:
    """One allocation on the device. It lives exactly as long as the storage that it belongs to."""

    def __init__(self, backing: torch.UntypedStorage) -> None:
        self.backing = backing  # on the CPU, or on meta for a block with no data
        self.has_data = backing.device.type == "cpu"
        self.nbytes = backing.nbytes()  # 0 while the storage is resized to nothing, as FSDP2 does
        self.address = backing.data_ptr()

    def resize(self, nbytes: int) -> None:
        if nbytes > self.backing.nbytes():
            raise NotImplementedError("A storage on the pretend GPU cannot grow beyond its first size.")
        self.nbytes = nbytes


@functools.cache
def device() -> torch.device:
    return torch.device(NAME, 0)


def on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and true_device(value) == device()


def block_of(tensor: Tensor) -> Block:
    return tensor.untyped_storage().block  # type: ignore[attr-defined]


def tensor_on(block: Block, like: Tensor) -> Tensor:
    """A device tensor on a new block, with the dtype, sizes and strides of ``like``."""
    tensor = torch._C._acc.create_empty_tensor((0,), like.dtype)
    move_to(tensor, block, like)
    return tensor


def move_to(tensor: Tensor, block: Block, like: Tensor) -> None:
    storage = torch._C._construct_storage_from_data_pointer(block.address, device(), block.nbytes)
    storage.block = block  # type: ignore[attr-defined]
    _set_storage.redispatch(CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())


def behind(tensor: Tensor) -> Tensor:
    """The CPU or meta tensor that shares a device tensor's elements."""
    block = block_of(tensor)
    if tensor.numel() and not block.nbytes:
        raise RuntimeError(f"A tensor of shape {tuple(tensor.shape)} is used after its storage was freed.")
    view = _empty(0, dtype=tensor.dtype, device=block.backing.device)
    return view.set_(block.backing, tensor.storage_offset(), tensor.shape, tensor.stride())


def tensors_in(*values: Any) -> list[Tensor]:
    """The tensors among an operator's arguments or results, in order."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_tensors(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


# Page-locked host memory that cudaHostRegister was given, as the length at each start address.
registered: dict[int, int] = {}


def pin(tensor: Tensor) -> Tensor:
    tensor.untyped_storage().page_locked = True  # type: ignore[attr-defined]
    return tensor


def is_pinned(tensor: Tensor) -> bool:
    if not tensor.is_cpu:
        return False
    if hasattr(tensor.untyped_storage(), "page_locked"):
        return True
    return any(start <= tensor.data_ptr() < start + length for start, length in registered.items())
