"""The model's graph for planning, and that for evaluation. Each is captured once, however many layouts are priced."""

from __future__ import annotations

import functools
import pickle
from typing import Any

import numpy as np
from torch import nn

from colo.engine import plan_cache
from colo.engine.plan_requests import PlanInputs
from colo.engine.setup import Setup
from colo.engine.tracing import graph_of
from colo.engine.trained_weights import settle_weights
from colo.parallel import Auto
from colo.parallel.weights.inventory import Inventory
from colo.pipeline.micro_batches import WholeBatch
from colo.planner.capture import rewrites
from colo.planner.graph import CaptureError, Graph
from colo.planner.search.problems import Problems


class Graphs:
    def __init__(self, model: nn.Module, inputs: PlanInputs) -> None:
        self._model = model
        self._inputs = inputs
        self._failure: CaptureError | None = None
        self.model_key = plan_cache.model_key_of(inputs.identity, inputs.inventory, inputs.setup)
        self.cache_key = None
        if self.model_key:
            self.cache_key = plan_cache.key_of(self.model_key, plan_cache.traced_on(model, inputs.batch))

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


def evaluation_graph(
    model: nn.Module, inventory: Inventory, setup: Setup, model_key: str | None, batch: Any, row_dims: list[int | None]
) -> Graph:
    """The graph of a model in evaluation mode, from the cache if it is there. It may be from a batch of other sizes."""
    key = plan_cache.key_of(model_key, "evaluation", row_dims, plan_cache.traced_on(model, batch, with_shapes=False))
    with_metrics = setup.metrics is not None
    return plan_cache.remembered(key, lambda: graph_of(model, inventory, setup, batch, with_metrics, row_dims))


def capture_evaluation_ahead(model: nn.Module, setup: Setup, batch: Any, identity: str) -> None:
    """Leave `evaluation_graph` in the cache, for the ranks that will train this model. It uses the model up."""
    inventory = settle_weights(model, setup)
    row_dims = WholeBatch(batch, np.zeros(0), setup.batch_dims).row_dims
    model_key = plan_cache.model_key_of(identity, inventory, setup)
    evaluation_graph(model.eval(), inventory, setup, model_key, batch, row_dims)
