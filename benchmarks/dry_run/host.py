"""Offload keeps weights and optimizer state on the host, which a dry run has neither the memory nor the time for."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.pretend_cuda import gpu
from benchmarks.pretend_cuda.memory import map_tensors, on_device
from benchmarks.pretend_cuda.operators import Call

_LARGE_BYTES = 1 << 20


class SkipLargeHostWork(TorchDispatchMode):
    """Operators on large host tensors give only shapes. The system finds no memory for pages that nobody writes."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with gpu.current().simulating(), torch._C.DisableTorchFunction():
            call = Call(operator, args, kwargs or {})
            skipped = any(map(_is_large, call.tensors)) and not any(map(on_device, call.tensors))
            if operator.is_view or call.name == "set_" or call.reads_values() or not skipped:
                return operator(*args, **call.kwargs)
            if call.kwargs.get("device") not in (None, torch.device("cpu")):
                return operator(*args, **call.kwargs)
            if written := call.written():
                return written[0] if operator._schema.returns else None
            if "device" in call.kwargs:
                call.kwargs["device"] = torch.device("meta")
            meta_args, meta_kwargs = map_tensors(lambda tensor: tensor.to("meta"), (args, call.kwargs))
            return map_tensors(_unwritten, operator(*meta_args, **meta_kwargs))


def _is_large(tensor: Tensor) -> bool:
    holds_ids = tensor.dtype in (torch.int64, torch.bool)
    return tensor.is_cpu and not holds_ids and tensor.untyped_storage().nbytes() >= _LARGE_BYTES


def _unwritten(like: Tensor) -> Tensor:
    tensor = torch.empty_like(like, device="cpu")
    return tensor if _is_large(tensor) else tensor.zero_()
