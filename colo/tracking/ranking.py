"""A sweep's results: each job's figures, the metric that ranks them, and their means over seeds."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from colo.errors import ColoError
from colo.tracking.files import read_metrics

# With no metric named, the first of these that there is ranks the jobs.
_DEFAULT_METRICS = ("val_loss", "loss", "predicted_step_s")
# A metric with one of these words in its name is better when higher, unless it also has one of the others.
_HIGHER_IS_BETTER = re.compile(
    r"(^|_)(acc|accuracy|accuracies|f1|precision|recall|auc|iou|mcc|r2|pearson|spearman|correlation|bleu|rouge|"
    r"score|rewards?|margins?|mfu|per_s)($|_)"
)
_LOWER_IS_BETTER = re.compile(r"(^|_)(loss|error)($|_)")
_NOT_FIGURES = ("format_version", "step", "signal", "seed")


def higher_is_better(metric: str) -> bool:
    """Going by the words in its name."""
    name = metric.partition("/")[0]  # what follows the slash is the user's name for a source
    return bool(_HIGHER_IS_BETTER.search(name)) and not _LOWER_IS_BETTER.search(name)


@dataclass
class JobOutcome:
    """How one job of a sweep ended."""

    number: int
    name: str
    folder: str
    status: str = "finished"  # or skipped, failed, interrupted
    error: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)  # the swept keys, with their values as typed

    @property
    def finished(self) -> bool:
        return self.status in ("finished", "skipped")

    def record(self, summary: Mapping[str, Any]) -> None:
        """Keep the numbers of a run's summary or plan, and the last value of each metric that those lack."""
        rows = read_metrics(Path(self.folder)) if "status" in summary else []  # a plan has no status, and no metrics
        for values in (*rows, summary):
            for name, value in values.items():
                if type(value) not in (int, float) or name in _NOT_FIGURES:
                    continue
                if math.isfinite(value):
                    self.metrics[name] = value
                else:
                    self.metrics.pop(name, None)  # an earlier value must not stand for it


@dataclass(frozen=True)
class Ranking:
    """The `sweep.*` keys: the metric that ranks the jobs, and whether its `goal` is `min` or `max`."""

    metric: str | None = None
    goal: str | None = None

    def __post_init__(self) -> None:
        if self.goal not in (None, "min", "max"):
            raise ColoError(f"sweep.goal={self.goal} is not known. Use min or max.")

    @property
    def maximises(self) -> bool:
        if self.goal is not None:
            return self.goal == "max"
        return higher_is_better(self.metric or "")

    def metric_for(self, jobs: Sequence[JobOutcome]) -> str:
        """The metric that was named, or else the first of the usual ones that a finished job has."""
        if self.metric is not None:
            return self.metric
        finished = [job for job in jobs if job.finished]
        if finished and all("best_val_loss" in job.metrics for job in finished):
            return "best_val_loss"  # they keep or stop at their best step, so the last loss is not their result
        for name in _DEFAULT_METRICS:
            if any(name in job.metrics for job in finished):
                return name
        return _DEFAULT_METRICS[0]

    def cost(self, value: float | None) -> float:
        """A value of the metric as a number that is lower when better. Having none is worst."""
        if value is None:
            return math.inf
        return -value if self.maximises else value


@dataclass(frozen=True)
class SeedGroup:
    """The jobs that differ only in `seed`."""

    settings: dict[str, str]  # the swept keys but `seed`
    jobs: list[JobOutcome]

    @property
    def name(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items()) or "all jobs"

    def values(self, metric: str) -> list[float]:
        """One for each seed that has finished."""
        # A sweeper may ask for the same job twice, which is one run in one folder.
        by_folder = {job.folder: job.metrics[metric] for job in self.jobs if job.finished and metric in job.metrics}
        return list(by_folder.values())

    def mean(self, metric: str) -> float | None:
        values = self.values(metric)
        return statistics.fmean(values) if values else None

    def spread(self, metric: str) -> float | None:
        """The sample standard deviation, which takes two seeds."""
        values = self.values(metric)
        return statistics.stdev(values) if len(values) > 1 else None

    def count(self, metric: str) -> str:
        """`3`, or `2 of 3` if a seed has no result."""
        finished = len(self.values(metric))
        started = len({job.folder for job in self.jobs})
        return str(started) if finished == started else f"{finished} of {started}"


class SweepResults:
    """A sweep's `jobs` with the best first, and their `groups` likewise. There are none unless the seed is swept."""

    def __init__(self, jobs: Sequence[JobOutcome], ranking: Ranking) -> None:
        self.metric = ranking.metric_for(jobs)
        self.maximises = ranking.maximises

        def job_order(job: JobOutcome) -> tuple[bool, float, int]:
            return not job.finished, ranking.cost(job.metrics.get(self.metric)), job.number

        def group_order(group: SeedGroup) -> tuple[bool, float]:
            # The mean of the seeds that survived would flatter a setting that diverges on others.
            has_failed = any(job.status == "failed" for job in group.jobs)
            mean = group.mean(self.metric)
            return has_failed or mean is None, ranking.cost(mean)

        self.jobs = sorted(jobs, key=job_order)
        self.groups = sorted(_group_over_seeds(self.jobs), key=group_order)

    def is_ranked(self, job: JobOutcome) -> bool:
        return job.finished and self.metric in job.metrics

    def columns(self, usual: Sequence[str]) -> list[str]:
        """The ranking metric and then the `usual` ones, as far as any job has them."""
        names = dict.fromkeys((self.metric, *usual))
        return [name for name in names if any(name in job.metrics for job in self.jobs)]

    def group_of(self, job: JobOutcome) -> SeedGroup | None:
        return next((group for group in self.groups if job in group.jobs), None)


def _group_over_seeds(jobs: Sequence[JobOutcome]) -> list[SeedGroup]:
    if len({job.settings.get("seed") for job in jobs}) < 2:
        return []
    groups: dict[tuple[tuple[str, str], ...], SeedGroup] = {}
    for job in jobs:
        others = {key: value for key, value in job.settings.items() if key != "seed"}
        groups.setdefault(tuple(sorted(others.items())), SeedGroup(others, [])).jobs.append(job)
    return list(groups.values())
