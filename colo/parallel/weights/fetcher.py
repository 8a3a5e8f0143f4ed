"""Give each operator the weight that it needs, and collect that weight's gradient in fp32.

Autograd never sees the parameter, whose `.grad` would have the shard's shape and dtype. It sees a node of ours in its
place: `_Fetch` here, or those in `layers`. Each node's backward ends in `Fetcher.accumulate`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from colo import compat
from colo.comm import pool
from colo.errors import ColoError
from colo.kernels import hints
from colo.parallel.weights.cast_cache import CastCache
from colo.parallel.weights.collectives import WeightCollectives
from colo.parallel.weights.managed_weight import ManagedWeight
from colo.parallel.weights.prefetch import Prefetcher
from colo.tensor import PARTIAL_SUM, Conversion, ShardingSpec, rebuildable
from colo.tensor.conversion import Converted
from colo.tensor.spec import gradient_layout, value_layout


class Fetcher:
    """The one door to managed weights. Lowered graphs call it directly, and eager code through `FetchOnUse`.

    Autograd never keeps a fetched copy: backward fetches the weight again.
    """

    def __init__(
        self, collectives: WeightCollectives, device: torch.device, bf16_activations: bool, max_delayed: int
    ) -> None:
        """Up to ``max_delayed`` weight gradients may wait, to be computed while backward waits for a collective."""
        self._collectives = collectives
        self._device = device
        self._prefetcher = Prefetcher(collectives)
        self.casts = CastCache()
        self.bf16_activations = bf16_activations  # whether fp32 products keep their inputs and results in bf16
        self.in_forward = False
        # Where a zero-bubble schedule wants the weight gradients of this backward pass, to compute them in a later one.
        self.deferred: list[Callable[[], None]] | None = None
        self._delayed: deque[Callable[[], None]] = deque()
        self._max_delayed = max_delayed
        # Autograd calls a node's backward only if one of its inputs needs a gradient. This input never gets one.
        self._anchor = torch.zeros((), device=device, requires_grad=True)
        self._zero = torch.zeros((), device=device)

    def begin_step(self, training: bool) -> None:
        self._prefetcher.begin_step(training)
        self._delayed.clear()

    def finish_step(self) -> None:
        self._prefetcher.finish_step()

    def distrust_versions(self) -> None:
        """A write through `.data` leaves a tensor's version as it was, so no 16-bit copy may stand in for it later."""
        self.casts.enabled = False
        self.bf16_activations = False

    # Forward

    def value(self, weight: ManagedWeight, dtype: torch.dtype | None = None) -> Tensor:
        """The weight in `used_shape`, outside autograd. By default it has its stored dtype."""
        tensor = self._prefetcher.get(weight)
        if dtype is None:
            return tensor
        return pool.cast(tensor, dtype)

    def fetch(self, weight: ManagedWeight, for_product: bool = False) -> Tensor:
        """The weight as a plain tensor whose gradient comes back to `accumulate`.

        It is fp32, unless it is ``for_product`` under autocast, which would only cast it to 16 bits again.
        """
        stored = weight.store.value
        dtype = torch.float32
        if for_product and self.product_dtype() is stored.dtype:
            dtype = stored.dtype
        tensor = _Fetch.apply(self.register_use(weight), self, weight, dtype)
        if not compat.same_storage(tensor, stored):
            rebuildable(tensor, lambda: self.value(weight, dtype))
        return tensor

    def fetch_whole(self, weight: ManagedWeight) -> Tensor:
        """Collective: as `fetch`, for a weight that a plan has split, and code that all ranks run on the same rows."""
        mesh = weight.spec.mesh
        used = ShardingSpec(mesh, value_layout(weight.layout.used))
        used_grad = ShardingSpec(mesh, gradient_layout(weight.layout.used))
        whole = ShardingSpec.split(mesh)
        # Each rank's loss is divided by the number of ranks that run the same rows, so their gradients add up.
        whole_grad = ShardingSpec(mesh, (PARTIAL_SUM,) * mesh.ndim)
        forward = Conversion(used, whole, weight.shape)
        backward = Conversion(whole_grad, used_grad, weight.shape)
        tensor = Converted.apply(self.fetch(weight), forward, backward)
        if forward.steps:
            rebuildable(tensor, lambda: forward(self.value(weight, torch.float32)))
        return tensor

    def placeholder(self, weight: ManagedWeight, whole: bool = False) -> Tensor:
        """An fp32 tensor of the weight's shape, with no memory."""
        return self._zero.expand(weight.shape if whole else weight.used_shape)

    def gradient_sink(self, weight: ManagedWeight) -> Tensor:
        """A `placeholder` whose gradient becomes the weight's. That of a 16-bit tensor would be rounded to 16 bits."""
        return _Fetch.apply(self.register_use(weight), self, weight, None)

    def product_dtype(self, otherwise: torch.dtype = torch.float32) -> torch.dtype:
        """Autocast's dtype, if it is on."""
        if torch.is_autocast_enabled(self._device.type):
            return torch.get_autocast_dtype(self._device.type)
        return otherwise

    def register_use(self, weight: ManagedWeight) -> Tensor | None:
        """Count one more use that backward will come to. Returns an input for its autograd node, if it needs one."""
        if not (weight.trainable and torch.is_grad_enabled()):
            return None
        if not compat.in_backward():  # a recomputation only repeats a use that is counted already
            weight.pending_uses += 1
        return self._anchor

    # Backward

    def accumulate(self, weight: ManagedWeight, first: Callable[[], Tensor], add: Callable[[Tensor], Any]) -> None:
        """Take one use's term of the gradient: ``first()`` makes it, or ``add(total)`` adds it to earlier ones."""
        if weight.unreduced_grad is None:
            weight.unreduced_grad = first()
        else:
            add(weight.unreduced_grad)
        is_complete = self._collectives.gradient_added(weight)
        if is_complete:
            self._prefetcher.done_with(weight)

    def schedule_weight_gradient(self, compute: Callable[[], None]) -> None:
        """Run ``compute`` now or later. Nothing in backward needs a weight's gradient, so it can fill idle time."""
        if self.deferred is None:
            self._delayed.append(compute)
        else:
            self.deferred.append(compute)
        self.run_delayed(leave=self._max_delayed)

    def run_delayed(self, leave: int = 0) -> None:
        """Compute the weight gradients that have waited longest, until no more than ``leave`` are left."""
        with torch.no_grad():
            while len(self._delayed) > leave:
                self._delayed.popleft()()

    def refuse_autograd_in_forward(self) -> None:
        """Every backward that reaches a weight adds to its gradient, even one that the model runs for its own ends."""
        if self.in_forward:
            raise ColoError(
                "The model runs autograd inside its forward, which colo cannot follow through weights that are "
                "sharded, offloaded or in 16 bits. Use parallel=ddp and precision=fp32."
            )


class _Fetch(torch.autograd.Function):
    """Gives the weight in ``dtype``, or a placeholder if that is None."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor | None, fetcher: Fetcher, weight: ManagedWeight, dtype: torch.dtype | None
    ) -> Tensor:
        ctx.fetcher = fetcher
        ctx.weight = weight
        if dtype is None:
            return fetcher.placeholder(weight).detach()
        return fetcher.value(weight, dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.fetcher.refuse_autograd_in_forward()

        def first() -> Tensor:
            # Autograd may hand the same tensor to another node, unless its maker says otherwise.
            if hints.is_unshared(grad):
                return grad
            return pool.copy(grad.to_dense(), torch.float32)

        ctx.fetcher.accumulate(ctx.weight, first, lambda total: total.add_(grad))
        return None, None, None, None
