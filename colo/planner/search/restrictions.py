"""Narrow a search space to what the user asked for.

Each rule is a wish: a node that could not obey it keeps its candidates (see `Node.restrict`).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from colo.errors import ColoError
from colo.planner.entry import Entry
from colo.planner.graph import Operator, is_length
from colo.planner.handlers import Strategy, handler_for
from colo.planner.handlers.experts import exchanges_tokens
from colo.planner.search.nodes import DataParallelFit, Gathering, OperatorNode, WeightNode
from colo.planner.search.space import Space
from colo.tensor import Shard

# The roles of a mesh axis that split the batch, each with the way in which it stores the weights.
STORAGE = {"replicate": Gathering.NEVER, "zero1": Gathering.ONCE, "shard": Gathering.PER_USE}
ROLES = (*STORAGE, "tensor", "context", "expert")  # that a user can name
DATA = "data"  # the role of splitting the batch, with the storage left to the solver


def pin_strategies(space: Space, strategies: Mapping[str, Sequence[str]]) -> None:
    """Hold operators to an earlier plan, which gives by an operator's name its strategy's name on each axis."""
    for node in space.operators:
        for op in node.members:
            if op.name in strategies:
                for axis, name in enumerate(strategies[op.name]):
                    _pin(node, axis, name)
                break


def require_roles(space: Space, entries: Mapping[str, Entry], roles: Sequence[str]) -> None:
    """Give each axis of the mesh its role."""
    axes = space.pricing.mesh.active_axes
    # The roles that split the model come first, since they are the harder to meet.
    for axis in sorted(axes, key=lambda axis: roles[axis] in (DATA, *STORAGE)):
        if roles[axis] == "tensor":
            _split_tensors(space, axis, entries)
        elif roles[axis] == "context":
            _split_sequence(space, axis)
        elif roles[axis] == "expert":
            _split_experts(space, axis)
        else:
            for node in space.operators:
                _stay_data_parallel(node, axis)
            for weight in space.weights:
                _use_whole(weight, axis, STORAGE.get(roles[axis]))


def _pin(node: OperatorNode, axis: int, name: str) -> None:
    node.restrict(axis, lambda strategy: strategy.name == name)


def _use_whole(weight: WeightNode, axis: int, gathering: Gathering | None = None) -> None:
    weight.restrict(axis, lambda mode: not isinstance(mode.used, Shard))
    if gathering is Gathering.ONCE and not weight.entry.trainable:
        gathering = Gathering.NEVER  # it has no optimizer state to share out
    if gathering is not None:
        weight.restrict(axis, lambda mode: mode.gathering is gathering)


def _stay_data_parallel(node: OperatorNode, axis: int) -> None:
    """Split the rows if the operator can, and otherwise at least split nothing else."""
    fit = node.data_parallel_fit
    if not node.restrict(axis, lambda strategy: fit(strategy) is DataParallelFit.SPLITS_ROWS):
        node.restrict(axis, lambda strategy: fit(strategy) is not DataParallelFit.MODEL_PARALLEL)


def _split_tensors(space: Space, axis: int, entries: Mapping[str, Entry]) -> None:
    for node in space.operators:
        if _reads_a_matrix(node.op):
            node.restrict(axis, _splits_a_matrix(node.op, entries))
    for weight in space.weights:
        if weight.entry.matrix:
            weight.restrict(axis, lambda mode: isinstance(mode.used, Shard))


def _reads_a_matrix(op: Operator) -> bool:
    if op.family == "colo.embedding":
        return True
    # Products are what autocast runs in bf16. Attention is one too, but of activations only.
    return handler_for(op).precision(op) == "bf16" and op.family != "colo.attention"


def _splits_a_matrix(op: Operator, entries: Mapping[str, Entry]) -> Callable[[Strategy], bool]:
    def splits(strategy: Strategy) -> bool:
        for value, placement in zip(op.inputs, strategy.inputs, strict=True):
            if value.kind == "weight" and not entries[value.name].matrix:
                continue
            # A reparameterized weight reaches its product as a computed value.
            made_from_weights = value.varies and not value.from_batch
            if made_from_weights and value.ndim > 1 and isinstance(placement, Shard):
                return not exchanges_tokens(strategy)
        return False

    return splits


def _split_sequence(space: Space, axis: int) -> None:
    """An operator that cannot split it, or that works only on the batch's ids and masks, does as the solver likes."""
    is_split = False
    for node in space.operators:
        if node.op.output.varies:
            is_split |= node.restrict(axis, _splits_only_the_sequence(node))
    if not is_split:
        raise ColoError(
            "There is no sequence to split: no input has a length that the model's graph leaves open. "
            "Use another role for that axis, or parallel=auto."
        )
    for weight in space.weights:
        _use_whole(weight, axis)


def _splits_only_the_sequence(node: OperatorNode) -> Callable[[Strategy], bool]:
    def splits(strategy: Strategy) -> bool:
        sizes = node.split_sizes(strategy)
        return bool(sizes) and all(map(is_length, sizes))

    return splits


def _exchanges_its_rows(node: OperatorNode) -> Callable[[Strategy], bool]:
    """Its tokens are those of its own rows, as all around it has them, and not a part of each row's."""

    def exchanges(strategy: Strategy) -> bool:
        return exchanges_tokens(strategy) and not any(map(is_length, node.split_sizes(strategy)))

    return exchanges


def _split_experts(space: Space, axis: int) -> None:
    """All else is data parallel on this axis."""
    layers = [node for node in space.operators if node.op.target == "colo.experts"]
    if not layers:
        raise ColoError(
            "There are no experts to split: the model has none that transformers runs through its interface for "
            "them, with a pointwise activation. Use another role for that axis, or parallel=auto."
        )
    made_for_experts = set()  # the weights that the experts read, and the operators that derive other operands of them
    for node in layers:
        if not node.restrict(axis, _exchanges_its_rows(node)):
            experts, ranks = node.op["up"].shape[0], space.pricing.mesh.shape[axis]
            raise ColoError(
                f"{experts} experts cannot give each of {ranks} ranks a share. Use a shorter axis for them."
            )
        for op in node.members:
            operands = [value for value in op.inputs if not value.from_batch]
            for source in space.outline.graph.needed_for(operands) if any(each.producer for each in operands) else ():
                made_for_experts.add(space.node_of(source))
                operands += source.inputs
            made_for_experts.update(space.node_of(value) for value in operands if value.kind == "weight")

    for node in space.operators:
        if node not in layers and node not in made_for_experts:
            _stay_data_parallel(node, axis)
    for weight in space.weights:
        if weight in made_for_experts:
            weight.restrict(axis, lambda mode: mode.used == Shard(0))
        else:
            _use_whole(weight, axis)
