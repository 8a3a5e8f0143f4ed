"""Try the model on a few rows before it trains, to find out whether this layout can match one device.

The trials run on the engine itself, so they need no device that could hold the whole model, and they leave no trace.

1. One real micro-batch goes forward and backward. What would fail in the first step is thus refused at the start.
2. If the layout cuts the batch, two of its pieces run apart and together. For a mean over independent rows, the two
   ways give the same loss, gradients and buffers. Class weights, in-batch negatives and batch norm do not.
3. If the loss has class weights that these pieces did not show, they run again with other labels.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from colo import compat
from colo.comm.collectives import Group
from colo.engine import comparison, labels
from colo.engine.passes import Passes, Purpose, not_compiled
from colo.engine.setup import Setup
from colo.engine.watcher import Watcher
from colo.errors import ColoError, place_in_own_code
from colo.parallel.managed import ManagedModel
from colo.parallel.weights.weight import ShardedModel
from colo.pipeline import batches
from colo.pipeline.micro_batches import BatchSplit, MicroBatch, WholeBatch, micro_batch_bounds
from colo.pipeline.objective import Objective
from colo.planner.plan import Plan
from colo.tensor.python_state import without_a_trace


@dataclass
class Findings:
    """How the same rows fared whole and in two pieces. Differences are relative, and 0 if within rounding."""

    rows: int
    whole_loss: float
    pieces_loss: float
    gradient_difference: float
    state_differences: dict[str, float]  # by the name of a buffer or of a weight that forward changes
    bytes_a_row: float  # a bound on the activations

    def figures(self) -> str:
        text = f"On {self.rows} rows the loss is {self.whole_loss:.6g} whole and {self.pieces_loss:.6g} in two pieces"
        if self.gradient_difference:
            text += f", the gradients differ by {self.gradient_difference:.2%}"
        if self.state_differences:
            name = max(self.state_differences, key=self.state_differences.__getitem__)
            text += f", and {name} is left {100 * self.state_differences[name]:.3g}% apart"
        return text


@dataclass
class _Trial:
    """What one pass over some rows gave."""

    loss: float
    gradients: list[Tensor]  # for each weight, a sample of this rank's shard. Empty without backward
    state: dict[str, Tensor]  # the buffers, and the weights that forward changed
    watcher: Watcher


class Rehearsal:
    """The start-up check.

    Every method is collective. All ranks run the same rows, so an error in the model reaches all of them.
    """

    def __init__(self, objective: Objective, setup: Setup, plan: Plan, sharded: ShardedModel, passes: Passes) -> None:
        self._objective = objective
        self._model = objective.model
        self._setup = setup
        self._plan = plan
        self._sharded = sharded
        self._passes = passes
        # Where they come from one rank's micro-batches, the second piece finds the state that the first has left.
        self._in_turn = plan.micro_batches > 1

    def run(self, batch: WholeBatch) -> Findings | None:
        """Refuses a model that cannot run. Gives findings if the batch's pieces differ from the whole."""
        pieces = self._choose_pieces(batch)
        if not pieces or (len(pieces) == 1 and self._plan.program):
            return None  # capture has already seen all that a graph does
        first = self._first_trial(batch, pieces[0])
        if len(pieces) == 1:
            return None
        try:
            return self._compare(batch, pieces, first) or self._compare_other_classes(batch, pieces, first.watcher)
        except (RuntimeError, ValueError, IndexError, AssertionError, ColoError):
            # The model takes only its own number of rows, or cannot do with fixed draws. Training asks for neither.
            return None

    def _choose_pieces(self, batch: WholeBatch) -> list[list[int]]:
        """Of the batch's real pieces, the two whose labels differ most."""
        pieces = []
        for bounds in micro_batch_bounds(len(batch.counts), self._plan.data_ranks, self._plan.micro_batches):
            for start, stop in pairwise(bounds.tolist()):
                if batch.counts[start:stop].any():
                    pieces.append(list(range(start, stop)))
        if len(pieces) <= 2:
            return pieces
        row_means = labels.mean_labels(batch)
        pieces.sort(key=lambda rows: row_means[rows].mean())
        return sorted([pieces[0], pieces[-1]])

    def _first_trial(self, batch: WholeBatch, rows: list[int]) -> _Trial:
        """One real micro-batch, forward and backward. Refuses what fails, and a weight's change that would be lost."""
        try:
            with self._undone(fixes_draws=False) as watcher:
                trial = self._trial(batch, rows, Purpose.TRIAL, watcher)
                self._sharded.allow_for(list(watcher.changed), watcher.used_data)
        except (ColoError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ColoError(self._failure(error, len(rows))) from error
        if watcher.changed and self._plan.recomputed:
            with self._undone(fixes_draws=False) as watcher:
                once = self._trial(batch, rows, Purpose.FORWARD_TRIAL, watcher)
            if twice := comparison.state_differences(once.state, trial.state, comparison.FP32_LIMITS):
                raise ColoError(
                    f"The model changes {next(iter(twice))} during forward, which recomputation would do twice. "
                    "Compute a new tensor from the weight instead, or use train.recompute=false."
                )
        return trial

    def _compare(self, batch: WholeBatch, pieces: list[list[int]], first: _Trial) -> Findings | None:
        """Run the two pieces apart and together, with dropout and other draws fixed."""
        # The whole is twice a real micro-batch. It is sure to fit only without backward.
        seen = torch.tensor([first.watcher.made_bytes, first.watcher.drew, first.watcher.used_data])
        made_bytes, drew, used_data = Group.world().maximum(seen).tolist()
        fits = 2 * made_bytes < (self._plan.budget_bytes or 0) / 4
        purpose = Purpose.TRIAL if fits else Purpose.FORWARD_TRIAL

        # The first trial had real draws, and ran before the engine knew to allow for `.data`.
        if (drew or used_data) and not self._in_turn:
            with self._undone(fixes_draws=True) as watcher:
                first = self._trial(batch, pieces[0], purpose, watcher)
        with self._undone(fixes_draws=True) as watcher:
            if self._in_turn:
                first = self._trial(batch, pieces[0], purpose, watcher)
            second = self._trial(batch, pieces[1], purpose, watcher)
        with self._undone(fixes_draws=True) as watcher:
            whole = self._trial(batch, pieces[0] + pieces[1], purpose, watcher)
        if Group.world().maximum(torch.tensor(int(watcher.drew))):
            return None  # by a draw that has no fixed stand-in, such as a permutation

        # The engine weights each piece by its share of the targets.
        counts = [batch.counts[rows].sum() for rows in pieces]
        share = float(counts[0] / sum(counts))
        loss = share * first.loss + (1 - share) * second.loss
        limits = comparison.NARROW_LIMITS if self._rounds_coarsely() else comparison.FP32_LIMITS
        loss_difference = comparison.relative_difference(abs(loss - whole.loss), abs(whole.loss), limits.loss)
        gradient_difference = 0.0
        if fits:
            gradients = []
            for of_first, of_second in zip(first.gradients, second.gradients, strict=True):
                gradients.append(share * of_first + (1 - share) * of_second)
            gradient_difference = comparison.gradient_difference(gradients, whole.gradients, limits)
        # Of the data ranks, the first one's state is the one that is kept.
        kept = second.state if self._in_turn else first.state
        state = comparison.state_differences(kept, whole.state, limits)
        if not (loss_difference or gradient_difference or state):
            return None
        rows = len(pieces[0]) + len(pieces[1])
        bytes_a_row = made_bytes / len(pieces[0])
        return Findings(rows, whole.loss, loss, gradient_difference, state, bytes_a_row)

    def _compare_other_classes(self, batch: WholeBatch, pieces: list[list[int]], watcher: Watcher) -> Findings | None:
        """Compare again, with the lightest class in one piece and the heaviest in the other.

        Class weights are for rare classes, which the first batch may well lack.
        """
        # Only a pipeline's last stage sees the loss. The others give zeros, and learn its figures from the maximum.
        seen = [0, 0, 0]
        if watcher.class_weights is not None:
            weights = watcher.class_weights
            lightest = weights.masked_fill(weights == 0, torch.inf).argmin()
            seen = [int(lightest), int(weights.argmax()), len(weights)]
        light_class, heavy_class, class_count = Group.world().maximum(torch.tensor(seen)).tolist()
        if light_class == heavy_class:
            return None
        other_rows = labels.relabelled(batch, pieces, [light_class, heavy_class], class_count)
        if other_rows is None:
            return None
        other = self._objective.counted(other_rows, batches.SharedValues(batch.dims))
        if not all(other.counts[rows].any() for rows in pieces):
            return None
        return self._compare(other, pieces, self._first_trial(other, pieces[0]))

    @contextmanager
    def _undone(self, fixes_draws: bool) -> Iterator[Watcher]:
        """Around trials, after which the weights, buffers and Python state are as they were before."""
        watcher = Watcher(self._model, fixes_draws)
        exactly = self._sharded.reducing_in_fp32() if isinstance(self._sharded, ManagedModel) else nullcontext()
        try:
            with without_a_trace(self._model), not_compiled(bool(self._setup.compile)), exactly:
                yield watcher
        finally:
            self._sharded.take_changes()
            with torch.no_grad():
                watcher.undo_changes()
            for weight in self._sharded.weights.values():
                weight.grad = None

    def _trial(self, batch: WholeBatch, rows: list[int], purpose: Purpose, watcher: Watcher) -> _Trial:
        """Run these rows as one micro-batch on every data rank, so that the mean over the ranks is their own loss."""
        piece = WholeBatch(batches.copy_rows(batch.batch, rows, batch.dims), batch.counts[rows], batch.dims)
        split = BatchSplit([MicroBatch(range(len(rows)), 1 / self._plan.data_ranks)], [len(rows)])
        for weight in self._sharded.weights.values():
            weight.grad = None
        totals = self._passes.run(piece, split, purpose, (self._setup.seed, 0), watcher.watching())
        loss = self._passes.sum_over_ranks([totals.get("loss")]).item()

        gradients = self._sample_gradients() if purpose.has_backward else []
        state = {name: buffer.detach().clone() for name, buffer in self._model.named_buffers()}
        state |= watcher.changed_values()
        return _Trial(loss, gradients, state, watcher)

    def _sample_gradients(self) -> list[Tensor]:
        """As many samples on every rank. That of a weight which only other stages hold is empty."""
        samples = []
        for name in self._plan.entries:
            weight = self._sharded.weights.get(name)
            if weight is None or not weight.trainable:
                samples.append(torch.zeros(0))
                continue
            samples.append(comparison.sample_of(weight.grad, weight.store.value.numel()))
            if weight.grad is not None:
                weight.memory.release(weight.grad)
        return samples

    def _rounds_coarsely(self) -> bool:
        return self._setup.precision.dtype is not torch.float32 or compat.products_use_tf32()

    def _failure(self, error: Exception, rows: int) -> str:
        """The model's own error, with each setting that could have caused it."""
        setup, plan = self._setup, self._plan
        causes = {
            "parallel=zero": plan.parallel == "fsdp",
            "parallel=ddp": plan.parallel != "ddp",
            "precision=fp32": setup.precision.dtype is not torch.float32,
            "train.recompute=false": bool(plan.recomputed),
            "pipeline=none": bool(plan.pipeline),
            "offload=none": bool(setup.offload),
            "a larger batch, or fewer ranks and micro-batches": rows == 1,
        }
        cures = [cure for cure, applies in causes.items() if applies]
        advice = f" If the model runs in plain PyTorch, try {', or '.join(cures)}." if cures else ""
        what = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        return f"A trial step on a micro-batch of {rows} failed{place_in_own_code(error)} with {what}{advice}"
