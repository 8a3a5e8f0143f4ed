"""One region of memory for a CPU step's large tensors, so that gradients take the place of freed activations.

In the C heap they cannot: autograd's small objects lie between the activations until backward ends, the holes never
merge, and a rank comes to hold both. `colo.launch.tuning` turns the pool on. While it is off, outside `in_use`, and for
any tensor that does not suit, the functions here leave the allocation to torch.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import mmap
import os
import resource
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from colo import compat

_LEAST_BYTES = 1 << 16  # a smaller tensor is left to torch
_ALIGNMENT = 64
# Without it, Linux adds up the regions of several engines, and refuses to fork.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class _Span(NamedTuple):
    """Offsets into the pool, in bytes."""

    start: int
    end: int


class Pool:
    """A best-fit allocator over one mapping of address space, in which only the pages that were touched take memory.

    A tensor gets the far end of the shortest gap that holds it. Activations die from the last made to the first, so
    the rest of that gap merges with the next one to die. Only when no gap will do are untouched pages used.
    """

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        with contextlib.suppress(AttributeError, OSError):
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = memoryview(self._mapping)
        self._gaps = [_Span(0, size)]  # in order
        # Each span in use has a weak reference that reports its tensor's death. The key is that reference's id.
        self._taken: dict[int, tuple[Any, _Span]] = {}
        # A tensor can die on any thread and in the middle of `take`, so its reference is only noted here.
        self._dead: list[Any] = []

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        """An uninitialised tensor, or None if no gap is long enough."""
        self._collect_dead()
        size = math.prod(shape) * dtype.itemsize
        span = self._cut_from_best_gap(_round_up(size, _ALIGNMENT))
        if span is None:
            return None
        # The storage holds this view for as long as anything uses its memory.
        view = self._bytes[span.start : span.start + size]
        reference = weakref.ref(view, self._dead.append)
        self._taken[id(reference)] = (reference, span)
        return torch.frombuffer(view, dtype=dtype).resize_(tuple(shape))

    def release_gaps(self) -> None:
        """Give the pages that no tensor uses back to the system."""
        self._collect_dead()
        for gap in self._gaps:
            start = _round_up(gap.start, mmap.PAGESIZE)
            end = gap.end - gap.end % mmap.PAGESIZE
            if start < end:
                self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)

    def _cut_from_best_gap(self, length: int) -> _Span | None:
        fitting = [(end - start, index) for index, (start, end) in enumerate(self._gaps) if end - start >= length]
        if not fitting:
            return None
        _, index = min(fitting)
        gap = self._gaps[index]
        if gap.end == len(self._mapping):
            # The last gap runs out into untouched pages, so it is used from its near end.
            span = _Span(gap.start, gap.start + length)
            rest = _Span(span.end, gap.end)
        else:
            span = _Span(gap.end - length, gap.end)
            rest = _Span(gap.start, span.start)
        if rest.start < rest.end:
            self._gaps[index] = rest
        else:
            del self._gaps[index]
        return span

    def _collect_dead(self) -> None:
        while self._dead:
            _, span = self._taken.pop(id(self._dead.pop()))
            self._add_gap(span)

    def _add_gap(self, span: _Span) -> None:
        """Insert a gap, merged with the ones that it touches."""
        start, end = span
        index = bisect.bisect(self._gaps, span)
        if index < len(self._gaps) and self._gaps[index].start == end:
            end = self._gaps.pop(index).end
        if index > 0 and self._gaps[index - 1].end == start:
            index -= 1
            start = self._gaps.pop(index).start
        self._gaps.insert(index, _Span(start, end))


class _ThreadState(threading.local):
    """Only one thread may take from a pool, so each has its own state."""

    pool: Pool | None = None
    in_use = False


_thread = _ThreadState()


def reserve() -> Pool | None:
    """A pool that could hold all of the machine's memory, or None where pages that are never touched would count."""
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        soft_limit, _ = resource.getrlimit(kind)
        if soft_limit != resource.RLIM_INFINITY:
            return None
    overcommit = Path("/proc/sys/vm/overcommit_memory")
    if overcommit.exists() and overcommit.read_text().strip() == "2":  # which means never
        return None
    try:
        return Pool(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    except OSError:
        return None


def install(pool: Pool | None) -> None:
    """Make this the pool of the steps that this thread runs. None turns it off."""
    _thread.pool = pool


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Let `empty` draw on the pool. A profiler sees only torch's allocator, so this does nothing while one records."""
    before = _thread.in_use
    _thread.in_use = not compat.is_profiling()
    try:
        yield
    finally:
        _thread.in_use = before


def release_gaps() -> None:
    """Give the pool's free pages back to the system, so that the copies made for saving do not come on top of them."""
    if _thread.pool is not None:
        _thread.pool.release_gaps()


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """As ``like.new_empty(shape, dtype=dtype)``."""
    dtype = dtype or like.dtype
    if _thread.pool is not None and _thread.in_use and _suits_pool(shape, like, dtype):
        tensor = _thread.pool.take(shape, dtype)
        if tensor is not None:
            return tensor
    return like.new_empty(shape, dtype=dtype)


def empty_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous, whatever ``tensor`` is."""
    return empty(tensor.shape, tensor, dtype)


def empty_in_order(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """With its dims in memory in the order of ``tensor``'s, as the result of an elementwise operator has them."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return empty_like(tensor, dtype)
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    inverse = [order.index(dim) for dim in range(tensor.ndim)]
    # Detached, so that autograd does not take the result for a view.
    return empty_like(tensor.permute(order), dtype).permute(inverse).detach()


def copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy."""
    return empty_like(tensor, dtype).copy_(tensor)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As ``tensor.to(dtype)``."""
    if tensor.dtype is dtype:
        return tensor
    return copy(tensor, dtype)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """``left @ right + bias`` for two matrices of one dtype, outside autograd."""
    result = empty((left.shape[0], right.shape[1]), left) if out is None else out
    if bias is None:
        return torch.mm(left, right, out=result)
    return torch.addmm(bias, left, right, out=result)


def _suits_pool(shape: Sequence[int], like: Tensor, dtype: torch.dtype) -> bool:
    # A subclass, such as a fake tensor, must make its own kind.
    return like.is_cpu and type(like) is Tensor and math.prod(shape) * dtype.itemsize >= _LEAST_BYTES


def _round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple
