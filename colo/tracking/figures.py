"""How the reports name and write each metric, and the points of its curve."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from colo.tracking.charts import Point

# For each key of summary.json, plan.json or metrics.jsonl: its title, and how to write its value.
_FIGURES = {
    "val_loss": ("Validation loss", "{:.4f}"),
    "val_perplexity": ("Validation perplexity", "{:,.2f}"),
    "val_accuracy": ("Validation accuracy", "{:.2%}"),
    "val_token_accuracy": ("Token accuracy", "{:.2%}"),
    "loss": ("Training loss", "{:.4f}"),
    "mean_loss": ("Mean training loss", "{:.4f}"),
    "perplexity": ("Perplexity", "{:,.2f}"),
    "grad_norm": ("Gradient norm", "{:.3g}"),
    "lr": ("Learning rate", "{:.3g}"),
    "loss_scale": ("Loss scale", "{:,.0f}"),
    "steps": ("Steps", "{:,.0f}"),
    "best_step": ("Best step", "{:,.0f}"),
    "step_s": ("Step time", "{:.3g} s"),
    "tokens_per_s": ("Tokens/s", "{:,.0f}"),
    "mfu": ("MFU", "{:.1%}"),
    "bubble": ("Pipeline bubble", "{:.1%}"),
    "peak_memory_mib": ("Peak memory", "{:,.0f} MiB"),
    "predicted_step_s": ("Predicted step time", "{:.3g} s"),
    "predicted_memory_mib": ("Predicted tensor memory", "{:,.0f} MiB"),
    "stored_sharded_fraction": ("Weights split at rest", "{:.0%}"),
    "compute_sharded_fraction": ("Weights split in use", "{:.0%}"),
}
# The closing figures that both reports show, in order.
HEADLINE = (
    *("val_loss", "val_perplexity", "val_accuracy", "val_token_accuracy", "loss", "steps", "best_step"),
    *("step_s", "tokens_per_s", "mfu", "peak_memory_mib"),
)


def title_of(key: str) -> str:
    """A key that colo does not know, such as a model's own figure, is its own title."""
    if key.startswith("best_val_"):
        return f"Best {title_of(key.removeprefix('best_')).lower()}"
    return _FIGURES[key][0] if key in _FIGURES else key


def text_of(key: str, value: float | None) -> str:
    """Empty where there is no value."""
    if value is None:
        return ""
    if abs(value) >= 1e9:  # as after a divergence
        return f"{value:.3g}"
    key = key.replace("best_val_", "val_")
    template = _FIGURES[key][1] if key in _FIGURES else "{:,.5g}"
    return template.format(value)


def points_of(rows: list[dict[str, Any]], key: str) -> list[Point]:
    return [(row["step"], row[key]) for row in rows if type(row.get(key)) in (int, float)]


def training_points(rows: list[dict[str, Any]]) -> list[Point]:
    """The mean loss since the line before. Rows of earlier releases have only their own step's."""
    return [(row["step"], row.get("mean_loss") or row["loss"]) for row in rows if row.get("loss") is not None]


def validation_points(rows: list[dict[str, Any]], summary: Mapping[str, Any]) -> list[Point]:
    # A training run's metrics.jsonl starts at step 1, so the evaluation before it is in the summary only.
    before_training = {"step": 0, "val_loss": summary.get("initial_val_loss")}
    return points_of([before_training, *rows], "val_loss")
