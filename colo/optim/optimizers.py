"""Optimizer factories: settings that make a `torch.optim.Optimizer` when called with `(name, weight)` pairs.

The optimizer cannot be made earlier, because the tensors that it updates are a rank's shards, which exist only once
the model has been split.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from colo.errors import ColoError
from colo.optim.arguments import as_betas, require_number
from colo.optim.groups import GroupedFactory


@dataclass(frozen=True)
class AdamW(GroupedFactory):
    """Makes a fused `torch.optim.AdamW`. `decay_vectors=False` spares biases and normalisation weights."""

    lr: float = 1e-3
    betas: Sequence[float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    decay_vectors: bool = True
    groups: Sequence[Mapping[str, Any]] = ()

    def __post_init__(self) -> None:
        require_number("optim.lr", self.lr)
        require_number("optim.eps", self.eps)
        require_number("optim.weight_decay", self.weight_decay)
        object.__setattr__(self, "betas", as_betas(self.betas))
        self._check_groups()

    def _make(self, param_groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            param_groups,
            lr=self.lr,
            betas=(self.betas[0], self.betas[1]),
            eps=self.eps,
            weight_decay=self.weight_decay,
            fused=True,
        )


@dataclass(frozen=True)
class SGD(GroupedFactory):
    """Makes a fused `torch.optim.SGD`. `decay_vectors=False` spares biases and normalisation weights."""

    lr: float = 0.1
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    decay_vectors: bool = True
    groups: Sequence[Mapping[str, Any]] = ()

    def __post_init__(self) -> None:
        require_number("optim.lr", self.lr)
        require_number("optim.momentum", self.momentum)
        require_number("optim.weight_decay", self.weight_decay)
        if self.nesterov and not self.momentum:
            raise ColoError("optim.nesterov=true needs momentum, and optim.momentum is 0. Add optim.momentum=0.9.")
        self._check_groups()

    def _make(self, param_groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        optimizer = torch.optim.SGD(
            param_groups,
            lr=self.lr,
            momentum=self.momentum,
            nesterov=self.nesterov,
            weight_decay=self.weight_decay,
            fused=True,
        )
        if self.momentum:
            optimizer.register_step_pre_hook(_create_momentum_buffers)
        return optimizer


def _create_momentum_buffers(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Give a buffer of zeros to each weight that has a gradient for the first time.

    The fused kernel fails on a weight that gets its first gradient later than the others. Without dampening, a buffer
    of zeros gives the same first step as none.
    """
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
