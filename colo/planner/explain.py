"""A plan in words and tables, as the log and ``mode=plan`` show it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from colo.planner.estimate import Estimate
from colo.planner.plan_data import PlanData, Rival, mesh_axis

_LEGEND = (
    "Layouts list one state for each mesh axis: R replicated, G replicated with a summed gradient, "
    "S<dim> split along that dim."
)


def size_text(size_bytes: float) -> str:
    if size_bytes >= 2**30:
        return f"{size_bytes / 2**30:,.2f} GiB"
    return f"{size_bytes / 2**20:,.1f} MiB"


def time_text(seconds: float) -> str:
    for unit, unit_s in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:,.1f} {unit}"
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.3g} ms"


def summary(plan: PlanData) -> str:
    facts = [f"parallel={plan.parallel} on mesh={plan.mesh}"]
    if plan.pipeline:
        facts.append(f"{plan.stage_count} {plan.pipeline} stages")
    if plan.micro_batches > 1:
        facts.append(f"{plan.micro_batches} micro-batches")
    if plan.recomputed:
        facts.append(f"{len(plan.recomputed)} blocks recomputed{' but for attention' * plan.keeps_attention}")
    if plan.offload:
        facts.append(f"offload={plan.offload.name}")
    if len(fallbacks := _distinct_fallbacks(plan)) == 1:
        facts.append("1 operator without a handler")
    elif fallbacks:
        facts.append(f"{len(fallbacks)} operators without a handler")
    if estimate := plan.estimate:
        facts.append(f"predicted {time_text(estimate.step_s)} a step in {size_text(estimate.memory_bytes)} a device")

    sentences = []
    if plan.note:
        sentences.append(plan.note)
    sentences.append(f"Plan: {', '.join(facts)}.")
    if plan.doubt:
        sentences.append(f"Not proven best: {plan.doubt}.")
    if plan.advice:
        sentences.append(plan.advice)
    return " ".join(sentences)


def _overview(plan: PlanData) -> str:
    assumed = plan.assumed
    rows = [("parameters", f"{sum(entry.numel for entry in plan.entries.values()):,}")]
    if assumed.rows:
        rows.append(("batch", f"{assumed.rows:,} rows" + (f" of {assumed.length:,} tokens" if assumed.length else "")))
    if plan.tokens_per_s:
        rows.append(
            ("tokens a second", f"{plan.tokens_per_s:,.0f}, or {plan.tokens_per_s / plan.mesh.size:,.0f} a device")
        )
    if plan.mfu:
        rows.append(("MFU", f"{plan.mfu:.0%}"))
    if plan.estimate and assumed.steps:
        rows.append(("the whole run", f"{time_text(assumed.steps * plan.estimate.step_s)} for {assumed.steps:,} steps"))
    rows.append(("to repeat it", plan.command))
    return _table(f"On {plan.mesh.size} of cluster={plan.cluster}", (), rows)


def in_full(plan: PlanData) -> str:
    parts = [summary(plan), _overview(plan)]
    if plan.runners_up is not None:
        others = [(time_text(each.step_s), size_text(each.memory_bytes), each.overrides) for each in plan.runners_up]
        parts.append(_table("Runners-up", ("step", "memory", "layout"), others))
    parts += [_weights_table(plan), _LEGEND]
    if plan.estimate:
        parts.append(_memory_table(plan, plan.estimate))
        parts.append(_communication_table(plan, plan.estimate))
        if plan.pipeline:
            parts.append(_stages_table(plan.estimate))
    if plan.recomputed:
        parts.append(f"Recomputed: {_span(plan.recomputed)}")
    if plan.program or plan.fallbacks:
        rows = [(fallback,) for fallback in _distinct_fallbacks(plan)]
        parts.append(_table("Operators that run replicated for want of a handler", (), rows))
    if plan.alternatives:
        parts.append(_comparison_table(plan))
    return "\n\n".join(parts)


def _distinct_fallbacks(plan: PlanData) -> list[str]:
    """Those that differ only in their block's number share a line."""
    block_numbers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for fallback in plan.fallbacks:
        numbered = re.fullmatch(r"(.*? in (?:\S*?\.)??)(\d+)(\..*|)", fallback)
        if numbered:
            block_numbers[numbered[1], numbered[3]].append(numbered[2])
        else:
            block_numbers[fallback, ""] = []
    lines = []
    for (before, after), numbers in block_numbers.items():
        lines.append(before + (_numbers_text(numbers) if numbers else "") + after)
    return lines


class _WeightLine(NamedTuple):
    """A line of the weights' table. ``layers.3.mlp.weight`` has ``layers`` before its block's number."""

    before_number: tuple[str, ...]
    after_number: tuple[str, ...]
    shape: str
    layout: str
    operator: str


def _weights_table(plan: PlanData) -> str:
    """Weights that differ only in their block's number share a line."""
    operators = _strategies_by_weight(plan)
    block_numbers: dict[_WeightLine, list[str]] = defaultdict(list)
    for name, layout in plan.layouts.items():
        words = name.split(".")
        at = next((index for index, word in enumerate(words) if word.isdigit()), len(words))
        line = _WeightLine(
            before_number=tuple(words[:at]),
            after_number=tuple(words[at + 1 :]),
            shape=" x ".join(map(str, plan.entries[name].shape)),
            layout=str(layout),
            operator=operators.get(name, ""),
        )
        block_numbers[line] += words[at : at + 1]  # nothing, for a weight outside the blocks

    rows = []
    for line, numbers in block_numbers.items():
        words = list(line.before_number)
        if numbers:
            words += [_numbers_text(numbers), *line.after_number]
        rows.append((".".join(words), line.shape, line.layout, line.operator))
    return _table("Weights", ("name", "shape", "layout", "operator"), rows)


def _strategies_by_weight(plan: PlanData) -> dict[str, str]:
    """How the last operator that reads each weight is split, axis by axis."""
    if plan.program is None or plan.program.mesh.size == 1:
        return {}
    found = {}
    for op, strategies in plan.program.strategies.items():
        for value in op.inputs:
            if value.kind == "weight":
                found[value.name] = " | ".join(strategy.name for strategy in strategies)
    return found


def _memory_table(plan: PlanData, estimate: Estimate) -> str:
    rows = [(kind, size_text(size)) for kind, size in estimate.memory.items()]
    rows.append(("total", size_text(estimate.memory_bytes)))
    if plan.budget_bytes:
        rows.append(("budget", size_text(plan.budget_bytes)))
    return _table("Tensor memory of the fullest device, at its peak", ("kind", "size"), rows)


def _communication_table(plan: PlanData, estimate: Estimate) -> str:
    rows = []
    for (axis, collective), total in estimate.traffic.items():
        label = f"{mesh_axis(plan, axis)} ({plan.stage_mesh.shape[axis]} ranks)"
        rows.append((label, collective, size_text(total.size_bytes), time_text(total.seconds)))
    return _table("Communication of one rank in a step", ("axis", "collective", "size", "time"), rows)


def _stages_table(estimate: Estimate) -> str:
    rows = []
    for number, stage in enumerate(estimate.stages):
        times = (time_text(stage.forward_s), time_text(stage.backward_s))
        rows.append((str(number), _span(stage.modules), *times, size_text(stage.memory_bytes)))
    title = f"Stages, for one micro-batch (predicted bubble {estimate.bubble:.0%})"
    return _table(title, ("stage", "modules", "forward", "backward", "device memory"), rows)


def _comparison_table(plan: PlanData) -> str:
    rows = []
    for name, found in {f"{plan.parallel} (this plan)": plan.estimate, **plan.alternatives}.items():
        if isinstance(found, Estimate | Rival):
            fits = plan.budget_bytes is None or found.memory_bytes <= plan.budget_bytes
            verdict = "fits" if fits else "does not fit"
            if fits and isinstance(found, Rival):
                verdict += "".join(f" {word}" for word in found.overrides.split() if word.startswith("train."))
            rows.append((name, time_text(found.step_s), size_text(found.memory_bytes), verdict))
        elif found:  # the reason why there is no estimate
            rows.append((name, "-", "-", found))
    return _table(f"Compared on cluster={plan.cluster}", ("parallel", "step", "memory", ""), rows)


def _numbers_text(numbers: Sequence[str]) -> str:
    """``3``, ``[0-31]`` or ``[0,2,5]``."""
    if len(numbers) == 1:
        return numbers[0]
    first, last = int(numbers[0]), int(numbers[-1])
    if last - first + 1 == len(numbers):
        return f"[{first}-{last}]"
    return f"[{','.join(numbers)}]"


def _span(names: Sequence[str]) -> str:
    if len(names) <= 3:
        return ", ".join(names)
    return f"{names[0]} to {names[-1]} ({len(names)} modules)"


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return f"{title}: none"
    if header:
        rows = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{title}:"]
    for row in rows:
        lines.append("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    return "\n".join(lines)
