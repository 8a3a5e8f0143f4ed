"""An embedding whose table may be split by vocabulary."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from colo import compat


class Window(NamedTuple):
    """This rank's rows of a table that has one for each of ``total`` tokens."""

    start: int
    length: int
    total: int


def embedding(
    weight: Any,
    ids: Tensor,
    padding: int | None,
    window: Window | None = None,
    look_up: Callable[..., Tensor] = F.embedding,
) -> Tensor:
    """The rows [..., features] for ids [...]. With a window, ids outside it give zeros, so the ranks' results add up.

    ``weight`` is whatever ``look_up`` takes: a tensor, or a managed weight for the look-up that fetches it.
    """
    if window is None:
        return look_up(ids, weight, padding)
    # A bad id is outside every rank's window, and would give zeros where one device raises an error.
    compat.assert_on_device(((ids >= 0) & (ids < window.total)).all(), "an id is outside the embedding table")
    local_ids = ids - window.start
    outside = (local_ids < 0) | (local_ids >= window.length)
    local_padding = None
    if padding is not None and 0 <= padding - window.start < window.length:
        local_padding = padding - window.start
    rows = look_up(local_ids.masked_fill(outside, 0), weight, local_padding)
    return rows.masked_fill(outside[..., None], 0.0)
