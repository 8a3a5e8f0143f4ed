"""The machine that plans are priced against."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from colo.errors import ColoError
from colo.host import limits as host_limits
from colo.planner.cost import profiles
from colo.tensor import Link, Mesh

_LOCAL_EFFICIENCY = 0.85  # the rates are measured with warm caches, and with no other rank beside this one
# A call is timed in a tight loop. Ranks that share a core push each other out of its caches, and call so much slower.
_COLD_CALL = 6
_NETWORK_LATENCY_US = 50.0
_USABLE_SHARE_OF_RAM = 0.9
# What a GPU cannot spend on tensors: two fixed amounts, and then what the allocator loses between its blocks.
_CUDA_CONTEXT_GB = 0.6
_NCCL_GB = 1.0
_UNFRAGMENTED_SHARE = 0.94
_CROWDING_OF_A_TREE = 0.3  # against a ring's. Only an all-reduce can go up and down a tree of hosts
_SHARES = ("efficiency", "attention_efficiency", "bandwidth_efficiency")


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Figures for one device and its links. Memory is in GiB, and rates count in powers of ten.

    ``efficiency`` is the share of the stated rates that the largest products reach. Attention has its own, and so have
    memory and links together, unless those are None. ``overlap`` is the share of weight gathers and gradient reductions
    that hides behind compute, while there is compute to hide behind. The members of a collective that crosses hosts
    share ``fabric_gb_per_s``, so that large groups are slower.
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
    attention_efficiency: float | None = None
    bandwidth_efficiency: float | None = None
    fabric_gb_per_s: float | None = None
    host_link_gb_per_s: float = 25.0  # between a device and its host's memory, for offload

    def __post_init__(self) -> None:
        for key, value in dataclasses.asdict(self).items():
            if key not in ("name", "device", "overlap") and value is not None and not value > 0:
                raise ColoError(f"cluster.{key}={value} must be more than 0.")
        if not 0 <= self.overlap < 1 or any((getattr(self, key) or 0) > 1 for key in _SHARES):
            raise ColoError("cluster.overlap and cluster.efficiency are shares. Use values between 0 and 1.")

    def profile(self, ranks: int, device_type: str) -> Cluster:
        """The figures for a run of this size. Stated figures hold for any; `LocalCluster` measures its own."""
        return self

    @property
    def bandwidth_share(self) -> float:
        return self.bandwidth_efficiency or self.efficiency

    def usable_bytes(self, ranks: int) -> float:
        """What one of so many devices has for tensors."""
        if self.device == "cpu":
            return 2**30 * self.memory_gb * _USABLE_SHARE_OF_RAM
        runtime_gb = _CUDA_CONTEXT_GB + (_NCCL_GB if ranks > 1 else 0)
        return 2**30 * max(self.memory_gb - runtime_gb, self.memory_gb / 2) * _UNFRAGMENTED_SHARE

    def links(self, mesh: Mesh) -> list[Link]:
        """One for each axis."""
        return [self.link(mesh, (axis,)) for axis in range(mesh.ndim)]

    def link(self, mesh: Mesh, axes: Sequence[int]) -> Link:
        """That of the groups of ranks that differ only along these axes. A host holds consecutive ranks."""
        inside_latency_s = 1e-6 * self.intra_host_latency_us
        inside_rate = 1e9 * self.intra_host_gb_per_s * self.bandwidth_share
        # A few of the groups, since one may straddle two hosts where another does not.
        groups = [mesh.peers(axes, rank) for rank in (0, mesh.size // 2, mesh.size - 1)]
        hosts = max(len({rank // self.devices_per_host for rank in group}) for group in groups)
        if hosts == 1:
            return Link(inside_latency_s, inside_rate)

        # Each GPU has a network card. NCCL runs several rings, so a group has the cards of all its members on a host.
        ranks = len(groups[0])
        on_a_host = ranks / hosts
        card_rate = 1e9 * self.inter_host_gb_per_s * self.bandwidth_share
        seconds_a_byte = 1 / min(on_a_host * card_rate, inside_rate)
        crowding_s = ranks / (1e9 * self.fabric_gb_per_s) if self.fabric_gb_per_s else 0.0
        ring_rate, tree_rate = (1 / (seconds_a_byte + share * crowding_s) for share in (1, _CROWDING_OF_A_TREE))
        # An all-to-all has no ring, so all that leaves a host takes its sender's own card.
        direct_rate = min(card_rate * (ranks - 1) / (ranks - on_a_host), inside_rate)
        # Small messages go up and down a tree of hosts. A link's latency counts for each other member.
        latency_s = (on_a_host - 1) * inside_latency_s + 1e-6 * self.inter_host_latency_us * (2 * math.log2(hosts) - 1)
        return Link(latency_s / (ranks - 1), ring_rate, direct_rate, tree_rate)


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
    figures["op_overhead_us"] *= min(crowding**2, _COLD_CALL)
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
        attention_efficiency=_LOCAL_EFFICIENCY / 2,
        overlap=0.75,
        **figures,
    )
