"""The object that steps and evaluates a sharded model."""

from __future__ import annotations

import gc
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from colo.comm import pool
from colo.comm.collectives import Group
from colo.comm.mesh import world_rank, world_size
from colo.engine.generation import Generation, trained_length
from colo.engine.optimizer_state import OptimizerState
from colo.engine.passes import Passes, Purpose
from colo.engine.prediction import Prediction
from colo.engine.programs import Programs
from colo.engine.rehearsal import Rehearsal
from colo.engine.remedies import remedy
from colo.engine.results import EvalResult, ResultNames, StepResult, evaluation_result
from colo.engine.setup import Setup
from colo.engine.state import State
from colo.engine.token_choice import Sampling
from colo.engine.tracing import objective_of
from colo.errors import ColoError
from colo.parallel.weights.inventory import Inventory, install
from colo.parallel.weights.weight import ShardedModel, Weight
from colo.pipeline import batches
from colo.pipeline.micro_batches import GlobalBatch, WholeBatch
from colo.planner.plan import Plan
from colo.precision.update import Updater
from colo.tensor import LocalShard
from colo.tensor.seeds import derive

logger = logging.getLogger(__name__)


class EngineInternals(NamedTuple):
    """The parts of an engine that colo's own trainer and checkpoints work with. They are no part of the public API."""

    passes: Passes
    state: State
    optimizer_state: OptimizerState
    inventory: Inventory
    sharded: ShardedModel
    updater: Updater


class Engine:
    """Trains and evaluates a model that `prepare` has spread over the ranks.

    Its methods are collective: every rank calls them in the same order. Each takes the whole global batch, the same on
    every rank.
    """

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
        example_batch: Any = None,
    ) -> None:
        self.model = model
        self.setup = setup
        self.plan = plan
        self.device = device
        self.optimizer = updater.optimizer
        self.steps = 0  # updates so far; with the seed, this fixes the dropout masks
        self.loss_scale = setup.precision.loss_scale(device)  # None unless the precision needs one
        self.aliases = inventory.aliases  # a tied weight's other names, each with its first
        self.parameter_count = sum(inventory.weights[name].numel for name in inventory.saved_weights)
        self.differences: list[str] = []  # the warnings, if any, of how this run differs from one device

        self._inventory = inventory
        self._sharded = sharded
        self._programs = programs  # None where the model's own forward runs
        self._updater = updater
        self._objective = objective_of(model, setup)
        self._shared_values = batches.SharedValues(setup.batch_dims)
        self._passes = Passes(self._objective, plan, sharded, programs, device, self.loss_scale, bool(setup.compile))
        self._result_names = ResultNames(programs)
        self._trained_length = trained_length(example_batch, plan)
        self._state = State(model, inventory, plan, sharded.weights, device)
        is_whole = plan.positions == 1 and not any(weight.spec.split_axes for weight in sharded.weights.values())
        self._optimizer_state = OptimizerState(updater, sharded.weights, is_whole=is_whole)
        self.internals = EngineInternals(self._passes, self._state, self._optimizer_state, inventory, sharded, updater)
        self._weights_in_norm = [weight for weight in sharded.weights.values() if self._counts_in_norm(weight)]
        self._pending: StepResult | None = None  # of a `backward` whose gradient is not yet applied
        self._batch_checked = self._rehearsed = False

        for difference in plan.differences:
            self._warn(difference)
        if example_batch is not None:
            self._rehearse_example(example_batch)

    def step(self, batch: Any) -> StepResult:
        """One update on a global batch. A loss or gradient that is not finite leaves the weights as they were."""
        result = self.backward(batch)
        self.update()
        return result

    def backward(self, batch: Any) -> StepResult:
        """The first half of `step`: the gradient of this batch's mean loss, in place of any earlier gradient."""
        self._require_optimizer()
        for weight in self._sharded.weights.values():
            weight.grad = None
        self._sharded.take_changes()
        with pool.in_use():
            totals, targets = self._run(batch, training=True)
            own_square = self._updater.squared_norm(self._weights_in_norm)
        names = self._result_names.beside_loss(totals) if targets else []
        # The step's only collective besides those of the passes.
        sums = self._passes.sum_over_ranks([totals.get("loss"), own_square, *map(totals.get, names)])
        loss, square = sums[:2]
        metrics = dict(zip(names, sums[2:].float(), strict=True)) if names else {}
        norm = square.sqrt()
        if self.loss_scale:
            norm = norm / self.loss_scale.value
        self._pending = StepResult(loss.float(), norm.float(), targets, metrics)
        return self._pending

    def update(self) -> None:
        """The second half of `step`: clip and apply the gradient."""
        self._require_optimizer()
        if self._pending is None:
            raise ColoError("There is no gradient to apply. Call backward(batch) before update().")
        result = self._pending
        self._pending = None

        self._sharded.take_changes()
        with torch.no_grad(), pool.in_use():
            # Both stay on the device, so that the host need not wait to learn whether to clip or skip.
            divisor = self._gradient_divisor(result.grad_norm)
            skip = ~(result.loss + result.grad_norm).isfinite()
            if self.loss_scale:
                self.loss_scale.advance(overflowed=skip)
            self._updater.step(divisor, skip)
            self._state.advance_buffers()
        self._sharded.show_changes()
        self.steps += 1

    def evaluate(self, batch: Any) -> EvalResult:
        """The loss and metrics in evaluation mode. Each row counts once, however few there are."""
        with self._evaluation_mode():
            totals, targets = self._run(batch, training=False)
        names = self._result_names.in_evaluation(totals) if targets else ["loss"]
        sums = self._passes.sum_over_ranks([totals.get(name) for name in names])
        return evaluation_result(dict(zip(names, sums.tolist(), strict=True)), targets)

    def predict(self, batch: Any) -> Any:
        """What the model returns for the global batch in evaluation mode, whole on every rank's device.

        Tensors in 16 bits are widened to fp32. Objects other than tensors, numbers and text, such as a cache, are None.
        """
        _require_same_batch(batch)
        dims = self._shared_values.dims_of(batch, may_lack_values=True)
        with self._evaluation_mode():
            return Prediction(self._objective, self.plan, self._passes, self.device, self._seed).run(batch, dims)

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_k: int | None = None,
        seed: int | None = None,
        stop_token_ids: int | Sequence[int] | None = None,
        pad_token_id: int | None = None,
    ) -> Tensor:
        """Continue the prompts [rows, length], which may be padded on either side. The ids come back on the CPU.

        As from Hugging Face's `generate`, a row holds ``input_ids`` as given, or an encoder-decoder's start token, and
        then its new tokens. It is padded after its stop token. Stop and padding tokens default to the model's own.
        A ``temperature`` of 0 is greedy. Samples follow from ``seed``, or else from the run's seed and step.
        """
        _require_same_batch((input_ids, attention_mask))
        sampling = Sampling(temperature, top_k, derive(*self._seed) if seed is None else seed)
        generation = Generation(self.model, self.plan, self._passes, self._seed, self._trained_length)
        with self._evaluation_mode():
            return generation.run(input_ids, attention_mask, max_new_tokens, sampling, stop_token_ids, pad_token_id)

    def save(self, folder: str | Path, state: Mapping[str, Any] | None = None, *, keep: int | None = None) -> Path:
        """Write a checkpoint, as the trainer does, to ``folder``/checkpoints/step-N. Returns that path.

        It has the weights, the optimizer's state, the step and rank 0's ``state``, which must be what JSON can hold.
        With ``keep``, only so many checkpoints stay.
        """
        from colo.checkpoint import own_loop  # checkpoints are built on the engine

        return own_loop.save(self, Path(folder).expanduser().absolute(), dict(state or {}), keep)

    def load(self, folder: str | Path) -> dict[str, Any]:
        """Restore a checkpoint of any layout, or the newest whole one in a folder. Returns its ``state``."""
        from colo.checkpoint import own_loop

        self._pending = None
        return own_loop.load(self, Path(folder).expanduser().absolute())

    def state_dict(self) -> dict[str, Tensor]:
        """Whole fp32 tensors on the CPU. For a model that does not fit there, use `full_tensors`."""
        tensors = dict(self.full_tensors())
        for alias, name in self.aliases.items():
            if name in tensors:
                tensors[alias] = tensors[name]
        return tensors

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Set every weight and saved buffer from whole tensors. Each rank keeps its share."""
        self._sharded.take_changes()
        self._state.load(tensors)

    def full_tensors(self, fold: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Each weight and saved buffer once, one at a time. ``fold`` gives derived weights in place of their parts."""
        self._sharded.take_changes()
        pool.release_gaps()
        return self._state.full_tensors(fold)

    def full_gradients(self) -> Iterator[tuple[str, Tensor | None]]:
        """Between `backward` and `update`: each weight's whole gradient, before clipping."""
        scale = self.loss_scale.value.item() if self.loss_scale else 1.0
        for name, gradient in self._state.full_gradients():
            if gradient is not None:
                gradient.div_(scale)
            yield name, gradient

    def shards(self) -> dict[str, LocalShard]:
        """This rank's share of the weights and saved buffers."""
        self._sharded.take_changes()
        pool.release_gaps()
        return self._state.shards()

    def optimizer_shards(
        self, saved: Mapping[tuple[str, str], tuple[tuple[int, ...], torch.dtype]] | None = None
    ) -> dict[tuple[str, str], LocalShard]:
        """This rank's optimizer state by weight and key. ``saved`` first makes room for these shapes and dtypes."""
        if saved is not None:
            self._optimizer_state.make_room(saved)
        return self._optimizer_state.shards()

    def timeline(self) -> dict[str, Any] | None:
        """Under a pipeline, the latest step's passes on each rank and its measured bubble."""
        return self._passes.timeline.gather() if self._passes.timeline else None

    def peak_flops(self) -> float | None:
        """The matrix-product rate of the whole mesh, by the cluster profile."""
        return self.plan.peak_flops

    def close(self) -> None:
        """Free the weights and optimizer state. The model is left on the meta device."""
        for entry in self._inventory.weights.values():
            install(self.model, entry, nn.Parameter(torch.empty(entry.shape, device="meta"), entry.trainable))
        if self.optimizer is not None:
            self.optimizer.state.clear()
            for group in self.optimizer.param_groups:
                group["params"].clear()
        while self._sharded.weights:
            self._sharded.weights.popitem()[1].free()
        gc.collect()
        pool.release_gaps()

    @property
    def _seed(self) -> tuple[int, int]:
        return self.setup.seed, self.steps

    @contextmanager
    def _evaluation_mode(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        self._state.agree_on_buffers()
        self._sharded.take_changes()
        self.model.eval()
        try:
            with pool.in_use(), torch.inference_mode(False):
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def _require_optimizer(self) -> None:
        if self.optimizer is None:
            raise ColoError("This engine was prepared without an optimizer, so it cannot train. Give prepare one.")

    def _gradient_divisor(self, norm: Tensor) -> Tensor | None:
        """What the gradient is divided by, to clip it and to undo the loss scale. None if there is neither."""
        divisor = None
        if self.setup.clip_norm is not None:
            divisor = ((norm + 1e-6) / self.setup.clip_norm).clamp(min=1.0)  # as torch's clip_grad_norm_
        if self.loss_scale is None:
            return divisor
        return self.loss_scale.value if divisor is None else self.loss_scale.value * divisor

    def _run(self, batch: Any, training: bool) -> tuple[dict[str, Tensor], int]:
        """This rank's share of the loss and metrics, and the batch's number of targets."""
        # The trainer passes a GlobalBatch, which builds only the rows that are asked for.
        if not isinstance(batch, GlobalBatch):
            if not self._batch_checked:
                _require_same_batch(batch)
                self._batch_checked = True
            batch = self._objective.counted(batch, self._shared_values)
            if training and not self._rehearsed and batch.counts.any():
                self._rehearse(batch)
                self._rehearsed = True
        targets = batch.counts.sum().item()
        if not targets:
            return {}, 0
        split = self._passes.split_batch(batch.counts, training)
        purpose = Purpose.TRAINING if training else Purpose.EVALUATION
        return self._passes.run(batch, split, purpose, self._seed), targets

    def _rehearse_example(self, example: Any) -> None:
        """An example may be there only for its shapes. The first real batch is then rehearsed instead."""
        self._shared_values.dims_of(example)
        tensors = batches.tensors_in(example)
        if any(tensor.is_meta for tensor in tensors) or not _same_on_all_ranks(example):
            return
        is_blank = all(tensor.eq(tensor.flatten()[:1]).all() for tensor in tensors if tensor.numel())
        batch = self._objective.counted(example, self._shared_values)
        if batch.counts.any() and not is_blank:
            self._rehearse(batch)
            self._rehearsed = len(batch.counts) > 1

    def _rehearse(self, batch: WholeBatch) -> None:
        findings = Rehearsal(self._objective, self.setup, self.plan, self._sharded, self._passes).run(batch)
        if findings is None:
            return
        warning = remedy(findings, len(batch.counts), self.setup, self.plan, self._programs)
        if warning:
            self._warn(warning)

    def _warn(self, difference: str) -> None:
        logger.warning("%s", difference)
        self.differences.append(difference)

    def _counts_in_norm(self, weight: Weight) -> bool:
        """Whether this rank adds the weight's gradient to the global norm.

        A replicated shard must count once. The replica is picked by a hash of the name, to spread the work.
        """
        mesh = self.plan.stage_mesh
        replicas = mesh.peers(set(mesh.active_axes) - set(weight.spec.split_axes))
        chosen = replicas[derive(weight.name) % len(replicas)]
        # Several stages of a pipeline may hold a tied weight. The first of them counts it.
        position = world_rank() // mesh.size
        return chosen == world_rank() and position == self.plan.holders(weight.name)[0]


def _require_same_batch(batch: Any) -> None:
    if not _same_on_all_ranks(batch):
        raise ColoError(
            "The ranks were given different batches. Pass the whole global batch on every rank, with no "
            "DistributedSampler: the engine divides the rows."
        )


def _same_on_all_ranks(batch: Any) -> bool:
    """Collective: compare a checksum of the batch's tensors."""
    if world_size() == 1:
        return True
    digest = 0
    for tensor in batches.tensors_in(batch):
        content = tensor.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8)
        digest = zlib.crc32(content.numpy().tobytes(), digest)
    return not Group.world().differs(torch.tensor(digest))
