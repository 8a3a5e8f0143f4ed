"""`mode=check`: a few steps of the user's model and layout, against one plain PyTorch process in fp32.

Rank 0 keeps the plain model. Each step compares the loss, every gradient, their norm and the update. The plain model
then takes the engine's weights, so that rounding does not compound and a difference is always one step's own.

The plain model's weights, gradients and optimizer state take 16 bytes a parameter, which is more than a GPU holds. So
they lie in a temporary file, and everything is compared one tensor at a time.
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
from colo.job.check.referee import Referee, Step
from colo.job.job import Ready
from colo.precision.loss_scale import LEAST_SCALE


def check(ready: Ready) -> dict[str, Any]:
    """Runs on every rank. Returns what check.json holds, or raises ColoError naming the first difference."""
    job, peers = ready.job, Peers()
    engine = ready.start_engine(ready.build_model())
    referees: list[Referee] = []  # rank 0 has one

    def judge(method: Callable[[Referee, Step, Any], None], step: Step, tensors: Iterator[Any]) -> None:
        """Hands rank 0 tensors as they are gathered. Gathering is collective, so every rank must ask for them all."""

        def on_first() -> None:
            try:
                method(referees[0], step, tensors)
            finally:
                collections.deque(tensors, maxlen=0)

        if peers.rank != 0:
            collections.deque(tensors, maxlen=0)
        peers.on_first(on_first)

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(peers.close)
        cleanup.callback(engine.close)

        def appoint_referee() -> None:
            plain = cleanup.enter_context(contextlib.closing(PlainModel(ready, engine.device)))
            referees.append(Referee(job, plain))

        peers.on_first(appoint_referee)
        for number in range(1, job.train.check_steps + 1):
            batch = ready.corpus.train_batch((number - 1) * job.train.batch_size, job.train.batch_size)
            result = _backward(engine, batch)
            step = Step(number, batch, float(result.loss), float(result.grad_norm))
            judge(Referee.take_weights, step, engine.full_tensors())
            judge(Referee.compare_backward, step, engine.full_gradients())
            engine.update()
            judge(Referee.compare_update, step, engine.full_tensors())
        return peers.on_first(lambda: referees[0].conclude())


def _backward(engine: Engine, batch: dict[str, Tensor]) -> StepResult:
    """Under fp16, repeats the step until the loss scale is low enough for its gradient. All ranks see the same."""
    while True:
        result = engine.backward(batch)
        overflowed = math.isfinite(result.loss) and not math.isfinite(result.grad_norm)
        if not overflowed or engine.loss_scale is None or engine.loss_scale.value <= LEAST_SCALE:
            return result
        engine.update()  # which only lowers the scale
