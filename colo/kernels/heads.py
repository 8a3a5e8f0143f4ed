"""Which heads a GPU's fused attention kernels take."""

from __future__ import annotations

import torch
from torch import Tensor

FLASH_HEAD_WIDTH = 256  # the widest head that the flash kernel takes


@torch.compiler.assume_constant_result
def has_flash() -> bool:
    """It needs an Ampere GPU or a later one."""
    return torch.cuda.get_device_capability()[0] >= 8


def for_each_head(grouped: Tensor, heads: int) -> Tensor:
    """[..., groups, length, width] to [..., heads, length, width]."""
    *rows, groups, length, width = grouped.shape
    return grouped.unsqueeze(-3).expand(*rows, groups, heads // groups, length, width).flatten(-4, -3)
