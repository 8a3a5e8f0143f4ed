"""Running an unchanged model whose weights and activations do not fit on its device."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from colo import compat
from colo.job.check.shelf import Shelf

_SHELVED_BYTES = 2**20  # smaller activations stay where they are


def placeholders(parameters: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """For each parameter, a tensor of its shape. They share one piece of memory, and read as NaN if ever used."""
    most_elements: dict[torch.dtype, int] = {}
    for parameter in parameters.values():
        most_elements[parameter.dtype] = max(most_elements.get(parameter.dtype, 0), parameter.numel())

    memory = {}
    for dtype, count in most_elements.items():
        filler = torch.nan if dtype.is_floating_point else 0
        memory[dtype] = torch.full((count,), filler, dtype=dtype, device=device)

    views = {}
    for name, parameter in parameters.items():
        views[name] = memory[parameter.dtype][: parameter.numel()].view(parameter.shape)
    return views


@contextlib.contextmanager
def streamed(parameters: Mapping[str, nn.Parameter], load: Callable[[str], Tensor], folder: Path) -> Iterator[None]:
    """Surrounds the forward and backward passes of a model whose parameters are `placeholders`.

    Each operator is given `load(name)` in place of a parameter. What autograd saves for backward goes to a file.
    """
    with contextlib.closing(Shelf(folder)) as activations:
        stream = _WeightStream(parameters, load, activations)
        with stream, torch.autograd.graph.saved_tensors_hooks(stream.pack, lambda unpack: unpack()):
            yield


class _WeightStream(compat.TorchDispatchMode):
    """Swaps each placeholder for its weight as an operator is called.

    A dispatch mode works below autograd, so gradients still reach the parameters. It is also in force on the thread
    that runs backward for CUDA.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], load: Callable[[str], Tensor], activations: Shelf):
        super().__init__()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._load = load
        self._activations = activations
        # The name of the weight in each storage that `load` has filled, for as long as that storage lives.
        self._loaded: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = compat.map_tensors(self._real, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _real(self, tensor: Tensor) -> Tensor:
        name = self._names.get(id(tensor))
        if name is None:
            return tensor
        weight = self._load(name)
        self._loaded[weight.untyped_storage()] = name
        return weight

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """What autograd saves in place of a tensor: a function that gives it again, and holds nothing large."""
        if id(tensor) in self._names:
            return partial(self._load, self._names[id(tensor)])
        tensor = tensor.detach()
        if tensor.layout != torch.strided or not tensor.numel():
            return lambda: tensor

        # Copied out, because a function that mentioned `tensor` would keep it alive.
        shape = tensor.shape
        strides = tensor.stride()
        offset = tensor.storage_offset()
        device = tensor.device
        viewed_weight = self._loaded.get(tensor.untyped_storage())  # as by `weight.T`
        if viewed_weight is not None:
            return lambda: self._load(viewed_weight).as_strided(shape, strides, offset)
        if tensor.untyped_storage().nbytes() < _SHELVED_BYTES:
            return lambda: tensor

        # An activation is shelved with its gaps: attention's backward expects the strides that its forward saw.
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        key = len(self._activations)
        self._activations.put(key, tensor.as_strided((span,), (1,)))
        return lambda: self._activations.get(key).to(device).as_strided(shape, strides)
