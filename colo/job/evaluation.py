"""Measuring the model on the validation rows."""

from __future__ import annotations

import math
from collections import Counter

from colo.job.divergence import DivergenceGuard
from colo.job.run import Run


def is_evaluated(run: Run, step: int) -> bool:
    """Whether validation follows this step. It always follows the last one."""
    if run.corpus.val_rows == 0:
        return False
    every = run.job.train.eval_every
    return step == run.job.train.steps or bool(every and step % every == 0)


def evaluate(run: Run, guard: DivergenceGuard) -> dict[str, float]:
    """Means over all validation targets. Empty if there are none, or if the run is told to stop meanwhile."""
    sums: Counter[str] = Counter()
    targets = 0
    run.stop.poll_soon()
    for selection in run.corpus.select_val(run.job.train.batch_size, run.job.train.eval_rows):
        batch = run.own_rows(selection, training=False).count(run.job.task.count_targets)
        result = run.engine.evaluate(batch)
        if result.targets:
            sums.update({"loss": result.loss * result.targets, **result.metrics})
            targets += result.targets
        if run.stop.poll():
            return {}
    run.stop.poll_soon()

    steps = run.engine.steps
    means = {f"val_{name}": total / targets for name, total in sums.items()}
    if not math.isfinite(means.get("val_loss", 0)):
        raise guard.diverged(f"The validation loss after {steps} steps is {means['val_loss']}.", last_good=steps)
    if steps == 0:
        run.summary["initial_val_loss"] = means.get("val_loss")
    if steps > 0 or run.job.train.steps == 0:
        run.summary |= means
    return means
