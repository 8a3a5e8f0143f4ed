"""Capture the loss or the outputs of a model on a nested batch, and tell when a capture still holds."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from colo.engine.setup import Setup
from colo.parallel.weights.inventory import Inventory
from colo.pipeline import batches
from colo.pipeline.micro_batches import WholeBatch
from colo.pipeline.objective import Objective
from colo.pipeline.outputs import logits_of, outputs_of
from colo.planner.capture import capture, experts, outputs, rewrites
from colo.planner.graph import CaptureError, Graph


class Wanted(enum.Enum):
    """What a forward pass is to give."""

    LOSS = enum.auto()  # and the scalars that the model returns beside it
    METRICS = enum.auto()  # those, and the setup's metrics
    OUTPUTS = enum.auto()  # all that the model returns
    NEXT_LOGITS = enum.auto()  # [rows, vocabulary], for a pair of the model's inputs and a position in each row

    @property
    def is_whole(self) -> bool:
        """Whether a rank ends with whole tensors, and not with its terms of sums."""
        return self in (Wanted.OUTPUTS, Wanted.NEXT_LOGITS)


def objective_of(model: nn.Module, setup: Setup) -> Objective:
    """The model as a function from a batch to its loss and metrics."""
    return Objective(model, setup.targets, setup.metrics, setup.batch_dims)


def batch_signature(batch: Any) -> tuple[Any, ...]:
    """What a capture bakes in of a batch, besides sizes."""
    leaves, paths, _ = batches.flatten(batch)
    kinds = [leaf.dtype if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves]
    return *paths, *kinds


def graph_of(
    model: nn.Module,
    inventory: Inventory,
    setup: Setup,
    batch: Any,
    with_metrics: bool,
    row_dims: list[int | None] | None = None,
) -> Graph:
    """Capture the objective as a graph whose inputs are the batch's tensors, in their flattened order.

    ``row_dims`` has the batch dimension of each tensor. Pass it for a micro-batch, whose own shapes could mislead.
    """
    if row_dims is None:
        row_dims = WholeBatch(batch, np.zeros(0), setup.batch_dims).row_dims
    objective = functools.partial(objective_of(model, setup), with_metrics=with_metrics)
    graph = _capture(model, inventory, setup, objective, batch, row_dims)
    if not (with_metrics or graph.outputs["loss"].requires_grad):
        raise CaptureError("the traced loss has no gradient")
    experts.report_expert_load(graph)
    outputs.keep_out_of_backward(graph)
    return rewrites.tidy(graph)


class Traced(NamedTuple):
    graph: Graph
    outline: Any = None  # for `Wanted.OUTPUTS`, the model's result with an empty tensor for each output of the graph


def trace(
    model: nn.Module, inventory: Inventory, setup: Setup, wanted: Wanted, batch: Any, row_dims: list[int | None]
) -> Traced:
    """Capture what is wanted of the model on a micro-batch."""
    if not wanted.is_whole:
        return Traced(graph_of(model, inventory, setup, batch, wanted is Wanted.METRICS, row_dims))
    outline = None

    def all_outputs(batch: Any) -> dict[str, Tensor]:
        nonlocal outline
        leaves, _, rebuild = batches.flatten(outputs_of(model, batch))
        # Nothing of the trace may outlive it, so each tensor's place is marked and filled afterwards.
        outline = rebuild, [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return {str(place): leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}

    if wanted is Wanted.OUTPUTS:
        graph = _capture(model, inventory, setup, all_outputs, batch, row_dims)
        assert outline is not None
        rebuild, marks = outline
        outline = rebuild([torch.empty(0) if mark is Tensor else mark for mark in marks])
    else:
        graph = _capture(model, inventory, setup, lambda batch: {"logits": logits_of(model, batch[0])}, batch, row_dims)
        graph.outputs["logits"] = outputs.at_positions(graph, graph.outputs["logits"], positions=graph.inputs[-1])
    outputs.make_whole(graph)
    return Traced(rewrites.tidy(graph), outline)


def _capture(
    model: nn.Module,
    inventory: Inventory,
    setup: Setup,
    compute: Callable[[Any], Mapping[str, Tensor]],
    batch: Any,
    row_dims: list[int | None],
) -> Graph:
    leaves, paths, rebuild = batches.flatten(batch)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    for path, leaf in zip(paths, leaves, strict=True):
        if not isinstance(leaf, Tensor | int | float | str | None):
            raise CaptureError(f"the batch's {path} is a {type(leaf).__name__}, whose content a graph would freeze")

    def forward(tensors: Sequence[Tensor]) -> Mapping[str, Tensor]:
        traced = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            traced[place] = tensor
        return compute(rebuild(traced))

    inputs = [leaves[at] for at in places]
    return capture(model, inventory, forward, inputs, row_dims, autocasts=setup.precision.dtype.itemsize == 2)
