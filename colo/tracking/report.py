"""report.html for a run and for a sweep: one self-contained page each, in which users' text stays text."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from colo.tracking.charts import COLOURS, Series, line_chart, swatch, timeline_chart
from colo.tracking.files import read_json, read_metrics, write_text

_STYLE = """
:root{color-scheme:light dark;--ink:#1d2330;--soft:#667085;--line:#e3e6ec;--card:#fff;--page:#f6f7f9}
@media(prefers-color-scheme:dark){:root{--ink:#e6e9ef;--soft:#98a2b3;--line:#303643;--card:#1b1f27;--page:#12151b}}
body{font:14px/1.45 system-ui,sans-serif;color:var(--ink);background:var(--page);max-width:1120px;margin:auto;
padding:20px}
h1{font-size:22px;margin:0;overflow-wrap:anywhere}h2{font-size:16px;margin:22px 0 8px}
p{color:var(--soft);margin:2px 0 14px}a{color:inherit}summary{cursor:pointer;font-weight:600;margin:22px 0 8px}
figure,pre,.tile,.table{background:var(--card);border:1px solid var(--line);border-radius:8px;margin:0;
padding:10px 14px}
pre,.table{overflow-x:auto}pre{font-size:12px}pre.wrap{white-space:pre-wrap;overflow-wrap:anywhere}
.tiles,.charts{display:grid;gap:10px;margin-bottom:10px}
.tiles{grid-template-columns:repeat(auto-fit,minmax(120px,1fr))}
.charts{grid-template-columns:repeat(auto-fit,minmax(min(420px,100%),1fr))}
.tile{color:var(--soft)}.tile b{display:block;font-size:19px;color:var(--ink)}
table{border-collapse:collapse;width:100%}th{color:var(--soft);font-weight:500}
th,td{text-align:left;padding:5px 14px 5px 0;vertical-align:top}tr+tr{border-top:1px solid var(--line)}
td.number{font-variant-numeric:tabular-nums;white-space:nowrap}td small{display:block;white-space:pre-wrap}
.failed,td small{color:#d0475b}.finished{color:#2f9e6b}.interrupted{color:#c98a14}
.key{overflow-wrap:anywhere}figcaption .key{margin-left:14px;color:var(--soft)}
.key i{display:inline-block;width:10px;height:10px;border-radius:2px;margin-right:6px}
svg{display:block;width:100%;margin-top:6px}polyline{fill:none;stroke-width:1.7;stroke-linejoin:round}
polyline:hover{stroke-width:3.5}.grid{stroke:var(--line)}text{font-size:11px}.tick{fill:var(--soft)}
.inside{fill:#fff;pointer-events:none}
"""
_FIGURES = (
    ("val_loss", "Validation loss", "{:.4f}"),
    ("val_accuracy", "Accuracy", "{:.2%}"),
    ("loss", "Training loss", "{:.4f}"),
    ("steps", "Steps", "{:,}"),
    ("step_s", "Step time", "{:.3g} s"),
    ("tokens_per_s", "Tokens/s", "{:,.0f}"),
    ("mfu", "MFU", "{:.1%}"),
    ("peak_memory_mib", "Peak memory", "{:,.0f} MiB"),
)
_CURVES = {
    "val_accuracy": "Validation accuracy",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_s": "Tokens per second",
    "peak_memory_mib": "Peak memory of the largest rank, MiB",
    "bubble": "Pipeline bubble",
}
_PLAN_FIGURES = (
    ("predicted_step_s", "Predicted step time", "{:.3g} s"),
    ("predicted_memory_mib", "Predicted tensor memory", "{:,.0f} MiB"),
    ("stored_sharded_fraction", "Weights split at rest", "{:.0%}"),
    ("compute_sharded_fraction", "Weights split in use", "{:.0%}"),
)


@dataclass(frozen=True)
class SweepRun:
    """One job of a sweep. `name` is what sets it apart, such as its overrides."""

    name: str
    folder: Path
    status: str
    error: str | None = None


def write_run_report(run_dir: Path, config: dict[str, Any], plan_text: str) -> Path:
    summary, rows = read_json(run_dir / "summary.json"), read_metrics(run_dir)
    losses = [
        Series("training", _points(rows, "loss")),
        Series("validation", _validation_points(rows, summary), COLOURS[1]),
    ]
    charts = [line_chart("Loss", losses, legend=True)]
    charts += [line_chart(title, [Series(title, _points(rows, key))], from_zero=True) for key, title in _CURVES.items()]
    about = [f"{key} {value}" for key, value in summary["layout"].items() if value != "none"]
    about.append(f"{summary['parameters']:,} parameters")
    body = [f"<h1>{escape(run_dir.name)}</h1><p>{_status(summary['status'])} · {escape(' · '.join(about))}</p>"]
    body.append(_tiles(summary, _FIGURES))
    if summary.get("differences"):
        body.append("<h2>Differences from one device</h2>")
        body += [_pre(difference, wrap=True) for difference in summary["differences"]]
    if summary.get("error"):
        body.append(f"<h2>Error</h2>{_pre(summary['error'], wrap=True)}<h2>Curves</h2>")
    if timeline := read_json(run_dir / "timeline.json"):
        body.append(f'<div class="charts">{timeline_chart(timeline)}</div>')
    body.append(f'<div class="charts">{"".join(charts)}</div>')
    if summary.get("sample"):
        body.append(f"<h2>Sample</h2>{_pre(summary['sample'], wrap=True)}")
    body.append(f"<h2>Plan</h2>{_tiles(read_json(run_dir / 'plan.json'), _PLAN_FIGURES)}{_pre(plan_text)}")
    body.append(f"<details><summary>Config</summary>{_pre(chr(10).join(_config_lines(config)))}</details>")
    write_text(run_dir / "report.html", _page(run_dir.name, body))
    return run_dir / "report.html"


def write_sweep_report(sweep_dir: Path, runs: Sequence[SweepRun]) -> Path:
    """Writes the sweep's report.html from its runs' folders, which need not exist, and returns its path."""
    sweep_dir = Path(sweep_dir)
    summaries = [read_json(Path(run.folder) / "summary.json") for run in runs]
    score = "val_loss" if any(summary.get("val_loss") is not None for summary in summaries) else "loss"
    # A job that was refused may still have the summary of an earlier run in its folder.
    finished = [run.status == summary.get("status") == "finished" for run, summary in zip(runs, summaries, strict=True)]

    def ranking(index: int) -> tuple[bool, float]:
        value = summaries[index].get(score)
        return not finished[index], math.inf if value is None else value

    columns = [column for column in _FIGURES if any(summary.get(column[0]) is not None for summary in summaries)]
    table = ["<tr><th>#<th>Run<th>Status" + "".join(f"<th>{title}" for _, title, _ in columns)]
    curves: dict[str, list[Series]] = {"Training loss": [], "Validation loss": []}
    for place, index in enumerate(sorted(range(len(runs)), key=ranking)):
        run, summary, colour = runs[index], summaries[index], COLOURS[place % len(COLOURS)]
        rows = read_metrics(Path(run.folder))
        curves["Training loss"].append(Series(run.name, _points(rows, "loss"), colour))
        curves["Validation loss"].append(Series(run.name, _validation_points(rows, summary), colour))
        for key in ("val_accuracy", "grad_norm", "tokens_per_s"):
            curves.setdefault(_CURVES[key], []).append(Series(run.name, _points(rows, key), colour))
        name = swatch(colour, run.name)
        if (page := Path(run.folder) / "report.html").exists():
            name = f'<a href="./{quote(Path(os.path.relpath(page, sweep_dir)).as_posix())}">{name}</a>'
        error = f"<small>{escape(run.error)}</small>" if run.error else ""
        cells = "".join(f'<td class="number">{_figure(summary, key, style)}' for key, _, style in columns)
        rank = place + 1 if finished[index] else ""
        table.append(f"<tr><td>{rank}<td>{name}{error}<td>{_status(run.status)}{cells}")
    ranked_by = "validation" if score == "val_loss" else "training"
    body = [
        f"<h1>{escape(sweep_dir.name)}</h1><p>{len(runs)} runs, ranked by {ranked_by} loss</p>",
        f'<div class="table"><table>{"".join(table)}</table></div><h2>Curves</h2>',
        f'<div class="charts">{"".join(line_chart(title, series) for title, series in curves.items())}</div>',
    ]
    sweep_dir.mkdir(parents=True, exist_ok=True)
    write_text(sweep_dir / "report.html", _page(sweep_dir.name, body))
    return sweep_dir / "report.html"


def plan_page(plan_text: str) -> str:
    return _page("Plan", [_pre(plan_text)])


def timeline_page(timeline: dict[str, Any]) -> str:
    return _page("Pipeline", [timeline_chart(timeline)])


def _page(title: str, body: Iterable[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(title)} · colo</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def _points(rows: list[dict[str, Any]], key: str) -> list[tuple[float, float]]:
    return [(row["step"], row[key]) for row in rows if row.get(key) is not None]


def _validation_points(rows: list[dict[str, Any]], summary: dict[str, Any]) -> list[tuple[float, float]]:
    return _points([{"step": 0, "val_loss": summary.get("initial_val_loss")}, *rows], "val_loss")


def _figure(values: dict[str, Any], key: str, style: str) -> str:
    return "" if values.get(key) is None else escape(style.format(values[key]))


def _tiles(values: dict[str, Any], figures: Sequence[tuple[str, str, str]]) -> str:
    shown = [(title, _figure(values, key, style)) for key, title, style in figures]
    tiles = "".join(f'<div class="tile">{title}<b>{text}</b></div>' for title, text in shown if text)
    return f'<div class="tiles">{tiles}</div>'


def _status(status: str) -> str:
    style = status if status in ("finished", "failed", "interrupted") else ""
    return f'<span class="{style}">{escape(status)}</span>'


def _pre(text: str, *, wrap: bool = False) -> str:
    return f'<pre class="{"wrap" if wrap else ""}">{escape(text)}</pre>'


def _config_lines(config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _config_lines(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"
