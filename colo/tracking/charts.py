"""Charts as inline SVG, so that a report needs no script and no network."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

COLOURS = ("#3b76d1", "#e07b28", "#2f9e6b", "#c9455a", "#8a63c9", "#1fa2b3", "#b8961e", "#d264a8", "#7a8a3a", "#8b6b55")
_KINDS = {"forward": COLOURS[0], "backward": COLOURS[1], "weight": COLOURS[2]}
_MOST_POINTS = 600


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]
    colour: str = COLOURS[0]


def line_chart(title: str, series: Sequence[Series], *, legend: bool = False, from_zero: bool = False) -> str:
    """Values against the step. Empty if there is nothing to draw."""
    drawn = [(line, _thin([p for p in line.points if math.isfinite(p[1])])) for line in series]
    drawn = [(line, points) for line, points in drawn if points]
    if not drawn:
        return ""
    width, height, left, right, top, bottom = 520, 200, 58, 18, 8, 24
    xs, ys = zip(*(point for _, points in drawn for point in points), strict=True)
    x_low, x_high = min(0, *xs), max(1, *xs)
    y_ticks = _ticks(min(0, *ys) if from_zero else min(ys), max(ys))

    def x_at(x: float) -> float:
        return left + (x - x_low) / (x_high - x_low) * (width - left - right)

    def y_at(y: float) -> float:
        return height - bottom - (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (height - top - bottom)

    parts = []
    for y in y_ticks:
        parts.append(f'<path class="grid" d="M{left} {y_at(y):.1f}H{width - right}"/>')
        parts.append(_text(left - 6, y_at(y) + 4, _label(y), "end"))
    parts += [_text(x_at(x), height - 6, _label(x)) for x in _ticks(x_low, x_high) if x <= x_high and x == int(x)]
    for line, points in drawn:
        path = " ".join(f"{x_at(x):.1f},{y_at(y):.1f}" for x, y in points)
        name = escape(line.name)
        parts.append(f'<polyline points="{path}" stroke="{line.colour}"><title>{name}</title></polyline>')
        if len(points) <= 15:
            parts += [
                f'<circle cx="{x_at(x):.1f}" cy="{y_at(y):.1f}" r="3" fill="{line.colour}">'
                f"<title>{name}: {y:.5g} at step {x}</title></circle>"
                for x, y in points
            ]
    keys = "".join(swatch(line.colour, line.name) for line, _ in drawn) if legend else ""
    return _figure(title, keys, width, height, parts)


def timeline_chart(timeline: dict[str, Any]) -> str:
    """One row per rank and one box per piece of work. The gaps are the bubble."""
    events = [event for rank in timeline["ranks"] for event in rank]
    if not events:
        return ""
    start = min(event["start_s"] for event in events)
    span_ms = max(1e3 * (max(event["end_s"] for event in events) - start), 1e-6)
    width, left, right, row = 1080, 58, 18, 28
    height = row * len(timeline["ranks"]) + 24
    scale = (width - left - right) / span_ms
    parts = []
    for ms in _ticks(0, span_ms):
        if ms <= span_ms:
            parts.append(f'<path class="grid" d="M{left + ms * scale:.1f} 0V{height - 22}"/>')
            parts.append(_text(left + ms * scale, height - 6, f"{_label(ms)} ms"))
    for rank, rank_events in enumerate(timeline["ranks"]):
        parts.append(_text(left - 8, rank * row + 17, f"rank {rank}", "end"))
        for event in rank_events:
            x, ms = left + 1e3 * (event["start_s"] - start) * scale, 1e3 * (event["end_s"] - event["start_s"])
            about = f"{event['kind']}, stage {event['stage']}, micro-batch {event['micro_batch']}: {ms:.2f} ms"
            parts.append(
                f'<rect x="{x:.1f}" y="{rank * row + 2}" width="{max(ms * scale - 1, 0.5):.1f}" height="{row - 5}" '
                f'rx="2" fill="{_KINDS[event["kind"]]}"><title>{escape(about)}</title></rect>'
            )
            if ms * scale > 14:
                parts.append(_text(x + ms * scale / 2, rank * row + 17, str(event["micro_batch"]), style="inside"))
    kinds = {event["kind"] for event in events}
    keys = "".join(swatch(colour, kind) for kind, colour in _KINDS.items() if kind in kinds)
    return _figure(f"One step of the pipeline, with a bubble of {timeline['bubble']:.1%}", keys, width, height, parts)


def swatch(colour: str, name: str) -> str:
    return f'<span class="key"><i style="background:{colour}"></i>{escape(name)}</span>'


def _figure(title: str, keys: str, width: int, height: int, parts: list[str]) -> str:
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{keys}</figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg></figure>'
    )


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "tick") -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _thin(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Keeps the ends and each stretch's lowest and highest point, so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return points
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), size):
        stretch = sorted(points[start : start + size], key=lambda point: point[1])
        kept |= {stretch[0], stretch[-1]}
    return sorted(kept)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range."""
    if high - low <= 1e-4 * abs(high):
        low, high = low - 0.1 * abs(low), high + (0.1 * abs(high) or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= high - low)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _label(value: float) -> str:
    for size, suffix in ((1e12, None), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= (1e4 if suffix == "k" else size):
            return f"{value / size:.5g}{suffix}" if suffix else f"{value:.2g}"
    return f"{value:.5g}"
