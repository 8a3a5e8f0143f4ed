"""Watch a forward pass while it is traced, for what torch.export would drop or freeze without a word."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from colo import compat
from colo.planner.graph import CaptureError
from colo.tensor.modules import put
from colo.tensor.python_state import fingerprint

_Attribute = tuple[str, str]  # a module's path, and a name on it


def refuse_backward_hooks(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if compat.has_backward_hooks(module):
            raise CaptureError(f"{path or 'the model'} has a backward hook, which a graph would leave out")


class Purity:
    """What one traced pass did besides computing its result."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.reads: set[_Attribute] = set()  # the graph holds for as long as these stay as they are
        self.filled: list[str] = []  # containers that the pass changed, which it may or may not read again
        self.written_through_data: set[str] = set()  # paths of buffers

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        model = self._model
        weights = dict(model.named_parameters(remove_duplicate=False))
        buffers = dict(model.named_buffers(remove_duplicate=False))
        attributes, generators = _attributes(model), _generator_states()
        with (
            compat.intercept_autograd_functions(_refuse_own_backward),
            _TensorCalls(buffers, self.written_through_data),
            self._recording_reads(),
        ):
            yield
        for source, state in _generator_states().items():
            if state != generators[source]:
                raise CaptureError(f"its forward draws from {source}, which a graph would freeze")
        for path, weight in model.named_parameters(remove_duplicate=False):
            if weights.get(path) is not weight:
                raise CaptureError(f"its forward replaces the weight {path}")
        self._compare_attributes(attributes)
        _turn_assignments_into_writes(model, buffers)

    @contextlib.contextmanager
    def _recording_reads(self) -> Iterator[None]:
        paths = {id(module): path for path, module in self._model.named_modules()}
        reads = self.reads

        def read(module: nn.Module, name: str) -> Any:
            if id(module) in paths and not name.startswith("__"):
                reads.add((paths[id(module)], name))
            return object.__getattribute__(module, name)

        earlier = vars(nn.Module).get("__getattribute__")
        nn.Module.__getattribute__ = read  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del nn.Module.__getattribute__
            if earlier:
                nn.Module.__getattribute__ = earlier  # type: ignore[method-assign]

    def _compare_attributes(self, before: dict[str, tuple[Any, Any]]) -> None:
        for name, (value, now) in _attributes(self._model).items():
            if name not in before or not _differs(before[name][1], now):
                continue
            was = before[name][0]
            if any(isinstance(each, int | float | Tensor | None) for each in (was, value)):
                raise CaptureError(f"its forward changes {name}, which a graph would freeze")
            self.filled.append(name)


def _differs(before: Any, after: Any) -> bool:
    """Of two fingerprints. A dict that has only gained keys is a cache, and counts as unchanged."""
    if isinstance(before, dict) and isinstance(after, dict):
        return any(key not in after or _differs(item, after[key]) for key, item in before.items())
    if isinstance(before, tuple) and isinstance(after, tuple) and len(before) == len(after):
        return any(map(_differs, before, after))
    return before != after


def _attributes(model: nn.Module) -> dict[str, tuple[Any, Any]]:
    """The value and the fingerprint of each attribute that the model's own code has put on a module."""
    torchs_own = vars(nn.Module()).keys() - {"training"}
    found = {}
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            if key not in torchs_own:
                found[f"{path}.{key}" if path else key] = value, fingerprint(value)
    return found


def _generator_states() -> dict[str, Any]:
    return {"Python's random": random.getstate(), "NumPy's random": pickle.dumps(numpy.random.get_state())}


def _turn_assignments_into_writes(model: nn.Module, before: dict[str, Tensor]) -> None:
    """Export drops ``self.mean = new`` but keeps ``self.mean.copy_(new)``, which comes to the same in a pure graph."""
    now = dict(model.named_buffers(remove_duplicate=False))
    assigned = {}
    for path in {**before, **now}:
        old, new = before.get(path), now.get(path)
        if new is old:
            continue
        is_shared = sum(other is old for other in before.values()) > 1
        if old is None or new is None or is_shared or not _is_like(old, new):
            raise CaptureError(f"its forward gives the buffer {path} a tensor of another kind")
        # A copy first, since one buffer may be given another's old value.
        assigned[path] = new.detach().clone()
    for path, new in assigned.items():
        before[path].copy_(new)
        put(model, path, before[path])


def _is_like(old: Tensor, new: Tensor) -> bool:
    is_static = all(isinstance(size, int) for size in new.shape)
    return is_static and new.shape == old.shape and new.dtype == old.dtype


def _refuse_own_backward(cls: type, apply: Any, args: Any, kwargs: Any) -> Any:
    if cls is CheckpointFunction:  # recomputation is the plan's business
        return args[0](*args[2:])
    # A registered operator's own backward goes through such a class too, and that one is kept.
    is_torchs = cls.__module__.startswith("torch.")
    if not is_torchs and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
        raise CaptureError(f"it calls {cls.__name__}, an autograd.Function whose backward a graph would leave out")
    return apply(*args, **kwargs)


class _TensorCalls(TorchFunctionMode):
    """The methods of a tensor that go behind export's back."""

    def __init__(self, buffers: dict[str, Tensor], touched: set[str]) -> None:
        super().__init__()
        self._paths = {id(buffer): path for path, buffer in buffers.items()}
        self._touched = touched

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.register_hook:
            raise CaptureError("its forward registers a gradient hook, which a graph would leave out")
        if function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            raise CaptureError("its forward runs autograd")
        if function == compat.GET_DATA:
            if id(args[0]) in self._paths:
                self._touched.add(self._paths[id(args[0])])
            return args[0].detach()
        if function == compat.SET_DATA:
            return self._assign_data(*args)
        return function(*args, **(kwargs or {}))

    def _assign_data(self, tensor: Tensor, new: Tensor) -> None:
        if id(tensor) not in self._paths or not _is_like(tensor, new):
            raise CaptureError("its forward assigns to a tensor's .data, which a graph would leave out")
        self._touched.add(self._paths[id(tensor)])
        tensor.copy_(new.detach())
