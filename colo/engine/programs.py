"""The lowered programs of a running engine: the plan's own, and others for evaluation or for other kinds of batch."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from colo.comm.collectives import Group
from colo.comm.peers import Peers
from colo.engine import plan_cache
from colo.engine.assumptions import Assumptions
from colo.engine.graphs import evaluation_graph
from colo.engine.setup import Setup
from colo.engine.tracing import Wanted, batch_signature, trace
from colo.errors import ColoError
from colo.parallel.lowering.emit import Runtime
from colo.parallel.lowering.stages import LoweredStage, Lowering
from colo.parallel.weights.inventory import Inventory
from colo.pipeline import batches
from colo.pipeline.micro_batches import BatchSplit, GlobalBatch
from colo.pipeline.runner import Stage
from colo.pipeline.timetable import Timetable
from colo.planner import Plan, plan_file
from colo.planner.capture import rewrites
from colo.planner.graph import CaptureError
from colo.planner.program import Program, positions_of, row_dim, rows_layout, source_layout
from colo.planner.search.problems import Request
from colo.planner.search.solver import solve
from colo.tensor import ShardingSpec

logger = logging.getLogger(__name__)

_LOWERED_SHAPES = 256  # that are kept. Lowering for another is quick.
_MOST_PROGRAMS = 32  # that are kept
_MANY_CAPTURES = 8
_OCCASIONS = {Wanted.OUTPUTS: "predict", Wanted.NEXT_LOGITS: "generate"}


@dataclasses.dataclass(eq=False)
class _Captured:
    """A solved program, and the conditions under which it computes what the model does."""

    program: Program
    assumptions: Assumptions  # this rank's own, since such things as a stored start time differ between ranks
    batch_signature: Any
    wanted: Wanted
    outline: Any = None  # as `Traced` has it
    binds: dict[Any, bool] = dataclasses.field(default_factory=dict)  # by shapes, whether the graph holds for them

    def serves(self, signature: Any, shapes: Any, wanted: Wanted) -> bool:
        if (signature, wanted) != (self.batch_signature, self.wanted):
            return False
        if shapes not in self.binds:
            self.binds[shapes] = self.program.graph.bind(shapes) is not None
        return self.binds[shapes]


class LoweredWork(NamedTuple):
    """What this rank runs for one micro-batch."""

    inputs: list[Tensor]  # its share of the batch's tensors
    stages: Mapping[int, Stage]  # by index
    captured: _Captured
    shapes: Any  # of the whole micro-batch's tensors

    def empty_outputs(self, device: torch.device) -> dict[str, Tensor]:
        """Room for the graph's whole outputs, on a rank that does not hold the last stage."""
        graph = self.captured.program.graph
        sizes = graph.bind(self.shapes)
        assert sizes is not None
        outputs = {}
        for name, value in graph.outputs.items():
            outputs[name] = torch.empty(sizes.shape(value), dtype=value.dtype, device=device)
        return outputs

    def as_model_gives(self, outputs: Mapping[str, Tensor]) -> Any:
        """The outputs of a graph for `Wanted.OUTPUTS`, in the containers that the model returns them in."""
        leaves, _, rebuild = batches.flatten(self.captured.outline)
        for place, tensor in outputs.items():
            leaves[int(place)] = tensor
        return rebuild(leaves)


class Programs:
    """Finds the program for each batch, and captures and solves another where none holds.

    A graph is a snapshot of the model. Evaluation mode, a batch with other keys and a changed attribute each need their
    own. The weights' layouts are the plan's in all of them.
    """

    def __init__(self, model: nn.Module, inventory: Inventory, plan: Plan, setup: Setup, runtime: Runtime) -> None:
        assert plan.program
        self._model = model
        self._inventory = inventory
        self._plan = plan
        self._setup = setup
        self._runtime = runtime
        # The first is the plan's own, which is never dropped.
        assumptions = Assumptions(model, plan.program.graph)
        self._captured = [_Captured(plan.program, assumptions, plan.batch_signature, Wanted.LOSS)]
        self._captures = 0
        self._last_change: str | None = None  # what made the latest capture stale, for a warning
        self._uncapturable: set[str] = set()
        self._lower = functools.lru_cache(_LOWERED_SHAPES)(self._lower_anew)
        self._lowerings: dict[tuple[Program, bool], Lowering] = {}
        self.output_names: list[str] = []  # of the latest batch's programs, and the same on all ranks

    def keep_batch_whole(self) -> bool:
        """Collective: solve the plan again for one micro-batch, with the weights where they are. False if none fits."""
        plan = self._plan
        assert plan.program and plan.pricing and plan.budget_bytes
        graph = plan.program.graph
        request = Request(
            entries=plan.entries,
            pricing=dataclasses.replace(plan.pricing, sizes=graph.example),
            timetables=[Timetable.accumulation(1)],
            budget_bytes=plan.budget_bytes,
            roles=self._setup.parallel.roles(plan.stage_mesh),
            exact_frozen=not self._inventory.derived,
            recomputed=(lambda _: self._setup.recomputes) if self._setup.recompute else None,
            keeps_attention=self._setup.recompute == "selective",
            layouts=plan.layouts,
        )
        solved = Peers().on_first(lambda: solve(graph, request), keep_error_class=True)
        if solved.estimate.memory_bytes > plan.budget_bytes:
            return False
        plan.program, plan.estimate, plan.micro_batches = solved.program, solved.estimate, 1
        plan.cache_key = None
        plan.recomputed, plan.doubt = sorted(solved.program.recomputed), "its weights were laid out for micro-batches"
        self._captured[0].program = solved.program
        return True

    def own_part(self, rows: range) -> range:
        """The rows of a micro-batch that this rank loads."""
        assert self._plan.program
        mesh = self._plan.program.mesh
        ((start, length),) = ShardingSpec(mesh, rows_layout(mesh, 0)).ranges(0, len(rows))
        return rows[start : start + length]

    def stages_for(
        self, batch: GlobalBatch, split: BatchSplit, wanted: Wanted, may_compile: bool = False
    ) -> list[LoweredWork] | None:
        """Collective: this rank's inputs and stages for each micro-batch, or None if the model's own forward must run.

        Every rank looks at every size of micro-batch, so that all of them capture together.
        """
        self.output_names = []
        if wanted is Wanted.METRICS and self._setup.metrics is None:
            wanted = Wanted.LOSS
        valid = self._still_valid()
        by_size = {}  # for each number of rows, the program and its inputs' shapes
        for size in split.sizes:
            outline = batch.outline(size)
            shapes = tuple(tuple(tensor.shape) for tensor in batches.tensors_in(outline))
            captured = _first_that_serves(valid, batch_signature(outline), shapes, wanted)
            if captured is None:
                captured = self._capture(outline, shapes, batch.row_dims, wanted)
                if captured is None:
                    return None
                valid.append(captured)
            by_size[size] = captured, shapes
        names: dict[str, Any] = {}  # a set that keeps its order
        for captured, _ in by_size.values():
            names |= captured.program.graph.outputs
        self.output_names = list(names)

        compiles = may_compile and bool(self._setup.compile)
        work = []
        for micro_batch in split.mine:
            captured, shapes = by_size[len(micro_batch.rows)]
            inputs = self._inputs(captured.program, batch, micro_batch.rows)
            stages = self._lower(captured.program, shapes, compiles, wanted.is_whole)
            work.append(LoweredWork(inputs, stages, captured, shapes))
        return work

    def _inputs(self, program: Program, batch: GlobalBatch, rows: range) -> list[Tensor]:
        """This rank's share of a micro-batch's tensors."""
        values = program.graph.inputs
        if [row_dim(value) for value in values] == batch.row_dims:
            return batches.tensors_in(batch.take(self.own_part(rows)))
        # The graph holds for one number of rows only, or sees rows in other values than this batch has them in.
        shares = []
        for value, whole in zip(values, batches.tensors_in(batch.take(rows)), strict=True):
            shares.append(ShardingSpec(program.mesh, source_layout(value, program.mesh)).shard(whole))
        return shares

    def _still_valid(self) -> list[_Captured]:
        """Collective: the programs whose assumptions hold on every rank. Ranks must never capture apart."""
        changes = [captured.assumptions.broken() for captured in self._captured]
        self._last_change = changes[-1]
        broken = Group.world().maximum(torch.tensor([change is not None for change in changes], dtype=torch.uint8))
        return [captured for captured, is_broken in zip(self._captured, broken.tolist(), strict=True) if not is_broken]

    def _capture(self, batch: Any, shapes: Any, row_dims: list[int | None], wanted: Wanted) -> _Captured | None:
        """Collective. None if there is no graph for this, and the model's own forward must run."""
        occasion = _OCCASIONS.get(wanted, "this batch" if self._model.training else "evaluation")
        if occasion in self._uncapturable:
            return None

        def find() -> tuple[Program, Any]:
            known_as = None if wanted.is_whole else self._plan.cache_key
            key = plan_cache.key_of(known_as, wanted, row_dims, plan_cache.traced_on(self._model, batch))
            return plan_cache.remembered(key, lambda: self._solve(batch, shapes, row_dims, wanted))

        try:
            program, outline = Peers().on_first(find, keep_error_class=True)
        except CaptureError as reason:
            why = f"The model cannot be captured for {occasion}: {reason}."
            if self._plan.pipeline:
                raise ColoError(f"{why} Use pipeline=none.") from None
            logger.warning("%s Every rank runs its own forward on all rows instead, which is slow.", why)
            self._uncapturable.add(occasion)
            return None
        captured = _Captured(program, Assumptions(self._model, program.graph), batch_signature(batch), wanted, outline)
        self._keep(captured)
        return captured

    def _keep(self, captured: _Captured) -> None:
        """A loop that changes the model at each step makes captures without end, so the oldest are dropped."""
        self._captured.append(captured)
        if len(self._captured) > _MOST_PROGRAMS:
            dropped = self._captured.pop(1).program
            for compiles in (False, True):
                self._lowerings.pop((dropped, compiles), None)
            self._lower.cache_clear()
        self._captures += 1
        if self._captures == _MANY_CAPTURES:
            cause = f"{self._last_change} changes. Keep it in a buffer" if self._last_change else "shapes change"
            logger.warning("The model is captured again and again, which is slow: %s. Try parallel=ddp.", cause)

    def _solve(self, batch: Any, shapes: Any, row_dims: list[int | None], wanted: Wanted) -> tuple[Program, Any]:
        """Capture and solve anew. The weights stay where they are, and operators keep their strategies if they can."""
        plan = self._plan
        graph = outline = None
        for_evaluation = Wanted.LOSS if self._setup.metrics is None else Wanted.METRICS
        if plan.model_key and wanted is for_evaluation and not self._model.training:
            graph = evaluation_graph(self._model, self._inventory, self._setup, plan.model_key, batch, row_dims)
        if graph is None or graph.bind(shapes) is None:
            graph, outline = trace(self._model, self._inventory, self._setup, wanted, batch, row_dims)
        rewrites.fuse(graph)
        sizes = graph.bind(shapes)
        if sizes is None:
            raise CaptureError(f"its graph does not hold for inputs of shapes {shapes}")
        assert plan.pricing and plan.program
        request = Request(
            entries=plan.entries,
            pricing=dataclasses.replace(plan.pricing, sizes=sizes, forward_only=not self._model.training),
            timetables=[Timetable.forward_only(plan.positions, plan.stage_count, 1)],
            replicas=plan.program.mesh != plan.stage_mesh,
            cuts=plan.cuts,
            recomputed=plan.recomputed.__contains__,
            keeps_attention=plan.keeps_attention,
            layouts=plan.layouts,
            strategies=plan_file.strategy_names(plan),
        )
        program = solve(graph, request).program
        for name, positions in positions_of(program, plan.positions).items():
            if not set(positions) <= set(plan.holders(name)):
                mode = "training" if self._model.training else "evaluation"
                raise ColoError(f"In {mode} the model uses {name} in a stage that does not hold it. Use pipeline=none.")
        return program, outline

    def _lower_anew(
        self, program: Program, shapes: Any, compiles: bool, whole_outputs: bool
    ) -> Mapping[int, LoweredStage]:
        """This rank's stages by their index, for inputs of these shapes."""
        plan = self._plan
        if (program, compiles) not in self._lowerings:
            # Interleaved stages go round the pipeline's ranks.
            position = plan.mesh.coordinates()[0] if plan.pipeline else 0
            own_stages = range(position, plan.stage_count, plan.positions)
            self._lowerings[program, compiles] = Lowering(program, own_stages, self._runtime, compiles, whole_outputs)
        sizes = program.graph.bind(shapes)
        assert sizes is not None
        return self._lowerings[program, compiles].stages_at(sizes)


def _first_that_serves(candidates: list[_Captured], signature: Any, shapes: Any, wanted: Wanted) -> _Captured | None:
    for captured in candidates:
        if captured.serves(signature, shapes, wanted):
            return captured
    return None
