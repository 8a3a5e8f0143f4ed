"""The forms of operators that fetch their own weights. A weight that op hooks must see comes as a tensor instead."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from colo.kernels import operators as kernels
from colo.parallel.weights import layers, low_rank
from colo.parallel.weights.fetcher import Fetcher
from colo.parallel.weights.managed_weight import ManagedWeight


def _linear(fetcher: Fetcher) -> Callable[..., Tensor]:
    def linear(x: Tensor, weight: Any, bias: Tensor | None, transposed: bool) -> Tensor:
        if isinstance(weight, ManagedWeight):
            return layers.linear(fetcher, x, weight, bias, transposed)
        return kernels.linear(x, weight, bias, transposed)

    return linear


def chained_linear(fetcher: Fetcher) -> Callable[..., tuple[Tensor, Tensor | None]]:
    def linear(x: Tensor, weight: Any, bias: Any, transposed: bool, link: Any, is_last: bool) -> tuple[Tensor, Any]:
        if isinstance(weight, ManagedWeight):
            return layers.chained_linear(fetcher, x, x if link is None else link, weight, bias, transposed, is_last)
        return kernels.linear(x, weight, bias, transposed), link

    return linear


def adapted_linear(fetcher: Fetcher) -> Callable[..., tuple[Tensor, Tensor | None]]:
    def linear(x: Tensor, base: Any, down: Any, up: Any, scale: float, bias: Any, link: Any, is_last: bool) -> Any:
        if isinstance(base, ManagedWeight):
            layer = low_rank.Adapted(base, down, up, scale)
            return low_rank.adapted_linear(fetcher, x, x if link is None else link, layer, bias, is_last)
        return F.linear(x, base, bias) + F.linear(F.linear(x, down), up * scale), link

    return linear


def _embedding(fetcher: Fetcher) -> Callable[..., Tensor]:
    managed_look_up = functools.partial(layers.embedding, fetcher)

    def embedding(weight: Any, **others: Any) -> Tensor:
        if isinstance(weight, ManagedWeight):
            return kernels.embedding(weight, **others, look_up=managed_look_up)
        return kernels.embedding(weight, **others, look_up=F.embedding)

    return embedding


def _head(kernel: Callable[..., Any], fetcher: Fetcher) -> Callable[..., Any]:
    def head(weight: Any, **others: Any) -> Any:
        if isinstance(weight, ManagedWeight):
            values = fetcher.value(weight, fetcher.product_dtype())
            return kernel(weight=fetcher.gradient_sink(weight), values=values, **others)
        return kernel(weight=weight, **others)

    return head


# The operators whose gradient is as large as their weight have forms that fetch it themselves, and add the gradient up
# with no copy.
FORMS: dict[Any, Callable[[Fetcher], Callable[..., Any]]] = {
    kernels.linear: _linear,
    kernels.embedding: _embedding,
    kernels.linear_cross_entropy: functools.partial(_head, kernels.linear_cross_entropy),
    kernels.linear_cross_entropy_argmax: functools.partial(_head, kernels.linear_cross_entropy_argmax),
}
