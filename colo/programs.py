"""The lowered programs of a running engine: the plan's own, and others for evaluation or for other kinds of batch."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from colo.errors import ColoError
from colo.parallel.lowering import LoweredStage, Runtime
from colo.pipeline import batches
from colo.pipeline.objective import MicroBatch
from colo.pipeline.runner import Stage
from colo.planner import Plan, plan_file, rewrites
from colo.planner.graph import CaptureError
from colo.planner.inventory import Inventory
from colo.planner.program import Program, positions_of
from colo.planner.solver import Request, solve
from colo.planner.timetable import Timetable
from colo.process import on_first_rank
from colo.setup import Setup
from colo.tensor import Shard
from colo.tracing import batch_signature, graph_of, model_signature

logger = logging.getLogger(__name__)

# Lowering is for one shape of batch. It is quick; compiling is not, so rare shapes run as they are.
_LOWERED_SHAPES, _COMPILED_SHAPES = 256, 4


@dataclasses.dataclass(frozen=True)
class _Stage:
    lowered: LoweredStage

    def __call__(self, batch: Any, received: Sequence[Tensor], seed: int) -> Any:
        return self.lowered(batches.tensors_in(batch), received, seed)

    def border(self, outgoing: bool) -> list[tuple[tuple[int, ...], torch.dtype, bool]]:
        return self.lowered.outgoing if outgoing else self.lowered.incoming


class Programs:
    def __init__(self, model: nn.Module, inventory: Inventory, plan: Plan, setup: Setup, runtime: Runtime) -> None:
        assert plan.program
        self._model, self._inventory, self._plan, self._setup, self._runtime = model, inventory, plan, setup, runtime
        # This rank's own numbers, which may differ from the planner's, as a stored rank or start time does.
        first = model_signature(model), plan.batch_signature, False
        self._programs: dict[Any, list[Program]] = {first: [plan.program]}
        self._chosen: dict[Any, Program] = {}
        self._uncapturable: set[Any] = set()
        self._lower = functools.lru_cache(_LOWERED_SHAPES)(self._lower_anew)
        self._compiled = 0
        self.output_names: list[str] = []

    def stages_for(
        self, dealt: Sequence[Sequence[MicroBatch]], mine: int, with_metrics: bool
    ) -> list[Mapping[int, Stage]] | None:
        """Collective: this rank's stages for each of its micro-batches, or None if the model's own forward must run.

        Every rank looks at every rank's micro-batches, so that all of them capture together.
        """
        model, measures = model_signature(self._model), with_metrics and self._setup.metrics is not None
        self.output_names = []
        if (model, with_metrics) in self._uncapturable:
            return None
        try:
            found = [[self._find(model, micro.batch, measures) for micro in row] for row in dealt]
        except CaptureError as reason:
            plan, why = self._plan, f"The model cannot be captured for {'evaluation' if with_metrics else 'this batch'}"
            whole = not any(isinstance(at, Shard) for layout in plan.layouts.values() for at in layout.used)
            if plan.mesh.size > 1 and (plan.pipeline or not whole or not with_metrics):
                raise ColoError(f"{why}: {reason}. Use pipeline=none and parallel=ddp or zero.") from None
            logger.warning("%s: %s. Its own forward runs instead.", why, reason)
            self._uncapturable.add((model, with_metrics))
            return None
        self.output_names = list(found[0][0][0].graph.outputs)
        return [self._lower(program, shapes, not with_metrics) for program, shapes in found[mine]]

    def _find(self, model: Any, batch: Any, with_metrics: bool) -> tuple[Program, Any]:
        signature = model, batch_signature(batch), with_metrics
        shapes = tuple(tuple(tensor.shape) for tensor in batches.tensors_in(batch))
        if (signature, shapes) not in self._chosen:
            known = self._programs.setdefault(signature, [])
            program = next((program for program in known if program.graph.bind(shapes) is not None), None)
            if program is None:
                program = on_first_rank(lambda: self._capture(batch, shapes, with_metrics))
                known.append(program)
                if sum(map(len, self._programs.values())) == 8:
                    logger.warning("This model needs a new capture for many batches, which is slow. Try parallel=ddp.")
            self._chosen[signature, shapes] = program
        return self._chosen[signature, shapes], shapes

    def _capture(self, batch: Any, shapes: Any, with_metrics: bool) -> Program:
        """The weights stay where they are, and operators keep the plan's strategies where they can."""
        plan, mode = self._plan, "training" if self._model.training else "evaluation"
        graph = rewrites.fuse(graph_of(self._model, self._inventory, self._setup, batch, with_metrics))
        assert plan.pricing and plan.program
        request = Request(
            entries=plan.entries,
            pricing=dataclasses.replace(plan.pricing, sizes=graph.example, forward_only=not self._model.training),
            timetables=[Timetable.forward_only(plan.positions, plan.stage_count, 1)],
            replicas=plan.program.mesh != plan.stage_mesh,
            cuts=plan.cuts,
            recomputed=plan.recomputed.__contains__,
            layouts=plan.layouts,
            strategies=plan_file.strategy_names(plan),
        )
        program = solve(graph, request).program
        for name, positions in positions_of(program, plan.positions).items():
            if not set(positions) <= set(plan.holders(name)):
                raise ColoError(f"In {mode} the model uses {name} in a stage that does not hold it. Use pipeline=none.")
        if graph.bind(shapes) is None:
            raise CaptureError(f"its graph does not hold for inputs of shapes {shapes}")
        return program

    def _lower_anew(self, program: Program, shapes: Any, training: bool) -> Mapping[int, _Stage]:
        plan, sizes = self._plan, program.graph.bind(shapes)
        assert sizes is not None
        self._compiled += training
        compiles = self._setup.compile and training and self._compiled <= _COMPILED_SHAPES
        position = plan.mesh.coordinates()[0] if plan.pipeline else 0
        shared: dict[Any, Any] = {}
        mine = range(position, plan.stage_count, plan.positions)
        return {index: _Stage(LoweredStage(program, index, sizes, self._runtime, compiles, shared)) for index in mine}
