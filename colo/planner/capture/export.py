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

from colo import compat
from colo.errors import ColoError, place_in_own_code
from colo.planner.capture.importer import Importer
from colo.planner.capture.purity import Purity, refuse_backward_hooks
from colo.planner.entry import Entries
from colo.planner.graph import ROWS, CaptureError, Graph, Sizes, Value
from colo.planner.handlers import handler_for
from colo.tensor.modules import find_blocks, swapped, tensor_at
from colo.tensor.python_state import Snapshot

Forward = Callable[[Sequence[Tensor]], Mapping[str, Tensor]]
_Symbols = list[dict[int, Any]]  # for each input, the symbol of each dim that may vary


def capture(
    model: nn.Module,
    inventory: Entries,
    forward: Forward,
    inputs: Sequence[Tensor],
    row_dims: Sequence[int | None],
    autocasts: bool = False,
) -> Graph:
    """The graph of ``forward(inputs)``, which calls ``model``. No weight is read, copied or allocated.

    If it ``autocasts`` when it runs, the graph keeps the places where the model asks for fp32.
    """
    refuse_backward_hooks(model)
    shapes = [tuple(tensor.shape) for tensor in inputs]
    failure = CaptureError(f"its graph does not hold for inputs of shapes {shapes}")
    # Fewer sizes are left free at each try. The graph's guards then say when a batch needs another capture.
    for freedom in ("all", "rows", "none"):
        try:
            graph = _export(model, inventory, forward, *_examples(inputs, row_dims, freedom), autocasts)
        except ColoError:
            raise
        except Exception as error:
            failure = CaptureError(_explain(error))
            failure.__cause__ = error
            if "DataDependent" in type(error).__name__:
                break
        else:
            # A free number of rows is traced at two or more, and the model's code may have fixed it there.
            if graph.bind(shapes) is not None:
                return graph
    raise failure


def _examples(inputs: Sequence[Tensor], row_dims: Sequence[int | None], freedom: str) -> tuple[list[Tensor], _Symbols]:
    """Fresh tensors, because export takes one tensor that is passed twice for one input."""
    examples, symbols = [], []
    by_size: dict[int, Any] = {}
    for tensor, row_dim in zip(inputs, row_dims, strict=True):
        shape, free = list(tensor.shape), {}
        # Sequences vary in length from batch to batch; pictures and feature vectors rarely do.
        lengths = range(tensor.ndim) if not tensor.is_floating_point() else [1] * (tensor.ndim == 3)
        for dim in lengths if freedom == "all" else ():
            if dim != row_dim and shape[dim] > 1:
                free[dim] = by_size.setdefault(
                    shape[dim], sympy.Symbol(f"length{len(by_size)}", integer=True, positive=True)
                )
        if row_dim is not None and freedom != "none":
            shape[row_dim], free[row_dim] = max(2, shape[row_dim]), ROWS
        examples.append(torch.empty(shape, dtype=tensor.dtype))
        symbols.append(free)
    return examples, symbols


class _Root(nn.Module):
    def __init__(self, model: nn.Module, forward: Forward, symbols: _Symbols, names: list[str], purity: Purity) -> None:
        super().__init__()
        self.model, self._forward, self._symbols = model, forward, symbols
        # Export undoes what forward does to a module's attributes, so findings leave through functions.
        self._report, self._watching = names.extend, purity.watching

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        first: dict[Any, Any] = {}
        for tensor, free in zip(inputs, self._symbols, strict=True):
            for dim, symbol in free.items():
                torch._check(tensor.shape[dim] == first.setdefault(symbol, tensor.shape[dim]))
        with self._watching():
            results = self._forward(inputs)
        self._report(results)
        return tuple(results.values())


def _export(
    model: nn.Module, inventory: Entries, forward: Forward, inputs: list[Tensor], symbols: _Symbols, autocasts: bool
) -> Graph:
    names: list[str] = []
    dynamic = (tuple(dict.fromkeys(free, torch.export.Dim.AUTO) for free in symbols),)
    purity = Purity(model)
    with (
        Snapshot(model).revisited(),
        swapped(model, _stand_ins(model, inventory)),
        _idle_autocast() if autocasts else contextlib.nullcontext(),
        _quiet(),
        compat.without_stack_traces(),
        torch.enable_grad(),
    ):
        program = torch.export.export(
            _Root(model, forward, symbols, names, purity), tuple(inputs), dynamic_shapes=dynamic, strict=False
        )
    nodes = {node.name: node for node in program.graph.nodes if node.op == "placeholder"}
    given = [nodes[name] for name in program.graph_signature.user_inputs]
    renames: dict[Any, Any] = {}
    example = {}
    for node, tensor, free in zip(given, inputs, symbols, strict=True):
        for dim, symbol in free.items():
            size = compat.symbolic(node.meta["val"].shape[dim])
            if not isinstance(size, int):
                if not size.is_Symbol:
                    raise RuntimeError(f"the model ties the size of an input to {size}")
                example[renames.setdefault(size, symbol)] = tensor.shape[dim]
    importer = Importer(renames, set(find_blocks(model)), autocasts)
    sources, constants = _sources(program, inventory, importer)
    # Export makes a detached constant of a weight that the model reaches through a plain list or dict.
    if any(compat.same_storage(constant, weight) for constant in constants.values() for weight in model.parameters()):
        raise CaptureError("it uses a weight through a reference of its own")
    graph = importer.run(program.graph_module, sources, names)
    graph.inputs = [sources[node.name] for node in given]
    graph.constants, graph.example = {name: tensor.cpu() for name, tensor in constants.items()}, Sizes(example)
    graph.guards += [importer.rename(guard) for guard in compat.size_guards(given[0].meta["val"])] if given else []
    graph.guards = [guard for guard in dict.fromkeys(graph.guards) if guard is not sympy.true]
    graph.reads, graph.filled = sorted(purity.reads), purity.filled
    _refuse_changes_before_backward(graph, inventory, purity.written_through_data)
    return graph


def _refuse_changes_before_backward(graph: Graph, inventory: Entries, paths: set[str]) -> None:
    """A write through ``.data`` reaches what autograd has saved. In a graph, backward would see the old value."""
    names = {name for name in graph.updates if paths.intersection(inventory.buffers[name].paths)}
    for operator in graph.operators if names else ():
        if not operator.output.requires_grad:
            continue
        for value in handler_for(operator).saved(operator):
            while value.producer and handler_for(value.producer).is_view(value.producer):
                value = value.producer.inputs[0]
            if value.kind == "buffer" and value.name in names:
                raise CaptureError(f"its forward writes to the .data of {value.name}, which backward then reads")


def _sources(program: Any, inventory: Entries, importer: Importer) -> tuple[dict[str, Value], dict[str, Tensor]]:
    """A value for each placeholder. Export lists a tied weight once for each name."""
    entries = {path: e for e in (*inventory.weights.values(), *inventory.buffers.values()) for path in e.paths}
    fakes = {node.name: node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"}
    sources, constants = {}, {}
    by_name: dict[str, Value] = {}
    for number, spec in enumerate(program.graph_signature.input_specs):
        value = sources[spec.arg.name] = importer.value_like(fakes[spec.arg.name])
        if spec.target is None:
            value.kind, value.name = "input", f"input{number}"
        elif entry := entries.get(spec.target.removeprefix("model.")):
            value.kind = "weight" if entry.name in inventory.weights else "buffer"
            value.name, value.requires_grad = entry.name, entry.trainable
            sources[spec.arg.name] = by_name.setdefault(entry.name, value)
        else:
            constant = program.constants.get(spec.target)
            if type(constant) is not Tensor or constant.is_meta or constant.requires_grad:
                raise CaptureError(f"it uses {spec.target}, which is neither a parameter, a buffer nor a constant")
            value.kind, value.name, constants[spec.target] = "constant", spec.target, constant
    return sources, constants


def _stand_ins(model: nn.Module, inventory: Entries) -> dict[str, Tensor]:
    """CPU tensors of one element each. Unlike meta tensors, they mix with what the model makes on the CPU."""
    stand_ins: dict[str, Tensor] = {}
    for entry in inventory.weights.values():
        stand_ins |= dict.fromkeys(entry.paths, nn.Parameter(torch.zeros(()).expand(entry.shape), entry.trainable))
    for entry in inventory.buffers.values():
        buffer = tensor_at(model, entry.paths[0])  # whose shape the caller's loop may have changed
        if buffer is not None:
            stand_ins |= dict.fromkeys(entry.paths, torch.empty(buffer.shape, dtype=buffer.dtype))
    return stand_ins


@contextlib.contextmanager
def _idle_autocast() -> Iterator[None]:
    """Autocast to fp32, which changes no value. Many models turn autocast off for a region only if they find it on."""
    before = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")}
    for kind in before:
        torch.set_autocast_enabled(kind, True)
        torch.set_autocast_dtype(kind, torch.float32)
    try:
        yield
    finally:
        for kind, (enabled, dtype) in before.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failed export prints its partial graph and logs pages of advice."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _explain(error: Exception) -> str:
    where = place_in_own_code(error)
    if "DataDependent" in type(error).__name__:
        return f"its code branches on a tensor's value{where}"
    return f"torch.export failed{where} with {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
