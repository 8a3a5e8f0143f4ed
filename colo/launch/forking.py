"""Keeping this process fit to be forked, and cheap to fork. Importing this module imports no torch."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import os
from collections.abc import Iterator

_CUDA_DRIVER = "libcuda.so.1"
_CUDA_ERROR_NOT_INITIALIZED = 3


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Surrounds large imports, to keep them quick and keep them from starting CUDA.

    They make millions of objects and no garbage, so the garbage collector is off meanwhile.
    """
    # Libraries ask `torch.cuda.is_available()` as they load. By default that starts CUDA, which a fork breaks.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    gc.disable()
    try:
        yield
    finally:
        freeze_until_exit()
        gc.enable()


def freeze_until_exit() -> None:
    """Hide all present objects from the garbage collector, whose visits waste time and unshare a fork's pages."""
    gc.freeze()
    # Frozen objects would outlive the interpreter, and extensions such as Triton's report each one as a leak.
    atexit.unregister(gc.unfreeze)
    atexit.register(gc.unfreeze)


def cuda_has_started() -> bool:
    """Whether any library has initialised CUDA in this process. torch knows only of its own use, so ask the driver."""
    try:
        driver = ctypes.CDLL(_CUDA_DRIVER, mode=os.RTLD_NOLOAD)
    except OSError:
        return False  # nothing has even loaded the driver
    device_count = ctypes.c_int()
    return driver.cuDeviceGetCount(ctypes.byref(device_count)) != _CUDA_ERROR_NOT_INITIALIZED
