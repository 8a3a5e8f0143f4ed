"""Work out from a flattened batch how many rows it has, and along which dimension each leaf has them.

One leaf, the anchor, gives the batch size. Any other whose first size is the same has rows too, and the rest are shared
by all rows. What the caller has declared comes first, and what shapes leave open is refused.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from colo.errors import ColoError

Dims = Mapping[str, int | None] | None  # by dotted path, a batch dimension, or None for a value that all rows share
Shape = tuple[int, ...]

# The tasks' keywords always lead with the batch dimension, so they settle the size when other values disagree.
_ROW_KEYS = ("input_ids", "pixel_values", "labels")


class RowDims(NamedTuple):
    batch_size: int
    dims: list[int | None]  # of each leaf, or None where all rows share it


def find_rows(leaves: Sequence[Any], paths: Sequence[str], dims: Dims) -> RowDims:
    shapes = [shape_of(leaf) for leaf in leaves]
    declared = declared_dims(shapes, paths, dims)
    anchor, anchor_dim = find_anchor(leaves, shapes, paths, declared)
    size = shapes[anchor][anchor_dim]
    found: list[int | None] = []
    for index, (shape, path) in enumerate(zip(shapes, paths, strict=True)):
        if index in declared:
            dim = declared[index]
            if dim is not None and shape[dim] != size:
                raise ColoError(
                    f"'{path}' has {shape[dim]} rows along dimension {dim}, but '{paths[anchor]}' has {size}. "
                    "Correct batch_dims, or the batch."
                )
            found.append(dim)
        elif _is_ambiguous(shape, size, shapes[anchor]):
            raise ColoError(
                f"'{path}' has shape {list(shape)} in a batch of {size} rows, so its batch dimension is ambiguous. "
                f"Declare it, as in batch_dims={{'{path}': {shape.index(size, 1)}}}, or None if all rows share it."
            )
        elif shape and shape[0] == size:
            found.append(0)
        else:
            found.append(None)
    return RowDims(size, found)


def shape_of(leaf: Any) -> Shape:
    """A list of plain values has one dimension, and anything else that is no array has none."""
    if isinstance(leaf, torch.Tensor | np.ndarray):
        return tuple(leaf.shape)
    if type(leaf) in (list, tuple):
        return (len(leaf),)
    return ()


def declared_dims(shapes: Sequence[Shape], paths: Sequence[str], dims: Dims) -> dict[int, int | None]:
    """What ``dims`` says of each leaf that it covers, by the leaf's index."""
    declared: dict[int, int | None] = {}
    # Longer paths come later, so a leaf's own entry overrides its container's.
    for name, dim in sorted((dims or {}).items(), key=lambda item: len(item[0])):
        matches = [index for index, path in enumerate(paths) if path == name or path.startswith(f"{name}.")]
        if not matches:
            raise ColoError(f"batch_dims names '{name}', which the batch does not hold. Use one of {list(paths)}.")
        for index in matches:
            ndim = len(shapes[index])
            is_scalar_in_container = ndim == 0 and paths[index] != name
            if dim is None or is_scalar_in_container:
                declared[index] = None
            elif -ndim <= dim < ndim:
                declared[index] = dim % ndim
            else:
                raise ColoError(
                    f"batch_dims gives '{paths[index]}' batch dimension {dim}, but its shape is {list(shapes[index])}. "
                    "Give a dimension that it has, or None if all rows share it."
                )
    return declared


def find_anchor(
    leaves: Sequence[Any], shapes: Sequence[Shape], paths: Sequence[str], declared: Mapping[int, int | None]
) -> tuple[int, int]:
    """The index of the leaf, and its dimension, that give the batch size."""
    for index, dim in declared.items():
        if dim is not None:
            return index, dim
    candidates = [index for index, shape in enumerate(shapes) if shape and index not in declared]
    if not candidates:
        raise ColoError(f"The batch has no rows: none of {list(paths)} has a batch dimension. Pass a tensor of rows.")
    for key in _ROW_KEYS:
        if key in paths and paths.index(key) in candidates:
            return paths.index(key), 0

    # Otherwise the first array, or the first list, unless another first size is more common than its own.
    arrays = [index for index in candidates if not isinstance(leaves[index], list | tuple)]
    first = (arrays or candidates)[0]
    size_counts = Counter(shapes[index][0] for index in candidates)
    del size_counts[1]  # a leading 1 may be there to broadcast
    if size_counts:
        commonest, count = size_counts.most_common(1)[0]
        if size_counts[shapes[first][0]] < count:
            rival = next(index for index in candidates if shapes[index][0] == commonest)
            raise ColoError(
                f"The batch size is ambiguous: '{paths[first]}' has shape {list(shapes[first])} and '{paths[rival]}' "
                f"has {list(shapes[rival])}. Declare a value that has rows, as in batch_dims={{'{paths[rival]}': 0}}."
            )
    return first, 0


def _is_ambiguous(shape: Shape, size: int, anchor: Shape) -> bool:
    """Whether a later dimension of an undeclared leaf could be the one with the ``size`` rows."""
    if size <= 1 or len(shape) < 2 or shape[0] == 1 or size not in shape[1:]:
        return False
    if shape[0] != size:
        return True
    # pos[3, 3, T] beside ids[3, T] leads with the batch size, but may be three copies of the ids' shape.
    return len(anchor) > 1 and shape[1:] == anchor and shape[:-1] != anchor
