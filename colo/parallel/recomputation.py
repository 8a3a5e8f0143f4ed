"""Activation checkpointing: run a block again in backward, so that only its inputs need be kept in between."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from colo import compat
from colo.errors import ColoError
from colo.tensor import ColoParameter
from colo.tensor.hooks import replace_tensors, tensors_in
from colo.tensor.modules import wrap_forward
from colo.tensor.python_state import Snapshot


def checkpointed(function: Callable[..., Any], arguments: Sequence[Any], **options: Any) -> Any:
    """Call a function with no side effects, such as a lowered block, now and again in backward."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    # Autograd would hand a saved ColoParameter back as a plain shard, so those go around it.
    parameters = {}
    others = list(arguments)
    for position, argument in enumerate(arguments):
        if isinstance(argument, ColoParameter):
            parameters[position] = argument
            others[position] = None

    def call(*values: Any) -> Any:
        return function(*(parameters.get(position, value) for position, value in enumerate(values)))

    return checkpoint(call, *others, use_reentrant=False, **options)


def following_data_writes(uses_data: bool) -> AbstractContextManager[Any]:
    """Around the forward pass of a model that may write to a tensor's `.data` after autograd has saved the tensor.

    Backward sees such a write. torch would stop recomputing a block at its last saved tensor, and so miss it.
    """
    return set_checkpoint_early_stop(False) if uses_data else nullcontext()


def recompute(block: nn.Module, name: str) -> None:
    """For a model's own code, whose second run must find its inputs and its state as the first found them."""
    wrap_forward(block, _RecomputedBlock(block, name).run)


class _RecomputedBlock:
    """Copies the inputs that are changed in place before backward, by the block or by its caller.

    Until the first backward has shown which those are, it copies all of them.
    """

    def __init__(self, block: nn.Module, name: str) -> None:
        self._block = block
        self._name = name
        self._changed_inputs: set[int] = set()  # by position
        self._has_run_backward = False

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if not isinstance(tensor, nn.Parameter)]
        versions = [compat.version_of(tensor) for tensor in inputs]
        copies = {}
        for position, tensor in enumerate(inputs):
            if position in self._changed_inputs or not self._has_run_backward:
                copies[position] = tensor.detach().clone()
        state = Snapshot(self._block)
        is_first_run = True

        def call(*_: Any) -> Any:
            nonlocal is_first_run
            if is_first_run:
                is_first_run = False
                return forward(*args, **kwargs)
            stand_ins = self._original_inputs(inputs, versions, copies)
            with state.revisited():
                return forward(*replace_tensors(args, stand_ins), **replace_tensors(kwargs, stand_ins))

        # The checkpoint reads from its arguments which device's generator to restore.
        on_the_device = [inputs[0].new_empty(0)] if inputs else []
        return checkpoint(call, *on_the_device, use_reentrant=False)

    def _original_inputs(
        self, inputs: list[Tensor], versions: list[int], copies: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        """By id, a stand-in for each input that has changed."""
        stand_ins = {}
        for position, tensor in enumerate(inputs):
            if compat.version_of(tensor) == versions[position]:
                continue
            if position not in copies:
                raise ColoError(
                    f"An input of {self._name} is changed in place, which it was not in the first step, so the block "
                    "cannot be recomputed. Compute a new tensor instead, or use train.recompute=false."
                )
            self._changed_inputs.add(position)
            # A second copy, because autograd lets no leaf be changed in place.
            stand_ins[id(tensor)] = copies[position].detach().requires_grad_(tensor.requires_grad).clone()
        self._has_run_backward = True
        return stand_ins
