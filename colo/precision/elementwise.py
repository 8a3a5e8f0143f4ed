"""Find out whether an optimizer gives the same result when it sees the weights in pieces.

SGD and Adam do. A subclass need not: LARS and LAMB scale by each weight's norm, and some count steps in their group.
So any optimizer but torch's own is tried on small tensors, whole and in pieces. There are three ways to be in pieces:

| The optimizer is given           | If that changes its result                           |
|----------------------------------|------------------------------------------------------|
| Shards of each weight            | Each weight is gathered on an owner rank             |
| A few weights in each call       | It is called once a step                             |
| Only some of the model's weights | It cannot be used with sharded weights or a pipeline |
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
_WEIGHT_BY_WEIGHT = (optim.Adafactor, optim.Muon)  # these need each weight whole, and nothing of the others

# The trial: a few steps on a few weights, each of which has this size in every dim.
_STEPS = 3
_MOST_WEIGHTS = 32
_SIZE = 4
_ROUNDING = 1e-4  # of the distance that the weights move


class Elementwise:
    """The verdict on one optimizer: whether it updates each element without looking at the others.

    ``probe`` is an optimizer that the factory has made, after a step. ``shapes`` are those of the trained weights.
    ``is_known`` says that the caller vouches for it.
    """

    def __init__(
        self,
        factory: OptimizerFactory,
        probe: optim.Optimizer,
        shapes: Mapping[str, tuple[int, ...]],
        is_known: bool = False,
    ) -> None:
        self._name = type(probe).__name__
        self.within_weights = True  # whether a weight may be updated in shards
        self.across_weights = True  # whether the weights may be updated a few at a time
        self._divided_error = 0.0  # the relative error of the update, when each rank's optimizer has some weights only
        self._refusal: str | None = None  # why it cannot be divided, if that is to be refused and not warned of

        has_hooks = compat.has_step_hooks(probe)
        is_declared = getattr(probe, "elementwise", False)  # by the author of the optimizer
        if is_known or is_declared or (type(probe) in _ELEMENTWISE and not has_hooks):
            return
        if type(probe) in _WEIGHT_BY_WEIGHT and not has_hooks:
            self.within_weights = False
        elif isinstance(probe, _ELEMENTWISE):
            trial = _OptimizerTrial(factory, shapes)
            self.within_weights = trial.error_in_shards() <= _ROUNDING
            self.across_weights = trial.error_one_weight_at_a_time() <= _ROUNDING
            self._divided_error = trial.error_with_some_weights()
        else:
            # Small tensors cannot clear an optimizer of another family, which may work in blocks of any size, or do
            # something else in every tenth call.
            self.within_weights = self.across_weights = False
            self._refusal = _why_not_divisible(factory, probe, shapes)

    @property
    def may_be_divided(self) -> bool:
        """Whether different ranks may update different weights."""
        return self._refusal is None and self._divided_error <= _ROUNDING

    def differences(self, is_divided: bool) -> list[str]:
        """The warnings for a layout in which no rank has all the weights. An optimizer of another family is refused."""
        if self.may_be_divided or not is_divided:
            return []
        cure = "Use parallel=ddp or auto, with no pipeline"
        if self._refusal:
            raise ColoError(
                f"{self._name} {self._refusal}, and here each rank would give it only some of the weights. {cure}, or "
                "set its attribute elementwise = True if it updates each element on its own."
            )
        return [
            f"This run differs from one device: {self._name} looks at all weights together, and here each rank gives "
            f"it only some. On small tensors that changes its update by {self._divided_error:.1%}. {cure}."
        ]


def _why_not_divisible(
    factory: OptimizerFactory, probe: optim.Optimizer, shapes: Mapping[str, tuple[int, ...]]
) -> str | None:
    """The rest of a sentence about an unknown optimizer, or None if it treats each weight on its own."""
    has_own_format = type(probe).state_dict is not optim.Optimizer.state_dict
    if has_own_format and not any(probe.state.values()):
        return "keeps its state outside optimizer.state, where a checkpoint cannot divide it"
    try:
        trial = _OptimizerTrial(factory, shapes)
        error = trial.error_with_some_weights()
    except (RuntimeError, ValueError, IndexError, AssertionError) as failure:
        return f"fails when it is tried on some small weights ({failure})"
    if not error <= _ROUNDING or trial.groups_differ:
        return "updates each weight by what it sees of the others, or by random draws"
    return None


class _OptimizerTrial:
    """Trains small stand-ins for the weights on random gradients, whole and in pieces, and compares the results."""

    def __init__(self, factory: OptimizerFactory, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._factory = factory
        # The names and the numbers of dims are the real ones, since a factory may form its groups by them.
        self._shapes = {name: (_SIZE,) * len(shape) for name, shape in shapes.items()}
        self._names = list(shapes)[:_MOST_WEIGHTS]
        self._start = self._draw(seed=0)
        self._group_numbers: list[dict[str, float]] = []  # after the latest training
        self._whole = self._train(slice(None), calls=[self._names])
        self._whole_group_numbers = self._group_numbers
        self.groups_differ = False  # see `error_with_some_weights`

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

    def error_with_some_weights(self) -> float:
        """When only every other weight gets gradients, as on an owner or a stage.

        An optimizer that finds its own rate, such as Prodigy, may not have changed that yet. The sums that it keeps in
        its groups already show that it looks at all weights, and set `groups_differ`.
        """
        some = self._names[::2]
        trained = self._train(slice(None), calls=[some])
        for numbers, whole_numbers in zip(self._group_numbers, self._whole_group_numbers, strict=True):
            if numbers and numbers != whole_numbers:
                self.groups_differ = True
        return self._relative_error({name: trained[name] for name in some})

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

        stepped = {weights[name] for names in calls for name in names}
        self._group_numbers = []
        for group in optimizer.param_groups:
            self._group_numbers.append(_numbers_in(group) if stepped.intersection(group["params"]) else {})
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


def _numbers_in(group: Mapping[str, object]) -> dict[str, float]:
    numbers = {}
    for key, value in group.items():
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1):
            numbers[key] = float(value)
    return numbers


def _copy_of_rows(tensor: Tensor, rows: slice) -> Tensor:
    if tensor.ndim == 0:
        return tensor.clone()
    return tensor[rows].clone()
