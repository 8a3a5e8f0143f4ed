"""Run the kernels of `colo.kernels.layers_triton` on CPU tensors, through Triton's interpreter."""

import functools
import importlib.util
import os
from unittest import mock

import numpy as np
import torch

import colo.kernels


def source_of(name, interpreted):
    """A fresh copy of a module of kernels. Triton decides how a kernel runs when its module is loaded."""
    importlib.import_module("triton")
    spec = importlib.util.find_spec(f"colo.kernels.{name}")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(interpreted))):
        spec.loader.exec_module(module)
    return module


@functools.cache
def _layers():
    module = source_of("layers_triton", interpreted=True)
    module.range = _range
    return module


@functools.cache
def _interpreted(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _range(*bounds):
    """Triton 3.6's interpreter cannot loop up to one of a kernel's arguments under NumPy 2.4."""
    return range(*(bound if isinstance(bound, int) else bound.handle.data.item() for bound in bounds))


def interpret(launch, reads, writes):
    """The interpreter rounds to bf16 by cutting bits off, so it is given fp32 copies, and torch does the rounding."""
    from triton import JITFunction

    wide_writes = [_widened(tensor) for tensor in writes]
    with (
        mock.patch.object(colo.kernels, "layers_triton", _layers(), create=True),
        # Triton's own functions, such as tl.sum, were loaded for a GPU.
        mock.patch.object(
            JITFunction, "__call__", lambda self, *args, **kwargs: _interpreted(self.fn)(*args, **kwargs)
        ),
        np.errstate(all="ignore"),  # of the places in a tile that are outside the matrix
    ):
        launch([_widened(tensor) for tensor in reads], wide_writes)
    for tensor, wide in zip(writes, wide_writes, strict=True):
        if wide is not tensor:
            tensor.copy_(wide)


def _widened(tensor):
    """With the same strides, which the kernel has been told."""
    if tensor is None or tensor.dtype is not torch.bfloat16:
        return tensor
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).float().as_strided(tensor.shape, tensor.stride())
