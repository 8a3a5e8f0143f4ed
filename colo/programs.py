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
from colo.parallel.graphs.emit import Runtime
from colo.parallel.lowering import LoweredStage, Lowering
from colo.pipeline import batches
from colo.pipeline.dealing import Deal, GlobalBatch
from colo.pipeline.runner import Stage, upload
from colo.planner import Plan, plan_file, rewrites
from colo.planner.graph import CaptureError
from colo.planner.inventory import Inventory
from colo.planner.program import Program, positions_of, row_dim, rows_layout, source_layout
from colo.planner.solver import Request, solve
from colo.planner.timetable import Timetable
from colo.process import on_first_rank
from colo.setup import Setup
from colo.tensor import Shard, ShardingSpec
from colo.tracing import batch_signature, graph_of, model_signature

logger = logging.getLogger(__name__)

_LOWERED_SHAPES = 256  # that are kept. Lowering for another is quick.


@dataclasses.dataclass(frozen=True)
class _Stage:
    lowered: LoweredStage
    device: torch.device

    def __call__(self, batch: Sequence[Tensor], received: Sequence[Tensor], seed: int) -> Any:
        return self.lowered(upload(batch, self.device), received, seed)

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
        self._lowerings: dict[tuple[Program, bool], Lowering] = {}
        self.output_names: list[str] = []

    def own_part(self, rows: range) -> range:
        """The rows of a micro-batch that this rank loads."""
        assert self._plan.program
        mesh = self._plan.program.mesh
        ((start, length),) = ShardingSpec(mesh, rows_layout(mesh, 0)).ranges(0, len(rows))
        return rows[start : start + length]

    def stages_for(
        self, batch: GlobalBatch, dealt: Deal, with_metrics: bool
    ) -> list[tuple[list[Tensor], Mapping[int, Stage]]] | None:
        """Collective: this rank's inputs and stages for each micro-batch, or None if the model's own forward must run.

        Every rank looks at every size of micro-batch, so that all of them capture together.
        """
        model, measures = model_signature(self._model), with_metrics and self._setup.metrics is not None
        self.output_names = []
        if (model, with_metrics) in self._uncapturable:
            return None
        try:
            found = {size: self._find(model, batch.outline(size), measures) for size in dealt.sizes}
        except CaptureError as reason:
            plan, why = self._plan, f"The model cannot be captured for {'evaluation' if with_metrics else 'this batch'}"
            whole = not any(isinstance(at, Shard) for layout in plan.layouts.values() for at in layout.used)
            if plan.mesh.size > 1 and (plan.pipeline or not whole or not with_metrics):
                raise ColoError(f"{why}: {reason}. Use pipeline=none and parallel=ddp or zero.") from None
            logger.warning("%s: %s. Its own forward runs instead.", why, reason)
            self._uncapturable.add((model, with_metrics))
            return None
        self.output_names = list(found[dealt.sizes[0]][0].graph.outputs)
        work: list[tuple[list[Tensor], Mapping[int, Stage]]] = []
        for rows, _ in dealt.mine:
            program, shapes = found[len(rows)]
            work.append((self._inputs(program, batch, rows), self._lower(program, shapes, not with_metrics)))
        return work

    def _inputs(self, program: Program, batch: GlobalBatch, rows: range) -> list[Tensor]:
        values = program.graph.inputs
        if [row_dim(value) for value in values] == batch.row_dims:
            return batches.tensors_in(batch.take(self.own_part(rows)))
        # The graph holds for one number of rows only, or sees rows in other values than this batch has them in.
        pairs = zip(values, batches.tensors_in(batch.take(rows)), strict=True)
        return [ShardingSpec(program.mesh, source_layout(value, program.mesh)).shard(whole) for value, whole in pairs]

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
        if (program, training) not in self._lowerings:
            mine = range(plan.mesh.coordinates()[0] if plan.pipeline else 0, plan.stage_count, plan.positions)
            self._lowerings[program, training] = Lowering(
                program, mine, self._runtime, self._setup.compile and training
            )
        return {
            index: _Stage(stage, self._runtime.device)
            for index, stage in self._lowerings[program, training].stages_at(sizes).items()
        }
