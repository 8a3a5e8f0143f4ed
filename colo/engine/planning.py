"""Turn a `Setup` into a `Plan`, with no process group.

`layout_choice` and `plan_builder` decide. This module asks `optimizer_probe` what the optimizer needs, refuses what
cannot be trained, and adds warnings of how the run will differ from one device.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import nn

from colo.comm.mesh import AutoMesh
from colo.engine import layout_choice, plan_cache
from colo.engine.graphs import Graphs
from colo.engine.optimizer_probe import OptimizerProbe
from colo.engine.plan_builder import DoesNotFit, PlanBuilder
from colo.engine.plan_requests import PlanInputs
from colo.engine.setup import Setup
from colo.engine.trained_weights import fit_optimizer, settle_weights
from colo.errors import ColoError
from colo.parallel.weights.inventory import Inventory
from colo.planner import LocalCluster, Plan
from colo.planner.capture.aliasing import shared_memory
from colo.planner.cost.optimizer import OptimizerNeeds
from colo.precision.update import OptimizerFactory
from colo.tensor import Shard
from colo.tensor.modules import find_blocks


def make_plan(
    model: nn.Module, optimizer: OptimizerFactory | None, setup: Setup, example_batch: Any, predict: bool = False
) -> Plan:
    """Plan for ranks that will build this model again. ``model`` is reparameterized and frozen, so drop it afterwards.

    With no ``optimizer``, the plan is for evaluation alone. With ``predict``, strategies that need no graph are priced
    too, and the usual ones are compared.
    """
    return make_or_recall_plan(model, optimizer, setup, example_batch, predict, identity=None)


def make_or_recall_plan(
    model: nn.Module, optimizer: OptimizerFactory | None, setup: Setup, batch: Any, predict: bool, identity: str | None
) -> Plan:
    """As `make_plan`. An ``identity`` stands for all that the model and its objective do, and turns the cache on."""
    inventory = settle_weights(model, setup, trains=optimizer is not None)
    if optimizer is not None:
        optimizer = fit_optimizer(optimizer, model, inventory)
    return plan_for(model, inventory, optimizer, setup, batch, predict, identity)


def plan_for(
    model: nn.Module,
    inventory: Inventory,
    optimizer: OptimizerFactory | None,
    setup: Setup,
    batch: Any,
    predict: bool = False,
    identity: str | None = None,
) -> Plan:
    """As `make_plan`, once `settle_weights` and `fit_optimizer` have run."""
    if setup.recomputes and not find_blocks(model):
        raise ColoError(
            "train.recompute works on the members of an nn.ModuleList or nn.Sequential, and this model has none."
        )
    probe = None
    if optimizer is not None:
        with torch.random.fork_rng([]):  # only one rank plans, and an optimizer may draw random numbers
            probe = OptimizerProbe(optimizer, inventory.trained_shapes())
    inputs = PlanInputs(
        setup=setup,
        inventory=inventory,
        batch=batch,
        cluster=(setup.cluster or LocalCluster()).profile(setup.mesh.size, setup.device_type),
        optimizer_tensors=probe.state_tensors if probe else 0,
        optimizer=probe.needs(averages=setup.ema is not None) if probe else OptimizerNeeds(),
        whole_weights=probe is not None and not probe.verdict.may_be_divided,
        blocks=len(find_blocks(model)),
        identity=identity,
    )
    graphs = Graphs(model, inputs)
    key = None if setup.parallel.plan else plan_cache.key_of(graphs.cache_key, _settings_of(inputs), predict)
    plan = plan_cache.remembered(key, lambda: _plan(model, inputs, graphs, predict))
    plan.cache_key, plan.model_key = key, graphs.model_key
    setup = setup.as_planned(plan)

    if probe:
        plan.differences += probe.verdict.differences(is_divided=_shards_a_weight(plan) or bool(setup.pipeline))
    plan.differences += shared_memory(model)
    if plan.program:
        for name in plan.program.graph.filled:
            plan.differences.append(
                f"The model's forward changes {name}, and its graph does not. If forward also reads it, the run "
                "differs from one device. Keep it in a buffer, or use pipeline=none with parallel=auto, ddp or zero."
            )
    if setup.offload and not predict:  # a prediction may be for another machine
        setup.offload.check(_state_bytes(plan, inputs.optimizer_tensors))
    return plan


def _plan(model: nn.Module, inputs: PlanInputs, graphs: Graphs, predict: bool) -> Plan:
    if isinstance(inputs.setup.mesh, AutoMesh):
        return layout_choice.choose(model, inputs, graphs, predict)
    try:
        plan = PlanBuilder(model, inputs, graphs).build(predict)
    except DoesNotFit as refusal:
        raise ColoError(f"{refusal} {layout_choice.devices_that_would_fit(inputs, graphs)}") from None
    # The look around takes a few seconds, which a CPU's short runs are spared.
    if predict or inputs.cluster.device != "cpu":
        plan.advice = layout_choice.advice_on(plan, inputs, graphs)
    return plan


def _settings_of(inputs: PlanInputs) -> list[Any]:
    """All that a plan depends on besides its graph."""
    of_the_graph = {"targets": None, "metrics": None, "reparam": None, "seed": 0}
    setup = dataclasses.replace(inputs.setup, **of_the_graph)  # type: ignore[arg-type]
    return [setup, inputs.cluster, inputs.optimizer_tensors, inputs.optimizer, inputs.whole_weights]


def _shards_a_weight(plan: Plan) -> bool:
    return any(isinstance(placement, Shard) for layout in plan.layouts.values() for placement in layout.stored)


def _state_bytes(plan: Plan, optimizer_tensors: int) -> int:
    """The size of all weights, gradients and optimizer state, in fp32."""
    elements = 0
    for entry in plan.entries.values():
        elements += entry.numel
        if entry.trainable:
            elements += entry.numel * (1 + plan.optimizer.state_tensors(entry.name, optimizer_tensors))
    return 4 * elements
