"""From export's FX graph to a `Graph`: no mutation, no sub-graphs, and sizes as expressions.

`run_decompositions` would remove mutation too, but it traces again, which more than doubles the time of a capture.
"""

from __future__ import annotations

import operator as python_operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from colo import compat
from colo.planner.capture.canonical import Builder
from colo.planner.graph import CaptureError, Graph, Value, resolve, signature, substitute

_NO_EFFECT = ("aten._assert", "aten.sym_constrain_range", "aten._functional_assert", "profiler.")


@dataclass(eq=False)
class _Variable:
    """A Python tensor object, whose value changes when it, or anything that shares its memory, is written to."""

    value: Value
    fake: Tensor
    base: _Variable | None = None
    view: tuple[str, dict[str, Any], list[Value], int] | None = None  # the call that makes it from its base
    seen: Value | None = None  # the base's value when `value` was taken from it


class Importer:
    def __init__(self, renames: Mapping[Any, Any], blocks: set[str], autocasts: bool) -> None:
        self._renames, self._blocks = renames, blocks
        self._builder = Builder(keeps_widening=autocasts)
        self._guards: list[Any] = []
        self._grad_enabled = True

    def rename(self, size: Any) -> Any:
        size = compat.symbolic(size)
        if not isinstance(size, sympy.Basic):
            return size
        if not size.free_symbols <= self._renames.keys():
            raise CaptureError("it computes a size or a Python number from a tensor's values")
        return size.xreplace(self._renames)

    def value_like(self, fake: Tensor) -> Value:
        return Value(tuple(map(self.rename, fake.shape)), fake.dtype)

    def run(self, module: fx.GraphModule, sources: Mapping[str, Value], names: Sequence[str]) -> Graph:
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        variables = {sources[node.name]: _Variable(sources[node.name], node.meta["val"]) for node in placeholders}
        results = self._walk(module, [variables[sources[node.name]] for node in placeholders])
        updates = {}
        for source, variable in variables.items():
            if variable.value is not source and source.kind != "input":
                if source.kind != "buffer":
                    raise CaptureError(f"its forward changes {source.name} in place")
                updates[source.name] = variable.value
        outputs = dict(zip(names, map(self._read, results), strict=True))
        return Graph(self._builder.operators, [], outputs, updates, guards=self._guards)

    def _walk(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        known: dict[fx.Node, Any] = {}
        remaining = list(arguments)
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                known[node] = remaining.pop(0)
            elif node.op == "get_attr":
                known[node] = getattr(module, node.target)
            elif node.op == "call_function":
                known[node] = self._call(node, args, kwargs)
        raise AssertionError("a graph ends with its output")

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target, fake = str(node.target), node.meta.get("val")
        if node.target is python_operator.getitem:
            return args[0][args[1]]
        if isinstance(fake, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            return self.rename(fake)
        if target == "aten._assert_scalar.default" and isinstance(args[0], sympy.Basic):
            self._guards.append(args[0])
        if target.startswith(_NO_EFFECT):
            return None
        if target in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            return self._region(target, args)
        if not hasattr(node.target, "_schema") or "as_strided" in target:
            raise CaptureError(f"it calls {target}, which a plan cannot run")
        self._locate(node)
        return self._operator(target, {**dict(zip(signature(target), args, strict=False)), **kwargs}, fake)

    def _region(self, kind: str, args: Any) -> Any:
        before = self._grad_enabled, self._builder.autocasts
        if kind == "wrap_with_set_grad_enabled":
            self._grad_enabled, module, *operands = args
        elif args[2] and args[1] is not torch.float32:
            raise CaptureError("its forward turns autocast on; use precision=bf16 instead")
        else:
            self._builder.autocasts, (module, *operands) = False, args[4:]
        results = self._walk(module, operands)
        self._grad_enabled, self._builder.autocasts = before
        return results

    def _locate(self, node: fx.Node) -> None:
        stack = {key: path.partition(".")[2] for key, (path, _) in node.meta.get("nn_module_stack", {}).items()}
        if stack:
            self._builder.module = f".{list(stack.values())[-1]}".partition(".parametrizations")[0][1:]
            # Export marks a module's later calls with "@1", "@2" and so on.
            calls = (path + key[key.rfind("@") :] * ("@" in key) for key, path in stack.items() if path in self._blocks)
            self._builder.block = next(calls, "")

    def _operator(self, target: str, given: dict[str, Any], fake: Any) -> Any:
        schema = resolve(target)._schema
        written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write and a.name in given]
        arguments = substitute(given, self._operand)
        if written:
            return self._mutate(target, arguments, given, written)
        if "running_mean" in arguments and (statistics := self._builder.running_statistics(target, arguments)):
            for name, value in zip(("running_mean", "running_var"), statistics[1:], strict=True):
                self._write(given[name], value)
            return _Variable(statistics[0], fake)
        fakes = [fake] if isinstance(fake, Tensor) else list(fake or [])
        if not fakes or not all(isinstance(each, Tensor) for each in fakes):
            raise CaptureError(f"it calls {target}, which does not give tensors")
        like = [self.value_like(each) for each in fakes]
        values = self._builder.call(target, arguments, like)
        variables = [_Variable(value, each) for value, each in zip(values, fakes, strict=True)]
        base = next(iter(given.values()), None)
        if isinstance(base, _Variable) and compat.same_storage(base.fake, fakes[0]):
            for index, variable in enumerate(variables):
                variable.base, variable.view, variable.seen = base, (target, arguments, like, index), base.value
        return variables[0] if isinstance(fake, Tensor) else variables

    def _mutate(self, target: str, arguments: dict[str, Any], given: dict[str, Any], written: list[str]) -> _Variable:
        variable = given[written[0]]
        if len(written) > 1 or written[0] != next(iter(given)) or not isinstance(variable, _Variable):
            raise CaptureError(f"it calls {target}, which writes to its arguments")
        if torch.Tag.inplace_view in resolve(target).tags and target != "aten.detach_.default":
            raise CaptureError(f"it changes a tensor's shape in place with {target}")
        if not self._grad_enabled and variable.value.requires_grad:
            raise CaptureError("it changes a tensor that has a gradient in place under no_grad")
        pure = _without_mutation(target)
        names = dict(zip(signature(target), signature(pure), strict=True))
        (new,) = self._builder.call(pure, {names[k]: v for k, v in arguments.items()}, [self.value_like(variable.fake)])
        self._write(variable, self._builder.cast(new, variable.fake.dtype))
        return variable

    def _operand(self, item: Any) -> Any:
        if not isinstance(item, _Variable):
            return item
        return self._read(item) if self._grad_enabled else self._builder.detach(self._read(item))

    def _read(self, variable: _Variable) -> Value:
        if variable.base and variable.view and (now := self._read(variable.base)) is not variable.seen:
            target, arguments, like, index = variable.view
            fresh = [Value(value.shape, value.dtype) for value in like]
            variable.value = self._builder.call(target, {**arguments, next(iter(arguments)): now}, fresh)[index]
            variable.seen = now
        return variable.value

    def _write(self, variable: _Variable, value: Value) -> None:
        if variable.base and variable.view:
            target, arguments, _, _ = variable.view
            self._write(variable.base, self._builder.write_back(target, arguments, self._read(variable.base), value))
            variable.seen = variable.base.value
        variable.value = value


def _without_mutation(target: str) -> str:
    space, name, _ = target.split(".")
    stem = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    wanted = [str(argument.type) for argument in resolve(target)._schema.arguments]
    for candidate in (stem, f"{stem}_functional"):
        packet = getattr(getattr(torch.ops, space), candidate, None)
        for overload in packet.overloads() if packet else ():
            schema = getattr(packet, overload)._schema
            if not schema.is_mutable and [str(a.type) for a in schema.arguments] == wanted:
                return f"{space}.{candidate}.{overload}"
    raise CaptureError(f"it calls {target}, which has no form that leaves its input alone")
