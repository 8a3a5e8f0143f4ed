"""What a step and an evaluation return, and how the ranks agree on which figures they add up."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from colo.comm.collectives import Group
from colo.comm.mesh import world_size
from colo.comm.peers import Peers
from colo.engine.programs import Programs
from colo.pipeline.objective import SUM_PREFIX
from colo.tensor.seeds import derive

logger = logging.getLogger(__name__)


class _StepItems(NamedTuple):
    loss: Tensor
    grad_norm: Tensor  # before clipping
    targets: int


class StepResult(_StepItems):
    """What one training step measured. The tensors are scalars on the device, equal on all ranks.

    Reading one waits for a GPU, so a loop should read them only when it logs. It unpacks as ``loss, grad_norm,
    targets``, and ``metrics`` is an attribute only.
    """

    metrics: dict[str, Tensor]  # the scalars that the model returned beside its loss, weighted as that is

    def __new__(
        cls, loss: Tensor, grad_norm: Tensor, targets: int, metrics: dict[str, Tensor] | None = None
    ) -> StepResult:
        result = super().__new__(cls, loss, grad_norm, targets)
        result.metrics = metrics or {}
        return result

    def _replace(self, **changes: Any) -> StepResult:
        return StepResult(**{**self._asdict(), "metrics": self.metrics, **changes})


class EvalResult(NamedTuple):
    """What one batch measured in evaluation mode."""

    loss: float  # the mean over targets
    targets: int
    metrics: dict[str, float]  # sums: the setup's metrics, and each scalar beside the loss times the targets


def evaluation_result(totals: Mapping[str, float], targets: int) -> EvalResult:
    """From an objective's results over all ranks. A metric of the setup's replaces a scalar that has its name."""
    scalars = {}
    sums = {}
    for name, total in totals.items():
        if name.startswith(SUM_PREFIX):
            sums[name.removeprefix(SUM_PREFIX)] = total
        elif name != "loss":
            scalars[name] = total * targets
    return EvalResult(totals["loss"], targets, scalars | sums)


class ResultNames:
    """Gives all ranks one list of names for the results of the latest passes, since they add those up in one message.

    A graph has its names, which every stage knows. A model's own forward may return other names on each rank.
    """

    def __init__(self, programs: Programs | None) -> None:
        self._programs = programs
        self._in_training: list[str] | None = None  # as agreed in the first step
        self._left_out: set[str] = set()

    def in_evaluation(self, totals: Mapping[str, Tensor]) -> list[str]:
        """Collective."""
        return self._known(totals) or _union_over_ranks(list(totals))

    def beside_loss(self, totals: Mapping[str, Tensor]) -> list[str]:
        """For a training step. Only the first is collective, so that no later one has a message more."""
        names = self._known(totals)
        if not names:
            if self._in_training is None:
                self._in_training = _union_over_ranks(list(totals))
            names = self._in_training
            for name in totals.keys() - names - self._left_out:
                self._left_out.add(name)
                logger.warning(
                    "The model returns %s beside its loss, but did not in the first step, so it is not reported. "
                    "Return it in every step, as 0 where it does not apply.",
                    name,
                )
        return [name for name in names if name != "loss"]

    def _known(self, totals: Mapping[str, Tensor]) -> list[str]:
        """The names, where no message is needed to learn them."""
        if world_size() == 1:
            return list(totals)
        return self._programs.output_names if self._programs else []


def _union_over_ranks(names: list[str]) -> list[str]:
    """Collective, on the host. The names themselves travel only if the ranks have different ones."""
    if not Group.world().differs(torch.tensor(derive(names))):
        return names
    union: dict[str, None] = {}  # a set that keeps its order
    for of_rank in Peers().gather(names):
        union.update(dict.fromkeys(of_rank))
    return list(union)
