"""A plan in words and tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from colo.planner.search.accounts import Estimate

if TYPE_CHECKING:
    from colo.planner.plan import Plan

_LEGEND = (
    "Layouts list one state for each mesh axis: R replicated, G replicated with a summed gradient, "
    "S<dim> split along that dim."
)


def size_text(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def time_text(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def summary(plan: Plan) -> str:
    facts = [f"parallel={plan.parallel} on mesh={plan.mesh}"]
    facts += [f"{plan.stage_count} {plan.pipeline} stages"] if plan.pipeline else []
    facts += [f"{plan.micro_batches} micro-batches"] if plan.micro_batches > 1 else []
    facts += [f"{len(plan.recomputed)} blocks recomputed"] if plan.recomputed else []
    facts += [f"{len(plan.fallbacks)} operators without a handler"] if plan.fallbacks else []
    if estimate := plan.estimate:
        facts.append(f"predicted {time_text(estimate.step_s)} a step in {size_text(estimate.memory_bytes)} a device")
    doubt = f" Not proven best: {plan.doubt}." if plan.doubt else ""
    return f"{plan.note + ' ' if plan.note else ''}Plan: {', '.join(facts)}.{doubt}"


def in_full(plan: Plan) -> str:
    parts = [summary(plan), _table("Weights", ("name", "shape", "layout", "operator"), list(_weights(plan))), _LEGEND]
    if estimate := plan.estimate:
        kinds = [(kind, size_text(size)) for kind, size in {**estimate.memory, "total": estimate.memory_bytes}.items()]
        kinds += [("budget", size_text(plan.budget_bytes))] if plan.budget_bytes else []
        parts.append(_table("Tensor memory of the fullest device, at its peak", ("kind", "size"), kinds))
        traffic = [
            (
                f"{axis + bool(plan.pipeline)} ({plan.stage_mesh.shape[axis]} ranks)",
                move,
                size_text(size),
                time_text(seconds),
            )
            for (axis, move), (size, seconds) in estimate.traffic.items()
        ]
        parts.append(_table("Communication of one rank in a step", ("axis", "collective", "size", "time"), traffic))
        if plan.pipeline:
            stages = [
                (str(n), _span(s.modules), time_text(s.forward_s), time_text(s.backward_s), size_text(s.memory_bytes))
                for n, s in enumerate(estimate.stages)
            ]
            title = f"Stages, for one micro-batch (predicted bubble {estimate.bubble:.0%})"
            parts.append(_table(title, ("stage", "modules", "forward", "backward", "device memory"), stages))
    if plan.recomputed:
        parts.append(f"Recomputed: {_span(plan.recomputed)}")
    if plan.program:
        parts.append(_table("Operators that run replicated for want of a handler", (), [(f,) for f in plan.fallbacks]))
    if plan.alternatives:
        rows = {f"{plan.parallel} (this plan)": plan.estimate, **plan.alternatives}
        compared = [(name, *_figures(plan, found)) for name, found in rows.items() if found]
        parts.append(_table(f"Compared on cluster={plan.cluster}", ("parallel", "step", "memory", ""), compared))
    return "\n\n".join(parts)


def _figures(plan: Plan, found: Estimate | str) -> tuple[str, str, str]:
    if isinstance(found, str):
        return "-", "-", found
    fits = plan.budget_bytes is None or found.memory_bytes <= plan.budget_bytes
    return time_text(found.step_s), size_text(found.memory_bytes), "fits" if fits else "does not fit"


def _weights(plan: Plan) -> Iterator[tuple[str, ...]]:
    """Weights that differ only in their block's number share a line."""
    uses: dict[str, str] = {}
    for op, strategies in plan.program.strategies.items() if plan.program and plan.program.mesh.size > 1 else ():
        uses |= {value.name: " | ".join(s.name for s in strategies) for value in op.inputs if value.kind == "weight"}
    alike: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name, layout in plan.layouts.items():
        words = name.split(".")
        at = next((index for index, word in enumerate(words) if word.isdigit()), len(words))
        shape = " x ".join(map(str, plan.entries[name].shape))
        alike[tuple(words[:at]), tuple(words[at + 1 :]), shape, str(layout), uses.get(name, "")] += words[at : at + 1]
    for (before, after, *facts), numbers in alike.items():
        yield ".".join((*before, *([_numbers(numbers)] if numbers else []), *after)), *facts


def _numbers(words: Sequence[str]) -> str:
    first, last = int(words[0]), int(words[-1])
    if len(words) == 1:
        return words[0]
    return f"[{first}-{last}]" if last - first + 1 == len(words) else f"[{','.join(words)}]"


def _span(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} to {names[-1]} ({len(names)} modules)"


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return f"{title}: none"
    lines = [header, *rows] if header else rows
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join([f"{title}:", *("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)])
