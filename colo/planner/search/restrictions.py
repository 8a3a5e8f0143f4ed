"""Narrow a search space to what the user asked for.

Each rule is a wish: a node that could not obey it keeps its candidates (see `Node.restrict`).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from colo.planner.entry import Entry
from colo.planner.graph import Operator
from colo.planner.handlers import Strategy, handler_for
from colo.planner.search.nodes import DataParallelFit, OperatorNode
from colo.planner.search.space import Space
from colo.tensor import Shard


def pin_strategies(space: Space, strategies: Mapping[str, Sequence[str]]) -> None:
    """Hold operators to an earlier plan, which gives by an operator's name its strategy's name on each axis."""
    for node in space.operators:
        for op in node.members:
            if op.name in strategies:
                for axis, name in enumerate(strategies[op.name]):
                    _pin(node, axis, name)
                break


def require_tensor_parallel(space: Space, entries: Mapping[str, Entry]) -> None:
    """`parallel=tp`: split the weight matrices over the mesh's last axis, and the batch over the others."""
    tensor_axis = space.pricing.mesh.ndim - 1
    data_axes = range(tensor_axis)
    for node in space.operators:
        if _reads_a_matrix(node.op):
            _split_the_matrix(node, tensor_axis, entries)
        for axis in data_axes:
            _stay_data_parallel(node, axis)
    for weight in space.weights:
        if weight.entry.matrix:
            weight.restrict(tensor_axis, lambda mode: isinstance(mode.used, Shard))
        for axis in data_axes:
            weight.restrict(axis, lambda mode: not isinstance(mode.used, Shard))


def _pin(node: OperatorNode, axis: int, name: str) -> None:
    node.restrict(axis, lambda strategy: strategy.name == name)


def _reads_a_matrix(op: Operator) -> bool:
    if op.family == "colo.embedding":
        return True
    # Products are what autocast runs in bf16. Attention is one too, but of activations only.
    return handler_for(op).precision(op) == "bf16" and op.family != "colo.attention"


def _split_the_matrix(node: OperatorNode, axis: int, entries: Mapping[str, Entry]) -> None:
    def splits_a_matrix(strategy: Strategy) -> bool:
        for value, placement in zip(node.op.inputs, strategy.inputs, strict=True):
            if value.kind == "weight" and not entries[value.name].matrix:
                continue
            # A reparameterized weight reaches its product as a computed value.
            made_from_weights = value.varies and not value.from_batch
            if made_from_weights and value.ndim > 1 and isinstance(placement, Shard):
                return True
        return False

    node.restrict(axis, splits_a_matrix)


def _stay_data_parallel(node: OperatorNode, axis: int) -> None:
    """Split the rows if the operator can, and otherwise at least split nothing else."""
    fit = node.data_parallel_fit
    if DataParallelFit.SPLITS_ROWS in map(fit, node.candidates[axis]):
        node.restrict(axis, lambda strategy: fit(strategy) is DataParallelFit.SPLITS_ROWS)
    else:
        node.restrict(axis, lambda strategy: fit(strategy) is not DataParallelFit.MODEL_PARALLEL)
