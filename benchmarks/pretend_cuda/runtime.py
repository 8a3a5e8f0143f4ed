"""What Python sees of the device: the torch.cuda module, and tensors that say that they are on cuda:0."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.cuda.nccl
import torch.utils._device
from torch import Tensor

from benchmarks.pretend_cuda import gpu, memory
from benchmarks.pretend_cuda.backend import translate
from benchmarks.pretend_cuda.memory import CUDA
from benchmarks.pretend_cuda.streams import Event, Stream
from colo.kernels import triton_launch, update

_GPUS_A_HOST = 8
_H100 = {
    "total_memory": 79 * 2**30,
    "multi_processor_count": 132,
    "clock_rate": 1_980_000,  # kHz
    "memory_clock_rate": 2_619_000,
    "memory_bus_width": 5120,
}
_FACTORIES = ("empty", "zeros", "ones", "full", "empty_like", "zeros_like", "empty_strided", "tensor", "as_tensor")


def install() -> None:
    _patch_tensors()
    _patch_storages()
    _patch_cuda_module()
    _patch_triton_launch()
    # Inductor would write kernels for a GPU.
    torch.compiler.set_stance("force_eager")


def _patch_tensors() -> None:
    def reported_device(tensor: Tensor) -> torch.device:
        with torch._C.DisableTorchFunction():
            device = memory.true_device(tensor)
        return CUDA if device == memory.device() else device

    def record_stream(tensor: Tensor, stream: Stream) -> None:
        with torch._C.DisableTorchFunction():
            gpu.current().record_stream(memory.block_of(tensor), stream)

    def pin_memory(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            raise RuntimeError(f"Only CPU tensors can be pinned, and this one is on {tensor.device}.")
        return tensor if memory.is_pinned(tensor) else memory.pin(tensor.clone())

    def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
        return tensor.to(CUDA, non_blocking=non_blocking)

    replacements = {
        "device": property(reported_device),
        "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
        "to": _translating(Tensor.to),
        "new_tensor": _translating(Tensor.new_tensor),
        "cuda": cuda,
        "record_stream": record_stream,
        "pin_memory": pin_memory,
        "is_pinned": memory.is_pinned,
    }
    for name, replacement in replacements.items():
        setattr(Tensor, name, replacement)
    # `with torch.device(...)` knows factories by identity. Its list is cached, and must hold the originals.
    torch.utils._device._device_constructors()
    for name in _FACTORIES:
        setattr(torch, name, _translating(getattr(torch, name)))


def _translating(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keeps from C++ the two requests that it would take to the CUDA driver: a device's index, and pinned memory."""

    @functools.wraps(function)
    def call(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        if "device" in kwargs:
            kwargs["device"] = translate(kwargs["device"])
        result = function(*map(translate, args), **kwargs)
        return memory.pin(result) if pin_memory else result

    return call


def _patch_storages() -> None:
    """FSDP2 frees a gathered weight by resizing its storage to nothing, and later resizes it back."""
    kind: Any = torch.UntypedStorage
    true_resize, true_nbytes = kind.resize_, kind.nbytes

    def resize_(storage: Any, nbytes: int) -> Any:
        if not hasattr(storage, "block"):
            return true_resize(storage, nbytes)
        storage.block.resize(nbytes)
        return storage

    def nbytes(storage: Any) -> int:
        return storage.block.nbytes if hasattr(storage, "block") else true_nbytes(storage)

    kind.resize_, kind.nbytes, kind.size = resize_, nbytes, nbytes


class _Generators:
    def __getitem__(self, index: int) -> torch.Generator:
        return gpu.current().generator


class _Cudart:
    """Each call returns a cudaError, as the real ones do."""

    cudaError = SimpleNamespace(success=0)
    _ALREADY_REGISTERED, _NOT_REGISTERED = 712, 713

    def cudaHostRegister(self, address: int, nbytes: int, flags: int) -> int:
        for start, length in memory.registered.items():
            if start < address + nbytes and address < start + length:
                return self._ALREADY_REGISTERED
        memory.registered[address] = nbytes
        return 0

    def cudaHostUnregister(self, address: int) -> int:
        return self._NOT_REGISTERED if memory.registered.pop(address, None) is None else 0


class _OnDevice(nullcontext):  # type: ignore[type-arg]
    """`torch.cuda.device`. Each rank has the one GPU, cuda:0."""


def _patch_cuda_module() -> None:
    def properties(device: Any = None) -> SimpleNamespace:
        major, minor = gpu.current().capability
        name = f"Pretend GPU sm_{major}{minor}"
        return SimpleNamespace(name=name, major=major, minor=minor, **_H100)

    def set_stream(stream: Stream) -> None:
        gpu.current().stream = stream

    def reset_peak(device: Any = None) -> None:
        gpu.current().peak_bytes = gpu.current().live_bytes

    replacements = {
        "_lazy_init": lambda: None,
        "init": lambda: None,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: max(_GPUS_A_HOST, int(os.environ.get("LOCAL_WORLD_SIZE", "1"))),
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "device": _OnDevice,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties().name,
        "get_device_capability": lambda device=None: gpu.current().capability,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or properties().major >= 8,
        "Stream": Stream,
        "Event": Event,
        "stream": lambda stream: stream or nullcontext(),
        "set_stream": set_stream,
        "current_stream": lambda device=None: gpu.current().stream,
        "default_stream": lambda device=None: gpu.current().default_stream,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: gpu.current().wait("torch.cuda.synchronize", None),
        "default_generators": _Generators(),
        "manual_seed": lambda seed: gpu.current().generator.manual_seed(seed),
        "manual_seed_all": lambda seed: gpu.current().generator.manual_seed(seed),
        "get_rng_state": lambda device=None: gpu.current().generator.get_state(),
        "set_rng_state": lambda state, device=None: gpu.current().generator.set_state(state),
        "memory_allocated": lambda device=None: gpu.current().live_bytes,
        "max_memory_allocated": lambda device=None: gpu.current().peak_bytes,
        "reset_peak_memory_stats": reset_peak,
        "empty_cache": lambda: None,
        "cudart": _Cudart,
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch.cuda.nccl.version = lambda: (2, 28, 0)  # torch logs it when a collective fails
    # Parts of torch ask the accelerator's own module, whatever their tensors say.
    for name in ("get_rng_state", "set_rng_state", "device", "current_stream", "synchronize"):
        setattr(getattr(torch, memory.NAME), name, replacements[name])


def _patch_triton_launch() -> None:
    """Triton talks to the driver and not to torch, so the two functions that launch colo's kernels are replaced."""
    true_launch, true_layer_launch = update.launch, triton_launch.launch

    def launch(*args: Any, **kwargs: Any) -> Any:
        with gpu.current().simulating():
            return gpu.current().run_triton(true_launch, args, kwargs)

    def layer_launch(name: str, programs: int, tile: Any, reads: Any, writes: Any, *numbers: Any) -> None:
        def launch_on(reads: gpu.Operands, writes: gpu.Operands) -> None:
            true_layer_launch(name, programs, tile, reads, writes, *numbers)

        with gpu.current().simulating(), torch._C.DisableTorchFunction():
            gpu.current().run_layer_kernel(launch_on, reads, writes)

    update.launch, triton_launch.launch = launch, layer_launch
