"""Fetch on use: the op hook that gives each operator the weight it needs and collects its gradient in fp32."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from colo import compat
from colo.errors import ColoError
from colo.parallel.prefetch import Prefetcher
from colo.parallel.traffic import ManagedWeight, Traffic
from colo.planner.kernels import as_rows
from colo.tensor import ColoParameter, Operation, OpHook, pool, rebuildable

_CONVOLUTIONS = frozenset(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))


class FetchOnUse(OpHook):
    """To the model, every weight looks whole, fp32 and on the device. Autograd never holds on to a fetched copy."""

    def __init__(
        self, weights: dict[int, ManagedWeight], traffic: Traffic, device: torch.device, narrow_products: bool
    ) -> None:
        self._weights, self._traffic, self._device = weights, traffic, device
        self.prefetcher = Prefetcher(traffic)
        self.narrow_products = narrow_products  # keep the operands and results of fp32 products in bf16
        self.deferred: list[Callable[[], None]] | None = None  # where a zero-bubble schedule wants weight gradients
        self.most_waiting = 0
        self.in_forward = False
        self._waiting: deque[Callable[[], None]] = deque()
        # Gradients bypass `.grad`. This input only makes autograd call back.
        self._anchor = torch.zeros((), device=device, requires_grad=True)
        self._blank = torch.zeros((), device=device)
        self._lent: list[tuple[ManagedWeight, Tensor, int]] = []
        self._narrowed: tuple[Any, int, Any] = (lambda: None, 0, lambda: None)

    def begin(self, training: bool) -> None:
        self.prefetcher.begin(training)
        self._waiting.clear()
        self._lent.clear()

    def require_own_backward(self) -> None:
        if self.in_forward:
            raise ColoError(
                "The model runs autograd inside its forward, which colo cannot follow through weights that are "
                "sharded, offloaded or in bf16. Use parallel=ddp and precision=fp32."
            )

    def execute(self, operation: Operation) -> Any:
        if any(id(parameter) not in self._weights for parameter in operation.parameters):
            return operation.run()
        if operation.function is torch.autograd.grad:
            self.require_own_backward()
        if not operation.reads_values:
            if operation.name in ("requires_grad", "is_leaf", "grad", "grad_fn"):
                return operation.run()
            return operation.run(lambda parameter: self._blank.expand(self._weights[id(parameter)].used_shape))
        if (result := self._shortcut(operation)) is not None:
            return result
        if operation.name in ("__set__", "requires_grad_", "register_hook"):
            raise self._changed(self._weights[id(operation.parameters[0])])
        if operation.name == "data":
            # Unlike `.data`, this shares the version counter, so a later change in place is seen.
            operation = Operation(Tensor.detach, operation.args, {}, operation.parameters)
        dtype = self._product_dtype(self._blank) if operation.name in _CONVOLUTIONS else torch.float32
        earlier = len(self._lent)
        result = operation.run(lambda parameter: self._lend(parameter, dtype))
        if operation.name != "detach":
            self.check_unchanged(earlier)
        return result

    def fetch(self, parameter: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight as a plain tensor whose gradient comes back here."""
        weight = self._weights[id(parameter)]
        tensor = _Fetch.apply(self._track(weight), self, weight, dtype)
        if tensor.data_ptr() != weight.store.value.data_ptr():
            rebuildable(tensor, lambda: self.value(weight, dtype))
        return tensor

    def value(self, weight: ManagedWeight, dtype: torch.dtype | None = None) -> Tensor:
        tensor, store = self.prefetcher.get(weight), weight.store
        if tensor is store.value and dtype is torch.float32:
            return store.widened()
        return tensor if dtype is None else pool.cast(tensor, dtype)

    def check_unchanged(self, start: int = 0) -> None:
        while len(self._lent) > start:
            weight, tensor, version = self._lent.pop()
            is_only_copy = weight.spec.mesh.size == 1 and tensor.data_ptr() == weight.store.value.data_ptr()
            if compat.version_of(tensor) != version and not is_only_copy:
                raise self._changed(weight)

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

    def narrow(self, tensor: Tensor) -> Tensor:
        """A bf16 copy, shared by the products that read the same tensor one after another."""
        source, version, copy = self._narrowed[0](), self._narrowed[1], self._narrowed[2]()
        if source is not tensor or version != compat.version_of(tensor) or copy is None:
            copy = pool.cast(tensor.detach(), torch.bfloat16)
            self._narrowed = weakref.ref(tensor), compat.version_of(tensor), weakref.ref(copy)
        return copy

    def _lend(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        tensor = self.fetch(parameter, dtype)
        self._lent.append((self._weights[id(parameter)], tensor, compat.version_of(tensor)))
        return tensor

    def _changed(self, weight: ManagedWeight) -> ColoError:
        return ColoError(
            f"The model changes or hooks its weight {weight.name} during forward, which would reach only a copy of it. "
            "Compute a new tensor from the weight instead, or make it a buffer."
        )

    def _track(self, weight: ManagedWeight) -> Tensor | None:
        if not (weight.trainable and torch.is_grad_enabled()):
            return None
        weight.open_uses += not compat.in_backward()
        return self._anchor

    def _product_dtype(self, operand: Tensor) -> torch.dtype:
        kind = self._device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else operand.dtype

    def _shortcut(self, operation: Operation) -> Tensor | None:
        """Products and look-ups add straight into the gradient, with no weight-sized temporary."""
        function, args, kwargs = operation.function, operation.args, operation.kwargs
        if function is F.linear and not kwargs:
            return self._project(args[0], args[1], args[2] if len(args) > 2 else None, transposed=False)
        if function is torch.addmm and not kwargs and len(args) == 3:
            return self._project(args[1], args[2], args[0], transposed=True)
        plain = kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq")
        if function is F.embedding and len(args) == 2 and plain and isinstance(args[1], ColoParameter):
            weight = self._weights[id(args[1])]
            return _LookUp.apply(self._track(weight), self, weight, args[0], kwargs.get("padding_idx"))
        return None

    def _project(self, x: Tensor, matrix: Tensor, bias: Tensor | None, transposed: bool) -> Tensor | None:
        if isinstance(x, ColoParameter) or not isinstance(matrix, ColoParameter) or matrix.ndim != 2:
            return None
        if bias is not None and bias.ndim != 1:
            return None
        weight, dtype = self._weights[id(matrix)], self._product_dtype(x)
        if bias is not None:
            bias = (self.fetch(bias) if isinstance(bias, ColoParameter) else bias).to(dtype)
        result = _Project.apply(self._track(weight), self, weight, x, bias, transposed, dtype)
        if self.narrow_products and result.dtype is torch.float32:
            # Rounded now, so that backward sees the very values that forward used.
            narrow = pool.copy(result.detach(), torch.bfloat16)
            result.detach().copy_(narrow)
            rebuildable(result, lambda: pool.copy(narrow, torch.float32))
        return result


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, hook: FetchOnUse, weight: ManagedWeight, dtype: torch.dtype) -> Tensor:
        ctx.hook, ctx.weight = hook, weight
        return hook.value(weight, dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.hook.require_own_backward()

        def first() -> Tensor:
            # Autograd may hand the same tensor to another node, unless its maker says otherwise.
            if getattr(grad, "is_disposable", False):
                return grad
            return pool.copy(grad.to_dense(), torch.float32)

        ctx.hook.accumulate(ctx.weight, first, lambda total: total.add_(grad))
        return None, None, None, None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Any,
        hook: FetchOnUse,
        weight: ManagedWeight,
        x: Tensor,
        bias: Any,
        transposed: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.hook, ctx.weight, ctx.transposed, ctx.shape = hook, weight, transposed, x.shape
        ctx.remake, *sources = getattr(x, "made_from", (Tensor.detach,))
        x = hook.narrow(x) if dtype is torch.bfloat16 else x.to(dtype)
        if anchor is not None:
            ctx.save_for_backward(*sources or [hook.narrow(x) if hook.narrow_products else x])
        matrix = hook.value(weight, x.dtype)
        result = pool.product(as_rows(x), matrix if transposed else matrix.T, bias)
        # Resized and not viewed: autograd forbids changing a returned view in place, and will not add into one.
        return result.resize_(*x.shape[:-1], result.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.hook.require_own_backward()
        hook, weight, (trains, _, _, needs_x, needs_bias, *_) = ctx.hook, ctx.weight, ctx.needs_input_grad
        remake, saved = ctx.remake, ctx.saved_tensors
        if trains and hook.deferred is not None and len(saved) > 1:
            # The wait will be long, so hold no more than the input itself.
            remake, saved = Tensor.detach, [hook.narrow(remake(*saved)) if hook.narrow_products else remake(*saved)]
        rows, x_grad = as_rows(grad), None
        if needs_x:
            matrix = hook.value(weight, grad.dtype)
            x_grad = pool.product(rows, matrix.T if ctx.transposed else matrix).resize_(ctx.shape)
            del matrix

        def weight_grad() -> None:
            x = pool.cast(as_rows(remake(*saved)), rows.dtype)
            left, right = (x.T, rows) if ctx.transposed else (rows.T, x)
            in_fp32 = rows.dtype is torch.float32
            hook.accumulate(
                weight,
                lambda: pool.cast(pool.product(left, right), torch.float32),
                lambda total: total.addmm_(left, right) if in_fp32 else total.add_(left @ right),
            )

        if trains:
            hook.put_off(weight_grad)
        return None, None, None, x_grad, rows.sum(0) if needs_bias else None, None, None


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, hook: FetchOnUse, weight: ManagedWeight, ids: Tensor, padding: Any) -> Tensor:
        ctx.hook, ctx.weight, ctx.padding = hook, weight, padding
        ctx.save_for_backward(ids)
        return F.embedding(ids, hook.value(weight)).float().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.hook.require_own_backward()
        shape = ctx.weight.used_shape
        ids, rows = ctx.saved_tensors[0].reshape(-1).long(), grad.reshape(-1, shape[1])
        if ctx.padding is not None:
            rows = rows.masked_fill((ids == ctx.padding % shape[0])[:, None], 0.0)

        def add(total: Tensor) -> Tensor:
            # Each of these adds in a fixed order on its own device only.
            return total.index_add_(0, ids, rows) if total.is_cpu else total.index_put_((ids,), rows, accumulate=True)

        ctx.hook.accumulate(ctx.weight, lambda: add(pool.empty(shape, rows).zero_()), add)
        return None, None, None, None, None
