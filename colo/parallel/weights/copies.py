"""Copies between offloaded state and the computing device."""

from __future__ import annotations

import contextlib
from collections import deque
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

    def download(self, grad: Tensor, target: Tensor, accumulate: bool) -> None:
        """Put ``grad`` in ``target``, or add it. ``grad`` is used up."""
        if accumulate:
            target.add_(grad)
        else:
            target.copy_(grad)

    def finish(self) -> None:
        """Wait until the host can read what was downloaded."""


class StreamCopier(Copier):
    """Copies on one CUDA stream for each direction, beside the arithmetic and without the host waiting.

    CUDA's allocator hands freed memory out again at once on the stream that it came from. So a side stream waits for
    the main one before it writes, and the main one waits for it before a tensor that it reads is freed.
    """

    def __init__(self, device: torch.device, max_in_flight_bytes: int) -> None:
        self._device = device
        self._max_in_flight_bytes = max_in_flight_bytes
        self._upload_stream = torch.cuda.Stream(device)
        self._download_stream = torch.cuda.Stream(device)
        # Each gradient that is being read, oldest first, with the event after which it may be freed.
        self._downloads: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        self._upload_stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._upload_stream):
            yield

    def uploaded(self) -> Callable[[], None]:
        event = self._upload_stream.record_event()
        return lambda: torch.cuda.current_stream(self._device).wait_event(event)

    def download(self, grad: Tensor, target: Tensor, accumulate: bool) -> None:
        main = torch.cuda.current_stream(self._device)
        while sum(tensor.nbytes for tensor, _ in self._downloads) > self._max_in_flight_bytes:
            main.wait_event(self._downloads[0][1])
            self._downloads.popleft()
        self._download_stream.wait_stream(main)
        with torch.cuda.stream(self._download_stream):
            if accumulate:
                # Adding on the host would mean waiting for this gradient first.
                grad.add_(target.to(self._device, non_blocking=True))
            target.copy_(grad, non_blocking=True)
        self._downloads.append((grad, self._download_stream.record_event()))

    def finish(self) -> None:
        if self._downloads:
            self._download_stream.synchronize()
            self._downloads.clear()
