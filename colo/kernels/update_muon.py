"""Muon's Newton-Schulz iteration, which takes a matrix most of the way to the nearest orthogonal one.

The coefficients, and the rounding of each product to bf16, are those of `torch.optim.Muon`.
"""

import functools

import torch
from torch import Tensor

from colo import compat

DTYPE = torch.bfloat16
_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """[count, rows, columns] in, and the same in bf16 out. Each matrix is treated on its own."""
    x = matrices.to(DTYPE)
    is_tall = x.shape[1] > x.shape[2]
    if is_tall:
        x = x.mT  # which makes the Gram matrix the smaller one
    # The iteration converges for singular values up to 1, and the Frobenius norm bounds them all.
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=_LEAST_NORM)

    # Without bf16 instructions the operands are widened, which is many times faster and rounds alike.
    product_dtype = DTYPE if _multiplies_in_bf16(x.device.type) else torch.float32
    for _ in range(steps):
        x = x.to(product_dtype)
        gram = (x @ x.mT).to(DTYPE).to(product_dtype)
        polynomial = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C).to(DTYPE).to(product_dtype)
        x = torch.baddbmm(x, polynomial, x, beta=_A).to(DTYPE)
    return x.mT if is_tall else x


def flops(count: int, rows: int, columns: int, steps: int) -> int:
    """Of the products in `orthogonalize`."""
    short, long = sorted((rows, columns))
    return count * steps * (4 * short * short * long + 2 * short**3)


@functools.cache
def _multiplies_in_bf16(device_type: str) -> bool:
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return compat.cpu_has_bf16()
