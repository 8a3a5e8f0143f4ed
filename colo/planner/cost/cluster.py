"""The machine that plans are priced against."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

import torch

from colo.errors import ColoError
from colo.host import limits as host_limits
from colo.planner.cost import profiles
from colo.tensor import Link, Mesh

_LOCAL_EFFICIENCY = 0.85  # the rates are measured with warm caches, and with no other rank beside this one
_NETWORK_LATENCY_US = 50.0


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
        """The figures for a run of this size. Stated figures hold for any; `LocalCluster` measures its own."""
        return self

    def links(self, mesh: Mesh) -> list[Link]:
        """One for each axis. An axis is as slow as the slowest hop along it."""
        inside = Link(self.intra_host_latency_us * 1e-6, self.intra_host_gb_per_s * 1e9 * self.efficiency)
        between = Link(self.inter_host_latency_us * 1e-6, self.inter_host_gb_per_s * 1e9 * self.efficiency)
        links = []
        for axis, size in enumerate(mesh.shape):
            # A group along this axis lies within `span` consecutive ranks, and a host holds consecutive ranks too.
            span = mesh.stride(axis) * size
            stays_on_a_host = mesh.size <= self.devices_per_host or self.devices_per_host % span == 0
            links.append(inside if stays_on_a_host else between)
        return links


@dataclass(frozen=True)
class LocalCluster:
    """This machine, as measured and cached. Links to other hosts are assumed, not measured."""

    def profile(self, ranks: int, device_type: str) -> Cluster:
        """The figures for one of `ranks` devices. Under torchrun, only some of them share this host."""
        local_ranks = min(ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
        if device_type == "cpu":
            return _cpu_cluster(local_ranks)
        return _gpu_cluster(device_type)


def _cpu_cluster(local_ranks: int) -> Cluster:
    """Each rank is a device, with an equal share of the cores and the memory that this process may use."""
    cores = host_limits.cores()
    figures: dict[str, Any] = profiles.figures_for("cpu", threads=max(1, int(cores) // local_ranks))
    # More ranks than cores take turns.
    crowding = max(1.0, local_ranks / cores)
    for key in figures:
        if profiles.is_a_time(key):
            figures[key] *= crowding
        else:
            figures[key] /= crowding
    return Cluster(
        name="local",
        device="cpu",
        memory_gb=host_limits.memory_bytes() / local_ranks / 2**30,
        devices_per_host=local_ranks,
        inter_host_gb_per_s=min(figures["intra_host_gb_per_s"], 1.25),  # 10 Gbit/s
        inter_host_latency_us=max(figures["intra_host_latency_us"], _NETWORK_LATENCY_US),
        efficiency=_LOCAL_EFFICIENCY,
        **figures,
    )


def _gpu_cluster(device_type: str) -> Cluster:
    """All GPUs are taken to be like the first."""
    figures: dict[str, Any] = profiles.figures_for(device_type, threads=0)
    return Cluster(
        name="local",
        device=device_type,
        memory_gb=torch.cuda.get_device_properties(0).total_memory / 2**30,
        # A scheduler may show each rank only its own GPU.
        devices_per_host=max(torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))),
        inter_host_gb_per_s=min(figures["intra_host_gb_per_s"], 12.5),  # 100 Gbit/s
        inter_host_latency_us=max(figures["intra_host_latency_us"], _NETWORK_LATENCY_US),
        efficiency=_LOCAL_EFFICIENCY,
        overlap=0.7,
        **figures,
    )
