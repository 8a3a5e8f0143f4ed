"""Operators that pick elements by a tensor of indices."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from colo.planner.graph import Operator, Value
from colo.planner.handlers.base import OperatorHandler, Strategy, aten, register_handler
from colo.planner.handlers.labels import all_but, broadcast, by_label
from colo.tensor import PARTIAL_SUM, Shard


@register_handler(*aten("index index_select gather"))
class IndexHandler(OperatorHandler):
    """Either the indices are split, or the dims that they do not index. An indexed dim stays whole."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        if op.family == "aten.gather":
            return _gather_strategies(op)
        return _index_strategies(op)

    def saved(self, op: Operator) -> list[Value]:
        return op.inputs[1:]  # the indices

    def precision(self, op: Operator) -> str:
        return "any"


def _gather_strategies(op: Operator) -> Iterator[Strategy]:
    """The index has the output's shape."""
    x = op["self"]
    indexed = op["dim"] % x.ndim
    # Where the index is shorter than x, their shards would not line up.
    shorter = [dim for dim in range(x.ndim) if dim != indexed and x.shape[dim] != op.output.shape[dim]]
    output = all_but(op.output, *shorter)
    return by_label(op, [all_but(x, indexed, *shorter), output], [output])


def _index_strategies(op: Operator) -> Iterator[Strategy]:
    """x [*before, *indexed, *after] gives [*before, *picked, *after], where ``picked`` is the indices' shape."""
    x, *indices = op.inputs
    if x.ndim == 0:
        return
    if op.family == "aten.index_select":
        indexed = [op["dim"] % x.ndim]
    else:
        indexed = [dim for dim, index in enumerate(op["indices"]) if index is not None]
    first, last = indexed[0], indexed[-1]
    # Indices that are apart, or masks of bool or uint8, put the output's dims in another order.
    are_adjacent = len(indexed) == last - first + 1
    if not are_adjacent or any(index.dtype.itemsize < 4 for index in indices):
        return
    output = range(op.output.ndim)
    end_of_picked = op.output.ndim - (x.ndim - last - 1)
    before, picked, after = output[:first], output[first:end_of_picked], output[end_of_picked:]
    source = [*before, *[None] * len(indexed), *after]
    yield from by_label(op, [source, *(broadcast(index, picked) for index in indices)], [output])


@register_handler(*aten("scatter scatter_add"))
class ScatterHandler(OperatorHandler):
    """The dims that are not indexed can be split. So can the indices of a sum, whose ranks each add their own terms."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        x, index, *source = op.inputs
        if x.ndim == 0 or any(value.shape != index.shape for value in source):
            return
        indexed = op["dim"] % x.ndim
        labels = all_but(x, indexed, *(dim for dim in range(x.ndim) if x.shape[dim] != index.shape[dim]))
        yield from by_label(op, [labels] * len(op.inputs), [labels])
        if op.family == "aten.scatter_add" and x.dtype is not torch.bool and index.shape[indexed] != 1:
            yield Strategy("split the indices", (PARTIAL_SUM, Shard(indexed), Shard(indexed)), PARTIAL_SUM)

    def saved(self, op: Operator) -> list[Value]:
        return [op["index"]]
