"""Nested batches: count their rows, split them, merge the results, and move them about.

A batch is any nest of mappings, sequences, named tuples, dataclasses and types registered with torch's pytrees.
Its leaves either have one entry per row (tensors, arrays and lists of strings or numbers whose first size is the
batch size) or are shared by all rows and reach each micro-batch whole. Where shapes cannot tell which, `dims` says so
by dotted path: `{"position_ids": 1, "mask": None}`. A path to a container speaks for everything in it.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import SUPPORTED_NODES, _get_node_type

from colo.errors import ColoError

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

_Dims = Mapping[str, int | None] | None
_Shape = tuple[int, ...]
_Rebuild = Callable[[Sequence[Any]], Any]

# The tasks' keywords always lead with the batch dimension, so they settle the size when other values disagree.
_ROW_KEYS = ("input_ids", "pixel_values", "labels")


def flatten(tree: Any) -> tuple[list[Any], list[str], _Rebuild]:
    """Return the leaves, their dotted paths, and a function that builds the same nest around other leaves."""
    leaves: list[Any] = []
    paths: list[str] = []
    build = _collect(tree, "", leaves, paths)
    return leaves, paths, lambda new: build(iter(new))


def batch_size(batch: Any, dims: _Dims = None) -> int:
    """Return the number of rows."""
    leaves, paths, _ = flatten(batch)
    return _layout(leaves, paths, dims)[0]


def tensors_in(batch: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(batch)[0] if isinstance(leaf, torch.Tensor)]


def batch_dims(batch: Any, dims: _Dims = None) -> list[int | None]:
    """Return the batch dimension of each leaf of `flatten(batch)`, or None for a leaf that all rows share."""
    leaves, paths, _ = flatten(batch)
    return _layout(leaves, paths, dims)[1]


def take_rows(batch: Any, start: int, stop: int, dims: _Dims = None) -> Any:
    """Return rows `[start, stop)` as views, with shared values whole. The bounds are clamped like a slice's."""
    leaves, paths, rebuild = flatten(batch)
    return rebuild(_slice(leaves, _layout(leaves, paths, dims)[1], start, stop))


def copy_rows(batch: Any, rows: Sequence[int], dims: _Dims = None) -> Any:
    """Return these rows, and the shared values, in tensors of their own."""
    leaves, paths, rebuild = flatten(batch)
    copies = []
    for leaf, dim in zip(leaves, _layout(leaves, paths, dims)[1], strict=True):
        if dim is None:
            copies.append(leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf)
        elif isinstance(leaf, torch.Tensor):
            copies.append(leaf.detach().index_select(dim, torch.tensor(rows, device=leaf.device)))
        elif isinstance(leaf, np.ndarray):
            copies.append(leaf.take(rows, dim))
        else:
            copies.append(type(leaf)(leaf[row] for row in rows))
    return rebuild(copies)


class SharedValues:
    """Remembers the values that all rows share, so that none is cut when a later batch happens to have its length."""

    def __init__(self, declared: _Dims) -> None:
        self._declared = dict(declared or {})
        self._paths: set[str] = set()

    def dims_of(self, batch: Any) -> dict[str, int | None]:
        """The declared dimensions, and None for each value that an earlier batch has shown to be shared."""
        leaves, paths, _ = flatten(batch)
        dims = dict.fromkeys(self._paths.intersection(paths)) | self._declared
        for leaf, path, dim in zip(leaves, paths, _layout(leaves, paths, dims)[1], strict=True):
            # A leading 1 may be there to broadcast, and give way to rows in another batch.
            if dim is None and _shape(leaf)[:1] not in ((), (1,)):
                self._paths.add(path)
        return dims


def split(batch: Any, parts: int, dims: _Dims = None) -> list[Any]:
    """Split into `parts` runs of rows, longer ones first, that differ by at most one row. Some may be empty."""
    if parts < 1:
        raise ColoError(f"A batch cannot be split into {parts} parts. Ask for 1 or more.")
    leaves, paths, rebuild = flatten(batch)
    size, found = _layout(leaves, paths, dims)
    return [rebuild(_slice(leaves, found, rows.start, rows.stop)) for rows in even_runs(range(size), parts)]


def even_runs(rows: range, parts: int) -> list[range]:
    """Return the rows that `split` gives to each part."""
    length, extra = divmod(len(rows), parts)
    bounds = [index * length + min(index, extra) for index in range(parts + 1)]
    return [rows[start:stop] for start, stop in pairwise(bounds)]


def merge(parts: Sequence[Any], weights: Sequence[float] | None = None, dims: _Dims = None) -> Any:
    """Join micro-batches, or a model's outputs for them.

    Rows are concatenated and shared values kept once. Floating-point scalars, such as mean losses, are averaged by
    `weights`, which default to each part's number of rows.
    """
    if not parts:
        raise ColoError("There is nothing to merge. Pass at least one part.")
    if weights is not None and len(weights) != len(parts):
        raise ColoError(f"{len(parts)} parts came with {len(weights)} weights. Pass one weight for each part.")
    flat = [flatten(part) for part in parts]
    _, paths, rebuild = flat[0]
    for index, (_, other, _) in enumerate(flat):
        if other != paths:
            raise ColoError(f"Part {index} holds {other}, but part 0 holds {paths}. Merge parts of one structure.")
    if len(parts) == 1:
        return parts[0]
    columns = list(zip(*(leaves for leaves, _, _ in flat), strict=True))
    sizes, found = _merged_layout(columns, paths, dims)
    shares = sizes if weights is None else weights
    return rebuild(
        [
            _combine(column, path, shares) if dim is None else _concatenate(column, path, dim)
            for column, path, dim in zip(columns, paths, found, strict=True)
        ]
    )


def to_device(tree: Any, device: torch.device | str) -> Any:
    """Return the nest with its tensors on `device`."""
    # A copy to the host that does not block could be read before it has arrived.
    non_blocking = torch.device(device).type != "cpu"
    return _map_tensors(tree, lambda tensor: tensor.to(device, non_blocking=non_blocking))


def detach(tree: Any) -> Any:
    """Return the nest with its tensors cut from the autograd graph."""
    return _map_tensors(tree, torch.Tensor.detach)


def retain_grad(tree: Any) -> Any:
    """Make backward fill `.grad` of each tensor in the nest that needs a gradient, and return the nest."""
    for leaf in flatten(tree)[0]:
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
            leaf.retain_grad()
    return tree


def call(model: Callable[..., Any], batch: Any, *previous: Any) -> Any:
    """Call `model` with the previous stage's values, then the batch: a mapping by keyword, a sequence by position."""
    if isinstance(batch, Mapping):
        return model(*previous, **batch)
    if isinstance(batch, tuple | list) and not _is_column(batch):
        return model(*previous, *batch)
    return model(*previous) if batch is None else model(*previous, batch)


def _collect(node: Any, path: str, leaves: list[Any], paths: list[str]) -> Callable[[Iterator[Any]], Any]:
    opened = _open(node)
    if opened is None:
        leaves.append(node)
        paths.append(path)
        return next
    children, close = opened
    builders = [_collect(child, f"{path}.{key}" if path else str(key), leaves, paths) for key, child in children]
    return lambda new: close([build(new) for build in builders])


def _open(node: Any) -> tuple[list[tuple[Any, Any]], _Rebuild] | None:
    """Return a container's keyed children and its constructor, which keeps no child alive; None for a leaf."""
    if isinstance(node, torch.Tensor | type) or _is_column(node):
        return None
    kind: Any = type(node)
    keys = list(node) if isinstance(node, Mapping) else None
    if kind is dict and keys is not None:
        return list(node.items()), lambda values: dict(zip(keys, values, strict=True))
    if hasattr(kind, "__dataclass_fields__"):
        if keys is not None:  # Hugging Face's ModelOutput, whose constructor keeps its items and fields in step
            return list(node.items()), lambda values: kind(**dict(zip(keys, values, strict=True)))
        names = [field.name for field in dataclasses.fields(kind) if hasattr(node, field.name)]
        return [(name, getattr(node, name)) for name in names], lambda values: _fill(kind, names, values)
    # One level from the registry, because tree_flatten leaves a reference cycle that keeps tensors alive.
    if (registered := SUPPORTED_NODES.get(_get_node_type(node))) is not None:
        children, context = registered.flatten_fn(node)
        labels = keys if keys and len(keys) == len(children) else getattr(node, "_fields", range(len(children)))
        return list(zip(labels, children, strict=True)), lambda values: registered.unflatten_fn(values, context)
    if keys is not None:
        return list(node.items()), lambda values: kind(dict(zip(keys, values, strict=True)))
    return None


def _fill(kind: Any, names: Sequence[str], values: Sequence[Any]) -> Any:
    # The constructor would run __post_init__ on values that have been through it already.
    instance = object.__new__(kind)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(instance, name, value)
    return instance


def _is_column(node: Any) -> bool:
    """Whether this is what collating plain values gives. A tuple of numbers is more likely a size, so it is not."""
    if type(node) is list:
        return all(item is None or isinstance(item, str | bytes | int | float) for item in node)
    return type(node) is tuple and all(isinstance(item, str | bytes) for item in node)


def _shape(leaf: Any) -> _Shape:
    if isinstance(leaf, torch.Tensor | np.ndarray):
        return tuple(leaf.shape)
    return (len(leaf),) if type(leaf) in (list, tuple) else ()


def _declared(shapes: Sequence[_Shape], paths: Sequence[str], dims: _Dims) -> dict[int, int | None]:
    declared: dict[int, int | None] = {}
    # Longer paths come later, so a leaf's own entry overrides its container's.
    for name, dim in sorted((dims or {}).items(), key=lambda item: len(item[0])):
        matches = [index for index, path in enumerate(paths) if path == name or path.startswith(f"{name}.")]
        if not matches:
            raise ColoError(f"batch_dims names '{name}', which the batch does not hold. Use one of {list(paths)}.")
        for index in matches:
            ndim = len(shapes[index])
            if dim is None or (ndim == 0 and paths[index] != name):
                declared[index] = None
            elif -ndim <= dim < ndim:
                declared[index] = dim % ndim
            else:
                raise ColoError(
                    f"batch_dims gives '{paths[index]}' batch dimension {dim}, but its shape is {list(shapes[index])}. "
                    "Give a dimension that it has, or None if all rows share it."
                )
    return declared


def _anchor(
    leaves: Sequence[Any], shapes: Sequence[_Shape], paths: Sequence[str], declared: Mapping[int, int | None]
) -> tuple[int, int]:
    """Return the leaf and the dimension that give the batch size."""
    for index, dim in declared.items():
        if dim is not None:
            return index, dim
    sized = [index for index, shape in enumerate(shapes) if shape and index not in declared]
    if not sized:
        raise ColoError(f"The batch has no rows: none of {list(paths)} has a batch dimension. Pass a tensor of rows.")
    for key in _ROW_KEYS:
        if key in paths and paths.index(key) in sized:
            return paths.index(key), 0
    first = next((index for index in sized if not isinstance(leaves[index], list | tuple)), sized[0])
    size = shapes[first][0]
    # A leading 1 may be there to broadcast, so it never outvotes another size.
    votes = Counter(shapes[index][0] for index in sized if shapes[index][0] != 1)
    if votes and votes[size] < max(votes.values()):
        rival = next(index for index in sized if shapes[index][0] == votes.most_common(1)[0][0])
        raise ColoError(
            f"The batch size is ambiguous: '{paths[first]}' has shape {list(shapes[first])} and '{paths[rival]}' has "
            f"{list(shapes[rival])}. Declare a value that has rows, as in batch_dims={{'{paths[rival]}': 0}}."
        )
    return first, 0


def _layout(leaves: Sequence[Any], paths: Sequence[str], dims: _Dims) -> tuple[int, list[int | None]]:
    shapes = [_shape(leaf) for leaf in leaves]
    declared = _declared(shapes, paths, dims)
    anchor, anchor_dim = _anchor(leaves, shapes, paths, declared)
    size = shapes[anchor][anchor_dim]
    found: list[int | None] = []
    for index, (shape, path) in enumerate(zip(shapes, paths, strict=True)):
        dim = declared.get(index, 0 if shape and shape[0] == size else None)
        if dim is not None and shape[dim] != size:
            raise ColoError(
                f"'{path}' has {shape[dim]} rows along dimension {dim}, but '{paths[anchor]}' has {size}. "
                "Correct batch_dims, or the batch."
            )
        if index not in declared and _is_ambiguous(shape, size, shapes[anchor]):
            raise ColoError(
                f"'{path}' has shape {list(shape)} in a batch of {size} rows, so its batch dimension is ambiguous. "
                f"Declare it, as in batch_dims={{'{path}': {shape.index(size, 1)}}}, or None if all rows share it."
            )
        found.append(dim)
    return size, found


def _is_ambiguous(shape: _Shape, size: int, anchor: _Shape) -> bool:
    if size <= 1 or len(shape) < 2 or shape[0] == 1 or size not in shape[1:]:
        return False
    # pos[3, 3, T] beside ids[3, T] leads with the batch size, but may be three copies of the ids' shape.
    return shape[0] != size or (len(anchor) > 1 and shape[1:] == anchor and shape[:-1] != anchor)


def _slice(leaves: Sequence[Any], found: Sequence[int | None], start: int, stop: int) -> list[Any]:
    rows = slice(start, stop)
    return [
        leaf if dim is None else leaf[rows if dim == 0 else (slice(None),) * dim + (rows,)]
        for leaf, dim in zip(leaves, found, strict=True)
    ]


def _merged_layout(
    columns: Sequence[Sequence[Any]], paths: Sequence[str], dims: _Dims
) -> tuple[list[int], list[int | None]]:
    shapes = [[_shape(leaf) for leaf in column] for column in columns]
    first_shapes = [column[0] for column in shapes]
    declared = _declared(first_shapes, paths, dims)
    sized = [index for index, shape in enumerate(first_shapes) if shape and declared.get(index, 0) is not None]
    if not sized:
        return [1] * len(columns[0]) if columns else [], [None] * len(columns)
    # split hands every part the same object for a shared value, which tells it from rows whatever its shape.
    shared = {index: None for index in sized if _is_one_object(columns[index])}
    if len(shared) < len(sized):
        declared = shared | declared
    anchor, anchor_dim = _anchor([column[0] for column in columns], first_shapes, paths, declared)
    sizes = [shape[anchor_dim] for shape in shapes[anchor]]
    return sizes, [
        declared.get(index, 0 if [shape[:1] for shape in column] == [(size,) for size in sizes] else None)
        for index, column in enumerate(shapes)
    ]


def _is_one_object(column: Sequence[Any]) -> bool:
    return all(leaf is column[0] for leaf in column)


def _concatenate(column: Sequence[Any], path: str, dim: int) -> Any:
    shapes = [_shape(leaf) for leaf in column]
    if len({shape[:dim] + shape[dim + 1 :] for shape in shapes}) > 1:
        raise ColoError(f"'{path}' has shapes {shapes}, which do not join along dimension {dim}. Pad them alike.")
    if isinstance(column[0], torch.Tensor):
        return torch.cat(list(column), dim)
    if isinstance(column[0], np.ndarray):
        return np.concatenate(column, dim)
    return type(column[0])(item for leaf in column for item in leaf)


def _combine(column: Sequence[Any], path: str, weights: Sequence[float]) -> Any:
    first = column[0]
    if _is_one_object(column):
        return first
    if isinstance(first, float) or (isinstance(first, torch.Tensor) and first.ndim == 0 and first.is_floating_point()):
        total = sum(weights)
        # A part with no targets has weight 0 and a mean loss of NaN, so it is left out and not multiplied by 0.
        terms = [leaf * (weight / total) for leaf, weight in zip(column, weights, strict=True) if weight]
        return sum(terms[1:], terms[0]) if terms else first
    if all(_equal(first, leaf) for leaf in column[1:]):
        return first
    raise ColoError(
        f"'{path}' differs between the parts, but has no evident batch dimension and is not a loss to average. "
        f"Declare its batch dimension, as in dims={{'{path}': 1}}, or leave it out."
    )


def _equal(left: Any, right: Any) -> bool:
    if isinstance(left, torch.Tensor):
        return isinstance(right, torch.Tensor) and torch.equal(left, right)
    return np.array_equal(left, right) if isinstance(left, np.ndarray) else bool(left == right)


def _map_tensors(tree: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    leaves, _, rebuild = flatten(tree)
    return rebuild([function(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
