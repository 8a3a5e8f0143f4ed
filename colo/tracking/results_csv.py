"""A sweep's results.csv: one row for each job, for a spreadsheet or a data frame."""

from __future__ import annotations

import csv
import io
import os
import re
from pathlib import Path
from typing import Any

from colo.tracking.files import write_text
from colo.tracking.ranking import JobOutcome, SweepResults

_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")  # how a cell starts that a spreadsheet would evaluate


def write_results(sweep_dir: Path, results: SweepResults) -> Path:
    """Write the file with the best job first, and return its path."""
    setting_names: dict[str, None] = {}
    metric_names: dict[str, None] = {}
    for job in results.jobs:
        setting_names |= dict.fromkeys(job.settings)
        metric_names |= dict.fromkeys(job.metrics)
    metrics = results.columns(sorted(metric_names.keys() - setting_names.keys()))
    over_seeds = [f"{results.metric}_mean", f"{results.metric}_std", "seeds"] if results.groups else []

    rows: list[list[Any]] = [["rank", "job", *setting_names, "status", *over_seeds, *metrics, "folder", "error"]]
    for place, job in enumerate(results.jobs, 1):
        row: list[Any] = [place if results.is_ranked(job) else None, job.number]
        row += [job.settings.get(name) for name in setting_names]
        row.append("finished" if job.finished else job.status)
        row += _over_seeds(results, job)
        row += [job.metrics.get(name) for name in metrics]
        row += [os.path.relpath(job.folder, sweep_dir), (job.error or "").partition("\n")[0]]
        rows.append(row)

    output = io.StringIO()
    csv.writer(output).writerows(map(_as_text, row) for row in rows)
    text = output.getvalue()
    # Excel reads UTF-8 only after a byte-order mark. Other readers trip over one, so plain ASCII gets none.
    write_text(sweep_dir / "results.csv", text if text.isascii() else f"\ufeff{text}")
    return sweep_dir / "results.csv"


def _over_seeds(results: SweepResults, job: JobOutcome) -> list[float | None]:
    """The mean, the spread and the count of the ranking metric in this job's group, if the seed is swept."""
    group = results.group_of(job)
    if group is None:
        return []
    return [group.mean(results.metric), group.spread(results.metric), len(group.values(results.metric))]


def _as_text(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
