"""plan.json: written to be read and diffed, and read back to reuse its decisions."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colo.errors import ColoError
from colo.planner.entry import Entry
from colo.planner.layouts import WeightLayout
from colo.planner.search.accounts import Estimate
from colo.tensor import PARTIAL_GRAD, PARTIAL_SUM, REPLICATED, Mesh, Shard, ShardingSpec
from colo.tensor.spec import axes_of, describe, parse_layout

if TYPE_CHECKING:
    from colo.planner.plan import Plan

FORMAT_VERSION = 1
_MIB = 2**20


@dataclass(frozen=True)
class Decisions:
    """What a saved plan fixes. Operators that a later release names otherwise are solved again around the rest."""

    parallel: str
    micro_batches: int
    cuts: list[str]
    recomputed: list[str]
    layouts: dict[str, WeightLayout]
    strategies: dict[str, list[str]]


def strategy_names(plan: Plan) -> dict[str, list[str]]:
    """For the operators of the first block of each kind, and all others."""
    program = plan.program
    if program is None or program.mesh.size == 1:
        return {}
    firsts = (segment for number, segment in enumerate(program.segments) if segment.kind == number)
    return {op.name: [s.name for s in program.strategies[op]] for segment in firsts for op in segment.operators}


def to_dict(plan: Plan) -> dict[str, Any]:
    total, estimate = max(1, sum(entry.numel for entry in plan.entries.values())), plan.estimate
    stored_split = (
        name for name, layout in plan.layouts.items() if ShardingSpec(plan.stage_mesh, layout.stored).split_axes
    )
    stages = [
        {
            "modules": stage.modules,
            "forward_s": _round(stage.forward_s),
            "backward_s": _round(stage.backward_s),
            "memory_mib": _round(stage.memory_bytes / _MIB),
        }
        for stage in (estimate.stages if estimate and plan.pipeline else ())
    ]
    return {
        "format_version": FORMAT_VERSION,
        "mesh": str(plan.mesh),
        "parallel": plan.parallel,
        "pipeline": plan.pipeline,
        "cluster": plan.cluster,
        "note": plan.note,
        "proven_best": bool(plan.program) and plan.parallel in ("auto", "tp") and plan.doubt is None,
        **_predictions(estimate),
        "predicted_bubble": _round(estimate.bubble) if estimate and plan.pipeline else None,
        "stored_sharded_fraction": sum(plan.entries[name].numel for name in stored_split) / total,
        "compute_sharded_fraction": sum(plan.entries[name].numel for name in plan.split_when_used) / total,
        "fallbacks": plan.fallbacks,
        "micro_batches": plan.micro_batches,
        "cuts": plan.cuts,
        "recomputed": plan.recomputed,
        "memory_mib": {kind: _round(size / _MIB) for kind, size in estimate.memory.items()} if estimate else {},
        "communication": [
            {
                "axis": axis + bool(plan.pipeline),
                "collective": str(move),
                "mib": _round(size / _MIB),
                "seconds": _round(seconds),
            }
            for (axis, move), (size, seconds) in (estimate.traffic.items() if estimate else ())
        ],
        "stages": stages,
        "alternatives": {name: _predictions(e) for name, e in plan.alternatives.items() if isinstance(e, Estimate)},
        "parameters": {
            name: {
                "shape": list(plan.entries[name].shape),
                "stored": describe(layout.stored),
                "used": describe(layout.used),
                "gathered": "never" if not layout.gathered_axes else "once" if layout.kept else "per use",
            }
            for name, layout in plan.layouts.items()
        },
        "operators": strategy_names(plan),
    }


def to_text(content: Mapping[str, Any]) -> str:
    """JSON with one parameter or operator to a line."""

    def lines(value: Any) -> str:
        if not value or not isinstance(value, dict | list):
            return json.dumps(value)
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        return "{\n" + ",\n".join(f"    {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()) + "\n  }"

    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {lines(value)}" for key, value in content.items()) + "\n}\n"


def read(path: str, mesh: Mesh, stage_mesh: Mesh, stages: int, entries: Mapping[str, Entry]) -> Decisions:
    cure = "Make a new one with mode=plan, or leave parallel.plan unset."
    try:
        content = json.loads(Path(path).expanduser().read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise ColoError(f"{path} has format_version {content['format_version']}, from a later colo. Upgrade colo.")
        if content["mesh"] != str(mesh) or len(content["cuts"]) + 1 != stages:
            raise ColoError(
                f"{path} was made for mesh={content['mesh']} with {len(content['cuts']) + 1} pipeline stages, and this "
                f"run has mesh={mesh} with {stages}. {cure}"
            )
        saved = content["parameters"]
        for name in (*entries, *saved):
            here = list(entries[name].shape) if name in entries else "absent"
            there = saved[name]["shape"] if name in saved else "absent"
            if here != there:
                raise ColoError(f"{path} was made for another model: {name} is {there} there and {here} here. {cure}")
        layouts = {name: _layout(name, saved[name], entries[name], stage_mesh, content["parallel"]) for name in entries}
        if not content["micro_batches"] >= 1:
            raise ValueError("micro_batches must be 1 or more")
        keys = ("parallel", "micro_batches", "cuts", "recomputed")
        return Decisions(*(content[key] for key in keys), layouts, dict(content["operators"]))  # type: ignore[call-arg]
    except OSError as error:
        raise ColoError(f"parallel.plan={path} cannot be read: {error.strerror}. {cure}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise ColoError(f"parallel.plan={path} is not a plan ({type(error).__name__}: {error}). {cure}") from None


def _layout(name: str, saved: Mapping[str, Any], entry: Entry, mesh: Mesh, parallel: str) -> WeightLayout:
    stored, used = parse_layout(saved["stored"]), parse_layout(saved["used"])
    cuts = {axis: at for axis, at in enumerate(stored) if isinstance(at, Shard) and at != used[axis : axis + 1][0]}
    axes, dim = tuple(cuts), next((at.dim for at in cuts.values()), 0)
    # A weight may have been frozen when the plan was made, or be frozen now.
    partial = [a for a in mesh.active_axes if a in axes or used[a] is PARTIAL_GRAD or parallel not in ("auto", "tp")]
    used = tuple((PARTIAL_GRAD if entry.trainable else REPLICATED) if a in partial else at for a, at in enumerate(used))
    layout = WeightLayout(used, axes, dim, bool(axes) and saved["gathered"] == "once")
    in_range = all(at.dim < len(entry.shape) for at in stored if isinstance(at, Shard))
    finest = not axes or all(axis < axes[0] for axis in axes_of(used, dim))
    if len(used) != mesh.ndim or PARTIAL_SUM in used or layout.stored != stored or not in_range or not finest:
        raise ValueError(f"{name} cannot be stored as {saved['stored']} and used as {saved['used']}")
    return layout


def _predictions(estimate: Estimate | None) -> dict[str, float | None]:
    return {
        "predicted_step_s": _round(estimate.step_s) if estimate else None,
        "predicted_memory_mib": _round(estimate.memory_bytes / _MIB) if estimate else None,
    }


def _round(number: float) -> float:
    return float(f"{number:.5g}")
