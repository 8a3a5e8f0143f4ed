"""Turn a `Setup` into a `Plan`, with no process group."""

from __future__ import annotations

import dataclasses
import functools
import math
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from colo.engine.setup import Setup
from colo.engine.tracing import batch_signature, graph_of
from colo.errors import ColoError
from colo.parallel import DDP, FSDP, Auto, TensorParallel, Zero
from colo.parallel.strategies import Parallel
from colo.parallel.weights.inventory import Inventory
from colo.pipeline import batches
from colo.pipeline.timetable import Timetable
from colo.planner import LocalCluster, Plan, Pricing, plan_file
from colo.planner.capture import rewrites
from colo.planner.capture.aliasing import shared_memory
from colo.planner.cost.pricing import BUCKET_MB
from colo.planner.explain import size_text
from colo.planner.graph import CaptureError, Graph, Sizes
from colo.planner.layouts import WeightLayout
from colo.planner.program import positions_of
from colo.planner.search.accounts import Estimate
from colo.planner.search.solver import Request, Solved, solve
from colo.precision.elementwise import Elementwise
from colo.precision.update import OptimizerFactory
from colo.tensor import Shard
from colo.tensor.modules import find_blocks


def make_plan(
    model: nn.Module, optimizer: OptimizerFactory, setup: Setup, example_batch: Any, predict: bool = False
) -> Plan:
    """Plan for ranks that will build this model again. ``model`` is reparameterized, so drop it afterwards.

    With ``predict``, strategies that need no graph are priced too, and the usual ones are compared.
    """
    if setup.reparam:
        setup.reparam.apply(model, seed=setup.seed)
    return plan_for(model, Inventory(model), optimizer, setup, example_batch, predict)


def plan_for(
    model: nn.Module, inventory: Inventory, optimizer: OptimizerFactory, setup: Setup, batch: Any, predict: bool = False
) -> Plan:
    if not any(entry.trainable for entry in inventory.weights.values()):
        raise ColoError("The model has no weight with requires_grad=True, so there is nothing to train.")
    if setup.recompute and not find_blocks(model):
        raise ColoError(
            "train.recompute works on the members of an nn.ModuleList or nn.Sequential, and this model has none."
        )
    probe = _probe(optimizer, inventory)
    elementwise = Elementwise(optimizer, probe, inventory.trained_shapes())
    plan = _Planner(model, inventory, setup, batch, _state_tensors(probe), not elementwise.within_weights).plan(predict)
    plan.elementwise = elementwise.across_weights
    sharded = any(isinstance(at, Shard) for layout in plan.layouts.values() for at in layout.stored)
    plan.differences += elementwise.differences(sharded, apart=bool(setup.offload or setup.pipeline))
    plan.differences += shared_memory(model)
    for name in plan.program.graph.filled if plan.program else ():
        plan.differences.append(
            f"The model's forward changes {name}, and its graph does not. If forward also reads it, the run differs "
            "from one device. Keep it in a buffer, or use pipeline=none with parallel=auto, ddp or zero."
        )
    if setup.offload and not predict:
        trained = sum(entry.numel for entry in plan.entries.values() if entry.trainable)
        setup.offload.check(
            4 * (sum(entry.numel for entry in plan.entries.values()) + trained * (1 + _state_tensors(probe)))
        )
    return plan


class _Planner:
    def __init__(
        self, model: nn.Module, inventory: Inventory, setup: Setup, batch: Any, state_tensors: int, whole_weights: bool
    ) -> None:
        """``whole_weights`` keeps `auto` from splitting a weight, for an optimizer that looks at all of one."""
        self._whole_weights = whole_weights
        self._model, self._inventory, self._setup, self._batch = model, inventory, setup, batch
        self._mesh, self._state_tensors = setup.stage_mesh, state_tensors
        self._cluster = (setup.cluster or LocalCluster()).profile(setup.mesh.size, setup.device_type)
        # The allocator, the libraries and the collectives' buffers need some of a GPU too.
        self._budget = 2**30 * (setup.parallel.memory_gb or self._cluster.memory_gb * 0.9)
        self._saved = None
        if path := getattr(setup.parallel, "plan", None):
            stages = setup.pipeline.stages(setup.mesh.shape[0]) if setup.pipeline else 1
            self._saved = plan_file.read(path, setup.mesh, self._mesh, stages, inventory.weights)

    def plan(self, predict: bool) -> Plan:
        setup, parallel = self._setup, self._setup.parallel
        if self._saved and self._saved.parallel not in ("auto", "tp"):
            parallel = {kind.name: kind for kind in (DDP, Zero, FSDP)}[self._saved.parallel]()
            dataclasses.replace(setup, parallel=parallel)  # refuses what the saved strategy cannot be combined with
        needs_graph = isinstance(parallel, Auto) or setup.pipeline is not None
        if not (needs_graph or predict or setup.parallel.memory_gb):
            return self._eager(parallel)
        if self._batch is None:
            raise ColoError(
                "The planner and pipelines trace the model. Pass example_batch=<a global batch> to prepare."
            )
        try:
            solved = self._solve(parallel)
            if (filled := solved.program.graph.filled) and self._can_fall_back(parallel):
                raise CaptureError(f"its forward changes {filled[0]}, which a graph would freeze")
        except CaptureError as reason:
            return self._without_graph(parallel, reason)
        if solved.estimate.memory_bytes > self._budget and (
            isinstance(parallel, Auto) or (setup.parallel.memory_gb and not predict)
        ):
            least = solved.estimate.memory_bytes / 2**30
            unit = 10.0 ** (math.floor(math.log10(least)) - 2)
            raise ColoError(
                f"No parallel={parallel.name} plan on mesh={setup.mesh} fits in {size_text(self._budget)} a device. "
                f"The least that would fit is parallel.memory_gb={math.ceil(least * 1.0001 / unit) * unit:g}. "
                "Raise it, or use more ranks, shorter rows, precision=bf16, reparam=lora or offload."
            )
        plan = self._from_solved(parallel, solved) if needs_graph else self._eager(parallel, solved)
        if predict:
            others = (other for other in (DDP(), Zero(), TensorParallel()) if other.name != parallel.name)
            plan.alternatives = {other.name: self._alternative(other) for other in others}
        return plan

    def _alternative(self, parallel: Parallel) -> Estimate | str:
        if isinstance(parallel, TensorParallel) and self._mesh.shape[-1] == 1:
            return "the last axis has one rank"
        self._saved = None
        return self._solve(parallel).estimate

    @functools.cached_property
    def _graph(self) -> Graph:
        return graph_of(self._model, self._inventory, self._setup, self._batch, with_metrics=False)

    @functools.cached_property
    def _fused_graph(self) -> Graph:
        return rewrites.fuse(pickle.loads(pickle.dumps(self._graph)))

    def _solve(self, parallel: Parallel) -> Solved:
        setup, saved, solves = self._setup, self._saved, isinstance(parallel, Auto)
        graph = self._fused_graph if solves or setup.pipeline else self._graph
        recomputed: Callable[[str], bool] | None = None
        if setup.recompute or saved or not solves:
            recomputed = lambda name: setup.recompute or bool(saved and name in saved.recomputed)  # noqa: E731
        request = Request(
            entries=self._inventory.weights,
            pricing=self._pricing(graph.example),
            timetables=self._timetables(solves),
            budget_bytes=self._budget,
            time_limit_s=getattr(setup.parallel, "time_limit_s", 60.0),
            replicas=not solves,
            tensor_parallel=isinstance(parallel, TensorParallel) and not saved,
            exact_frozen=not self._inventory.derived,
            cuts=saved.cuts if saved else setup.pipeline and setup.pipeline.cuts,  # type: ignore[arg-type]
            recomputed=recomputed,
            layouts=self._pinned_layouts(parallel),
            strategies=saved.strategies if saved else {},
        )
        return solve(graph, request)

    def _pinned_layouts(self, parallel: Parallel) -> dict[str, WeightLayout]:
        """The weight layouts that the solver may not change."""
        if self._saved:
            return self._saved.layouts
        if parallel.name == "auto" and self._whole_weights:
            return self._layouts(DDP())
        if isinstance(parallel, Auto):
            return {}
        return self._layouts(parallel)

    def _can_fall_back(self, parallel: Parallel) -> bool:
        return parallel.name == "auto" and not self._setup.pipeline and not self._saved

    def _pricing(self, sizes: Sizes) -> Pricing:
        setup = self._setup
        offloaded = setup.offload is not None and (setup.offload.name == "disk" or self._cluster.device != "cpu")
        bucket = 2**20 * getattr(setup.parallel, "bucket_mb", BUCKET_MB)
        return Pricing(self._mesh, self._cluster, sizes, setup.precision, False, self._state_tensors, bucket, offloaded)

    def _timetables(self, solves: bool) -> list[Timetable]:
        setup, rows = self._setup, batches.batch_size(self._batch, self._setup.batch_dims)
        count = setup.micro_batches or (self._saved and self._saved.micro_batches)
        data_ranks = self._mesh.size // (self._mesh.shape[-1] if isinstance(setup.parallel, TensorParallel) else 1)
        if setup.pipeline:
            first = count or setup.pipeline.default_micro_batches(setup.mesh.shape[0], rows // data_ranks)
            make = functools.partial(setup.pipeline.timetable, setup.mesh.shape[0])
        else:
            first, make = count or 1, Timetable.accumulation  # type: ignore[assignment]
        doublings = (rows // first).bit_length() if not count and (solves or setup.parallel.memory_gb) else 1
        usable = not setup.pipeline or first % setup.mesh.shape[0] == 0
        return [make(first << n) for n in range(min(max(doublings, 1), 8) if usable else 1)]

    def _layouts(self, parallel: Parallel) -> dict[str, Any]:
        return {name: parallel.layout(entry, self._mesh) for name, entry in self._inventory.weights.items()}

    def _without_graph(self, parallel: Parallel, reason: CaptureError) -> Plan:
        setup, why = self._setup, f"The model cannot be captured: {reason}."
        if setup.pipeline or isinstance(parallel, TensorParallel) or (self._saved and isinstance(parallel, Auto)):
            wanted = (
                f"pipeline={setup.pipeline.name}"
                if setup.pipeline
                else "parallel.plan"
                if self._saved
                else "parallel=tp"
            )
            raise ColoError(f"{why} {wanted} needs its graph. Use pipeline=none with parallel=auto, ddp, zero or fsdp.")
        if isinstance(parallel, Auto):
            pricing, exact = self._pricing(Sizes({})), not self._inventory.derived
            costs = (
                pricing.weight(e, DDP().layout(e, self._mesh), 1, exact or e.trainable)
                for e in self._inventory.weights.values()
            )
            state = sum(cost.weight_bytes + cost.gradient_bytes + cost.optimizer_bytes for cost in costs)
            # Activations are unknown, so leave them half.
            is_large = state > self._budget / 2 and self._mesh.size > 1
            parallel = Zero() if is_large and not self._whole_weights else DDP()
            why += f" Falling back to parallel={parallel.name}."
        plan = self._eager(parallel)
        plan.note = why
        return plan

    def _eager(self, parallel: Parallel, solved: Solved | None = None) -> Plan:
        setup, saved = self._setup, self._saved
        chosen = solved.timetable.micro_batches if solved else saved.micro_batches if saved else 1
        return Plan(
            mesh=setup.mesh,
            stage_mesh=self._mesh,
            parallel=parallel.name,
            entries=self._inventory.weights,
            layouts=self._layouts(parallel),
            micro_batches=setup.micro_batches or chosen,
            recomputed=[
                name for name in find_blocks(self._model) if setup.recompute or (saved and name in saved.recomputed)
            ],
            cluster=self._cluster.name,
            peak_flops=setup.mesh.size * self._pricing(Sizes({})).flops_per_s / self._cluster.efficiency,
            budget_bytes=self._budget,
            estimate=solved.estimate if solved else None,
        )

    def _from_solved(self, parallel: Parallel, solved: Solved) -> Plan:
        setup, program = self._setup, solved.program
        names = [segment.name for segment in program.segments if segment.name in program.recomputed]
        return dataclasses.replace(
            self._eager(parallel, solved),
            program=program,
            layouts=self._layouts(parallel) | solved.layouts,
            recomputed=list(dict.fromkeys(names)),
            pipeline=setup.pipeline and setup.pipeline.name,  # type: ignore[arg-type]
            timetable=solved.timetable if setup.pipeline else None,
            cuts=solved.cuts,
            positions_of=positions_of(program, len(solved.timetable.rows)),
            batch_signature=batch_signature(self._batch),
            pricing=self._pricing(Sizes({})),
            fallbacks=solved.fallbacks,
            split_when_used=solved.split_when_used,
            doubt=solved.doubt,
        )


def _probe(optimizer: OptimizerFactory, inventory: Inventory) -> torch.optim.Optimizer:
    """The user's optimizer after one step on weights of one element each."""
    named = [
        (e.name, torch.zeros([1] * len(e.shape), requires_grad=True)) for e in inventory.weights.values() if e.trainable
    ]
    probe = optimizer(named)
    if not isinstance(probe, torch.optim.Optimizer):
        raise ColoError(f"The optimizer factory must return a torch.optim.Optimizer, not a {type(probe).__name__}.")
    named[0][1].grad = torch.zeros_like(named[0][1])
    probe.step()
    return probe


def _state_tensors(probe: torch.optim.Optimizer) -> int:
    states = (
        sum(isinstance(value, Tensor) and key != "step" for key, value in state.items())
        for state in probe.state.values()
        if isinstance(state, dict)  # an optimizer may also keep a number there, under a name
    )
    return max(states, default=0)
