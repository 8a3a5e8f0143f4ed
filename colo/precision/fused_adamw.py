"""Step a stock torch AdamW by colo's own GPU kernel, which reads and writes each stored byte once."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim

from colo import compat
from colo.comm.collectives import Group
from colo.kernels import update
from colo.kernels.update import Rates, Storage, Tensors
from colo.precision.stores import MasterStore, SplitStore, Store

logger = logging.getLogger(__name__)


def kernel_works(device: torch.device) -> bool:
    """Collective. Triton may be missing, or lack a C compiler. Replicas stay equal only if all ranks do the same."""
    weight, grad, exp_avg, exp_avg_sq, corrections, one = torch.ones(6, 16, device=device)
    failed = 0
    try:
        rates = Rates(0.1, 0.9, 0.9, 1e-8, 0.0)
        update.launch(Storage.FP32, [Tensors(weight, weight, grad, exp_avg, exp_avg_sq)], corrections, one, one, rates)
    except Exception as error:
        failed = 1
        logger.warning("Triton cannot run here (%s: %s), so AdamW takes more passes.", type(error).__name__, error)
    return not Group.world().maximum(torch.tensor(failed))


def is_plain_adamw(optimizer: optim.Optimizer) -> bool:
    """Whether the kernel does all that ``optimizer.step()`` would. Asked at each step, since groups can change."""
    if type(optimizer) not in (optim.AdamW, optim.Adam) or compat.has_step_hooks(optimizer):
        return False
    for group in optimizer.param_groups:
        couples_decay = group["weight_decay"] and not group["decoupled_weight_decay"]
        has_tensors = any(isinstance(number, Tensor) for number in (group["lr"], *group["betas"]))
        if couples_decay or has_tensors or group["amsgrad"] or group["maximize"]:
            return False
    return True


def step(
    optimizer: optim.Optimizer, gradients: Mapping[Tensor, tuple[Store, Tensor]], divisor: Tensor, skip: Tensor
) -> None:
    """``gradients`` has the store and the gradient for each of the optimizer's tensors that has one."""
    skip = skip.float()
    for group in optimizer.param_groups:
        rates = Rates(*map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])))
        # One launch serves the weights that are stored alike. An odd size would slow the others down, so it goes apart.
        launches: dict[tuple[Storage, bool], list[tuple[Tensors, Tensor]]] = defaultdict(list)
        for handle in group["params"]:
            if handle in gradients:
                (store, grad), state = gradients[handle], _state_of(optimizer, handle)
                tensors = Tensors(
                    store.value, store.tensors[-1], grad.contiguous(), state["exp_avg"], state["exp_avg_sq"]
                )
                launches[_storage_of(store), tensors.is_aligned].append((tensors, state["step"]))
        for (storage, _), members in launches.items():
            weights = [tensors for tensors, _ in members]
            corrections = _count_step([count for _, count in members], skip, rates)
            if any(tensors.grad.numel() for tensors in weights):
                update.launch(storage, weights, corrections, divisor, skip, rates)
    # No tensor has a `.grad`, so this changes nothing. A scheduler expects to have seen it.
    optimizer.step()


def _state_of(optimizer: optim.Optimizer, handle: Tensor) -> dict[str, Any]:
    """In torch's own form, so that checkpoints and torch's kernels can go on from it."""
    state, device = optimizer.state[handle], handle.device
    if not state:
        state["step"] = torch.zeros((), device=device)
        state["exp_avg"] = torch.zeros(handle.shape, device=device)
        state["exp_avg_sq"] = torch.zeros(handle.shape, device=device)
    elif state["step"].device != device:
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
    if isinstance(store, MasterStore):
        return Storage.BF16_MASTER if store.value.dtype is torch.bfloat16 else Storage.FP16_MASTER
    return Storage.FP32
