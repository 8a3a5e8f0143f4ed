"""The cores and the memory that this process may use. In a container or a Slurm job, that is less than the host has."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def cores() -> float:
    """The cores that this process may run on, or its cgroup's quota of CPU time if less. A quota may be 0.5."""
    if hasattr(os, "sched_getaffinity"):
        limits: list[float] = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    for folder in _own_cgroups("cpu"):
        # Microseconds of CPU time, and the period in which they may be spent.
        quota = _numbers(folder / "cpu.max")
        if not quota:  # version 1 has a file for each
            quota = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        if len(quota) == 2:
            limits.append(quota[0] / quota[1])
    return min(limits)


def memory_bytes() -> int:
    """The host's memory, or its cgroup's limit if less."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _own_cgroups("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def _own_cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, since a limit on any of them applies.

    Some may not exist: a container can have its own cgroup mounted as the root, under a name that it cannot see.
    """
    lines: list[str] = []
    with suppress(OSError):
        lines = _MEMBERSHIP.read_text().splitlines()
    yield _CGROUPS
    for line in lines:
        # "0::/path" in version 2. Version 1 has a line and a tree for each set of controllers: "4:cpu,cpuacct:/path".
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root = _CGROUPS
        elif controller in controllers.split(","):
            root = _CGROUPS / controller
        else:
            continue
        own = Path(path.lstrip("/"))
        for cgroup in (own, *own.parents):
            yield root / cgroup


def _numbers(path: Path) -> list[int]:
    """The numbers in a file. "max" and -1, which mean no limit, are left out."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
