"""Registers the device with torch's dispatcher, and sorts its operators into views, allocations, copies and kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from benchmarks.pretend_cuda import gpu, memory
from benchmarks.pretend_cuda.memory import CPU_KERNEL, block_of, on_device
from benchmarks.pretend_cuda.operators import Call

aten = torch.ops.aten
# Registrations last as long as their library.
ATEN = torch.library.Library("aten", "IMPL")
EVERY_NAMESPACE = torch.library.Library("_", "IMPL")

_COMPOSITE_KEYS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd")
# Kernels on CUDA that are composites on the CPU, besides the _foreach_ operators.
_CUDA_KERNELS = (
    *("_fused_rms_norm", "_grouped_mm", "convolution", "convolution_backward"),
    *("_chunk_cat", "_chunk_cat.out", "split_with_sizes_copy.out"),
)
_ONLY_METADATA = ("set_", "_unsafe_view", "is_set_to")
# The driver takes this much from pageable memory at once. With more, the host waits for the stream to reach the copy.
_STAGED_BYTES = 64 * 1024


def install() -> None:
    _setup_privateuseone_for_python_backend(memory.NAME)
    EVERY_NAMESPACE.fallback(_simulated(_dispatch), "PrivateUse1")
    own = {
        aten.empty.memory_format: functools.partial(_empty, aten.empty.memory_format),
        aten.empty_strided.default: functools.partial(_empty, aten.empty_strided.default),
        aten.resize_.default: _resize,
        aten.copy_.default: _copy,
        aten._to_copy.default: _to_copy,
    }
    for operator, kernel in own.items():
        ATEN.impl(operator, _simulated(kernel), "PrivateUse1")
    # Every factory that is given device="cuda" ends in one of these two.
    for operator in (aten.empty.memory_format, aten.empty_strided.default):
        ATEN.impl(operator, _simulated(own[operator]), "CUDA")
    # The dispatcher prefers a composite to the fallback, and would split what is one kernel on CUDA into several.
    for name in _kernels_with_a_composite():
        if (operator := operator_named(name)) not in own:
            ATEN.impl(operator, _simulated(functools.partial(_dispatch, operator)), "PrivateUse1")
    for operator in (aten.to.device, aten.to.dtype_layout):
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            ATEN.impl(operator, functools.partial(_to, operator), key)


def operator_named(name: str) -> Any:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def translate(value: Any) -> Any:
    """The pretend device in place of a CUDA device or its name, and any other value as it is."""
    if isinstance(value, torch.device):
        return memory.device() if value.type == "cuda" else value
    return memory.device() if isinstance(value, str) and value.startswith("cuda") else value


def _kernels_with_a_composite() -> set[str]:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    on_cpu = set(registered("CPU"))
    names = {f"aten::{name}" for name in _CUDA_KERNELS}
    for key in _COMPOSITE_KEYS:
        for name in registered(key):
            is_foreach = name.startswith("aten::_foreach_") and not name.endswith("out")
            if is_foreach or (name in on_cpu and name.startswith("aten::")):
                names.add(name)
    return names


def _simulated(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        # A real kernel is out of reach of __torch_function__.
        with gpu.current().simulating(), torch._C.DisableTorchFunction():
            return kernel(*args, **kwargs)

    return run


def _dispatch(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if operator.is_view or operator._opname in _ONLY_METADATA:
        return operator.redispatch(CPU_KERNEL, *args, **kwargs)
    if kwargs.get("device") is not None:
        return _create(operator, args, kwargs)
    call, device = Call(operator, args, kwargs), gpu.current()
    if call.falls_back_to_a_loop():
        return operator.redispatch(CPU_KERNEL, *args, **kwargs)
    call.require_one_device()
    results = device.run(call)
    if call.waits(device.capability):
        device.wait(str(operator), device.stream.clock)
    return results


def _create(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The few factories, such as tril_indices, that have a kernel of their own."""
    values = operator(*args, **{**kwargs, "device": "cpu"})
    tensor = torch.empty_like(values, device=memory.device())
    gpu.current().copy(tensor, values)
    return tensor


def _empty(operator: Any, *args: Any, **kwargs: Any) -> Tensor:
    like = operator(*args, **{**kwargs, "device": "meta"})
    return memory.tensor_on(gpu.current().allocate(like), like)


def _resize(tensor: Tensor, shape: list[int], **options: Any) -> Tensor:
    like = torch.empty(shape, dtype=tensor.dtype, device="meta", **options)
    if like.nbytes + tensor.storage_offset() * tensor.itemsize <= block_of(tensor).nbytes:
        return aten.resize_.default.redispatch(CPU_KERNEL, tensor, shape, **options)
    if tensor.numel():
        raise NotImplementedError("The pretend GPU cannot enlarge a tensor that has elements.")
    memory.move_to(tensor, gpu.current().allocate(like), like)
    return tensor


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not target.numel() or target.is_meta:
        return target
    if not isinstance(source, Tensor):  # the dispatcher unwraps a Python number
        return target.fill_(source)
    device = gpu.current()
    device.copy(target, source)
    if on_device(target) and on_device(source):
        return target
    host, direction = (source, "from") if on_device(target) else (target, "to")
    if not non_blocking:
        device.wait(f"a blocking copy {direction} the host", device.stream.clock)
    elif not (memory.is_pinned(host) and host.is_contiguous()) and (host is target or host.nbytes > _STAGED_BYTES):
        device.wait(f"a copy {direction} host memory that is not pinned and contiguous", device.stream.clock)
    return target


def _to_copy(source: Tensor, **options: Any) -> Tensor:
    target = options["device"] = translate(options.get("device"))
    if target is not None and target.type == "cpu" and options.get("non_blocking"):
        pinned = memory.pin(torch.empty(source.shape, dtype=options.get("dtype") or source.dtype))
        return pinned.copy_(source, non_blocking=True)
    return aten._to_copy.default.redispatch(CPU_KERNEL, source, **options)


def _to(operator: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Moving a device tensor to "cuda" must not copy it."""
    args, kwargs = tuple(map(translate, args)), {key: translate(value) for key, value in kwargs.items()}
    with torch._C.DisableTorchFunction():
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
