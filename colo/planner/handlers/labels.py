"""Derive an operator's strategies from a label for each dim. `base` has a worked example.

A label is a name, such as "heads", or a number for a dim that needs no name. So ``range(x.ndim)`` labels a tensor that
may be split along any dim.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from colo.errors import ColoError
from colo.planner.graph import Operator, Value
from colo.planner.handlers.base import Strategy
from colo.tensor import PARTIAL_GRAD, PARTIAL_SUM, Shard
from colo.tensor.spec import Placement

Labels = Sequence[Hashable | None]  # one for each dim of a tensor


def by_label(
    op: Operator, inputs: Sequence[Labels], outputs: Sequence[Labels], names: Mapping[Any, str] | None = None
) -> Iterator[Strategy]:
    """A strategy for each label, as in an einsum: split the dims that have it, and sum if no output has it.

    ``inputs`` has the labels of each of ``op.inputs``, and ``outputs`` of each of ``op.outputs``. A dim labelled None
    is never split, and one of size 1 is broadcast. ``names`` gives a label another name in the strategy's.
    """
    input_labels = _splittable(op, "input", op.inputs, inputs)
    output_labels = _splittable(op, "output", op.outputs, outputs)
    for label in _distinct(output_labels + input_labels):
        # A label that an input has twice marks a diagonal, and one mesh axis cannot split two dims.
        if any(labels.count(label) > 1 for labels in input_labels):
            continue
        yield Strategy(
            f"split {_name_of(label, names or {})}",
            tuple(_placement(labels, label, otherwise=PARTIAL_GRAD) for labels in input_labels),
            [_placement(labels, label, otherwise=PARTIAL_SUM) for labels in output_labels],
        )


def _splittable(op: Operator, role: str, values: Sequence[Value], given: Sequence[Labels]) -> list[Labels]:
    """The labels of an operator's inputs or outputs, with None for the dims of size 1."""
    dims = [value.ndim for value in values]
    counts = [len(labels) for labels in given]
    if dims != counts:
        raise ColoError(
            f"The {role}s of {op.target} have {dims} dims, but its handler gives them {counts} labels. "
            "Give each tensor a list with one label for each dim."
        )
    result: list[Labels] = []
    for value, labels in zip(values, given, strict=True):
        result.append([None if size == 1 else label for label, size in zip(labels, value.shape, strict=True)])
    return result


def _distinct(tensors: Sequence[Labels]) -> list[Hashable]:
    found = []
    for labels in tensors:
        for label in labels:
            if label is not None and label not in found:
                found.append(label)
    return found


def _name_of(label: Hashable, names: Mapping[Any, str]) -> str:
    if names.get(label):
        return names[label]
    if isinstance(label, str):
        return label
    return f"dim {label}"


def _placement(labels: Labels, split: Hashable, otherwise: Placement) -> Placement:
    if split in labels:
        return Shard(labels.index(split))
    return otherwise


def broadcast(value: Value, labels: Labels) -> Labels:
    """The labels of an operand that broadcasts: its dims line up with the last of ``labels``."""
    return labels[len(labels) - value.ndim :]


def all_but(value: Value, *dims: int) -> list[int | None]:
    """Labels that let every dim be split except these: ``all_but(x, -1)`` is [0, 1, None] if x has three."""
    if value.ndim == 0:
        return []
    labels: list[int | None] = list(range(value.ndim))
    for dim in dims:
        labels[dim % value.ndim] = None
    return labels


def unsplit(value: Value) -> Labels:
    """Labels that keep every dim whole."""
    return [None] * value.ndim


def remaining(labels: Labels) -> Labels:
    """The labels of a result that has lost the dims labelled None, as a sum without ``keepdim`` has."""
    return [label for label in labels if label is not None]
