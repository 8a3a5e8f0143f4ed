"""`prepare` puts the transforms in order, and the `Engine` that it returns steps and evaluates."""

from __future__ import annotations

import dataclasses
import gc
import logging
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from colo import compat
from colo.errors import ColoError
from colo.kernels import attention
from colo.parallel import FSDP, blocks
from colo.parallel.fsdp import FullyShardedModel
from colo.parallel.graphs.emit import Runtime
from colo.parallel.managed import ManagedModel
from colo.parallel.weight import ShardedModel, Weight
from colo.pipeline import batches, host_values, transport
from colo.pipeline.dealing import Deal, GlobalBatch, deal
from colo.pipeline.objective import Objective
from colo.pipeline.runner import Runner, WholeModel, Work
from colo.pipeline.timeline import Timeline
from colo.planner.costs import BUCKET_MB
from colo.planner.inventory import Inventory, find_blocks, install
from colo.planner.plan import Plan
from colo.planner.timetable import Timetable
from colo.planning import make_plan, plan_for
from colo.precision.stores import Memory
from colo.precision.update import OptimizerFactory, Updater
from colo.process import join_ranks, on_first_rank
from colo.programs import Programs
from colo.setup import Setup
from colo.state import State, weight_reader
from colo.tensor import LocalShard, pool
from colo.tensor.collectives import Group
from colo.tensor.mesh import world_rank, world_size
from colo.tensor.seeds import derive
from colo.tracing import objective_of
from colo.tuning import calm_gloo_threads, keep_freed_memory, on_own_core

__all__ = ["Engine", "EvalResult", "StepResult", "make_plan", "prepare"]

logger = logging.getLogger(__name__)


class StepResult(NamedTuple):
    """The tensors are scalars on the device, equal on all ranks. Reading one waits for a GPU."""

    loss: Tensor
    grad_norm: Tensor  # before clipping
    targets: int


class EvalResult(NamedTuple):
    loss: float  # the mean over targets
    targets: int
    metrics: dict[str, float]  # sums


def prepare(
    model: nn.Module,
    optimizer: OptimizerFactory,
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
    """
    device = join_ranks(settings.get("device", setup.device if setup else "auto"))
    setup = setup or Setup(mesh=world_size(), parallel="ddp" if example_batch is None else "auto")  # type: ignore[arg-type]
    setup = dataclasses.replace(setup, **settings)
    if setup.mesh.size != world_size():
        raise ColoError(
            f"mesh={setup.mesh} needs {setup.mesh.size} ranks, but {world_size()} are running. "
            f"Start {setup.mesh.size} with torchrun, or use mesh={world_size()}."
        )
    if setup.reparam:
        setup.reparam.apply(model, seed=setup.seed)
    inventory = Inventory(model)
    plan = plan or on_first_rank(lambda: plan_for(model, inventory, optimizer, setup, example_batch))
    read = weight_reader(model, inventory, weights, setup.seed, device)
    memory = setup.offload.open(device) if setup.offload else Memory(device)
    sharded: ManagedModel | FullyShardedModel
    if isinstance(setup.parallel, FSDP) and setup.mesh.size > 1:
        sharded = FullyShardedModel(model, inventory, plan, read, setup.precision, device)
    else:
        bucket_mb = getattr(setup.parallel, "bucket_mb", BUCKET_MB)
        sharded = ManagedModel(model, inventory, plan, read, setup.precision, memory, device, bucket_mb)
    if plan.program is None:
        units = find_blocks(model) or {"": model}
        if setup.compile:
            for block in units.values():
                blocks.compile_block(block)
        sharded.give_plain_weights(units if setup.compile else {})
        for path in plan.recomputed:
            blocks.recompute(units[path])
        if device.type == "cuda":
            for block in units.values() if setup.compile else find_blocks(model).values():
                host_values.exempt(block)
    programs = None
    if plan.program and isinstance(sharded, ManagedModel):
        narrow_dtype = setup.precision.dtype if setup.precision.is_native(device.type) else None
        runtime = Runtime(model, inventory, device, narrow_dtype, sharded.fetcher, sharded.operand)
        programs = Programs(model, inventory, plan, setup, runtime)
    updater = Updater([weight for weight in sharded.weights.values() if weight.trainable], optimizer, memory)
    if setup.pipeline and device.type != "cpu":
        transport.connect(setup.mesh, device)
    if setup.precision.is_emulated(device.type):
        logger.info("This device has no bf16 instructions: weights are stored in bf16, and multiplied in fp32.")
    if device.type == "cpu":
        keep_freed_memory(not setup.offload)
        calm_gloo_threads()
    return Engine(model, inventory, setup, plan, sharded, programs, updater, device)


class Engine:
    """Made by `prepare`. Its methods are collective, and each takes the whole global batch, the same on every rank."""

    def __init__(
        self,
        model: nn.Module,
        inventory: Inventory,
        setup: Setup,
        plan: Plan,
        sharded: ShardedModel,
        programs: Programs | None,
        updater: Updater,
        device: torch.device,
    ) -> None:
        self.model, self.setup, self.plan, self.device = model, setup, plan, device
        self.optimizer = updater.optimizer
        self.steps = 0  # updates so far; with the seed, this fixes the dropout masks
        self.loss_scale = setup.precision.loss_scale(device)  # None unless the precision needs one
        self.aliases = inventory.aliases
        self.parameter_count = sum(entry.numel for entry in inventory.weights.values())
        self._inventory, self._sharded, self._programs, self._updater = inventory, sharded, programs, updater
        self._objective: Objective = objective_of(model, setup)
        self._state = State(model, inventory, plan, sharded.weights, device)
        self._counted = [weight for weight in sharded.weights.values() if self._counts_in_norm(weight)]
        self._timeline: Timeline | None = None
        self._result: StepResult | None = None
        self._batch_checked = self._has_run = False
        self._pool = pool.reserve() if device.type == "cpu" and not setup.offload else None

    def step(self, batch: Any) -> StepResult:
        """One update on a global batch. A loss or gradient that is not finite leaves the weights as they were."""
        result = self.backward(batch)
        self.update()
        return result

    def backward(self, batch: Any) -> StepResult:
        """The first half of `step`: the gradient of this batch's mean loss, in place of any earlier gradient."""
        for weight in self._sharded.weights.values():
            weight.grad = None
        with self._tuned():
            totals, targets = self._run(batch, training=True)
            loss, square = self._sum([totals.get("loss"), self._updater.squared_norm(self._counted)])
        norm = square.sqrt() / self.loss_scale.value if self.loss_scale else square.sqrt()
        self._result = StepResult(loss.float(), norm.float(), targets)
        return self._result

    def update(self) -> None:
        """The second half of `step`: clip and apply the gradient."""
        if self._result is None:
            raise ColoError("There is no gradient to apply. Call backward(batch) before update().")
        (loss, norm, _), self._result, limit = self._result, None, self.setup.clip_norm
        with torch.no_grad(), self._tuned():
            divisor = None if limit is None else ((norm + 1e-6) / limit).clamp(min=1.0)
            skip = ~(loss + norm).isfinite()
            if self.loss_scale:
                divisor = self.loss_scale.value if divisor is None else self.loss_scale.value * divisor
                self.loss_scale.advance(overflowed=skip)
            self._updater.step(divisor, skip)
            self._state.advance_buffers()
        self.steps += 1

    def evaluate(self, batch: Any) -> EvalResult:
        """The loss and metrics in evaluation mode. Each row counts once, however few there are."""
        modes = {module: module.training for module in self.model.modules()}
        self._state.agree_on_buffers()
        self.model.eval()
        try:
            with self._tuned(), torch.inference_mode(False):
                totals, targets = self._run(batch, training=False)
        finally:
            for module, mode in modes.items():
                module.training = mode
        names = list(totals) or (self._programs.output_names if self._programs and targets else ["loss"])
        sums = dict(zip(names, self._sum([totals.get(name) for name in names]).tolist(), strict=True))
        return EvalResult(sums.pop("loss"), targets, sums)

    def state_dict(self) -> dict[str, Tensor]:
        """Whole fp32 tensors on the CPU. For a model that does not fit there, use `full_tensors`."""
        tensors = dict(self.full_tensors())
        return tensors | {alias: tensors[name] for alias, name in self.aliases.items() if name in tensors}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        self._state.load(tensors)

    def full_tensors(self, fold: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Each weight and saved buffer once, one at a time. ``fold`` gives derived weights in place of their parts."""
        self._make_room()
        return self._state.full_tensors(fold)

    def full_gradients(self) -> Iterator[tuple[str, Tensor | None]]:
        """Between `backward` and `update`: each weight's whole gradient, before clipping."""
        scale = self.loss_scale.value.item() if self.loss_scale else 1.0
        return ((name, grad if grad is None else grad.div_(scale)) for name, grad in self._state.full_gradients())

    def shards(self) -> dict[str, LocalShard]:
        """This rank's share of the weights and saved buffers."""
        self._make_room()
        return self._state.shards()

    def optimizer_shards(
        self, saved: Mapping[tuple[str, str], tuple[tuple[int, ...], torch.dtype]] | None = None
    ) -> dict[tuple[str, str], LocalShard]:
        """This rank's optimizer state by weight and key. ``saved`` first makes room for these shapes and dtypes."""
        return self._state.optimizer_shards(self._updater, saved)

    def _own_rows(self, rows: int, training: bool) -> list[range]:
        """The runs of a global batch that this rank will read, if each of its micro-batches has targets."""
        dealt = self._deal(np.ones(rows), training)
        runs = [micro.rows if micro.share else range(0) for micro in dealt.mine]
        return [self._programs.own_part(run) for run in runs] if self._programs else runs

    def timeline(self) -> dict[str, Any] | None:
        """Under a pipeline, the latest step's passes on each rank and its measured bubble."""
        return self._timeline.gather() if self._timeline else None

    def peak_flops(self) -> float | None:
        """The matrix-product rate of the whole mesh, by the cluster profile."""
        return self.plan.peak_flops

    def close(self) -> None:
        """Free the weights and optimizer state. The model is left on the meta device."""
        for entry in self._inventory.weights.values():
            install(self.model, entry, nn.Parameter(torch.empty(entry.shape, device="meta"), entry.trainable))
        self.optimizer.state.clear()
        for group in self.optimizer.param_groups:
            group["params"].clear()
        while self._sharded.weights:
            self._sharded.weights.popitem()[1].free()
        gc.collect()
        self._make_room()
        self._pool = None
        keep_freed_memory(False)

    @contextmanager
    def _tuned(self) -> Iterator[None]:
        # What the first pass starts, such as a compiler's workers, would inherit its one core for good.
        pins, self._has_run = self._has_run and self.device.type == "cpu", True
        with ExitStack() as stack:
            stack.enter_context(pool.in_use(self._pool))
            if pins:
                stack.enter_context(on_own_core())
            if self.device.type == "cuda":
                stack.enter_context(compat.exact_convolutions())
                stack.enter_context(attention.in_model_code())
            yield

    def _make_room(self) -> None:
        """The copies that saving makes need not come on top of a step's memory."""
        if self._pool:
            self._pool.release_gaps()

    def _deal(self, counts: np.ndarray, training: bool) -> Deal:
        plan = self.plan
        exact_count = bool(self.setup.pipeline and training)
        return deal(counts, plan.data_ranks, world_rank() % plan.data_ranks, plan.micro_batches, exact_count)

    def _run(self, batch: Any, training: bool) -> tuple[dict[str, Tensor], int]:
        plan, pipeline = self.plan, self.setup.pipeline
        if not isinstance(batch, GlobalBatch):
            self._check_same_batch(batch)
            batch = self._objective.counted(batch)
        if not (targets := batch.counts.sum().item()):
            return {}, 0
        dealt = self._deal(batch.counts, training)
        found = self._programs.stages_for(batch, dealt, with_metrics=not training) if self._programs else None
        if found is None:
            whole = WholeModel(self._objective, self.device, not training, plan.stage_mesh.size // plan.data_ranks)
            found = [(batch.take(micro.rows), {0: whole}) for micro in dealt.mine]
        work = []
        for number, (micro, (inputs, stages)) in enumerate(zip(dealt.mine, found, strict=True)):
            seed = derive(self.setup.seed, self.steps, world_rank() % plan.data_ranks, number)
            work.append(Work(inputs, micro.share, seed, stages, self.model))
        if not training:
            timetable = Timetable.forward_only(plan.positions, plan.stage_count, len(work))
        else:
            timetable = plan.timetable or Timetable.accumulation(len(work))
        scale = self.loss_scale.value if self.loss_scale else None
        runner = Runner(self._sharded, plan.mesh, timetable, work, self.device, scale)
        if pipeline and training:
            self._timeline = runner.timeline
        # The caller's generator may be what draws the batches, which must stay the same on all ranks.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            return runner.run(training), targets

    def _check_same_batch(self, batch: Any) -> None:
        if self._batch_checked or world_size() == 1:
            return
        tensors = [tensor.detach().cpu().reshape(-1) for tensor in batches.tensors_in(batch)]
        digest = zlib.crc32(b"".join(tensor.contiguous().view(torch.uint8).numpy().tobytes() for tensor in tensors))
        if Group.world().differs(torch.tensor(digest)):
            raise ColoError(
                "The ranks were given different batches. Pass the whole global batch on every rank, with no "
                "DistributedSampler: the engine deals out the rows."
            )
        self._batch_checked = True

    def _counts_in_norm(self, weight: Weight) -> bool:
        """Of the ranks that hold the same elements one counts them, and different ones for different weights."""
        mesh, position = self.plan.stage_mesh, world_rank() // self.plan.stage_mesh.size
        replicas = mesh.peers(set(mesh.active_axes) - set(weight.spec.split_axes))
        chosen = replicas[derive(weight.name) % len(replicas)]
        return chosen == world_rank() and position == self.plan.holders(weight.name)[0]

    def _sum(self, terms: list[Tensor | None]) -> Tensor:
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        mine = torch.stack([zero if term is None else term.to(self.device, non_blocking=True) for term in terms])
        return Group.world().all_reduce([mine]).wait()[0]
