"""A layer's experts, and the counting that a balancing loss and the log need."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from colo.kernels.dispatch import ExpertPlaces
from colo.kernels.experts import Activation
from colo.planner.graph import Operator, Value
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, register_handler
from colo.planner.handlers.labels import by_label
from colo.tensor import PARTIAL_GRAD, PARTIAL_SUM, REPLICATED, Shard, ShardingSpec
from colo.tensor.moves import Move
from colo.tensor.spec import Placement

_OF_TOKENS = ("x", "chosen", "gates")
_MATRICES = ("up", "down", "up_first", "up_second", "down_first", "down_second")
_OF_EXPERTS = (*_MATRICES, "up_bias", "down_bias")
# The passes over the rows besides those of the products. Rows that are exchanged are sorted once more each way.
_PASSES_TO_SORT = 2.5
_PASSES_TO_ACTIVATE = 4
_UNEVEN_LOAD = 0.3  # the standard deviation of an expert's tokens over their mean. It is an estimate


def exchanges_tokens(strategy: Strategy) -> bool:
    """Whether this is expert parallelism: each rank has some tokens and some experts, with an all-to-all each way."""
    return strategy.name.startswith("split experts and")


@register_handler("colo.experts")
class ExpertsHandler(OperatorHandler):
    """x [..., width], the chosen experts and their gates [..., choices], and weights [experts, ...].

        strategy                    tokens         weights              output
        split dim d                 Shard(d)       PARTIAL_GRAD         Shard(d)
        split inner width           PARTIAL_GRAD   by the inner width   PARTIAL_SUM
        split experts               PARTIAL_GRAD   Shard(0)             PARTIAL_SUM
        split experts and dim d     Shard(d)       Shard(0)             Shard(d)

    A rank with only some of the experts is priced for more than its share of the tokens, as routers have favourites.
    """

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        by_expert = dict.fromkeys(_OF_EXPERTS, Shard(0))
        for dim in range(op["x"].ndim - 1):
            by_token = dict.fromkeys(_OF_TOKENS, Shard(dim))
            yield Strategy(f"split dim {dim}", _placed(op, by_token), Shard(dim))
            yield Strategy(f"split experts and dim {dim}", _placed(op, by_token | by_expert), Shard(dim))
        yield Strategy("split experts", _placed(op, by_expert), PARTIAL_SUM)

        out_dim, in_dim = (2, 1) if op["transposed"] else (1, 2)
        # A rank needs the same columns of both halves. Interleaved ones come in pairs, if the ranks divide the width.
        sections = (1, 1) if Activation.from_text(op["activation"]).halves == "side by side" else ()
        by_width: dict[str, Placement] = {"up_bias": Shard(1, sections), "down_bias": PARTIAL_SUM}
        by_width |= dict.fromkeys(("up", "up_second"), Shard(out_dim, sections))
        by_width |= dict.fromkeys(("down", "down_first"), Shard(in_dim))
        yield Strategy("split inner width", _placed(op, by_width), PARTIAL_SUM, even=op["down"].shape[in_dim])

    def flops(self, site: Site) -> float:
        op = site.op
        elements = sum(math.prod(site.shape(op[name])[1:]) for name in _MATRICES if op[name])
        return 2.0 * _rows(site) * elements

    def saved(self, op: Operator) -> list[Value]:
        return [op["x"], op["gates"]]

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        """It keeps the first product's result, and the rows that it has received. Backward has both gradients."""
        itemsize = site.product_itemsize
        inner, outer = (_rows(site) * width * itemsize for width in _widths(site))
        weight_gradient = itemsize * site.numel(site.op["up"]) if site.op["up"].requires_grad else 0
        kept = inner + (outer if _exchanging_axes(site) else 0) + 32 * _rows(site)  # and four indices for each row
        return kept, 2 * inner + 2 * outer + weight_gradient

    def extra_traffic(self, site: Site) -> float:
        inner, outer = _widths(site)
        over_tokens = _PASSES_TO_SORT + (_PASSES_TO_SORT if _exchanging_axes(site) else 0)
        return _rows(site) * site.product_itemsize * (_PASSES_TO_ACTIVATE * inner + over_tokens * outer)

    def collectives(self, site: Site) -> list[tuple[Move, int, int, bool]]:
        """Each way in each pass. The gates and the counts go too, in messages that are small."""
        _, width = _widths(site)
        found = []
        for axis in _exchanging_axes(site):
            for size in (width * site.product_itemsize, width * site.product_itemsize, 4):
                found += [(Move.ALL_TO_ALL, axis, _rows(site) * size, backward) for backward in (False, True)]
            found.append((Move.ALL_TO_ALL, axis, 8 * site.op["up"].shape[0], False))
        return found

    def precision(self, op: Operator) -> str:
        return "bf16"

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        total = op["up"].shape[0]
        if not site.axes(op["up"], 0):
            return super().localize(site)
        axes = _exchanging_axes(site)
        spec = ShardingSpec(site.mesh, site.layout(op["up"]))
        held = []
        for rank in site.mesh.peers(axes, site.rank):
            ((start, count),) = spec.ranges(0, total, rank)
            held.append(range(start, start + count))
        group = site.group(axes) if axes else None
        return op.function, {**op.arguments, "places": ExpertPlaces(total, tuple(held)), "group": group}


def _placed(op: Operator, placements: Mapping[str, Placement]) -> tuple[Placement, ...]:
    """For the operator's inputs in their order. One that is not named is whole, with a partial gradient."""
    names = [name for name, argument in op.arguments.items() if isinstance(argument, Value)]
    return tuple(placements.get(name, PARTIAL_GRAD) for name in names)


def _exchanging_axes(site: Site) -> tuple[int, ...]:
    return tuple(axis for axis, strategy in enumerate(site.strategies) if exchanges_tokens(strategy))


def _rows(site: Site) -> int:
    """How many pairs of a token and an expert the busiest rank computes."""
    op = site.op
    senders = math.prod(site.mesh.shape[axis] for axis in _exchanging_axes(site))
    held, total = site.shape(op["up"])[0], op["up"].shape[0]
    # The largest of n sums lies about sqrt(2 ln n) of their standard deviations above their mean.
    holders = total / held
    excess = _UNEVEN_LOAD * math.sqrt((1 - 1 / holders) / held * 2 * math.log(holders))
    return math.ceil(site.numel(op["chosen"]) * senders / holders * (1 + excess))


def _widths(site: Site) -> tuple[int, int]:
    """Those of this rank's first product's result, and of a token."""
    op = site.op
    return site.shape(op["up"])[2 if op["transposed"] else 1], op["x"].shape[-1]


@register_handler("colo.count_choices", "aten.histc")
class CountingHandler(OperatorHandler):
    """Each rank counts its own elements, and the counts add up."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        if op.family == "aten.histc" and op["min"] == op["max"]:  # each rank would take the bins from its own share
            return
        yield from by_label(op, [range(op.inputs[0].ndim)], [[None]])

    def saved(self, op: Operator) -> list[Value]:
        return []


@register_handler("colo.expert_load")
class ExpertLoadHandler(OperatorHandler):
    """It can add up all layers' partial counts in one message, where conversions would send one for each layer."""

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        yield Strategy("add up partial sums", (PARTIAL_SUM,) * len(op.inputs), REPLICATED)

    def collectives(self, site: Site) -> list[tuple[Move, int, int, bool]]:
        size = sum(4 * site.numel(value) for value in site.op.inputs)
        return [(Move.ALL_REDUCE, axis, size, False) for axis in _summed_axes(site)]

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        axes = _summed_axes(site)
        return site.op.function, {**site.op.arguments, "group": site.group(axes) if axes else None}


def _summed_axes(site: Site) -> list[int]:
    return [axis for axis, placement in enumerate(site.inputs[0]) if placement is PARTIAL_SUM]
