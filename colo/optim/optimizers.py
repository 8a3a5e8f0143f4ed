"""Optimizer factories, and learning-rate schedules that are pure functions of the step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from colo.errors import ColoError


@dataclass(frozen=True)
class AdamW:
    """Makes a fused `torch.optim.AdamW`. `decay_vectors=False` spares biases and normalisation weights."""

    lr: float = 1e-3
    betas: Sequence[float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    decay_vectors: bool = True

    def __post_init__(self) -> None:
        for name in ("lr", "eps", "weight_decay"):
            _require_number(f"optim.{name}", getattr(self, name))
        betas = tuple(self.betas) if isinstance(self.betas, Iterable) else ()
        if len(betas) != 2 or not all(isinstance(beta, int | float) and 0 <= beta < 1 for beta in betas):
            raise ColoError(f"optim.betas={self.betas} must be two numbers from 0 to below 1, such as [0.9,0.99].")
        object.__setattr__(self, "betas", tuple(float(beta) for beta in betas))

    def __call__(self, parameters: Iterable[tuple[str, torch.Tensor]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            _groups(parameters, self.decay_vectors),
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
        for name in ("lr", "momentum", "weight_decay"):
            _require_number(f"optim.{name}", getattr(self, name))
        if self.nesterov and not self.momentum:
            raise ColoError("optim.nesterov=true needs momentum, and optim.momentum is 0. Add optim.momentum=0.9.")

    def __call__(self, parameters: Iterable[tuple[str, torch.Tensor]]) -> torch.optim.Optimizer:
        optimizer = torch.optim.SGD(
            _groups(parameters, self.decay_vectors),
            lr=self.lr,
            momentum=self.momentum,
            nesterov=self.nesterov,
            weight_decay=self.weight_decay,
            fused=True,
        )
        if self.momentum:
            optimizer.register_step_pre_hook(_start_momentum)
        return optimizer


def _start_momentum(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    # The fused kernel fails on a weight that gets its first gradient later than the others. Without dampening, a
    # buffer of zeros gives the same first step as none.
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def _groups(parameters: Iterable[tuple[str, torch.Tensor]], decay_vectors: bool) -> list[dict[str, Any]]:
    weights = [weight for _, weight in parameters]
    if decay_vectors:
        return [{"params": weights}]
    return [
        {"params": [weight for weight in weights if weight.ndim >= 2]},
        {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0.0},
    ]


@dataclass(frozen=True)
class Schedule(ABC):
    """The factor on `optim.lr` at each step. It has no state, so a checkpoint needs only the step."""

    warmup_steps: int = 0

    def __post_init__(self) -> None:
        _require_number("lr_schedule.warmup_steps", self.warmup_steps, whole=True)

    def __call__(self, step: int, steps: int) -> float:
        """The factor for `step`, counted from 1, in a run of `steps`."""
        return step / self.warmup_steps if step <= self.warmup_steps else self.after_warmup(step, steps)

    @abstractmethod
    def after_warmup(self, step: int, steps: int) -> float: ...


@dataclass(frozen=True)
class Constant(Schedule):
    def after_warmup(self, step: int, steps: int) -> float:
        return 1.0


@dataclass(frozen=True)
class _Decay(Schedule):
    min_lr_ratio: float = 0.0
    end_step: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_number("lr_schedule.min_lr_ratio", self.min_lr_ratio)
        if self.min_lr_ratio > 1:
            raise ColoError(f"lr_schedule.min_lr_ratio={self.min_lr_ratio} is a share of optim.lr. Use 0 to 1.")
        if self.end_step is not None:
            _require_number("lr_schedule.end_step", self.end_step, whole=True)
            if self.end_step <= self.warmup_steps:
                raise ColoError(
                    f"lr_schedule.end_step={self.end_step} leaves no steps to decay over. "
                    f"Make it larger than lr_schedule.warmup_steps={self.warmup_steps}."
                )

    def after_warmup(self, step: int, steps: int) -> float:
        # As in torch's schedulers, the minimum comes after the last step, so that no step is wasted at a rate of 0.
        length = max((self.end_step or steps) - self.warmup_steps, 1)
        progress = min((step - 1 - self.warmup_steps) / length, 1.0)
        return self.min_lr_ratio + (1 - self.min_lr_ratio) * self._remaining(progress)

    @abstractmethod
    def _remaining(self, progress: float) -> float: ...


@dataclass(frozen=True)
class Cosine(_Decay):
    def _remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Linear(_Decay):
    def _remaining(self, progress: float) -> float:
        return 1 - progress


def _require_number(key: str, value: object, whole: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, int if whole else int | float) or not 0 <= value < math.inf:
        raise ColoError(f"{key}={value} must be a {'whole ' if whole else ''}number, 0 or more.")
