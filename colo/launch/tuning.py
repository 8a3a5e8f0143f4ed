"""The one place where colo changes how a CPU rank's process gets its memory.

The command does so for the ranks that it runs, unless ``tune_cpu=false``. `colo.prepare` never does, because the
process is then its caller's. No result depends on it. docs/performance.md has the gains.
"""

from __future__ import annotations

import ctypes
import platform

from colo.comm import pool

# The numbers of mallopt's parameters, from glibc's malloc.h.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def tune_cpu_rank(*, offload: bool = False) -> None:
    """Tune this process for training on its CPU. Call it before `colo.prepare`, on the thread that will run the steps.

    A step's large tensors then come from a memory pool, and glibc keeps the memory that is freed, where each step would
    otherwise fault it in again. A run with ``offload`` is short of memory, so it gets the opposite: no pool, and a
    glibc that gives memory back at once. The change lasts as long as the process.
    """
    if offload:
        pool.install(None)
        _tune_glibc(mmap_from_bytes=2**20, trim_from_bytes=2**21)
    else:
        pool.install(pool.reserve())
        # Both are the most that glibc takes.
        _tune_glibc(mmap_from_bytes=2**25, trim_from_bytes=2**31 - 1)


def _tune_glibc(mmap_from_bytes: int, trim_from_bytes: int) -> None:
    """Set the sizes from which freed memory goes back to the kernel: for one block, and for the top of the heap."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, mmap_from_bytes)
    libc.mallopt(_M_TRIM_THRESHOLD, trim_from_bytes)
    # Fast bins hold small blocks between large free ones, which then cannot merge.
    libc.mallopt(_M_MXFAST, 0)
    libc.malloc_trim(0)
