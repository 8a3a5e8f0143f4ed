"""CUDA's autocast rules. They differ from the CPU's and between releases, so they are read from torch's own header."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.pretend_cuda import gpu, memory
from benchmarks.pretend_cuda.backend import ATEN, EVERY_NAMESPACE, operator_named

_KEY = "AutocastPrivateUse1"
_THIS_LAYER = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def install() -> None:
    if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutocastPrivateUse1):
        EVERY_NAMESPACE.fallback(torch.library.fallthrough_kernel, _KEY)
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    policies = {"LOWER_PRECISION_FP": _narrow, "FP32": _widen, "FP32_SET_OPT_DTYPE": _ask_for_fp32, "PROMOTE": _promote}
    for macro, policy in policies.items():
        (entries,) = re.findall(rf"#define AT_FORALL_{macro}\(_\)(.*)", header)
        for name, overload in re.findall(r"_\((\w+)(?:, *(\w+))?\)", entries):
            operator = operator_named(f"{name}.{overload}")
            ATEN.impl(operator, functools.partial(_autocast, policy, operator), _KEY)

    set_enabled = torch.set_autocast_enabled

    def set_for_both(*args: Any) -> None:
        set_enabled(*args)
        set_enabled(memory.NAME, torch.is_autocast_enabled("cuda"))

    torch.set_autocast_enabled = set_for_both  # type: ignore[assignment]


def _autocast(policy: Callable[..., Arguments], operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_THIS_LAYER), torch._C.DisableTorchFunction():
        with gpu.current().simulating():
            args, kwargs = policy(operator, args, kwargs)
        return operator(*args, **kwargs)


def _is_eligible(value: Any) -> bool:
    return memory.on_device(value) and value.is_floating_point() and value.dtype is not torch.float64


def _cast(dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if _is_eligible(tensor) else tensor

    return memory.map_tensors(cast, (args, kwargs))


def _narrow(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return _cast(torch.get_autocast_dtype("cuda"), args, kwargs)


def _widen(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return _cast(torch.float32, args, kwargs)


def _promote(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    wide = any(_is_eligible(tensor) and tensor.dtype is torch.float32 for tensor in memory.tensors_in(*args))
    return (_widen if wide else _narrow)(operator, args, kwargs)


def _ask_for_fp32(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Reductions and softmax get ``dtype=float32``, unless the caller chose one."""
    chosen = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if chosen or not _is_eligible(args[0]):
        return args, kwargs
    return args, {**kwargs, "dtype": torch.float32}
