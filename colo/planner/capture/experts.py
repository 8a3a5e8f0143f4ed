"""Capture a layer's experts as one operator, and keep the tokens around it apart by row and position.

transformers runs the experts of every family through one interface, which lets a library give its own implementation.
During a trace, ours records "colo.experts". What an expert does between its products is the family's own code, so that
is run once on a few numbers, and kept as a list of pointwise steps.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from colo import compat
from colo.kernels.experts import Activation, traced_experts
from colo.planner.capture.builder import Builder, counts_tokens, shape_by_row
from colo.planner.capture.rewriter import Rewriter, either_order
from colo.planner.graph import Graph, Operator, Value, signature, substitute
from colo.planner.handlers import handler_for
from colo.planner.handlers.pointwise import PointwiseHandler

_IMPLEMENTATIONS = ("auto", "grouped_mm", "batched_mm")  # "eager" loops over the experts that the data has chosen
# What routers do to each token by itself, besides what is pointwise.
_ALONG_ONE_DIM = ("softmax", "_softmax", "log_softmax", "topk", "sort", "sum", "amax", "max", "gather", "scatter")


@contextlib.contextmanager
def experts_as_one_operator(model: nn.Module) -> Iterator[None]:
    """Around a trace. Experts whose activation is not pointwise keep their own code, and run unsplit."""
    if "transformers.integrations.moe" not in sys.modules:  # then no model has such experts
        yield
        return
    interface = sys.modules["transformers.integrations.moe"].ALL_EXPERTS_FUNCTIONS
    activations = {}
    for module in model.modules():
        if hasattr(module, "_apply_gate") and (activation := _activation_of(module)):
            activations[id(module)] = activation.to_text()

    originals = {name: interface[name] for name in _IMPLEMENTATIONS if name in interface}
    for name, original in originals.items():
        interface[name] = functools.partial(_record, activations, original)
    try:
        yield
    finally:
        interface.update(originals)


def _record(
    activations: dict[int, str], original: Callable[..., Tensor], module: Any, *args: Any, **kwargs: Any
) -> Any:
    if id(module) not in activations or kwargs or len(args) != 3:
        return original(module, *args, **kwargs)
    x, chosen, gates = args
    # Called for nothing, so that the graph knows which of the module's settings it depends on.
    _between_products(module)(x.new_empty(1, _inner_width(module)))
    name = "gate_up_proj" if module.has_gate else "up_proj"
    biases = (getattr(module, f"{name}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    up, activation = getattr(module, name), activations[id(module)]
    return traced_experts(
        x, chosen, gates, up, biases[0], module.down_proj, biases[1], activation, module.is_transposed
    )


def _between_products(module: Any) -> Callable[[Tensor], Tensor]:
    return module._apply_gate if module.has_gate else module.act_fn


def _inner_width(module: Any) -> int:
    up = module.gate_up_proj if module.has_gate else module.up_proj
    return up.shape[2 if module.is_transposed else 1]


def _activation_of(module: Any) -> Activation | None:
    """None unless all it does is to take the two halves apart, and call pointwise operators on them and on numbers."""
    if getattr(module, "has_post_expert_norm", False) or not hasattr(module, "has_gate"):
        return None
    x = torch.zeros(2, _inner_width(module))
    try:
        with torch.no_grad(), compat.recorded_operators() as calls:
            result = _between_products(module)(x)
    except (RuntimeError, TypeError):  # it has weights of its own, which are on another device
        return None
    for halves in ("side by side", "interleaved") if module.has_gate else ("whole",):
        steps = _steps_from(Activation(halves, []).split(x), calls, result)
        if steps is not None:
            return Activation(halves, steps)
    return None


def _steps_from(halves: list[Tensor], calls: list[Any], result: Tensor) -> list[Any] | None:
    """The recorded calls as an `Activation`'s steps, if they start from these halves."""
    values = list(halves)

    def reference(argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument if isinstance(argument, int | float | str | None) else NotImplemented
        for number, value in enumerate(values):
            if argument.is_set_to(value):
                return {"value": number}
        return NotImplemented

    steps = []
    for function, args, kwargs, made in calls:
        if function.is_view:
            continue  # a view is either a half or a value, which `reference` finds by its memory, or of no use
        operands = list(map(reference, args))
        options = {key: reference(each) for key, each in kwargs.items()}
        is_pure = torch.Tag.pointwise in function.tags and not compat.mutated_argument_names(function)
        if not is_pure or any(each is NotImplemented for each in (*operands, *options.values())):
            return None
        steps.append([function.__name__, operands, options])
        values.append(made)
    return steps if result.is_set_to(values[-1]) else None


def low_rank_experts(build: Rewriter, operator: Operator) -> None:
    """LoRA's factors become operands of the experts, which then need neither the summed weight nor its gradient."""
    if operator.target != "colo.experts":
        return
    for name in ("up", "down"):
        for base, update in either_order(build.sole_use(operator[name], "aten.add")):
            product = build.sole_use(update, "aten.matmul", "aten.bmm")
            if product and isinstance(base, Value) and [value.ndim for value in (base, *product.inputs)] == [3, 3, 3]:
                left, right = product.inputs
                first, second = (left, right) if operator["transposed"] else (right, left)
                operator.arguments |= {name: base, f"{name}_first": first, f"{name}_second": second}
                break


def tokens_apart(build: Rewriter, operator: Operator) -> Value | None:
    """Routers and experts work on [rows * length, ...], which can be cut only between rows.

    This makes them work on [rows, length, ...], so that the sequence can stay split through the whole block.
    """
    if not operator.block or not operator.output.ndim or not counts_tokens(operator.output.shape[0]):
        return None
    if operator.family == "aten.reshape":
        return build.reshape(operator["self"], operator.output.shape)  # which joins it to a reshape before it

    def apart(argument: Any) -> Any:
        if isinstance(argument, Value) and argument.ndim and counts_tokens(argument.shape[0]):
            return build.reshape(argument, shape_by_row(argument))
        return argument

    arguments = _arguments_for_one_more_dim(operator)
    if arguments is None:
        return None
    outputs = [Value(shape_by_row(output), output.dtype) for output in operator.outputs]
    build.emit_many(operator.target, substitute(arguments, apart), outputs)
    # A rule can replace only one output. So reshapes take over the old ones, which leaves the old operator unused.
    for old, new in zip(operator.outputs, outputs, strict=True):
        new.requires_grad = old.requires_grad
        build.emit_many("aten.reshape.default", {"self": new, "shape": list(old.shape)}, [old])
    return None


def _arguments_for_one_more_dim(operator: Operator) -> dict[str, Any] | None:
    """None for an operator that is not known to treat each token by itself."""
    arguments = dict(operator.arguments)
    ndim = operator.output.ndim
    if operator.target in ("colo.experts", "colo.linear"):
        return arguments
    if isinstance(handler_for(operator), PointwiseHandler):
        lined_up = all(value.ndim == ndim or not any(map(counts_tokens, value.shape)) for value in operator.inputs)
        return arguments if lined_up else None
    if operator.family == "aten.expand" and operator["self"].shape[:1] == operator.output.shape[:1]:
        return arguments | {"size": list(shape_by_row(operator.output))}
    if operator.family.removeprefix("aten.") in _ALONG_ONE_DIM and "dim" in signature(operator.target):
        given = operator["dim"]
        dims = [dim % operator.inputs[0].ndim + 1 for dim in ([given] if isinstance(given, int) else given or [0])]
        if 1 not in dims and all(counts_tokens(value.shape[0]) for value in operator.inputs if value.ndim):
            return arguments | {"dim": dims[0] if isinstance(given, int) else dims}
    return None


def report_expert_load(graph: Graph) -> None:
    """Give a newly captured graph two more outputs, if it has experts and the model has not taken their names."""
    layers = [op for op in graph.operators if op.target == "colo.experts" and not op["up"].in_frozen_model]
    names = ("expert_load", "idle_experts")
    if not layers or any(name in graph.outputs for name in names):
        return
    total = layers[0]["up"].shape[0]
    build = Builder()
    counts = []
    for operator in graph.operators:
        build.operators.append(operator)
        if operator in layers and operator["up"].shape[0] == total:
            build.module, build.block = operator.module, operator.block
            counts.append(
                build.emit("colo.count_choices", (total,), torch.float32, chosen=operator["chosen"], experts=total)
            )
    build.module = build.block = ""
    figures = build.emit_many("colo.expert_load", {"counts": counts}, [Value((), torch.float32) for _ in names])
    graph.operators = build.operators
    graph.outputs.update(zip(names, figures, strict=True))
