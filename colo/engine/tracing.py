"""Capture the loss of a model on a nested batch, and tell when a capture still holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from colo import compat
from colo.engine.setup import Setup
from colo.parallel.weights.inventory import Inventory
from colo.pipeline import batches
from colo.pipeline.objective import Objective
from colo.planner.capture import capture, rewrites
from colo.planner.graph import CaptureError, Graph
from colo.tensor.python_state import fingerprint


def objective_of(model: nn.Module, setup: Setup) -> Objective:
    """The model as a function from a batch to its loss and metrics."""
    return Objective(model, setup.targets, setup.metrics, setup.batch_dims)


class Assumptions:
    """What a graph has baked in of the model, as it is now: modes, numbers, plain tensors, submodules and hooks.

    Only what the traced pass read counts, so a loop may keep what else it likes on the model.
    """

    def __init__(self, model: nn.Module, graph: Graph) -> None:
        modules = dict(model.named_modules())
        self._hooks = compat.global_module_hooks()
        self._facts = []
        for path, name in graph.reads:
            if path in modules and name != "_parameters":
                self._facts.append((path, modules[path], name, _fact(modules[path], name)))

    def broken(self) -> str | None:
        """The name of something that has changed since."""
        for path, module, name, fact in self._facts:
            if _fact(module, name) != fact:
                return f"{path}.{name}" if path else name
        return None if compat.global_module_hooks() == self._hooks else "a global hook"


def _fact(module: nn.Module, name: str) -> Any:
    """What must stay the same of one attribute. A graph reads a buffer's values at each step, so those may change."""
    if name == "_buffers":
        return [key for key, _ in module.named_buffers(recurse=False)]
    member = compat.member_of(module, name)
    if compat.is_buffer(module, name):
        return member.shape, member.dtype
    return fingerprint(member)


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
    leaves, paths, rebuild = batches.flatten(batch)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    for path, leaf in zip(paths, leaves, strict=True):
        if not isinstance(leaf, Tensor | int | float | str | None):
            raise CaptureError(f"the batch's {path} is a {type(leaf).__name__}, whose content a graph would freeze")

    def forward(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        traced = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            traced[place] = tensor
        return objective_of(model, setup)(rebuild(traced), with_metrics)

    if row_dims is None:
        dims = batches.batch_dims(batch, setup.batch_dims)
        row_dims = [dims[at] for at in places]
    inputs = [leaves[at] for at in places]
    graph = capture(model, inventory, forward, inputs, row_dims, autocasts=setup.precision.dtype.itemsize == 2)
    if not (with_metrics or graph.outputs["loss"].requires_grad):
        raise CaptureError("the traced loss has no gradient")
    return rewrites.tidy(graph)
