"""What a CPU rank asks of its operating system: how to hand out memory and when to run its threads."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

_MAX_FAST, _TRIM_THRESHOLD, _MMAP_THRESHOLD = 1, -1, -3


def keep_freed_memory(keep: bool = True) -> None:
    """glibc hands large freed blocks back to the kernel, and each step would then fault their pages in again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 2**25 if keep else 2**20)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1 if keep else 2**21)
    # Fast bins hold small blocks between large free ones, which then cannot merge.
    libc.mallopt(_MAX_FAST, 0)
    libc.malloc_trim(0)


def calm_gloo_threads() -> None:
    """Stop gloo's socket threads from interrupting others when they wake.

    One that interrupts a send or a receive spins on that call's lock for the rest of its time slice.
    """
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").glob("*"):
            with contextlib.suppress(OSError):
                if (thread / "comm").read_text().strip() == "gloo_tcp_loop":
                    os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def on_own_core() -> Iterator[None]:
    """Where the host has exactly one core for each rank, keep this thread on its rank's.

    Otherwise the kernel tends to wake a waiting rank on the core of the rank that it was waiting for.
    """
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    seat, ranks = (int(os.environ.get(name, -1)) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    with contextlib.ExitStack() as stack:
        if torch.get_num_threads() == 1 and 0 <= seat < ranks == len(cores):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, [cores[seat]])
                stack.callback(os.sched_setaffinity, 0, cores)
        yield
