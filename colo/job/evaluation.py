"""Measuring the model on the validation rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from colo.data import Corpus
from colo.job.feeding import own_batches
from colo.job.records import perplexity
from colo.job.run import Run


@dataclass
class _Sums:
    """The loss and the metrics, each summed over some targets."""

    targets: int = 0
    totals: dict[str, float] = field(default_factory=dict)

    def add(self, targets: int, totals: dict[str, float]) -> None:
        self.targets += targets
        for name, total in totals.items():
            self.totals[name] = self.totals.get(name, 0.0) + total


def is_evaluated(run: Run, step: int) -> bool:
    """Whether an evaluation follows this step. One always follows the last."""
    if run.corpus.val_rows == 0 and not run.job.train.prompts and not run.callbacks.listen_to("on_evaluation"):
        return False
    every = run.job.train.eval_every
    return step == run.last_step or run.callbacks.stopped or bool(every and step % every == 0)


def measure(run: Run, rows: int | None) -> dict[str, float]:
    """Means over the targets of the first `rows` validation rows of each source, or of all for None.

    Empty if there is no target, or if the run is told to stop meanwhile.
    """
    sources = run.corpus.val_sources()
    together = _Sums()
    source_losses = {}
    run.stop.poll_soon()
    for name, corpus in (sources or {"": run.corpus}).items():
        sums = _sum_over(run, corpus, rows)
        if run.stop.granted:
            return {}
        together.add(sums.targets, sums.totals)
        if sources and sums.targets:
            source_losses[f"val_loss/{name}"] = sums.totals["loss"] / sums.targets
    run.stop.poll_soon()

    means = {name: total / together.targets for name, total in together.totals.items()}
    means |= run.job.task.figures(means)
    means = {f"val_{name}": mean for name, mean in means.items() if not name.startswith("_")}
    if means and (value := perplexity(run.job.task, means["val_loss"])) is not None:
        means["val_perplexity"] = value
    # JSON has no infinity. A loss that is not finite stays, for the caller to stop at.
    means = {name: mean for name, mean in means.items() if name == "val_loss" or math.isfinite(mean)}
    return means | source_losses


def _sum_over(run: Run, corpus: Corpus, rows: int | None) -> _Sums:
    sums = _Sums()
    selections = list(corpus.select_val(run.job.train.batch_size, rows))
    for batch in own_batches(run, selections.__getitem__, len(selections), training=False):
        result = run.engine.evaluate(batch)
        if result.targets:
            sums.add(result.targets, {"loss": result.loss * result.targets, **result.metrics})
        if run.stop.poll():
            break
    return sums
