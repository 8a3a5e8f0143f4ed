"""Turn a `Setup` into a `Plan`, with no process group.

`plan_builder` makes the decisions. This module asks `optimizer_probe` what the optimizer needs, refuses what cannot be
trained, and adds warnings of how the run will differ from one device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from colo.engine.optimizer_probe import OptimizerProbe
from colo.engine.plan_builder import PlanBuilder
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
    inventory = settle_weights(model, setup, trains=optimizer is not None)
    if optimizer is not None:
        optimizer = fit_optimizer(optimizer, model, inventory)
    return plan_for(model, inventory, optimizer, setup, example_batch, predict)


def plan_for(
    model: nn.Module,
    inventory: Inventory,
    optimizer: OptimizerFactory | None,
    setup: Setup,
    batch: Any,
    predict: bool = False,
) -> Plan:
    """As `make_plan`, once `settle_weights` and `fit_optimizer` have run."""
    if setup.recompute and not find_blocks(model):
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
    )
    plan = PlanBuilder(model, inputs).build(predict)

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
