"""What a model keeps outside its weights: buffers, plain attributes, containers, hooks and random generators.

A graph freezes this state, and a forward pass that should leave no trace changes it. `fingerprint` tells when it has
changed, and a `Snapshot` puts it back.
"""

from __future__ import annotations

import operator
import random
import types
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from colo import compat

# How far to look into containers and objects: `module.config.rope["theta"]` lies two deep.
_DEPTH = 2
# A longer container is taken for data, such as a vocabulary. Only its identity and length count.
_MOST_ITEMS = 256
_PLAIN = (bool, int, str, bytes, type(None))
_SEQUENCES = (list, tuple, deque, set, frozenset)


class _Identity:
    """Equal only for the same object. It keeps that alive, since a new object may get a dead one's `id`."""

    __slots__ = ("item",)

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item


def fingerprint(value: Any, depth: int = _DEPTH) -> Any:
    """Something that compares equal for as long as ``value`` has not changed."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, float | np.number):
        return "nan" if value != value else value
    if isinstance(value, Tensor):
        return _tensor_fingerprint(value)
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.size <= _MOST_ITEMS else _Identity(value)
    if isinstance(value, (dict, *_SEQUENCES)):
        if not depth or len(value) > _MOST_ITEMS:
            return _Identity(value), len(value)
        if isinstance(value, dict):
            return {key: fingerprint(item, depth - 1) for key, item in value.items()}
        return [fingerprint(item, depth - 1) for item in value]
    if depth and _is_record(value):
        return _Identity(value), fingerprint(vars(value), depth)
    return _Identity(value)


def never_changes(value: Any) -> bool:
    """Whether this object will always have the same `fingerprint`."""
    if type(value) is tuple:
        return all(map(never_changes, value))
    return type(value) in (*_PLAIN, float, property, types.FunctionType) or isinstance(value, nn.Module)


def _tensor_fingerprint(tensor: Tensor) -> Any:
    if type(tensor) is not Tensor or tensor.is_inference() or tensor.layout is not torch.strided:
        return _Identity(tensor)
    if tensor.is_cpu and tensor.numel() <= _MOST_ITEMS and not tensor.requires_grad:
        return tensor.dtype, repr(tensor.tolist())  # sees writes through `.data` too
    return _Identity(tensor), compat.version_of(tensor), tensor.data_ptr()


def _is_record(value: Any) -> bool:
    """Whether this is an object that holds settings or counters, such as a config."""
    is_code = callable(value) or isinstance(value, types.ModuleType)
    # FSDP2 keeps its own state on a module, and loggers are shared with the whole process.
    is_foreign = type(value).__module__.partition(".")[0] in ("torch", "logging")
    return hasattr(value, "__dict__") and not is_code and not is_foreign


class Contents:
    """The objects that some mappings hold now. Comparing them later takes no Python code for each."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self._sizes = list(map(len, tables))
        self._objects = list(_keys_and_values(tables))

    def are_those_of(self, tables: Sequence[Any]) -> bool:
        return list(map(len, tables)) == self._sizes and all(map(operator.is_, _keys_and_values(tables), self._objects))


def _keys_and_values(tables: Sequence[Any]) -> Iterator[Any]:
    items = chain.from_iterable(map(operator.methodcaller("items"), filter(None, tables)))
    return chain.from_iterable(items)


class Snapshot:
    """The state of a module and of all below it, and of Python's and NumPy's generators, at one moment."""

    def __init__(self, root: nn.Module, copy_tensors: bool = True) -> None:
        """Without ``copy_tensors`` it knows which tensors were held, but not their values."""
        self._containers: dict[int, tuple[Any, Any]] = {}  # each with a shallow copy
        self._tensors: dict[int, Tensor] = {}
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._copy_tensors = copy_tensors
        self._root = root
        self._random_states = random.getstate(), np.random.get_state()
        for module in root.modules():
            attributes = vars(module)
            self._containers[id(attributes)] = attributes, dict(attributes)
            for key, value in attributes.items():
                if key != "_parameters":
                    self._record(value, _DEPTH)

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Go back to that moment for a while. Code that runs meanwhile changes only copies of the tensors."""
        present = Snapshot(self._root, copy_tensors=False)
        self._restore()
        try:
            yield
        finally:
            present._restore()

    def _record(self, value: Any, depth: int) -> None:
        if type(value) in _PLAIN or id(value) in self._containers:
            return
        if type(value) is Tensor:
            if self._copy_tensors and not value.requires_grad and id(value) not in self._tensors:
                self._tensors[id(value)] = value.clone()
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif depth and isinstance(value, dict | list | deque | set):
            is_mapping = isinstance(value, dict)
            self._containers[id(value)] = value, dict(value) if is_mapping else list(value)
            if len(value) <= _MOST_ITEMS:
                for item in value.values() if isinstance(value, dict) else value:
                    self._record(item, depth - 1)
        elif depth and _is_record(value):
            self._record(vars(value), depth)

    def _restore(self) -> None:
        copies = {key: tensor.clone() for key, tensor in self._tensors.items()}
        for container, content in self._containers.values():
            if isinstance(container, dict):
                _refill_dict(container, content, copies)
            else:
                _refill_collection(container, content, copies)
        for generator, state in self._generators:
            generator.set_state(state)
        random.setstate(self._random_states[0])
        np.random.set_state(self._random_states[1])


def _refill_dict(container: dict[Any, Any], content: dict[Any, Any], copies: dict[int, Tensor]) -> None:
    """Only what differs is written, since some dicts refuse all writes."""
    for key in container.keys() - content.keys():
        del container[key]
    for key, item in content.items():
        item = copies.get(id(item), item)
        if key not in container or container[key] is not item:
            container[key] = item


def _refill_collection(container: Any, content: list[Any], copies: dict[int, Tensor]) -> None:
    items = [copies.get(id(item), item) for item in content]
    container.clear()
    if isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


@contextmanager
def without_a_trace(root: nn.Module) -> Iterator[None]:
    """Run a forward pass that should not count, such as one that must not advance running statistics."""
    with Snapshot(root).revisited():
        yield
