"""Try the model on a few rows before it trains, to find out whether this layout can match one device.

The trials run on the engine itself, so they need no device that could hold the whole model, and they leave no trace.

1. One real micro-batch goes forward and backward. What would fail in the first step is thus refused at the start.
2. If the layout cuts the batch, two of its pieces run apart and together. For a mean over independent rows, the two
   ways give the same loss, gradients and buffers. Class weights, in-batch negatives and batch norm do not.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from colo import compat
from colo.comm.collectives import Group
from colo.engine.passes import Passes, Purpose
from colo.engine.setup import Setup
from colo.engine.watcher import Watcher
from colo.errors import ColoError, place_in_own_code
from colo.parallel.weights.weight import ShardedModel
from colo.pipeline import batches
from colo.pipeline.micro_batches import BatchSplit, MicroBatch, WholeBatch, micro_batch_bounds
from colo.planner.plan import Plan
from colo.tensor.python_state import without_a_trace

# Relative differences that are not rounding, in the loss and in a tensor. Most that are found are far larger.
_FP32_LIMITS = 1e-4, 1e-3
_NARROW_LIMITS = 1e-2, 5e-2
_FLOOR = 2e-5
_SAMPLE = 1024  # elements of each gradient that are compared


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
            text += f", and {name} is left {self.state_differences[name]:.2%} apart"
        return text


@dataclass
class _Trial:
    loss: float
    gradients: Tensor  # a sample of this rank's, or nothing
    state: dict[str, Tensor]
    watcher: Watcher


class Rehearsal:
    """Every method is collective. All ranks run the same rows, so an error in the model reaches all of them."""

    def __init__(self, model: nn.Module, setup: Setup, plan: Plan, sharded: ShardedModel, passes: Passes) -> None:
        self._model, self._setup, self._plan, self._sharded, self._passes = model, setup, plan, sharded, passes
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
            return self._compare(batch, pieces, first)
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
        labels = _mean_labels(batch)
        pieces.sort(key=lambda rows: labels[rows].mean())
        return sorted([pieces[0], pieces[-1]])

    def _first_trial(self, batch: WholeBatch, rows: list[int]) -> _Trial:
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
            if twice := _state_differences(once.state, trial.state, _FP32_LIMITS[1]):
                raise ColoError(
                    f"The model changes {next(iter(twice))} during forward, which recomputation would do twice. "
                    "Compute a new tensor from the weight instead, or use train.recompute=false."
                )
        return trial

    def _compare(self, batch: WholeBatch, pieces: list[list[int]], first: _Trial) -> Findings | None:
        # The whole is twice a real micro-batch. It is sure to fit only without backward.
        seen = torch.tensor([first.watcher.made_bytes, first.watcher.drew])
        made_bytes, drew = Group.world().maximum(seen).tolist()
        fits = 2 * made_bytes < (self._plan.budget_bytes or 0) / 4
        purpose = Purpose.TRIAL if fits else Purpose.FORWARD_TRIAL

        if drew and not self._in_turn:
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

        counts = [batch.counts[rows].sum() for rows in pieces]
        share = float(counts[0] / sum(counts))
        loss_limit, tensor_limit = _NARROW_LIMITS if self._rounds_coarsely() else _FP32_LIMITS
        loss = share * first.loss + (1 - share) * second.loss
        loss_difference = _beyond(abs(loss - whole.loss), abs(whole.loss), loss_limit)
        gradient_difference = 0.0
        if fits:
            gradients = share * first.gradients + (1 - share) * second.gradients
            gradient_difference = _tensor_differences([(gradients, whole.gradients)], tensor_limit)[0]
        # Of the data ranks, the first one's state is the one that is kept.
        left = second.state if self._in_turn else first.state
        state = _state_differences(left, whole.state, tensor_limit)
        if not (loss_difference or gradient_difference or state):
            return None
        rows = len(pieces[0]) + len(pieces[1])
        bytes_a_row = made_bytes / len(pieces[0])
        return Findings(rows, whole.loss, loss, gradient_difference, state, bytes_a_row)

    @contextmanager
    def _undone(self, fixes_draws: bool) -> Iterator[Watcher]:
        watcher = Watcher(self._model, fixes_draws)
        try:
            with without_a_trace(self._model), _not_compiled(self._setup.compile):
                yield watcher
        finally:
            self._sharded.take_changes()
            with torch.no_grad():
                watcher.undo_changes()
            for weight in self._sharded.weights.values():
                weight.grad = None

    def _trial(self, batch: WholeBatch, rows: list[int], purpose: Purpose, watcher: Watcher) -> _Trial:
        piece = WholeBatch(batches.copy_rows(batch.batch, rows, batch.dims), batch.counts[rows], batch.dims)
        split = BatchSplit([MicroBatch(range(len(rows)), 1 / self._plan.data_ranks)], [len(rows)])
        for weight in self._sharded.weights.values():
            weight.grad = None
        totals = self._passes.run(piece, split, purpose, (self._setup.seed, 0), watcher.watching())
        loss = self._passes.sum_over_ranks([totals.get("loss")]).item()

        samples = [torch.zeros(0)]
        for weight in self._sharded.weights.values() if purpose.has_backward else ():
            if weight.trainable:
                samples.append(_sample(weight.grad, weight.store.value.numel()))
                weight.memory.release(*([] if weight.grad is None else [weight.grad]))
        state = {name: buffer.detach().clone() for name, buffer in self._model.named_buffers()}
        state |= watcher.changed_values()
        return _Trial(loss, torch.cat(samples), state, watcher)

    def _rounds_coarsely(self) -> bool:
        return self._setup.precision.dtype is not torch.float32 or compat.products_use_tf32()

    def _failure(self, error: Exception, rows: int) -> str:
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


def _not_compiled(compiles: bool) -> AbstractContextManager[Any]:
    """The trials' shapes are not worth a compilation, and a watcher cannot see into one."""
    return torch.compiler.set_stance("force_eager") if compiles else nullcontext()


def _mean_labels(batch: WholeBatch) -> np.ndarray:
    """A number for each row, from `labels`, or else from the smallest tensor of whole numbers."""
    leaves, paths, _ = batches.flatten(batch.batch)
    candidates = []
    for leaf, path, dim in zip(leaves, paths, batches.batch_dims(batch.batch, batch.dims), strict=True):
        if isinstance(leaf, Tensor) and dim is not None and leaf.numel() and not leaf.is_floating_point():
            candidates.append((path != "labels", leaf.numel(), leaf.movedim(dim, 0)))
    if not candidates:
        return np.zeros(len(batch.counts))
    labels = min(candidates, key=lambda candidate: candidate[:2])[2]
    return labels.reshape(len(labels), -1).double().mean(1).cpu().numpy()


def _sample(gradient: Tensor | None, size: int) -> Tensor:
    # An odd stride, so that the sample does not stay in one column.
    stride = size // _SAMPLE | 1
    if gradient is None:
        return torch.zeros(len(range(0, size, stride)))
    return gradient.reshape(-1)[::stride].to("cpu", copy=True)


def _state_differences(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], limit: float) -> dict[str, float]:
    names = [name for name in wanted if name in found]
    pairs = []
    for name in names:
        # A buffer that follows the batch's shape is a cache.
        pairs.append((found[name] if found[name].shape == wanted[name].shape else wanted[name], wanted[name]))
    differences = _tensor_differences(pairs, limit)
    return {name: difference for name, difference in zip(names, differences, strict=True) if difference}


def _tensor_differences(pairs: list[tuple[Tensor, Tensor]], limit: float) -> list[float]:
    """Collective: for each pair, the largest distance on any rank, relative to the largest norm."""
    if not pairs:
        return []
    norms = []
    for found, wanted in pairs:
        if found.dtype is torch.bool:
            distance, size = (found != wanted).sum().sqrt(), wanted.sum().sqrt()
        else:
            # Equal infinities, as in a mask, are no difference.
            distance = (found - wanted).where(found != wanted, 0).abs().float().norm()
            size = wanted.abs().float().nan_to_num(posinf=0).norm()
        norms.append(torch.stack([distance, size]).cpu())
    largest = Group.world().maximum(torch.stack(norms))
    return [_beyond(distance, size, limit) for distance, size in largest.tolist()]


def _beyond(distance: float, size: float, limit: float) -> float:
    """The relative difference, or 0 if it is within rounding or says nothing, as after an overflow."""
    if math.isfinite(distance + size) and distance > limit * size + _FLOOR:
        return distance / max(size, distance)
    return 0.0
