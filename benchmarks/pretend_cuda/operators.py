"""What CUDA's operators do that the CPU's do not: which refuse host tensors, which wait, and how often they launch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.pretend_cuda import kernels
from benchmarks.pretend_cuda.memory import Block, map_tensors, move_to, on_device, tensor_on, tensors_in

_INDEXING = ("index", "_index_put_impl_")
# CUDA's multi_tensor_apply starts a new kernel after so many chunks, or so many tensors, by the number of lists.
_CHUNK_ELEMENTS, _CHUNKS_A_LAUNCH, _TENSORS_A_LAUNCH = 65536, 320, (110, 64, 48, 36, 30)
_MULTI_TENSOR = ("_foreach_", "_fused_adam", "_fused_sgd", "_amp_foreach_")


class Call:
    """One call of an operator that has a kernel on the device."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.name: str = operator._opname
        self.tensors = tensors_in(*args, *kwargs.values())

    def written(self) -> list[Tensor]:
        """The arguments that the operator changes."""
        found = []
        for position, name in _written_arguments(self.operator):
            found += tensors_in(self.args[position] if position < len(self.args) else self.kwargs.get(name))
        return found

    def require_one_device(self) -> None:
        """CUDA takes a host tensor only as a scalar of an elementwise operator, or as an index."""
        strays = [tensor for tensor in self.tensors if not on_device(tensor)]
        if not strays:
            return
        allowed = []
        if self.name in _INDEXING and on_device(self.args[0]):
            allowed = tensors_in(self.args[1])
        if _takes_host_scalars(self.operator):
            written = {id(tensor) for tensor in self.written()}
            allowed += [tensor for tensor in strays if tensor.ndim == 0 and id(tensor) not in written]
        for tensor in strays:
            if not any(tensor is other for other in allowed):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self.operator} got one on cuda:0 and one of "
                    f"shape {tuple(tensor.shape)} on {tensor.device}."
                )

    def reads_values(self) -> bool:
        """Whether the host needs values from the device, to return them or to size the result."""
        if self.name in _INDEXING:
            return any(index.dtype is torch.bool for index in tensors_in(self.args[1])) and not self._is_masked_fill()
        if self.name == "repeat_interleave":
            return self.kwargs.get("output_size") is None
        return _depends_on_values(self.operator)

    def waits(self, capability: tuple[int, int]) -> bool:
        if self.name in _INDEXING and not all(on_device(index) for index in tensors_in(self.args[1])):
            return True  # the indices are copied to the device, and that copy blocks
        if self.name == "_grouped_mm":
            # Only bf16 on Hopper and Blackwell has a grouped kernel. Otherwise the host reads the offsets and loops.
            return self.args[0].dtype is not torch.bfloat16 or capability[0] not in (9, 10)
        return self.reads_values()

    def launches(self) -> int:
        if self.name == "_local_scalar_dense" or (self.tensors and not any(t.numel() for t in self.tensors)):
            return 0
        if not self.name.startswith(_MULTI_TENSOR):
            return 1
        lists = self._tensor_lists()
        chunks = sum(math.ceil(tensor.numel() / _CHUNK_ELEMENTS) for tensor in lists[0])
        most_tensors = _TENSORS_A_LAUNCH[min(len(lists), len(_TENSORS_A_LAUNCH)) - 1]
        return max(math.ceil(chunks / _CHUNKS_A_LAUNCH), math.ceil(len(lists[0]) / most_tensors))

    def falls_back_to_a_loop(self) -> bool:
        """A _foreach_ operator is fused only for dense device tensors that match in dtype, sizes and strides."""
        if not self.name.startswith("_foreach_"):
            return False
        lists = self._tensor_lists()
        for tensors in lists:
            # Only a copy may convert, and then from one dtype to one other.
            dtype = (tensors if self.name == "_foreach_copy_" else lists[0])[0].dtype
            for tensor, first in zip(tensors, lists[0], strict=True):
                if not on_device(tensor) or tensor.dtype is not dtype or tensor.shape != first.shape:
                    return True
                both_contiguous = tensor.is_contiguous() and first.is_contiguous()
                if not both_contiguous and (tensor.stride() != first.stride() or not _is_dense(tensor)):
                    return True
        return False

    def on_stand_ins(self, stand_in: Callable[[Tensor], Tensor]) -> Any:
        """The results for the CPU or meta tensors that ``stand_in`` gives in place of the arguments."""
        args, kwargs = map_tensors(stand_in, (list(self.args), self.kwargs))
        # The dispatcher unwraps a number that stood for a tensor, and only a few operators take it back as it is.
        for position in _strict_tensor_arguments(self.operator):
            if isinstance(args[position], int | float):
                dtype = torch.result_type(tensors_in(args)[0], args[position])
                args[position] = torch.tensor(args[position], dtype=dtype)
        return kernels.for_host(self.operator)(*args, **kwargs)

    def compute(self, stand_in: Callable[[Tensor], Tensor], adopt: Callable[[Tensor], Block]) -> Any:
        """As `on_stand_ins`, with the results on the device. ``adopt`` gives the block for each new one."""
        given: dict[int, tuple[Tensor, Tensor]] = {}

        def substitute(tensor: Tensor) -> Tensor:
            view = stand_in(tensor) if on_device(tensor) else tensor
            given[id(view)] = view, tensor
            return view

        def restore(result: Tensor) -> Tensor:
            if id(result) not in given:
                return tensor_on(adopt(result), result)
            tensor = given[id(result)][1]
            if tensor.shape != result.shape:  # an out= argument was resized
                move_to(tensor, adopt(result), result)
            return tensor

        return map_tensors(restore, self.on_stand_ins(substitute))

    def _tensor_lists(self) -> list[list[Tensor]]:
        return [arg for arg in self.args if isinstance(arg, list) and arg and isinstance(arg[0], Tensor)]

    def _is_masked_fill(self) -> bool:
        """``x[mask] = number`` needs no count of the mask."""
        if self.name == "index" or len(tensors_in(self.args[1])) != 1:
            return False
        # On CUDA the number stays on the host. torch puts it on any other device, so a device scalar passes too.
        return self.args[2].ndim == 0


def _is_dense(tensor: Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [(at, argument.name) for at, argument in arguments if argument.alias_info and argument.alias_info.is_write]


@functools.cache
def _strict_tensor_arguments(operator: Any) -> list[int]:
    if torch._C._should_allow_numbers_as_tensors(operator._opname):
        return []
    arguments = enumerate(operator._schema.arguments)
    return [at for at, argument in arguments if str(argument.type) == "Tensor" and not argument.kwarg_only]


@functools.cache
def _depends_on_values(operator: Any) -> bool:
    return torch.Tag.dynamic_output_shape in operator.tags or torch.Tag.data_dependent_output in operator.tags


@functools.cache
def _takes_host_scalars(operator: Any) -> bool:
    name = operator._opname.rstrip("_")
    others = (
        "fill",
        "masked_fill",
        "index_fill",
        "_index_put_impl",
        "floor_divide",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
    )
    return torch.Tag.pointwise in operator.tags or name in others or name.startswith("_foreach_")
