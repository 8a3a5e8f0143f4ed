"""The machine that plans are priced against."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
import zlib
from dataclasses import dataclass

import torch
from filelock import FileLock

from colo.errors import ColoError
from colo.paths import cache_dir
from colo.planner.measure import measure
from colo.tensor import Link, Mesh

# Version 1 may hold, as the link between GPUs, the speed of a copy within the one GPU that was visible.
_PROFILE_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Figures for one device and its links. Memory is in GiB, and rates count in powers of ten.

    ``efficiency`` is the share of the stated rates that real kernels reach. ``overlap`` is the share of weight gathers
    and gradient reductions that hides behind compute.
    """

    name: str
    tflops_fp32: float
    tflops_bf16: float
    memory_gb: float
    memory_gb_per_s: float
    op_overhead_us: float
    devices_per_host: int
    intra_host_gb_per_s: float
    intra_host_latency_us: float
    inter_host_gb_per_s: float
    inter_host_latency_us: float
    efficiency: float = 1.0
    overlap: float = 0.0
    device: str = "cuda"

    def __post_init__(self) -> None:
        for key, value in dataclasses.asdict(self).items():
            if key not in ("name", "device", "overlap") and not value > 0:
                raise ColoError(f"cluster.{key}={value} must be more than 0.")
        if not 0 <= self.overlap < 1 or self.efficiency > 1:
            raise ColoError("cluster.overlap and cluster.efficiency are shares. Use values between 0 and 1.")

    def profile(self, ranks: int, device_type: str) -> Cluster:
        return self

    def links(self, mesh: Mesh) -> list[Link]:
        """One for each axis. An axis is as slow as the slowest hop along it."""
        inside = Link(self.intra_host_latency_us * 1e-6, self.intra_host_gb_per_s * 1e9 * self.efficiency)
        between = Link(self.inter_host_latency_us * 1e-6, self.inter_host_gb_per_s * 1e9 * self.efficiency)
        spans = [mesh.stride(axis) * size for axis, size in enumerate(mesh.shape)]
        one_host = mesh.size <= self.devices_per_host
        return [inside if one_host or self.devices_per_host % span == 0 else between for span in spans]


@dataclass(frozen=True)
class LocalCluster:
    """This machine, measured once and cached. Links to other hosts are assumed, not measured."""

    def profile(self, ranks: int, device_type: str) -> Cluster:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        here = min(ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
        on_cpu = device_type == "cpu"
        figures = _measured(device_type, max(1, cores // here) if on_cpu else 0)
        if on_cpu:
            # More ranks than cores take turns.
            crowding = max(1.0, here / cores)
            figures = {key: x * crowding if key.endswith("_us") else x / crowding for key, x in figures.items()}
        memory = _host_memory() / here if on_cpu else torch.cuda.get_device_properties(0).total_memory
        return Cluster(
            name="local",
            device=device_type,
            memory_gb=memory / 2**30,
            devices_per_host=here if on_cpu else _gpus_per_host(),
            inter_host_gb_per_s=min(figures["intra_host_gb_per_s"], 1.25 if on_cpu else 12.5),
            inter_host_latency_us=max(figures["intra_host_latency_us"], 50.0),
            # The rates were measured with warm caches, and with no other rank beside this one.
            efficiency=0.85,
            overlap=0.0 if on_cpu else 0.7,
            **figures,  # type: ignore[arg-type]
        )


def _gpus_per_host() -> int:
    """A scheduler may show each rank only its own GPU."""
    return max(torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _measured_devices(device_type: str) -> str:
    """Which GPUs are visible decides the link: some pairs of a host may share NVLink, and others only PCIe."""
    if device_type != "cuda":
        return torch.backends.cpu.get_cpu_capability()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)} ({visible})"


def _host_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        with open("/sys/fs/cgroup/memory.max") as limit:
            return min(total, int(limit.read()))
    except (OSError, ValueError):
        return total


def _measured(device_type: str, threads: int) -> dict[str, float]:
    machine = zlib.crc32(f"{platform.node()} {_measured_devices(device_type)} {torch.__version__}".encode())
    path = cache_dir() / "clusters" / f"v{_PROFILE_VERSION}-{device_type}{threads or ''}-{machine:08x}.json"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                path.with_suffix(".partial").write_text(json.dumps(measure(device_type, threads), indent=2))
                path.with_suffix(".partial").replace(path)
            return json.loads(path.read_text())
    except (OSError, ValueError):
        return measure(device_type, threads)
