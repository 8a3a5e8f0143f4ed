"""The op hook through which a model's own code gets its weights from the `Fetcher`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colo import compat
from colo.kernels.products import grouped_product
from colo.parallel.weights.changes import refusal_of_change_in_forward
from colo.parallel.weights.collectives import ManagedWeight
from colo.parallel.weights.fetcher import Fetcher
from colo.tensor import ColoParameter, Operation, OpHook
from colo.tensor.hooks import replace_tensors, tensors_in

# Autocast narrows the operands of these.
_PRODUCTS = frozenset().union(
    ("linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    (f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
)
_GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")
_TRANSPOSES = ("T", "mT", "t", "transpose", "permute")


class FetchOnUse(OpHook):
    """To the model, every weight looks whole, fp32 and on the device."""

    def __init__(self, weights: dict[int, ManagedWeight], fetcher: Fetcher) -> None:
        """``weights`` are keyed by the id of their parameter."""
        self._weights, self._fetcher = weights, fetcher
        self._lent: list[tuple[ManagedWeight, Tensor, int]] = []
        self._gives_whole = False

    def begin(self, gives_whole: bool) -> None:
        """``gives_whole`` where the model's own forward runs on weights that were laid out for a graph."""
        self._lent.clear()
        self._gives_whole = gives_whole

    def execute(self, operation: Operation) -> Any:
        if any(id(parameter) not in self._weights for parameter in operation.parameters):
            return operation.run()
        if operation.function is torch.autograd.grad:
            self._fetcher.require_own_backward()
        name = operation.name
        if not operation.reads_values:
            if name in ("requires_grad", "is_leaf", "grad", "grad_fn"):
                return operation.run()
            return operation.run(lambda parameter: self._fetcher.blank(self._weights[id(parameter)], self._gives_whole))
        if name in ("__set__", "requires_grad_", "register_hook"):
            raise refusal_of_change_in_forward(self._weights[id(operation.parameters[0])].name)
        operation, multiplies = _with_plain_views(operation)
        if not self._gives_whole and (result := self._shortcut(operation)) is not None:
            return result
        if name == "data":
            # Unlike `.data`, this shares the version counter, so a later change in place is seen.
            operation = Operation(Tensor.detach, operation.args, {}, operation.parameters)
        earlier = len(self._lent)
        result = operation.run(lambda parameter: self._lend(parameter, multiplies or name in _TRANSPOSES))
        if operation.name != "detach":
            self.check_unchanged(earlier)
        if name in _TRANSPOSES and result.dtype is not torch.float32:
            return result.as_subclass(_NarrowView)
        return result

    def fetch_ahead(self, parameter: Tensor) -> Tensor:
        """A plain tensor for code that hooks cannot follow, such as a compiled block."""
        return self._fetcher.fetch(self._weights[id(parameter)], for_product=True)

    def check_unchanged(self, start: int = 0) -> None:
        while len(self._lent) > start:
            weight, tensor, version = self._lent.pop()
            is_only_copy = weight.spec.mesh.size == 1 and compat.same_storage(tensor, weight.store.value)
            if compat.version_of(tensor) != version and not is_only_copy:
                raise refusal_of_change_in_forward(weight.name)

    def _lend(self, parameter: Tensor, for_product: bool) -> Tensor:
        weight = self._weights[id(parameter)]
        tensor = self._fetcher.fetch_whole(weight) if self._gives_whole else self._fetcher.fetch(weight, for_product)
        self._lent.append((weight, tensor, compat.version_of(tensor)))
        return tensor

    def _shortcut(self, operation: Operation) -> Tensor | None:
        """Linear layers and look-ups, for which the fetcher has a leaner backward."""
        function, args, kwargs = operation.function, operation.args, operation.kwargs
        if function is F.linear and not kwargs:
            return self._project(args[0], args[1], args[2] if len(args) > 2 else None, transposed=False)
        if function is torch.addmm and not kwargs and len(args) == 3:
            return self._project(args[1], args[2], args[0], transposed=True)
        plain = kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq")
        if function is F.embedding and len(args) == 2 and plain and isinstance(args[1], ColoParameter):
            return self._fetcher.look_up(args[0], self._weights[id(args[1])], kwargs.get("padding_idx"))
        return None

    def _project(self, x: Tensor, matrix: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
        if isinstance(x, ColoParameter) or not isinstance(matrix, ColoParameter) or matrix.ndim != 2:
            return None
        if bias is not None and bias.ndim != 1:
            return None
        if isinstance(bias, ColoParameter):
            bias = self._fetcher.fetch(self._weights[id(bias)])
        return self._fetcher.project(x, self._weights[id(matrix)], bias, transposed)


class _NarrowView(Tensor):
    """A 16-bit weight, transposed. It looks fp32 as the weight does, but is widened only if more than multiplied."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = Operation(function, tuple(args), kwargs or {}, ())
        if operation.name == "dtype":
            return torch.float32
        with compat.subclasses_disabled():
            if not operation.reads_values:
                return operation.run()
            operation, _ = _with_plain_views(operation)
        # With subclasses enabled again, since a weight may be among the other arguments.
        return operation.run()


def _with_plain_views(operation: Operation) -> tuple[Operation, bool]:
    """The operation without any `_NarrowView`, and whether it is a product that autocast's dtype is right for."""
    function, args, kwargs = operation.function, operation.args, operation.kwargs
    tensors = list(tensors_in((args, kwargs)))
    autocasts = torch.is_autocast_enabled(tensors[0].device.type) or torch.is_autocast_enabled("cuda")
    multiplies = autocasts and operation.name in _PRODUCTS and "out" not in kwargs
    if autocasts and operation.name in _GROUPED_PRODUCTS and len(tensors) == 3 and not kwargs.get("out_dtype"):
        function, args, kwargs, multiplies = _grouped(function), tuple(tensors), {}, True
    views = {id(tensor): tensor.as_subclass(Tensor) for tensor in tensors if isinstance(tensor, _NarrowView)}
    if views:
        stand_ins = {key: view if multiplies else view.float() for key, view in views.items()}
        args, kwargs = replace_tensors(args, stand_ins), replace_tensors(kwargs, stand_ins)
    return Operation(function, args, kwargs, operation.parameters), multiplies


def _grouped(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, weight, offsets: grouped_product(x, weight, offsets, otherwise=function)
