"""The ways to spread a model over a mesh that a user chooses between."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from colo.errors import ColoError
from colo.planner.cost.pricing import BUCKET_MB
from colo.planner.entry import Entry
from colo.planner.layouts import WeightLayout
from colo.tensor import Mesh


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """``memory_gb`` is the budget of one device, in GiB; by default, what the device has."""

    name: ClassVar[str]

    memory_gb: float | None = None

    def __post_init__(self) -> None:
        for key in ("memory_gb", "bucket_mb", "time_limit_s"):
            value = getattr(self, key, None)
            if value is not None and not value > 0:
                raise ColoError(f"parallel.{key}={value} must be more than 0.")

    def layout(self, entry: Entry, mesh: Mesh) -> WeightLayout:
        """How a weight lies when each rank runs the whole model on its own rows."""
        return WeightLayout.data_parallel(mesh)


@dataclass(frozen=True, kw_only=True)
class Bucketed(Parallel):
    """Weights and gradients travel in buckets of about ``bucket_mb``."""

    bucket_mb: float = BUCKET_MB


@dataclass(frozen=True, kw_only=True)
class DDP(Bucketed):
    """Every rank holds every weight."""

    name = "ddp"


@dataclass(frozen=True, kw_only=True)
class Zero(Bucketed):
    """Weights, gradients and optimizer state are split over all axes, and a weight is gathered for each use."""

    name = "zero"

    def layout(self, entry: Entry, mesh: Mesh) -> WeightLayout:
        return WeightLayout.data_parallel(mesh, entry.shape, mesh.active_axes)


@dataclass(frozen=True, kw_only=True)
class FSDP(Parallel):
    """PyTorch's FSDP2: split over the last axis, replicated over the others, and gathered a block at a time."""

    name = "fsdp"

    def layout(self, entry: Entry, mesh: Mesh) -> WeightLayout:
        if mesh.size > 1 and not entry.shape:
            raise ColoError(
                f"parallel=fsdp cannot shard {entry.name}, a scalar. Give it shape (1,), or use parallel=zero."
            )
        return WeightLayout(WeightLayout.data_parallel(mesh).used, mesh.active_axes[-1:])


@dataclass(frozen=True, kw_only=True)
class Auto(Bucketed):
    """The solver chooses. ``plan`` is a saved plan.json to use instead of solving."""

    name = "auto"

    plan: str | None = None
    time_limit_s: float = 60.0


@dataclass(frozen=True, kw_only=True)
class TensorParallel(Auto):
    """The solver, made to split every weight that it can over the last axis, and the batch over the others."""

    name = "tp"
