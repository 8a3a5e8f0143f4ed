"""The training loop: step, evaluate, log, save. Every rank runs it, and rank 0 does the talking."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch

from colo.engine import StepResult
from colo.engine.average import averaged
from colo.job import ending, out_of_memory
from colo.job.divergence import DivergenceGuard
from colo.job.evaluation import is_evaluated, measure
from colo.job.feeding import OwnBatch, training_batches
from colo.job.job import Ready
from colo.job.profiling import StepProfiler
from colo.job.run import Consumed, Run
from colo.job.samples import complete_prompts, log_samples

logger = logging.getLogger(__name__)


def train(ready: Ready) -> dict[str, Any]:
    """Runs the job on this rank, and returns what summary.json holds. Rank 0's is the complete one.

    Under `mode=eval` the loop has no step to take, so it only evaluates.
    """
    job = ready.job
    try:
        run = Run(ready)
    except Exception as error:
        out_of_memory.note(error, ready.plan, job.setup, job.run_dir, job.config)
        raise
    steps_before = run.engine.steps
    with run.stop:
        try:
            run.records.open(run.resumed, run.last_step)
            run.callbacks.tell("on_start")
            with closing(training_batches(run)) as batches:  # which ends any worker processes
                _loop(run, batches)
            ending.finish(run)
        except BaseException as error:
            if run.engine.steps == steps_before:
                out_of_memory.note(error, run.engine.plan, job.setup, job.run_dir, job.config)
            ending.fail(run, error)
            raise
    return run.summary


def _loop(run: Run, batches: Iterator[OwnBatch]) -> None:
    """Trains from the engine's present step to the last, or until a stop is granted or patience runs out."""
    engine = run.engine
    guard = DivergenceGuard(run)
    _evaluate_at_start(run, guard)
    if run.stop.granted or run.ends_early:
        return

    first, last = engine.steps + 1, run.last_step
    profiler = StepProfiler(run)
    run.records.meter.restart_clock()
    for step, batch in enumerate(batches, first):
        _set_learning_rates(run, step)
        with profiler.around(step):
            result = engine.step(batch)
        _record_step(run, step, batch, result)
        guard.note_step(step)
        run.callbacks.tell("on_step", result)

        # A failed write is known to one rank at first. It stops all of them here, and `finish` raises it.
        write_failed = run.checkpoints.failed or run.records.log_failure() is not None
        stopping = run.stop.poll(trouble=write_failed)
        evaluating = is_evaluated(run, step)
        is_due = step in (first, last) or step % run.job.train.log_every == 0
        logged = is_due or stopping or evaluating or run.callbacks.has_figures
        saving = run.checkpoints.due(step) and step < last  # `finish` saves the last
        logged = logged or (saving and run.callbacks.listen_to("on_save"))  # what it logs joins this step's line
        needs_results = logged or saving or run.records.meter.warming_up or profiler.ends_with(step)
        if not needs_results and not _reading_is_free(engine.device):
            continue  # the host runs ahead of the GPU, and queues the next step

        reading = guard.read_results()
        if profiler.ends_with(step):
            profiler.write()
        if logged:
            run.best.link()
            row = run.records.metrics_row(reading, result, run.consumed.tokens, run.epoch)
            row |= run.callbacks.take_figures()
            if evaluating and not stopping:
                row |= _evaluate(run, guard)
            run.records.log(row)
            _follow_best(run, row)
        if run.stop.granted or run.ends_early:
            break
        if saving:
            run.save(background=True)
        if run.ends_early:
            break
        run.records.meter.restart_clock()
    profiler.write()  # of a run that ends amid its traced steps


def _evaluate_at_start(run: Run, guard: DivergenceGuard) -> None:
    """Evaluates before the first step, where that is asked for or owed."""
    step = run.engine.steps
    if step == 0:
        wanted = run.job.train.eval_at_start or run.job.mode == "eval"
    else:
        # A finished run that is started again evaluates once more, to fill in its summary.
        finished = step >= run.last_step or run.best.out_of_patience
        # A stop skips its step's evaluation, which an unbroken run would have counted towards the best.
        wanted = finished or (is_evaluated(run, step) and run.best.has_missed(step))
    if wanted:
        figures = _evaluate(run, guard)
        run.records.log({"step": step, **figures})
        run.best.require_metric_in(figures)
        _follow_best(run, figures)
        return
    # A misspelt figure, or a model that cannot write, is not to be found out hours later.
    complete_prompts(run, most_tokens=1)
    if run.job.checkpoint.best not in (None, "val_loss") and not run.callbacks.listen_to("on_evaluation"):
        run.best.require_metric_in(measure(run, run.job.train.batch_size))


def _evaluate(run: Run, guard: DivergenceGuard) -> dict[str, float]:
    """The validation figures, which also go into the summary. The samples are made along with them."""
    step = run.engine.steps
    with averaged(run.engine):
        figures = measure(run, run.job.train.eval_rows)
        is_finite = math.isfinite(figures.get("val_loss", 0))
        if is_finite and not run.stop.granted:
            log_samples(run)
            run.callbacks.tell("on_evaluation", dict(figures))
            figures |= run.callbacks.take_figures()
    if not is_finite:
        raise guard.diverged(f"The validation loss after {step} steps is {figures['val_loss']}.", last_good=step)
    if step == 0:
        run.summary["initial_val_loss"] = figures.get("val_loss")
    if step > 0 or run.last_step == 0:
        run.summary |= figures
    return figures


def _follow_best(run: Run, row: dict[str, Any]) -> None:
    """Counts the row's evaluation, if it has one, and saves a new best."""
    figures = {name: value for name, value in row.items() if name.startswith("val_")}
    if run.best.count(run.engine.steps, figures):
        run.save(background=True)
        run.best.link_later()
    run.summary |= run.best.summary()


def _set_learning_rates(run: Run, step: int) -> None:
    """The schedule is a function of the step alone, so it has no state to save."""
    factor = run.job.lr_schedule(step, run.last_step)
    for group, rate in zip(run.engine.optimizer.param_groups, run.base_rates, strict=True):
        if rate is not None:
            group["lr"] = rate * factor


def _record_step(run: Run, step: int, batch: OwnBatch, result: StepResult) -> None:
    """Counts a step without reading its results, which would wait for a GPU."""
    if not result.targets:
        logger.warning("No row of step %d has a target, so it changes nothing and its loss is given as 0.", step)
    rows = len(batch.counts)
    tokens = batch.tokens
    run.consumed = Consumed(run.consumed.rows + rows, run.consumed.tokens + tokens)
    mean_row_length = max(tokens // rows, 1)
    flops = tokens * run.flops_per_token(mean_row_length)
    run.records.meter.add(step, result.loss, result.grad_norm, tokens, flops, result.targets)
    if run.records.tracker is not None:
        run.records.tracker.progress.advance(step)


def _reading_is_free(device: torch.device) -> bool:
    """Reading a step's result makes the host wait for a GPU. On a CPU it costs nothing, and finds a NaN at once."""
    return device.type == "cpu"
