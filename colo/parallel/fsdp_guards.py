"""What FSDP2 needs around it to run any model safely: ranks that agree, and inputs that may be changed in place."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from colo import compat
from colo.comm.collectives import Group
from colo.errors import ColoError
from colo.tensor.hooks import replace_tensors, tensors_in

USE_ZERO = "Use parallel=zero, which shards as much and follows any code."


def require_same_unit(ranks: Group, number: int, unit_paths: list[str]) -> None:
    """Collective: raise unless all ranks are at this unit. FSDP2 hangs, or mixes blocks up, when they are not."""
    highest, negated_lowest = ranks.maximum(torch.tensor([number, -number])).tolist()
    lowest = -negated_lowest
    if highest != lowest:
        path = unit_paths[lowest]
        raise ColoError(f"Only some ranks' batches use {path} here, which parallel=fsdp cannot follow. {USE_ZERO}")


def require_same_weights(ranks: Group, gathered: Mapping[str, Tensor | None], outputs: list[Tensor]) -> None:
    """Collective: raise unless backward will reach the same weights on all ranks, since FSDP2 reduces only those."""
    reached = _leaves(outputs)
    is_used = torch.tensor([id(weight) in reached for weight in gathered.values()], dtype=torch.uint8)
    differing = ranks.differs(is_used).nonzero()
    if differing.numel():
        name = list(gathered)[int(differing[0])]
        raise ColoError(f"Only some ranks' batches use {name}, which parallel=fsdp cannot follow. {USE_ZERO}")


def _leaves(outputs: list[Tensor]) -> set[int]:
    """The ids of the tensors that backward will give a gradient."""
    seen: set[Any] = {output.grad_fn for output in outputs}
    frontier = list(seen)
    leaves = set()
    while frontier:
        node = frontier.pop()
        if node is None:  # an input that needs no gradient
            continue
        if (leaf := compat.accumulated_leaf(node)) is not None:
            leaves.add(id(leaf))
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                frontier.append(earlier)
    return leaves


class InPlaceSafe:
    """Lets a unit change its inputs and results in place, as it may without FSDP2.

    FSDP2 hands a unit views of its inputs, which autograd forbids changing. It also hooks the unit's results to gather
    the weights for backward, and a view loses its hook when it is changed.
    """

    def __init__(self, unit: nn.Module) -> None:
        self._originals: list[Tensor] = []  # the inputs as the caller gave them, before FSDP2 made views of them
        self._changed_inputs: set[int] | None = None  # by position. Until they are known, all inputs are copied
        unit.register_forward_pre_hook(self._remember_originals, prepend=True, with_kwargs=True)

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        originals = self._originals
        self._originals = []
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)

        copies = {}  # by position
        stand_ins = {}  # the same, by the id of what they replace
        for position, tensor in enumerate(tensors_in((args, kwargs))):
            may_change = self._changed_inputs is None or position in self._changed_inputs
            if tensor.requires_grad and may_change:
                copies[position] = stand_ins[id(tensor)] = tensor.clone()
        result = forward(*replace_tensors(args, stand_ins), **replace_tensors(kwargs, stand_ins))

        self._changed_inputs = self._changed_inputs or set()
        for position, copy in copies.items():
            if compat.version_of(copy) > 0:
                self._changed_inputs.add(position)
                if originals:
                    originals[position].copy_(copy)  # the caller may read it again
        return _without_views(result)

    def _remember_originals(self, unit: nn.Module, args: Any, kwargs: Any) -> None:
        self._originals = list(tensors_in((args, kwargs)))


def _without_views(result: Any) -> Any:
    views = [tensor for tensor in tensors_in(result) if tensor.requires_grad and compat.is_view(tensor)]
    can_rebuild = isinstance(result, Tensor) or type(result) in (tuple, list, dict)
    if views and can_rebuild:
        return replace_tensors(result, {id(view): view.clone() for view in views})
    return result
