"""Run a step's micro-batches through this rank's stages. Gradient accumulation is the case of one stage.

The step's loss is the mean over all targets of the global batch. Each micro-batch gives the mean over its own, so its
backward starts from its share of the targets in place of 1. The gradients of all micro-batches and ranks then add up.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from colo.pipeline import batches, nests
from colo.pipeline.host_values import HostValues
from colo.pipeline.objective import SUM_PREFIX
from colo.pipeline.timeline import Timeline
from colo.pipeline.timetable import BACKWARD_INPUT, BACKWARD_WEIGHT, FORWARD, Action, Message, Timetable
from colo.pipeline.transport import Transport
from colo.pipeline.weight_runtime import WeightRuntime
from colo.tensor import Mesh
from colo.tensor.python_state import without_a_trace
from colo.tensor.seeds import reseed


class BoundaryTensor(NamedTuple):
    """A tensor that passes between two stages, as both of them know it before it is sent."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class Stage(Protocol):
    """One stage's forward pass for one shape of micro-batch."""

    def __call__(self, batch: Any, received: Sequence[Tensor], seed: int) -> Any:
        """The values for the next stage, or from the last stage this rank's share of the loss and metrics by name."""

    def boundary_tensors(self, outgoing: bool) -> list[BoundaryTensor]:
        """What goes out to the next stage, or comes in from the one before."""


@dataclass(frozen=True)
class WholeModel:
    """The model's own forward, as the only stage."""

    compute: Callable[[Any], Any]  # calls the model on a batch that is on the device
    device: torch.device
    copies: int = 1  # how many ranks run the same rows, and share out the results

    def __call__(self, batch: Any, received: Sequence[Tensor], seed: int) -> Any:
        reseed(self.device, seed)
        uploaded = upload(batch, self.device)
        if self.device.type == "cuda":
            with HostValues(zip(batches.tensors_in(uploaded), batches.tensors_in(batch), strict=True)):
                results = self.compute(uploaded)
        else:
            results = self.compute(uploaded)
        if self.copies == 1:
            return results
        return {name: value / self.copies for name, value in results.items()}

    def boundary_tensors(self, outgoing: bool) -> list[BoundaryTensor]:
        return []


class MicroBatchWork(NamedTuple):
    """One micro-batch, with this rank's stages for it."""

    batch: Any  # on the host
    share: float  # of the global batch's targets. It is 0 for a filler, which runs only to keep the ranks in step
    seed: int
    stages: Mapping[int, Stage]
    model: nn.Module


@dataclass
class _InFlight:
    """What one stage keeps of one micro-batch between its forward and its backward."""

    received: list[Tensor]  # those whose gradients go back to the stage before
    outputs: list[Tensor]  # those that backward starts from
    deferred: list[Callable[[], None]] = field(default_factory=list)  # the weight gradients that a W pass computes


class Runner:
    """One step or one evaluation: it does this rank's row of the timetable, an action at a time."""

    def __init__(
        self,
        model: WeightRuntime,
        mesh: Mesh,
        timetable: Timetable,
        work: Sequence[MicroBatchWork],
        device: torch.device,
        loss_scale: Tensor | None = None,
    ) -> None:
        self._model = model
        self._work = work
        self._device = device
        self._loss_scale = loss_scale
        self._last_stage = timetable.stages - 1
        position = mesh.coordinates()[0] if self._last_stage > 0 else 0  # a pipeline takes the mesh's first axis
        self._actions = timetable.rows[position]
        self._transport = Transport(mesh, timetable, device, self._receive_buffers)
        self._in_flight: dict[tuple[int, int], _InFlight] = {}  # by stage and micro-batch
        self._totals: dict[str, Tensor] = {}
        self._outputs: list[Any] | None = None  # by micro-batch, where they are kept and not added up
        self.timeline = Timeline(device)

    def outputs(self) -> list[Any]:
        """Forward only. What the last stage gives for each micro-batch; nothing, unless this rank holds that stage."""
        outputs = self._outputs = []
        self.run(training=False)
        return outputs

    def run(self, training: bool) -> dict[str, Tensor]:
        """This rank's share of the mean loss and of each metric's sum; nothing, unless it holds the last stage."""
        last_forward = max(index for index, action in enumerate(self._actions) if action.kind == FORWARD)
        is_lowered = not isinstance(self._work[0].stages.get(0), WholeModel)
        with torch.set_grad_enabled(training), self._model.running(training, is_lowered):
            self._transport.start_transfers(passes_done=0)
            for index, action in enumerate(self._actions):
                if action.kind == FORWARD:
                    self._forward(action)
                elif action.kind == BACKWARD_WEIGHT:
                    self._weight_gradients(action)
                else:
                    self._backward(action)
                self._transport.start_transfers(passes_done=index + 1)
                if index == last_forward:
                    self._model.forwards_done()
            self._transport.wait_for_all_sends()
        return self._totals

    def _forward(self, action: Action) -> None:
        work = self._work[action.micro_batch]
        stage = work.stages[action.stage]
        received = []
        if action.stage > 0:
            received = self._transport.receive(action.incoming)
        for tensor, boundary in zip(received, stage.boundary_tensors(outgoing=False), strict=True):
            tensor.requires_grad_(boundary.requires_grad and torch.is_grad_enabled())

        model_state = nullcontext() if self._advances_state(action.micro_batch) else without_a_trace(work.model)
        with self.timeline.span(action), model_state, self._model.forward_pass():
            result = stage(work.batch, received, work.seed)

        if action.stage == self._last_stage and self._outputs is not None:
            self._outputs.append(result)
            return
        if action.stage == self._last_stage:
            self._add_to_totals(result, work.share)
            outputs = [result["loss"]]
        else:
            self._transport.send(action.message, result)
            outputs = []
            for tensor, boundary in zip(result, stage.boundary_tensors(outgoing=True), strict=True):
                if boundary.requires_grad:
                    outputs.append(tensor)
        if torch.is_grad_enabled():
            with_grad = [tensor for tensor in received if tensor.requires_grad]
            self._in_flight[action.stage, action.micro_batch] = _InFlight(with_grad, outputs)

    def _advances_state(self, micro_batch: int) -> bool:
        """Whether a forward pass may leave its mark on the model's state, such as batch norm's statistics.

        A filler's may not, unless this rank has only fillers. Then the first does, or a count of calls or a power
        iteration would fall a step behind the other ranks for good.
        """
        if any(work.share for work in self._work):
            return bool(self._work[micro_batch].share)
        return micro_batch == 0

    def _add_to_totals(self, results: Mapping[str, Tensor], share: float) -> None:
        """A mean, such as the loss, counts by its share. A sum counts in full, unless it is from a filler."""
        for name, value in results.items():
            weight = float(share > 0) if name.startswith(SUM_PREFIX) else share
            self._totals[name] = self._totals.get(name, 0.0) + value.detach().double() * weight

    def _backward(self, action: Action) -> None:
        """A whole backward pass, or its first half, which leaves the weight gradients of linear layers for later."""
        key = action.stage, action.micro_batch
        state = self._in_flight[key]
        deferred = None
        if action.kind == BACKWARD_INPUT:
            deferred = state.deferred
        else:
            del self._in_flight[key]

        outputs = []
        grads = []
        for output, grad in zip(state.outputs, self._output_grads(action, state), strict=True):
            if output.requires_grad:
                outputs.append(output)
                grads.append(grad)
        with self.timeline.span(action):
            if outputs:
                self._model.backward(outputs, grads, deferred)

        if action.stage > 0:
            self._transport.send(action.message, [_grad_or_zeros(tensor) for tensor in state.received])
        state.received.clear()
        state.outputs.clear()

    def _output_grads(self, action: Action, state: _InFlight) -> list[Tensor]:
        """The gradients that a backward pass starts from."""
        if action.stage < self._last_stage:
            grads = self._transport.receive(action.incoming)
            # The next stage has answered, so what was sent to it has arrived and can be let go.
            self._transport.wait_for_send(Message(forward=True, stage=action.stage + 1, micro_batch=action.micro_batch))
            return grads
        (loss,) = state.outputs
        grad = torch.full_like(loss, self._work[action.micro_batch].share)
        if self._loss_scale is not None:
            grad *= self._loss_scale
        return [grad]

    def _weight_gradients(self, action: Action) -> None:
        """The second half of a backward pass. Each product lets go of its operands as soon as it has run."""
        deferred = self._in_flight.pop((action.stage, action.micro_batch)).deferred
        with self.timeline.span(action), torch.no_grad():
            while deferred:
                deferred.pop(0)()

    def _receive_buffers(self, message: Message) -> list[Tensor]:
        """Empty tensors for a stage's inputs, or for the gradients of its outputs."""
        stage = self._work[message.micro_batch].stages[message.stage]
        buffers = []
        for boundary in stage.boundary_tensors(outgoing=not message.forward):
            if message.forward or boundary.requires_grad:
                buffers.append(torch.empty(boundary.shape, dtype=boundary.dtype, device=self._device))
        return buffers


def upload(batch: Any, device: torch.device) -> Any:
    """The batch on the device, without the host waiting."""
    if device.type == "cuda":
        # A copy from pageable memory may wait for the GPU's queue.
        batch = nests.map_tensors(batch, _pinned)
    return batches.to_device(batch, device)


def _pinned(tensor: Tensor) -> Tensor:
    if tensor.is_cpu and tensor.layout is torch.strided:
        return tensor.contiguous().pin_memory()
    return tensor


def _grad_or_zeros(tensor: Tensor) -> Tensor:
    """The stage before expects a gradient even for a value that this one did not use."""
    if tensor.grad is None:
        return torch.zeros_like(tensor)
    return tensor.grad
