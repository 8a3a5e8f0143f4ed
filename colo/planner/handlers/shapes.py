"""Operators that make tensors or rearrange their elements, and compute nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy

from colo.planner.graph import Operator, Size, Value, rows_in
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, aten, register_handler
from colo.planner.handlers.labels import Labels, all_but, broadcast, by_label, remaining
from colo.planner.handlers.products import proportions
from colo.tensor import PARTIAL_SUM, Shard


class RearrangingHandler(OperatorHandler):
    """An operator that only moves elements about. It can therefore work on partial sums, besides its own `splits`."""

    def splits(self, op: Operator) -> Iterator[Strategy]:
        raise NotImplementedError

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        yield from self.splits(op)
        if all(value.requires_grad for value in op.inputs):
            yield Strategy("keep partial sums", (PARTIAL_SUM,) * len(op.inputs), PARTIAL_SUM)

    def saved(self, op: Operator) -> list[Value]:
        return []

    def is_view(self, op: Operator) -> bool:
        return True

    def precision(self, op: Operator) -> str:
        return "any"


@register_handler("aten.reshape")
class ReshapeHandler(RearrangingHandler):
    """Of dims that are merged or unflattened, only the outermost can be split: its shards are runs of elements."""

    def splits(self, op: Operator) -> Iterator[Strategy]:
        x = op["self"]
        for old_dims, new_dims in _regroupings(x.shape, op.output.shape):
            old_dim, new_dim = old_dims[0], new_dims[0]
            old_size, new_size = x.shape[old_dim], op.output.shape[new_dim]
            both_count_rows = rows_in(old_size) is not None and rows_in(new_size) is not None
            name = f"split dim {new_dim}"
            if old_size == new_size or both_count_rows:
                yield Strategy(name, (Shard(old_dim),), Shard(new_dim))
            elif isinstance(old_size, int) and isinstance(new_size, int):
                # The cuts fall on the same elements only if both dims divide evenly.
                yield Strategy(name, (Shard(old_dim),), Shard(new_dim), even=math.gcd(old_size, new_size))

            # A fused [..., 3 * heads * width] that becomes [..., 3, heads, width] can be split by heads.
            has_equal_sections = old_dim == x.ndim - 1 and len(set(x.sections)) == 1
            if has_equal_sections and len(new_dims) > 1 and len(x.sections) == new_size:
                heads_dim = new_dims[1]
                whole = Shard(old_dim, (1,) * new_size)
                yield Strategy("split each section", (whole,), Shard(heads_dim), even=op.output.shape[heads_dim])

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        return site.op.function, {**site.op.arguments, "shape": site.shape(site.op.output)}


def _regroupings(old: Sequence[Size], new: Sequence[Size]) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of dims before and after a reshape that hold the same elements, without dims of size 1.

    From [2, 3, 8] to [6, 4, 2], they are ([0, 1], [0]) and ([2], [1, 2]).
    """
    old_dims = [dim for dim, size in enumerate(old) if size != 1]
    new_dims = [dim for dim, size in enumerate(new) if size != 1]
    while counts := _shortest_equal_runs([old[dim] for dim in old_dims], [new[dim] for dim in new_dims]):
        old_count, new_count = counts
        yield old_dims[:old_count], new_dims[:new_count]
        old_dims = old_dims[old_count:]
        new_dims = new_dims[new_count:]


def _shortest_equal_runs(old: Sequence[Size], new: Sequence[Size]) -> tuple[int, int] | None:
    """How many leading sizes of each shape give the same product. Symbolic sizes have no order, so all are tried."""
    candidates = itertools.product(range(1, len(old) + 1), range(1, len(new) + 1))
    for old_count, new_count in sorted(candidates, key=sum):
        if _is_zero(math.prod(old[:old_count]) - math.prod(new[:new_count])):
            return old_count, new_count
    return None


def _is_zero(size: Size) -> bool:
    if size == 0:
        return True
    # sympy sees that rows * (length - 1) is rows * length - rows only once it is expanded, which is slow.
    return not isinstance(size, int) and size.has(sympy.Add) and size.expand() == 0


@register_handler("aten.permute")
class PermuteHandler(RearrangingHandler):
    """Each dim of the input is labelled by where it goes."""

    def splits(self, op: Operator) -> Iterator[Strategy]:
        dims = range(op.output.ndim)
        destinations = [op["dims"].index(dim) for dim in dims]
        return by_label(op, [destinations], [dims])


@register_handler("aten.expand")
class ExpandHandler(RearrangingHandler):
    """A dim that is expanded can be split too: each rank expands to its own share's size."""

    def splits(self, op: Operator) -> Iterator[Strategy]:
        dims = range(op.output.ndim)
        return by_label(op, [broadcast(op["self"], dims)], [dims])

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        return site.op.function, {**site.op.arguments, "size": site.shape(site.op.output)}


@register_handler(*aten("slice narrow select unbind"))
class SliceHandler(RearrangingHandler):
    """The dim that is sliced stays whole. `select` and `unbind` drop it."""

    def splits(self, op: Operator) -> Iterator[Strategy]:
        labels = all_but(op["self"], op["dim"])
        output = labels if op.output.ndim == len(labels) else remaining(labels)
        scalars: list[Labels] = [[]] * (len(op.inputs) - 1)  # `narrow` may take its start as a tensor
        return by_label(op, [labels, *scalars], [output] * len(op.outputs))


@register_handler("aten.split_with_sizes")
class SplitHandler(SliceHandler):
    """As slices. A fused projection's output can also be sharded along the dim that is cut, section by section."""

    def splits(self, op: Operator) -> Iterator[Strategy]:
        yield from super().splits(op)
        sections = op["self"].sections
        if sections and op["dim"] == op.output.ndim - 1 and tuple(op["split_sizes"]) == sections:
            whole = Shard(op["dim"], proportions(sections))
            yield Strategy("split each section", (whole,), Shard(op["dim"]), even=math.gcd(*sections))

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        local_sizes = [site.shape(part)[op["dim"]] for part in op.outputs]
        return op.function, {**op.arguments, "split_sizes": local_sizes}


@register_handler(*aten("cat concat concatenate stack slice_scatter select_scatter"))
class JoinHandler(RearrangingHandler):
    """The dim along which tensors are joined stays whole."""

    def splits(self, op: Operator) -> Iterator[Strategy]:
        output = all_but(op.output, op["dim"])
        inputs: list[Labels] = []
        for value in op.inputs:
            if value.shape == (0,):  # `cat` accepts empty vectors among tensors of any shape
                return
            if value.ndim == op.output.ndim:
                inputs.append(output)
            elif value.ndim == op.output.ndim - 1:  # `stack` and `select_scatter` add the dim
                inputs.append(remaining(output))
            else:
                return
        yield from by_label(op, inputs, [output])

    def is_view(self, op: Operator) -> bool:
        return False

    def precision(self, op: Operator) -> str:
        # A scatter has its first input's dtype, and would round what is written into it.
        if "scatter" in op.target:
            return "fp32"
        return "any"


@register_handler(*aten("pad constant_pad_nd tril triu repeat repeat_interleave.self_int one_hot feature_dropout"))
class SomeDimsHandler(OperatorHandler):
    """The dims that the operator leaves as they are can be split."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        x = op.inputs[0]
        if op.family == "aten.one_hot":
            if op["num_classes"] > 0:  # otherwise each rank would infer it from its own share
                yield from by_label(op, [range(x.ndim)], [[*range(x.ndim), None]])
        elif x.ndim == op.output.ndim:
            first_touched = x.ndim - _trailing_dims_touched(op)
            changed = [dim for dim in range(x.ndim) if dim >= first_touched or x.shape[dim] != op.output.shape[dim]]
            if op.family == "aten.repeat_interleave":  # a dim that counts rows is still cut between the same rows
                changed = [dim for dim in changed if rows_in(x.shape[dim]) is None]
            labels = all_but(x, *changed)
            yield from by_label(op, [labels], [labels])

    def saved(self, op: Operator) -> list[Value]:
        return []

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        arguments = dict(site.op.arguments)
        arguments.pop("output_size", None)  # an optional hint to `repeat_interleave`, about the whole tensor
        return site.op.function, arguments


def _trailing_dims_touched(op: Operator) -> int:
    """How many of the last dims the operator works along, even where it leaves their sizes as they were."""
    if "pad" in op.arguments:
        return len(op["pad"]) // 2
    if op.family in ("aten.tril", "aten.triu"):
        return 2
    if op.family == "aten.feature_dropout":  # which drops all of a channel's space at once
        return op.inputs[0].ndim - 2
    return 0


@register_handler(*aten("full rand randn arange scalar_tensor eye linspace"))
class FactoryHandler(OperatorHandler):
    """Given a size, each rank makes only its share. The others, such as `arange`, depend on position and run whole."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        if "size" in op.arguments:
            yield from by_label(op, [], [range(op.output.ndim)])

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        if "size" in op.arguments:
            return op.function, {**op.arguments, "size": site.shape(op.output)}
        return super().localize(site)
