"""Run an ordinary torch optimizer on the exact fp32 values of weights, however they are stored."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Protocol, TypeAlias

import torch
from torch import Tensor, optim

from colo import compat
from colo.errors import ColoError
from colo.precision import fused_adamw
from colo.precision.stores import Memory, Store

OptimizerFactory: TypeAlias = Callable[[list[tuple[str, Tensor]]], optim.Optimizer]


class Trained(Protocol):
    name: str
    grad: Tensor | None

    @property
    def store(self) -> Store: ...


def squares_of(grad: Tensor) -> list[Tensor]:
    """Sums of squares of a CPU tensor's pieces, since one long fp32 sum loses digits. Kept until the tensor changes."""
    version, squares = getattr(grad, "squares", (None, []))
    if version != compat.version_of(grad):
        squares = [piece.dot(piece) for piece in grad.view(-1).split(1 << 18)]
        grad.squares = compat.version_of(grad), squares  # type: ignore[attr-defined]
    return squares


class Updater:
    """The optimizer owns one fp32 handle for each weight, which has memory only while that weight is updated."""

    def __init__(
        self, weights: Sequence[Trained], factory: OptimizerFactory, memory: Memory, elementwise: bool = True
    ) -> None:
        """Unless the optimizer is ``elementwise``, it gets all weights in one call, where they are on the device."""
        self._weights, self._memory = weights, memory
        self._in_one_piece = not elementwise and not memory.offloaded
        self.handles = {weight.name: self._resting(weight).requires_grad_() for weight in weights}
        # A pipeline stage may have nothing to train, and torch refuses an empty optimizer.
        spare = [("", torch.zeros(1, device=memory.device, requires_grad=True))]
        self.optimizer = factory(list(self.handles.items()) or spare)
        given = {id(tensor) for tensor in (*self.handles.values(), spare[0][1])}
        if any(id(tensor) not in given for group in self.optimizer.param_groups for tensor in group["params"]):
            raise ColoError(
                "The optimizer factory must use the (name, tensor) pairs that it is given, not the model's own."
            )
        self._has_kernel = memory.device.type == "cuda" and fused_adamw.kernel_works(memory.device)

    def squared_norm(self, weights: Sequence[Trained]) -> Tensor | None:
        """The sum of the squares of these weights' gradients, in float64."""
        grads = [weight.grad for weight in weights if weight.grad is not None]
        if grads and not grads[0].is_cpu:
            return torch.stack(torch._foreach_norm(grads)).double().square().sum()
        squares = []
        for grad in grads:
            squares += squares_of(grad)
            self._memory.release(grad)
        return torch.stack(squares).double().sum() if squares else None

    def step(self, divisor: Tensor | None, skip: Tensor) -> None:
        """Update by the gradients over ``divisor``, unless ``skip`` is true, and drop the gradients."""
        weights = [weight for weight in self._weights if weight.grad is not None]
        divisor = None if divisor is None else divisor.to(self._memory.device, torch.float32)
        if self._has_kernel and fused_adamw.is_plain_adamw(self.optimizer):
            gradients = {self.handles[w.name]: (w.store, w.grad) for w in weights if w.grad is not None}
            divisor = skip.new_ones((), dtype=torch.float32) if divisor is None else divisor
            fused_adamw.step(self.optimizer, gradients, divisor, skip)
        else:
            self._step_in_pieces(weights, divisor, skip)
        for weight in weights:
            weight.grad = None

    def _step_in_pieces(self, weights: Sequence[Trained], divisor: Tensor | None, skip: Tensor) -> None:
        in_kernel = compat.scales_in_kernel(self.optimizer)
        # Reading `skip` would wait for the GPU. A kernel that skips leaves new state unset, so not on a first step.
        blind = in_kernel and self._memory.device.type != "cpu" and all(self._has_state(w) for w in weights)
        if divisor is not None and divisor.is_cpu and divisor == 1:
            divisor = None  # spares the kernel writing the gradients back
        if blind or not skip.item():
            if in_kernel:
                self.optimizer.grad_scale = divisor  # type: ignore[attr-defined]
                self.optimizer.found_inf = skip.float() if blind else None  # type: ignore[attr-defined]
            for piece in self._pieces(weights):
                self._update(piece, None if in_kernel else divisor)

    def _has_state(self, weight: Trained) -> bool:
        stateless = isinstance(self.optimizer, optim.SGD) and not any(
            g["momentum"] for g in self.optimizer.param_groups
        )
        return stateless or bool(self.optimizer.state.get(self.handles[weight.name]))

    def _resting(self, weight: Trained) -> Tensor:
        value = weight.store.value
        return value.detach() if weight.store.in_place else value.new_zeros((), dtype=torch.float32).expand(value.shape)

    def _pieces(self, weights: Sequence[Trained]) -> Iterator[list[Trained]]:
        """Only a few weights are widened or paged in at once, or the split would save no peak memory."""
        limit = 1 << (20 if self._memory.device.type == "cpu" else 26)
        piece: list[Trained] = []
        size = 0
        for weight in weights:
            piece.append(weight)
            if self._memory.offloaded or not weight.store.in_place:
                size += weight.store.value.numel()
            if size >= limit and not self._in_one_piece:
                yield piece
                piece, size = [], 0
        if piece or not weights:
            yield piece

    def _update(self, piece: Sequence[Trained], divisor: Tensor | None) -> None:
        with ExitStack() as stack:
            opened = {weight.name: stack.enter_context(weight.store.opened()) for weight in piece}
            for weight in piece:
                assert weight.grad is not None
                handle = self.handles[weight.name]
                handle.data = opened[weight.name]
                handle.grad = weight.grad if divisor is None else weight.grad.div_(divisor)
            self.optimizer.step()
            for name, exact in opened.items():
                if self.handles[name].data_ptr() != exact.data_ptr():  # the optimizer assigned to `.data`
                    exact.copy_(self.handles[name].detach())
        for weight in piece:
            assert weight.grad is not None
            handle = self.handles[weight.name]
            handle.grad, handle.data = None, self._resting(weight)
            if self._memory.offloaded:
                self._memory.release(*weight.store.tensors, weight.grad, *self._offload_state(handle))
            weight.grad = None

    def _offload_state(self, handle: Tensor) -> Iterator[Tensor]:
        state = self.optimizer.state.get(handle, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == handle.shape:
                if not self._memory.holds(value):
                    state[key] = self._memory.allocate(value.shape, value.dtype).copy_(value)
                yield state[key]
