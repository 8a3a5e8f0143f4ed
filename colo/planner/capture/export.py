"""Trace a model with torch.export, and refuse the traces that would not compute what the model computes."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from colo import compat
from colo.errors import ColoError, place_in_own_code
from colo.planner.capture.examples import Dynamic, ExampleInput, example_inputs, stand_ins
from colo.planner.capture.experts import experts_as_one_operator
from colo.planner.capture.importer import Importer
from colo.planner.capture.purity import Purity, refuse_backward_hooks
from colo.planner.capture.repeats import NotRepeatable, RepeatedBlocks
from colo.planner.entry import Entries
from colo.planner.graph import CaptureError, Graph, Sizes, Value
from colo.planner.handlers import handler_for
from colo.tensor.modules import find_blocks, swapped
from colo.tensor.python_state import Snapshot

Forward = Callable[[Sequence[Tensor]], Mapping[str, Tensor]]  # from a batch's tensors to the loss and metrics


def capture(
    model: nn.Module,
    inventory: Entries,
    forward: Forward,
    inputs: Sequence[Tensor],
    row_dims: Sequence[int | None],
    autocasts: bool = False,
) -> Graph:
    """The graph of ``forward(inputs)``, which calls ``model``. No weight is read, copied or allocated.

    ``row_dims`` has the batch dim of each input, if it has one. If the graph ``autocasts`` when it runs, it keeps the
    places where the model asks for fp32.
    """
    refuse_backward_hooks(model)
    shapes = [tuple(tensor.shape) for tensor in inputs]
    failure = CaptureError(f"its graph does not hold for inputs of shapes {shapes}")
    # Fewer sizes are left symbolic at each try. The graph's guards then say when a batch needs another capture.
    for dynamic in Dynamic:
        try:
            examples = example_inputs(inputs, row_dims, dynamic)
            graph = _trace(model, inventory, forward, examples, autocasts)
        except ColoError:
            raise
        except Exception as error:
            failure = CaptureError(_explain(error))
            failure.__cause__ = error
            if _is_data_dependent(error):  # fixed sizes would not help
                break
        else:
            # A symbolic number of rows is traced at two or more, and the model's code may have fixed it there.
            if graph.bind(shapes) is not None:
                return graph
    raise failure


def _trace(
    model: nn.Module, inventory: Entries, forward: Forward, examples: list[ExampleInput], autocasts: bool
) -> Graph:
    def trace(each_block_once: bool) -> Graph:
        root = _ExportRoot(model, forward, examples)
        program = _export(root, inventory, examples, autocasts, each_block_once)
        return _import(program, root, inventory, examples, autocasts)

    try:
        return trace(each_block_once=True)
    except NotRepeatable:
        return trace(each_block_once=False)


class _ExportRoot(nn.Module):
    """The module that export traces: it takes flat tensors and gives flat tensors."""

    def __init__(self, model: nn.Module, forward: Forward, examples: list[ExampleInput]) -> None:
        super().__init__()
        self.model = model
        self._forward = forward
        self._symbols = [example.symbols for example in examples]
        # Export undoes what forward does to a module's own lists and dicts, so findings are kept one object away.
        self.findings = _Findings(model)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # Export gives each dim a symbol of its own, until it is told which are equal.
        size_of: dict[Any, Any] = {}
        for tensor, symbols in zip(inputs, self._symbols, strict=True):
            for dim, symbol in symbols.items():
                compat.assume_in_trace(tensor.shape[dim] == size_of.setdefault(symbol, tensor.shape[dim]))
        with self.findings.purity.watching():
            results = self._forward(inputs)
        self.findings.output_names = list(results)
        return tuple(results.values())


class _Findings:
    """What a traced pass tells besides its graph."""

    def __init__(self, model: nn.Module) -> None:
        self.purity = Purity(model)
        self.repeats = RepeatedBlocks(model, self.purity.reads)
        self.output_names: list[str] = []


def _export(
    root: _ExportRoot, inventory: Entries, examples: list[ExampleInput], autocasts: bool, each_block_once: bool
) -> ExportedProgram:
    """Trace one pass, and leave the model as it was."""
    tensors = tuple(example.tensor for example in examples)
    dynamic_dims = tuple(dict.fromkeys(example.symbols, torch.export.Dim.AUTO) for example in examples)
    with (
        Snapshot(root.model).revisited(),
        root.findings.repeats.standing_in() if each_block_once else contextlib.nullcontext(),
        swapped(root.model, stand_ins(root.model, inventory)),
        experts_as_one_operator(root.model),
        _idle_autocast() if autocasts else contextlib.nullcontext(),
        _quiet(),
        compat.without_stack_traces(),
        torch.enable_grad(),
    ):
        return torch.export.export(root, tensors, dynamic_shapes=(dynamic_dims,), strict=False)


def _import(
    program: ExportedProgram, root: _ExportRoot, inventory: Entries, examples: list[ExampleInput], autocasts: bool
) -> Graph:
    """The program as a graph, with all that must stay true for it to hold."""
    fakes = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    input_names: Any = program.graph_signature.user_inputs
    fake_inputs = [fakes[name] for name in input_names]
    symbols, example_sizes = _match_symbols(fake_inputs, examples)
    importer = Importer(symbols, set(find_blocks(root.model)), autocasts)
    sources, constants = _sources(program, fakes, inventory, importer)
    _refuse_weights_as_constants(root.model, constants)

    graph = importer.run(program.graph_module, sources, root.findings.output_names)
    value_at = {}
    for spec in program.graph_signature.input_specs:
        if spec.target:
            value_at[spec.target.removeprefix("model.")] = sources[spec.arg.name]
    root.findings.repeats.spell_out(graph, value_at)
    graph.inputs = [sources[name] for name in input_names]
    graph.constants = {name: tensor.cpu() for name, tensor in constants.items()}
    graph.example = example_sizes
    if fake_inputs:
        graph.guards.extend(map(importer.in_our_symbols, compat.size_guards(fake_inputs[0])))
    graph.guards = [guard for guard in dict.fromkeys(graph.guards) if guard is not sympy.true]

    purity = root.findings.purity
    graph.reads = sorted(purity.reads)
    graph.filled = purity.filled
    _refuse_changes_before_backward(graph, inventory, purity.written_through_data)
    return graph


def _match_symbols(fake_inputs: list[Tensor], examples: list[ExampleInput]) -> tuple[dict[Any, Any], Sizes]:
    """Our symbol for each of export's, and the sizes at which they were traced."""
    symbols: dict[Any, Any] = {}
    traced_at = {}
    for fake, example in zip(fake_inputs, examples, strict=True):
        for dim, ours in example.symbols.items():
            theirs = compat.symbolic(fake.shape[dim])
            if isinstance(theirs, int):  # the model's code has fixed it
                continue
            if not theirs.is_Symbol:
                # Not a CaptureError, so that `capture` tries again with fewer symbols.
                raise RuntimeError(f"the model ties the size of an input to {theirs}")
            # If the trace found two of our symbols equal, the first stands for both.
            symbols.setdefault(theirs, ours)
            traced_at[symbols[theirs]] = example.tensor.shape[dim]
    return symbols, Sizes(traced_at)


def _sources(
    program: ExportedProgram, fakes: dict[str, Tensor], inventory: Entries, importer: Importer
) -> tuple[dict[str, Value], dict[str, Tensor]]:
    """The value of each placeholder, and the tensors of those that are constants."""
    entry_at = {}
    for entry in (*inventory.weights.values(), *inventory.buffers.values()):
        entry_at.update(dict.fromkeys(entry.paths, entry))
    sources = {}
    constants = {}
    by_name: dict[str, Value] = {}  # export lists a tied weight once for each path, and a graph has it once
    for number, spec in enumerate(program.graph_signature.input_specs):
        value = importer.value_like(fakes[spec.arg.name])
        if spec.target is None:
            value.kind = "input"
            value.name = f"input{number}"
        elif (path := spec.target.removeprefix("model.")) in entry_at:
            entry = entry_at[path]
            value.kind = "weight" if entry.name in inventory.weights else "buffer"
            value.name = entry.name
            value.requires_grad = entry.trainable
            value.in_frozen_model = entry.in_frozen_model
            value = by_name.setdefault(entry.name, value)
        else:
            constant = program.constants.get(spec.target)
            if type(constant) is not Tensor or constant.is_meta or constant.requires_grad:
                raise CaptureError(f"it uses {spec.target}, which is neither a parameter, a buffer nor a constant")
            value.kind = "constant"
            value.name = spec.target
            constants[spec.target] = constant
        sources[spec.arg.name] = value
    return sources, constants


def _refuse_weights_as_constants(model: nn.Module, constants: dict[str, Tensor]) -> None:
    """Export makes a detached constant of a weight that the model reaches through a plain list or dict."""
    for constant in constants.values():
        if any(compat.same_storage(constant, weight) for weight in model.parameters()):
            raise CaptureError("it uses a weight through a reference of its own")


def _refuse_changes_before_backward(graph: Graph, inventory: Entries, written_through_data: set[str]) -> None:
    """A write through ``.data`` reaches what autograd has saved. In a graph, backward would see the old value."""
    written = {name for name in graph.updates if written_through_data.intersection(inventory.buffers[name].paths)}
    if not written:
        return
    for operator in graph.operators:
        if not operator.output.requires_grad:
            continue
        for saved in handler_for(operator).saved(operator):
            base = _base_of(saved)
            if base.kind == "buffer" and base.name in written:
                raise CaptureError(f"its forward writes to the .data of {base.name}, which backward then reads")


def _base_of(value: Value) -> Value:
    """The value that owns the memory of a chain of views."""
    while value.producer and handler_for(value.producer).is_view(value.producer):
        value = value.producer.inputs[0]
    return value


@contextlib.contextmanager
def _idle_autocast() -> Iterator[None]:
    """Autocast to fp32, which changes no value. Many models turn autocast off for a region only if they find it on."""
    before = {}
    for device_type in ("cpu", "cuda"):
        before[device_type] = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
        torch.set_autocast_enabled(device_type, True)
        torch.set_autocast_dtype(device_type, torch.float32)
    try:
        yield
    finally:
        for device_type, (enabled, dtype) in before.items():
            torch.set_autocast_enabled(device_type, enabled)
            torch.set_autocast_dtype(device_type, dtype)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide export's output. When it fails, it prints its partial graph and logs pages of advice."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _is_data_dependent(error: Exception) -> bool:
    """torch has several exceptions for this, with no common base."""
    return "DataDependent" in type(error).__name__


def _explain(error: Exception) -> str:
    where = place_in_own_code(error)
    if _is_data_dependent(error):
        return f"its code branches on a tensor's value{where}"
    first_line = str(error).strip().partition("\n")[0]
    return f"torch.export failed{where} with {type(error).__name__}: {first_line[:200]}"
