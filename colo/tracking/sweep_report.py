"""A sweep's report.html: its jobs ranked, their means over seeds, and their curves laid over each other."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from urllib.parse import quote

from colo.tracking.charts import COLOURS, Point, Series, line_chart, swatch
from colo.tracking.figures import HEADLINE, points_of, text_of, title_of, training_points, validation_points
from colo.tracking.files import read_json, read_metrics, write_text
from colo.tracking.page import chart_grid, page, status_label
from colo.tracking.ranking import JobOutcome, Ranking, SweepResults

_COLUMNS = (*HEADLINE, "predicted_step_s", "predicted_memory_mib")
_CURVES = ("val_loss", "loss", "val_accuracy", "val_token_accuracy", "grad_norm", "tokens_per_s")
_DIVERGED = 0.25  # a run whose loss rises by this share of its first one does not set the charts' scale


@dataclass(frozen=True)
class SweepRun:
    """One job of a sweep. `name` is what sets it apart, such as its overrides."""

    name: str
    folder: Path
    status: str
    error: str | None = None


def write_sweep_report(sweep_dir: Path, runs: Sequence[SweepRun]) -> Path:
    """Write the sweep's report.html from its runs' folders, which need not exist, and return its path."""
    jobs = []
    for number, run in enumerate(runs):
        summary = read_json(Path(run.folder) / "summary.json")
        job = JobOutcome(number, run.name, str(run.folder), run.status, run.error)
        # A job that was refused may still have the summary of an earlier run in its folder.
        if summary.get("status") == run.status:
            job.record(summary)
        jobs.append(job)
    return write_ranked_report(Path(sweep_dir), SweepResults(jobs, Ranking()))


def write_ranked_report(sweep_dir: Path, results: SweepResults) -> Path:
    """`write_sweep_report`, for jobs that are already ranked."""
    order = "highest" if results.maximises else "lowest"
    about = f"{len(results.jobs)} runs, ranked by {results.metric}, {order} first"
    body = [f"<h1>{escape(sweep_dir.name)}</h1><p>{escape(about)}</p>"]
    if results.groups:
        body.append(f"<h2>Mean and standard deviation over seeds</h2>{_seeds_table(results)}<h2>Runs</h2>")
    body.append(_jobs_table(results, sweep_dir))
    charts = _charts(results)
    if any(charts):
        body.append(f"<h2>Curves</h2>{chart_grid(charts)}")
    sweep_dir.mkdir(parents=True, exist_ok=True)
    write_text(sweep_dir / "report.html", page(sweep_dir.name, body))
    return sweep_dir / "report.html"


def _colour_of(job: JobOutcome, results: SweepResults) -> str:
    """A run has one colour in the tables and in every chart, so the tables are the legend. Seeds share theirs."""
    group = results.group_of(job)
    place = results.groups.index(group) if group and len(results.groups) > 1 else results.jobs.index(job)
    return COLOURS[place % len(COLOURS)]


def _table(headings: Sequence[str], rows: Sequence[str]) -> str:
    head = "".join(f"<th>{escape(heading)}" for heading in headings)
    return f'<div class="table"><table><tr>{head}{"".join(rows)}</table></div>'


def _seeds_table(results: SweepResults) -> str:
    columns = results.columns(["val_loss", "val_accuracy", "val_token_accuracy", "loss"])
    rows = []
    for place, group in enumerate(results.groups, 1):
        number = place if group.values(results.metric) else ""
        row = f"<tr><td>{number}<td>{swatch(_colour_of(group.jobs[0], results), group.name)}"
        for key in columns:
            text = text_of(key, group.mean(key))
            if (spread := group.spread(key)) is not None:
                text += f" ± {text_of(key, spread)}"
            row += f'<td class="number">{escape(text)}'
        rows.append(f'{row}<td class="number">{group.count(results.metric)}')
    return _table(["#", "Setting", *map(title_of, columns), "Seeds"], rows)


def _jobs_table(results: SweepResults, sweep_dir: Path) -> str:
    columns = results.columns(_COLUMNS)
    rows = []
    for place, job in enumerate(results.jobs, 1):
        number = place if results.is_ranked(job) else ""
        row = f"<tr><td>{number}<td>{_name_cell(job, _colour_of(job, results), sweep_dir)}"
        for key in columns:
            row += f'<td class="number">{escape(text_of(key, job.metrics.get(key)))}'
        rows.append(row)
    return _table(["#", "Run", *map(title_of, columns)], rows)


def _name_cell(job: JobOutcome, colour: str, sweep_dir: Path) -> str:
    """The run's name, linked to its own report if it has one, and then why it did not finish."""
    cell = swatch(colour, job.name)
    own_report = Path(job.folder) / "report.html"
    if own_report.exists():
        link = quote(Path(os.path.relpath(own_report, sweep_dir)).as_posix())
        cell = f'<a href="./{link}">{cell}</a>'
    if job.error:
        cell += f"<details><summary>{escape(job.status)}</summary><small>{escape(job.error)}</small></details>"
    elif not job.finished:
        cell += f"<br>{status_label(job.status)}"
    return cell


def _charts(results: SweepResults) -> list[str]:
    """A chart for each metric, with a line for each run."""
    lines: dict[str, list[Series]] = {key: [] for key in (results.metric.removeprefix("best_"), *_CURVES)}
    for job in results.jobs:
        rows = read_metrics(Path(job.folder))
        curves = {key: points_of(rows, key) for key in lines}
        curves["loss"] = training_points(rows)
        curves["val_loss"] = validation_points(rows, read_json(Path(job.folder) / "summary.json"))
        diverged = _has_diverged(curves["loss"]) or _has_diverged(curves["val_loss"])
        for key, points in curves.items():
            # A divergence does nothing to a run's speed, and an accuracy has its bounds.
            is_bounded = key == "tokens_per_s" or key.endswith("accuracy")
            lines[key].append(Series(job.name, points, _colour_of(job, results), is_bounded or not diverged))
    return [line_chart(title_of(key), series) for key, series in lines.items()]


def _has_diverged(losses: Sequence[Point]) -> bool:
    """Whether the loss has at any time been well above where it began. It may have recovered since."""
    if not losses:
        return False
    _, first = losses[0]
    return any(not math.isfinite(loss) or loss > first + _DIVERGED * abs(first) for _, loss in losses)
