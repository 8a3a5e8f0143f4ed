"""Optimizer factories: settings that make a `torch.optim.Optimizer` when called with `(name, weight)` pairs.

The optimizer cannot be made earlier, because the tensors that it updates are a rank's shards, which exist only once
the model has been split.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from colo.errors import ColoError
from colo.optim.arguments import require_number


@dataclass(frozen=True)
class AdamW:
    """Makes a fused `torch.optim.AdamW`. `decay_vectors=False` spares biases and normalisation weights."""

    lr: float = 1e-3
    betas: Sequence[float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    decay_vectors: bool = True

    def __post_init__(self) -> None:
        require_number("optim.lr", self.lr)
        require_number("optim.eps", self.eps)
        require_number("optim.weight_decay", self.weight_decay)
        betas = tuple(self.betas) if isinstance(self.betas, Iterable) else ()
        if len(betas) != 2 or not all(map(_is_beta, betas)):
            raise ColoError(f"optim.betas={self.betas} must be two numbers from 0 to below 1, such as [0.9,0.99].")
        # A config gives a list, and torch refuses a beta that is an int.
        object.__setattr__(self, "betas", (float(betas[0]), float(betas[1])))

    def __call__(self, parameters: Iterable[tuple[str, torch.Tensor]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            _parameter_groups(parameters, self.decay_vectors),
            lr=self.lr,
            betas=(self.betas[0], self.betas[1]),
            eps=self.eps,
            weight_decay=self.weight_decay,
            fused=True,
        )


@dataclass(frozen=True)
class SGD:
    """Makes a fused `torch.optim.SGD`. `decay_vectors=False` spares biases and normalisation weights."""

    lr: float = 0.1
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    decay_vectors: bool = True

    def __post_init__(self) -> None:
        require_number("optim.lr", self.lr)
        require_number("optim.momentum", self.momentum)
        require_number("optim.weight_decay", self.weight_decay)
        if self.nesterov and not self.momentum:
            raise ColoError("optim.nesterov=true needs momentum, and optim.momentum is 0. Add optim.momentum=0.9.")

    def __call__(self, parameters: Iterable[tuple[str, torch.Tensor]]) -> torch.optim.Optimizer:
        optimizer = torch.optim.SGD(
            _parameter_groups(parameters, self.decay_vectors),
            lr=self.lr,
            momentum=self.momentum,
            nesterov=self.nesterov,
            weight_decay=self.weight_decay,
            fused=True,
        )
        if self.momentum:
            optimizer.register_step_pre_hook(_create_momentum_buffers)
        return optimizer


def _is_beta(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1


def _create_momentum_buffers(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Give a buffer of zeros to each weight that has a gradient for the first time.

    The fused kernel fails on a weight that gets its first gradient later than the others. Without dampening, a buffer
    of zeros gives the same first step as none.
    """
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def _parameter_groups(parameters: Iterable[tuple[str, torch.Tensor]], decay_vectors: bool) -> list[dict[str, Any]]:
    """One group, or one for the matrices and one without weight decay for the rest."""
    weights = [weight for _, weight in parameters]
    if decay_vectors:
        return [{"params": weights}]
    matrices = [weight for weight in weights if weight.ndim >= 2]
    vectors = [weight for weight in weights if weight.ndim < 2]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
