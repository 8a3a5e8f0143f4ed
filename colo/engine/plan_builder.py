"""Decide whether a run needs the model's graph, have the solver plan that graph, and assemble the `Plan`.

A plan is *eager* if each rank runs the model's own forward on its own rows, as `ddp`, `zero` and `fsdp` do without a
pipeline. `auto`, `tp` and pipelines run a `Program` instead, which needs the graph.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from colo.engine.graphs import Graphs
from colo.engine.meshes import keeps_rows_apart
from colo.engine.overrides import overrides_of
from colo.engine.plan_requests import PlanInputs, request_for
from colo.engine.tracing import batch_signature
from colo.errors import ColoError
from colo.parallel import DDP, FSDP, Auto, ExpertParallel, TensorParallel, Zero
from colo.parallel.strategies import Parallel
from colo.planner import Plan, plan_file
from colo.planner.estimate import Estimate
from colo.planner.explain import size_text
from colo.planner.graph import CaptureError
from colo.planner.plan_data import Assumed, Rival
from colo.planner.program import positions_of
from colo.planner.search.solver import Solved, Solver
from colo.tensor.modules import find_blocks

_EAGER_STRATEGIES = {kind.name: kind for kind in (DDP, Zero, FSDP)}
_WORTH_THE_GRAPH = 1.2  # a graph is exact for more models than their own forward is, so it may be so much slower


class DoesNotFit(ColoError):
    """No plan on the given mesh keeps to the budget."""


class PlanBuilder:
    """Makes the plan for one mesh."""

    def __init__(self, model: nn.Module, inputs: PlanInputs, graphs: Graphs) -> None:
        self._model = model
        self._graphs = graphs
        self._solver: Solver | None = None
        self._inputs = inputs
        self._setup = setup = inputs.setup
        self._saved: plan_file.Decisions | None = None
        if path := setup.parallel.plan:
            stages = setup.pipeline.stages(setup.mesh.shape[0]) if setup.pipeline else 1
            self._saved = plan_file.read(path, setup.mesh, setup.stage_mesh, stages, inputs.inventory.weights)

    def build(self, predict: bool, prices: bool = False) -> Plan:
        """With ``prices`` it has an estimate even if it needs no graph. To ``predict`` is to compare it too."""
        setup = self._setup
        parallel = self._strategy()
        runs_a_program = isinstance(parallel, Auto) or setup.pipeline is not None
        needs_prices = predict or prices or setup.parallel.memory_gb is not None
        if not runs_a_program and not needs_prices:
            return self._eager_plan(parallel)
        if self._inputs.batch is None:
            raise ColoError(
                "The planner and pipelines trace the model. Pass example_batch=<a global batch> to prepare."
            )

        try:
            solved = self._solve(self._inputs.with_setup(parallel=parallel), self._saved)
            changed = solved.program.graph.filled
            # Where there is nothing to fall back to, `plan_for` warns of this instead.
            if changed and parallel.name == "auto" and not setup.pipeline and not self._saved:
                raise CaptureError(f"its forward changes {changed[0]}, which a graph would freeze")
        except CaptureError as reason:
            return self._without_graph(parallel, reason)

        # A strategy that the user chose is held only to a budget that they set, and a prediction shows what it needs.
        if isinstance(parallel, Auto) or (setup.parallel.memory_gb and not predict):
            self._require_fit(parallel, solved.estimate)
        plan = self._program_plan(parallel, solved) if runs_a_program else self._eager_plan(parallel, solved)
        if solved.fallbacks and parallel.name == "auto" and not self._saved and not setup.pipeline:
            plan = self._or_without_its_graph(plan, solved.estimate.step_s)
        if predict:
            plan.alternatives = self.alternatives()
        return plan

    def _strategy(self) -> Parallel:
        """The setup's strategy, unless it reuses a plan that was made for `ddp`, `zero` or `fsdp`."""
        if self._saved is None or self._saved.parallel in plan_file.SOLVED_STRATEGIES:
            return self._setup.parallel
        parallel = _EAGER_STRATEGIES[self._saved.parallel]()
        dataclasses.replace(self._setup, parallel=parallel)  # refuses what the saved strategy cannot be combined with
        return parallel

    def _solve(self, inputs: PlanInputs, saved: plan_file.Decisions | None = None) -> Solved:
        problems = self._graphs.problems_for(inputs)
        parallel = inputs.setup.parallel
        solver = Solver(problems)
        if isinstance(parallel, Auto) and not saved:  # `auto` starts from what `tp` and its kin would get
            solver = self._solver = self._solver or solver
        return solver.solve(request_for(inputs, parallel, saved, problems.graph.example))

    def _require_fit(self, parallel: Parallel, smallest: Estimate) -> None:
        """The solver gives a plan over the budget only if none fits, and then it gives the smallest."""
        budget = self._inputs.budget_bytes
        if smallest.memory_bytes <= budget:
            return
        # Three significant digits, rounded up past the solver's gap, so that the suggested budget does fit.
        least_gb = smallest.memory_bytes / 2**30
        unit = 10.0 ** (math.floor(math.log10(least_gb)) - 2)
        suggested_gb = math.ceil(least_gb * 1.0001 / unit) * unit
        raise DoesNotFit(
            f"No parallel={parallel.name} plan on mesh={self._setup.mesh} fits in {size_text(budget)} a device. "
            f"The least that would fit is parallel.memory_gb={suggested_gb:g}. "
            "Raise it, or use more ranks, shorter rows, precision=bf16, reparam=lora or offload."
        )

    def _or_without_its_graph(self, plan: Plan, step_s: float) -> Plan:
        """Every rank repeats an operator that has no handler. If that costs much, `ddp` or `zero` is faster."""
        if self._inputs.whole_weights or self._setup.recompute == "selective":
            return plan
        if not keeps_rows_apart(self._graphs.problems_for(self._inputs).graph):
            return plan  # only the graph gives one device's result, which comes before speed
        rivals = [self._at_its_best(kind(**self._settings_of_rivals())) for kind in (DDP, Zero)]
        inputs, best = min(rivals, key=lambda pair: self._badness(pair[1]))
        if best.memory_bytes > self._inputs.budget_bytes or _WORTH_THE_GRAPH * best.step_s > step_s:
            return plan
        eager = PlanBuilder(self._model, inputs, self._graphs).build(predict=False)
        eager.fallbacks = plan.fallbacks
        eager.note = (
            f"Running as parallel={eager.parallel}, which is predicted to be {step_s / best.step_s:.1f} times as fast "
            f"as a split graph, because no handler splits {plan.fallbacks[0]}."
        )
        return eager

    def _settings_of_rivals(self) -> dict[str, Any]:
        return {"memory_gb": self._inputs.budget_bytes / 2**30, "reduce_in_bf16": self._setup.parallel.reduce_in_bf16}

    def _badness(self, rival: Rival) -> tuple[float, float]:
        """A sort key. Those that fit come first, by their time, and then the others, by their memory."""
        return max(rival.memory_bytes, self._inputs.budget_bytes), rival.step_s

    def alternatives(self) -> dict[str, Rival | str]:
        """The usual strategies, each with its own best recomputation and micro-batches, or why one has no price."""
        setup = self._setup
        alike = self._settings_of_rivals()
        others: list[Parallel] = [DDP(**alike), Zero(**alike), TensorParallel(**alike)]
        graph = self._graphs.problems_for(self._inputs).graph
        if any(op.target == "colo.experts" for op in graph.operators) and setup.stage_mesh.shape[-1] > 1:
            others.append(ExpertParallel(**alike))

        alternatives: dict[str, Rival | str] = {}
        for other in others:
            if other.name == setup.parallel.name:
                continue
            if isinstance(other, TensorParallel) and setup.stage_mesh.shape[-1] == 1:
                alternatives[other.name] = "the last axis has one rank"
                continue
            try:
                _, alternatives[other.name] = self._at_its_best(other)
            except ColoError as refusal:
                alternatives[other.name] = str(refusal).partition(". ")[0]
        return alternatives

    def _at_its_best(self, parallel: Parallel) -> tuple[PlanInputs, Rival]:
        settings = [self._setup.recompute]
        if not isinstance(parallel, Auto):  # it recomputes all blocks or none
            settings = [self._setup.recomputes] if self._setup.recompute else [False, True]
        rivals = []
        for recompute in settings:
            inputs = self._inputs.with_setup(parallel=parallel, recompute=recompute)
            solved = self._solve(inputs)
            overrides = overrides_of(inputs.setup, solved.timetable.micro_batches)
            rivals.append((inputs, Rival(overrides, solved.estimate.step_s, solved.estimate.memory_bytes)))
        return min(rivals, key=lambda pair: self._badness(pair[1]))

    def _without_graph(self, parallel: Parallel, reason: CaptureError) -> Plan:
        """An eager plan that says why it has no graph, or a refusal if the settings cannot do without one."""
        note = f"The model cannot be captured: {reason}."
        if setting := self._setting_that_needs_a_graph(parallel):
            raise ColoError(
                f"{note} {setting} needs its graph. Use pipeline=none with parallel=auto, ddp, zero or fsdp."
            )
        if isinstance(parallel, Auto):
            parallel = self._fallback_strategy()
            note += f" Falling back to parallel={parallel.name}."
        plan = self._eager_plan(parallel)
        plan.note = note
        return plan

    def _setting_that_needs_a_graph(self, parallel: Parallel) -> str | None:
        if self._setup.pipeline:
            return f"pipeline={self._setup.pipeline.name}"
        if self._saved and isinstance(parallel, Auto):
            return "parallel.plan"
        if self._setup.recompute == "selective":
            return "train.recompute=selective"
        if parallel.roles(self._setup.stage_mesh):
            return f"parallel={parallel.name}"
        return None

    def _fallback_strategy(self) -> Parallel:
        """`ddp` if its weights, gradients and optimizer state leave half the budget for the unknown activations."""
        inputs = self._inputs
        if self._setup.stage_mesh.size == 1 or inputs.whole_weights:
            return DDP()
        pricing = inputs.pricing()
        state_bytes = 0.0
        for name, layout in inputs.layouts_under(DDP()).items():
            entry = inputs.inventory.weights[name]
            cost = pricing.weight(entry, layout, uses=1, exact=entry.is_exact(inputs.exact_frozen))
            state_bytes += cost.weight_bytes + cost.gradient_bytes + cost.optimizer_bytes
        return Zero() if state_bytes > inputs.budget_bytes / 2 else DDP()

    def _eager_plan(self, parallel: Parallel, solved: Solved | None = None) -> Plan:
        """A plan without a program. ``solved`` gives it an estimate, and the micro-batches that meet the budget."""
        setup = self._setup
        inputs = self._inputs
        micro_batches = self._micro_batches(solved)
        return Plan(
            mesh=setup.mesh,
            stage_mesh=setup.stage_mesh,
            parallel=parallel.name,
            entries=inputs.inventory.weights,
            layouts=inputs.layouts_under(parallel),
            micro_batches=micro_batches,
            command=overrides_of(dataclasses.replace(setup, parallel=parallel), micro_batches),
            assumed=_assumed(inputs),
            offload=setup.offload,
            recomputed=self._recomputed_blocks(),
            cluster=inputs.cluster.name,
            peak_flops=setup.mesh.size * inputs.pricing().flops_per_s / inputs.cluster.efficiency,
            budget_bytes=inputs.budget_bytes,
            optimizer=inputs.optimizer,
            estimate=solved.estimate if solved else None,
        )

    def _micro_batches(self, solved: Solved | None) -> int:
        if self._setup.micro_batches:
            return self._setup.micro_batches
        if solved:
            return solved.timetable.micro_batches
        if self._saved:
            return self._saved.micro_batches
        return 1

    def _recomputed_blocks(self) -> list[str]:
        if self._setup.recomputes:
            return list(find_blocks(self._model))
        if self._saved:
            return [name for name in find_blocks(self._model) if name in self._saved.recomputed]
        return []

    def _program_plan(self, parallel: Parallel, solved: Solved) -> Plan:
        program = solved.program
        plan = self._eager_plan(parallel, solved)
        plan.program = program
        plan.layouts |= solved.layouts  # a weight that the graph never reads keeps its eager layout
        recomputed = [segment.name for segment in program.segments if segment.name in program.recomputed]
        plan.recomputed = list(dict.fromkeys(recomputed))  # a block that is called twice has two segments
        if self._setup.pipeline:
            plan.pipeline = self._setup.pipeline.name
            plan.schedule = self._setup.pipeline
            plan.timetable = solved.timetable
        plan.cuts = solved.cuts
        plan.positions_of = positions_of(program, len(solved.timetable.rows))
        plan.batch_signature = batch_signature(self._inputs.batch)
        plan.pricing = self._inputs.pricing()
        plan.fallbacks = solved.fallbacks
        plan.split_when_used = solved.split_when_used
        plan.doubt = solved.doubt
        return plan


def _assumed(inputs: PlanInputs) -> Assumed:
    if not isinstance(inputs.batch, Mapping) or not isinstance(ids := inputs.batch.get("input_ids"), Tensor):
        return Assumed()
    return Assumed(rows=len(ids), length=ids.shape[-1] if ids.ndim > 1 else None)
