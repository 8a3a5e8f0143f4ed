"""Everything that says how a model is trained, apart from the model, the optimizer and the data."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from colo.comm.mesh import AutoMesh, world_size
from colo.errors import ColoError
from colo.optim.patterns import as_patterns
from colo.parallel import (
    DDP,
    FSDP,
    Auto,
    ContextParallel,
    DiskOffload,
    ExpertParallel,
    HostOffload,
    TensorParallel,
    Zero,
)
from colo.parallel.strategies import OverLastAxis, Parallel
from colo.pipeline import GPipe, Interleaved, OneFOneB, ZeroBubble
from colo.pipeline.objective import TARGET_RULES, CountTargets, Metrics
from colo.pipeline.schedules import PipelineSchedule
from colo.planner import Cluster, LocalCluster, Plan
from colo.precision import BF16, FP16, FP32, BF16Master, Precision
from colo.reparam import LoRA, Reparameterization, SpectralNorm, WeightNorm
from colo.tensor import Mesh

_BY_NAME: dict[str, dict[str, Any]] = {
    "parallel": {kind.name: kind for kind in (Auto, DDP, FSDP, Zero, TensorParallel, ExpertParallel, ContextParallel)},
    "precision": {kind.name: kind for kind in (FP32, BF16, BF16Master, FP16)},
    "pipeline": {"none": type(None), **{kind.name: kind for kind in (GPipe, OneFOneB, Interleaved, ZeroBubble)}},
    "offload": {"none": type(None), "host": HostOffload, "disk": DiskOffload},
    "reparam": {"none": type(None), "weight_norm": WeightNorm, "spectral_norm": SpectralNorm, "lora": LoRA},
}
_SPLIT_BY = {"tp": "tensors", "ep": "the experts", "cp": "the sequence"}


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The fields are the command line's groups. A component may be given by its name there, such as ``"bf16"``.

    ``targets`` says how many targets the model's mean loss counts in each row: ``"rows"`` (one each), ``"labels"``,
    ``"next_token"`` (labels but the first), or a function of the batch. ``metrics(output, batch)`` gives sums for
    evaluation to add up. ``batch_dims`` declares the batch dimension of values where it is not clear. ``freeze`` has
    patterns for the weights that do not train, and ``ema`` is the decay of an average of those that do. With
    ``mesh="auto"`` the planner lays out so many ``devices``.
    """

    mesh: Mesh = field(default_factory=lambda: Mesh((1,)))
    parallel: Parallel = field(default_factory=Auto)
    precision: Precision = field(default_factory=FP32)
    pipeline: PipelineSchedule | None = None
    reparam: Reparameterization | None = None
    offload: HostOffload | DiskOffload | None = None
    cluster: Cluster | LocalCluster | None = None
    micro_batches: int | None = None
    clip_norm: float | None = None
    recompute: bool | Literal["selective", "never"] = False
    compile: bool | Literal["auto"] = False
    device: str = "auto"
    seed: int = 0
    targets: CountTargets | str | None = None
    metrics: Metrics | None = None
    batch_dims: Mapping[str, int | None] | None = None
    freeze: Sequence[str] | str | None = ()
    ema: float | None = None
    devices: int | None = None

    def __post_init__(self) -> None:
        # The class is frozen, so text is replaced by what it names through `object`.
        object.__setattr__(self, "mesh", self._parsed_mesh())
        for group, kinds in _BY_NAME.items():
            name = getattr(self, group)
            if not isinstance(name, str):
                continue
            if name not in kinds:
                raise ColoError(f"{group}={name} is not known. Use one of: {', '.join(kinds)}.")
            object.__setattr__(self, group, kinds[name]())
        freeze = () if self.freeze is None else as_patterns("train.freeze", self.freeze)
        object.__setattr__(self, "freeze", freeze)

        self._check_values()
        if isinstance(self.parallel, FSDP):
            self._check_fsdp()
        if isinstance(self.mesh, AutoMesh):
            return  # the rest is checked for each mesh that is tried
        if self.pipeline:
            self._check_pipeline(self.pipeline)
        self.parallel.roles(self.stage_mesh)  # refuses roles that do not fit the mesh
        if isinstance(self.parallel, OverLastAxis):
            self._check_last_axis()

    @property
    def recomputes(self) -> bool:
        """Whether every block is to be recomputed, whole or in part."""
        return self.recompute in (True, "selective")

    def as_planned(self, plan: Plan) -> Setup:
        """With what the planner has chosen under ``mesh=auto``."""
        if not isinstance(self.mesh, AutoMesh):
            return self
        return replace(self, mesh=plan.mesh, pipeline=plan.schedule, offload=self.offload or plan.offload)

    @property
    def device_type(self) -> str:
        if self.device != "auto":
            return self.device
        # Counting devices does not start CUDA, so ranks can still be forked afterwards.
        return "cuda" if torch.cuda.device_count() else "cpu"

    @property
    def stage_mesh(self) -> Mesh:
        """The axes that `parallel` gets: all but the first under a pipeline."""
        return Mesh(self.mesh.shape[1:] or (1,)) if self.pipeline else self.mesh

    def _parsed_mesh(self) -> Mesh:
        if self.devices is not None and not self.devices >= 1:
            raise ColoError(f"devices={self.devices} must be 1 or more.")
        if str(self.mesh).lower() == "auto":
            if not isinstance(self.mesh, AutoMesh):
                return AutoMesh((self.devices or self._devices_at_hand(),))
            return replace(self.mesh, shape=(self.devices or self.mesh.size,))
        mesh = Mesh.parse(self.mesh)
        if self.devices not in (None, mesh.size):
            raise ColoError(f"devices={self.devices}, but mesh={mesh} has {mesh.size}. Add mesh=auto to lay those out.")
        return mesh

    def _devices_at_hand(self) -> int:
        if torch.distributed.is_initialized():
            return world_size()
        if "WORLD_SIZE" in os.environ:  # torchrun's
            return int(os.environ["WORLD_SIZE"])
        gpus = torch.cuda.device_count() if self.device != "cpu" else 0
        if gpus:
            return gpus * int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        return int(os.environ.get("SLURM_NTASKS", 1))

    def _check_values(self) -> None:
        if self.recompute not in (True, False, "selective", "never"):
            raise ColoError(f"train.recompute={self.recompute} is not known. Use false, true, selective or never.")
        if self.recompute == "selective" and not isinstance(self.parallel, Auto) and not self.pipeline:
            raise ColoError(
                f"train.recompute=selective needs the model's graph, which parallel={self.parallel.name} does not run. "
                "Use parallel=auto, or train.recompute=true."
            )
        if isinstance(self.compile, str) and self.compile != "auto":
            raise ColoError(f"train.compile={self.compile} is not known. Use false, true or auto.")
        if self.device not in ("auto", "cpu", "cuda"):
            raise ColoError(f"device={self.device} is not known. Use auto, cpu or cuda.")
        if self.micro_batches is not None and not self.micro_batches >= 1:
            raise ColoError(f"train.micro_batches={self.micro_batches} must be 1 or more, or null to have it chosen.")
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise ColoError(f"train.clip_norm={self.clip_norm} must be more than 0, or null for no clipping.")
        if self.ema is not None and not (isinstance(self.ema, float) and 0 < self.ema < 1):
            raise ColoError(f"train.ema={self.ema} must be a decay between 0 and 1, such as 0.999, or null for none.")
        if isinstance(self.targets, str) and self.targets not in TARGET_RULES:
            raise ColoError(
                f"targets={self.targets!r} is not known. Use a function or one of: {', '.join(TARGET_RULES)}."
            )

    def _check_pipeline(self, pipeline: PipelineSchedule) -> None:
        ranks = self.mesh.shape[0]
        if ranks == 1:
            raise ColoError(
                f"pipeline={pipeline.name} takes its stages from the first axis, which is 1 in mesh={self.mesh}. "
                f"Use a mesh such as {max(self.mesh.size, 2)}x1, or pipeline=none."
            )
        stages = pipeline.stages(ranks)
        if pipeline.cuts is not None and len(pipeline.cuts) != stages - 1:
            raise ColoError(f"pipeline.cuts names {len(pipeline.cuts)} modules, but {stages} stages need {stages - 1}.")
        if self.micro_batches is not None:
            pipeline.timetable(ranks, self.micro_batches)  # refuses a number that the schedule cannot take

    def _check_last_axis(self) -> None:
        if self.stage_mesh.shape[-1] > 1:
            return
        if self.pipeline:
            axis, example = "the last axis after the stages", f"{self.mesh.shape[0]}x2"
        else:
            axis, example = "the last axis", f"1x{max(self.mesh.size, 2)}"
        name = self.parallel.name
        raise ColoError(
            f"parallel={name} splits {_SPLIT_BY[name]} over {axis}, which is 1 in mesh={self.mesh}. "
            f"Use a mesh such as {example}, or another strategy."
        )

    def _check_fsdp(self) -> None:
        for group, component in (("pipeline", self.pipeline), ("offload", self.offload)):
            if component:
                raise ColoError(
                    f"parallel=fsdp cannot be combined with {group}={component.name}, because FSDP2 gathers "
                    "its weights in the model's own modules. Use parallel=zero, which shards as much."
                )
