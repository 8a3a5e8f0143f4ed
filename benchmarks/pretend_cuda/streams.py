"""CUDA's streams and events, as vector clocks: each knows how much of every stream's work is sure to precede it."""

from __future__ import annotations

import itertools
import time
from typing import Any

from benchmarks.pretend_cuda import gpu
from benchmarks.pretend_cuda.memory import CUDA

Clock = dict[int, int]  # for each stream's number, how many of its pieces of work


def merge(clock: Clock, other: Clock) -> None:
    for stream, count in other.items():
        clock[stream] = max(clock.get(stream, 0), count)


class Stream:
    _numbers = itertools.count()
    device, device_index = CUDA, 0
    device_type = 1  # CUDA, among c10's device types

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.cuda_stream = self.stream_id = next(self._numbers)
        self.clock: Clock = {self.cuda_stream: 0}
        self._outer: list[Stream] = []

    def advance(self) -> int:
        """Queue one more piece of work, and return its number."""
        self.clock[self.cuda_stream] += 1
        return self.clock[self.cuda_stream]

    def wait_stream(self, stream: Stream) -> None:
        merge(self.clock, stream.clock)

    def wait_event(self, event: Event) -> None:
        merge(self.clock, event.clock)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        gpu.current().wait("Stream.synchronize", self.clock)

    def query(self) -> bool:
        gpu.current().observe(self.clock)
        return True

    def __enter__(self) -> Stream:
        self._outer.append(gpu.current().stream)
        gpu.current().stream = self
        return self

    def __exit__(self, *error: Any) -> None:
        gpu.current().stream = self._outer.pop()


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self.clock: Clock = {}
        self._seconds = 0.0

    def record(self, stream: Stream | None = None) -> None:
        self.clock = dict((stream or gpu.current().stream).clock)
        self._seconds = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        (stream or gpu.current().stream).wait_event(self)

    def synchronize(self) -> None:
        gpu.current().wait("Event.synchronize", self.clock)

    def query(self) -> bool:
        gpu.current().observe(self.clock)
        return True

    def elapsed_time(self, end: Event) -> float:
        return 1000 * (end._seconds - self._seconds)
