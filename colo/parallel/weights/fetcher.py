"""Give each operator the weight that it needs, and collect that weight's gradient in fp32."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colo import compat
from colo.comm import pool
from colo.errors import ColoError
from colo.kernels.operators import as_rows
from colo.kernels.products import add_product, wide_product
from colo.parallel.weights.collectives import ManagedWeight, WeightCollectives
from colo.parallel.weights.prefetch import Prefetcher
from colo.tensor import PARTIAL_SUM, Conversion, ShardingSpec, rebuildable
from colo.tensor.conversion import Converted
from colo.tensor.spec import gradient_layout, value_layout


class _Narrowed(NamedTuple):
    source: weakref.ref[Tensor]
    version: int
    copy: Tensor  # held for as long as its source lives


class Fetcher:
    """Lowered graphs call it directly, and eager code through `FetchOnUse`. Autograd never keeps a fetched copy."""

    def __init__(self, traffic: WeightCollectives, device: torch.device, narrow_products: bool) -> None:
        self._traffic, self._device = traffic, device
        self.prefetcher = Prefetcher(traffic)
        self.narrow_products = narrow_products  # keep the operands and results of fp32 products in bf16
        self.deferred: list[Callable[[], None]] | None = None  # where a zero-bubble schedule wants weight gradients
        self.most_waiting = 0
        self.in_forward = False
        self._waiting: deque[Callable[[], None]] = deque()
        # Gradients bypass `.grad`. This input only makes autograd call back.
        self._anchor = torch.zeros((), device=device, requires_grad=True)
        self._blank = torch.zeros((), device=device)
        self._narrowed: _Narrowed | None = None
        self._trusts_versions = True

    def distrust_versions(self) -> None:
        """A write through `.data` leaves a tensor's version as it was, so no 16-bit copy may stand in for it later."""
        self._trusts_versions = self.narrow_products = False

    def begin(self, training: bool) -> None:
        self.prefetcher.begin(training)
        self._waiting.clear()

    def require_own_backward(self) -> None:
        if self.in_forward:
            raise ColoError(
                "The model runs autograd inside its forward, which colo cannot follow through weights that are "
                "sharded, offloaded or in 16 bits. Use parallel=ddp and precision=fp32."
            )

    def product_dtype(self, otherwise: torch.dtype = torch.float32) -> torch.dtype:
        kind = self._device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else otherwise

    def fetch(self, weight: ManagedWeight, for_product: bool = False) -> Tensor:
        """The weight as a plain tensor whose gradient comes back here.

        It is fp32, unless it is ``for_product`` under autocast, which would only narrow it again.
        """
        stored = weight.store.value
        dtype = stored.dtype if for_product and self.product_dtype() is stored.dtype else torch.float32
        tensor = _Fetch.apply(self.track(weight), self, weight, dtype)
        if not compat.same_storage(tensor, stored):
            rebuildable(tensor, lambda: self.value(weight, dtype))
        return tensor

    def fetch_whole(self, weight: ManagedWeight) -> Tensor:
        """Collective: as `fetch`, for a weight that a plan has split, and code that all ranks run on the same rows."""
        mesh, used = weight.spec.mesh, weight.layout.used
        whole, partial = ShardingSpec.split(mesh), ShardingSpec(mesh, (PARTIAL_SUM,) * mesh.ndim)
        there = Conversion(ShardingSpec(mesh, value_layout(used)), whole, weight.shape)
        back = Conversion(partial, ShardingSpec(mesh, gradient_layout(used)), weight.shape)
        tensor = Converted.apply(self.fetch(weight), there, back)
        if there.steps:
            rebuildable(tensor, lambda: there(self.value(weight, torch.float32)))
        return tensor

    def blank(self, weight: ManagedWeight, whole: bool = False) -> Tensor:
        """An fp32 tensor of the weight's shape, with no memory."""
        return self._blank.expand(weight.shape if whole else weight.used_shape)

    def receiver(self, weight: ManagedWeight) -> Tensor:
        """A `blank` whose gradient becomes the weight's. Autograd would round a 16-bit tensor's gradient to 16 bits."""
        return _Fetch.apply(self.track(weight), self, weight, None)

    def value(self, weight: ManagedWeight, dtype: torch.dtype | None = None) -> Tensor:
        tensor, store = self.prefetcher.get(weight), weight.store
        if tensor is store.value and dtype is torch.float32:
            return store.widened()
        return tensor if dtype is None else pool.cast(tensor, dtype)

    def project(self, x: Tensor, weight: ManagedWeight, bias: Tensor | None, transposed: bool) -> Tensor:
        """A linear layer. Its backward adds straight into the gradient, with no weight-sized temporary."""
        dtype = self.product_dtype(x.dtype)
        bias = None if bias is None else bias.to(dtype)
        result = _Project.apply(self.track(weight), self, weight, x, bias, transposed, dtype)
        if self.narrow_products and result.dtype is torch.float32:
            # Rounded now, so that backward sees the very values that forward used.
            narrow = pool.copy(result.detach(), torch.bfloat16)
            result.detach().copy_(narrow)
            rebuildable(result, lambda: pool.copy(narrow, torch.float32))
        return result

    def look_up(self, ids: Tensor, weight: ManagedWeight, padding: int | None) -> Tensor:
        """An embedding, likewise."""
        return _LookUp.apply(self.track(weight), self, weight, ids, padding)

    def multiply(
        self, x: Tensor, weight: ManagedWeight, transposed: bool, bias: Tensor | None = None, wide: bool = False
    ) -> Tensor:
        """x [..., in] times the weight, which is [out, in], or [in, out] if ``transposed``. Outside autograd."""
        matrix = self.value(weight, x.dtype)
        operands = as_rows(x), matrix if transposed else matrix.T
        result = wide_product(*operands) if wide else pool.product(*operands, bias)
        # Resized and not viewed: autograd forbids changing a returned view in place, and will not add into one.
        return result.resize_(*x.shape[:-1], result.shape[1])

    def add_outer_product(self, weight: ManagedWeight, x: Tensor, grad: Tensor, transposed: bool) -> None:
        """Add a linear layer's share to its weight's gradient, given its input and its result's gradient."""
        x, rows = pool.cast(as_rows(x), grad.dtype), as_rows(grad)
        left, right = (x.T, rows) if transposed else (rows.T, x)
        self.accumulate(weight, lambda: wide_product(left, right), lambda total: add_product(total, left, right))

    def accumulate(self, weight: ManagedWeight, first: Callable[[], Tensor], more: Callable[[Tensor], Any]) -> None:
        """Start the weight's gradient with ``first()``, or add to it with ``more``."""
        if weight.unreduced is None:
            weight.unreduced = first()
        else:
            more(weight.unreduced)
        if self._traffic.gradient_added(weight):
            self.prefetcher.done_with(weight)

    def put_off(self, weight_gradient: Callable[[], None]) -> None:
        """Nothing in backward needs a weight's gradient, so a few can wait to fill the time of a collective."""
        (self._waiting if self.deferred is None else self.deferred).append(weight_gradient)
        self.catch_up(self.most_waiting)

    def catch_up(self, leave: int = 0) -> None:
        with torch.no_grad():
            while len(self._waiting) > leave:
                self._waiting.popleft()()

    def narrow(self, tensor: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """A 16-bit copy, shared by the products that read the same tensor one after another."""
        if tensor.dtype is dtype:
            return tensor.detach()
        if not self._trusts_versions:
            return pool.copy(tensor.detach(), dtype)
        last, version = self._narrowed, compat.version_of(tensor)
        if last is None or last.source() is not tensor or last.version != version or last.copy.dtype is not dtype:
            self._narrowed = None
            last = self._narrowed = _Narrowed(
                weakref.ref(tensor, self._forget), version, pool.copy(tensor.detach(), dtype)
            )
        return last.copy

    def _forget(self, source: weakref.ref[Tensor]) -> None:
        if self._narrowed and self._narrowed.source is source:
            self._narrowed = None

    def track(self, weight: ManagedWeight) -> Tensor | None:
        """Count one more use that backward will come to. Returns an input for its autograd node, if it gets one."""
        if not (weight.trainable and torch.is_grad_enabled()):
            return None
        weight.open_uses += not compat.in_backward()
        return self._anchor


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, fetcher: Fetcher, weight: ManagedWeight, dtype: torch.dtype | None) -> Tensor:
        ctx.fetcher, ctx.weight = fetcher, weight
        return (fetcher.blank(weight) if dtype is None else fetcher.value(weight, dtype)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.fetcher.require_own_backward()

        def first() -> Tensor:
            # Autograd may hand the same tensor to another node, unless its maker says otherwise.
            if getattr(grad, "is_disposable", False):
                return grad
            return pool.copy(grad.to_dense(), torch.float32)

        ctx.fetcher.accumulate(ctx.weight, first, lambda total: total.add_(grad))
        return None, None, None, None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Any,
        fetcher: Fetcher,
        weight: ManagedWeight,
        x: Tensor,
        bias: Any,
        transposed: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.fetcher, ctx.weight, ctx.transposed = fetcher, weight, transposed
        # Autograd would widen x's gradient in a pass of its own. A GPU's product can write it wide at once.
        ctx.wide = x.is_cuda and x.dtype is torch.float32
        ctx.remake, *sources = getattr(x, "made_from", (Tensor.detach,))
        x = fetcher.narrow(x, dtype) if dtype.itemsize == 2 else x.to(dtype)
        if anchor is not None:
            ctx.save_for_backward(*sources or [fetcher.narrow(x) if fetcher.narrow_products else x])
        return fetcher.multiply(x, weight, transposed, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        fetcher, weight, transposed = ctx.fetcher, ctx.weight, ctx.transposed
        fetcher.require_own_backward()
        trains, _, _, needs_x, needs_bias, *_ = ctx.needs_input_grad
        remake, saved = ctx.remake, ctx.saved_tensors
        if trains and fetcher.deferred is not None and len(saved) > 1:
            # The wait will be long, so hold no more than the input itself.
            x = remake(*saved)
            remake, saved = Tensor.detach, [fetcher.narrow(x) if fetcher.narrow_products else x]
            del x
        rows = as_rows(grad)
        x_grad = None
        if needs_x:
            x_grad = fetcher.multiply(rows, weight, not transposed, wide=ctx.wide)
            x_grad.resize_(*grad.shape[:-1], x_grad.shape[1])
        if trains:
            fetcher.put_off(lambda: fetcher.add_outer_product(weight, remake(*saved), rows, transposed))
        return None, None, None, x_grad, rows.sum(0) if needs_bias else None, None, None


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, fetcher: Fetcher, weight: ManagedWeight, ids: Tensor, padding: Any) -> Tensor:
        ctx.fetcher, ctx.weight, ctx.padding = fetcher, weight, padding
        ctx.save_for_backward(ids)
        return F.embedding(ids, fetcher.value(weight)).float().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.fetcher.require_own_backward()
        shape = ctx.weight.used_shape
        ids, rows = ctx.saved_tensors[0].reshape(-1).long(), grad.reshape(-1, shape[1])
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding % shape[0])[:, None], 0.0)

        def add(total: Tensor) -> Tensor:
            # Each of these adds in a fixed order on its own device only.
            return total.index_add_(0, ids, rows) if total.is_cpu else total.index_put_((ids,), rows, accumulate=True)

        ctx.fetcher.accumulate(ctx.weight, lambda: add(pool.empty(shape, rows).zero_()), add)
        return None, None, None, None, None
