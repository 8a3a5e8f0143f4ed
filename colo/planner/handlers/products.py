"""Matrix products, convolution, embedding and attention: the operators that do the arithmetic."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from colo.kernels.loss_head import chunk_rows
from colo.kernels.operators import Window
from colo.planner.graph import Operator, Value
from colo.planner.handlers.base import (
    Labels,
    OperatorHandler,
    Site,
    Strategy,
    aten,
    broadcast,
    by_label,
    register_handler,
)
from colo.tensor import PARTIAL_GRAD, PARTIAL_SUM, Shard
from colo.tensor.moves import Move


def proportions(sections: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size // math.gcd(*sections) for size in sections)


class ProductHandler(OperatorHandler):
    """A sum of products, described by a label on each dim."""

    def labels(self, op: Operator) -> tuple[list[Labels], Labels]:
        raise NotImplementedError

    def addend(self, op: Operator) -> Value | None:
        """The input that is added to the product."""
        return op.arguments.get("bias")

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        inputs, output = self.labels(op)
        for strategy in by_label(op, inputs, [output]):
            if strategy.output == [PARTIAL_SUM] and (addend := self.addend(op)):
                # Only one rank may add it.
                placements = zip(op.inputs, strategy.inputs, strict=True)
                strategy = dataclasses.replace(
                    strategy, inputs=tuple(PARTIAL_SUM if v is addend else at for v, at in placements)
                )
            yield strategy

    def flops(self, site: Site) -> float:
        inputs, output = self.labels(site.op)
        extents: dict[Any, int] = {}
        for value, labels in zip((*site.op.inputs, site.op.output), (*inputs, output), strict=True):
            for label, size in zip(labels, site.shape(value), strict=True):
                extents[label] = max(extents.get(label, 0), size)
        return 2.0 * math.prod(extents.values())

    def saved(self, op: Operator) -> list[Value]:
        factors = [value for value in op.inputs if value is not self.addend(op)]
        return [v for at, v in enumerate(factors) if any(o.requires_grad for n, o in enumerate(factors) if n != at)]

    def precision(self, op: Operator) -> str:
        return "bf16"


@register_handler("colo.linear")
class LinearHandler(ProductHandler):
    def labels(self, op: Operator) -> tuple[list[Labels], Labels]:
        rows, weight = range(op.output.ndim - 1), ["output features", "input features"]
        inputs: list[Labels] = [[*rows, "input features"], weight[::-1] if op["transposed"] else weight]
        return inputs + [["output features"]] * bool(op["bias"]), [*rows, "output features"]

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        yield from super().strategies(op)
        if sections := op.output.sections:
            parts = proportions(sections)
            inputs = (PARTIAL_GRAD, Shard(int(op["transposed"]), parts), Shard(0, parts))[: len(op.inputs)]
            yield Strategy("split each section", inputs, Shard(op.output.ndim - 1, parts), even=math.gcd(*sections))

    def saved(self, op: Operator) -> list[Value]:
        maker = op["x"].producer
        remade = maker is not None and maker.family == "colo.gated_silu" and op["weight"].kind == "weight"
        return [value for value in super().saved(op) if not (remade and value is op["x"])]


@register_handler(*aten("matmul mm bmm mv dot addmm baddbmm"))
class MatmulHandler(ProductHandler):
    def addend(self, op: Operator) -> Value | None:
        return op.inputs[0] if len(op.inputs) == 3 else None

    def labels(self, op: Operator) -> tuple[list[Labels], Labels]:
        *addend, left, right = op.inputs
        rows, columns = ["rows"] * (left.ndim > 1), ["columns"] * (right.ndim > 1)
        stack = range(op.output.ndim - len(rows) - len(columns))
        output = [*stack, *rows, *columns]
        factors = [broadcast(left, [*stack, *rows, "the sum"]), broadcast(right, [*stack, "the sum", *columns])]
        return [broadcast(value, output) for value in addend] + factors, output


@register_handler("aten.einsum")
class EinsumHandler(ProductHandler):
    def labels(self, op: Operator) -> tuple[list[Labels], Labels]:
        given, arrow, result = op["equation"].replace(" ", "").partition("->")
        terms = given.split(",")
        if not arrow:
            result = "..." + "".join(
                sorted(letter for letter in set(given) if letter.isalpha() and given.count(letter) == 1)
            )

        def expand(term: str, value: Value) -> Labels:
            before, _, after = term.partition("...")
            return [*before, *range(len(before) + len(after) - value.ndim, 0), *after]

        return [expand(term, value) for term, value in zip(terms, op.inputs, strict=True)], expand(result, op.output)


@register_handler(*aten("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"))
class ConvolutionHandler(ProductHandler):
    def labels(self, op: Operator) -> tuple[list[Labels], Labels]:
        space = [None] * (op["weight"].ndim - 2)
        rows = [0] * (op.output.ndim - len(space) - 1)
        source, target = ("input channels", "output channels") if op["groups"] == 1 else (None, None)
        weight = [source, target] if "transpose" in op.target else [target, source]
        inputs: list[Labels] = [[*rows, source, *space], [*weight, *space]]
        return inputs + [[target]] * bool(op["bias"]), [*rows, target, *space]

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        yield from super().strategies(op)
        # A number of groups that follows the batch would be 0 on a rank with no rows.
        if isinstance(op["groups"], int) and op["groups"] > 1:
            channels = Shard(op.output.ndim - op["weight"].ndim + 1)
            yield Strategy(
                "split groups", (channels, Shard(0), Shard(0))[: len(op.inputs)], channels, even=op["groups"]
            )

    def flops(self, site: Site) -> float:
        op = site.op
        return (
            2.0
            * site.numel(op["input"] if "transpose" in op.target else op.output)
            * math.prod(site.shape(op["weight"])[1:])
        )

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        groups = site.sizes(op["groups"])
        if groups > 1:
            groups = groups * site.shape(op["weight"])[0] // site.sizes.shape(op["weight"])[0]
        return op.function, {**op.arguments, "groups": groups}


def _window(site: Site) -> Window | None:
    table = site.op["weight"]
    return Window(site.start(table, 0), site.shape(table)[0], table.shape[0]) if site.axes(table, 0) else None


@register_handler("colo.embedding")
class EmbeddingHandler(OperatorHandler):
    def strategies(self, op: Operator) -> Iterator[Strategy]:
        rows = range(op["ids"].ndim)
        return by_label(op, [["vocabulary", "features"], rows], [[*rows, "features"]])

    def saved(self, op: Operator) -> list[Value]:
        return [op["ids"]]

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        return site.op.function, {**site.op.arguments, "window": _window(site)}


@register_handler("colo.linear_cross_entropy")
class FusedHeadHandler(OperatorHandler):
    def strategies(self, op: Operator) -> Iterator[Strategy]:
        rows, bias = range(op["labels"].ndim), [["vocabulary"]] * bool(op["bias"])
        return by_label(op, [[*rows, None], ["vocabulary", None], *bias, rows], [[]])

    def flops(self, site: Site) -> float:
        # The softmax costs each logit about as much as 40 more features would.
        classes, features = site.shape(site.op["weight"])
        return 2.0 * site.numel(site.op["labels"]) * classes * (features + 40)

    def saved(self, op: Operator) -> list[Value]:
        return [op["x"]]

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        weight, rows = site.op["weight"], site.numel(site.op["labels"])
        step = chunk_rows(rows, weight.shape[0], on_cpu)
        logits, gradient = 4 * step * site.shape(weight)[0], 4 * site.numel(weight) * weight.requires_grad
        return (logits, gradient) if rows <= step else (gradient, logits * (1 if on_cpu else 2.5))

    def collectives(self, site: Site) -> list[tuple[Move, int, int, bool]]:
        axes, rows = site.axes(site.op["weight"], 0), site.numel(site.op["labels"])
        return [(Move.ALL_GATHER, axis, 4 * rows * site.mesh.shape[axis], False) for axis in axes]

    def precision(self, op: Operator) -> str:
        return "bf16"

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        axes = site.axes(site.op["weight"], 0)
        return site.op.function, {
            **site.op.arguments,
            "window": _window(site),
            "group": site.group(axes) if axes else None,
        }


@register_handler("colo.attention")
class AttentionHandler(OperatorHandler):
    def strategies(self, op: Operator) -> Iterator[Strategy]:
        query, key = op["query"], op["key"]
        stack: list[Any] = [0, "heads"] if query.ndim == 4 else list(range(query.ndim - 2))
        # The causal flag counts positions from 0 on every rank.
        queries, keys = [*stack, None if op["causal"] else "queries", None], [*stack, None, None]
        inputs = [queries, broadcast(key, keys), broadcast(op["value"], keys)]
        for strategy in by_label(op, inputs + [broadcast(mask, queries) for mask in op.inputs[3:]], [queries]):
            grouped = strategy.name == "split heads" and key.shape[-3] not in (1, query.shape[-3])
            yield dataclasses.replace(strategy, even=key.shape[-3]) if grouped else strategy

    def flops(self, site: Site) -> float:
        op = site.op
        return 2.0 * (site.numel(op["query"]) + site.numel(op.output)) * site.shape(op["key"])[-2]

    def saved(self, op: Operator) -> list[Value]:
        return [*op.inputs, op.output]

    def extra_bytes(self, site: Site, on_cpu: bool) -> tuple[float, float]:
        op = site.op
        # On a CPU the fused kernel has no dropout and no gradient for the mask, so the scores are kept.
        unfused = on_cpu and (op["dropout"] > 0 or bool(op["mask"] and op["mask"].requires_grad))
        queries = math.prod(site.shape(op["query"])[:-1])
        scores = 4 * queries * site.shape(op["key"])[-2] * unfused
        # A fused kernel keeps a log-sum-exp for each query.
        return 4 * queries + scores * (3 if op["dropout"] else 1), scores

    def precision(self, op: Operator) -> str:
        return "bf16"
