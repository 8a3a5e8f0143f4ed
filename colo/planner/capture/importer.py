"""From export's FX graph to a `Graph`: no mutation, no sub-graphs, and sizes as expressions in our own symbols.

torch's own functionalisation loses ``no_grad`` and autocast regions, so we do that here. `mutation` has the details.
"""

from __future__ import annotations

import operator as python_operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from colo import compat
from colo.planner.capture.canonical import Call, CanonicalBuilder
from colo.planner.capture.mutation import Variable, ViewOf, read, without_mutation, write
from colo.planner.graph import CaptureError, Graph, Value, resolve, signature, substitute, tags_of

_WITHOUT_EFFECT = ("aten._assert", "aten.sym_constrain_range", "aten._functional_assert", "profiler.")


class Importer:
    """Runs an FX graph node by node, with a `Variable` for each tensor and a sympy expression for each size."""

    def __init__(self, symbols: Mapping[Any, Any], blocks: set[str], autocasts: bool) -> None:
        """``symbols`` has our symbol for each of export's, and ``blocks`` the paths of the repeated blocks."""
        self._symbols = symbols
        self._blocks = blocks
        self._builder = CanonicalBuilder(keeps_widening=autocasts)
        self._guards: list[Any] = []
        self._grad_enabled = True

    def in_our_symbols(self, size: Any) -> Any:
        """A traced size, number or condition, as a Python number or an expression in the inputs' sizes."""
        size = compat.symbolic(size)
        if not isinstance(size, sympy.Basic):
            return size
        if not size.free_symbols <= self._symbols.keys():
            raise CaptureError("it computes a size or a Python number from a tensor's values")
        return size.xreplace(self._symbols)

    def value_like(self, fake: Tensor) -> Value:
        return Value(tuple(map(self.in_our_symbols, fake.shape)), fake.dtype)

    def run(self, module: fx.GraphModule, sources: Mapping[str, Value], output_names: Sequence[str]) -> Graph:
        """The graph, with its inputs yet to be listed. ``sources`` has the value of each placeholder."""
        placeholders = module.graph.find_nodes(op="placeholder")
        variables: dict[Value, Variable] = {}  # a tied weight has several placeholders, and one variable
        for node in placeholders:
            source = sources[node.name]
            variables[source] = Variable(source, node.meta["val"])
        results = self._walk(module, [variables[sources[node.name]] for node in placeholders])

        updates = {}
        for source, variable in variables.items():
            if variable.value is source or source.kind == "input":
                continue
            if source.kind != "buffer":
                raise CaptureError(f"its forward changes {source.name} in place")
            updates[source.name] = variable.value
        outputs = {}
        for name, result in zip(output_names, results, strict=True):
            outputs[name] = read(result, self._builder)
        return Graph(self._builder.operators, [], outputs, updates, guards=self._guards)

    def _walk(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        """What a graph or a sub-graph returns for these arguments."""
        results: dict[fx.Node, Any] = {}
        unused_arguments = iter(arguments)
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                results[node] = next(unused_arguments)
            elif node.op == "get_attr":  # the sub-graph of a region
                results[node] = getattr(module, node.target)
            elif node.op == "call_function":
                results[node] = self._call(node, args, kwargs)
        raise AssertionError("a graph ends with its output")

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target = str(node.target)
        fake = node.meta.get("val")
        if node.target is python_operator.getitem:
            return args[0][args[1]]
        if isinstance(fake, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):  # arithmetic on sizes
            return self.in_our_symbols(fake)
        if target == "aten._assert_scalar.default" and isinstance(args[0], sympy.Basic):
            self._guards.append(args[0])
        if target.startswith(_WITHOUT_EFFECT):
            return None
        if target == "wrap_with_set_grad_enabled":
            return self._grad_region(*args)
        if target == "wrap_with_autocast":
            return self._autocast_region(*args)
        # `as_strided` depends on how the whole tensor lies in memory.
        if not compat.is_operator_overload(node.target) or "as_strided" in target:
            raise CaptureError(f"it calls {target}, which a plan cannot run")
        self._locate(node)
        by_name = dict(zip(signature(target), args, strict=False)) | kwargs
        return self._operator(target, by_name, fake)

    def _grad_region(self, enabled: bool, body: fx.GraphModule, *operands: Any) -> Any:
        """The body of a ``with torch.no_grad()``, or of its opposite."""
        before = self._grad_enabled
        self._grad_enabled = enabled
        results = self._walk(body, operands)
        self._grad_enabled = before
        return results

    def _autocast_region(
        self, device_type: str, dtype: torch.dtype, enabled: bool, caches: bool, body: fx.GraphModule, *operands: Any
    ) -> Any:
        """The body of a ``with torch.autocast(...)``, which may only ask for fp32."""
        if enabled and dtype is not torch.float32:
            raise CaptureError("its forward turns autocast on; use precision=bf16 instead")
        before = self._builder.autocasts
        self._builder.autocasts = False
        results = self._walk(body, operands)
        self._builder.autocasts = before
        return results

    def _locate(self, node: fx.Node) -> None:
        """Tell the builder which module and which block this node ran in. Without a record, they stay as they were."""
        stack = node.meta.get("nn_module_stack")  # the modules that were running, from the outermost
        if not stack:
            return
        block = ""
        for key, (traced_path, _) in stack.items():
            path = traced_path.partition(".")[2]  # the model was traced inside a wrapper
            if path in self._blocks and not block:
                block = path + _call_suffix(key)
        self._builder.block = block
        # What a parametrization computes counts as its owner's. The dot lets this match on the root module too.
        self._builder.module = f".{path}".partition(".parametrizations")[0].removeprefix(".")

    def _operator(self, target: str, given: dict[str, Any], fake: Any) -> Variable | list[Variable]:
        """The results of an operator. ``given`` has its arguments by name, with variables for the tensors."""
        call = Call(target, substitute(given, self._operand))
        mutated = [name for name in compat.mutated_argument_names(resolve(target)) if name in given]
        if mutated:
            return self._in_place(call, given, mutated)
        if _updates_running_statistics(call):
            return self._batch_norm(call, given, fake)

        fakes = [fake] if isinstance(fake, Tensor) else list(fake or [])
        if not fakes or not all(isinstance(each, Tensor) for each in fakes):
            raise CaptureError(f"it calls {target}, which does not give tensors")
        outputs = [self.value_like(each) for each in fakes]
        values = self._builder.call(call, outputs)
        variables = [Variable(value, each) for value, each in zip(values, fakes, strict=True)]
        # Whether a reshape or a cast gives a view depends on its input, so ask the trace and not the schema.
        first = next(iter(given.values()), None)
        if isinstance(first, Variable) and compat.same_storage(first.fake, fakes[0]):
            for index, variable in enumerate(variables):
                variable.view = ViewOf(first, call, outputs, index, base_value=first.value)
        if isinstance(fake, Tensor):
            return variables[0]
        return variables

    def _operand(self, argument: Any) -> Any:
        if not isinstance(argument, Variable):
            return argument
        value = read(argument, self._builder)
        if self._grad_enabled:
            return value
        return self._builder.detach(value)

    def _in_place(self, call: Call, given: dict[str, Any], mutated: list[str]) -> Variable:
        first_name, variable = next(iter(given.items()))
        if mutated != [first_name] or not isinstance(variable, Variable):
            raise CaptureError(f"it calls {call.target}, which writes to its arguments")
        if torch.Tag.inplace_view in tags_of(call.target) and call.target != "aten.detach_.default":
            raise CaptureError(f"it changes a tensor's shape in place with {call.target}")
        if not self._grad_enabled and variable.value.requires_grad:
            raise CaptureError("it changes a tensor that has a gradient in place under no_grad")
        (new,) = self._builder.call(without_mutation(call), [self.value_like(variable.fake)])
        write(variable, self._builder.cast(new, variable.fake.dtype), self._builder)
        return variable

    def _batch_norm(self, call: Call, given: dict[str, Any], fake: Tensor) -> Variable:
        if call.target != "aten.batch_norm.default":
            raise CaptureError(f"it updates running statistics in {call.target}")
        result, mean, variance = self._builder.batch_norm(call)
        write(given["running_mean"], mean, self._builder)
        write(given["running_var"], variance, self._builder)
        return Variable(result, fake)


def _updates_running_statistics(call: Call) -> bool:
    """Batch norm and instance norm write to their buffers, although their schemas do not say so."""
    if call.arguments.get("running_mean") is None:
        return False
    return bool(call.arguments.get("training") or call.arguments.get("use_input_stats"))


def _call_suffix(key: str) -> str:
    """Export ends the key of a module's later calls with "@1", "@2" and so on. The first call has no suffix."""
    if "@" in key:
        return key[key.rfind("@") :]
    return ""
