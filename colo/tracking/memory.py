"""How much memory this rank uses: resident memory on a CPU, allocated memory on a GPU."""

import resource
import sys
from pathlib import Path

import torch

MIB = 2**20


def peak_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / MIB
    # ru_maxrss comes second because Linux hands it down from the process that started this one.
    return _status_mib("VmHWM") or _max_rss_mib()


def current_mib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device) / MIB
    return _status_mib("VmRSS") or _max_rss_mib()


def _status_mib(field: str) -> float | None:
    try:
        lines = Path("/proc/self/status").read_text(errors="replace").splitlines()
    except OSError:
        return None
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith(f"{field}:")), None)


def _max_rss_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (MIB if sys.platform == "darwin" else 1024)
