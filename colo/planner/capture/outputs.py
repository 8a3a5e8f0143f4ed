"""Edits to the end of a newly captured graph, for outputs other than the loss. `rewrites.tidy` must follow them."""

from __future__ import annotations

from colo.planner.capture.builder import Builder
from colo.planner.capture.rewriter import Rewriter, rewrite
from colo.planner.graph import Graph, Operator, Value, substitute
from colo.planner.handlers import handler_for
from colo.planner.handlers.pointwise import PointwiseHandler


def keep_out_of_backward(graph: Graph) -> None:
    """Detach what the loss's gradient does not reach: the other outputs, and what is only compared or detached.

    Backward would otherwise come to it with zeros, from a pipeline's next stage or through a fused operator, and a
    weight that only it uses would decay.
    """
    build = Builder()
    for name, value in graph.outputs.items():
        if value.kind == "weight":  # which reaches a stage only as some operator's input
            graph.outputs[name] = _alias(build, value)
    graph.operators += build.operators
    roots = [graph.outputs["loss"], *graph.updates.values()]
    trained = set(graph.needed_for(roots, stop=lambda value: not value.requires_grad))

    def rule(build: Rewriter, operator: Operator) -> None:
        if operator in trained or not any(output.requires_grad for output in operator.outputs):
            return
        operator.arguments = substitute(
            operator.arguments, lambda argument: build.detach(argument) if isinstance(argument, Value) else argument
        )
        for output in operator.outputs:
            output.requires_grad = False

    rewrite(graph, rule)


def make_whole(graph: Graph) -> None:
    """End each output in an operator that cannot be split, so that the solver prices its gathering."""
    build = Builder()
    for name, value in graph.outputs.items():
        graph.outputs[name] = _alias(build, value)
    graph.operators += build.operators
    graph.operators = graph.needed_for(graph.results)


def _alias(build: Builder, value: Value) -> Value:
    """An alias has no handler: it runs whole on every rank, and in fp32."""
    return build.emit("aten.alias.default", value.shape, value.dtype, self=value)


def at_positions(graph: Graph, logits: Value, positions: Value) -> Value:
    """[rows, vocabulary], from logits [rows, length, vocabulary] and positions [rows].

    The positions are picked before the output projection, so that it computes no logits for the others.
    """
    build = Builder()
    picked = build.reshape(_picked(build, logits, positions), (logits.shape[0], logits.shape[2]))
    graph.operators += build.operators
    return picked


def _picked(build: Builder, value: Value, positions: Value) -> Value:
    """[rows, 1, features], from a value [rows, length, features]. It goes back as far as the last projection."""
    operator = value.producer
    if operator is None or operator.block:
        return _gathered(build, value, positions)
    if operator.target == "colo.linear":
        source = operator["x"]
        picked = _gathered(build, source, positions)
    elif source := _only_input_with_positions(operator):
        picked = _picked(build, source, positions)
    else:
        return _gathered(build, value, positions)

    arguments = substitute(operator.arguments, lambda argument: picked if argument is source else argument)
    build.module = operator.module
    build.autocasts = operator.autocasts
    rows, _, features = value.shape
    return build.emit_many(operator.target, arguments, [Value((rows, 1, features), value.dtype)])[0]


def _gathered(build: Builder, value: Value, positions: Value) -> Value:
    rows, _, features = value.shape
    index = build.expand(build.reshape(positions, (rows, 1, 1)), (rows, 1, features))
    return build.emit("aten.gather.default", index.shape, value.dtype, self=value, dim=1, index=index)


def _only_input_with_positions(operator: Operator) -> Value | None:
    """Of an operator that treats each element alone, as those that scale or cap the logits do."""
    if operator.is_random or len(operator.outputs) > 1 or not isinstance(handler_for(operator), PointwiseHandler):
        return None
    with_positions = [value for value in operator.inputs if value.ndim > 1]
    if len(with_positions) == 1 and with_positions[0].shape == operator.output.shape:
        return with_positions[0]
    return None
