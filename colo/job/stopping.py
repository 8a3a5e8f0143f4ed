"""SIGTERM, SIGUSR2 and Ctrl-C as a request to stop, which all ranks grant at the same point.

A signal may reach one rank only, and at any moment. A rank that stopped by itself would leave the others waiting in a
collective, so the handler only takes note, and the ranks compare notes between steps.
"""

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

_POLL_S = 0.25  # how often the ranks ask each other
_LONGEST_INTERVAL = 50  # calls of `poll` between two messages, in case the steps slow down
# A terminal and a launcher both pass on one Ctrl-C, so a rank may get it twice.
_ECHO_S = 1.0


@contextlib.contextmanager
def catching_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Sends the signals to `handler`, and afterwards hands a SIGUSR2 on to the handler that it was meant for.

    submitit's own handler requeues the job and exits. That must happen, but only once the job has been saved.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread may set a handler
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
        requeue = previous[signal.SIGUSR2]
        if signal.SIGUSR2 in received and callable(requeue):
            requeue(signal.SIGUSR2, None)


class StopRequest:
    """A context manager that catches the signals. Ctrl-C a second time interrupts as usual."""

    def __init__(self, peers: Peers) -> None:
        self.granted = False  # the same on all ranks
        self.signal: int | None = None  # None if the stop is for trouble
        self._peers = peers
        self._received = 0  # the first signal that this rank has had
        self._received_at = 0.0
        self._catching = contextlib.ExitStack()
        self._interval = 1  # calls of `poll` between two messages
        self._calls = 0  # since the last message
        self._polled_at = time.monotonic()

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
        is_due = self._calls >= self._interval or self._peers.size == 1
        if self.granted or not is_due:
            return self.granted

        now = time.monotonic()
        elapsed = max(now - self._polled_at, 1e-6)
        interval = min(int(_POLL_S * self._calls / elapsed), _LONGEST_INTERVAL)
        # One message for all three. The interval is negated, so that the maximum gives the shortest.
        number, troubled, negated_interval = self._peers.maximum([self._received, int(trouble), -interval])
        self.granted = bool(number or troubled)
        self.signal = number or None
        self._count_from(now, -negated_interval)
        return self.granted

    def poll_soon(self) -> None:
        """Call on every rank when the work between polls is about to change its pace."""
        self._count_from(time.monotonic(), interval=1)

    def _count_from(self, now: float, interval: int) -> None:
        self._interval = interval
        self._calls = 0
        self._polled_at = now

    def _note(self, number: int, frame: FrameType | None) -> None:
        """The signal handler. It may run between any two lines, so it only takes note."""
        if not self._received:
            self._received = number
            self._received_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_S:
            raise KeyboardInterrupt
