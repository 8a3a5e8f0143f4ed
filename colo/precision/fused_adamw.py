"""Step a stock torch AdamW by colo's own GPU kernel, which reads and writes each stored byte once."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from colo import compat
from colo.comm.collectives import Group
from colo.kernels import triton_launch, update
from colo.kernels.update import Rates, Storage, Tensors
from colo.precision.stores import MasterStore, SplitStore, Store

logger = logging.getLogger(__name__)


class _LaunchKind(NamedTuple):
    """One launch of the kernel serves all of a group's weights that are of one kind."""

    storage: Storage
    is_aligned: bool  # a weight of an odd size would slow the others down


def kernel_works(device: torch.device) -> bool:
    """Collective: whether the kernel runs on every rank.

    Replicas stay equal only if all ranks compute in the same way, so one rank's failure counts for all.
    """
    lacks_triton = not triton_launch.works()
    failures = torch.tensor([lacks_triton, lacks_triton or not _updates(device)], dtype=torch.uint8)
    one_lacks_triton, one_cannot_update = Group.world().maximum(failures).tolist()
    if one_lacks_triton:
        triton_launch.turn_off()
    return not one_cannot_update


def _updates(device: torch.device) -> bool:
    weight, grad, exp_avg, exp_avg_sq, corrections, one = torch.ones(6, 16, device=device)
    try:
        tensors = Tensors(weight, weight, grad, exp_avg, exp_avg_sq)
        update.launch(Storage.FP32, [tensors], corrections, one, one, Rates(0.1, 0.9, 0.9, 1e-8, 0.0))
    except Exception as error:
        logger.warning("AdamW's kernel cannot run (%s: %s), so it takes more passes.", type(error).__name__, error)
        return False
    return True


def is_plain_adamw(optimizer: optim.Optimizer, kinds: tuple[type, ...] = (optim.AdamW, optim.Adam)) -> bool:
    """Whether the kernel does all that ``optimizer.step()`` would. Asked at each step, since groups can change."""
    if type(optimizer) not in kinds or compat.has_step_hooks(optimizer):
        return False
    for group in optimizer.param_groups:
        couples_decay = group["weight_decay"] and not group["decoupled_weight_decay"]
        has_tensor_rates = any(isinstance(number, Tensor) for number in (group["lr"], *group["betas"]))
        if couples_decay or has_tensor_rates or group["amsgrad"] or group["maximize"]:
            return False
    return True


def step(
    optimizer: optim.Optimizer, gradients: Mapping[Tensor, tuple[Store, Tensor]], divisor: Tensor, skip: Tensor
) -> None:
    """Update by the gradients over ``divisor``, unless ``skip`` is true. Both are scalars on the device.

    ``gradients`` has the store and the gradient for each of the optimizer's tensors that has one.
    """
    skip = skip.float()
    for group in optimizer.param_groups:
        _step_group(optimizer, group, gradients, divisor, skip)
    # No tensor has a `.grad`, so this changes nothing. A scheduler expects to have seen it.
    optimizer.step()


def _step_group(
    optimizer: optim.Optimizer,
    group: dict[str, Any],
    gradients: Mapping[Tensor, tuple[Store, Tensor]],
    divisor: Tensor,
    skip: Tensor,
) -> None:
    beta1, beta2 = group["betas"]
    rates = Rates(float(group["lr"]), float(beta1), float(beta2), float(group["eps"]), float(group["weight_decay"]))

    launches: dict[_LaunchKind, list[Tensors]] = defaultdict(list)
    step_counts: dict[_LaunchKind, list[Tensor]] = defaultdict(list)
    for handle in group["params"]:
        if handle not in gradients:
            continue
        store, grad = gradients[handle]
        state = _state_of(optimizer, handle)
        # A store's last tensor is the remainder, the master weight, or in fp32 the value itself.
        tensors = Tensors(store.value, store.tensors[-1], grad.contiguous(), state["exp_avg"], state["exp_avg_sq"])
        kind = _LaunchKind(_storage_of(store), tensors.is_aligned)
        launches[kind].append(tensors)
        step_counts[kind].append(state["step"])

    for kind, weights in launches.items():
        corrections = _count_step(step_counts[kind], skip, rates)
        # A rank's shards may all be empty. Their steps count all the same.
        if any(tensors.grad.numel() for tensors in weights):
            update.launch(kind.storage, weights, corrections, divisor, skip, rates)


def _state_of(optimizer: optim.Optimizer, handle: Tensor) -> dict[str, Any]:
    """A weight's optimizer state, in torch's own form so that checkpoints and torch's kernels can go on from it."""
    state = optimizer.state[handle]
    device = handle.device
    if not state:
        state["step"] = torch.zeros((), device=device)
        state["exp_avg"] = torch.zeros(handle.shape, device=device)
        state["exp_avg_sq"] = torch.zeros(handle.shape, device=device)
    elif state["step"].device != device:
        # torch keeps the count on the host unless the optimizer is a fused one.
        state["step"] = state["step"].to(device)
    return state


def _count_step(steps: list[Tensor], skip: Tensor, rates: Rates) -> Tensor:
    """Raise the counts unless the step is skipped. Returns both bias corrections for each: [weights, 2]."""
    counts = torch.stack(steps) + (1 - skip)
    compat.copy_each(steps, counts.unbind())
    counts = counts.double()
    return (1 - torch.stack([rates.beta1**counts, rates.beta2**counts], 1)).float()


def _storage_of(store: Store) -> Storage:
    if isinstance(store, SplitStore):
        return Storage.SPLIT
    if not isinstance(store, MasterStore):
        return Storage.FP32
    if store.value.dtype is torch.bfloat16:
        return Storage.BF16_MASTER
    return Storage.FP16_MASTER
