"""Muon on a model's hidden matrices, and AdamW on its other weights.

Muon's step has three parts: the momentum, the orthogonalisation, and the change to the weight. Only the second needs a
whole matrix. `MuonWithAdamW.step` runs them in a row, and the engine runs the first and the last on shards.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from colo.errors import ColoError
from colo.kernels.update_muon import orthogonalize
from colo.optim.arguments import as_betas, require_number
from colo.optim.groups import GroupedFactory, NamedGroup, NamedWeights, WeightFacts, WeightKind


@dataclass(frozen=True)
class Muon(GroupedFactory):
    """Makes a `MuonWithAdamW`. The keys from `momentum` to `adjust_lr_fn` are those of `torch.optim.Muon`.

    `match_rms_adamw` gives Muon's update the size of AdamW's, so that one `lr` serves both. `betas` and `eps` are
    AdamW's, and `adamw_lr` gives it a rate of its own.
    """

    lr: float = 1e-3
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_steps: int = 5
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    adamw_lr: float | None = None
    betas: Sequence[float] = (0.9, 0.999)
    eps: float = 1e-8
    decay_vectors: bool = True
    groups: Sequence[Mapping[str, Any]] = ()

    _GROUP_KEYS = (*GroupedFactory._GROUP_KEYS, "muon")

    def __post_init__(self) -> None:
        for key in ("lr", "weight_decay", "momentum", "eps"):
            require_number(f"optim.{key}", getattr(self, key))
        if self.adamw_lr is not None:
            require_number("optim.adamw_lr", self.adamw_lr)
        if self.momentum >= 1:
            raise ColoError(f"optim.momentum={self.momentum} must be from 0 to below 1.")
        if type(self.ns_steps) is not int or not 0 < self.ns_steps < 100:
            raise ColoError(f"optim.ns_steps={self.ns_steps} must be a whole number from 1 to 99.")
        if self.adjust_lr_fn not in ("match_rms_adamw", "original"):
            raise ColoError(f"optim.adjust_lr_fn={self.adjust_lr_fn} is not known. Use match_rms_adamw or original.")
        object.__setattr__(self, "betas", as_betas(self.betas))
        self._check_groups()
        for number, group in enumerate(self.groups):
            if not isinstance(group.get("muon", True), bool):
                raise ColoError(f"optim.groups[{number}].muon={group['muon']} must be true or false.")

    def __call__(self, parameters: NamedWeights) -> torch.optim.Optimizer:
        raise ColoError(
            "Muon finds the hidden matrices from the model's structure, which a list of weights does not show. "
            "Pass Muon(...) itself to colo.prepare, and not a function that calls it."
        )

    def _named_groups(self, weights: Mapping[str, WeightFacts]) -> list[NamedGroup]:
        groups = super()._named_groups(weights)
        if not any(group.options["muon"] for group in groups):
            raise ColoError(
                "optim=muon finds no hidden matrix that trains in this model, so all of it would get AdamW. "
                "Use optim=adamw, or name the matrices with 'optim.groups=[{match:<pattern>,muon:true}]'."
            )
        return groups

    def _parts_of(self, group: NamedGroup, weights: Mapping[str, WeightFacts]) -> list[NamedGroup]:
        """The group's single matrices, its stacks of experts, and what AdamW gets."""
        prefix = "" if group.name == "default" else f"{group.name}/"
        adamw_rate = {} if self.adamw_lr is None else {"lr": self.adamw_lr}
        matrices = NamedGroup(f"{prefix}muon", {**group.options, "muon": True, "stacked": False})
        experts = NamedGroup(f"{prefix}muon/experts", {**group.options, "muon": True, "stacked": True})
        rest = NamedGroup(f"{prefix}adamw", {**adamw_rate, **group.options, "muon": False})
        for name in group.weights:
            facts = weights[name]
            is_hidden = group.options.get("muon", facts.kind is not WeightKind.OTHER)
            if not is_hidden or len(facts.shape) < 2:
                rest.weights.append(name)
            elif facts.kind is WeightKind.EXPERTS:
                experts.weights.append(name)
            else:
                matrices.weights.append(name)
        parts = [part for part in (matrices, experts, rest) if part.weights]
        if prefix and len(parts) == 1:
            parts[0].name = group.name
        return parts

    def _make(self, param_groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        for group in param_groups:
            if group["muon"]:
                for key in ("momentum", "nesterov", "ns_steps", "adjust_lr_fn"):
                    group[key] = getattr(self, key)
        betas = (self.betas[0], self.betas[1])
        return MuonWithAdamW(param_groups, self.lr, betas, self.eps, self.weight_decay, fused=True)


class MuonWithAdamW(torch.optim.AdamW):
    """An AdamW that leaves to Muon the groups in which `muon` is true. In a `stacked` one, dim 0 counts experts."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # AdamW's own would look for a step count in the state of Muon's weights.
        torch.optim.Optimizer.__setstate__(self, state)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        hidden_grads = {}
        for group in self.param_groups:
            for weight in group["params"]:
                if group["muon"] and weight.grad is not None:
                    self._step_whole(group, weight, weight.grad)
                    hidden_grads[weight] = weight.grad
                    weight.grad = None  # so that AdamW passes over it
        super().step()
        for weight, grad in hidden_grads.items():
            weight.grad = grad
        return loss

    @torch.no_grad()
    def _step_whole(self, group: dict[str, Any], weight: Tensor, grad: Tensor) -> None:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        applied = weight.new_ones(())
        update = grad.clone()
        advance_momentum(group, state["momentum_buffer"], update, applied)
        update = orthogonalize(update.reshape(as_matrices(group, weight.shape)), group["ns_steps"])
        apply_update(group, weight, update.reshape(weight.shape), weight.shape, applied)


def as_matrices(group: Mapping[str, Any], shape: Sequence[int]) -> tuple[int, int, int]:
    """How many matrices a weight of this group is, and their rows and columns. A kernel's taps count as columns."""
    if group["stacked"]:
        return math.prod(shape[:-2]), shape[-2], shape[-1]
    return 1, shape[0], math.prod(shape[1:])


# In both of these, `applied` is a scalar on the device: 1, or 0 in a step that is skipped and must change nothing.


def advance_momentum(group: Mapping[str, Any], buffer: Tensor, grad: Tensor, applied: Tensor) -> None:
    """Adds the gradient to the momentum, and then overwrites it with the update that is to be orthogonalised."""
    buffer.lerp_(grad, applied * (1 - group["momentum"]))
    if group["nesterov"]:
        grad.lerp_(buffer, group["momentum"])
    else:
        grad.copy_(buffer)


def apply_update(
    group: Mapping[str, Any], weight: Tensor, update: Tensor, whole_shape: Sequence[int], applied: Tensor
) -> None:
    """Decays a weight, or a shard of one, and subtracts its part of the orthogonal update."""
    _, rows, columns = as_matrices(group, whole_shape)
    if group["adjust_lr_fn"] == "original":
        scale = math.sqrt(max(1, rows / columns))
    else:
        scale = 0.2 * math.sqrt(max(rows, columns))
    rate = float(group["lr"])
    if group["weight_decay"]:
        weight.addcmul_(weight, applied, value=-rate * group["weight_decay"])
    weight.addcmul_(update, applied, value=-rate * scale)
