"""Reductions in a form whose results add up over the ranks that split their input."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor


def share_of_mean(x: Tensor, dims: list[int], keepdim: bool, count: int) -> Tensor:
    """This rank's term of a mean of ``count`` elements, of which x has some."""
    return x.sum(dims, keepdim) / count


def cross_entropy(logits: Tensor, labels: Tensor, ignored: int, smoothing: float) -> Tensor:
    """The summed loss of logits [..., classes] and labels [...], computed in fp32."""
    rows = logits.flatten(0, -2).float()
    return F.cross_entropy(rows, labels.flatten(), ignore_index=ignored, reduction="sum", label_smoothing=smoothing)
