"""Matrix products and convolutions: the operators that do most of the arithmetic."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from colo.kernels.products import grouped_product
from colo.planner.graph import Operator, Value
from colo.planner.handlers.base import OperatorHandler, Site, Strategy, aten, register_fallback, register_handler
from colo.planner.handlers.labels import Labels, broadcast, by_label
from colo.planner.handlers.pointwise import factors_to_save
from colo.tensor import PARTIAL_GRAD, PARTIAL_SUM, Shard
from colo.tensor.spec import Placement


def proportions(sections: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes of a dim's sections in lowest terms, as `Shard` takes them: (64, 32, 32) gives (2, 1, 1)."""
    divisor = math.gcd(*sections)
    return tuple(size // divisor for size in sections)


class ProductHandler(OperatorHandler):
    """A sum of products. A subclass labels the dims, and both the strategies and the work follow from that."""

    def labels(self, op: Operator) -> tuple[list[Labels], Labels]:
        """The labels of each input, and of the output."""
        raise NotImplementedError

    def addend(self, op: Operator) -> Value | None:
        """The input that is added to the product, if there is one."""
        return op.arguments.get("bias")

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        inputs, output = self.labels(op)
        addend = self.addend(op)
        for strategy in by_label(op, inputs, [output]):
            if addend and strategy.output == [PARTIAL_SUM]:
                yield _adding_once(strategy, op, addend)
            else:
                yield strategy

    def flops(self, site: Site) -> float:
        """A multiplication and an addition for each combination of indices."""
        inputs, output = self.labels(site.op)
        extents: dict[Any, int] = {}
        for value, labels in zip((*site.op.inputs, site.op.output), (*inputs, output), strict=True):
            for label, size in zip(labels, site.shape(value), strict=True):
                extents[label] = max(extents.get(label, 0), size)  # a dim of size 1 may be broadcast
        return 2.0 * math.prod(extents.values())

    def saved(self, op: Operator) -> list[Value]:
        addend = self.addend(op)
        return factors_to_save([value for value in op.inputs if value is not addend])

    def precision(self, op: Operator) -> str:
        return "bf16"


def _adding_once(strategy: Strategy, op: Operator, addend: Value) -> Strategy:
    """Where the ranks' outputs are summed, the bias must be a partial sum too, or it would count once for each rank."""
    placements = list(strategy.inputs)
    for index, value in enumerate(op.inputs):
        if value is addend:
            placements[index] = PARTIAL_SUM
    return dataclasses.replace(strategy, inputs=tuple(placements))


@register_handler("colo.linear")
class LinearHandler(ProductHandler):
    """x [..., in] times a weight [out, in], or [in, out] if it is ``transposed``, plus a bias [out].

    Splitting the output features is what Megatron-LM calls column parallel, and the input features row parallel.
    """

    def labels(self, op: Operator) -> tuple[list[Labels], Labels]:
        rows = range(op.output.ndim - 1)
        weight = ["output features", "input features"]
        if op["transposed"]:
            weight.reverse()
        inputs: list[Labels] = [[*rows, "input features"], weight]
        if op["bias"]:
            inputs.append(["output features"])
        return inputs, [*rows, "output features"]

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        yield from super().strategies(op)
        # Of a fused query, key and value, each rank needs its heads of all three, and not one run of the features.
        if sections := op.output.sections:
            parts = proportions(sections)
            output_features_dim = 1 if op["transposed"] else 0
            inputs: list[Placement] = [PARTIAL_GRAD, Shard(output_features_dim, parts)]
            if op["bias"]:
                inputs.append(Shard(0, parts))
            output = Shard(op.output.ndim - 1, parts)
            yield Strategy("split each section", tuple(inputs), output, even=math.gcd(*sections))

    def saved(self, op: Operator) -> list[Value]:
        saved = super().saved(op)
        producer = op["x"].producer
        if producer and producer.family == "colo.gated_silu" and op["weight"].kind == "weight":
            # Backward computes x again from what the activation has saved.
            return [value for value in saved if value is not op["x"]]
        return saved


@register_handler(*aten("matmul mm bmm mv dot addmm baddbmm"))
class MatmulHandler(ProductHandler):
    """[..., rows, n] times [..., n, columns]. A vector on the left has no rows, and one on the right no columns."""

    def addend(self, op: Operator) -> Value | None:
        if op.family in ("aten.addmm", "aten.baddbmm"):
            return op["self"]
        return None

    def labels(self, op: Operator) -> tuple[list[Labels], Labels]:
        left, right = op.inputs[-2:]
        rows = ["rows"] if left.ndim > 1 else []
        columns = ["columns"] if right.ndim > 1 else []
        batch = range(op.output.ndim - len(rows) - len(columns))
        output = [*batch, *rows, *columns]
        inputs = [broadcast(left, [*batch, *rows, "the sum"]), broadcast(right, [*batch, "the sum", *columns])]
        if addend := self.addend(op):
            inputs.insert(0, broadcast(addend, output))
        return inputs, output


@register_handler("aten.einsum")
class EinsumHandler(ProductHandler):
    """The equation's letters are the labels."""

    def labels(self, op: Operator) -> tuple[list[Labels], Labels]:
        operands, arrow, result = op["equation"].replace(" ", "").partition("->")
        if not arrow:
            # The result then has the letters that occur once, in alphabetical order.
            single = [letter for letter in operands if letter.isalpha() and operands.count(letter) == 1]
            result = "..." + "".join(sorted(single))
        inputs = [_einsum_labels(term, value) for term, value in zip(operands.split(","), op.inputs, strict=True)]
        return inputs, _einsum_labels(result, op.output)


def _einsum_labels(term: str, value: Value) -> Labels:
    """The dims under "..." broadcast, so they are numbered from the right: "i...j" may be ["i", -2, -1, "j"]."""
    before, _, after = term.partition("...")
    unnamed = value.ndim - len(before) - len(after)
    return [*before, *range(-unnamed, 0), *after]


@register_handler(*aten("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"))
class ConvolutionHandler(ProductHandler):
    """[rows, in, *space] with a weight [out, in, *kernel], or [in, out, *kernel] if transposed. Space stays whole."""

    def labels(self, op: Operator) -> tuple[list[Labels], Labels]:
        space = [None] * (op["weight"].ndim - 2)
        rows = range(op.output.ndim - len(space) - 1)  # an unbatched input has none
        in_channels = out_channels = None
        if op["groups"] == 1:
            in_channels, out_channels = "input channels", "output channels"
        weight = [out_channels, in_channels]
        if _is_transposed(op):
            weight.reverse()
        inputs: list[Labels] = [[*rows, in_channels, *space], [*weight, *space]]
        if op["bias"]:
            inputs.append([out_channels])
        return inputs, [*rows, out_channels, *space]

    def strategies(self, op: Operator) -> Iterator[Strategy]:
        yield from super().strategies(op)
        # A number of groups that follows the batch would be 0 on a rank with no rows.
        if isinstance(op["groups"], int) and op["groups"] > 1:
            channels = Shard(op.output.ndim - op["weight"].ndim + 1)
            weight_and_bias = [Shard(0)] * (len(op.inputs) - 1)
            yield Strategy("split groups", (channels, *weight_and_bias), channels, even=op["groups"])

    def flops(self, site: Site) -> float:
        op = site.op
        # Each element of the output, or of the input if transposed, meets one slice of the weight.
        elements = site.numel(op["input"] if _is_transposed(op) else op.output)
        return 2.0 * elements * math.prod(site.shape(op["weight"])[1:])

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        groups = site.sizes(op["groups"])
        if groups > 1:  # this rank has the same share of the groups as of the weight
            groups = groups * site.shape(op["weight"])[0] // site.sizes.shape(op["weight"])[0]
        return op.function, {**op.arguments, "groups": groups}


def _is_transposed(convolution: Operator) -> bool:
    return "transpose" in convolution.target


@register_fallback("aten._grouped_mm", "transformers.grouped_mm_fallback")
class GroupedProductHandler(OperatorHandler):
    """The products of experts that did not become one operator. They are not split, but they run in 16 bits."""

    def flops(self, site: Site) -> float:
        rows, weight = site.op.inputs[:2]
        return 2.0 * site.numel(rows) * site.shape(weight)[-1]

    def precision(self, op: Operator) -> str:
        return "bf16"

    def localize(self, site: Site) -> tuple[Callable[..., Any], dict[str, Any]]:
        op = site.op
        if len(op.inputs) != 3 or op.arguments.get("bias") or op.arguments.get("out_dtype"):
            return super().localize(site)

        def experts(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
            return grouped_product(x, weight, offsets, otherwise=op.function)

        return experts, dict(zip(("x", "weight", "offsets"), op.inputs, strict=True))
