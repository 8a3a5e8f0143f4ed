"""Capture the loss of a model on a nested batch, and tell when a capture still holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from colo.pipeline import batches
from colo.pipeline.objective import Objective
from colo.planner import rewrites
from colo.planner.capture import capture, numbers_on
from colo.planner.graph import CaptureError, Graph
from colo.planner.inventory import Inventory
from colo.setup import Setup


def objective_of(model: nn.Module, setup: Setup) -> Objective:
    return Objective(model, setup.targets, setup.metrics, setup.batch_dims)


def model_signature(model: nn.Module) -> tuple[Any, ...]:
    """What a capture bakes in of the model: its modes, and such numbers as a dropout rate that a loop may change."""
    return tuple(numbers_on(model).values())


def batch_signature(batch: Any) -> tuple[Any, ...]:
    """What a capture bakes in of a batch, besides sizes."""
    leaves, paths, _ = batches.flatten(batch)
    return *paths, *(leaf.dtype if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves)


def graph_of(model: nn.Module, inventory: Inventory, setup: Setup, batch: Any, with_metrics: bool) -> Graph:
    leaves, paths, rebuild = batches.flatten(batch)
    dims = batches.batch_dims(batch, setup.batch_dims)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    for path, leaf in zip(paths, leaves, strict=True):
        if not isinstance(leaf, Tensor | int | float | str | None):
            raise CaptureError(f"the batch's {path} is a {type(leaf).__name__}, whose content a graph would freeze")

    def forward(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        given = dict(zip(places, tensors, strict=True))
        return objective_of(model, setup)(
            rebuild([given.get(at, leaf) for at, leaf in enumerate(leaves)]), with_metrics
        )

    inputs, row_dims = [leaves[at] for at in places], [dims[at] for at in places]
    graph = capture(model, inventory, forward, inputs, row_dims, autocasts=setup.precision.dtype.itemsize == 2)
    if not (with_metrics or graph.outputs["loss"].requires_grad):
        raise CaptureError("the traced loss has no gradient")
    return rewrites.tidy(graph)
