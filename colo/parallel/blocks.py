"""Change how a block of an eager model runs. Names and modules stay as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from colo.tensor.modules import swapped, tensor_at, wrap_forward


def compile_block(block: nn.Module) -> None:
    """Dynamo caches by code, so blocks of one class and shape share one compilation."""
    block.forward = torch.compile(block.forward)


def substitute_weights(block: nn.Module, paths: Iterable[str], convert: Callable[[Tensor], Tensor]) -> None:
    """While the block runs, it sees ``convert(weight)`` in place of each of these weights."""
    paths = list(paths)

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        converted: dict[int, Tensor] = {}  # a tied weight is converted once
        stand_ins = {}
        for path in paths:
            weight = tensor_at(block, path)
            if id(weight) not in converted:
                converted[id(weight)] = convert(weight)
            stand_ins[path] = converted[id(weight)]
        with swapped(block, stand_ins):
            return forward(*args, **kwargs)

    wrap_forward(block, run)
