"""The training loop: step, evaluate, log, save. Every rank runs it, and rank 0 does the talking."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from colo.data.own_rows import OwnRows
from colo.engine import StepResult
from colo.job import ending
from colo.job.divergence import DivergenceGuard
from colo.job.evaluation import evaluate, is_evaluated
from colo.job.job import Ready
from colo.job.run import Consumed, Run

logger = logging.getLogger(__name__)


def train(ready: Ready) -> dict[str, Any]:
    """Runs the job on this rank, and returns what summary.json holds. Rank 0's is the complete one."""
    run = Run(ready)
    with run.stop:
        try:
            run.records.open(run.resumed)
            _loop(run)
            ending.finish(run)
        except BaseException as error:
            ending.fail(run, error)
            raise
    return run.summary


def _loop(run: Run) -> None:
    """Trains from the engine's present step to `train.steps`, or until a stop is granted."""
    engine = run.engine
    settings = run.job.train
    guard = DivergenceGuard(run)
    first, last = engine.steps + 1, settings.steps
    # A finished run that is started again evaluates once more, to fill in its summary.
    already_trained = engine.steps > 0 and engine.steps >= last
    if already_trained or (engine.steps == 0 and settings.eval_at_start):
        run.records.log({"step": engine.steps, **evaluate(run, guard)})
    if run.stop.granted:
        return

    run.records.meter.restart_clock()
    for step, batch in enumerate(_batches(run, last - engine.steps), first):
        _set_learning_rates(run, step)
        result = engine.step(batch)
        _record_step(run, step, batch, result)
        guard.note_step(step)

        # A failed write is known to one rank at first. It stops all of them here, and `finish` raises it.
        write_failed = run.checkpoints.failed or run.records.log_failure() is not None
        stopping = run.stop.poll(trouble=write_failed)
        evaluating = is_evaluated(run, step)
        logged = stopping or evaluating or step in (first, last) or step % settings.log_every == 0
        saving = run.checkpoints.due(step) and step < last  # `finish` saves the last
        needs_results = logged or saving or run.records.meter.warming_up
        if not needs_results and not _reading_is_free(engine.device):
            continue  # the host runs ahead of the GPU, and queues the next step

        reading = guard.read_results()
        if logged:
            row = run.records.metrics_row(reading, run.consumed.tokens, run.consumed.rows / run.corpus.train_rows)
            if evaluating and not stopping:
                row |= evaluate(run, guard)
            run.records.log(row)
        if run.stop.granted:
            return
        if saving:
            run.checkpoints.save(run.progress(), background=True)
        run.records.meter.restart_clock()


def _batches(run: Run, count: int) -> Iterator[OwnRows]:
    """The next `count` global batches. This rank's rows of each are built while the one before it trains."""
    size = run.job.train.batch_size
    start = run.consumed.rows

    def build(index: int) -> OwnRows:
        return run.own_rows(run.corpus.select_train(start + index * size, size), training=True)

    with ThreadPoolExecutor(1, thread_name_prefix="colo-batches") as thread:
        coming = None
        for index in range(count):
            batch = coming.result() if coming else build(0)
            if index + 1 < count:
                coming = thread.submit(build, index + 1)
            yield batch.count(run.job.task.count_targets)


def _set_learning_rates(run: Run, step: int) -> None:
    """The schedule is a function of the step alone, so it has no state to save."""
    factor = run.job.lr_schedule(step, run.job.train.steps)
    for group, rate in zip(run.engine.optimizer.param_groups, run.base_rates, strict=True):
        if rate is not None:
            group["lr"] = rate * factor


def _record_step(run: Run, step: int, batch: OwnRows, result: StepResult) -> None:
    """Counts a step without reading its results, which would wait for a GPU."""
    if not result.targets:
        logger.warning("No row of step %d has a target, so it changes nothing and its loss is given as 0.", step)
    rows = run.job.train.batch_size
    tokens = batch.tokens
    run.consumed = Consumed(run.consumed.rows + rows, run.consumed.tokens + tokens)
    mean_row_length = max(tokens // rows, 1)
    flops = tokens * run.flops_per_token(mean_row_length)
    run.records.meter.add(step, result.loss, result.grad_norm, tokens, flops)
    if run.records.tracker is not None:
        run.records.tracker.progress.advance(step)


def _reading_is_free(device: torch.device) -> bool:
    """Reading a step's result makes the host wait for a GPU. On a CPU it costs nothing, and finds a NaN at once."""
    return device.type == "cpu"
