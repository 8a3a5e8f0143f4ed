"""Which kernel scaled_dot_product_attention takes on CUDA, by the rules of torch's sdp_utils.cpp.

Where releases differ, the stricter rule is kept: the efficient kernel takes no grouped heads, and cuDNN no head wider
than 128.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.pretend_cuda import gpu
from benchmarks.pretend_cuda.backend import ATEN

aten = torch.ops.aten


def install() -> None:
    # The operator is a composite, so it is replaced above autograd, and the kernel that it picks is differentiated.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        ATEN.impl("scaled_dot_product_attention", _attend, key)


@dataclass
class _Problem:
    q: Tensor  # (rows, heads, length, width), as are k and v
    k: Tensor
    v: Tensor
    mask: Tensor | None
    dropout: float
    causal: bool
    grouped: bool

    def kernel(self, major: int) -> str:
        if not self._suits_a_fused_kernel():
            return "math"
        half = self.q.dtype is torch.float16 or (self.q.dtype is torch.bfloat16 and major >= 8)
        switches = torch.backends.cuda
        cudnn = half and major >= 8 and switches.cudnn_sdp_enabled() and self._suits_cudnn()
        if cudnn and major in (9, 10):
            return "cudnn"
        if half and major >= 8 and switches.flash_sdp_enabled() and self._suits_flash():
            return "flash"
        if (half or self.q.dtype is torch.float32) and switches.mem_efficient_sdp_enabled() and self._suits_efficient():
            return "efficient"
        # On other GPUs cuDNN comes after the math kernel.
        return "cudnn" if cudnn and not switches.math_sdp_enabled() else "math"

    def _suits_a_fused_kernel(self) -> bool:
        q, k, v = self.q, self.k, self.v
        if any(tensor.ndim != 4 or tensor.stride(-1) != 1 or not tensor.shape[2] for tensor in (q, k, v)):
            return False
        if self.mask is not None and self.mask.stride(-1) != 1:
            return False
        heads_fit = q.shape[1] % k.shape[1] == 0 if self.grouped else q.shape[1] == k.shape[1]
        return q.shape[0] == k.shape[0] == v.shape[0] and k.shape[1] == v.shape[1] and heads_fit

    def _suits_cudnn(self) -> bool:
        if self.mask is not None and (self.mask.requires_grad or self.mask.ndim not in (2, 4)):
            return False
        widths_fit = all(width <= 128 and width % 8 == 0 for width in (self.q.shape[3], self.v.shape[3]))
        repeatable = torch.are_deterministic_algorithms_enabled()
        return widths_fit and self.k.shape[2] > 1 and (16 * self.dropout).is_integer() and not repeatable

    def _suits_flash(self) -> bool:
        square = self.q.shape[2] == self.k.shape[2]
        return self.mask is None and self.q.shape[3] == self.v.shape[3] <= 256 and (square or not self.causal)

    def _suits_efficient(self) -> bool:
        aligned = all(tensor.shape[3] * tensor.itemsize % 16 == 0 for tensor in (self.q, self.v))
        return aligned and self.q.shape[1] == self.k.shape[1]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not q.dtype == k.dtype == v.dtype or (mask is not None and mask.dtype not in (torch.bool, torch.float, q.dtype)):
        dtypes = [tensor.dtype for tensor in (q, k, v, mask) if tensor is not None]
        raise RuntimeError(f"The dtypes of attention's query, key, value and mask do not go together: {dtypes}.")
    with gpu.current().simulating():
        kernel = _Problem(q, k, v, mask, dropout, causal, enable_gqa).kernel(gpu.current().capability[0])
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, q.new_full((), -math.inf))
    if kernel == "cudnn":
        return aten._scaled_dot_product_cudnn_attention(q, k, v, mask, True, dropout, causal, scale=scale)[0]
    if kernel == "flash":
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal, scale=scale)[0]
    if kernel == "efficient":
        bias = None if mask is None else _aligned(mask).expand(*q.shape[:3], k.shape[2])
        return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, dropout, causal, scale=scale)[0]
    if not torch.backends.cuda.math_sdp_enabled():
        raise RuntimeError("No available kernel. No fused attention takes these inputs, and the math kernel is off.")
    return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)[
        0
    ]


def _aligned(mask: Tensor) -> Tensor:
    """The efficient kernel needs each row of the mask to start at a multiple of 8 elements."""
    if all(stride % 8 == 0 for stride in mask.stride()[:-1]):
        return mask
    length = mask.shape[-1]
    return F.pad(mask, (0, 8 - length % 8))[..., :length]
