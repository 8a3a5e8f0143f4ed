"""Keep the loss head fused where the logits are also read for their argmax, as an accuracy reads them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from colo.planner.capture.builder import made_by
from colo.planner.capture.rewriter import Rewriter
from colo.planner.graph import Operator, Size, Value

_LOSS = "colo.cross_entropy"
_ARGMAX = "aten.argmax.default"


class _LogitsPath(NamedTuple):
    """How an operator's input comes from an output projection."""

    head: Operator
    shift: Operator | None  # a slice of the positions
    between: list[Operator]  # that slice, and any detaches


def fuse_head_with_argmax(build: Rewriter, operator: Operator) -> bool:
    """Whether one operator now gives the loss and the argmax, of which ``operator`` is one.

    A rule can replace only one output. So the new operators take over the old ones' outputs, which leaves those unused.
    """
    if operator.target not in (_LOSS, _ARGMAX):
        return False
    if operator.output.producer is not operator:  # it was fused when an earlier reader had its turn
        return True
    readers = _readers_of_same_logits(build, operator)
    losses = [reader for reader in readers if reader.target == _LOSS]
    argmaxes = [reader for reader in readers if reader.target == _ARGMAX]
    if len(losses) != 1 or not argmaxes or not all(map(_is_over_classes, argmaxes)):
        return False
    (loss,) = losses
    head = readers[loss].head
    is_detached = loss["logits"].requires_grad != head.output.requires_grad
    # Labels that depend on no weight are computed first, and so exist wherever the fused operator goes.
    if loss["smoothing"] or loss["labels"].varies or is_detached or not _are_only_readers(build, readers):
        return False

    build.module = head.module
    build.block = head.block
    classes = Value(head.output.shape[:-1], torch.long)
    arguments = {name: head[name] for name in ("x", "weight", "bias")}
    arguments["labels"] = at_all_positions(build, loss, readers[loss].shift, classes.shape)
    arguments["ignored"] = loss["ignored"]
    build.emit_many("colo.linear_cross_entropy_argmax", arguments, [loss.output, classes])
    for argmax in argmaxes:
        if shift := readers[argmax].shift:
            build.emit_many("aten.slice.Tensor", {"self": classes, **_bounds_of(shift)}, [argmax.output])
        else:
            build.emit_many("aten.reshape.default", {"self": classes, "shape": list(classes.shape)}, [argmax.output])
    return True


def _path_to(reader: Operator) -> _LogitsPath | None:
    value = reader.inputs[0]
    between = []
    while step := made_by(value, "aten.slice", "aten.detach"):
        between.append(step)
        value = step["self"]
    head = made_by(value, "colo.linear")
    slices = [step for step in between if step.family == "aten.slice"]
    if not head or head["transposed"] or len(slices) > 1:
        return None
    if slices and slices[0]["dim"] % value.ndim == value.ndim - 1:  # it drops classes, and not positions
        return None
    return _LogitsPath(head, slices[0] if slices else None, between)


def _readers_of_same_logits(build: Rewriter, reader: Operator) -> dict[Operator, _LogitsPath]:
    """The losses and argmaxes of the projection that ``reader`` reads, if it reads one."""
    own = _path_to(reader)
    readers = {}
    for operator in build.graph.operators:
        path = _path_to(operator) if operator.target in (_LOSS, _ARGMAX) else None
        if own and path and path.head is own.head:
            readers[operator] = path
    return readers


def _is_over_classes(argmax: Operator) -> bool:
    ndim = argmax["self"].ndim
    return ndim > 1 and argmax["dim"] in (-1, ndim - 1) and not argmax["keepdim"]


def _are_only_readers(build: Rewriter, readers: dict[Operator, _LogitsPath]) -> bool:
    """Whether nothing else needs the logits, whole or sliced."""
    logits: set[Value] = set()
    allowed = set(readers)
    for path in readers.values():
        logits.update(step.output for step in (path.head, *path.between))
        allowed.update(path.between)
    users = build.graph.users()
    return logits.isdisjoint(build.graph.results) and all(allowed.issuperset(users[value]) for value in logits)


def at_all_positions(build: Rewriter, loss: Operator, shift: Operator | None, shape: tuple[Size, ...]) -> Value:
    """The loss's labels, and ignored ones where it skips a position."""
    labels = loss["labels"]
    if shift is None:
        return labels
    dtype = labels.dtype
    filling = {"size": list(shape), "fill_value": loss["ignored"], "dtype": dtype, "device": torch.device("cpu")}
    ignored = build.emit("aten.full.default", shape, dtype, **filling)
    return build.emit("aten.slice_scatter.default", shape, dtype, self=ignored, src=labels, **_bounds_of(shift))


def _bounds_of(shift: Operator) -> dict[str, Any]:
    """The arguments that make the same slice of a tensor which lacks the last dim."""
    return {name: shift[name] for name in ("start", "end", "step")} | {"dim": shift["dim"] % shift.output.ndim}
