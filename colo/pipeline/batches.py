"""Nested batches: count their rows, split them, merge the results, and move them about.

A batch is any nest of mappings, sequences, named tuples, dataclasses and types registered with torch's pytrees.
Its leaves either have one entry per row (tensors, arrays and lists of strings or numbers whose first size is the
batch size) or are shared by all rows and reach each micro-batch whole. Where shapes cannot tell which, `dims` says so
by dotted path: `{"position_ids": 1, "mask": None}`. A path to a container speaks for everything in it.

`nests` takes a batch apart, `row_dims` finds its rows, and `merging` joins parts again.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from colo.errors import ColoError
from colo.pipeline.merging import merge
from colo.pipeline.nests import flatten, is_column, map_tensors
from colo.pipeline.row_dims import Dims, find_rows, shape_of

__all__ = [
    "batch_dims",
    "batch_size",
    "call",
    "detach",
    "flatten",
    "merge",
    "retain_grad",
    "split",
    "take_rows",
    "to_device",
]


def batch_size(batch: Any, dims: Dims = None) -> int:
    """Return the number of rows."""
    leaves, paths, _ = flatten(batch)
    return find_rows(leaves, paths, dims).batch_size


def batch_dims(batch: Any, dims: Dims = None) -> list[int | None]:
    """Return the batch dimension of each leaf of `flatten(batch)`, or None for a leaf that all rows share."""
    leaves, paths, _ = flatten(batch)
    return find_rows(leaves, paths, dims).dims


def tensors_in(batch: Any) -> list[torch.Tensor]:
    leaves, _, _ = flatten(batch)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def take_rows(batch: Any, start: int, stop: int, dims: Dims = None) -> Any:
    """Return rows `[start, stop)` as views, with shared values whole. The bounds are clamped like a slice's."""
    leaves, paths, rebuild = flatten(batch)
    return rebuild(_slice(leaves, find_rows(leaves, paths, dims).dims, start, stop))


def copy_rows(batch: Any, rows: Sequence[int], dims: Dims = None) -> Any:
    """Return these rows, and the shared values, in tensors of their own."""
    leaves, paths, rebuild = flatten(batch)
    row_dims = find_rows(leaves, paths, dims).dims
    return rebuild([_copy(leaf, dim, rows) for leaf, dim in zip(leaves, row_dims, strict=True)])


def split(batch: Any, parts: int, dims: Dims = None) -> list[Any]:
    """Split into `parts` runs of rows, longer ones first, that differ by at most one row. Some may be empty."""
    if parts < 1:
        raise ColoError(f"A batch cannot be split into {parts} parts. Ask for 1 or more.")
    leaves, paths, rebuild = flatten(batch)
    size, row_dims = find_rows(leaves, paths, dims)
    return [rebuild(_slice(leaves, row_dims, rows.start, rows.stop)) for rows in even_runs(range(size), parts)]


def even_runs(rows: range, parts: int) -> list[range]:
    """Return the rows that `split` gives to each part."""
    length, extra = divmod(len(rows), parts)
    bounds = [index * length + min(index, extra) for index in range(parts + 1)]
    return [rows[start:stop] for start, stop in pairwise(bounds)]


def to_device(tree: Any, device: torch.device | str) -> Any:
    """Return the nest with its tensors on `device`."""
    # A copy to the host that does not block could be read before it has arrived.
    non_blocking = torch.device(device).type != "cpu"
    return map_tensors(tree, lambda tensor: tensor.to(device, non_blocking=non_blocking))


def detach(tree: Any) -> Any:
    """Return the nest with its tensors cut from the autograd graph."""
    return map_tensors(tree, torch.Tensor.detach)


def retain_grad(tree: Any) -> Any:
    """Make backward fill `.grad` of each tensor in the nest that needs a gradient, and return the nest."""
    for tensor in tensors_in(tree):
        if tensor.requires_grad:
            tensor.retain_grad()
    return tree


def call(model: Callable[..., Any], batch: Any, *previous: Any) -> Any:
    """Call `model` with the previous stage's values, then the batch: a mapping by keyword, a sequence by position."""
    if batch is None:
        return model(*previous)
    if isinstance(batch, Mapping):
        return model(*previous, **batch)
    if isinstance(batch, tuple | list) and not is_column(batch):
        return model(*previous, *batch)
    return model(*previous, batch)


class SharedValues:
    """Remembers the values that all rows share, so that none is cut when a later batch happens to have its length."""

    def __init__(self, declared: Dims) -> None:
        self._declared = dict(declared or {})
        self._shared_paths: set[str] = set()

    def dims_of(self, batch: Any, may_lack_values: bool = False) -> dict[str, int | None]:
        """The declared dimensions, and None for each value that an earlier batch has shown to be shared.

        A batch that ``may_lack_values``, such as its labels, need not have all that are declared.
        """
        leaves, paths, _ = flatten(batch)
        dims = dict.fromkeys(self._shared_paths.intersection(paths))
        for name, dim in self._declared.items():
            if not may_lack_values or any(f"{path}.".startswith(f"{name}.") for path in paths):
                dims[name] = dim
        for leaf, path, dim in zip(leaves, paths, find_rows(leaves, paths, dims).dims, strict=True):
            shape = shape_of(leaf)
            # A leading 1 may be there to broadcast, and give way to rows in another batch.
            if dim is None and shape and shape[0] != 1:
                self._shared_paths.add(path)
        return dims


def _slice(leaves: Sequence[Any], row_dims: Sequence[int | None], start: int, stop: int) -> list[Any]:
    rows = slice(start, stop)
    sliced = []
    for leaf, dim in zip(leaves, row_dims, strict=True):
        if dim is None:
            sliced.append(leaf)
        elif dim == 0:  # it may be a list, which takes no tuple of slices
            sliced.append(leaf[rows])
        else:
            earlier_dims = (slice(None),) * dim
            sliced.append(leaf[(*earlier_dims, rows)])
    return sliced


def _copy(leaf: Any, dim: int | None, rows: Sequence[int]) -> Any:
    if isinstance(leaf, torch.Tensor):
        if dim is None:
            return leaf.detach().clone()
        return leaf.detach().index_select(dim, torch.tensor(rows, device=leaf.device))
    if dim is None:
        return leaf
    if isinstance(leaf, np.ndarray):
        return leaf.take(rows, dim)
    return type(leaf)(leaf[row] for row in rows)
