"""plan.json: written to be read and diffed, and read back to reuse its decisions. docs/planner.md lists its fields."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colo.errors import ColoError
from colo.planner.entry import Entry
from colo.planner.estimate import Estimate
from colo.planner.layouts import WeightLayout
from colo.planner.plan_data import PlanData, Rival, mesh_axis
from colo.tensor import PARTIAL_GRAD, PARTIAL_SUM, REPLICATED, Mesh, Shard, ShardingSpec
from colo.tensor.spec import describe, parse_layout

FORMAT_VERSION = 1
SOLVED_STRATEGIES = ("auto", "tp", "ep", "cp", "manual")  # whose layouts the solver chose. The rest are data parallel
_MIB = 2**20
_CURE = "Make a new one with mode=plan, or leave parallel.plan unset."

# Writing


def to_dict(plan: PlanData) -> dict[str, Any]:
    content: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "mesh": str(plan.mesh),
        "parallel": plan.parallel,
        "pipeline": plan.pipeline,
        "cluster": plan.cluster,
        "command": plan.command,
        "note": plan.note,
        "advice": plan.advice,
        "parameter_count": sum(entry.numel for entry in plan.entries.values()),
        "batch_size": plan.assumed.rows,
        "seq_len": plan.assumed.length,
        "proven_best": plan.program is not None and plan.parallel in SOLVED_STRATEGIES and plan.doubt is None,
        "predicted_step_s": None,
        "predicted_memory_mib": None,
        "predicted_bubble": None,
        "predicted_tokens_per_s": plan.tokens_per_s and _round(plan.tokens_per_s),
        "predicted_mfu": plan.mfu and _round(plan.mfu),
        "stored_sharded_fraction": _share_of_elements(plan, _sharded_in_storage(plan)),
        "compute_sharded_fraction": _share_of_elements(plan, plan.split_when_used),
        "fallbacks": plan.fallbacks,
        "micro_batches": plan.micro_batches,
        "cuts": plan.cuts,
        "recomputed": plan.recomputed,
        "keeps_attention": plan.keeps_attention,
        "memory_mib": {},
        "communication": [],
        "stages": [],
        "alternatives": {},
        "runners_up": [{"command": rival.overrides, **_predictions(rival)} for rival in plan.runners_up or ()],
        "parameters": {name: _parameter(plan.entries[name], layout) for name, layout in plan.layouts.items()},
        "operators": strategy_names(plan),
    }
    # The empty fields above stay so in a plan without a graph, or without a pipeline.
    if estimate := plan.estimate:
        content |= _predictions(estimate)
        content["memory_mib"] = {kind: _mib(size) for kind, size in estimate.memory.items()}
        content["communication"] = _communication(plan, estimate)
        if plan.pipeline:
            content["predicted_bubble"] = _round(estimate.bubble)
            content["stages"] = _stages(estimate)
    for name, alternative in plan.alternatives.items():
        if isinstance(alternative, Rival):
            content["alternatives"][name] = _predictions(alternative) | {"command": alternative.overrides}
    return content


def strategy_names(plan: PlanData) -> dict[str, list[str]]:
    """Each operator's strategy on each axis, by name. Of blocks that share decisions, only the first is listed."""
    program = plan.program
    if program is None or program.mesh.size == 1:
        return {}
    names = {}
    for number, segment in enumerate(program.segments):
        if segment.kind == number:
            for op in segment.operators:
                names[op.name] = [strategy.name for strategy in program.strategies[op]]
    return names


def to_text(content: Mapping[str, Any]) -> str:
    """JSON with one parameter or operator to a line, so that a diff of two plans shows the decisions that differ."""
    fields = [f"  {json.dumps(key)}: {_field_text(value)}" for key, value in content.items()]
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _field_text(value: Any) -> str:
    if value and isinstance(value, list):
        lines = [f"    {json.dumps(item)}" for item in value]
        return "[\n" + ",\n".join(lines) + "\n  ]"
    if value and isinstance(value, dict):
        lines = [f"    {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + "\n  }"
    return json.dumps(value)


def _sharded_in_storage(plan: PlanData) -> list[str]:
    return [name for name, layout in plan.layouts.items() if ShardingSpec(plan.stage_mesh, layout.stored).split_axes]


def _share_of_elements(plan: PlanData, names: Iterable[str]) -> float:
    total = sum(entry.numel for entry in plan.entries.values())
    return sum(plan.entries[name].numel for name in names) / max(1, total)


def _parameter(entry: Entry, layout: WeightLayout) -> dict[str, Any]:
    if not layout.gathered_axes:
        gathered = "never"
    elif layout.kept:
        gathered = "once"
    else:
        gathered = "per use"
    return {
        "shape": list(entry.shape),
        "stored": describe(layout.stored),
        "used": describe(layout.used),
        "gathered": gathered,
    }


def _predictions(estimate: Estimate | Rival) -> dict[str, float]:
    return {"predicted_step_s": _round(estimate.step_s), "predicted_memory_mib": _mib(estimate.memory_bytes)}


def _communication(plan: PlanData, estimate: Estimate) -> list[dict[str, Any]]:
    return [
        {
            "axis": mesh_axis(plan, axis),
            "collective": str(collective),
            "mib": _mib(total.size_bytes),
            "seconds": _round(total.seconds),
        }
        for (axis, collective), total in estimate.traffic.items()
    ]


def _stages(estimate: Estimate) -> list[dict[str, Any]]:
    return [
        {
            "modules": stage.modules,
            "forward_s": _round(stage.forward_s),
            "backward_s": _round(stage.backward_s),
            "memory_mib": _mib(stage.memory_bytes),
        }
        for stage in estimate.stages
    ]


def _mib(size_bytes: float) -> float:
    return _round(size_bytes / _MIB)


def _round(number: float) -> float:
    """To five significant digits."""
    return float(f"{number:.5g}")


# Reading


@dataclass(frozen=True)
class Decisions:
    """What a saved plan fixes. Operators that a later release names otherwise are solved again around the rest."""

    parallel: str
    micro_batches: int
    cuts: list[str]
    recomputed: list[str]
    keeps_attention: bool
    layouts: dict[str, WeightLayout]
    strategies: dict[str, list[str]]


def read(path: str, mesh: Mesh, stage_mesh: Mesh, stages: int, entries: Mapping[str, Entry]) -> Decisions:
    """The decisions in a plan.json. It is refused unless it was made for this mesh, these stages and these weights."""
    try:
        content = json.loads(Path(path).expanduser().read_bytes())
        _check_run(path, content, mesh, stages)
        _check_model(path, content["parameters"], entries)
        layouts = {}
        for name, entry in entries.items():
            layouts[name] = _layout(content["parameters"][name], entry, stage_mesh, content["parallel"])
        if not content["micro_batches"] >= 1:
            raise ValueError("micro_batches must be 1 or more")
        return Decisions(
            parallel=content["parallel"],
            micro_batches=content["micro_batches"],
            cuts=content["cuts"],
            recomputed=content["recomputed"],
            keeps_attention=bool(content.get("keeps_attention")),
            layouts=layouts,
            strategies=dict(content["operators"]),
        )
    except OSError as error:
        raise ColoError(f"parallel.plan={path} cannot be read: {error.strerror}. {_CURE}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise ColoError(f"parallel.plan={path} is not a plan ({type(error).__name__}: {error}). {_CURE}") from None


def _check_run(path: str, content: Mapping[str, Any], mesh: Mesh, stages: int) -> None:
    if content["format_version"] > FORMAT_VERSION:
        raise ColoError(f"{path} has format_version {content['format_version']}, from a later colo. Upgrade colo.")
    if content["mesh"] != str(mesh) or len(content["cuts"]) + 1 != stages:
        raise ColoError(
            f"{path} was made for mesh={content['mesh']} with {len(content['cuts']) + 1} pipeline stages, and this "
            f"run has mesh={mesh} with {stages}. {_CURE}"
        )


def _check_model(path: str, saved: Mapping[str, Any], entries: Mapping[str, Entry]) -> None:
    for name in (*entries, *saved):
        here = list(entries[name].shape) if name in entries else "absent"
        there = saved[name]["shape"] if name in saved else "absent"
        if here != there:
            raise ColoError(f"{path} was made for another model: {name} is {there} there and {here} here. {_CURE}")


def _layout(saved: Mapping[str, Any], entry: Entry, mesh: Mesh, parallel: str) -> WeightLayout:
    """The reverse of `_parameter`. Raises ValueError for a layout that cannot run, since users edit the file."""
    stored = parse_layout(saved["stored"])
    used = list(parse_layout(saved["used"]))
    impossible = ValueError(f"{entry.name} cannot be stored as {saved['stored']} and used as {saved['used']}")
    if len(stored) != mesh.ndim or len(used) != mesh.ndim:
        raise impossible

    storage_cuts: dict[int, int] = {}  # the dim that an axis splits in storage only
    for axis, placement in enumerate(stored):
        if isinstance(placement, Shard):
            if placement.dim >= len(entry.shape):
                raise impossible
            if placement != used[axis]:
                storage_cuts[axis] = placement.dim

    # On a data-parallel axis only a trained weight has a partial gradient, and the weight may have been frozen when
    # the plan was made, or be frozen now.
    for axis in mesh.active_axes:
        if axis in storage_cuts or used[axis] is PARTIAL_GRAD or parallel not in SOLVED_STRATEGIES:
            used[axis] = PARTIAL_GRAD if entry.trainable else REPLICATED

    layout = WeightLayout(
        used=tuple(used),
        gathered_axes=tuple(storage_cuts),
        dim=next(iter(storage_cuts.values()), 0),
        kept=bool(storage_cuts) and saved["gathered"] == "once",
    )
    if PARTIAL_SUM in used or layout.stored != stored or not layout.gathers_finest_cut:
        raise impossible
    return layout
