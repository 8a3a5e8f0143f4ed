"""A GPU that is not there, for the dry run and for the tests' stand-in.

It is a real PyTorch backend, written in Python on the PrivateUse1 dispatch key, that answers to the name "cuda". So
autograd, views and composite operators are torch's own, backward runs on a device thread, and what reaches a `Gpu` is
what would reach CUDA's kernels. A subclass of `Gpu` decides what to do with it: count it, or compute and check it.
"""

from __future__ import annotations

import functools
import warnings

from benchmarks.pretend_cuda import attention, autocast, backend, collectives, gpu, runtime
from benchmarks.pretend_cuda.gpu import Gpu

__all__ = ["Gpu", "plug_in"]


def plug_in(device: Gpu) -> None:
    """Make ``device`` this process's GPU, in place of any earlier one.

    torch cannot forget a backend, so the process keeps a GPU for good. The first call must precede its first backward.
    """
    gpu.set_current(device)
    _patch_torch()


@functools.cache
def _patch_torch() -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        backend.install()
    attention.install()
    autocast.install()
    runtime.install()
    collectives.install()
