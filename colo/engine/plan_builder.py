"""Decide whether a run needs the model's graph, have the solver plan that graph, and assemble the `Plan`.

A plan is *eager* if each rank runs the model's own forward on its own rows, as `ddp`, `zero` and `fsdp` do without a
pipeline. `auto`, `tp` and pipelines run a `Program` instead, which needs the graph.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import pickle

from torch import nn

from colo.engine.plan_requests import PlanInputs, request_for
from colo.engine.tracing import batch_signature, graph_of
from colo.errors import ColoError
from colo.parallel import DDP, FSDP, Auto, TensorParallel, Zero
from colo.parallel.strategies import Parallel
from colo.planner import Plan, plan_file
from colo.planner.capture import rewrites
from colo.planner.estimate import Estimate
from colo.planner.explain import size_text
from colo.planner.graph import CaptureError, Graph
from colo.planner.program import positions_of
from colo.planner.search.solver import Solved, solve
from colo.tensor.modules import find_blocks

_EAGER_STRATEGIES = {kind.name: kind for kind in (DDP, Zero, FSDP)}


class PlanBuilder:
    """Makes one plan. It captures the model at most once, however many strategies it prices."""

    def __init__(self, model: nn.Module, inputs: PlanInputs) -> None:
        self._model = model
        self._inputs = inputs
        self._setup = setup = inputs.setup
        self._saved: plan_file.Decisions | None = None
        if path := setup.parallel.plan:
            stages = setup.pipeline.stages(setup.mesh.shape[0]) if setup.pipeline else 1
            self._saved = plan_file.read(path, setup.mesh, setup.stage_mesh, stages, inputs.inventory.weights)

    def build(self, predict: bool) -> Plan:
        setup = self._setup
        parallel = self._strategy()
        runs_a_program = isinstance(parallel, Auto) or setup.pipeline is not None
        needs_prices = predict or setup.parallel.memory_gb is not None
        if not runs_a_program and not needs_prices:
            return self._eager_plan(parallel)
        if self._inputs.batch is None:
            raise ColoError(
                "The planner and pipelines trace the model. Pass example_batch=<a global batch> to prepare."
            )

        try:
            solved = self._solve(parallel, self._saved)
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
        if predict:
            plan.alternatives = self._alternatives_to(parallel)
        return plan

    def _strategy(self) -> Parallel:
        """The setup's strategy, unless it reuses a plan that was made for `ddp`, `zero` or `fsdp`."""
        if self._saved is None or self._saved.parallel in plan_file.SOLVED_STRATEGIES:
            return self._setup.parallel
        parallel = _EAGER_STRATEGIES[self._saved.parallel]()
        dataclasses.replace(self._setup, parallel=parallel)  # refuses what the saved strategy cannot be combined with
        return parallel

    @functools.cached_property
    def _graph(self) -> Graph:
        """What the model's own forward computes. Eager plans are priced on it."""
        inputs = self._inputs
        return graph_of(self._model, inputs.inventory, self._setup, inputs.batch, with_metrics=not inputs.trains)

    @functools.cached_property
    def _fused_graph(self) -> Graph:
        """What a program runs. Fusing changes a graph in place, so it gets a copy."""
        return rewrites.fuse(pickle.loads(pickle.dumps(self._graph)))

    def _solve(self, parallel: Parallel, saved: plan_file.Decisions | None) -> Solved:
        graph = self._fused_graph if isinstance(parallel, Auto) or self._setup.pipeline else self._graph
        return solve(graph, request_for(self._inputs, parallel, saved, graph.example))

    def _require_fit(self, parallel: Parallel, smallest: Estimate) -> None:
        """The solver gives a plan over the budget only if none fits, and then it gives the smallest."""
        budget = self._inputs.budget_bytes
        if smallest.memory_bytes <= budget:
            return
        # Three significant digits, rounded up past the solver's gap, so that the suggested budget does fit.
        least_gb = smallest.memory_bytes / 2**30
        unit = 10.0 ** (math.floor(math.log10(least_gb)) - 2)
        suggested_gb = math.ceil(least_gb * 1.0001 / unit) * unit
        raise ColoError(
            f"No parallel={parallel.name} plan on mesh={self._setup.mesh} fits in {size_text(budget)} a device. "
            f"The least that would fit is parallel.memory_gb={suggested_gb:g}. "
            "Raise it, or use more ranks, shorter rows, precision=bf16, reparam=lora or offload."
        )

    def _alternatives_to(self, parallel: Parallel) -> dict[str, Estimate | str]:
        """The estimates of the usual strategies, or why one has none."""
        alternatives: dict[str, Estimate | str] = {}
        for other in (DDP(), Zero(), TensorParallel()):
            if other.name == parallel.name:
                continue
            if isinstance(other, TensorParallel) and self._setup.stage_mesh.shape[-1] == 1:
                alternatives[other.name] = "the last axis has one rank"
            else:
                alternatives[other.name] = self._solve(other, saved=None).estimate
        return alternatives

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
        return Plan(
            mesh=setup.mesh,
            stage_mesh=setup.stage_mesh,
            parallel=parallel.name,
            entries=inputs.inventory.weights,
            layouts=inputs.layouts_under(parallel),
            micro_batches=self._micro_batches(solved),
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
        if self._setup.recompute:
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
            plan.timetable = solved.timetable
        plan.cuts = solved.cuts
        plan.positions_of = positions_of(program, len(solved.timetable.rows))
        plan.batch_signature = batch_signature(self._inputs.batch)
        plan.pricing = self._inputs.pricing()
        plan.fallbacks = solved.fallbacks
        plan.split_when_used = solved.split_when_used
        plan.doubt = solved.doubt
        return plan
