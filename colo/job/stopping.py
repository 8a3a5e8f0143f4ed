"""SIGTERM, SIGUSR2 and Ctrl-C as a request to stop, which all ranks grant at the same point."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from colo.comm.peers import Peers

# SIGUSR2 is how submitit has Slurm warn of a time limit or a preemption.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)

_POLL_S = 0.25
_LONGEST_INTERVAL = 50
# A terminal and a launcher both pass on one Ctrl-C, so a rank may get it twice.
_ECHO_S = 1.0


@contextlib.contextmanager
def catching_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Sends the signals to `handler`, and afterwards hands a SIGUSR2 on to the handler that it was meant for.

    submitit's own handler requeues the job and exits. That must happen, but only once the job has been saved.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = set()

    def note(number: int, frame: FrameType | None) -> None:
        received.add(number)
        handler(number, frame)

    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
        if signal.SIGUSR2 in received and callable(requeue := previous[signal.SIGUSR2]):
            requeue(signal.SIGUSR2, None)


class StopRequest:
    """A context manager that catches the signals. Ctrl-C a second time interrupts as usual."""

    def __init__(self, peers: Peers) -> None:
        self.granted = False
        self.signal: int | None = None
        self._peers = peers
        self._received, self._received_at = 0, 0.0
        self._catching = contextlib.ExitStack()
        self._interval, self._calls, self._polled_at = 1, 0, time.monotonic()

    def __enter__(self) -> StopRequest:
        self._catching.enter_context(catching_stop_signals(self._note))
        return self

    def __exit__(self, *exception: object) -> None:
        self._catching.close()

    def poll(self, *, trouble: bool = False) -> bool:
        """Collective. True once any rank has had a signal or `trouble`.

        Ranks talk about four times a second however quick the steps are: each message also settles how many calls
        pass before the next one.
        """
        self._calls += 1
        if not self.granted and (self._calls >= self._interval or self._peers.size == 1):
            now = time.monotonic()
            interval = min(int(_POLL_S * self._calls / max(now - self._polled_at, 1e-6)), _LONGEST_INTERVAL)
            number, troubled, shortest = self._peers.maximum([self._received, int(trouble), -interval])
            self.granted, self.signal = bool(number or troubled), number or None
            self._interval, self._calls, self._polled_at = -shortest, 0, now
        return self.granted

    def poll_soon(self) -> None:
        """Call on every rank when the work between polls is about to change its pace."""
        self._interval, self._calls, self._polled_at = 1, 0, time.monotonic()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._received:
            self._received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_S:
            raise KeyboardInterrupt
