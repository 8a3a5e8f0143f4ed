"""Recomputation and compilation of an eager model, block by block. Names and modules stay as they are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from colo.planner.inventory import swapped, tensor_at
from colo.tensor import ColoParameter


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Make ``module.forward(...)`` call ``wrapper(forward, ...)``, inside the module's hooks."""
    module.forward = functools.update_wrapper(functools.partial(wrapper, module.forward), module.forward)


def checkpointed(function: Callable[..., Any], arguments: Sequence[Any], **options: Any) -> Any:
    """Call ``function`` now and again in backward, and keep only its arguments in between."""
    if not torch.is_grad_enabled():
        return function(*arguments)
    # Autograd would hand a saved ColoParameter back as a plain shard, so those go around it.
    weights = {at: value for at, value in enumerate(arguments) if isinstance(value, ColoParameter)}

    def call(*values: Any) -> Any:
        return function(*(weights.get(at, value) for at, value in enumerate(values)))

    others = (None if at in weights else value for at, value in enumerate(arguments))
    return checkpoint(call, *others, use_reentrant=False, **options)


def spare_buffers(module: nn.Module) -> AbstractContextManager[None]:
    """Let a forward pass that should not count advance copies of the running statistics."""
    return swapped(module, {path: buffer.clone() for path, buffer in module.named_buffers()})


def recompute(block: nn.Module) -> None:
    @contextmanager
    def replaying() -> Iterator[None]:
        with spare_buffers(block):
            yield

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        names, count = list(kwargs), len(args)

        def call(*values: Any) -> Any:
            return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))

        return checkpointed(call, (*args, *kwargs.values()), context_fn=lambda: (nullcontext(), replaying()))

    wrap_forward(block, run)


def compile_block(block: nn.Module) -> None:
    """Dynamo caches by code, so blocks of one class and shape share one compilation."""
    block.forward = torch.compile(block.forward)


def substitute_weights(block: nn.Module, paths: Iterable[str], convert: Callable[[Tensor], Tensor]) -> None:
    """While the block runs, it sees ``convert(weight)`` in place of each of these weights."""
    paths = list(paths)

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        weights = {path: tensor_at(block, path) for path in paths}
        converted = {key: convert(weight) for key, weight in {id(w): w for w in weights.values()}.items()}
        with swapped(block, {path: converted[id(weight)] for path, weight in weights.items()}):
            return forward(*args, **kwargs)

    wrap_forward(block, run)
