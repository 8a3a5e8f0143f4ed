"""Tell a real difference between two trials of the start-up check from rounding."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from colo.comm.collectives import Group

_FLOOR = 2e-5  # the absolute tolerance of "matches"
_SAMPLE = 1024  # elements of each gradient that are compared
# Rounding leaves about this much of the whole gradient's norm in a weight whose own gradient is truly zero.
_NOISE = 1e-5


class Limits(NamedTuple):
    """Relative differences that are not rounding. Most that are found are far larger."""

    loss: float
    tensor: float
    # A buffer's is tighter. One that advances with each call, as a power iteration does, may barely move at first.
    state: float


FP32_LIMITS = Limits(loss=1e-4, tensor=1e-3, state=1e-5)
NARROW_LIMITS = Limits(loss=1e-2, tensor=5e-2, state=5e-2)


def sample_of(gradient: Tensor | None, size: int) -> Tensor:
    """Evenly spaced elements of a gradient shard that has ``size`` of them, on the CPU. None counts as zeros."""
    stride = size // _SAMPLE | 1  # odd, so that the sample does not stay in one column
    if gradient is None:
        return torch.zeros(len(range(0, size, stride)))
    return gradient.reshape(-1)[::stride].to("cpu", copy=True)


def relative_difference(distance: float, size: float, limit: float) -> float:
    """``distance / size``, or 0 if that is within rounding or says nothing, as after an overflow."""
    if math.isfinite(distance + size) and distance > limit * size + _FLOOR:
        return distance / max(size, distance)
    return 0.0


def gradient_difference(found: list[Tensor], wanted: list[Tensor], limits: Limits) -> float:
    """Collective: the relative difference between two gradients, each given as one sample for each weight."""
    norms = _norms(list(zip(found, wanted, strict=True)))
    whole_distance, whole_size = norms.norm(dim=0).tolist()
    largest = relative_difference(whole_distance, whole_size, limits.tensor)
    if limits is FP32_LIMITS:
        # A small term of the loss, such as a router's, shows only in the few weights that it reaches.
        for distance, size in norms.tolist():
            if distance > _NOISE * whole_size:
                largest = max(largest, relative_difference(distance, size, limits.tensor))
    return largest


def state_differences(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], limits: Limits) -> dict[str, float]:
    """Collective: by name, the relative difference of each tensor that differs."""
    pairs = {}
    for name, tensor in wanted.items():
        if name in found:
            # A buffer that follows the batch's shape is a cache, and counts as equal.
            is_cache = found[name].shape != tensor.shape
            pairs[name] = (tensor if is_cache else found[name]), tensor
    differences = {}
    for name, (distance, size) in zip(pairs, _norms(list(pairs.values())).tolist(), strict=True):
        if difference := relative_difference(distance, size, limits.state):
            differences[name] = difference
    return differences


def _norms(pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Collective. [pairs, 2]: the distance within each pair and the norm of its second, the largest on any rank."""
    if not pairs:
        return torch.zeros(0, 2)
    norms = []
    for found, wanted in pairs:
        if found.dtype is torch.bool:
            distance = (found != wanted).sum().sqrt()
            size = wanted.sum().sqrt()
        else:
            # Equal infinities, as in a mask, are no difference.
            distance = (found - wanted).where(found != wanted, 0).abs().float().norm()
            size = wanted.abs().float().nan_to_num(posinf=0).norm()
        norms.append(torch.stack([distance, size]).cpu())
    return Group.world().maximum(torch.stack(norms))
