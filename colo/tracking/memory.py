"""How much memory this rank uses: resident memory on a CPU, allocated memory on a GPU."""

import resource
import sys
from pathlib import Path

import torch

MIB = 2**20


def peak_mib(device: torch.device) -> float:
    """The most that has been in use at once."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / MIB
    # ru_maxrss comes second because Linux hands it down from the process that started this one.
    return _status_mib("VmHWM") or _max_rss_mib()


def current_mib(device: torch.device) -> float:
    """What is in use now. On a system without /proc, the peak stands in for it."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device) / MIB
    return _status_mib("VmRSS") or _max_rss_mib()


def _status_mib(field: str) -> float | None:
    """A line such as `VmRSS:  1024 kB` of Linux's account of this process. None on other systems."""
    try:
        lines = Path("/proc/self/status").read_text(errors="replace").splitlines()
    except OSError:
        return None
    for line in lines:
        if line.startswith(f"{field}:"):
            return int(line.split()[1]) / 1024
    return None


def _max_rss_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform == "darwin":
        return peak / MIB  # macOS counts in bytes, and others in KiB
    return peak / 1024
