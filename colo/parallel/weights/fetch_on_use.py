"""The op hook through which a model's own code gets its weights from the `Fetcher`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colo import compat
from colo.kernels.products import grouped_product
from colo.parallel.weights import layers
from colo.parallel.weights.changes import refusal_of_change_in_forward
from colo.parallel.weights.fetcher import Fetcher
from colo.parallel.weights.managed_weight import ManagedWeight
from colo.tensor import ColoParameter, Operation, OpHook
from colo.tensor.hooks import replace_tensors, tensors_in

# Autocast casts the operands of these to 16 bits.
_PRODUCTS = frozenset().union(
    ("linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    ("target_log_probs", "summed_divergence"),
)
_GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")
_TRANSPOSES = ("T", "mT", "t", "transpose", "permute")
_AUTOGRAD_PROPERTIES = ("requires_grad", "is_leaf", "grad", "grad_fn")
_CHANGES_TO_PARAMETER = ("__set__", "requires_grad_", "register_hook")


class _Fetched(NamedTuple):
    """A copy that the model was given, and its version then."""

    weight: ManagedWeight
    tensor: Tensor
    version: int


class FetchOnUse(OpHook):
    """Runs each operator that has a parameter among its arguments, with the fetched weight in the parameter's place.

    To the model, every weight so looks whole, fp32 and on the device.
    """

    def __init__(self, weights: dict[int, ManagedWeight], fetcher: Fetcher) -> None:
        """``weights`` are keyed by the id of their parameter."""
        self._weights = weights
        self._fetcher = fetcher
        self._unchecked: list[_Fetched] = []
        self._gives_whole = False

    def begin_step(self, gives_whole: bool) -> None:
        """``gives_whole`` where the model's own forward runs on weights that were laid out for a graph."""
        self._unchecked.clear()
        self._gives_whole = gives_whole

    def execute(self, operation: Operation) -> Any:
        if any(id(parameter) not in self._weights for parameter in operation.parameters):
            return operation.run()  # another engine's weights
        if operation.function is torch.autograd.grad:
            self._fetcher.refuse_autograd_in_forward()
        if not operation.reads_values:
            return self._run_without_values(operation)
        name = operation.name
        if name in _CHANGES_TO_PARAMETER:
            raise refusal_of_change_in_forward(self._weight_of(operation.parameters[0]).name)

        operation, is_product = _with_plain_views(operation)
        if not self._gives_whole and (result := self._run_as_layer(operation)) is not None:
            return result
        return self._run_on_fetched(operation, name, is_product)

    def fetch_ahead(self, parameter: Tensor) -> Tensor:
        """A plain tensor for code that hooks cannot follow, such as a compiled block."""
        return self._fetcher.fetch(self._weight_of(parameter), for_product=True)

    def check_unchanged(self, start: int = 0) -> None:
        """Refuse a change in place to a fetched copy, from the ``start``-th on. It would never reach the weight."""
        while len(self._unchecked) > start:
            weight, tensor, version = self._unchecked.pop()
            is_the_weight_itself = weight.spec.mesh.size == 1 and compat.same_storage(tensor, weight.store.value)
            if compat.version_of(tensor) != version and not is_the_weight_itself:
                raise refusal_of_change_in_forward(weight.name)

    def _weight_of(self, parameter: Tensor) -> ManagedWeight:
        return self._weights[id(parameter)]

    def _run_without_values(self, operation: Operation) -> Any:
        """A question such as ``weight.shape`` or ``weight.dtype`` gathers nothing."""
        if operation.name in _AUTOGRAD_PROPERTIES:
            return operation.run()
        return operation.run(lambda parameter: self._fetcher.placeholder(self._weight_of(parameter), self._gives_whole))

    def _run_as_layer(self, operation: Operation) -> Tensor | None:
        """The result of a linear layer or an embedding, for which `layers` has a leaner backward. Else None."""
        args, kwargs = operation.args, operation.kwargs
        if operation.function is F.linear and not kwargs:
            bias = args[2] if len(args) > 2 else None
            return self._run_linear(args[0], args[1], bias, transposed=False)
        if operation.function is torch.addmm and not kwargs and len(args) == 3:
            bias, x, matrix = args
            return self._run_linear(x, matrix, bias, transposed=True)
        if operation.function is F.embedding and len(args) == 2:
            ids, table = args
            only_looks_up = kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq")
            if only_looks_up and isinstance(table, ColoParameter):
                return layers.embedding(self._fetcher, ids, self._weight_of(table), kwargs.get("padding_idx"))
        return None

    def _run_linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
        if isinstance(x, ColoParameter) or not isinstance(matrix, ColoParameter) or matrix.ndim != 2:
            return None
        if bias is not None and bias.ndim != 1:
            return None
        if isinstance(bias, ColoParameter):
            bias = self._fetcher.fetch(self._weight_of(bias))
        return layers.linear(self._fetcher, x, self._weight_of(matrix), bias, transposed)

    def _run_on_fetched(self, operation: Operation, name: str, is_product: bool) -> Any:
        """Any other operator. ``name`` is that of the function which the model called."""
        if name == "data":
            # Unlike `.data`, this shares the version counter, so a later change in place is seen.
            operation = Operation(Tensor.detach, operation.args, {}, operation.parameters)
        is_transpose = name in _TRANSPOSES
        earlier = len(self._unchecked)
        result = operation.run(lambda parameter: self._fetch(parameter, for_product=is_product or is_transpose))
        if operation.name != "detach":  # what is detached may be changed later, and is checked when forward ends
            self.check_unchanged(earlier)
        if is_transpose and result.dtype is not torch.float32:
            return result.as_subclass(_NarrowView)
        return result

    def _fetch(self, parameter: Tensor, for_product: bool) -> Tensor:
        weight = self._weight_of(parameter)
        tensor = self._fetcher.fetch_whole(weight) if self._gives_whole else self._fetcher.fetch(weight, for_product)
        self._unchecked.append(_Fetched(weight, tensor, compat.version_of(tensor)))
        return tensor


class _NarrowView(Tensor):
    """A 16-bit weight, transposed. It looks fp32 as the weight does, but is cast only if more than multiplied.

    ``x @ weight.T`` would otherwise cast the weight to fp32, only for autocast to cast it back.
    """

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
    is_product = autocasts and operation.name in _PRODUCTS and "out" not in kwargs
    if autocasts and operation.name in _GROUPED_PRODUCTS and len(tensors) == 3 and not kwargs.get("out_dtype"):
        function = _in_autocast_dtype(function)
        args, kwargs = tuple(tensors), {}
        is_product = True

    stand_ins = {}
    for tensor in tensors:
        if isinstance(tensor, _NarrowView) and id(tensor) not in stand_ins:
            plain = tensor.as_subclass(Tensor)
            stand_ins[id(tensor)] = plain if is_product else plain.float()
    if stand_ins:
        args, kwargs = replace_tensors((args, kwargs), stand_ins)
    return Operation(function, args, kwargs, operation.parameters), is_product


def _in_autocast_dtype(grouped_mm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Autocast does not know the product of a mixture of experts."""
    return lambda x, weight, offsets: grouped_product(x, weight, offsets, otherwise=grouped_mm)
