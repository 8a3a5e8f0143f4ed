"""When a run's first step does not fit after all, the next attempt plans under a tighter budget.

The ranks cannot agree on anything once one has failed, so the budget goes by way of a file in the run's folder. The
local launcher then starts once more by itself, and torchrun does if it may restart.
"""

from __future__ import annotations

import dataclasses
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from colo.engine.setup import Setup
from colo.parallel import Auto
from colo.planner import Plan
from colo.tracking.files import read_json

logger = logging.getLogger(__name__)

FILE = "tighter_budget.json"
_TIGHTER = 0.75  # of what the plan that failed was predicted to need
_DECIDING = ("model", "task", "data", "mesh", "devices", "parallel", "pipeline", "precision", "reparam", "offload")


def note(error: BaseException, plan: Plan | None, setup: Setup, run_dir: Path, config: dict[str, Any]) -> None:
    """Call it for a failure before a step has ended. It does something only once, and only for a lack of memory."""
    is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
    can_plan_otherwise = isinstance(setup.parallel, Auto) and not setup.parallel.plan
    if not (is_out_of_memory and can_plan_otherwise and plan and plan.estimate) or budget_gb(run_dir, config):
        return
    memory_gb = float(f"{_TIGHTER * plan.estimate.memory_bytes / 2**30:.3g}")
    with suppress(OSError):
        (run_dir / FILE).write_text(json.dumps({"memory_gb": memory_gb, "job": _job_of(config)}))


def budget_gb(run_dir: Path, config: dict[str, Any]) -> float | None:
    """What an earlier attempt at this very job has left."""
    saved = read_json(run_dir / FILE)
    return saved.get("memory_gb") if saved.get("job") == _job_of(config) else None


def tightened(setup: Setup, run_dir: Path, config: dict[str, Any]) -> Setup:
    memory_gb = budget_gb(run_dir, config)
    if memory_gb is None:
        return setup
    logger.warning(
        "The first step ran out of memory, so the run is planned again with parallel.memory_gb=%g.", memory_gb
    )
    return dataclasses.replace(setup, parallel=dataclasses.replace(setup.parallel, memory_gb=memory_gb))


def _job_of(config: dict[str, Any]) -> str:
    batch_size = config.get("train", {}).get("batch_size")
    return json.dumps([batch_size, *map(config.get, _DECIDING)], sort_keys=True, default=str)
