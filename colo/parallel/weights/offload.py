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
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from colo.errors import ColoError
from colo.host.paths import cache_dir
from colo.precision.stores import Memory


@dataclass(frozen=True)
class HostOffload:
    """State is kept in host memory, pinned where there is a GPU, and the optimizer runs on the CPU."""

    name: ClassVar[str] = "host"

    def check(self, size_bytes: int) -> None:
        """As `DiskOffload.check`. Host memory is not checked ahead."""

    def open(self, device: torch.device) -> Memory:
        return _PinnedMemory() if device.type == "cuda" else _HostMemory()


@dataclass(frozen=True)
class DiskOffload:
    """State is kept in memory-mapped files under ``path``, which have no names and vanish with the process."""

    path: str | None = None

    name: ClassVar[str] = "disk"

    def check(self, size_bytes: int) -> None:
        """Refuse at once if this much state would not fit."""
        folder = self._folder()
        free = shutil.disk_usage(folder).free
        if free < size_bytes:
            raise ColoError(
                f"offload=disk needs {size_bytes >> 20:,} MiB in {folder}, which has {free >> 20:,} MiB free. "
                "Free some space or set offload.path to another folder."
            )

    def open(self, device: torch.device) -> Memory:
        return _DiskMemory(self._folder())

    def _folder(self) -> Path:
        """The folder, made if need be and tried with one file."""
        folder = Path(self.path).expanduser() if self.path else cache_dir() / "offload"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise _unusable(folder, error) from None
        return folder


def _unusable(folder: Path, error: OSError) -> ColoError:
    return ColoError(f"offload=disk cannot write to {folder}: {error.strerror}. Set offload.path to another folder.")


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


class _HostMemory(Memory):
    offloaded = True

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))


class _PinnedMemory(_HostMemory):
    """What travels to and from the GPU lies in one pinned region. Optimizer state never travels, and is not pinned.

    torch's own pinned allocator would round each tensor up to a power of two.
    """

    _ALIGNMENT = 256

    def reserve(self, sizes_in_bytes: Sequence[int]) -> None:
        needed = sum(_round_up(each, self._ALIGNMENT) for each in sizes_in_bytes)
        size = max(needed, 1)  # a mapping cannot be empty
        # A mapping has its pages to itself, as pinning needs.
        self._region = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        self._used = 0
        whole = torch.frombuffer(self._region, dtype=torch.uint8)
        runtime = torch.cuda.cudart()
        error_code = int(runtime.cudaHostRegister(whole.data_ptr(), size, 0))
        if error_code:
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
        self._used += _round_up(tensor.nbytes, self._ALIGNMENT)
        return tensor.view(tuple(shape))


class _Extent(NamedTuple):
    """Where a tensor lies in a mapped file, in whole pages."""

    mapping: mmap.mmap
    start: int
    size: int


class _DiskMemory(Memory):
    """Tensors in mapped files. The system reads their pages in on use, and `release` lets it drop them again."""

    offloaded = True
    # Each mapping holds a file descriptor, so small tensors share a file. Files double in size up to this.
    _FILE_BYTES = 1 << 28

    def __init__(self, folder: Path) -> None:
        super().__init__(torch.device("cpu"))
        self._folder = folder
        self._mapping: mmap.mmap | None = None  # the file that is being filled
        self._used = 0  # bytes of that file
        self._total = 0  # bytes of all files
        self._extents: weakref.WeakKeyDictionary[object, _Extent] = weakref.WeakKeyDictionary()  # by storage

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, travels: bool = False) -> Tensor:
        count = math.prod(shape)
        if count == 0:
            return super().allocate(shape, dtype)
        size = _round_up(count * dtype.itemsize, mmap.PAGESIZE)
        if self._mapping is None or self._used + size > len(self._mapping):
            self._mapping = self._map(max(size, min(self._total, self._FILE_BYTES)))
            self._used = 0
        tensor = torch.frombuffer(self._mapping, dtype=dtype, count=count, offset=self._used).view(tuple(shape))
        self._extents[tensor.untyped_storage()] = _Extent(self._mapping, self._used, size)
        self._used += size
        self._total += size
        return tensor

    def holds(self, tensor: Tensor) -> bool:
        return tensor.numel() == 0 or tensor.untyped_storage() in self._extents

    def release(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if extent := self._extents.get(tensor.untyped_storage()):
                extent.mapping.madvise(mmap.MADV_DONTNEED, extent.start, extent.size)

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
