"""Everything that says how a model is trained, apart from the model, the optimizer and the data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from colo.errors import ColoError
from colo.parallel import DDP, FSDP, Auto, DiskOffload, HostOffload, TensorParallel, Zero
from colo.parallel.strategies import Parallel
from colo.pipeline import GPipe, Interleaved, OneFOneB, ZeroBubble
from colo.pipeline.objective import TARGET_RULES, CountTargets, Metrics
from colo.pipeline.schedules import PipelineSchedule
from colo.planner import Cluster, LocalCluster
from colo.precision import BF16, FP16, FP32, BF16Master, Precision
from colo.reparam import LoRA, Reparameterization, SpectralNorm, WeightNorm
from colo.tensor import Mesh

_BY_NAME: dict[str, dict[str, Any]] = {
    "parallel": {kind.name: kind for kind in (Auto, DDP, FSDP, Zero, TensorParallel)},
    "precision": {kind.name: kind for kind in (FP32, BF16, BF16Master, FP16)},
    "pipeline": {"none": type(None), **{kind.name: kind for kind in (GPipe, OneFOneB, Interleaved, ZeroBubble)}},
    "offload": {"none": type(None), "host": HostOffload, "disk": DiskOffload},
    "reparam": {"none": type(None), "weight_norm": WeightNorm, "spectral_norm": SpectralNorm, "lora": LoRA},
}


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The fields are the command line's groups. A component may be given by its name there, such as ``"bf16"``.

    ``targets`` says how many targets the model's mean loss counts in each row: ``"rows"`` (one each), ``"labels"``,
    ``"next_token"`` (labels but the first), or a function of the batch. ``metrics(output, batch)`` gives sums for
    evaluation to add up. ``batch_dims`` declares the batch dimension of values where it is not clear.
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
    recompute: bool = False
    compile: bool = False
    device: str = "auto"
    seed: int = 0
    targets: CountTargets | str | None = None
    metrics: Metrics | None = None
    batch_dims: Mapping[str, int | None] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "mesh", Mesh.parse(self.mesh))
        for group, kinds in _BY_NAME.items():
            if isinstance(name := getattr(self, group), str):
                _require(name in kinds, f"{group}={name} is not known. Use one of: {', '.join(kinds)}.")
                object.__setattr__(self, group, kinds[name]())
        self._check_values()
        self._check_combination()

    @property
    def device_type(self) -> str:
        if self.device != "auto":
            return self.device
        # Counting devices does not start CUDA, so ranks can still be forked afterwards.
        return "cuda" if torch.cuda.device_count() else "cpu"

    @property
    def stage_mesh(self) -> Mesh:
        """The axes that `parallel` gets."""
        return Mesh(self.mesh.shape[1:] or (1,)) if self.pipeline else self.mesh

    def _check_values(self) -> None:
        count, clip = self.micro_batches, self.clip_norm
        _require(self.device in ("auto", "cpu", "cuda"), f"device={self.device} is not known. Use auto, cpu or cuda.")
        _require(
            count is None or count >= 1, f"train.micro_batches={count} must be 1 or more, or null to have it chosen."
        )
        _require(clip is None or clip > 0, f"train.clip_norm={clip} must be more than 0, or null for no clipping.")
        known = not isinstance(self.targets, str) or self.targets in TARGET_RULES
        _require(known, f"targets={self.targets!r} is not known. Use a function or one of: {', '.join(TARGET_RULES)}.")

    def _check_combination(self) -> None:
        mesh, ranks = self.mesh, max(self.mesh.size, 2)
        if self.pipeline:
            _require(
                mesh.shape[0] > 1,
                f"pipeline={self.pipeline.name} takes its stages from the first axis, which is 1 in mesh={mesh}. "
                f"Use a mesh such as {ranks}x1, or pipeline=none.",
            )
            stages, cuts = self.pipeline.stages(mesh.shape[0]), self.pipeline.cuts
            _require(
                cuts is None or len(cuts) == stages - 1,
                f"pipeline.cuts names {len(cuts or ())} modules, but {stages} stages need {stages - 1}.",
            )
            if self.micro_batches is not None:
                self.pipeline.timetable(mesh.shape[0], self.micro_batches)
        if isinstance(self.parallel, TensorParallel):
            example = f"{mesh.shape[0]}x2" if self.pipeline else f"1x{ranks}"
            _require(
                self.stage_mesh.shape[-1] > 1,
                f"parallel=tp splits tensors over the last axis{' after the stages' * bool(self.pipeline)}, which is 1 "
                f"in mesh={mesh}. Use a mesh such as {example}, or another strategy.",
            )
        if isinstance(self.parallel, FSDP) and (other := "pipeline" if self.pipeline else self.offload and "offload"):
            raise ColoError(
                f"parallel=fsdp cannot be combined with {other}={getattr(self, other).name}, because FSDP2 gathers "
                "its weights in the model's own modules. Use parallel=zero, which shards as much."
            )


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise ColoError(message)
