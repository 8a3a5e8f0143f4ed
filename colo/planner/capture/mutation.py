"""Functionalisation: turn calls that write in place into pure ones.

``x.add_(1)`` becomes ``new = add(x, 1)``, and later reads of x get ``new``. A write to a view also gives its base a new
value, and the base's other views are taken again when they are next read.

torch has two ways to do this, and as of 2.13 neither will do:

- ``ExportedProgram.run_decompositions({})`` drops ``no_grad`` and autocast regions. Gradients then flow where the model
  stops them, and what it keeps in fp32 would run in 16 bits. It also traces again: for a Llama of 32 layers that
  takes 30 s, where the export takes 11 s and this whole import 0.14 s.
- ``torch.func.functionalize`` under ``make_fx`` drops them too, and breaks linear layers, attention and the loss into
  the CPU's kernels. With ``pre_dispatch``, which keeps all of these, the graph returns a constant.

tests/planner/test_capture.py fails once `run_decompositions` keeps those regions.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from colo import compat
from colo.planner.capture.canonical import Call, CanonicalBuilder
from colo.planner.graph import CaptureError, Value, resolve, signature


@dataclass(eq=False)
class Variable:
    """A tensor in the model's code. Its value changes when it, or anything that shares its memory, is written."""

    value: Value  # stale if this is a view whose base has been written to since, so use `read`
    fake: Tensor  # the trace's stand-in for it
    view: ViewOf | None = None


@dataclass(eq=False)
class ViewOf:
    """How a variable that shares another's memory is made from it."""

    base: Variable
    call: Call  # whose first argument is the base
    outputs: list[Value]  # the shapes and dtypes of the call's results
    index: int  # which of them this is
    base_value: Value  # what the base held when the view's value was last right


def read(variable: Variable, builder: CanonicalBuilder) -> Value:
    """A variable's value at this point of the pass."""
    view = variable.view
    if view is None:
        return variable.value
    base_value = read(view.base, builder)
    if base_value is not view.base_value:
        first_argument = next(iter(view.call.arguments))
        again = Call(view.call.target, {**view.call.arguments, first_argument: base_value})
        outputs = [Value(output.shape, output.dtype) for output in view.outputs]
        variable.value = builder.call(again, outputs)[view.index]
        view.base_value = base_value
    return variable.value


def write(variable: Variable, value: Value, builder: CanonicalBuilder) -> None:
    """Give a variable a new value, and with it every base that it is a view of."""
    if view := variable.view:
        new_base = builder.write_back(view.call, read(view.base, builder), value)
        write(view.base, new_base, builder)
        view.base_value = view.base.value
    variable.value = value


def without_mutation(call: Call) -> Call:
    """The call that returns what this one writes to its first argument: ``add`` for ``add_``."""
    target = _pure_target(call)
    renamed = dict(zip(signature(call.target), signature(target), strict=True))
    return Call(target, {renamed[name]: argument for name, argument in call.arguments.items()})


def _pure_target(call: Call) -> str:
    """The overload with the same types of arguments. Its name need not be that of the one that writes in place."""
    stem = call.name.removesuffix("_")
    if call.name.startswith("__i"):  # `__ior__` and the like
        stem = call.name.replace("__i", "__", 1)
    for name in (stem, f"{stem}_functional"):
        family = getattr(getattr(torch.ops, call.namespace), name, None)
        if family is None:
            continue
        for overload in family.overloads():
            target = f"{call.namespace}.{name}.{overload}"
            is_pure = not compat.mutated_argument_names(resolve(target))
            if is_pure and _argument_types(target) == _argument_types(call.target):
                return target
    raise CaptureError(f"it calls {call.target}, which has no form that leaves its input alone")


def _argument_types(target: str) -> list[str]:
    return [str(argument.type) for argument in compat.declared_arguments(resolve(target))]
