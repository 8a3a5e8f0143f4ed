"""The cache of this machine's measured figures.

Other programs can only make a measurement slower. So a profile is measured again once the machine shows itself to be
much faster than the profile says, and in any case after a week.
"""

from __future__ import annotations

import json
import os
import platform
import time
import zlib
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock

from colo.host.paths import cache_dir
from colo.planner.cost import measure

# Version 1 may hold, as the link between GPUs, the speed of a copy within the one GPU that was visible.
_VERSION = 2
_LIFETIME_S = 7 * 24 * 3600
_NOISE = 1.3  # two timings of an idle machine are closer than this factor

# The version of each file that this process has found to be right, so that a sweep looks only once.
_confirmed: dict[Path, dict[str, float]] = {}


def figures_for(device_type: str, threads: int) -> dict[str, float]:
    """What `measure.measure` gives, from the cache if that is still right."""
    machine = zlib.crc32(f"{platform.node()} {_devices(device_type)} {torch.__version__}".encode())
    path = _folder() / f"v{_VERSION}-{device_type}{threads or ''}-{machine:08x}.json"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            _confirmed[path] = _checked_or_measured(path, device_type, threads)
            return dict(_confirmed[path])
    except OSError:  # the cache may be read-only
        return measure.measure(device_type, threads)


def forget(device_type: str) -> None:
    """Makes the next run measure again. For a run that has gone faster than its profile allows."""
    with suppress(OSError):
        for path in _folder().glob(f"v{_VERSION}-{device_type}*.json"):
            path.unlink()


def is_a_time(key: str) -> bool:
    """Whether less of this figure is better. The others are rates."""
    return key.endswith("_us")


def _checked_or_measured(path: Path, device_type: str, threads: int) -> dict[str, float]:
    """The cached figures if they still hold. Otherwise new ones, which replace them. Call it with the lock held."""
    cached = _read_unless_expired(path)
    if cached is not None:
        # A look at a GPU would cost the start of cuBLAS, which takes about as long as measuring does.
        if device_type != "cpu" or cached == _confirmed.get(path):
            return cached
        if measure.cpu_tflops_now(threads) < _NOISE * cached["tflops_fp32"]:
            return cached
    figures = measure.measure(device_type, threads)
    # The machine may be busy now in other ways than before, so each figure is the better of the two.
    for key, earlier in (cached or {}).items():
        better = min if is_a_time(key) else max
        figures[key] = better(figures[key], earlier)
    path.with_suffix(".partial").write_text(json.dumps(figures, indent=2))
    path.with_suffix(".partial").replace(path)
    return figures


def _read_unless_expired(path: Path) -> dict[str, float] | None:
    """None for a file that is missing, damaged or older than `_LIFETIME_S`."""
    with suppress(FileNotFoundError, ValueError):
        if time.time() - path.stat().st_mtime < _LIFETIME_S:
            return json.loads(path.read_text())
    return None


def _folder() -> Path:
    return cache_dir() / "clusters"


def _devices(device_type: str) -> str:
    """The hardware that a profile belongs to.

    Which GPUs are visible decides the link: some pairs of a host may share NVLink, and others only PCIe.
    """
    if device_type != "cuda":
        return torch.backends.cpu.get_cpu_capability()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)} ({visible})"
