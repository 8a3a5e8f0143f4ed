"""What a pretend GPU is asked to do. The dry run and the stand-in each answer in a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from benchmarks.pretend_cuda import streams
from benchmarks.pretend_cuda.memory import Block

if TYPE_CHECKING:
    from benchmarks.pretend_cuda.collectives import Message
    from benchmarks.pretend_cuda.operators import Call

Operands = Sequence[Tensor | None]

_current: Gpu


def current() -> Gpu:
    return _current


def set_current(device: Gpu) -> None:
    global _current
    _current = device


class Gpu(ABC):
    """One rank's device. ``capability`` is CUDA's: (9, 0) for an H100, (8, 0) for an A100, (7, 5) for a T4."""

    host_backend: str  # the torch.distributed backend that stands behind every process group

    def __init__(self, capability: tuple[int, int] = (9, 0)) -> None:
        self.capability = capability
        self.default_stream = self.stream = streams.Stream()
        self.generator = torch.Generator()
        self.live_bytes = self.peak_bytes = 0

    @abstractmethod
    def allocate(self, like: Tensor) -> Block:
        """Memory for a tensor that is laid out as the meta tensor ``like``."""

    @abstractmethod
    def run(self, call: Call) -> Any:
        """Launch an operator's kernel, and return its results."""

    @abstractmethod
    def run_triton(self, launch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stand in for ``launch(*args, **kwargs)``, which starts the Triton kernel of the update."""

    @abstractmethod
    def run_layer_kernel(self, launch: Callable[..., Any], reads: Operands, writes: Operands) -> None:
        """Stand in for ``launch(reads, writes)``, which starts any other Triton kernel."""

    @abstractmethod
    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy. One of the two may be on the host."""

    @abstractmethod
    def wait(self, reason: str, clock: streams.Clock | None) -> None:
        """The host waits for the work that ``clock`` counts, or with None for all work."""

    @abstractmethod
    def communicate(self, message: Message) -> Any:
        """Start a collective, a send or a receive, of host or device tensors, and return its Work."""

    @abstractmethod
    def observe(self, clock: streams.Clock) -> None:
        """The host has found, without waiting, that the work that ``clock`` counts is done."""

    @abstractmethod
    def record_stream(self, block: Block, stream: streams.Stream) -> None:
        """The allocator is told not to reuse ``block`` until ``stream`` has finished with it."""

    def simulating(self) -> AbstractContextManager[Any]:
        """Entered around all the work that a real GPU would not cost the host."""
        return nullcontext()
