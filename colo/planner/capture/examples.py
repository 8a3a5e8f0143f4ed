"""The tensors that a model is traced on. None holds any data, so a model of any size is traced in little memory."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn

from colo.planner.entry import Entries
from colo.planner.graph import ROWS
from colo.tensor.modules import tensor_at


class Dynamic(enum.Enum):
    """Which sizes of the inputs a trace leaves symbolic, from the most to the fewest."""

    ROWS_AND_LENGTHS = enum.auto()
    ROWS = enum.auto()
    NOTHING = enum.auto()


class ExampleInput(NamedTuple):
    tensor: Tensor
    symbols: dict[int, Any]  # the symbol of each dim whose size may vary


def example_inputs(inputs: Sequence[Tensor], row_dims: Sequence[int | None], dynamic: Dynamic) -> list[ExampleInput]:
    """A new tensor for each input. Export would take one tensor that is passed twice, as ids and labels, for one input.

    Dims of equal length share a symbol, as those of the ids, the mask and the labels do.
    """
    examples = []
    lengths: dict[int, Any] = {}  # the symbol for each length
    for tensor, row_dim in zip(inputs, row_dims, strict=True):
        shape = list(tensor.shape)
        symbols = {}
        if dynamic is Dynamic.ROWS_AND_LENGTHS:
            for dim in _sequence_dims(tensor):
                if dim != row_dim and shape[dim] > 1:
                    unused = sympy.Symbol(f"length{len(lengths)}", integer=True, positive=True)
                    symbols[dim] = lengths.setdefault(shape[dim], unused)
        if row_dim is not None and dynamic is not Dynamic.NOTHING:
            shape[row_dim] = max(2, shape[row_dim])  # export would fix a size of 1
            symbols[row_dim] = ROWS
        examples.append(ExampleInput(torch.empty(shape, dtype=tensor.dtype), symbols))
    return examples


def _sequence_dims(tensor: Tensor) -> Sequence[int]:
    """The dims that may be a sequence's length, which varies by batch. Pictures and feature vectors rarely do."""
    if not tensor.is_floating_point():  # ids, labels and masks
        return range(tensor.ndim)
    if tensor.ndim == 3:  # [rows, length, features]
        return [1]
    return []


def stand_ins(model: nn.Module, inventory: Entries) -> dict[str, Tensor]:
    """A CPU tensor for the path of each weight and buffer. Unlike meta tensors, they mix with what the model makes."""
    by_path: dict[str, Tensor] = {}
    for entry in inventory.weights.values():
        one_element = torch.zeros(()).expand(entry.shape)
        by_path |= dict.fromkeys(entry.paths, nn.Parameter(one_element, requires_grad=entry.trainable))
    for entry in inventory.buffers.values():
        buffer = tensor_at(model, entry.paths[0])  # the caller's loop may have changed its shape since the inventory
        if buffer is not None:
            by_path |= dict.fromkeys(entry.paths, torch.empty(buffer.shape, dtype=buffer.dtype))
    return by_path
