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
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from colo.job.check.shelf import Shelf

_SHELVED_BYTES = 2**20  # smaller activations stay where they are


def placeholders(parameters: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """For each parameter, a tensor of its shape. They share one piece of memory, and read as NaN if ever used."""
    memory = {}
    for dtype in {parameter.dtype for parameter in parameters.values()}:
        largest = max(parameter.numel() for parameter in parameters.values() if parameter.dtype == dtype)
        memory[dtype] = torch.full((largest,), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)
    return {name: memory[each.dtype][: each.numel()].view(each.shape) for name, each in parameters.items()}


@contextlib.contextmanager
def streamed(parameters: Mapping[str, nn.Parameter], load: Callable[[str], Tensor], folder: Path) -> Iterator[None]:
    """Around the forward and backward passes of a model whose parameters are `placeholders`.

    Each operator is given `load(name)` in place of a parameter. What autograd saves for backward goes to a file.
    """
    with contextlib.closing(Shelf(folder)) as activations:
        stream = _Stream(parameters, load, activations)
        with stream, torch.autograd.graph.saved_tensors_hooks(stream.pack, lambda unpack: unpack()):
            yield


class _Stream(TorchDispatchMode):
    """It works below autograd, so gradients still reach the parameters, and on CUDA's backward thread as well."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], load: Callable[[str], Tensor], activations: Shelf):
        super().__init__()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._load, self._activations = load, activations
        self._loaded: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._real, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _real(self, tensor: Tensor) -> Tensor:
        if (name := self._names.get(id(tensor))) is None:
            return tensor
        weight = self._load(name)
        self._loaded[weight.untyped_storage()] = name
        return weight

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """A function that gives the tensor again, and that does not hold on to any large one."""
        if id(tensor) in self._names:
            return partial(self._load, self._names[id(tensor)])
        tensor = tensor.detach()
        if tensor.layout != torch.strided or not tensor.numel():
            return lambda: tensor
        shape, strides, offset, device = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.device
        if (name := self._loaded.get(tensor.untyped_storage())) is not None:
            return lambda: self._load(name).as_strided(shape, strides, offset)  # a view, such as `weight.T`
        if tensor.untyped_storage().nbytes() < _SHELVED_BYTES:
            return lambda: tensor
        # With its gaps, since attention's backward kernels expect the strides that their forward saw.
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        key = len(self._activations)
        self._activations.put(key, tensor.as_strided((span,), (1,)))
        return lambda: self._activations.get(key).to(device).as_strided(shape, strides)
