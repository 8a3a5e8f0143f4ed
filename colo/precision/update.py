"""Run an ordinary torch optimizer on the exact fp32 values of weights, however they are stored.

The optimizer never sees the model's parameters. It owns one fp32 *handle* for each weight. An fp32 weight's handle
shares its memory. A 16-bit weight's handle has the right shape but no memory, until that weight's turn in the update.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor, optim

from colo import compat
from colo.errors import ColoError
from colo.precision import fused_adamw
from colo.precision.average import WeightAverage
from colo.precision.stores import Memory, Store

OptimizerFactory: TypeAlias = Callable[[list[tuple[str, Tensor]]], optim.Optimizer]

# How many elements are widened or paged in for one call of the optimizer.
_CPU_BUCKET = 1 << 20
_GPU_BUCKET = 1 << 26
# How many squares go into one fp32 sum on a CPU. A longer sum loses digits.
_SQUARES_PER_SUM = 1 << 18


class Trained(Protocol):
    """What the update needs of a weight."""

    name: str
    grad: Tensor | None  # this rank's shard, fully reduced, in fp32

    @property
    def store(self) -> Store: ...


class Updater:
    """Owns the optimizer, and applies the weights' gradients with it."""

    _ADAMW_KINDS: tuple[type, ...] = (optim.AdamW, optim.Adam)  # the classes whose step the GPU kernel can stand in for

    def __init__(
        self, weights: Sequence[Trained], factory: OptimizerFactory | None, memory: Memory, elementwise: bool = True
    ) -> None:
        """Unless the optimizer is ``elementwise``, it gets all weights in one call. With no factory, there is none."""
        self._weights = weights
        self._memory = memory
        self._in_one_call = not elementwise
        self.handles = {weight.name: self._idle_data(weight).requires_grad_() for weight in weights}
        # By weight name, the rank that keeps a sharded weight's optimizer state whole. See `WholeWeightUpdater`.
        self.owners: dict[str, int] = {}
        self.average: WeightAverage | None = None
        self.optimizer: Any = None  # a `torch.optim.Optimizer`, unless the engine only evaluates
        self._has_kernel = False
        if factory is not None:
            self.optimizer = self._make_optimizer(factory)
            self._has_kernel = memory.device.type == "cuda" and fused_adamw.kernel_works(memory.device)

    def squared_norm(self, weights: Sequence[Trained]) -> Tensor | None:
        """The sum of the squares of these weights' gradients, in float64. None if they have no gradients."""
        grads = [weight.grad for weight in weights if weight.grad is not None]
        if not grads:
            return None
        if not grads[0].is_cpu:
            return torch.stack(compat.norm_of_each(grads)).double().square().sum()
        sums = []
        for grad in grads:
            for piece in grad.view(-1).split(_SQUARES_PER_SUM):
                sums.append(piece.dot(piece))
            self._memory.release(grad)
        return torch.stack(sums).double().sum()

    def step(self, divisor: Tensor | None, skip: Tensor) -> None:
        """Update by the gradients over ``divisor``, unless ``skip`` is true, and drop the gradients.

        Both are scalars on the computing device. The divisor does the clipping, and undoes a loss scale.
        """
        weights = [weight for weight in self._weights if weight.grad is not None]
        if divisor is not None:
            divisor = divisor.to(self._memory.device, torch.float32)
        if self.average:
            self.average.before_update()
        self._step(weights, divisor, skip)
        for weight in weights:
            weight.grad = None
        if self.average:
            self.average.advance(skip)

    def _step(self, weights: Sequence[Trained], divisor: Tensor | None, skip: Tensor) -> None:
        if self._has_kernel and fused_adamw.is_plain_adamw(self.optimizer, self._ADAMW_KINDS):
            self._step_by_kernel(weights, divisor, skip)
        else:
            self._step_by_optimizer(weights, divisor, skip)

    def _step_by_kernel(self, weights: Sequence[Trained], divisor: Tensor | None, skip: Tensor) -> None:
        gradients = {}
        for weight in weights:
            assert weight.grad is not None
            gradients[self.handles[weight.name]] = (weight.store, weight.grad)
        if divisor is None:
            divisor = skip.new_ones((), dtype=torch.float32)
        fused_adamw.step(self.optimizer, gradients, divisor, skip)

    def _step_by_optimizer(self, weights: Sequence[Trained], divisor: Tensor | None, skip: Tensor) -> None:
        if divisor is not None and divisor.is_cpu and divisor == 1:
            divisor = None  # spares a pass that writes the gradients back
        skips_on_device = self._can_skip_on_device(weights)
        if not skips_on_device and skip.item():
            return
        if compat.scales_in_kernel(self.optimizer):
            # torch's fused optimizers divide and skip by themselves, if told through these two attributes.
            self.optimizer.grad_scale = divisor  # type: ignore[attr-defined]
            self.optimizer.found_inf = skip.float() if skips_on_device else None  # type: ignore[attr-defined]
            divisor = None
        for bucket in self._buckets(weights):
            self._update(bucket, divisor)

    def _can_skip_on_device(self, weights: Sequence[Trained]) -> bool:
        """Whether the optimizer's kernel can decide to skip, which spares the host a wait for the GPU."""
        if self._memory.device.type == "cpu" or not compat.scales_in_kernel(self.optimizer):
            return False
        if _is_stateless(self.optimizer):
            return True
        # A kernel that skips leaves new state unset, so it must not be the one to skip a weight's first step.
        return all(self.optimizer.state.get(self.handles[weight.name]) for weight in weights)

    def _buckets(self, weights: Sequence[Trained]) -> Iterator[list[Trained]]:
        """The weights of each call of the optimizer. There is one call even for no weights, which a scheduler expects.

        Only a few weights are widened or paged in at once, or 16 bits and offload would save no peak memory.
        """
        if self._in_one_call or not weights:
            yield list(weights)
            return
        limit = _CPU_BUCKET if self._memory.device.type == "cpu" else _GPU_BUCKET
        bucket: list[Trained] = []
        elements = 0
        for weight in weights:
            bucket.append(weight)
            if self._memory.offloaded or not weight.store.in_place:
                elements += weight.store.value.numel()
            if elements >= limit:
                yield bucket
                bucket = []
                elements = 0
        if bucket:
            yield bucket

    def _update(self, bucket: Sequence[Trained], divisor: Tensor | None) -> None:
        """One call of the optimizer. It passes over the handles of other weights, since they have no ``.grad``."""
        with ExitStack() as stack:
            exact_values = [stack.enter_context(weight.store.opened()) for weight in bucket]
            for weight, exact in zip(bucket, exact_values, strict=True):
                assert weight.grad is not None
                if divisor is not None:
                    weight.grad.div_(divisor)
                handle = self.handles[weight.name]
                handle.data = exact
                handle.grad = weight.grad
            self.optimizer.step()
            for weight, exact in zip(bucket, exact_values, strict=True):
                handle = self.handles[weight.name]
                if handle.data_ptr() != exact.data_ptr():  # the optimizer assigned to `.data`
                    exact.copy_(handle.detach())
        for weight in bucket:
            self._put_away(weight)

    def _put_away(self, weight: Trained) -> None:
        """Free what a weight's update needed, before the next bucket's begins."""
        assert weight.grad is not None
        handle = self.handles[weight.name]
        handle.grad = None
        handle.data = self._idle_data(weight)
        if self._memory.offloaded:
            self._memory.release(*weight.store.tensors, weight.grad, *self._offload_state(handle))
        weight.grad = None

    def _offload_state(self, handle: Tensor) -> list[Tensor]:
        """The handle's weight-sized optimizer state. What the optimizer has just made is first moved to the offload."""
        state = self.optimizer.state.get(handle, {})
        offloaded = []
        for key, value in state.items():
            if not isinstance(value, Tensor) or value.ndim == 0 or value.shape != handle.shape:
                continue
            if not self._memory.holds(value):
                state[key] = self._memory.allocate(value.shape, value.dtype).copy_(value)
            offloaded.append(state[key])
        return offloaded

    def _idle_data(self, weight: Trained) -> Tensor:
        """What a weight's handle holds between updates."""
        value = weight.store.value
        if weight.store.in_place:
            return value.detach()
        return value.new_zeros((), dtype=torch.float32).expand(value.shape)

    def _make_optimizer(self, factory: OptimizerFactory) -> optim.Optimizer:
        named = list(self.handles.items())
        if not named:
            # A pipeline stage may have nothing to train, and torch refuses an empty optimizer.
            named = [("", torch.zeros(1, device=self._memory.device, requires_grad=True))]
        given = {id(tensor) for _, tensor in named}
        optimizer = factory(named)
        for group in optimizer.param_groups:
            if any(id(tensor) not in given for tensor in group["params"]):
                raise ColoError(
                    "The optimizer factory must use the (name, tensor) pairs that it is given, not the model's own."
                )
        return optimizer


def _is_stateless(optimizer: optim.Optimizer) -> bool:
    return isinstance(optimizer, optim.SGD) and not any(group["momentum"] for group in optimizer.param_groups)
