"""Child processes that live and die together. This is the parent's side, and `child.py` the child's.

They are forked from this process, which has already imported what they need: eight ranks then start in a fraction of
the time and memory that spawning takes. That is safe because this process computes nothing itself, and so starts
neither OpenMP's threads nor CUDA. Should a library start CUDA as it is imported, they are spawned, all at once.

torch has two supervisors, `torch.multiprocessing.start_processes` and the one in `torch.distributed.elastic` that is
built on it. In torch 2.13 neither does these things, each of which has a test in tests/launch:

- End the ranks when the parent is killed. torch has them sent SIGINT, which a rank takes as a request to save after
  its step, so ranks that are stuck in a step stay for good.
- Report a failure as it is raised. torch waits for the process to exit, which any thread still at work holds up.
- Show the first cause. Of the ranks that have exited, torch reports the one with the lowest number. Under elastic,
  which polls, that is often a rank that only lost its connection.
- Pass a stop signal on and wait for the ranks to save. The first supervisor dies of the signal at once. elastic
  raises from its handler, and then waits out a time limit even for ranks that have saved.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from colo.errors import ColoError
from colo.job.stopping import STOP_SIGNALS, catching_stop_signals
from colo.launch.child import ChildFailure, Work, child_main
from colo.launch.forking import cuda_has_started, lasting_imports

# Slow imports that torch and transformers put off until first use, when each rank would pay for its own copy.
_SHARED_IMPORTS = ("torch._dynamo", "transformers.modeling_utils", "transformers.modeling_layers")
# After a failure, all children get the first period to exit by themselves. Rank 0 gets the second as well, since it
# has a summary to write and a W&B run to close.
_GRACE_S = 2.0
_FIRST_CHILD_GRACE_S = 6.0
# One Ctrl-C may arrive twice, from the terminal and from a launcher. A later one is a second press.
_ECHO_S = 1.0


class Stopped(BaseException):
    """A signal ended the job. Like KeyboardInterrupt it is no Exception, so that it ends a sweep too."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


class Crashed(Exception):
    """A child failed for a reason that is not known to be the user's. The message holds its traceback."""


def preload(*more: str) -> None:
    """Import what every child needs, and these modules too."""
    import_for_children(*_SHARED_IMPORTS, *more)


def import_for_children(*modules: str) -> None:
    """Import modules here so that forked children share one copy. Spawned ones would gain nothing."""
    if not children_are_forked():
        return
    with lasting_imports():
        for name in modules:
            importlib.import_module(name)


def run_in_children(work: Work, names: Sequence[str], meanwhile: Callable[[], None] = lambda: None) -> Any:
    """Call `work(index, abort)` in one process for each name, and return the first one's result.

    This process calls `meanwhile` once they have started. If any fails, all are ended and the earliest cause is
    raised. A signal to stop is passed on, and raises `Stopped`.
    """
    supervisor = _Supervisor(names)
    method = _start_method()
    with catching_stop_signals(supervisor.on_signal), _work_for_children(work, method) as work_or_path:
        try:
            supervisor.start(work_or_path, method)
            meanwhile()
            supervisor.wait(math.inf, until_failure=True)
            if supervisor.failures:
                supervisor.wait(_GRACE_S)
                supervisor.kill(range(1, len(names)))
                supervisor.wait(_FIRST_CHILD_GRACE_S)
        finally:
            supervisor.kill(range(len(names)))
        return supervisor.outcome()


@contextlib.contextmanager
def _work_for_children(work: Work, method: str) -> Iterator[Work | Path]:
    """The work itself, which a fork inherits, or a file of it for a spawned child.

    A spawned child's arguments come through a pipe that it reads only after its imports. Once they overfill that
    pipe, as a plan does, each start waits for the child's imports, and the ranks start one after another.
    """
    if method == "fork":
        yield work
        return
    with tempfile.TemporaryDirectory(prefix="colo-") as folder:
        path = Path(folder, "work.pickle")
        path.write_bytes(pickle.dumps(work))
        yield path


@dataclass(frozen=True)
class _ChildProcess:
    process: Any  # a multiprocessing.Process
    report: Connection  # carries one message, a result or a ChildFailure, and is then closed


class _Supervisor:
    """The children of one `run_in_children`, and what has become of each. All are known by their index."""

    def __init__(self, names: Sequence[str]) -> None:
        self.failures: dict[int, ChildFailure] = {}
        self._names = names
        self._running: dict[int, _ChildProcess] = {}
        self._results: dict[int, Any] = {}
        self._stop_signal: int | None = None  # the first that this process got
        self._stop_signal_time = math.inf
        self._killed_by_stop = False  # a child died of the stop itself, so the failures are no news to the user

    def start(self, work: Work | Path, method: str) -> None:
        context: Any = multiprocessing.get_context(method)
        if method == "spawn":
            multiprocessing.resource_tracker.ensure_running()  # now, because starting it unblocks signals
        # A child must not run this process's handlers before it has set its own.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for index, name in enumerate(self._names):
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=child_main, args=(work, index, writer, os.getpid()), name=name)
                process.start()
                writer.close()
                self._running[index] = _ChildProcess(process, reader)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def on_signal(self, number: int, _frame: Any) -> None:
        """Ask the children to save and stop. A second Ctrl-C kills them."""
        is_second_ctrl_c = number == signal.SIGINT and time.monotonic() > self._stop_signal_time + _ECHO_S
        if is_second_ctrl_c:
            self._killed_by_stop = True
        if self._stop_signal is None:
            self._stop_signal = number
            self._stop_signal_time = time.monotonic()
        for child in list(self._running.values()):
            if is_second_ctrl_c:
                child.process.kill()
            elif number != signal.SIGUSR2:
                # Never SIGINT: the terminal has sent them one already, and a second means "do not save".
                child.process.terminate()
            elif child.process.exitcode is None:
                os.kill(child.process.pid, signal.SIGUSR2)

    def wait(self, seconds: float, until_failure: bool = False) -> None:
        """Collect reports and exits until all children have gone, or the time is up."""
        deadline = time.monotonic() + seconds
        while self._running and time.monotonic() < deadline:
            if until_failure and self.failures:
                return
            events = []
            for child in self._running.values():
                events.append(child.process.sentinel)
                if not child.report.closed:
                    events.append(child.report)
            # A grandchild can hold both open after the child has died, hence the timeout.
            multiprocessing.connection.wait(events, timeout=0.2)
            for index in list(self._running):
                self._collect(index)

    def kill(self, indices: range) -> None:
        """Kill those of these children that still run, with every process that they started."""
        for index in indices:
            child = self._running.pop(index, None)
            if child is None:
                continue
            descendants = []
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(child.process.pid).children(recursive=True)
            for process in [child.process, *descendants]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            child.process.join()
            child.report.close()

    def outcome(self) -> Any:
        """The first child's result. Raises if there was a failure or a stop signal."""
        if self._stop_signal is not None:
            if self.failures and not self._killed_by_stop:
                raise Stopped(self._stop_signal) from self._first_cause()
            raise Stopped(self._stop_signal)
        if self.failures:
            raise self._first_cause()
        return self._results[0]

    def _first_cause(self) -> Exception:
        """The earliest failure. The other children fail only because that one did."""
        index = min(self.failures, key=lambda index: self.failures[index].time)
        first = self.failures[index]
        if not first.is_colo_error:
            return Crashed(f"{self._names[index]} {first.message}")
        messages = [failure.message for failure in self.failures.values()]
        all_say_the_same = messages.count(first.message) == len(self._names)
        if all_say_the_same:
            return ColoError(first.message)
        return ColoError(f"on {self._names[index]}: {first.message}")

    def _collect(self, index: int) -> None:
        """Take a child's report if it has come, and note its exit if it has gone."""
        child = self._running[index]
        # In this order: a child that had exited by now has sent whatever it was going to.
        exit_code = child.process.exitcode
        if not child.report.closed and child.report.poll():
            self._read_report(index)
        if exit_code is None:
            return
        del self._running[index]
        child.report.close()
        if index in self._results or index in self.failures:
            return
        # Before the trainer has anything to save, the forwarded signal simply ends it.
        if self._stop_signal is not None and -exit_code in (signal.SIGTERM, signal.SIGUSR2):
            self._killed_by_stop = True
        # A death without a report has no time. It counts as the earliest, since no lost connection causes one.
        self.failures[index] = ChildFailure(-math.inf, _describe_exit(exit_code))

    def _read_report(self, index: int) -> None:
        # The pipe of a child that died without a word ends with nothing in it.
        with contextlib.suppress(EOFError, OSError), self._running[index].report as pipe:
            report = pickle.loads(pipe.recv_bytes())
            if isinstance(report, ChildFailure):
                self.failures[index] = report
            else:
                self._results[index] = report


def _describe_exit(exit_code: int) -> str:
    """`multiprocessing` gives minus the signal's number for a process that a signal ended."""
    if exit_code >= 0:
        return f"exited with code {exit_code} before it had finished."
    number = -exit_code
    description = f"was ended by signal {number} ({signal.strsignal(number)})."
    if number == signal.SIGKILL:
        description += " The usual cause is that the host ran out of memory."
    return description


def children_are_forked() -> bool:
    return _start_method() == "fork"


def _start_method() -> str:
    # CUDA does not survive a fork, and a library may have started it on import. Nor do macOS's system libraries.
    if sys.platform == "linux" and not cuda_has_started():
        return "fork"
    return "spawn"
