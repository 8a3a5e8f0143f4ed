"""Rewrites that make a graph faster, leaner or easier to split, and leave its mathematics alone.

`tidy` and `fuse` show their order. The rules that make fused operators are in `fusions`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from colo.planner.capture import experts, fusions, sinks
from colo.planner.capture.annotations import NARROWING, annotate, find_sections
from colo.planner.capture.builder import made_by
from colo.planner.capture.frozen_pass import interleave_frozen_pass
from colo.planner.capture.masks import MaskReader
from colo.planner.capture.rewriter import Rewriter, last_dim_range, rewrite
from colo.planner.graph import Graph, Operator, Value, substitute
from colo.planner.handlers import handler_for
from colo.planner.handlers.base import rounds_its_operands

# Their gradients are added up in 16 bits too, which loses more with each. LoRA on a query, key and value makes six.
_MOST_NARROW_READERS = 6


def tidy(graph: Graph) -> Graph:
    """Make the graph, in place, what the model's own code runs. The strategies that run that code are priced on it."""
    annotate(graph)
    _drop_idle_widening(graph)
    _share_fixed_values(graph)
    _simplify_attention(graph)
    annotate(graph)
    return graph


def fuse(graph: Graph) -> Graph:
    """Make a tidy graph, in place, what a plan runs."""
    if any(operator.family == "aten.softmax" and operator.output.ndim == 4 for operator in graph.operators):
        rewrite(graph, sinks.attention_with_sinks)
        annotate(graph)
        _simplify_attention(graph)
    rewrite(graph, fusions.low_rank_apart)
    if any(operator.target == "colo.experts" for operator in graph.operators):
        rewrite(graph, experts.low_rank_experts)
        rewrite(graph, experts.tokens_apart)
    rewrite(graph, fusions.loss_head)
    rewrite(graph, fusions.rms_norm)
    rewrite(graph, fusions.rotary)
    rewrite(graph, fusions.gated_silu)
    rewrite(graph, fusions.tanh_gelu)
    _slices_to_splits(graph)  # after the rotary embedding, whose pattern has two slices
    _narrow_for_products(graph)
    annotate(graph)
    interleave_frozen_pass(graph)
    find_sections(graph)
    return graph


def _simplify_attention(graph: Graph) -> None:
    rewrite(graph, _grouped_heads)
    rewrite(graph, MaskReader(graph))


def _drop_idle_widening(graph: Graph) -> None:
    """Keep a cast to fp32 only where its value is narrow, and some operator would otherwise compute in 16 bits."""
    users = graph.users()

    def dtype_matters(value: Value) -> bool:
        for user in users[value]:
            handler = handler_for(user)
            if handler.is_view(user):
                if any(map(dtype_matters, user.outputs)):
                    return True
            elif user.autocasts and handler.precision(user) == "any":
                return True
        return False

    def rule(_: Rewriter, operator: Operator) -> Value | None:
        if operator.target != "colo.widen" or (operator["x"].narrow and dtype_matters(operator.output)):
            return None
        return operator["x"]

    rewrite(graph, rule)


def _narrow_for_products(graph: Graph) -> None:
    """Write in 16 bits what only products read. They would round it anyway, and so it is also sent at half the size."""
    users = graph.users()
    results = set(graph.results)

    def readers_of(value: Value) -> Iterator[Operator | None]:
        """Those of it and of its views. None stands for the graph's caller."""
        if value in results:
            yield None
        for user in users[value]:
            if not handler_for(user).is_view(user):
                yield user
                continue
            for view in user.outputs:
                yield from readers_of(view)

    for operator in graph.operators:
        if operator.target in NARROWING and operator.autocasts:
            readers = list(readers_of(operator.output))
            are_products = all(reader and rounds_its_operands(reader) for reader in readers)
            operator.arguments["narrows"] = are_products and len(readers) <= _MOST_NARROW_READERS


def _share_fixed_values(graph: Graph) -> None:
    """Compute only once what each block computes alike without weights, such as a mask or a table of positions."""
    first_results: dict[str, Value] = {}

    def identity(argument: Any) -> Any:
        return id(argument) if isinstance(argument, Value) else repr(argument)

    def rule(_: Rewriter, operator: Operator) -> Value | None:
        if operator.output.varies or len(operator.outputs) > 1:
            return None
        call = repr((operator.target, substitute(operator.arguments, identity)))
        if call in first_results:
            return first_results[call]
        first_results[call] = operator.output
        return None

    rewrite(graph, rule)


def _grouped_heads(build: Rewriter, operator: Operator) -> None:
    """Give attention its key-value heads as they are, which fast kernels want, and not repeated for each query's."""
    if operator.target != "colo.attention":
        return
    key = _before_repeat(operator["key"])
    value = _before_repeat(operator["value"])
    if key and value and key.shape[1] == value.shape[1]:
        operator.arguments.update(key=key, value=value)


def _before_repeat(heads: Value) -> Value | None:
    """The key or value [rows, groups, length, width], if ``heads`` repeats it for grouped-query attention."""
    merge = made_by(heads, "aten.reshape")
    repeat = merge and made_by(merge["self"], "aten.expand")
    unsqueeze = repeat and made_by(repeat["self"], "aten.reshape")
    if not (repeat and unsqueeze and heads.ndim == 4 and unsqueeze["self"].ndim == 4):
        return None
    rows, groups, length, width = unsqueeze["self"].shape
    copies = heads.shape[1] // groups
    if (
        unsqueeze.output.shape == (rows, groups, 1, length, width)
        and repeat.output.shape == (rows, groups, copies, length, width)
        and heads.shape == (rows, groups * copies, length, width)
    ):
        return unsqueeze["self"]
    return None


def _slices_to_splits(graph: Graph) -> None:
    """Slices that together make up the last dim become one split, which a fused projection can be sharded for."""
    users = graph.users()
    replacements: dict[Operator, Value] = {}  # for each slice, its part of a split

    def rule(build: Rewriter, operator: Operator) -> Value | None:
        if operator.family == "aten.slice" and operator not in replacements:
            whole = operator["self"]
            if slices := _tiling(whole, users[whole]):
                sizes = [size for _, size in slices]
                parts = build.split(whole, whole.ndim - 1, sizes)
                for (user, _), part in zip(slices, parts, strict=True):
                    replacements[user] = part
        return replacements.get(operator)

    rewrite(graph, rule)


def _tiling(whole: Value, users: list[Operator]) -> list[tuple[Operator, int]] | None:
    """Each user with its size, from left to right, if they are slices that cover the last dim exactly once."""
    ranges = []
    for user in users:
        bounds = last_dim_range(user.output, whole)
        if bounds is None:
            return None
        ranges.append((bounds, user))
    slices = []
    covered = 0
    for (start, end), user in sorted(ranges, key=lambda item: item[0]):
        if start != covered:
            return None
        slices.append((user, end - start))
        covered = end
    if len(slices) < 2 or covered != whole.shape[-1]:
        return None
    return slices
