"""Find out what an optimizer needs before there are any weights, by running it on tiny stand-ins."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from colo.errors import ColoError
from colo.kernels import update_muon
from colo.optim.muon import MuonWithAdamW, as_matrices
from colo.planner.cost.optimizer import OptimizerNeeds
from colo.precision.elementwise import Elementwise
from colo.precision.update import OptimizerFactory


class OptimizerProbe:
    """The user's optimizer after one step on weights of one element each, since only a step creates its state."""

    def __init__(self, factory: OptimizerFactory, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """``shapes`` are those of the trained weights."""
        self._shapes = shapes
        self._weights = {name: torch.zeros([1] * len(shape), requires_grad=True) for name, shape in shapes.items()}
        self._optimizer = factory(list(self._weights.items()))
        kind = type(self._optimizer).__name__
        if not isinstance(self._optimizer, torch.optim.Optimizer):
            raise ColoError(f"The optimizer factory must return a torch.optim.Optimizer, not a {kind}.")
        for weight in self._weights.values():
            weight.grad = torch.zeros_like(weight)
        try:
            self._optimizer.step()
        except (TypeError, RuntimeError) as error:
            raise ColoError(
                f"{kind}.step() fails on dense gradients with no closure, which is how colo calls it: {error}"
            ) from error
        # Muon's matrices have an updater of their own, and all that is left to the optimizer is AdamW.
        is_muon = isinstance(self._optimizer, MuonWithAdamW)
        self.verdict = Elementwise(factory, self._optimizer, shapes, is_known=is_muon)

    @property
    def state_tensors(self) -> int:
        """How many tensors of a weight's size the optimizer keeps for each weight: 2 for Adam, 0 for plain SGD."""
        most = 0
        for state in self._optimizer.state.values():
            if isinstance(state, dict):  # an optimizer may also keep a number there, under a name
                most = max(most, sum(isinstance(value, Tensor) and key != "step" for key, value in state.items()))
        return most

    def needs(self, averages: bool) -> OptimizerNeeds:
        matrix_flops = {}
        largest_matrix = 0
        if isinstance(self._optimizer, MuonWithAdamW):
            names = {weight: name for name, weight in self._weights.items()}
            for group in self._optimizer.param_groups:
                if not group["muon"]:
                    continue
                for weight in group["params"]:
                    count, rows, columns = as_matrices(group, self._shapes[names[weight]])
                    matrix_flops[names[weight]] = update_muon.flops(count, rows, columns, group["ns_steps"])
                    largest_matrix = max(largest_matrix, rows * columns)
        return OptimizerNeeds(
            takes_a_few_weights=self.verdict.across_weights,
            needs_whole_weights=not self.verdict.within_weights,
            averages=averages,
            matrix_flops=matrix_flops,
            matrix_elements=sum(math.prod(self._shapes[name]) for name in matrix_flops),
            largest_matrix=largest_matrix,
        )
