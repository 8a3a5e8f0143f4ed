"""Trace a model with torch.export, and refuse the traces that would not compute what the model computes."""

from __future__ import annotations

import contextlib
import io
import logging
import pickle
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import sympy
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from colo import compat
from colo.errors import ColoError
from colo.planner.graph import ROWS, CaptureError, Graph, Sizes, Value
from colo.planner.importer import Importer
from colo.planner.inventory import Inventory, find_blocks, swapped

Forward = Callable[[Sequence[Tensor]], Mapping[str, Tensor]]
_Symbols = list[dict[int, Any]]  # for each input, the symbol of each dim that may vary


def capture(
    model: nn.Module,
    inventory: Inventory,
    forward: Forward,
    inputs: Sequence[Tensor],
    row_dims: Sequence[int | None],
    autocasts: bool = False,
) -> Graph:
    """The graph of ``forward(inputs)``, which calls ``model``. No weight is read, copied or allocated.

    If it ``autocasts`` when it runs, the graph keeps the places where the model asks for fp32.
    """
    _refuse_backward_hooks(model)
    failure = CaptureError()
    # Fewer sizes are left free at each try. The graph's guards then say when a batch needs another capture.
    for freedom in ("all", "rows", "none"):
        try:
            return _export(model, inventory, forward, *_examples(inputs, row_dims, freedom), autocasts)
        except ColoError:
            raise
        except Exception as error:
            failure = CaptureError(_explain(error))
            failure.__cause__ = error
            if "DataDependent" in type(error).__name__:
                break
    raise failure


def numbers_on(model: nn.Module) -> dict[str, int | float]:
    """The plain numbers and flags on a model's modules, which a graph holds as constants."""
    return {
        f"{path}.{key}" if path else key: value
        for path, module in model.named_modules()
        for key, value in vars(module).items()
        if type(value) in (bool, int, float)
    }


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
    def __init__(self, model: nn.Module, forward: Forward, symbols: _Symbols, names: list[str]) -> None:
        super().__init__()
        self.model, self._forward, self._symbols, self._report = model, forward, symbols, names.extend

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        first: dict[Any, Any] = {}
        for tensor, free in zip(inputs, self._symbols, strict=True):
            for dim, symbol in free.items():
                torch._check(tensor.shape[dim] == first.setdefault(symbol, tensor.shape[dim]))
        with _only_pure_code(self.model):
            results = self._forward(inputs)
        self._report(results)
        return tuple(results.values())


def _export(
    model: nn.Module, inventory: Inventory, forward: Forward, inputs: list[Tensor], symbols: _Symbols, autocasts: bool
) -> Graph:
    names: list[str] = []
    dynamic = (tuple(dict.fromkeys(free, torch.export.Dim.AUTO) for free in symbols),)
    with (
        swapped(model, _stand_ins(model, inventory)),
        _idle_autocast() if autocasts else contextlib.nullcontext(),
        _quiet(),
        compat.without_stack_traces(),
        torch.enable_grad(),
    ):
        program = torch.export.export(
            _Root(model, forward, symbols, names), tuple(inputs), dynamic_shapes=dynamic, strict=False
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
    return graph


def _sources(program: Any, inventory: Inventory, importer: Importer) -> tuple[dict[str, Value], dict[str, Tensor]]:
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


def _stand_ins(model: nn.Module, inventory: Inventory) -> dict[str, Tensor]:
    """CPU tensors of one element each. Unlike meta tensors, they mix with what the model makes on the CPU."""
    stand_ins: dict[str, Tensor] = {}
    for entry in inventory.weights.values():
        stand_ins |= dict.fromkeys(entry.paths, nn.Parameter(torch.zeros(()).expand(entry.shape), entry.trainable))
    for entry in inventory.buffers.values():
        dtype = model.get_buffer(entry.paths[0]).dtype
        stand_ins |= dict.fromkeys(entry.paths, torch.empty(entry.shape, dtype=dtype))
    return stand_ins


def _refuse_backward_hooks(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            raise CaptureError(f"{path or 'the model'} has a backward hook, which a graph would leave out")


@contextlib.contextmanager
def _only_pure_code(model: nn.Module) -> Iterator[None]:
    """Export drops or freezes these without a word."""

    def custom_function(cls: type, apply: Any, args: Any, kwargs: Any) -> Any:
        if cls is CheckpointFunction:  # recomputation is the plan's business
            return args[0](*args[2:])
        # A registered operator's own backward goes through such a class too, and that one is kept.
        if not cls.__module__.startswith("torch.") and any(getattr(arg, "requires_grad", False) for arg in args):
            raise CaptureError(f"it calls {cls.__name__}, an autograd.Function whose backward a graph would leave out")
        return apply(*args, **kwargs)

    def snapshot() -> dict[str, Any]:
        state: dict[str, Any] = {f"changes {key}": value for key, value in numbers_on(model).items()}
        for path, module in model.named_modules():
            held = {key: value for key, value in vars(module).items() if isinstance(value, Tensor | None)}
            state |= {f"changes {path}{'.' * bool(path)}{key}": id(value) for key, value in held.items()}
        state["draws from Python's random"] = random.getstate()
        state["draws from NumPy's random"] = pickle.dumps(numpy.random.get_state())
        return state

    before = snapshot()
    with compat.intercept_autograd_functions(custom_function), _NoTensorHooks():
        yield
    after = snapshot()
    if changed := [key for key in before if key in after and before[key] != after[key]]:
        raise CaptureError(f"its forward {changed[0]}, which a graph would freeze")


class _NoTensorHooks(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.register_hook:
            raise CaptureError("its forward registers a gradient hook, which a graph would leave out")
        if function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            raise CaptureError("its forward runs autograd")
        if function == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        return function(*args, **(kwargs or {}))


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
    frames, traceback = [], error.__traceback__
    while traceback:
        frames.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    own = [
        (f, line)
        for f, line in frames
        if f.f_globals.get("__name__", "").split(".")[0] not in ("torch", "colo", "contextlib")
    ]
    where = f" at {own[-1][0].f_code.co_filename}:{own[-1][1]}" if own else ""
    if "DataDependent" in type(error).__name__:
        return f"its code branches on a tensor's value{where}"
    return f"torch.export failed{where} with {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
