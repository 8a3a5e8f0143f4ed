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

# The trial: a few steps on a few weights, each of which has this size in every dim.
_STEPS = 3
_MOST_WEIGHTS = 32
_SIZE = 4
_ROUNDING = 1e-4  # of the distance that the weights move


class Elementwise:
    """The verdict on one optimizer: whether it updates each element without looking at the others.

    ``probe`` is an optimizer that the factory has made. ``shapes`` are those of the trained weights.
    """

    def __init__(
        self, factory: OptimizerFactory, probe: optim.Optimizer, shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._name = type(probe).__name__
        # The relative error of the update, when it is made in shards and when it is made one weight at a time.
        self._shard_error = 0.0
        self._apart_error = 0.0
        self._is_unknown = False

        is_stock = type(probe) in _ELEMENTWISE and not compat.has_step_hooks(probe)
        is_declared = getattr(probe, "elementwise", False)  # by the author of the optimizer
        if is_stock or is_declared:
            return
        if isinstance(probe, _ELEMENTWISE):
            trial = _OptimizerTrial(factory, shapes)
            self._shard_error = trial.error_in_shards()
            self._apart_error = trial.error_one_weight_at_a_time()
        else:
            # Small tensors cannot clear an optimizer of another family, which may work in blocks of any size.
            self._is_unknown = True
            self._shard_error = math.inf
            self._apart_error = math.inf

    @property
    def within_weights(self) -> bool:
        """Whether a weight may be updated in shards."""
        return self._shard_error <= _ROUNDING

    @property
    def across_weights(self) -> bool:
        """Whether the weights may be updated a few at a time."""
        return self._apart_error <= _ROUNDING

    def differences(self, sharded: bool, apart: bool) -> list[str]:
        """The warnings for a layout whose weights are ``sharded``, or are kept ``apart`` by stages or offload.

        An optimizer that could not be tried is refused instead.
        """
        error = 0.0
        if sharded:
            error = self._shard_error
        if apart:
            error = max(error, self._apart_error)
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


class _OptimizerTrial:
    """Trains small stand-ins for the weights on random gradients, whole and in pieces, and compares the results."""

    def __init__(self, factory: OptimizerFactory, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._factory = factory
        # The names and the numbers of dims are the real ones, since a factory may form its groups by them.
        self._shapes = {name: (_SIZE,) * len(shape) for name, shape in shapes.items()}
        self._names = list(shapes)[:_MOST_WEIGHTS]
        self._start = self._draw(seed=0)
        self._whole = self._train(slice(None), calls=[self._names])

    def error_in_shards(self) -> float:
        upper = self._train(slice(None, _SIZE // 2), calls=[self._names])
        lower = self._train(slice(_SIZE // 2, None), calls=[self._names])
        joined = {}
        for name in self._names:
            if self._shapes[name]:  # a scalar has no shards
                joined[name] = torch.cat([upper[name], lower[name]])
        return self._relative_error(joined)

    def error_one_weight_at_a_time(self) -> float:
        calls = [[name] for name in self._names]
        return self._relative_error(self._train(slice(None), calls))

    def _draw(self, seed: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return {name: torch.randn(shape, generator=generator) for name, shape in self._shapes.items()}

    def _train(self, rows: slice, calls: list[list[str]]) -> dict[str, Tensor]:
        """These rows of each weight after training. ``calls`` has the weights that each call of the optimizer sees."""
        weights = {}
        for name, start in self._start.items():
            weights[name] = _copy_of_rows(start, rows).requires_grad_()
        optimizer = self._factory(list(weights.items()))
        for group in optimizer.param_groups:
            group["lr"] = 0.1  # the real rate may be too small to show anything, or start at 0

        for step in range(1, _STEPS + 1):
            gradients = self._draw(seed=step)
            for names in calls:
                for name in names:
                    weights[name].grad = _copy_of_rows(gradients[name], rows)
                optimizer.step()
                optimizer.zero_grad()
        return {name: weights[name].detach() for name in self._names}

    def _relative_error(self, trained: dict[str, Tensor]) -> float:
        """How far these weights are from the ones that were trained whole, over how far those have moved."""
        squared_error = 0.0
        squared_distance = 0.0
        for name, weight in trained.items():
            squared_error += (weight - self._whole[name]).square().sum().item()
            squared_distance += (self._whole[name] - self._start[name]).square().sum().item()
        if not squared_distance:
            return 0.0
        return math.sqrt(squared_error / squared_distance)


def _copy_of_rows(tensor: Tensor, rows: slice) -> Tensor:
    if tensor.ndim == 0:
        return tensor.clone()
    return tensor[rows].clone()
