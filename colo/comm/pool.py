"""One region of memory for a CPU step's large tensors, so that gradients take the place of freed activations.

In the C heap they cannot: autograd's small objects lie between the activations until backward ends, the holes never
merge, and a rank comes to hold both. Outside `in_use`, or for any tensor that does not suit, torch allocates.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
import mmap
import os
import resource
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from colo import compat

_LEAST_BYTES = 1 << 16
_ALIGNMENT = 64
# Without it, Linux adds up the regions of several engines, and refuses to fork.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_thread = threading.local()


class Pool:
    """A tensor gets the far end of the shortest gap that holds it. Activations die from the last made to the first, so
    the rest of that gap merges with the next one to die. Only when no gap will do are untouched pages used.
    """

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        with contextlib.suppress(AttributeError, OSError):
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = memoryview(self._mapping)
        self._free = [(0, size)]  # the start and end of each gap, in order
        self._lent: dict[int, tuple[Any, int, int]] = {}  # by the id of a weak reference: it, the start and the end
        # A tensor can die on any thread and in the middle of `take`, so its death is only noted.
        self._returned: list[Any] = []

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        """An uninitialised tensor, or None if no gap is long enough."""
        self._collect()
        size = math.prod(shape) * dtype.itemsize
        room = -(-size // _ALIGNMENT) * _ALIGNMENT
        fitting = [(end - start, at) for at, (start, end) in enumerate(self._free) if end - start >= room]
        if not fitting:
            return None
        at = min(fitting)[1]
        low, high = self._free[at]
        start, rest = (low, (low + room, high)) if high == len(self._mapping) else (high - room, (low, high - room))
        self._free[at : at + 1] = [rest] if high - low > room else []
        # The storage holds this view for as long as anything uses its memory.
        view = self._bytes[start : start + size]
        watcher = weakref.ref(view, self._returned.append)
        self._lent[id(watcher)] = watcher, start, start + room
        return torch.frombuffer(view, dtype=dtype).resize_(tuple(shape))

    def release_gaps(self) -> None:
        """Give the pages that no tensor uses back to the system."""
        self._collect()
        for start, end in self._free:
            first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
            if first < last:
                self._mapping.madvise(mmap.MADV_DONTNEED, first, last - first)

    def _collect(self) -> None:
        while self._returned:
            _, start, end = self._lent.pop(id(self._returned.pop()))
            first = last = bisect.bisect(self._free, (start, end))
            if last < len(self._free) and self._free[last][0] == end:
                end, last = self._free[last][1], last + 1
            if first and self._free[first - 1][1] == start:
                start, first = self._free[first - 1][0], first - 1
            self._free[first:last] = [(start, end)]


def reserve() -> Pool | None:
    """A pool that could hold all of the machine's memory, unless pages that are never touched would count."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    if any(limit != resource.RLIM_INFINITY for limit in limits) or _never_overcommits():
        return None
    try:
        return Pool(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    except OSError:
        return None


@contextlib.contextmanager
def in_use(pool: Pool | None) -> Iterator[None]:
    """Let `empty` draw on a pool in this thread. A profiler sees only torch's allocator, so not while one records."""
    before, _thread.pool = getattr(_thread, "pool", None), None if compat.is_profiling() else pool
    try:
        yield
    finally:
        _thread.pool = before


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """As ``like.new_empty(shape, dtype=dtype)``."""
    dtype, pool = dtype or like.dtype, getattr(_thread, "pool", None)
    suits = pool and like.is_cpu and type(like) is Tensor and math.prod(shape) * dtype.itemsize >= _LEAST_BYTES
    tensor = pool.take(shape, dtype) if pool and suits else None
    return like.new_empty(shape, dtype=dtype) if tensor is None else tensor


def empty_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous, whatever ``tensor`` is."""
    return empty(tensor.shape, tensor, dtype)


def empty_in_order(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """With its dims in memory in the order of ``tensor``'s, as the result of an elementwise operator has them."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return empty_like(tensor, dtype)
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return empty_like(tensor.permute(order), dtype).permute([order.index(dim) for dim in range(tensor.ndim)]).detach()


def copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return empty_like(tensor, dtype).copy_(tensor)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As ``tensor.to(dtype)``."""
    return tensor if tensor.dtype is dtype else copy(tensor, dtype)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """``left @ right + bias`` for two matrices of one dtype, outside autograd."""
    result = empty((left.shape[0], right.shape[1]), left)
    return torch.mm(left, right, out=result) if bias is None else torch.addmm(bias, left, right, out=result)


@functools.cache
def _never_overcommits() -> bool:
    setting = Path("/proc/sys/vm/overcommit_memory")
    return setting.exists() and setting.read_text().strip() == "2"
