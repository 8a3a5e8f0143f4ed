"""The test that a model treats a packed row as it would treat that row alone.

It runs on the engine, in evaluation mode, so it needs no device that could hold the whole model, and it sees the very
kernels that will train. All that every model gives is its loss, so a batch has targets only where the test looks.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from colo import compat
from colo.data import Corpus
from colo.data.corpus import IGNORE
from colo.engine import Engine
from colo.errors import ColoError
from colo.models.packed import routes_with_a_loss
from colo.tensor import LocalShard
from colo.tensor.python_state import without_a_trace
from colo.tensor.seeds import derive

_DRAWS = 7
_SHORT_LENGTH = 32  # of a sequence that has a short row between two others
_FIRST_TARGETS = 2  # of a short row. What leaks from a neighbour shows most at a row's start
_LONG_ROWS, _LONG_OFFSET, _LAST_TARGETS = 4, 3, 8  # a wrong window shows only at the end of a long row
_USUAL_GATE = 0.1  # the size that is given to a vector or a scalar, such as a gate or a bias
_ROUNDING = 1e-6  # of a loss in fp32, relative to its size


class _Tolerance(NamedTuple):
    """Changes of a row's loss that are not rounding, as shares of how much the loss differs from row to row."""

    neighbours: float  # when other tokens are put around it, and all shapes stay the same
    place: float  # when it stands alone, and other kernels run


_FP32_TOLERANCE = _Tolerance(neighbours=1e-4, place=1e-3)
_NARROW_TOLERANCE = _Tolerance(neighbours=0.03, place=0.25)


def refuse_leaks(engine: Engine, corpus: Corpus, batch_size: int) -> None:
    """Collective. Raises on every rank if packing would change a row's loss. The model is left as it was."""
    example = corpus.example_batch(batch_size)["input_ids"]
    length = example.shape[1]
    if length < 3:
        return  # a row with a target has two tokens, and so fills the sequence
    trials = _Trials(engine, vocabulary=max(2, int(example.max()) + 1))
    with _weak_weights_strengthened(engine), without_a_trace(engine.model):
        # The long rows come first, so that a plan's evaluation graph is solved at the real sizes.
        long_packed, long_alone = trials.long_rows(batch_size, length)
        draws = [trials.short_row(min(length, _SHORT_LENGTH)) for _ in range(_DRAWS)]

    packed = [draw.packed for draw in draws]
    name = type(engine.model).__name__
    if not all(map(math.isfinite, [long_packed, long_alone, *(loss for draw in draws for loss in draw)])):
        raise ColoError(f"data.pack=true cannot be tested on {name}, whose loss is not finite before training.")
    is_narrow = engine.setup.precision.is_native(engine.device.type) or compat.products_use_tf32()
    tolerance = _NARROW_TOLERANCE if is_narrow else _FP32_TOLERANCE
    spread = statistics.stdev(packed)
    floor = _ROUNDING * max(map(abs, packed))

    # The median, since in 16 bits rounding now and then sends a token to another expert.
    leak = statistics.median(abs(draw.among_others - draw.packed) for draw in draws)
    if leak > tolerance.neighbours * spread + floor:
        raise ColoError(
            f"data.pack=true cannot be used with {name}: its layers leak across packed rows. A row's loss changes by "
            f"{leak:.2g} when only the rows beside it change. Convolutions, state-space layers, linear attention and "
            "masks that ignore position_ids (as with ALiBi) all do that. Leave data.pack=false."
        )
    shift = statistics.median(abs(draw.alone - draw.packed) for draw in draws)
    shift = max(shift, abs(long_alone - long_packed))
    if shift > tolerance.place * spread + floor:
        raise ColoError(
            f"data.pack=true cannot be used with {name}: a row's loss differs by {shift:.2g} between standing alone "
            "and following another row. Its positions or attention windows do not count from position_ids, which "
            "start at 0 in each row. Leave data.pack=false."
        )


class _Draw(NamedTuple):
    """The losses of one short row."""

    packed: float
    among_others: float  # with other tokens in the rows before and after it
    alone: float


class _Trials:
    """Evaluates rows of random tokens. Every rank draws the same."""

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._generator = torch.Generator().manual_seed(0)
        # A router's balancing loss is over all tokens at once, packed or not, and would look like a leak.
        self._options = {"output_router_logits": False} if routes_with_a_loss(engine.model) else {}

    def short_row(self, length: int) -> _Draw:
        before, after = length // 2, length // 8
        row = self._tokens(1, length - before - after)
        labels = torch.full_like(row, IGNORE)
        labels[:, 1 : 1 + _FIRST_TARGETS] = row[:, 1 : 1 + _FIRST_TARGETS]
        packed = self._packed_loss(row, labels, before, after)
        among_others = self._packed_loss(row, labels, before, after)
        return _Draw(packed, among_others, self._loss_alone(row, labels, length))

    def long_rows(self, count: int, length: int) -> tuple[float, float]:
        """The loss at the end of rows that almost fill their sequences: packed, and alone."""
        before = min(_LONG_OFFSET, length - 2)
        rows = self._tokens(count, length - before)
        labels = torch.full_like(rows, IGNORE)
        labels[:_LONG_ROWS, -_LAST_TARGETS:] = rows[:_LONG_ROWS, -_LAST_TARGETS:]
        labels[:, 0] = IGNORE
        return self._packed_loss(rows, labels, before, 0), self._loss_alone(rows, labels, length)

    def _packed_loss(self, rows: Tensor, labels: Tensor, before: int, after: int) -> float:
        """With rows of so many new tokens before and after each."""
        count, length = rows.shape
        positions = torch.cat([torch.arange(before), torch.arange(length), torch.arange(after)])
        return self._loss(
            input_ids=torch.cat([self._tokens(count, before), rows, self._tokens(count, after)], dim=1),
            labels=torch.nn.functional.pad(labels, (before, after), value=IGNORE),
            position_ids=positions.repeat(count, 1),
        )

    def _loss_alone(self, rows: Tensor, labels: Tensor, length: int) -> float:
        """With no `position_ids` the model runs as it was written. The padding keeps the shapes of the packed rows."""
        padding = 0, length - rows.shape[1]
        return self._loss(
            input_ids=torch.nn.functional.pad(rows, padding),
            labels=torch.nn.functional.pad(labels, padding, value=IGNORE),
        )

    def _loss(self, **batch: Any) -> float:
        return self._engine.evaluate(batch | self._options).loss

    def _tokens(self, count: int, length: int) -> Tensor:
        return torch.randint(self._vocabulary, (count, length), generator=self._generator)


@contextmanager
def _weak_weights_strengthened(engine: Engine) -> Iterator[None]:
    """For a while, no weight that trains is zero or tiny. A layer behind such a one would leak only once it has grown.

    Zeros get random values, and tiny weights are multiplied by a power of two. Both are undone exactly, with no copy.
    """
    weights = engine.internals.sharded.weights
    with ExitStack() as undo:
        for name, shard in engine.shards().items():
            if name not in weights or not weights[name].trainable or not math.prod(shard.local_shape):
                continue
            values = shard.read()
            usual = _usual_size(shard.shape)
            size = values.norm().item() / math.sqrt(values.numel())
            if not values.any():
                generator = torch.Generator().manual_seed(derive(name))  # the same for all replicas
                shard.write(usual * torch.randn(shard.local_shape, generator=generator))
                undo.callback(_multiply, shard, 0.0)
            elif 0 < size < usual / 4:
                factor = 2.0 ** math.floor(math.log2(usual / size))
                _multiply(shard, factor)
                undo.callback(_multiply, shard, 1 / factor)
        yield


def _usual_size(shape: tuple[int, ...]) -> float:
    """The root mean square of a weight that neither weakens nor much strengthens what passes through it."""
    if len(shape) < 2:
        return _USUAL_GATE
    inputs = max(shape) if len(shape) == 2 else math.prod(shape[1:])  # a matrix may be stored either way round
    return 1 / math.sqrt(inputs)


def _multiply(shard: LocalShard, factor: float) -> None:
    shard.write(shard.read() * factor + 0.0)  # the sum turns -0 into 0
