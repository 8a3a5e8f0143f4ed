"""Watch a forward pass while it is traced, for what torch.export would drop or freeze without a word.

A graph has only the pass's tensor operations. Hooks, Python's random numbers and changes to a module's attributes would
all be lost, so a model that depends on them is refused.
"""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from colo import compat
from colo.planner.graph import CaptureError
from colo.tensor.modules import put
from colo.tensor.python_state import fingerprint


def refuse_backward_hooks(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if compat.has_backward_hooks(module):
            raise CaptureError(f"{path or 'the model'} has a backward hook, which a graph would leave out")


class _SeenAttribute(NamedTuple):
    value: Any
    fingerprint: Any  # of what it held then, since a list or a dict may be changed in place


class Purity:
    """What one traced pass did besides computing its result."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # The module path and name of each attribute that it read. The graph holds while these stay as they are.
        self.reads: set[tuple[str, str]] = set()
        self.filled: list[str] = []  # the containers that it changed, which a later pass may or may not read
        self.written_through_data: set[str] = set()  # the paths of the buffers whose `.data` it took or set

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Run the pass inside this. It raises a `CaptureError` during the pass, or at its end."""
        model = self._model
        weights = dict(model.named_parameters(remove_duplicate=False))
        buffers = dict(model.named_buffers(remove_duplicate=False))
        attributes = _own_attributes(model)
        generators = _generator_states()
        with (
            compat.intercept_autograd_functions(_refuse_own_backward),
            _UntracedTensorCalls(buffers, self.written_through_data),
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
        """Note each attribute that is read from one of the model's modules, by patching `nn.Module` for a while."""
        paths = {id(module): path for path, module in self._model.named_modules()}

        def read(module: nn.Module, name: str) -> Any:
            if id(module) in paths and not name.startswith("__"):
                self.reads.add((paths[id(module)], name))
            return object.__getattribute__(module, name)

        earlier_patch = vars(nn.Module).get("__getattribute__")
        nn.Module.__getattribute__ = read  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del nn.Module.__getattribute__
            if earlier_patch:
                nn.Module.__getattribute__ = earlier_patch  # type: ignore[method-assign]

    def _compare_attributes(self, before: dict[str, _SeenAttribute]) -> None:
        """A number or a tensor that changes is state, such as a counter. A container may be only a log."""
        for name, new in _own_attributes(self._model).items():
            old = before.get(name)
            if old is None or not _differs(old.fingerprint, new.fingerprint):
                continue
            if any(isinstance(value, int | float | Tensor | None) for value in (old.value, new.value)):
                raise CaptureError(f"its forward changes {name}, which a graph would freeze")
            self.filled.append(name)


def _differs(before: Any, after: Any) -> bool:
    """Whether two fingerprints differ. A dict that has only gained keys is a cache, and counts as unchanged."""
    if before is None and isinstance(after, str):
        return False  # an option that is chosen on first use, as transformers' classifiers choose their problem_type
    if isinstance(before, dict) and isinstance(after, dict):
        return any(key not in after or _differs(item, after[key]) for key, item in before.items())
    if isinstance(before, tuple) and isinstance(after, tuple) and len(before) == len(after):
        return any(map(_differs, before, after))
    return before != after


def _own_attributes(model: nn.Module) -> dict[str, _SeenAttribute]:
    """The attributes that the model's own code has put on its modules, and their `training` flags, by path."""
    set_by_torch = vars(nn.Module()).keys() - {"training"}
    attributes = {}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in set_by_torch:
                attributes[f"{path}.{name}".removeprefix(".")] = _SeenAttribute(value, fingerprint(value))
    return attributes


def _generator_states() -> dict[str, Any]:
    # NumPy's state holds an array, which `!=` would compare element by element.
    return {"Python's random": random.getstate(), "NumPy's random": pickle.dumps(numpy.random.get_state())}


def _turn_assignments_into_writes(model: nn.Module, buffers_before: dict[str, Tensor]) -> None:
    """Export drops ``self.mean = new`` but keeps ``self.mean.copy_(new)``, which comes to the same in a pure graph."""
    buffers_now = dict(model.named_buffers(remove_duplicate=False))
    assigned = {}
    for path in buffers_before | buffers_now:
        old = buffers_before.get(path)
        new = buffers_now.get(path)
        if new is old:
            continue
        # An assignment would part a buffer from its other paths, and a write would not.
        has_other_paths = sum(other is old for other in buffers_before.values()) > 1
        if old is None or new is None or has_other_paths or not _can_be_copied_into(old, new):
            raise CaptureError(f"its forward gives the buffer {path} a tensor of another kind")
        # All are cloned before any is written, since one buffer may be given another's old value.
        assigned[path] = new.detach().clone()
    for path, new in assigned.items():
        buffers_before[path].copy_(new)
        put(model, path, buffers_before[path])


def _can_be_copied_into(old: Tensor, new: Tensor) -> bool:
    has_fixed_shape = all(isinstance(size, int) for size in new.shape)
    return has_fixed_shape and new.shape == old.shape and new.dtype == old.dtype


def _refuse_own_backward(function: type, apply: Any, args: Any, kwargs: Any) -> Any:
    """Stands in for ``function.apply``. Export traces an autograd.Function's forward, and forgets its backward."""
    if function is CheckpointFunction:  # recomputation is the plan's business
        run, _preserves_rng_state, *operands = args
        return run(*operands)
    # A registered operator's own backward goes through such a class too, and that one is kept.
    is_from_torch = function.__module__.startswith("torch.")
    if not is_from_torch and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
        raise CaptureError(f"it calls {function.__name__}, an autograd.Function whose backward a graph would leave out")
    return apply(*args, **kwargs)


class _UntracedTensorCalls(TorchFunctionMode):
    """Catches the calls on a tensor that export does not record, and refuses them or makes calls that it does."""

    def __init__(self, buffers: dict[str, Tensor], written_through_data: set[str]) -> None:
        super().__init__()
        self._buffer_paths = {id(buffer): path for path, buffer in buffers.items()}
        self._written_through_data = written_through_data

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.register_hook:
            raise CaptureError("its forward registers a gradient hook, which a graph would leave out")
        if function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            raise CaptureError("its forward runs autograd")
        if function == compat.GET_DATA:
            return self._get_data(*args)
        if function == compat.SET_DATA:
            return self._set_data(*args)
        return function(*args, **(kwargs or {}))

    def _get_data(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._buffer_paths:
            self._written_through_data.add(self._buffer_paths[id(tensor)])
        return tensor.detach()

    def _set_data(self, tensor: Tensor, new: Tensor) -> None:
        if id(tensor) not in self._buffer_paths or not _can_be_copied_into(tensor, new):
            raise CaptureError("its forward assigns to a tensor's .data, which a graph would leave out")
        self._written_through_data.add(self._buffer_paths[id(tensor)])
        tensor.copy_(new.detach())
