"""One weight of a model as it can be read from files, and the two changes that may be made on the way.

A vocabulary may have grown, and a low-rank update may have to be added.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from colo.models.boxes import Box, ReadBox

_UPDATED_ELEMENTS = 2**22  # at a time, since they are held in fp64


@dataclass(frozen=True)
class StoredWeight:
    """How to read one of the model's weights."""

    shape: tuple[int, ...]  # in the model
    read: Callable[[], Tensor]
    read_box: ReadBox | None  # None if it can only be made whole
    is_grown: bool = False  # whether the model has more tokens than the files


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple(range(size) for size in shape)


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(indices.start, indices.stop) for indices in box)


def add_low_rank(part: Tensor, box: Box, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """`part`, which is one box of a weight, plus that box of scale * left @ right.

    `left` is [rows, rank], and `right` is [rank, *the weight's other dims]. An fp32 product's rounding depends on its
    shape, and so would on the layout. So the sum is taken in fp64, and rounded once.
    """
    rows, *others = slices_of(box)
    left = left[rows].double() * scale
    right = right[:, *others].flatten(1).double()
    result = torch.empty(part.shape)
    stride = max(1, _UPDATED_ELEMENTS // math.prod(part.shape[1:]))
    for start in range(0, len(part), stride):
        some = slice(start, start + stride)
        result[some] = part[some] + (left[some] @ right).view(part[some].shape)
    return result


def grown_dim(stored: tuple[int, ...], wanted: tuple[int, ...], stored_tokens: int | None, config: Any) -> int | None:
    """The dim in which a tensor is short by just the tokens that `config` has added, if it differs in nothing else."""
    if stored_tokens is None or len(stored) != len(wanted):
        return None
    tokens = config.get_text_config().vocab_size
    differing = [dim for dim in range(len(wanted)) if stored[dim] != wanted[dim]]
    if len(differing) != 1 or tokens <= stored_tokens:
        return None
    (dim,) = differing
    if stored[dim] == stored_tokens and wanted[dim] == tokens:
        return dim
    return None


def grown(read: Callable[[], Tensor], dim: int, size: int) -> Tensor:
    """What `read` gives, and then copies of its mean, around which `resize_token_embeddings` also draws new rows.

    A new token's logit is then the mean of the others, so it takes hardly any probability from what the model knows.
    """
    tensor = read()
    # One thread's order of summing, whatever the rank's thread count, so that all replicas get the same bits.
    mean = torch.from_numpy(tensor.numpy().mean(dim, dtype="float64", keepdims=True)).to(tensor.dtype)
    return torch.cat([tensor, mean.repeat_interleave(size - tensor.shape[dim], dim)], dim)
