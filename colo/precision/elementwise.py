"""Find out whether an optimizer gives the same result when it sees the weights in pieces.

SGD and Adam do. A subclass need not: LARS and LAMB scale by each weight's norm, and some count steps in their group.
So any optimizer but torch's own is tried on small tensors, whole and in pieces.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, optim

from colo import compat
from colo.errors import ColoError
from colo.precision.update import OptimizerFactory

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_STEPS = 3
_MOST_WEIGHTS = 32
_ROUNDING = 1e-4  # of the distance that the weights move


class Elementwise:
    """``probe`` is an optimizer that the factory has made. ``shapes`` are those of the trained weights."""

    def __init__(
        self, factory: OptimizerFactory, probe: optim.Optimizer, shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._factory, self._name = factory, type(probe).__name__
        self._shapes = {name: (4,) * len(shape) for name, shape in shapes.items()}
        is_stock = type(probe) in _ELEMENTWISE and not compat.has_step_hooks(probe)
        # Small tensors cannot clear an optimizer of another family, which may work in blocks of any size.
        self._is_unknown = not isinstance(probe, _ELEMENTWISE)
        # The relative error of the update, when it is made in shards and when it is made a few weights at a time.
        self._shard_error = self._apart_error = 0.0
        if is_stock or getattr(probe, "elementwise", False):
            self._is_unknown = False
        elif self._is_unknown:
            self._shard_error = self._apart_error = math.inf
        else:
            self._measure()

    @property
    def within_weights(self) -> bool:
        return self._shard_error <= _ROUNDING

    @property
    def across_weights(self) -> bool:
        return self._apart_error <= _ROUNDING

    def differences(self, sharded: bool, apart: bool) -> list[str]:
        """Refuses, or warns of, a layout whose weights are ``sharded``, or are kept ``apart`` by stages or offload."""
        error = max(self._shard_error if sharded else 0.0, self._apart_error if apart else 0.0)
        if error <= _ROUNDING:
            return []
        cure = "Use parallel=ddp or auto, with no offload or pipeline"
        if self._is_unknown:
            raise ColoError(
                f"{self._name} may look at whole tensors, and here it would see them in pieces. {cure}, or set its "
                "attribute elementwise = True if it updates each element on its own."
            )
        return [
            f"This run differs from one device: {self._name} looks at whole tensors, and here it sees them in pieces. "
            f"On small tensors that changes its update by {error:.1%}. {cure}."
        ]

    def _measure(self) -> None:
        start = self._draw(0)
        whole = self._train(slice(None), one_at_a_time=False)
        halves = [self._train(half, one_at_a_time=False) for half in (slice(0, 2), slice(2, 4))]
        joined = {name: torch.cat([half[name] for half in halves]) for name in whole if whole[name].ndim}
        self._shard_error = _relative_error(joined, whole, start)
        self._apart_error = _relative_error(self._train(slice(None), one_at_a_time=True), whole, start)

    def _draw(self, seed: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return {name: torch.randn(shape, generator=generator) for name, shape in self._shapes.items()}

    def _train(self, rows: slice, one_at_a_time: bool) -> dict[str, Tensor]:
        def cut(tensor: Tensor) -> Tensor:
            return tensor[rows].clone() if tensor.ndim else tensor

        weights = {name: cut(weight).requires_grad_() for name, weight in self._draw(0).items()}
        optimizer = self._factory(list(weights.items()))
        for group in optimizer.param_groups:
            group["lr"] = 0.1  # the real rate may be too small to show anything, or start at 0
        names = list(weights)[:_MOST_WEIGHTS]
        for step in range(1, _STEPS + 1):
            gradients = self._draw(step)
            for together in [[name] for name in names] if one_at_a_time else [names]:
                for name in together:
                    weights[name].grad = cut(gradients[name])
                optimizer.step()
                optimizer.zero_grad()
        return {name: weights[name].detach() for name in names}


def _relative_error(found: dict[str, Tensor], wanted: dict[str, Tensor], start: dict[str, Tensor]) -> float:
    error = sum((found[name] - wanted[name]).square().sum().item() for name in found)
    moved = sum((wanted[name] - start[name]).square().sum().item() for name in found)
    return math.sqrt(error / moved) if moved else 0.0
