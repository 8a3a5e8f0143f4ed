"""Run a step's micro-batches through this rank's stages. Accumulation is the case of one stage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from colo.pipeline import batches
from colo.pipeline.host_values import HostValues
from colo.pipeline.objective import Objective
from colo.pipeline.timeline import Timeline
from colo.pipeline.timetable import Action, Message, Timetable
from colo.pipeline.transport import Transport
from colo.pipeline.weight_runtime import WeightRuntime
from colo.tensor import Mesh
from colo.tensor.python_state import without_a_trace
from colo.tensor.seeds import reseed


class Stage(Protocol):
    def __call__(self, batch: Any, received: Sequence[Tensor], seed: int) -> Any:
        """The values for the next stage, or from the last stage this rank's share of the loss and metrics by name."""

    def border(self, outgoing: bool) -> list[tuple[tuple[int, ...], torch.dtype, bool]]:
        """The shape and dtype of each value that comes in or goes out, and whether it has a gradient."""


@dataclass(frozen=True)
class WholeModel:
    """The model's own forward, as the only stage."""

    objective: Objective
    device: torch.device
    with_metrics: bool
    copies: int  # how many ranks run the same rows

    def __call__(self, batch: Any, received: Sequence[Tensor], seed: int) -> dict[str, Tensor]:
        reseed(self.device, seed)
        uploaded = upload(batch, self.device)
        pairs = zip(batches.tensors_in(uploaded), batches.tensors_in(batch), strict=True)
        with HostValues(pairs) if self.device.type == "cuda" else nullcontext():
            results = self.objective(uploaded, self.with_metrics)
        return results if self.copies == 1 else {name: value / self.copies for name, value in results.items()}

    def border(self, outgoing: bool) -> list[tuple[tuple[int, ...], torch.dtype, bool]]:
        return []


class MicroBatchWork(NamedTuple):
    """One micro-batch, with this rank's stages for it."""

    batch: Any  # on the host
    share: float
    seed: int
    stages: Mapping[int, Stage]
    model: nn.Module


@dataclass
class _InFlight:
    received: list[Tensor]
    outputs: list[Tensor]
    deferred: list[Callable[[], None]] = field(default_factory=list)


class Runner:
    """One step or one evaluation."""

    def __init__(
        self,
        model: WeightRuntime,
        mesh: Mesh,
        timetable: Timetable,
        work: Sequence[MicroBatchWork],
        device: torch.device,
        loss_scale: Tensor | None = None,
    ) -> None:
        self._model, self._work, self._device, self._loss_scale = model, work, device, loss_scale
        self._last = timetable.stages - 1
        self._actions = timetable.rows[mesh.coordinates()[0] if self._last else 0]
        self._transport = Transport(mesh, timetable, device, self._buffers)
        self._in_flight: dict[tuple[int, int], _InFlight] = {}
        self._totals: dict[str, Tensor] = {}
        self.timeline = Timeline(device)

    def run(self, training: bool) -> dict[str, Tensor]:
        """This rank's share of the mean loss and of each metric's sum; nothing, unless it holds the last stage."""
        last_forward = max(at for at, action in enumerate(self._actions) if action.kind == "F")
        lowered = not isinstance(self._work[0].stages.get(0), WholeModel)
        with torch.set_grad_enabled(training), self._model.running(training, lowered):
            self._transport.start_transfers(0)
            for at, action in enumerate(self._actions):
                {"F": self._forward, "W": self._weight_gradients}.get(action.kind, self._backward)(action)
                self._transport.start_transfers(at + 1)
                if at == last_forward:
                    self._model.forwards_done()
            self._transport.settle()
        return self._totals

    def _forward(self, action: Action) -> None:
        _, index, number = action
        work = self._work[number]
        stage = work.stages[index]
        received = self._transport.receive(Message(True, index, number)) if index else []
        for tensor, (_, _, has_grad) in zip(received, stage.border(outgoing=False), strict=True):
            tensor.requires_grad_(has_grad and torch.is_grad_enabled())
        buffers = nullcontext() if work.share else without_a_trace(work.model)
        with self.timeline.span(action), buffers, self._model.forward_pass():
            result = stage(work.batch, received, work.seed)
        if index < self._last:
            self._transport.send(action.message, result)
            outputs = [t for t, (_, _, has_grad) in zip(result, stage.border(outgoing=True), strict=True) if has_grad]
        else:
            outputs = [result["loss"]]
            for name, value in result.items():
                weight = work.share if name == "loss" else float(work.share > 0)
                self._totals[name] = self._totals.get(name, 0.0) + value.detach().double() * weight
        if torch.is_grad_enabled():
            self._in_flight[index, number] = _InFlight([t for t in received if t.requires_grad], outputs)

    def _backward(self, action: Action) -> None:
        kind, index, number = action
        state = self._in_flight[index, number] if kind == "I" else self._in_flight.pop((index, number))
        if index < self._last:
            grads = self._transport.receive(Message(False, index, number))
            self._transport.settle(Message(True, index + 1, number))
        else:
            grads = [torch.full_like(state.outputs[0], self._work[number].share)]
            if self._loss_scale is not None:
                grads[0] *= self._loss_scale
        pairs = [(output, grad) for output, grad in zip(state.outputs, grads, strict=True) if output.requires_grad]
        with self.timeline.span(action):
            if pairs:
                deferred = state.deferred if kind == "I" else None
                self._model.backward([output for output, _ in pairs], [grad for _, grad in pairs], deferred)
        if index:
            grads = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in state.received]
            self._transport.send(action.message, grads)
        state.received, state.outputs = [], []

    def _weight_gradients(self, action: Action) -> None:
        deferred = self._in_flight.pop((action.stage, action.micro_batch)).deferred
        with self.timeline.span(action), torch.no_grad():
            while deferred:
                deferred.pop(0)()

    def _buffers(self, message: Message) -> list[Tensor]:
        forward, index, number = message
        border = self._work[number].stages[index].border(outgoing=not forward)
        wanted = [(shape, dtype) for shape, dtype, has_grad in border if forward or has_grad]
        return [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in wanted]


def upload(batch: Any, device: torch.device) -> Any:
    if device.type == "cuda":
        # A copy from pageable memory may wait for the GPU's queue.
        leaves, _, rebuild = batches.flatten(batch)
        batch = rebuild([_pinned(leaf) for leaf in leaves])
    return batches.to_device(batch, device)


def _pinned(leaf: Any) -> Any:
    can_pin = isinstance(leaf, Tensor) and leaf.is_cpu and leaf.layout is torch.strided
    return leaf.contiguous().pin_memory() if can_pin else leaf
