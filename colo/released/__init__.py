"""The import paths of earlier releases. Each still gives the module that now holds its code, also to pickle."""

from __future__ import annotations

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "colo.check": "colo.job.check",
    "colo.config": "colo.cli.config",
    "colo.config.build": "colo.cli.config.build",
    "colo.config.loader": "colo.cli.config.loader",
    "colo.config.overrides": "colo.cli.config.overrides",
    "colo.config.schema": "colo.cli.config.schema",
    "colo.parallel.fetch": "colo.parallel.weights.fetcher",
    "colo.parallel.offload": "colo.parallel.weights.offload",
    "colo.parallel.prefetch": "colo.parallel.weights.prefetch",
    "colo.parallel.traffic": "colo.parallel.weights.collectives",
    "colo.parallel.weight": "colo.parallel.weights.weight",
    "colo.paths": "colo.host.paths",
    "colo.peers": "colo.comm.peers",
    "colo.planner.accounts": "colo.planner.search.accounts",
    "colo.planner.canonical": "colo.planner.capture.canonical",
    "colo.planner.cluster": "colo.planner.cost.cluster",
    "colo.planner.costs": "colo.planner.cost.pricing",
    "colo.planner.fused_head": "colo.kernels.loss_head",
    "colo.planner.ilp": "colo.planner.search.ilp",
    "colo.planner.importer": "colo.planner.capture.importer",
    "colo.planner.inventory": "colo.parallel.weights.inventory",
    "colo.planner.kernels": "colo.kernels.operators",
    "colo.planner.measure": "colo.planner.cost.measure",
    "colo.planner.rewrites": "colo.planner.capture.rewrites",
    "colo.planner.solver": "colo.planner.search.solver",
    "colo.planner.space": "colo.planner.search.space",
    "colo.planner.stages": "colo.planner.search.stages",
    "colo.planner.timetable": "colo.pipeline.timetable",
    "colo.planning": "colo.engine.planning",
    "colo.process": "colo.comm.joining",
    "colo.programs": "colo.engine.programs",
    "colo.setup": "colo.engine.setup",
    "colo.state": "colo.engine.state",
    "colo.stopping": "colo.job.stopping",
    "colo.sweep": "colo.cli.sweep",
    "colo.tensor.collectives": "colo.comm.collectives",
    "colo.tensor.groups": "colo.comm.groups",
    "colo.tensor.mesh": "colo.comm.mesh",
    "colo.tensor.pool": "colo.comm.pool",
    "colo.tracing": "colo.engine.tracing",
    "colo.trainer": "colo.job.trainer",
    "colo.tuning": "colo.launch.tuning",
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns what it finds here afterwards, so both paths give one module.
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


def install() -> None:
    # First, or the usual finder would load `colo.config.build` a second time from the folder of `colo.cli.config`.
    sys.meta_path.insert(0, _MovedModules())
