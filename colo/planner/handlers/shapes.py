"""Operators that make, rearrange or pick elements, and compute nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy

from colo.planner.graph import Operator, Size, Value, rows_in
from colo.planner.handlers.base import (
    Labels,
    OperatorHandler,
    Site,
    Strategy,
    all_but,
    aten,
    broadcast,
    by_label,
    register_handler,
)
from colo.planner.handlers.products import proportions
from colo.tensor import PARTIAL_SUM, Shard


class RearrangingHandler(OperatorHandler):
    """Moving elements about commutes with adding up the ranks' partial sums."""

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


def _regroupings(old: Sequence[Size], new: Sequence[Size]) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of dims before and after a reshape that hold the same elements, without dims of size 1."""
    sources, targets = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    while sources and targets:
        counts = itertools.product(range(1, len(sources) + 1), range(1, len(targets) + 1))
        for taken, made in sorted(counts, key=sum):
            difference = math.prod(old[dim] for dim in sources[:taken]) - math.prod(new[dim] for dim in targets[:made])
            if difference == 0 or (
                not isinstance(difference, int) and difference.has(sympy.Add) and difference.expand() == 0
            ):
                break
        else:
            return
        yield sources[:taken], targets[:made]
        sources, targets = sources[taken:], targets[made:]


@register_handler("aten.reshape")
class ReshapeHandler(RearrangingHandler):
    def splits(self, op: Operator) -> Iterator[Strategy]:
        x, new = op["self"], op.output.shape
        for (source, *_), (target, *inner) in _regroupings(x.shape, new):
            before, after = x.shape[source], new[target]
            if before == after or (rows_in(before) is not None and rows_in(after) is not None):
                yield Strategy(f"split dim {target}", (Shard(source),), Shard(target))
            elif isinstance(before, int) and isinstance(after, int):
                yield Strategy(f"split dim {target}", (Shard(source),), Shard(target), even=math.gcd(before, after))
            if x.sections and source == x.ndim - 1 and inner and len(set(x.sections)) == 1 and len(x.sections) == after:
                yield Strategy(
                    "split each section", (Shard(source, (1,) * after),), Shard(inner[0]), even=new[inner[0]]
                )

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        return site.op.function, {**site.op.arguments, "shape": site.shape(site.op.output)}


@register_handler("aten.permute")
class PermuteHandler(RearrangingHandler):
    def splits(self, op: Operator) -> Iterator[Strategy]:
        return by_label(op, [[op["dims"].index(dim) for dim in range(op.output.ndim)]], [range(op.output.ndim)])


@register_handler("aten.expand")
class ExpandHandler(RearrangingHandler):
    def splits(self, op: Operator) -> Iterator[Strategy]:
        dims = range(op.output.ndim)
        return by_label(op, [broadcast(op["self"], dims)], [dims])

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        return site.op.function, {**site.op.arguments, "size": site.shape(site.op.output)}


@register_handler(*aten("slice narrow select unbind"))
class SliceHandler(RearrangingHandler):
    def splits(self, op: Operator) -> Iterator[Strategy]:
        labels = all_but(op["self"], op["dim"])
        output = labels if op.output.ndim == len(labels) else [label for label in labels if label is not None]
        return by_label(op, [labels, *([] for _ in op.inputs[1:])], [output] * len(op.outputs))


@register_handler("aten.split_with_sizes")
class SplitHandler(SliceHandler):
    def splits(self, op: Operator) -> Iterator[Strategy]:
        yield from super().splits(op)
        if (sections := op["self"].sections) and (op["dim"], tuple(op["split_sizes"])) == (
            op.output.ndim - 1,
            sections,
        ):
            whole = Shard(op["dim"], proportions(sections))
            yield Strategy("split each section", (whole,), Shard(op["dim"]), even=math.gcd(*sections))

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        return op.function, {**op.arguments, "split_sizes": [site.shape(part)[op["dim"]] for part in op.outputs]}


@register_handler(*aten("cat concat concatenate stack slice_scatter select_scatter"))
class JoinHandler(RearrangingHandler):
    def splits(self, op: Operator) -> Iterator[Strategy]:
        labels = all_but(op.output, op["dim"])
        fewer = [label for label in labels if label is not None]
        # cat also accepts empty vectors among tensors of any shape.
        if all(value.ndim in (len(labels), len(fewer)) and value.shape != (0,) for value in op.inputs):
            yield from by_label(op, [labels if value.ndim == len(labels) else fewer for value in op.inputs], [labels])

    def is_view(self, op: Operator) -> bool:
        return False

    def precision(self, op: Operator) -> str:
        return "fp32" if "scatter" in op.target else "any"


@register_handler(*aten("pad constant_pad_nd tril triu repeat repeat_interleave.self_int one_hot feature_dropout"))
class SomeDimsHandler(OperatorHandler):
    """The dims that the operator leaves as they are can be split."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        x, output = op.inputs[0], op.output
        if op.family == "aten.one_hot":
            if op["num_classes"] > 0:
                yield from by_label(op, [range(x.ndim)], [[*range(x.ndim), None]])
        elif x.ndim == output.ndim:
            touched = {"aten.tril": 2, "aten.triu": 2, "aten.feature_dropout": x.ndim - 2}.get(op.family, 0)
            touched = len(op["pad"]) // 2 if "pad" in op.arguments else touched
            same = [dim for dim in range(x.ndim - touched) if x.shape[dim] == output.shape[dim]]
            labels = [dim if dim in same else None for dim in range(x.ndim)]
            yield from by_label(op, [labels], [labels])

    def saved(self, op: Operator) -> list[Value]:
        return []

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        return site.op.function, {key: value for key, value in site.op.arguments.items() if key != "output_size"}


@register_handler(*aten("index index_select gather"))
class IndexHandler(OperatorHandler):
    """Either the indices are split, or the dims that they do not index."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        x, *indices = op.inputs
        output: Labels = range(op.output.ndim)
        if op.family == "aten.gather":
            same = [d if d != op["dim"] % x.ndim and x.shape[d] == op.output.shape[d] else None for d in range(x.ndim)]
            output = [dim if dim == op["dim"] % x.ndim else same[dim] for dim in range(x.ndim)]
            yield from by_label(op, [same, output], [output])
            return
        dims = [op["dim"] % max(x.ndim, 1)] if "dim" in op.arguments else [d for d, i in enumerate(op["indices"]) if i]
        # Indices that are apart, or masks, put the output's dims in another order.
        if (
            dims == list(range(dims[0], dims[-1] + 1))
            and all(index.dtype.itemsize >= 4 for index in indices)
            and x.ndim
        ):
            end = op.output.ndim - (x.ndim - dims[-1] - 1)
            source = [*output[: dims[0]], *[None] * len(dims), *output[end:]]
            yield from by_label(op, [source, *(broadcast(index, output[dims[0] : end]) for index in indices)], [output])

    def saved(self, op: Operator) -> list[Value]:
        return op.inputs[1:]

    def precision(self, op: Operator) -> str:
        return "any"


@register_handler(*aten("full rand randn arange scalar_tensor eye linspace"))
class FactoryHandler(OperatorHandler):
    def strategies(self, op: Operator) -> Iterator[Strategy]:
        if "size" in op.arguments:
            yield from by_label(op, [], [range(op.output.ndim)])

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        return op.function, {**op.arguments, "size": site.shape(op.output)} if "size" in op.arguments else op.arguments
