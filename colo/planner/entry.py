"""What the planner knows of a model's weights and buffers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Entry:
    """One weight or buffer, however many modules hold it."""

    name: str  # a reparameterization's tensors are "<weight>.<part>"
    paths: tuple[str, ...]  # every place in the module tree that holds it
    shape: tuple[int, ...]
    trainable: bool = False
    matrix: bool = False  # whether it is an operand of products: used in 16 bits under bf16, and split under `tp`
    in_frozen_model: bool = False  # such as a teacher, which is neither saved nor stored exactly

    def is_exact(self, exact_frozen: bool) -> bool:
        """Whether it keeps all 32 bits under a 16-bit precision, given whether the model's own frozen weights do."""
        return self.trainable or (exact_frozen and not self.in_frozen_model)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Entries(Protocol):
    """All of a model's entries, by name. The `Inventory` in `colo.parallel.weights` is the one that lists them."""

    weights: dict[str, Entry]
    buffers: dict[str, Entry]
