"""The transforms that turn a model into an `Engine`, in their order."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from colo.comm.joining import join_ranks
from colo.comm.mesh import world_size
from colo.comm.peers import Peers
from colo.engine.engine import Engine
from colo.engine.planning import plan_for
from colo.engine.programs import Programs
from colo.engine.setup import Setup
from colo.engine.starting_weights import starting_values
from colo.engine.trained_weights import fit_optimizer, settle_weights
from colo.errors import ColoError
from colo.parallel import FSDP, blocks
from colo.parallel.fsdp import FullyShardedModel
from colo.parallel.lowering.emit import Runtime
from colo.parallel.managed import ManagedModel
from colo.parallel.recomputation import recompute
from colo.parallel.updates.muon import MuonUpdater
from colo.parallel.updates.whole_weights import WholeWeightUpdater
from colo.parallel.weights.weight import Weight
from colo.pipeline import host_values, transport
from colo.planner.plan import Plan
from colo.precision.average import WeightAverage
from colo.precision.stores import Memory
from colo.precision.update import OptimizerFactory, Updater
from colo.tensor.modules import find_blocks

logger = logging.getLogger(__name__)


def prepare(
    model: nn.Module,
    optimizer: OptimizerFactory | None,
    setup: Setup | None = None,
    *,
    example_batch: Any = None,
    weights: Callable[[str], Tensor] | None = None,
    plan: Plan | None = None,
    **settings: Any,
) -> Engine:
    """Spread ``model`` over the ranks, in place. Call it on every rank.

    ``optimizer`` is called with the final trainable parameters as ``(name, tensor)`` pairs. ``settings`` are fields of
    `Setup`. The planner and pipelines need ``example_batch``, a global batch of the largest size. For a model on the
    meta device, ``weights(name)`` gives each whole tensor.

    With no ``optimizer`` the engine only evaluates: the model is frozen, and put in evaluation mode.
    """
    device = join_ranks(settings.get("device", setup.device if setup else "auto"))
    setup = _complete_setup(setup, settings, has_example=example_batch is not None)
    if setup.compile == "auto":
        raise ColoError("compile='auto' goes by a run's length, which only the trainer knows. Use True or False.")

    # 1. Settle which weights there are and which train, and plan. One rank plans, since the solver has a time limit.
    inventory = settle_weights(model, setup, trains=optimizer is not None)
    if optimizer is not None:
        optimizer = fit_optimizer(optimizer, model, inventory)
    if plan is None:
        plan = Peers().on_first(
            functools.partial(plan_for, model, inventory, optimizer, setup, example_batch), keep_error_class=True
        )
    setup = setup.as_planned(plan)

    # 2. Replace each weight by this rank's shard of it, in the precision's dtype.
    values = starting_values(model, inventory, weights, setup.seed, device)
    memory = setup.offload.open(device) if setup.offload else Memory(device)
    sharded: ManagedModel | FullyShardedModel
    if isinstance(setup.parallel, FSDP) and setup.mesh.size > 1:
        sharded = FullyShardedModel(model, inventory, plan, values.share, setup.precision, device)
    else:
        sharded = ManagedModel(model, inventory, plan, values.share, setup.precision, memory, device, setup.parallel)
    values.note_origins(sharded.weights)

    # 3. Decide what runs: the plan's lowered graphs, or the model's own forward.
    programs = None
    if plan.program and isinstance(sharded, ManagedModel):
        narrow_dtype = setup.precision.dtype if setup.precision.is_native(device.type) else None
        runtime = Runtime(model, inventory, device, narrow_dtype, sharded.fetcher, sharded.operand)
        programs = Programs(model, inventory, plan, setup, runtime)
    else:
        _transform_blocks(model, sharded, plan, setup, device)

    # 4. Build the optimizer last, on the final shards.
    trained = [weight for weight in sharded.weights.values() if weight.trainable]
    updater = _make_updater(trained, optimizer, memory, plan, device)
    if setup.ema and optimizer is not None:
        updater.average = WeightAverage(trained, setup.ema, memory)
    if setup.pipeline and device.type != "cpu":
        transport.connect(setup.mesh, device)
    if setup.precision.is_emulated(device.type):
        logger.info("This device has no bf16 instructions: weights are stored in bf16, and multiplied in fp32.")
    return Engine(model, inventory, setup, plan, sharded, programs, updater, device, example_batch)


def _complete_setup(setup: Setup | None, settings: dict[str, Any], has_example: bool) -> Setup:
    """With no `Setup`, all ranks form one axis. The planner needs an example, so without one the strategy is DDP."""
    if setup is None:
        setup = Setup(mesh=world_size(), parallel="auto" if has_example else "ddp")  # type: ignore[arg-type]
    setup = dataclasses.replace(setup, **settings)
    if setup.mesh.size != world_size():
        raise ColoError(
            f"mesh={setup.mesh} needs {setup.mesh.size} ranks, but {world_size()} are running. "
            f"Start {setup.mesh.size} with torchrun, or use mesh={world_size()}."
        )
    return setup


def _make_updater(
    trained: list[Weight], optimizer: OptimizerFactory | None, memory: Memory, plan: Plan, device: torch.device
) -> Updater:
    if optimizer is not None and plan.optimizer.matrix_flops:
        return MuonUpdater(trained, optimizer, memory, plan, device)
    if optimizer is not None and plan.optimizer.needs_whole_weights:
        return WholeWeightUpdater(trained, optimizer, memory, plan, device)
    return Updater(trained, optimizer, memory, plan.optimizer.takes_a_few_weights)


def _transform_blocks(
    model: nn.Module, sharded: ManagedModel | FullyShardedModel, plan: Plan, setup: Setup, device: torch.device
) -> None:
    """For a model whose own forward runs. Each transform wraps those before it."""
    layers = find_blocks(model)
    compiled = {}
    if setup.compile:
        compiled = layers or {"": model}
    for block in compiled.values():
        blocks.compile_block(block)
    sharded.give_plain_weights(compiled)
    for path in plan.recomputed:
        recompute(layers[path], path)
    if device.type == "cuda":
        for block in (compiled or layers).values():
            host_values.exempt(block)
