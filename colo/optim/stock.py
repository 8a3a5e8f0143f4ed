"""An optimizer class, such as one of `torch.optim`, as a factory: what `optim._target_=<class>` builds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from colo.errors import ColoError
from colo.optim.groups import GroupedFactory


@dataclass(frozen=True)
class OptimizerClass(GroupedFactory):
    """Makes `kind(param_groups, **arguments)`."""

    kind: type[torch.optim.Optimizer]
    arguments: Mapping[str, Any]
    decay_vectors: bool = True
    groups: Sequence[Mapping[str, Any]] = ()

    def __post_init__(self) -> None:
        self._check_groups()

    def _make(self, param_groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        name = self.kind.__name__
        try:
            optimizer = self.kind(param_groups, **self.arguments)  # type: ignore[arg-type]
        except (ValueError, TypeError, RuntimeError) as error:
            cure = "Change its keys under optim"
            if self.kind is torch.optim.Muon:
                cure = "optim=muon gives it the hidden matrices, and the other weights to AdamW"
            raise ColoError(f"{name} cannot be made for this model: {str(error).rstrip('.')}. {cure}.") from None
        for number, group in enumerate(self.groups):
            for key in ("lr", "weight_decay"):
                # torch keeps any key that a group is given, whether or not the optimizer reads it.
                if key in group and key not in optimizer.defaults:
                    raise ColoError(f"optim.groups[{number}].{key} is set, but {name} has no {key}. Drop it.")
        return optimizer
