"""Turn a `Setup` into a `Plan`, with no process group.

`plan_builder` makes the decisions. This module refuses what cannot be trained, finds out what the optimizer needs, and
adds warnings of how the run will differ from one device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from colo.engine.plan_builder import PlanBuilder
from colo.engine.plan_requests import PlanInputs
from colo.engine.setup import Setup
from colo.errors import ColoError
from colo.parallel.weights.inventory import Inventory
from colo.planner import LocalCluster, Plan
from colo.planner.capture.aliasing import shared_memory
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
    """As `make_plan`, for a model that is already reparameterized."""
    if not any(entry.trainable for entry in inventory.weights.values()):
        raise ColoError("The model has no weight with requires_grad=True, so there is nothing to train.")
    if setup.recompute and not find_blocks(model):
        raise ColoError(
            "train.recompute works on the members of an nn.ModuleList or nn.Sequential, and this model has none."
        )
    probe = _probe(optimizer, inventory)
    elementwise = Elementwise(optimizer, probe, inventory.trained_shapes())
    inputs = PlanInputs(
        setup=setup,
        inventory=inventory,
        batch=batch,
        cluster=(setup.cluster or LocalCluster()).profile(setup.mesh.size, setup.device_type),
        optimizer_tensors=_state_tensors(probe),
        whole_weights=not elementwise.within_weights,
    )
    plan = PlanBuilder(model, inputs).build(predict)

    plan.elementwise = elementwise.across_weights
    plan.differences += elementwise.differences(_shards_a_weight(plan), apart=bool(setup.offload or setup.pipeline))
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
            elements += entry.numel * (1 + optimizer_tensors)
    return 4 * elements


def _probe(optimizer: OptimizerFactory, inventory: Inventory) -> torch.optim.Optimizer:
    """The user's optimizer after one step on weights of one element each, since only a step creates its state."""
    weights = {}
    for entry in inventory.weights.values():
        if entry.trainable:
            weights[entry.name] = torch.zeros([1] * len(entry.shape), requires_grad=True)
    probe = optimizer(list(weights.items()))
    if not isinstance(probe, torch.optim.Optimizer):
        raise ColoError(f"The optimizer factory must return a torch.optim.Optimizer, not a {type(probe).__name__}.")
    first = next(iter(weights.values()))
    first.grad = torch.zeros_like(first)
    probe.step()
    return probe


def _state_tensors(probe: torch.optim.Optimizer) -> int:
    """How many tensors of a weight's size the optimizer keeps for each weight: 2 for Adam, 0 for plain SGD."""
    most = 0
    for state in probe.state.values():
        if isinstance(state, dict):  # an optimizer may also keep a number there, under a name
            most = max(most, sum(isinstance(value, Tensor) and key != "step" for key, value in state.items()))
    return most
