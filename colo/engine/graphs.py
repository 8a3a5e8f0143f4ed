"""The model's graph for planning. It is captured at most once, however many layouts are priced."""

from __future__ import annotations

import functools
import pickle

from torch import nn

from colo.engine import plan_cache
from colo.engine.plan_requests import PlanInputs
from colo.engine.tracing import graph_of
from colo.parallel import Auto
from colo.planner.capture import rewrites
from colo.planner.graph import CaptureError, Graph
from colo.planner.search.problems import Problems


class Graphs:
    def __init__(self, model: nn.Module, inputs: PlanInputs) -> None:
        self._model = model
        self._inputs = inputs
        self._failure: CaptureError | None = None
        self.cache_key = None
        if inputs.identity:
            facts = inputs.inventory.weights, inputs.setup.precision, plan_cache.traced_on(model, inputs.batch)
            self.cache_key = plan_cache.key_of(inputs.identity, *facts)

    def problems_for(self, inputs: PlanInputs) -> Problems:
        """On the graph that these settings run. Raises `CaptureError`."""
        setup = inputs.setup
        return self._fused if isinstance(setup.parallel, Auto) or setup.pipeline else self._plain

    @functools.cached_property
    def _plain(self) -> Problems:
        """What the model's own forward computes. Eager plans are priced on it."""
        if self._failure is None:
            try:
                return Problems(plan_cache.remembered(self.cache_key, self._capture))
            except CaptureError as failure:
                self._failure = failure
        raise self._failure

    @functools.cached_property
    def _fused(self) -> Problems:
        """What a program runs. Fusing changes a graph in place, so it gets a copy."""
        return Problems(rewrites.fuse(pickle.loads(pickle.dumps(self._plain.graph))))

    def _capture(self) -> Graph:
        inputs = self._inputs
        return graph_of(self._model, inputs.inventory, inputs.setup, inputs.batch, with_metrics=not inputs.trains)
