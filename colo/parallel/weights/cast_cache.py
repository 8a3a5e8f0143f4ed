"""One 16-bit copy of an activation for all the linear layers that read it, such as the query, key and value."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from colo import compat
from colo.comm import pool


class _Cast(NamedTuple):
    source: weakref.ref[Tensor]
    version: int
    copy: Tensor


class CastCache:
    """Remembers the latest cast, for as long as its source lives and does not change."""

    def __init__(self) -> None:
        self.enabled = True
        self._latest: _Cast | None = None

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """``tensor`` in ``dtype``, outside autograd."""
        if tensor.dtype is dtype:
            return tensor.detach()
        if not self.enabled:
            return pool.copy(tensor.detach(), dtype)
        version = compat.version_of(tensor)
        latest = self._latest
        if latest and latest.source() is tensor and latest.version == version and latest.copy.dtype is dtype:
            return latest.copy
        self._latest = latest = None  # frees the old copy before the new one is made
        copy = pool.copy(tensor.detach(), dtype)
        self._latest = _Cast(weakref.ref(tensor, self._forget), version, copy)
        return copy

    def _forget(self, source: weakref.ref[Tensor]) -> None:
        if self._latest and self._latest.source is source:
            self._latest = None
