"""The loop of `mode=check`. Every rank runs the engine, and rank 0 also has the referee and its plain model.

Each step compares the loss, every gradient, their norm and the update. The plain model then takes the engine's
weights, so that rounding does not compound and a difference is always one step's own.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from colo.comm.peers import Peers
from colo.engine import Engine, StepResult
from colo.job.check.plain import PlainModel
from colo.job.check.referee import CheckedStep, Referee
from colo.job.job import Ready
from colo.precision.loss_scale import LEAST_SCALE

NamedTensors = Iterator[tuple[str, Any]]  # gathered one at a time, as they are asked for


def check(ready: Ready) -> dict[str, Any]:
    """Collective. Returns what check.json holds, or raises ColoError naming the first difference."""
    job = ready.job
    peers = Peers()
    engine = ready.start_engine(ready.build_model())
    referee: Referee  # on rank 0 only

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(peers.close)
        cleanup.callback(engine.close)

        def appoint_referee() -> None:
            nonlocal referee
            plain = PlainModel(ready, engine.device)
            cleanup.callback(plain.close)
            referee = Referee(job, plain)

        def show_referee(method: Callable[..., None], step: CheckedStep, tensors: NamedTensors) -> None:
            _gather_for_first_rank(peers, tensors, lambda: method(referee, step, tensors))

        peers.on_first(appoint_referee)
        for number in range(1, job.train.check_steps + 1):
            first_row = (number - 1) * job.train.batch_size
            batch = ready.corpus.train_batch(first_row, job.train.batch_size)
            result = _backward_without_overflow(engine, batch)
            step = CheckedStep(number, batch, float(result.loss), float(result.grad_norm))
            show_referee(Referee.take_weights, step, engine.full_tensors())
            show_referee(Referee.compare_backward, step, engine.full_gradients())
            engine.update()
            show_referee(Referee.compare_update, step, engine.full_tensors())
        return peers.on_first(lambda: referee.conclude())


def _gather_for_first_rank(peers: Peers, tensors: NamedTensors, read_them: Callable[[], None]) -> None:
    """Collective. Rank 0 calls `read_them`, and its error is raised on every rank.

    Each tensor is an all-gather, so every rank must ask for them all, even if rank 0 finds a fault in the first.
    """

    def read_and_exhaust() -> None:
        try:
            read_them()
        finally:
            _exhaust(tensors)

    if peers.rank != 0:
        _exhaust(tensors)
    peers.on_first(read_and_exhaust)


def _exhaust(tensors: NamedTensors) -> None:
    collections.deque(tensors, maxlen=0)  # unlike a loop, it holds no tensor while the next is gathered


def _backward_without_overflow(engine: Engine, batch: dict[str, Tensor]) -> StepResult:
    """Forward and backward. Under fp16 they are repeated until the loss scale is low enough for the gradient.

    All ranks see the same loss and norm, so all repeat together.
    """
    while True:
        result = engine.backward(batch)
        overflowed = math.isfinite(result.loss) and not math.isfinite(result.grad_norm)
        can_lower_scale = engine.loss_scale is not None and engine.loss_scale.value > LEAST_SCALE
        if not (overflowed and can_lower_scale):
            return result
        engine.update()  # which only lowers the scale
