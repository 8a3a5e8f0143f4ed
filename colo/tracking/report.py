"""report.html for a run and for a sweep: one self-contained page each, made from the files in the run folders."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from colo.tracking.charts import COLOURS, Point, Series, line_chart, swatch, timeline_chart
from colo.tracking.files import read_json, read_metrics, write_text
from colo.tracking.page import chart_grid, page, preformatted, status_label, tiles


@dataclass(frozen=True)
class _Figure:
    """A number that a report shows: its key in a JSON file, its title, and how to write it."""

    key: str
    title: str
    template: str

    def text(self, values: dict[str, Any]) -> str:
        """Empty where `values` lacks it."""
        if values.get(self.key) is None:
            return ""
        return self.template.format(values[self.key])


_SUMMARY_FIGURES = (
    _Figure("val_loss", "Validation loss", "{:.4f}"),
    _Figure("val_accuracy", "Accuracy", "{:.2%}"),
    _Figure("loss", "Training loss", "{:.4f}"),
    _Figure("steps", "Steps", "{:,}"),
    _Figure("step_s", "Step time", "{:.3g} s"),
    _Figure("tokens_per_s", "Tokens/s", "{:,.0f}"),
    _Figure("mfu", "MFU", "{:.1%}"),
    _Figure("peak_memory_mib", "Peak memory", "{:,.0f} MiB"),
)
_PLAN_FIGURES = (
    _Figure("predicted_step_s", "Predicted step time", "{:.3g} s"),
    _Figure("predicted_memory_mib", "Predicted tensor memory", "{:,.0f} MiB"),
    _Figure("stored_sharded_fraction", "Weights split at rest", "{:.0%}"),
    _Figure("compute_sharded_fraction", "Weights split in use", "{:.0%}"),
)
# The keys of metrics.jsonl that get a chart beside the losses', and the chart's title.
_CURVES = {
    "val_accuracy": "Validation accuracy",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_s": "Tokens per second",
    "peak_memory_mib": "Peak memory of the largest rank, MiB",
    "bubble": "Pipeline bubble",
}
_SWEEP_CURVES = ("val_accuracy", "grad_norm", "tokens_per_s")


@dataclass(frozen=True)
class SweepRun:
    """One job of a sweep. `name` is what sets it apart, such as its overrides."""

    name: str
    folder: Path
    status: str
    error: str | None = None


@dataclass(frozen=True)
class _RunWithSummary:
    run: SweepRun
    summary: dict[str, Any]  # empty if the run's folder has none

    @property
    def finished(self) -> bool:
        # Both must say so: a job that was refused may still have the summary of an earlier run in its folder.
        return self.run.status == "finished" and self.summary.get("status") == "finished"


def write_run_report(run_dir: Path, config: dict[str, Any], plan_text: str) -> Path:
    """Write the run's report.html, and return its path."""
    summary = read_json(run_dir / "summary.json")
    timeline = read_json(run_dir / "timeline.json")
    plan = read_json(run_dir / "plan.json")

    body = [_run_heading(run_dir.name, summary), _figure_tiles(summary, _SUMMARY_FIGURES)]
    if summary.get("differences"):
        body.append("<h2>Differences from one device</h2>")
        for difference in summary["differences"]:
            body.append(preformatted(difference, wrap=True))
    if summary.get("error"):
        body.append(f"<h2>Error</h2>{preformatted(summary['error'], wrap=True)}<h2>Curves</h2>")
    if timeline:
        body.append(chart_grid([timeline_chart(timeline)]))
    body.append(chart_grid(_run_charts(read_metrics(run_dir), summary)))
    if summary.get("sample"):
        body.append(f"<h2>Sample</h2>{preformatted(summary['sample'], wrap=True)}")
    body.append(f"<h2>Plan</h2>{_figure_tiles(plan, _PLAN_FIGURES)}{preformatted(plan_text)}")
    config_text = "\n".join(_config_lines(config))
    body.append(f"<details><summary>Config</summary>{preformatted(config_text)}</details>")

    write_text(run_dir / "report.html", page(run_dir.name, body))
    return run_dir / "report.html"


def write_sweep_report(sweep_dir: Path, runs: Sequence[SweepRun]) -> Path:
    """Write the sweep's report.html from its runs' folders, which need not exist, and return its path."""
    sweep_dir = Path(sweep_dir)
    results = [_RunWithSummary(run, read_json(Path(run.folder) / "summary.json")) for run in runs]
    if _any_has(results, "val_loss"):
        ranked = _best_first(results, "val_loss")
        ranked_by = "validation loss"
    else:
        ranked = _best_first(results, "loss")
        ranked_by = "training loss"
    body = [
        f"<h1>{escape(sweep_dir.name)}</h1><p>{len(runs)} runs, ranked by {ranked_by}</p>",
        f'<div class="table">{_sweep_table(ranked, sweep_dir)}</div><h2>Curves</h2>',
        chart_grid(_sweep_charts(ranked)),
    ]
    sweep_dir.mkdir(parents=True, exist_ok=True)
    write_text(sweep_dir / "report.html", page(sweep_dir.name, body))
    return sweep_dir / "report.html"


def plan_page(plan_text: str) -> str:
    """The plan alone, as a panel for W&B."""
    return page("Plan", [preformatted(plan_text)])


def timeline_page(timeline: dict[str, Any]) -> str:
    """The pipeline's timeline alone, as a panel for W&B."""
    return page("Pipeline", [timeline_chart(timeline)])


def _run_heading(name: str, summary: dict[str, Any]) -> str:
    facts = []
    for group, option in summary["layout"].items():
        if option != "none":
            facts.append(f"{group} {option}")
    facts.append(f"{summary['parameters']:,} parameters")
    return f"<h1>{escape(name)}</h1><p>{status_label(summary['status'])} · {escape(' · '.join(facts))}</p>"


def _run_charts(rows: list[dict[str, Any]], summary: dict[str, Any]) -> list[str]:
    training = Series("training", _points(rows, "loss"))
    validation = Series("validation", _validation_points(rows, summary), COLOURS[1])
    charts = [line_chart("Loss", [training, validation], legend=True)]
    for key, title in _CURVES.items():
        charts.append(line_chart(title, [Series(title, _points(rows, key))], from_zero=True))
    return charts


def _any_has(results: list[_RunWithSummary], key: str) -> bool:
    return any(result.summary.get(key) is not None for result in results)


def _best_first(results: list[_RunWithSummary], key: str) -> list[_RunWithSummary]:
    """The finished runs from the lowest value of `key` up, then the others likewise."""

    def order(result: _RunWithSummary) -> tuple[bool, float]:
        value = result.summary.get(key)
        if value is None:
            value = math.inf
        return not result.finished, value

    return sorted(results, key=order)


def _colour_of(place: int) -> str:
    """A run has one colour in the table and in every chart, so the table is the legend."""
    return COLOURS[place % len(COLOURS)]


def _sweep_table(ranked: list[_RunWithSummary], sweep_dir: Path) -> str:
    figures = [figure for figure in _SUMMARY_FIGURES if _any_has(ranked, figure.key)]
    table = "<tr><th>#<th>Run<th>Status"
    for figure in figures:
        table += f"<th>{figure.title}"
    for place, result in enumerate(ranked):
        number = place + 1 if result.finished else ""
        name = _name_cell(result.run, _colour_of(place), sweep_dir)
        table += f"<tr><td>{number}<td>{name}<td>{status_label(result.run.status)}"
        for figure in figures:
            table += f'<td class="number">{escape(figure.text(result.summary))}'
    return f"<table>{table}</table>"


def _name_cell(run: SweepRun, colour: str, sweep_dir: Path) -> str:
    """The run's name, linked to its own report if it has one, and above its error."""
    cell = swatch(colour, run.name)
    own_report = Path(run.folder) / "report.html"
    if own_report.exists():
        link = quote(Path(os.path.relpath(own_report, sweep_dir)).as_posix())
        cell = f'<a href="./{link}">{cell}</a>'
    if run.error:
        cell += f"<small>{escape(run.error)}</small>"
    return cell


def _sweep_charts(ranked: list[_RunWithSummary]) -> list[str]:
    """A chart for each metric, with a line for each run."""
    lines_by_title: dict[str, list[Series]] = {}
    for place, result in enumerate(ranked):
        rows = read_metrics(Path(result.run.folder))
        curves = {"Training loss": _points(rows, "loss"), "Validation loss": _validation_points(rows, result.summary)}
        for key in _SWEEP_CURVES:
            curves[_CURVES[key]] = _points(rows, key)
        for title, points in curves.items():
            lines_by_title.setdefault(title, []).append(Series(result.run.name, points, _colour_of(place)))
    return [line_chart(title, lines) for title, lines in lines_by_title.items()]


def _points(rows: list[dict[str, Any]], key: str) -> list[Point]:
    return [(row["step"], row[key]) for row in rows if row.get(key) is not None]


def _validation_points(rows: list[dict[str, Any]], summary: dict[str, Any]) -> list[Point]:
    # metrics.jsonl starts at step 1, so the evaluation before training is in the summary only.
    before_training = {"step": 0, "val_loss": summary.get("initial_val_loss")}
    return _points([before_training, *rows], "val_loss")


def _figure_tiles(values: dict[str, Any], figures: Sequence[_Figure]) -> str:
    shown = {}
    for figure in figures:
        text = figure.text(values)
        if text:
            shown[figure.title] = text
    return tiles(shown)


def _config_lines(config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """The config as overrides, such as `optim.lr=0.001`."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _config_lines(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield f"{prefix}{key}={value}"
        else:
            yield f"{prefix}{key}={json.dumps(value, default=str)}"
