"""Ends a run in which one rank has kept the others waiting too long, and says which.

Each rank counts its collectives. Once the count has stood still for the timeout, it asks the others where they are,
through the store. A rank that does not answer, or that is not itself waiting in a collective, is the one that hung.

The process group's own timeout stays behind this one, as a last resort. Nothing in torch 2.13 names the rank, as the
tests in tests/launch require:

- A timeout of gloo or NCCL is raised by the ranks that waited, and does not say for whom.
- `monitored_barrier` names a rank only while all the others are in that barrier. A rank that hangs within a step
  leaves them in some other collective, and if rank 0 hangs, nobody is named.
- The flight recorder lists one rank's collectives. Finding the culprit takes every rank's dump and a separate tool.
"""

from __future__ import annotations

import contextlib
import dis
import json
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType

import torch
import torch.distributed as dist

from colo import compat
from colo.errors import ColoError
from colo.launch.child import Abort

ANSWER_S = 5.0  # how long the ranks have to say where they are
_TICK_S = 0.5
_MOST_RANKS_NAMED = 8
_TORCH_FOLDER = str(Path(torch.__file__).parent)


@dataclass(frozen=True)
class Whereabouts:
    """A rank's answer when it is asked where it is."""

    waiting: bool  # for other ranks, in a collective
    place: str  # follows "rank 3" in a message


@contextlib.contextmanager
def watch(store: dist.Store, timeout_s: float, abort: Abort) -> Iterator[None]:
    """Watch for a hang during the block, on every rank. A hang is reported through `abort`, from another thread.

    `store` must be a client of its own, or a blocked call in the main thread would block the watchdog too.
    """
    watchdog = _Watchdog(dist.PrefixStore("watchdog", store), timeout_s, abort)
    threads = [
        threading.Thread(target=watchdog.watch_ranks, daemon=True),
        threading.Thread(target=watchdog.watch_store, daemon=True),
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        watchdog.done.set()
        for thread in threads:
            thread.join(_TICK_S)


def blame(answers: dict[int, Whereabouts], size: int) -> str | None:
    """Name the hung ranks, given the answers of those that gave one. None if no rank is waiting for another."""
    if not any(answer.waiting for answer in answers.values()):
        # All are busy, or rank 0 works on alone after the others have finished.
        return None

    silent = [rank for rank in range(size) if rank not in answers]
    if silent:
        named = silent[:_MOST_RANKS_NAMED]
        return "; ".join(f"rank {rank} does not answer, so it is frozen or its host is lost" for rank in named)

    def places(ranks: list[int]) -> str:
        return "; ".join(f"rank {rank} {answers[rank].place}" for rank in ranks[:_MOST_RANKS_NAMED])

    hung = [rank for rank in range(size) if not answers[rank].waiting]
    if hung:
        return places(hung)
    return f"every rank is waiting for another ({places(list(range(size)))})"


class _Watchdog:
    """One rank's two watching threads. They count time in ticks, so a run that Ctrl-Z suspends has not hung.

    Questions are numbered. A rank asks by setting `ask/<round>`, and each sets `answer/<round>/<rank>` in reply.
    """

    def __init__(self, store: dist.Store, timeout_s: float, abort: Abort) -> None:
        self.done = threading.Event()
        self._store = store
        self._timeout_s = timeout_s
        self._abort = abort
        self._rank = dist.get_rank()
        self._size = dist.get_world_size()
        # Read here, because the current device is a setting of each thread.
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._round = 0  # the first that this rank has not answered
        self._ticks = 0  # of `watch_ranks`

    def watch_ranks(self) -> None:
        """Answer the other ranks, and ask them once this one has issued no collective for the timeout."""
        count = _collectives_issued()
        idle_s = 0.0
        with contextlib.suppress(dist.DistError):  # the store has gone, so the run is ending anyway
            while not self.done.wait(_TICK_S):
                self._ticks += 1
                previous_count = count
                count = _collectives_issued()
                idle_s = idle_s + _TICK_S if count == previous_count else 0.0
                if idle_s >= self._timeout_s:
                    verdict = blame(self._ask(), self._size)
                    # Asking takes a while, in which the slow rank may have arrived.
                    if verdict and _collectives_issued() == count:
                        self._give_up(verdict)
                    idle_s = self._timeout_s / 2  # a long step, so ask again in half the time
                self._answer()

    def watch_store(self) -> None:
        """Give up if `watch_ranks` itself is stuck, and training too.

        Under torchrun the store is on rank 0's host. If that freezes, a call to the store blocks with no timeout.
        """
        if self._rank == 0:
            return
        progress = None
        idle_s = 0.0
        while not self.done.wait(_TICK_S):
            previous_progress = progress
            progress = (self._ticks, _collectives_issued())
            idle_s = idle_s + _TICK_S if progress == previous_progress else 0.0
            if idle_s >= self._timeout_s + 2 * ANSWER_S:
                self._give_up("rank 0, whose host has the store, does not answer, so it is frozen or lost")

    def _give_up(self, verdict: str) -> None:
        if not self.done.is_set():
            cure = "If it is only slow, raise timeout_s."
            self._abort(ColoError(f"Timed out after {self._timeout_s:g} s: {verdict}. {cure}"))

    def _ask(self) -> dict[int, Whereabouts]:
        """The whereabouts of each rank that answers in time, this one included."""
        keys = [f"answer/{self._round}/{rank}" for rank in range(self._size)]
        self._store.set(f"ask/{self._round}", "")
        for _ in range(int(ANSWER_S / _TICK_S)):
            self._answer()
            if self._store.check(keys) or self.done.is_set():
                break
            time.sleep(_TICK_S)

        # Every idle rank asks, so on a large mesh a request for each answer would swamp the store.
        answered = list(range(self._size))
        if not self._store.check(keys):
            answered = [rank for rank in answered if self._store.check([keys[rank]])]
        texts = self._store.multi_get([keys[rank] for rank in answered])
        answers = {}
        for rank, text in zip(answered, texts, strict=True):
            answers[rank] = Whereabouts(**json.loads(text))
        return answers

    def _answer(self) -> None:
        while self._store.check([f"ask/{self._round}"]):
            answer = json.dumps(asdict(_whereabouts(self._gpu)))
            self._store.set(f"answer/{self._round}/{self._rank}", answer)
            self._round += 1


def _whereabouts(gpu: int | None) -> Whereabouts:
    """Whether this rank waits in a collective, and its innermost line of code outside torch."""
    stack = _working_stack()
    caller = stack[-1]
    in_collective = False
    for frame in stack:
        if not frame.f_code.co_filename.startswith(_TORCH_FOLDER):
            caller = frame
            break
        if Path(frame.f_code.co_filename).stem in compat.COLLECTIVE_MODULES:
            in_collective = True
    waiting = in_collective or _waits_on_handle(stack[0])
    if not waiting and gpu is not None:
        waiting = not torch.cuda.default_stream(gpu).query()  # NCCL blocks the stream, not the host
    line = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    return Whereabouts(waiting, f"on {socket.gethostname()} is stuck in {caller.f_code.co_name} at {line}")


def _waits_on_handle(frame: FrameType) -> bool:
    """Whether the frame's current line calls `.wait`. On a collective's handle, that leaves no frame of its own.

    It reads the bytecode, because the source file may have been edited since the run began.
    """
    for instruction in dis.get_instructions(frame.f_code):
        is_on_line = instruction.positions is not None and instruction.positions.lineno == frame.f_lineno
        if is_on_line and instruction.opname in ("LOAD_METHOD", "LOAD_ATTR") and instruction.argval == "wait":
            return True
    return False


def _working_stack() -> list[FrameType]:
    """Where this rank's work stands, innermost frame first.

    For CUDA tensors, autograd runs backward on a thread of its own while the main thread sleeps. That thread has
    Python frames only while it is in a hook or a custom function, and they then continue the main thread's.
    """
    frames_by_thread = sys._current_frames()
    main_stack = _stack_of(frames_by_thread.pop(threading.main_thread().ident or 0))
    if main_stack[0].f_code.co_name == compat.RUN_BACKWARD_FUNCTION:
        for frame in frames_by_thread.values():
            other_stack = _stack_of(frame)
            # Every thread that Python starts begins in `threading`. Autograd's are started from C++.
            if other_stack[-1].f_code.co_filename != threading.__file__:
                return other_stack + main_stack
    return main_stack


def _stack_of(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _collectives_issued() -> int:
    """How many this rank has issued, over all of its process groups. gloo counts sends and receives too."""
    return sum(compat.collective_counts())
