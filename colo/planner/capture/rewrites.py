"""Rewrites that make a graph faster, leaner or easier to split, and leave its mathematics alone."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from colo.planner.capture.canonical import Builder, made_by
from colo.planner.graph import Graph, Operator, Value, substitute
from colo.planner.handlers import handler_for


class _Rewriter(Builder):
    """Offers each operator to a rule, which may build a replacement for its output."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.uses = Counter(value for operator in graph.operators for value in operator.inputs) + Counter(graph.results)
        self.replaced: dict[Value, Value] = {}

    def only_use(self, value: Any, *targets: str) -> Operator | None:
        """Like `made_by`, if nothing else reads the value."""
        return made_by(value, *targets) if isinstance(value, Value) and self.uses[value] <= 1 else None

    def apply(self, rule: Callable[[_Rewriter, Operator], Value | None]) -> None:
        for operator in self.graph.operators:
            operator.arguments = substitute(operator.arguments, self._current)
            self.module, self.block, self.autocasts = operator.module, operator.block, operator.autocasts
            if (new := rule(self, operator)) is None:
                self.operators.append(operator)
            else:
                self.replaced[operator.output], self.uses[new] = new, self.uses[operator.output]
        graph = self.graph
        graph.outputs, graph.updates = (
            substitute(graph.outputs, self._current),
            substitute(graph.updates, self._current),
        )
        graph.operators = self.operators
        graph.operators = graph.needed_for(graph.results)

    def _current(self, item: Any) -> Any:
        return self.replaced.get(item, item) if isinstance(item, Value) else item


def tidy(graph: Graph) -> Graph:
    """The graph as the model's own code runs it, ready to price."""
    _annotate(graph)
    _drop_idle_widening(graph)
    _share_fixed_values(graph)
    _Rewriter(graph).apply(_lean_attention)
    _annotate(graph)
    return graph


def fuse(graph: Graph) -> Graph:
    """The graph as a plan runs it."""
    for rule in (_low_rank_apart, _fused_head, _rms_norm, _rotary, _gated_silu, _tanh_gelu):
        _Rewriter(graph).apply(rule)
    _slices_to_splits(graph)
    _annotate(graph)
    _find_sections(graph)
    return graph


def _annotate(graph: Graph) -> None:
    counts: Counter[str] = Counter()
    for operator in graph.operators:
        inputs = operator.inputs
        for source in (value for value in inputs if not value.producer):
            source.varies = source.kind == "weight" or (source.kind == "buffer" and source.name in graph.updates)
            source.from_batch = source.kind == "input"
        precision = handler_for(operator).precision(operator)
        floats = [value.narrow for value in inputs if value.dtype.is_floating_point and value.ndim]
        narrow = operator.autocasts and (precision == "bf16" or (precision == "any" and bool(floats) and all(floats)))
        for output in operator.outputs:
            output.varies = operator.is_random or any(value.varies for value in inputs)
            output.from_batch = any(value.from_batch for value in inputs)
            output.narrow = narrow and output.dtype is torch.float32 and output.ndim > 0
        if not operator.output.varies:
            operator.module = operator.block = ""
        stem = f"{operator.module}:{operator.family.partition('.')[2]}"
        operator.name = stem + (f"#{counts[stem] + 1}" if counts[stem] else "")
        counts[stem] += 1
    # Masks and tables come first, which leaves repeated blocks alike.
    graph.operators.sort(key=lambda operator: operator.output.varies)


def _drop_idle_widening(graph: Graph) -> None:
    """Keep a cast to fp32 only where its value is narrow, and some operator would otherwise compute in 16 bits."""
    users = graph.users()

    def matters(value: Value) -> bool:
        for user in users[value]:
            handler = handler_for(user)
            if handler.is_view(user):
                if any(map(matters, user.outputs)):
                    return True
            elif user.autocasts and handler.precision(user) == "any":
                return True
        return False

    def rule(_: _Rewriter, operator: Operator) -> Value | None:
        if operator.target == "colo.widen" and not (operator["x"].narrow and matters(operator.output)):
            return operator["x"]
        return None

    _Rewriter(graph).apply(rule)


def _share_fixed_values(graph: Graph) -> None:
    seen: dict[str, Value] = {}

    def rule(_: _Rewriter, operator: Operator) -> Value | None:
        if operator.output.varies or len(operator.outputs) > 1:
            return None
        key = repr(
            (operator.target, substitute(operator.arguments, lambda a: id(a) if isinstance(a, Value) else repr(a)))
        )
        first = seen.setdefault(key, operator.output)
        return None if first is operator.output else first

    _Rewriter(graph).apply(rule)


def _lean_attention(build: _Rewriter, operator: Operator) -> Value | None:
    """Fast kernels want a flag for a causal mask, and grouped heads as they are."""
    if operator.target != "colo.attention":
        return None
    arguments, graph, mask = operator.arguments, build.graph, operator["mask"]
    key, value = _before_repeat(arguments["key"]), _before_repeat(arguments["value"])
    if key and value and key.shape[1] == value.shape[1]:
        arguments["key"], arguments["value"] = key, value
    if mask and mask.producer and not (mask.varies or mask.from_batch or operator["causal"]):
        kind = next((kind for makers, kind in graph.masks if makers[-1].output is mask), None)
        if kind is None:
            makers = graph.needed_for([mask])
            if all(source.kind != "buffer" for maker in makers for source in maker.inputs):
                kind = graph.mask_kind(makers, graph.example)
                graph.masks.append((makers, kind))
        if kind == "open" or (kind == "causal" and mask.shape[-1] == arguments["key"].shape[-2]):
            arguments["mask"], arguments["causal"] = None, kind == "causal"
    return None


def _before_repeat(heads: Value) -> Value | None:
    merge = made_by(heads, "aten.reshape")
    repeat = merge and made_by(merge["self"], "aten.expand")
    widen = repeat and made_by(repeat["self"], "aten.reshape")
    if not (repeat and widen and heads.ndim == 4 and widen["self"].ndim == 4):
        return None
    rows, groups, length, width = widen["self"].shape
    copies = heads.shape[1] // groups
    shapes = widen.output.shape, repeat.output.shape, heads.shape
    expected = [(rows, *middle, length, width) for middle in ((groups, 1), (groups, copies), (groups * copies,))]
    return widen["self"] if list(shapes) == expected else None


def _either_order(operator: Operator | None) -> Iterator[tuple[Any, Any]]:
    if operator and operator.arguments.get("alpha", 1) == 1:
        yield from itertools.permutations((operator["self"], operator["other"]))


def _low_rank_apart(build: _Rewriter, operator: Operator) -> Value | None:
    """x (W + B A) as x W + (x A) B, which needs neither the sum nor its gradient."""
    if operator.target != "colo.linear":
        return None
    x, transposed, weight = operator["x"], operator["transposed"], operator["weight"]
    for base, update in _either_order(build.only_use(weight, "aten.add")):
        product = build.only_use(update, "aten.matmul", "aten.mm")
        if product and isinstance(base, Value) and base.shape == update.shape == weight.shape:
            factors = product.inputs if transposed else product.inputs[::-1]
            if all(f.ndim == 2 for f in factors) and 2 * product.inputs[0].shape[1] <= min(weight.shape):
                thin = build.linear(build.linear(x, factors[0], None, transposed), factors[1], None, transposed)
                wide = build.linear(x, base, operator["bias"], transposed)
                return build.emit("aten.add.Tensor", wide.shape, wide.dtype, self=wide, other=thin)
    return None


def _fused_head(build: _Rewriter, operator: Operator) -> Value | None:
    if operator.target != "colo.cross_entropy" or operator["smoothing"]:
        return None
    logits = operator["logits"]
    shift = build.only_use(logits, "aten.slice")
    if shift and shift["dim"] % logits.ndim == logits.ndim - 1:
        return None
    head = build.only_use(shift["self"] if shift else logits, "colo.linear")
    if not head or head["transposed"]:
        return None
    x, build.module, build.block = head["x"], head.module, head.block
    if shift:
        arguments = {**shift.arguments, "self": x}
        x = build.emit("aten.slice.Tensor", (*logits.shape[:-1], x.shape[-1]), x.dtype, **arguments)
    operands = {"x": x, "weight": head["weight"], "bias": head["bias"], "labels": operator["labels"]}
    return build.emit("colo.linear_cross_entropy", (), operator.output.dtype, **operands, ignored=operator["ignored"])


def _rms_norm(build: _Rewriter, operator: Operator) -> Value | None:
    """weight * (x * rsqrt(mean(x ** 2) + eps))"""
    for weight, normed in _either_order(made_by(operator.output, "aten.mul")):
        for x, factor in _either_order(build.only_use(normed, "aten.mul")):
            root = build.only_use(factor, "aten.rsqrt")
            for variance, eps in _either_order(root and build.only_use(root["self"], "aten.add")):
                mean = build.only_use(variance, "aten.mean.dim")
                square = mean and build.only_use(mean["self"], "aten.pow.Tensor_Scalar")
                if not (mean and square and square["self"] is x and square["exponent"] == 2 and isinstance(eps, float)):
                    continue
                over_features = mean["keepdim"] and [dim % x.ndim for dim in mean["dim"] or ()] == [x.ndim - 1]
                if (
                    over_features
                    and isinstance(weight, Value)
                    and (weight.shape, weight.dtype) == (x.shape[-1:], x.dtype)
                ):
                    return build.emit("colo.rms_norm", x.shape, x.dtype, x=x, weight=weight, eps=eps)
    return None


def _rotary(build: _Rewriter, operator: Operator) -> Value | None:
    """x * cos + cat(-x2, x1) * sin, where x1 and x2 are the halves of x"""
    for straight, crossed in _either_order(made_by(operator.output, "aten.add")):
        for (x, cos), (turned, sin) in itertools.product(
            _either_order(build.only_use(straight, "aten.mul")), _either_order(build.only_use(crossed, "aten.mul"))
        ):
            joined = build.only_use(turned, "aten.cat")
            if not joined or len(joined["tensors"]) != 2 or joined["dim"] % turned.ndim != turned.ndim - 1:
                continue
            negated, width = build.only_use(joined["tensors"][0], "aten.neg"), turned.shape[-1]
            halves = negated and [_slice_of(half, x) for half in (joined["tensors"][1], negated["self"])]
            tables = all(
                isinstance(t, Value) and not t.requires_grad and (t.shape[-1:], t.dtype) == ((width,), turned.dtype)
                for t in (cos, sin)
            )
            if tables and halves == [(0, width / 2), (width / 2, width)] and x.shape == operator.output.shape:
                return build.emit("colo.rotate", x.shape, x.dtype, x=x, cos=cos, sin=sin)
    return None


def _slice_of(part: Value, whole: Any) -> tuple[int, int] | None:
    """The range of the last dim of ``whole`` that ``part`` is."""
    cut = made_by(part, "aten.slice")
    if not cut or cut["self"] is not whole or cut["dim"] % part.ndim != part.ndim - 1 or cut["step"] != 1:
        return None
    if not all(isinstance(number, int | None) for number in (cut["start"], cut["end"], whole.shape[-1])):
        return None
    return slice(cut["start"], cut["end"]).indices(whole.shape[-1])[:2]


def _gated_silu(build: _Rewriter, operator: Operator) -> Value | None:
    for activated, up in _either_order(made_by(operator.output, "aten.mul")):
        silu = build.only_use(activated, "aten.silu")
        if silu and isinstance(up, Value) and (up.shape, up.dtype) == (activated.shape, activated.dtype):
            return build.emit("colo.gated_silu", up.shape, up.dtype, gate=silu["self"], up=up)
    return None


def _tanh_gelu(build: _Rewriter, operator: Operator) -> Value | None:
    """0.5 x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x ** 3))), spelt out"""

    def other_operand(value: Any, family: str, number: float) -> Any:
        pairs = _either_order(build.only_use(value, family))
        return next((a for a, b in pairs if isinstance(b, int | float) and math.isclose(b, number, rel_tol=1e-9)), None)

    for half, gate in _either_order(made_by(operator.output, "aten.mul")):
        x, tanh = other_operand(half, "aten.mul", 0.5), build.only_use(other_operand(gate, "aten.add", 1), "aten.tanh")
        inner = tanh and other_operand(tanh["self"], "aten.mul", math.sqrt(2 / math.pi))
        for linear, cubic in _either_order(build.only_use(inner, "aten.add")):
            cube = build.only_use(other_operand(cubic, "aten.mul", 0.044715), "aten.pow.Tensor_Scalar")
            if cube and cube["exponent"] == 3 and cube["self"] is linear is x:
                return build.emit("aten.gelu.default", x.shape, x.dtype, self=x, approximate="tanh")
    return None


def _slices_to_splits(graph: Graph) -> None:
    """Slices that together make up the last dim become one split, which a fused projection can be sharded for."""
    users = graph.users()
    parts: dict[Operator, Value] = {}

    def rule(build: _Rewriter, operator: Operator) -> Value | None:
        if operator.family == "aten.slice" and operator not in parts:
            whole = operator["self"]
            cuts = [(_slice_of(user.output, whole), user) for user in users[whole]]
            if len(cuts) > 1 and all(bounds for bounds, _ in cuts):
                ordered: list[Any] = sorted(cuts, key=lambda cut: cut[0] or ())
                starts, ends = zip(*(bounds for bounds, _ in ordered), strict=True)
                if (*starts, whole.shape[-1]) == (0, *ends):
                    pieces = build.split(whole, whole.ndim - 1, [end - start for (start, end), _ in ordered])
                    parts.update(zip((user for _, user in ordered), pieces, strict=True))
        return parts.get(operator)

    _Rewriter(graph).apply(rule)


def _find_sections(graph: Graph) -> None:
    """Note where one projection computes several things, such as query, key and value."""
    for operator in graph.operators:
        whole = operator.arguments.get("self")
        product = made_by(whole, "colo.linear")
        if not product or not isinstance(whole, Value):
            continue
        if operator.family == "aten.split_with_sizes" and operator["dim"] == whole.ndim - 1:
            whole.sections = tuple(operator["split_sizes"])
        elif operator.family == "aten.reshape" and operator.output.shape[:-3] == whole.shape[:-1]:
            count = operator.output.shape[-3]
            whole.sections = (whole.shape[-1] // count,) * count if isinstance(count, int) and count <= 4 else ()
        if len(whole.sections) < 2 or not all(isinstance(size, int) and size for size in whole.sections):
            whole.sections = ()
