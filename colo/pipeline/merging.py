"""Join micro-batches, or a model's outputs for them, into one nest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from colo.errors import ColoError
from colo.pipeline.nests import flatten
from colo.pipeline.row_dims import Dims, declared_dims, find_anchor, shape_of

_Pieces = Sequence[Any]  # the leaf that each part has at one path


def merge(parts: Sequence[Any], weights: Sequence[float] | None = None, dims: Dims = None) -> Any:
    """Join micro-batches, or a model's outputs for them.

    Rows are concatenated and shared values kept once. Floating-point scalars, such as mean losses, are averaged by
    `weights`, which default to each part's number of rows.
    """
    if not parts:
        raise ColoError("There is nothing to merge. Pass at least one part.")
    if weights is not None and len(weights) != len(parts):
        raise ColoError(f"{len(parts)} parts came with {len(weights)} weights. Pass one weight for each part.")
    first_leaves, paths, rebuild = flatten(parts[0])
    by_part = [first_leaves]
    for index, part in enumerate(parts[1:], start=1):
        leaves, other_paths, _ = flatten(part)
        if other_paths != paths:
            raise ColoError(
                f"Part {index} holds {other_paths}, but part 0 holds {paths}. Merge parts of one structure."
            )
        by_part.append(leaves)
    if len(parts) == 1:
        return parts[0]

    by_path = list(zip(*by_part, strict=True))
    sizes, row_dims = _rows_of_parts(by_path, paths, dims, len(parts))
    if weights is None:
        weights = sizes
    merged = []
    for pieces, path, dim in zip(by_path, paths, row_dims, strict=True):
        if dim is None:
            merged.append(_combine(pieces, path, weights))
        else:
            merged.append(_concatenate(pieces, path, dim))
    return rebuild(merged)


def _rows_of_parts(
    by_path: Sequence[_Pieces], paths: Sequence[str], dims: Dims, part_count: int
) -> tuple[list[int], list[int | None]]:
    """Each part's number of rows, and each leaf's batch dimension or None. Parts without rows count as one each."""
    first_leaves = [pieces[0] for pieces in by_path]
    first_shapes = [shape_of(leaf) for leaf in first_leaves]
    declared = declared_dims(first_shapes, paths, dims)
    candidates = [index for index, shape in enumerate(first_shapes) if shape and declared.get(index, 0) is not None]
    if not candidates:
        return [1] * part_count, [None] * len(by_path)
    # `split` hands every part the same object for a shared value, which tells it from rows whatever its shape.
    shared = [index for index in candidates if _is_one_object(by_path[index])]
    if len(shared) < len(candidates):
        declared = dict.fromkeys(shared) | declared

    anchor, anchor_dim = find_anchor(first_leaves, first_shapes, paths, declared)
    sizes = [shape_of(piece)[anchor_dim] for piece in by_path[anchor]]
    row_dims: list[int | None] = []
    for index, pieces in enumerate(by_path):
        if index in declared:
            row_dims.append(declared[index])
        elif all(shape_of(piece)[:1] == (size,) for piece, size in zip(pieces, sizes, strict=True)):
            row_dims.append(0)
        else:
            row_dims.append(None)
    return sizes, row_dims


def _concatenate(pieces: _Pieces, path: str, dim: int) -> Any:
    shapes = [shape_of(piece) for piece in pieces]
    other_sizes = {shape[:dim] + shape[dim + 1 :] for shape in shapes}
    if len(other_sizes) > 1:
        raise ColoError(f"'{path}' has shapes {shapes}, which do not join along dimension {dim}. Pad them alike.")
    first = pieces[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(list(pieces), dim)
    if isinstance(first, np.ndarray):
        return np.concatenate(pieces, dim)
    return type(first)(item for piece in pieces for item in piece)


def _combine(pieces: _Pieces, path: str, weights: Sequence[float]) -> Any:
    """A leaf that has no rows: a shared value, or a scalar to average."""
    first = pieces[0]
    if _is_one_object(pieces):
        return first
    if _is_float_scalar(first):
        return _weighted_mean(pieces, weights)
    if all(_equal(first, piece) for piece in pieces[1:]):
        return first
    raise ColoError(
        f"'{path}' differs between the parts, but has no evident batch dimension and is not a loss to average. "
        f"Declare its batch dimension, as in dims={{'{path}': 1}}, or leave it out."
    )


def _weighted_mean(pieces: _Pieces, weights: Sequence[float]) -> Any:
    total = sum(weights)
    # A part with no targets has weight 0 and a mean loss of NaN, so it is left out and not multiplied by 0.
    terms = [piece * (weight / total) for piece, weight in zip(pieces, weights, strict=True) if weight]
    if not terms:
        return pieces[0]
    return sum(terms[1:], terms[0])


def _is_one_object(pieces: _Pieces) -> bool:
    return all(piece is pieces[0] for piece in pieces)


def _is_float_scalar(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):
        return leaf.ndim == 0 and leaf.is_floating_point()
    return isinstance(leaf, float)


def _equal(left: Any, right: Any) -> bool:
    if isinstance(left, torch.Tensor):
        return isinstance(right, torch.Tensor) and torch.equal(left, right)
    if isinstance(left, np.ndarray):
        return np.array_equal(left, right)
    return bool(left == right)
