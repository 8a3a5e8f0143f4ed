"""Answer a model's questions about its masks and positions on the host, so that they do not wait for the GPU.

Models ask such things as ``if attention_mask.all():`` before their first layer. The answer follows from the batch and
from ``arange``, which the host has too. So each integer tensor made from those alone keeps a recipe, and reading one
runs its recipe on the CPU. Any other tensor is read from the device as usual.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from colo import compat
from colo.tensor.hooks import replace_tensors, tensors_in
from colo.tensor.modules import wrap_forward

# These bring a value to the host.
_READS = frozenset(("__bool__", "__int__", "__index__", "item", "tolist"))
# On integers, these give the same result on every device.
_EXACT = frozenset().union(
    ("arange", "to", "bool", "int", "long", "clone", "contiguous", "detach", "cat", "stack", "masked_fill", "where"),
    ("__getitem__", "unsqueeze", "squeeze", "expand", "view", "reshape", "flatten", "transpose"),
    ("add", "sub", "mul", "__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__", "diff", "cumsum"),
    ("eq", "ne", "lt", "le", "gt", "ge", "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
    ("__and__", "__or__", "__invert__", "all", "any", "sum", "max", "min"),
)


class _HostRecipe(NamedTuple):
    make: Callable[[], Tensor]
    version: int  # of the tensor on the device, when the recipe gave its value


class HostValues(TorchFunctionMode):
    """A context manager for one forward pass. ``inputs`` pairs each tensor of the batch with its original."""

    def __init__(self, inputs: Iterable[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._recipes: Any = WeakIdKeyDictionary()
        for uploaded, original in inputs:
            if original.is_cpu:
                self._remember(uploaded, original.detach)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name in _READS and (make := self._maker_of(args[0])):
            return function(make())
        result = function(*args, **kwargs)
        if name in _EXACT and "out" not in kwargs:
            self._remember_call(result, function, args, kwargs)
        return result

    def _remember_call(self, result: Any, function: Any, args: Any, kwargs: Any) -> None:
        """Give the result a recipe, if every tensor that it was made from has one."""
        makers = {}  # by the id of each argument
        for tensor in tensors_in((args, kwargs)):
            make = self._maker_of(tensor)
            if make is None or tensor is result:
                return
            makers[id(tensor)] = make
        # The recipe holds no tensor of the device's, only a placeholder for each.
        placeholders = {key: torch.empty(0) for key in makers}
        by_placeholder = {id(placeholders[key]): make for key, make in makers.items()}
        arguments = replace_tensors((args, kwargs), placeholders)
        self._remember(result, functools.partial(_run_on_host, function, arguments, by_placeholder))

    def _remember(self, tensor: Any, make: Callable[[], Tensor]) -> None:
        if type(tensor) is Tensor and tensor.is_cuda and not (tensor.is_floating_point() or tensor.is_complex()):
            self._recipes[tensor] = _HostRecipe(functools.cache(make), compat.version_of(tensor))

    def _maker_of(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        """What gives the tensor's value on the host. None if it has no recipe, or has changed in place since."""
        recipe = self._recipes.get(tensor)
        if recipe and recipe.version == compat.version_of(tensor):
            return recipe.make
        return None


def _run_on_host(function: Any, arguments: Any, makers: dict[int, Callable[[], Tensor]]) -> Tensor:
    """Repeat a call with the host's value for each placeholder, and the CPU for each device that it names."""
    args, kwargs = replace_tensors(arguments, {key: make() for key, make in makers.items()})
    args = list(args)
    for position, item in enumerate(args):
        if isinstance(item, str | torch.device):
            args[position] = "cpu"
    if "device" in kwargs:
        kwargs = {**kwargs, "device": "cpu"}
    return function(*args, **kwargs).cpu()


def exempt(block: nn.Module) -> None:
    """Run this block outside `HostValues`. Most operators are in blocks, and a compiler must not see the mode."""

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with compat.mode_suspended(HostValues):
            return forward(*args, **kwargs)

    wrap_forward(block, run)
