"""Ends a run in which one rank has kept the others waiting too long, and says which.

A backend's own timeout names the rank that waited, not the one that hung. So each rank counts its collectives.
Once the count has stood still for the timeout, it asks the others where they are, through the store. A rank that does
not answer, or that is not itself waiting in a collective, is the one that hung.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from colo.errors import ColoError
from colo.launch.processes import Abort

ANSWER_S = 5.0
_TICK_S = 0.5
_TORCH = str(Path(torch.__file__).parent)


@contextlib.contextmanager
def watch(store: dist.Store, timeout_s: float, abort: Abort) -> Iterator[None]:
    """`store` must be a client of its own, or a blocked call in the main thread would block this one too."""
    watchdog = _Watchdog(dist.PrefixStore("watchdog", store), timeout_s, abort)
    threads = [threading.Thread(target=duty, daemon=True) for duty in (watchdog.watch_ranks, watchdog.watch_store)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        watchdog.done.set()
        for thread in threads:
            thread.join(_TICK_S)


def blame(answers: dict[int, dict[str, Any]], size: int) -> str | None:
    """Names the hung ranks, given the answers of those that gave one. None if no rank is waiting for another."""
    waiting = {rank for rank, answer in answers.items() if answer["waiting"]}
    if not waiting:
        # All are busy, or rank 0 works on alone after the others have finished.
        return None
    if silent := [rank for rank in range(size) if rank not in answers]:
        return "; ".join(f"rank {rank} does not answer, so it is frozen or its host is lost" for rank in silent[:8])
    hung = [rank for rank in range(size) if rank not in waiting]
    places = "; ".join(f"rank {rank} {answers[rank]['place']}" for rank in (hung or range(size))[:8])
    return places if hung else f"every rank is waiting for another ({places})"


class _Watchdog:
    """Counts time in ticks, so that a run suspended by Ctrl-Z has not hung."""

    def __init__(self, store: dist.Store, timeout_s: float, abort: Abort) -> None:
        self.store, self.timeout_s, self.abort = store, timeout_s, abort
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self.done = threading.Event()
        self.round = self.ticks = 0

    def watch_ranks(self) -> None:
        count, idle_s = _collectives_issued(), 0.0
        with contextlib.suppress(dist.DistError):
            while not self.done.wait(_TICK_S):
                self.ticks += 1
                before, count = count, _collectives_issued()
                idle_s = idle_s + _TICK_S if count == before else 0.0
                if idle_s >= self.timeout_s:
                    verdict = blame(self._ask(), self.size)
                    if verdict and _collectives_issued() == count:
                        self._give_up(verdict)
                    idle_s = self.timeout_s / 2
                self._answer()

    def watch_store(self) -> None:
        """Under torchrun the store is on rank 0's host. If that freezes, `watch_ranks` blocks with no timeout."""
        progress, idle_s = None, 0.0
        while self.rank > 0 and not self.done.wait(_TICK_S):
            before, progress = progress, (self.ticks, _collectives_issued())
            idle_s = idle_s + _TICK_S if progress == before else 0.0
            if idle_s >= self.timeout_s + 2 * ANSWER_S:
                self._give_up("rank 0, whose host has the store, does not answer, so it is frozen or lost")

    def _give_up(self, verdict: str) -> None:
        if not self.done.is_set():
            cure = "If it is only slow, raise timeout_s."
            self.abort(ColoError(f"Timed out after {self.timeout_s:g} s: {verdict}. {cure}"))

    def _ask(self) -> dict[int, dict[str, Any]]:
        keys = [f"answer/{self.round}/{rank}" for rank in range(self.size)]
        self.store.set(f"ask/{self.round}", "")
        for _ in range(int(ANSWER_S / _TICK_S)):
            self._answer()
            if self.store.check(keys) or self.done.is_set():
                break
            time.sleep(_TICK_S)
        # Every idle rank asks, so on a large mesh a request for each answer would swamp the store.
        answered = list(range(self.size))
        if not self.store.check(keys):
            answered = [rank for rank in answered if self.store.check([keys[rank]])]
        answers = self.store.multi_get([keys[rank] for rank in answered])
        return {rank: json.loads(answer) for rank, answer in zip(answered, answers, strict=True)}

    def _answer(self) -> None:
        while self.store.check([f"ask/{self.round}"]):
            self.store.set(f"answer/{self.round}/{self.rank}", json.dumps(_whereabouts(self.gpu)))
            self.round += 1


def _whereabouts(gpu: int | None) -> dict[str, Any]:
    stack = _working_stack()
    in_torch = list(itertools.takewhile(lambda frame: frame.filename.startswith(_TORCH), stack))
    caller = stack[min(len(in_torch), len(stack) - 1)]
    waiting = (
        any(Path(frame.filename).stem in ("distributed_c10d", "_functional_collectives") for frame in in_torch)
        or ".wait()" in (stack[0].line or "")  # waiting on a collective's handle leaves no frame of its own
        or (gpu is not None and not torch.cuda.default_stream(gpu).query())  # NCCL blocks the stream, not the host
    )
    place = f"on {socket.gethostname()} is stuck in {caller.name} at {caller.filename}:{caller.lineno}"
    return {"waiting": waiting, "place": place}


def _working_stack() -> list[traceback.FrameSummary]:
    """Where this rank's work stands, innermost frame first.

    For CUDA tensors, autograd runs backward on a thread of its own while the main thread sleeps. That thread has
    Python frames only while it is in a hook or a custom function, and they then continue the main thread's.
    """
    frames = sys._current_frames()
    stack = list(traceback.extract_stack(frames.pop(threading.main_thread().ident or 0)))
    if stack[-1].name == "_engine_run_backward":
        for frame in frames.values():
            other = traceback.extract_stack(frame)
            # Every thread that Python starts begins in `threading`. Autograd's are started from C++.
            if other[0].filename != threading.__file__:
                stack += other
                break
    return stack[::-1]


def _collectives_issued() -> int:
    """By this rank, on every backend of every group that it is in. gloo counts sends and receives too.

    torch has no public count.
    """
    count = 0
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    for group in groups:
        for device in group._device_types:
            with contextlib.suppress(RuntimeError):  # a backend that keeps no count
                count += group._get_backend(device)._get_sequence_number_for_group()
    return count
