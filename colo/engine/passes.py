"""From a batch and its division to the forward and backward passes that run on this rank."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from colo import compat
from colo.comm.collectives import Group
from colo.comm.mesh import world_rank
from colo.engine.programs import LoweredWork, Programs
from colo.engine.tracing import Wanted
from colo.kernels import attention
from colo.parallel.weights.weight import ShardedModel
from colo.pipeline import batches
from colo.pipeline.micro_batches import BatchSplit, GlobalBatch, split_batch
from colo.pipeline.objective import Objective
from colo.pipeline.runner import MicroBatchWork, Runner, Stage, WholeModel
from colo.pipeline.timeline import Timeline
from colo.pipeline.timetable import Timetable
from colo.planner.plan import Plan
from colo.precision.loss_scale import LossScale
from colo.tensor.seeds import derive


class Purpose(enum.Enum):
    """Why a batch is run. The trials are those of the start-up check."""

    TRAINING = enum.auto()
    EVALUATION = enum.auto()
    TRIAL = enum.auto()  # the passes of training, on one micro-batch and not compiled
    FORWARD_TRIAL = enum.auto()

    @property
    def has_backward(self) -> bool:
        return self in (Purpose.TRAINING, Purpose.TRIAL)


class Passes:
    """Gives each micro-batch its stages and its seed, and hands them to the runner.

    Every method but `split_batch` and `own_rows` is collective.
    """

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        sharded: ShardedModel,
        programs: Programs | None,
        device: torch.device,
        loss_scale: LossScale | None,
        compiles: bool,
    ) -> None:
        self._objective = objective
        self._plan = plan
        self._sharded = sharded
        self._programs = programs
        self._device = device
        self._loss_scale = loss_scale
        self._compiles = compiles
        self.timeline: Timeline | None = None  # of a pipeline's latest training step
        self._latest_shapes: dict[Purpose, Any] = {}

    def split_batch(self, counts: np.ndarray, training: bool) -> BatchSplit:
        """Divide the rows between data ranks and micro-batches. ``counts`` has each row's number of targets."""
        plan = self._plan
        exact_count = bool(plan.pipeline and training)  # a schedule is made for one number of micro-batches
        return split_batch(counts, plan.data_ranks, world_rank() % plan.data_ranks, plan.micro_batches, exact_count)

    def own_rows(self, rows: int, training: bool) -> list[range]:
        """The runs of a global batch that this rank will read, if each of its micro-batches has targets."""
        split = self.split_batch(np.ones(rows), training)
        runs = []
        for micro_batch in split.mine:
            if not micro_batch.share:
                runs.append(range(0))  # a filler
            elif self._programs:
                runs.append(self._programs.own_part(micro_batch.rows))
            else:
                runs.append(micro_batch.rows)
        return runs

    def run(
        self,
        batch: GlobalBatch,
        split: BatchSplit,
        purpose: Purpose,
        seed: tuple[int, int],
        watching: AbstractContextManager[Any] | None = None,
    ) -> dict[str, Tensor]:
        """This rank's share of the loss and metrics. With backward, each weight is left with its reduced gradient."""
        shares = [micro_batch.share for micro_batch in split.mine]
        runner = self._runner(self._inputs_and_stages(batch, split, purpose), shares, purpose, seed)
        if self._plan.pipeline and purpose is Purpose.TRAINING:
            self.timeline = runner.timeline
        with self._on_device(self._repeats_its_shapes(batch, split, purpose)), watching or nullcontext():
            return runner.run(purpose.has_backward)

    def lowered(self, batch: GlobalBatch, split: BatchSplit, wanted: Wanted) -> list[LoweredWork] | None:
        """The plan's graphs for each of this rank's micro-batches, or None if the model's own forward must run."""
        return self._programs.stages_for(batch, split, wanted) if self._programs else None

    def run_lowered(self, work: Sequence[LoweredWork], seed: tuple[int, int]) -> list[dict[str, Tensor]]:
        """Forward only. Each micro-batch's outputs, or an empty list on a rank that does not hold the last stage."""
        return self._outputs([(each.inputs, each.stages) for each in work], seed)

    def run_own_forward(self, compute: Callable[[Any], Any], parts: Sequence[Any], seed: tuple[int, int]) -> list[Any]:
        """Forward only. ``compute`` calls the model on each micro-batch in turn. All ranks must have as many."""
        stages = {0: WholeModel(compute, self._device)}
        with not_compiled(self._compiles):
            return self._outputs([(part, stages) for part in parts], seed)

    def _outputs(self, found: Sequence[tuple[Any, Mapping[int, Stage]]], seed: tuple[int, int]) -> list[Any]:
        runner = self._runner(found, [1.0] * len(found), Purpose.EVALUATION, seed)
        with self._on_device(shapes_repeat=False):
            return runner.outputs()

    def _runner(
        self,
        found: Sequence[tuple[Any, Mapping[int, Stage]]],
        shares: Sequence[float],
        purpose: Purpose,
        seed: tuple[int, int],
    ) -> Runner:
        plan = self._plan
        work = []
        for number, (share, (inputs, stages)) in enumerate(zip(shares, found, strict=True)):
            # Ranks that share rows must draw the same dropout masks, and ranks with other rows must not.
            own_seed = derive(*seed, world_rank() % plan.data_ranks, number)
            work.append(MicroBatchWork(inputs, share, own_seed, stages, self._objective.model))
        scale = self._loss_scale.value if self._loss_scale else None
        return Runner(self._sharded, plan.mesh, self._timetable(purpose, len(work)), work, self._device, scale)

    def sum_over_ranks(self, terms: list[Tensor | None]) -> Tensor:
        """The sum of each scalar, in float64. None counts as 0."""
        zero = torch.zeros((), dtype=torch.float64, device=self._device)
        mine = []
        for term in terms:
            mine.append(zero if term is None else term.to(self._device, non_blocking=True))
        return Group.world().all_reduce([torch.stack(mine)]).wait()[0]

    def _inputs_and_stages(
        self, batch: GlobalBatch, split: BatchSplit, purpose: Purpose
    ) -> Sequence[tuple[Any, Mapping[int, Stage]]]:
        """For each of this rank's micro-batches, its inputs and this rank's stages by their index."""
        with_metrics = purpose is Purpose.EVALUATION
        if self._programs:
            wanted = Wanted.METRICS if with_metrics else Wanted.LOSS
            lowered = self._programs.stages_for(batch, split, wanted, may_compile=purpose is Purpose.TRAINING)
            if lowered is not None:
                return [(each.inputs, each.stages) for each in lowered]
        copies = self._plan.stage_mesh.size // self._plan.data_ranks
        own_forward = WholeModel(functools.partial(self._objective, with_metrics=with_metrics), self._device, copies)
        return [(batch.take(micro_batch.rows), {0: own_forward}) for micro_batch in split.mine]

    def _timetable(self, purpose: Purpose, micro_batches: int) -> Timetable:
        plan = self._plan
        if purpose is Purpose.TRAINING:
            return plan.timetable or Timetable.accumulation(micro_batches)
        if purpose is Purpose.TRIAL:
            return Timetable.one_micro_batch(plan.positions, plan.stage_count)
        return Timetable.forward_only(plan.positions, plan.stage_count, micro_batches)

    def _repeats_its_shapes(self, batch: GlobalBatch, split: BatchSplit, purpose: Purpose) -> bool:
        """Whether the batch is shaped as the last one for this purpose. The first of training is taken to be."""
        if self._device.type != "cuda":
            return False
        shapes = [tensor.shape for tensor in batches.tensors_in(batch.outline(max(split.sizes)))]
        latest = self._latest_shapes.get(purpose, shapes if purpose is Purpose.TRAINING else None)
        self._latest_shapes[purpose] = shapes
        return shapes == latest

    @contextmanager
    def _on_device(self, shapes_repeat: bool) -> Iterator[None]:
        """The process-wide settings that the passes need, undone afterwards."""
        on_gpu = self._device.type == "cuda"
        with ExitStack() as stack:
            # The caller's generator may be what draws the batches, which must stay the same on all ranks.
            stack.enter_context(torch.random.fork_rng([self._device] if on_gpu else []))
            if on_gpu:
                stack.enter_context(compat.exact_convolutions())
                stack.enter_context(attention.in_model_code())
            if on_gpu and not shapes_repeat:
                stack.enter_context(attention.without_cudnn())
            yield


def not_compiled(compiles: bool) -> AbstractContextManager[Any]:
    """For passes whose shapes are not worth a compilation, or that are watched: a watcher cannot see into one."""
    return torch.compiler.set_stance("force_eager") if compiles else nullcontext()
