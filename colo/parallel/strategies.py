"""The ways to spread a model over a mesh that a user chooses between."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from colo.errors import ColoError
from colo.planner.cost.pricing import BUCKET_MB
from colo.planner.entry import Entry
from colo.planner.layouts import WeightLayout
from colo.planner.search.problems import TIME_LIMIT_S
from colo.planner.search.restrictions import DATA, ROLES
from colo.tensor import Mesh


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """A strategy. Its constructor's arguments are the ``parallel.*`` keys of the config.

    Every strategy has every setting, so that the engine can read any of them. A subclass makes a setting an argument,
    and so a key, by declaring it again.
    """

    name: ClassVar[str]

    memory_gb: float | None = None  # one device's budget for tensors, in GiB. By default, all that it has room for
    bucket_mb: float = field(default=BUCKET_MB, init=False, repr=False)
    reduce_in_bf16: bool = field(default=False, init=False, repr=False)
    plan: str | None = field(default=None, init=False, repr=False)
    time_limit_s: float = field(default=TIME_LIMIT_S, init=False, repr=False)

    def __post_init__(self) -> None:
        amounts = {"memory_gb": self.memory_gb, "bucket_mb": self.bucket_mb, "time_limit_s": self.time_limit_s}
        for key, value in amounts.items():
            if value is not None and not value > 0:
                raise ColoError(f"parallel.{key}={value} must be more than 0.")

    def layout(self, entry: Entry, mesh: Mesh) -> WeightLayout:
        """A weight's layout where the solver does not choose it, and each rank runs the whole model on its own rows."""
        return WeightLayout.data_parallel(mesh)

    def roles(self, mesh: Mesh) -> tuple[str, ...] | None:
        """What the solver must do with each axis, or None if it is free. Refuses a mesh that cannot serve."""
        return None


@dataclass(frozen=True, kw_only=True)
class Bucketed(Parallel):
    """A strategy for which colo itself moves the weights and gradients, in buckets of about ``bucket_mb`` MiB.

    With ``reduce_in_bf16`` the gradients travel in half the bytes, and their sum over ranks is rounded so.
    """

    bucket_mb: float = BUCKET_MB
    reduce_in_bf16: bool = False


@dataclass(frozen=True, kw_only=True)
class DDP(Bucketed):
    """Every rank holds every weight, and the gradients are all-reduced."""

    name = "ddp"


@dataclass(frozen=True, kw_only=True)
class Zero(Bucketed):
    """ZeRO-3: weights, gradients and optimizer state are sharded over all axes. A weight is gathered for each use."""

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
        return WeightLayout(used=WeightLayout.data_parallel(mesh).used, gathered_axes=mesh.active_axes[-1:])


@dataclass(frozen=True, kw_only=True)
class Auto(Bucketed):
    """The solver chooses how to split each operator and weight.

    ``plan`` is the path of a saved plan.json to reuse. After ``time_limit_s`` the solver settles for its best so far.
    """

    name = "auto"

    plan: str | None = None
    time_limit_s: float = TIME_LIMIT_S


@dataclass(frozen=True, kw_only=True)
class OverLastAxis(Auto):
    """The solver, made to give the last axis one role, and to split the batch over the others."""

    role: ClassVar[str]

    def roles(self, mesh: Mesh) -> tuple[str, ...]:
        return (DATA,) * (mesh.ndim - 1) + (self.role,)


@dataclass(frozen=True, kw_only=True)
class TensorParallel(OverLastAxis):
    """The solver, made to split every weight that it can over the last axis, and the batch over the others."""

    name = "tp"
    role = "tensor"


@dataclass(frozen=True, kw_only=True)
class ExpertParallel(OverLastAxis):
    """A mixture's experts are spread over the last axis, and the tokens travel to them. All else is data parallel."""

    name = "ep"
    role = "expert"


@dataclass(frozen=True, kw_only=True)
class ContextParallel(OverLastAxis):
    """The sequence is split over the last axis, and the batch over the others."""

    name = "cp"
    role = "context"


@dataclass(frozen=True, kw_only=True)
class Manual(Auto):
    """The solver, with a role in ``axes`` for each axis that the pipeline does not take."""

    axes: Sequence[str]

    name = "manual"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "axes", (self.axes,) if isinstance(self.axes, str) else tuple(self.axes))
        for role in self.axes:
            if role not in ROLES:
                raise ColoError(f"parallel.axes has {role!r}, which is no role. Use these: {', '.join(ROLES)}.")

    def roles(self, mesh: Mesh) -> tuple[str, ...]:
        typed = f"parallel.axes=[{','.join(self.axes)}]"
        if mesh.size == 1 and not self.axes:  # a pipeline has taken the only axis
            return (DATA,) * mesh.ndim
        if len(self.axes) != mesh.ndim:
            raise ColoError(
                f"{typed} has {len(self.axes)} roles, but there are {mesh.ndim} axes to give them to, of {mesh} ranks. "
                "Name one for each axis of the mesh, leaving out the first if a pipeline takes it."
            )
        if {"zero1", "shard"} <= {self.axes[axis] for axis in mesh.active_axes}:
            raise ColoError(
                f"{typed} has both zero1 and shard, but a weight is gathered over all its axes at once. "
                "Use one of them on both axes, or replicate on one."
            )
        return tuple(self.axes)
