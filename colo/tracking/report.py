"""A run's report.html: one self-contained page, made from the files in the run folder."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from colo.tracking.charts import COLOURS, Series, line_chart, timeline_chart
from colo.tracking.figures import HEADLINE, points_of, text_of, title_of, training_points, validation_points
from colo.tracking.files import read_json, read_metrics, read_samples, write_text
from colo.tracking.page import chart_grid, page, preformatted, status_label, tiles

_PLAN_FIGURES = ("stored_sharded_fraction", "compute_sharded_fraction")
# The charts that say how the model does come first. Any that a model's own figures get follow, and then these.
_QUALITY_CHARTS = {"perplexity": "Perplexity", "accuracy": "Accuracy", "token_accuracy": "Token accuracy"}
_TRAINING_CHARTS = {
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "loss_scale": "Loss scale",
    "tokens_per_s": "Tokens per second",
    "peak_memory_mib": "Peak memory of the largest rank, MiB",
    "bubble": "Pipeline bubble",
}
# Counters, and what another chart shows already.
_WITHOUT_CHART = ("step", "tokens", "epoch", "step_s", "mfu", "loss", "mean_loss", "val_loss")


def write_run_report(run_dir: Path, config: dict[str, Any], plan_text: str) -> Path:
    """Write the run's report.html, and return its path."""
    summary = read_json(run_dir / "summary.json")
    timeline = read_json(run_dir / "timeline.json")
    plan = read_json(run_dir / "plan.json")
    rows = read_metrics(run_dir)

    other_validation = [key for key in summary if key.startswith(("val_", "best_val_")) and key not in HEADLINE]
    body = [_run_heading(run_dir.name, summary), _figure_tiles(summary, [*HEADLINE, *other_validation])]
    if summary.get("differences"):
        body.append("<h2>Differences from one device</h2>")
        for difference in summary["differences"]:
            body.append(preformatted(difference, wrap=True))
    if summary.get("error"):
        body.append(f"<h2>Error</h2>{preformatted(summary['error'], wrap=True)}")
    has_trained = any("loss" in row for row in rows)
    if has_trained:
        body.append(f"<h2>Curves</h2>{chart_grid(_run_charts(rows, summary))}")
    if timeline:
        body.append(chart_grid([timeline_chart(timeline)]))
    body.append(_latest_samples(read_samples(run_dir)))
    if summary.get("sample"):
        body.append(f"<h2>Sample</h2>{preformatted(summary['sample'], wrap=True)}")
    body.append(f"<h2>Plan</h2>{_beside_the_measured(plan, summary)}")
    body.append(_figure_tiles(plan, _PLAN_FIGURES) + preformatted(plan_text))
    config_text = "\n".join(_config_lines(config))
    body.append(f"<details><summary>Config</summary>{preformatted(config_text)}</details>")

    write_text(run_dir / "report.html", page(run_dir.name, body))
    return run_dir / "report.html"


def plan_page(plan_text: str) -> str:
    """The plan alone, as a panel for W&B."""
    return page("Plan", [preformatted(plan_text)])


def timeline_page(timeline: dict[str, Any]) -> str:
    """The pipeline's timeline alone, as a panel for W&B."""
    return page("Pipeline", [timeline_chart(timeline)])


def _run_heading(name: str, summary: dict[str, Any]) -> str:
    facts = ["stopped early"] if summary.get("stopped_early") else []
    for group, option in summary["layout"].items():
        if option != "none":
            facts.append(f"{group} {option}")
    facts.append(f"{summary['parameters']:,} parameters")
    if summary.get("trainable_parameters") not in (None, 0, summary["parameters"]):
        facts.append(f"{summary['trainable_parameters']:,} trainable")
    return f"<h1>{escape(name)}</h1><p>{status_label(summary['status'])} · {escape(' · '.join(facts))}</p>"


def _run_charts(rows: list[dict[str, Any]], summary: dict[str, Any]) -> list[str]:
    best_step = summary.get("best_step")
    training = Series("training", training_points(rows))
    validation = Series("validation", validation_points(rows, summary), COLOURS[1])
    charts = [line_chart("Loss", [training, validation], legend=True, best_step=best_step)]

    lines_by_chart = _lines_by_chart(rows)
    if "lr/" in lines_by_chart:
        lines_by_chart["lr"] = lines_by_chart.pop("lr/")  # `lr` is one of the groups' rates
    titles = {"val_loss/": "Validation loss by source", **_QUALITY_CHARTS}
    for chart in lines_by_chart:
        if chart not in titles and chart not in _TRAINING_CHARTS:
            titles[chart] = chart.removesuffix("/")
    for chart, title in titles.items():
        charts.append(line_chart(title, lines_by_chart.get(chart, []), legend=True, best_step=best_step))
    for chart, title in _TRAINING_CHARTS.items():
        lines = lines_by_chart.get(chart, [])
        charts.append(line_chart(title, lines, legend=len(lines) > 1, from_zero=True))
    return charts


def _lines_by_chart(rows: list[dict[str, Any]]) -> dict[str, list[Series]]:
    """`name` and `val_name` share the chart `name`. `name/a` and `name/b` share the chart `name/`."""
    keys: dict[str, Any] = {}
    for row in rows:
        keys |= row
    charts: dict[str, list[Series]] = {}
    for key in keys:
        if key in _WITHOUT_CHART:
            continue
        name, slash, part = key.partition("/")
        if slash:
            lines = charts.setdefault(name + slash, [])
            lines.append(Series(part, points_of(rows, key), COLOURS[len(lines) % len(COLOURS)]))
        elif key.startswith("val_"):
            line = Series("validation", points_of(rows, key), COLOURS[1])
            charts.setdefault(key.removeprefix("val_"), []).append(line)
        else:
            charts.setdefault(key, []).append(Series("training", points_of(rows, key)))
    return charts


def _latest_samples(samples: list[dict[str, Any]]) -> str:
    """Each prompt of the last evaluation, with its completion. Empty if the run has none."""
    if not samples:
        return ""
    step = samples[-1]["step"]
    html = f"<h2>Samples at step {step:,}</h2>"
    for sample in samples:
        if sample["step"] == step:
            prompt, completion = escape(str(sample["prompt"])), escape(str(sample["completion"]))
            html += f'<pre class="wrap sample"><span>{prompt}</span>{completion}</pre>'
    return html


def _beside_the_measured(plan: dict[str, Any], summary: dict[str, Any]) -> str:
    """Each prediction, and then what the run showed. A CPU rank's measured memory has the process's own too."""
    pairs = {"predicted_step_s": "step_s", "predicted_memory_mib": "peak_memory_mib"}
    values = {}
    for predicted, measured in pairs.items():
        if plan.get(predicted):
            values[title_of(predicted)] = text_of(predicted, plan[predicted])
            if summary.get(measured):
                values[f"Measured {title_of(measured).lower()}"] = text_of(measured, summary[measured])
    return tiles(values) if values else ""


def _figure_tiles(values: dict[str, Any], keys: Sequence[str]) -> str:
    return tiles({title_of(key): text_of(key, values[key]) for key in keys if values.get(key) is not None})


def _config_lines(config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """The config as overrides, such as `optim.lr=0.001`."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _config_lines(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield f"{prefix}{key}={value}"
        else:
            yield f"{prefix}{key}={json.dumps(value, default=str)}"
