"""What the runner asks of whoever holds the weights."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor


class WeightRuntime(Protocol):
    """Gathers weights for the passes of a step, and reduces their gradients. `colo.parallel` has the two kinds."""

    def running(self, training: bool, lowered: bool) -> AbstractContextManager[Any]:
        """Around all passes of a step, which are a plan's graphs if ``lowered``, and else the model's own forward.

        When it ends, every `Weight.grad` is reduced over the mesh.
        """

    def forward_pass(self) -> AbstractContextManager[Any]:
        """Around one forward pass."""

    def forwards_done(self) -> None:
        """No more forward passes follow in this step, so gradients that are complete can be reduced."""

    def backward(
        self, outputs: list[Tensor], grads: list[Tensor], deferred: list[Callable[[], None]] | None = None
    ) -> None:
        """One backward pass. Products for weight gradients may be appended to ``deferred`` to be called later."""
