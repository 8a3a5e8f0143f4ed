"""Keep weights, gradients and optimizer state off the computing device."""

from __future__ import annotations

import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from colo.errors import ColoError
from colo.host.paths import cache_dir
from colo.precision.stores import Memory


@dataclass(frozen=True)
class HostOffload:
    """State rests in host memory, pinned where there is a GPU, and the optimizer runs on the CPU."""

    name: ClassVar[str] = "host"

    def check(self, size_bytes: int) -> None:
        pass

    def open(self, device: torch.device) -> Memory:
        return _PinnedMemory() if device.type == "cuda" else _HostMemory()


@dataclass(frozen=True)
class DiskOffload:
    """State rests in memory-mapped files under ``path``, which have no names and vanish with the process."""

    path: str | None = None

    name: ClassVar[str] = "disk"

    def check(self, size_bytes: int) -> None:
        folder = self._folder()
        if (free := shutil.disk_usage(folder).free) < size_bytes:
            raise ColoError(
                f"offload=disk needs {size_bytes >> 20:,} MiB in {folder}, which has {free >> 20:,} MiB free. "
                "Free some space or set offload.path to another folder."
            )

    def open(self, device: torch.device) -> Memory:
        return _DiskMemory(self._folder())

    def _folder(self) -> Path:
        folder = Path(self.path).expanduser() if self.path else cache_dir() / "offload"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise _unusable(folder, error) from None
        return folder


def _unusable(folder: Path, error: OSError) -> ColoError:
    return ColoError(f"offload=disk cannot write to {folder}: {error.strerror}. Set offload.path to another folder.")


class _HostMemory(Memory):
    offloaded = True

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))


class _PinnedMemory(_HostMemory):
    """What travels to and from the GPU lies in one pinned region. Optimizer state never travels, and is not pinned.

    torch's own pinned allocator would round each tensor up to a power of two.
    """

    def reserve(self, sizes_in_bytes: Sequence[int]) -> None:
        size = max(sum(map(_aligned, sizes_in_bytes)), 1)
        # A mapping has its pages to itself, as pinning needs.
        self._region = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        self._used = 0
        whole = torch.frombuffer(self._region, dtype=torch.uint8)
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(whole.data_ptr(), size, 0)):
            raise ColoError(
                f"offload=host cannot pin {size >> 20:,} MiB of this host's memory for each rank. Use more hosts, or "
                "offload=disk."
            )

        def unpin(whole: Tensor) -> None:
            runtime.cudaHostUnregister(whole.data_ptr())

        weakref.finalize(self, unpin, whole).atexit = False

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, travels: bool = False) -> Tensor:
        count = math.prod(shape)
        if not (travels and count):
            return super().allocate(shape, dtype)
        tensor = torch.frombuffer(self._region, dtype=dtype, count=count, offset=self._used)
        self._used += _aligned(tensor.nbytes)
        return tensor.view(tuple(shape))


def _aligned(size: int) -> int:
    return size + -size % 256


class _DiskMemory(Memory):
    offloaded = True
    # Each mapping holds a file descriptor, so small tensors share a file.
    _FILE_BYTES = 1 << 28

    def __init__(self, folder: Path) -> None:
        super().__init__(torch.device("cpu"))
        self._folder, self._used, self._total = folder, 0, 0
        self._mapping: mmap.mmap | None = None
        self._places: weakref.WeakKeyDictionary[object, tuple[mmap.mmap, int, int]] = weakref.WeakKeyDictionary()

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, travels: bool = False) -> Tensor:
        count = math.prod(shape)
        if count == 0:
            return super().allocate(shape, dtype)
        size = -(-count * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        if self._mapping is None or self._used + size > len(self._mapping):
            self._mapping, self._used = self._map(max(size, min(self._total, self._FILE_BYTES))), 0
        tensor = torch.frombuffer(self._mapping, dtype=dtype, count=count, offset=self._used).view(tuple(shape))
        self._places[tensor.untyped_storage()] = self._mapping, self._used, size
        self._used, self._total = self._used + size, self._total + size
        return tensor

    def holds(self, tensor: Tensor) -> bool:
        return tensor.numel() == 0 or tensor.untyped_storage() in self._places

    def release(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if place := self._places.get(tensor.untyped_storage()):
                place[0].madvise(mmap.MADV_DONTNEED, *place[1:])

    def _map(self, size: int) -> mmap.mmap:
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                # Without reserved blocks, a full disk would kill the process with SIGBUS in mid-step.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
                else:
                    file.truncate(size)
                return mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise _unusable(self._folder, error) from None
