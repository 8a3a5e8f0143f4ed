"""Copies between offloaded state and the computing device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


class Copier:
    """Copies on the spot, which is all that a CPU needs."""

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        """Around the copies of weights to the device, and the gathers that follow them."""
        yield

    def uploaded(self) -> Callable[[], None]:
        """A function that makes later operators wait for the uploads so far."""
        return lambda: None

    def download(self, grad: Tensor, home: Tensor, accumulate: bool) -> None:
        """Put ``grad`` in ``home``, or add it. ``grad`` is used up."""
        if accumulate:
            home.add_(grad)
        else:
            home.copy_(grad)

    def finish(self) -> None:
        """Wait until the host can read what was downloaded."""


class StreamCopier(Copier):
    """Copies on one CUDA stream for each direction, beside the arithmetic and without the host waiting.

    CUDA's allocator hands freed memory out again at once on the stream that it came from. So a side stream waits for
    the main one before it writes, and the main one waits for it before a tensor that it reads is freed.
    """

    def __init__(self, device: torch.device, in_flight_bytes: int) -> None:
        self._device, self._in_flight_bytes = device, in_flight_bytes
        self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._leaving: list[tuple[Tensor, torch.cuda.Event]] = []

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        self._up.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._up):
            yield

    def uploaded(self) -> Callable[[], None]:
        event = self._up.record_event()
        return lambda: torch.cuda.current_stream(self._device).wait_event(event)

    def download(self, grad: Tensor, home: Tensor, accumulate: bool) -> None:
        main = torch.cuda.current_stream(self._device)
        while sum(tensor.nbytes for tensor, _ in self._leaving) > self._in_flight_bytes:
            main.wait_event(self._leaving[0][1])
            del self._leaving[0]
        self._down.wait_stream(main)
        with torch.cuda.stream(self._down):
            if accumulate:
                # Adding on the host would mean waiting for this gradient first.
                grad.add_(home.to(self._device, non_blocking=True))
            home.copy_(grad, non_blocking=True)
        self._leaving.append((grad, self._down.record_event()))

    def finish(self) -> None:
        if self._leaving:
            self._down.synchronize()
            self._leaving.clear()
