"""Charts as inline SVG, so that a report needs no script and no network.

Lengths are in the SVG's own units, with y growing downwards. The classes are styled by `page.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any

Point = tuple[float, float]  # a step, and the value at it

COLOURS = ("#3b76d1", "#e07b28", "#2f9e6b", "#c9455a", "#8a63c9", "#1fa2b3", "#b8961e", "#d264a8", "#7a8a3a", "#8b6b55")
_ACTION_COLOURS = {"forward": COLOURS[0], "backward": COLOURS[1], "weight": COLOURS[2]}

_MOST_POINTS = 600  # in one line
_MOST_DOTS = 15  # a line with more points than this has no dots on them
_LOG_RATIO = 100  # positive values that span more than this factor get a logarithmic axis

_CHART_WIDTH = 520
_CHART_HEIGHT = 200
_TIMELINE_WIDTH = 1080
_ROW_HEIGHT = 28  # of one rank in the timeline
# The margins around the plotted area. The left and bottom ones hold the axes' labels.
_LEFT = 58
_RIGHT = 18
_TOP = 10
_BOTTOM = 24


@dataclass(frozen=True)
class Series:
    """One line of a chart. One that does not set the scale, as a diverged run's, may run off the chart."""

    name: str
    points: Sequence[Point]
    colour: str = COLOURS[0]
    sets_scale: bool = True


@dataclass(frozen=True)
class _ChartArea:
    """The range of steps and values that a line chart shows, and where in the SVG each falls."""

    first_step: float
    last_step: float
    lowest: float
    highest: float
    is_log: bool

    def x(self, step: float) -> float:
        share = (step - self.first_step) / (self.last_step - self.first_step)
        return _LEFT + share * (_CHART_WIDTH - _LEFT - _RIGHT)

    def y(self, value: float) -> float:
        if self.is_log:
            share = math.log(max(value, self.lowest / 1e3) / self.lowest) / math.log(self.highest / self.lowest)
        else:
            share = (value - self.lowest) / (self.highest - self.lowest)
        share = min(max(share, -100), 100)  # far off the chart, but within what browsers draw
        return _CHART_HEIGHT - _BOTTOM - share * (_CHART_HEIGHT - _TOP - _BOTTOM)


def line_chart(
    title: str,
    series: Sequence[Series],
    *,
    legend: bool = False,
    from_zero: bool = False,
    best_step: int | None = None,
) -> str:
    """Values against the step, with a mark at `best_step`. Empty if there is nothing to draw."""
    lines = []
    steps = [0.0, 1.0]
    for line in series:
        points = _downsample([point for point in line.points if abs(point[1]) < 1e100])  # NaN fails this too
        if points:
            lines.append(replace(line, points=points))
            steps += [step for step, _ in points]
    if not lines:
        return ""

    lowest, highest = _value_range(lines)
    is_log = not from_zero and lowest > 1e-100 and highest > _LOG_RATIO * lowest
    if from_zero:
        lowest = min(0, lowest)
    value_ticks = _log_ticks(lowest, highest) if is_log else _ticks(lowest, highest)
    area = _ChartArea(min(steps), max(steps), value_ticks[0], value_ticks[-1], is_log)

    elements = _axis_elements(area, value_ticks)
    legend_keys = ""
    for line in lines:
        if legend:
            legend_keys += swatch(line.colour, line.name)
    if best_step is not None and best_step <= area.last_step:
        elements.append(f'<path class="best" d="M{area.x(best_step):.1f} {_TOP}V{_CHART_HEIGHT - _BOTTOM}"/>')
        legend_keys += f'<span class="key"><i class="best"></i>best step, {best_step:,}</span>'

    # An inner SVG cuts off what leaves the plotted area. The first line is drawn last, so that it lies on top.
    elements.append(f'<svg height="{_CHART_HEIGHT - _BOTTOM + 4}" width="{_CHART_WIDTH}">')
    for line in reversed(lines):
        elements += _line_elements(line, area)
    elements.append("</svg>")
    arrows = [arrow for line in lines if (arrow := _off_chart_arrow(line, area))]
    if is_log:
        legend_keys += '<span class="key">log scale</span>'
    if arrows:
        legend_keys += f'<span class="key">▲ {len(arrows)} off the chart</span>'
    return _figure(title, legend_keys, _CHART_WIDTH, _CHART_HEIGHT, elements + arrows)


def _value_range(lines: Sequence[Series]) -> tuple[float, float]:
    """The least and greatest value of the lines that set the scale, and those of any other that are near.

    If none sets the scale, the first does.
    """
    values: list[float] = []
    for line in [line for line in lines if line.sets_scale] or lines[:1]:
        values += [value for _, value in line.points]
    margin = (max(values) - min(values)) / 2
    floor, ceiling = min(values) - margin, max(values) + margin
    for line in lines:
        own = [value for _, value in line.points]
        values += [end for end in (min(own), max(own)) if floor <= end <= ceiling]
    return min(values), max(values)


def _axis_elements(area: _ChartArea, value_ticks: Sequence[float]) -> list[str]:
    elements = []
    for value in value_ticks:
        elements.append(f'<path class="grid" d="M{_LEFT} {area.y(value):.1f}H{_CHART_WIDTH - _RIGHT}"/>')
        elements.append(_text(_LEFT - 6, area.y(value) + 4, _tick_label(value), anchor="end"))
    for step in _ticks(area.first_step, area.last_step):
        if step <= area.last_step and step == int(step):
            elements.append(_text(area.x(step), _CHART_HEIGHT - 6, _tick_label(step)))
    return elements


def _off_chart_arrow(line: Series, area: _ChartArea) -> str | None:
    """An arrow at the top of the chart, at the first step where the line is above it. None if it never is."""
    above = [point for point in line.points if area.y(point[1]) < _TOP - 1]
    if not above:
        return None
    peak = max(value for _, value in above)
    return (
        f'<path d="M{area.x(above[0][0]):.1f} 0l5 9h-10z" fill="{line.colour}">'
        f"<title>{escape(line.name)}: up to {peak:.4g}</title></path>"
    )


def _line_elements(line: Series, area: _ChartArea) -> list[str]:
    """The line and its dots. A `<title>` is what a browser shows on hovering."""
    name = escape(line.name)
    corners = " ".join(f"{area.x(step):.1f},{area.y(value):.1f}" for step, value in line.points)
    elements = [f'<polyline points="{corners}" stroke="{line.colour}"><title>{name}</title></polyline>']
    if len(line.points) <= _MOST_DOTS:
        for step, value in line.points:
            elements.append(
                f'<circle cx="{area.x(step):.1f}" cy="{area.y(value):.1f}" r="3" fill="{line.colour}">'
                f"<title>{name}: {value:.5g} at step {step}</title></circle>"
            )
    return elements


def timeline_chart(timeline: dict[str, Any]) -> str:
    """One step of a pipeline, with a row for each rank and a box for each action. The gaps are the bubble.

    `timeline["ranks"]` has each rank's list of events: `kind`, `stage`, `micro_batch`, `start_s` and `end_s`.
    """
    events = []
    for rank_events in timeline["ranks"]:
        events += rank_events
    if not events:
        return ""
    start_s = min(event["start_s"] for event in events)
    end_s = max(event["end_s"] for event in events)
    span_ms = max(1e3 * (end_s - start_s), 1e-6)
    width_of_ms = (_TIMELINE_WIDTH - _LEFT - _RIGHT) / span_ms
    height = _ROW_HEIGHT * len(timeline["ranks"]) + _BOTTOM

    elements = []
    for ms in _ticks(0, span_ms):
        if ms <= span_ms:
            x = _LEFT + ms * width_of_ms
            elements.append(f'<path class="grid" d="M{x:.1f} 0V{height - 22}"/>')
            elements.append(_text(x, height - 6, f"{_tick_label(ms)} ms"))
    for rank, rank_events in enumerate(timeline["ranks"]):
        top = rank * _ROW_HEIGHT
        elements.append(_text(_LEFT - 8, top + 17, f"rank {rank}", anchor="end"))
        for event in rank_events:
            left = _LEFT + 1e3 * (event["start_s"] - start_s) * width_of_ms
            elements += _event_elements(event, left, top, width_of_ms)

    legend_keys = ""
    for kind, colour in _ACTION_COLOURS.items():
        if any(event["kind"] == kind for event in events):
            legend_keys += swatch(colour, kind)
    title = f"One step of the pipeline, with a bubble of {timeline['bubble']:.1%}"
    return _figure(title, legend_keys, _TIMELINE_WIDTH, height, elements, css_class="wide")


def _event_elements(event: dict[str, Any], left: float, top: int, width_of_ms: float) -> list[str]:
    """The event's box, with the number of its micro-batch inside if that fits."""
    ms = 1e3 * (event["end_s"] - event["start_s"])
    width = ms * width_of_ms
    about = f"{event['kind']}, stage {event['stage']}, micro-batch {event['micro_batch']}: {ms:.2f} ms"
    elements = [
        f'<rect x="{left:.1f}" y="{top + 2}" width="{max(width - 1, 0.5):.1f}" height="{_ROW_HEIGHT - 5}" '
        f'rx="2" fill="{_ACTION_COLOURS[event["kind"]]}"><title>{escape(about)}</title></rect>'
    ]
    if width > 14:
        elements.append(_text(left + width / 2, top + 17, str(event["micro_batch"]), css_class="inside"))
    return elements


def swatch(colour: str, name: str) -> str:
    """An entry of a legend: a coloured square and a name."""
    return f'<span class="key"><i style="background:{colour}"></i>{escape(name)}</span>'


def _figure(title: str, legend_keys: str, width: int, height: int, elements: list[str], css_class: str = "") -> str:
    content = "".join(elements)
    return (
        f'<figure class="{css_class}"><figcaption><b>{escape(title)}</b>{legend_keys}</figcaption>'
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}">{content}</svg></figure>'
    )


def _text(x: float, y: float, text: str, anchor: str = "middle", css_class: str = "tick") -> str:
    return f'<text class="{css_class}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _downsample(points: list[Point]) -> list[Point]:
    """Keep both ends, and each stretch's lowest and highest point, so that no spike is lost."""
    if len(points) <= _MOST_POINTS:
        return points
    stretch_length = math.ceil(2 * len(points) / _MOST_POINTS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), stretch_length):
        by_value = sorted(points[start : start + stretch_length], key=lambda point: point[1])
        kept |= {by_value[0], by_value[-1]}
    return sorted(kept)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range in about five intervals."""
    is_flat = high - low <= 1e-4 * abs(high)
    if is_flat:
        low -= 0.1 * abs(low)
        high += 0.1 * abs(high) or 1
    power_of_ten = 10.0 ** math.floor(math.log10((high - low) / 5))
    for factor in (1, 2, 5, 10, 20):
        interval = power_of_ten * factor
        if interval * 5 >= high - low:
            break
    return [index * interval for index in range(math.floor(low / interval), math.ceil(high / interval) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    """Powers of ten that span the range in five intervals at most."""
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    stride = math.ceil((last - first) / 5)
    return [10.0**power for power in range(first, last + stride, stride)]


def _tick_label(value: float) -> str:
    """A number that is short enough for the margin, such as 25k."""
    if abs(value) >= 1e12:
        return f"{value:.2g}"
    if abs(value) >= 1e9:
        return f"{value / 1e9:.5g}G"
    if abs(value) >= 1e6:
        return f"{value / 1e6:.5g}M"
    if abs(value) >= 1e4:
        return f"{value / 1e3:.5g}k"
    if 0 < abs(value) < 1e-3:
        return f"{value:.2e}".replace("0e", "e").replace(".0e", "e").replace("e-0", "e-")
    return f"{value:.5g}"
