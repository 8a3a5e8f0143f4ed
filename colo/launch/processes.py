"""Child processes that live and die together.

They are forked from this process, which has already imported what they need: eight ranks then start in a fraction of
the time and memory that spawning takes. That is safe because this process computes nothing itself, and so starts
neither OpenMP's threads nor CUDA. Should a library start CUDA as it is imported, they are spawned, all at once.
"""

from __future__ import annotations

import atexit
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
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

from colo.errors import ColoError
from colo.job.stopping import STOP_SIGNALS, catching_stop_signals
from colo.launch.forking import cuda_has_started, lasting_imports

Abort = Callable[[BaseException], NoReturn]  # ends a child with this error, from any of its threads
Work = Callable[[int, Abort], Any]

_SHARED_IMPORTS = ("torch._dynamo", "transformers.modeling_utils", "transformers.modeling_layers")
_PEERS_GRACE_S = 2.0
_FIRST_GRACE_S = 6.0  # rank 0 has a summary to write and a W&B run to close


class Stopped(BaseException):
    """A signal ended the job. Like KeyboardInterrupt it is no Exception, so that it ends a sweep too."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


class Crashed(Exception):
    """A child failed for a reason that is not known to be the user's. The message holds its traceback."""


@dataclass(frozen=True)
class _Failure:
    time: float  # monotonic, so comparable between the processes of one host
    message: str
    kind: type[Exception] = Crashed


def preload(*more: str) -> None:
    """Imports what every child needs, so that they share one copy."""
    import_for_children(*_SHARED_IMPORTS, *more)


def import_for_children(*modules: str) -> None:
    if _start_method() != "fork":
        return
    with lasting_imports():
        for name in modules:
            importlib.import_module(name)


def exit_at_once(code: int) -> NoReturn:
    """An orderly exit would wait for threads that are stuck in a collective."""
    if threading.current_thread() is threading.main_thread():
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)


def run_in_children(work: Work, names: Sequence[str], meanwhile: Callable[[], None] = lambda: None) -> Any:
    """Calls `work(index, abort)` in one process for each name, and returns the first one's result.

    If any fails, ends them all and raises the earliest cause. A signal to stop is passed on, and raises `Stopped`.
    """
    children, method = _Children(names), _start_method()
    with catching_stop_signals(children.on_signal), _handed_over(work, method) as parcel:
        try:
            children.start(parcel, method)
            meanwhile()
            children.wait(math.inf, until_failure=True)
            if children.failures:
                children.wait(_PEERS_GRACE_S)
                children.kill(range(1, len(names)))
                children.wait(_FIRST_GRACE_S)
        finally:
            children.kill(range(len(names)))
        return children.outcome()


@contextlib.contextmanager
def _handed_over(work: Work, method: str) -> Iterator[Work | Path]:
    """A fork inherits its work. A spawned child finds it in a file.

    Its arguments come through a pipe that it reads only after its imports. Once they overfill that pipe, as a plan
    does, each start waits for the child's imports, and the ranks start one after another.
    """
    if method == "fork":
        yield work
        return
    with tempfile.TemporaryDirectory(prefix="colo-") as folder:
        path = Path(folder, "work.pickle")
        path.write_bytes(pickle.dumps(work))
        yield path


class _Children:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.live: dict[int, tuple[Any, Connection]] = {}
        self.results: dict[int, Any] = {}
        self.failures: dict[int, _Failure] = {}
        self.signal: int | None = None
        self.signal_time = math.inf
        self.cut_short = False

    def start(self, work: Work | Path, method: str) -> None:
        context: Any = multiprocessing.get_context(method)
        if method == "spawn":
            multiprocessing.resource_tracker.ensure_running()  # now, because starting it unblocks signals
        # A child must not run this process's handlers before it has set its own.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for index, name in enumerate(self.names):
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=_child, args=(work, index, writer, os.getpid()), name=name)
                process.start()
                writer.close()
                self.live[index] = process, reader
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def on_signal(self, number: int, _: Any) -> None:
        insists = number == signal.SIGINT and time.monotonic() > self.signal_time + 1
        self.cut_short |= insists
        if self.signal is None:
            self.signal, self.signal_time = number, time.monotonic()
        # Never SIGINT: the terminal has sent them one already, and a second means "do not save".
        for process, _reader in list(self.live.values()):
            if insists:
                process.kill()
            elif number != signal.SIGUSR2:
                process.terminate()
            elif process.exitcode is None:
                os.kill(process.pid, number)

    def wait(self, seconds: float, until_failure: bool = False) -> None:
        deadline = time.monotonic() + seconds
        while self.live and time.monotonic() < deadline and not (until_failure and self.failures):
            readers = [reader for _, reader in self.live.values() if not reader.closed]
            sentinels = [process.sentinel for process, _ in self.live.values()]
            # A grandchild can hold both open, hence the timeout.
            multiprocessing.connection.wait(readers + sentinels, timeout=0.2)
            for index in list(self.live):
                self._collect(index)

    def kill(self, indices: range) -> None:
        for index in [index for index in indices if index in self.live]:
            process, reader = self.live.pop(index)
            descendants = []
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(process.pid).children(recursive=True)
            for each in [process, *descendants]:
                with contextlib.suppress(psutil.Error):
                    each.kill()
            process.join()
            reader.close()

    def outcome(self) -> Any:
        if self.signal is not None and (self.cut_short or not self.failures):
            raise Stopped(self.signal)
        if not self.failures:
            return self.results[0]
        # The others fail only because this one did.
        index, first = min(self.failures.items(), key=lambda item: item[1].time)
        agreed = sum(each.message == first.message for each in self.failures.values()) == len(self.names)
        if first.kind is Crashed:
            error: Exception = Crashed(f"{self.names[index]} {first.message}")
        else:
            error = ColoError(first.message if agreed else f"on {self.names[index]}: {first.message}")
        if self.signal is not None:
            raise Stopped(self.signal) from error
        raise error

    def _collect(self, index: int) -> None:
        process, reader = self.live[index]
        code = process.exitcode
        if not reader.closed and reader.poll():
            with contextlib.suppress(EOFError, OSError), reader:
                report = pickle.loads(reader.recv_bytes())
                (self.failures if isinstance(report, _Failure) else self.results)[index] = report
        if code is None:
            return
        del self.live[index]
        reader.close()
        if index not in self.results and index not in self.failures:
            # Before the trainer has anything to save, the forwarded signal simply ends it.
            self.cut_short |= self.signal is not None and -code in (signal.SIGTERM, signal.SIGUSR2)
            self.failures[index] = _Failure(-math.inf, _describe_exit(code))


def _child(work: Work | Path, index: int, writer: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    if not isinstance(work, Path):
        atexit._clear()  # a fork's are its parent's
    reporting = threading.Lock()

    def leave(report: bytes, code: int) -> NoReturn:
        reporting.acquire()
        # Sent while this rank's connections are still open, so it precedes the errors of the ranks that lose them.
        with contextlib.suppress(OSError):
            writer.send_bytes(report)
        exit_at_once(code)

    def abort(error: BaseException) -> NoReturn:
        leave(pickle.dumps(_describe_error(error)), 1)

    try:
        if isinstance(work, Path):
            with lasting_imports():
                work = pickle.loads(work.read_bytes())
        assert callable(work)
        # Not the connection's own pickler, which would move tensors to shared memory that ends with this process.
        result = pickle.dumps(work(index, abort))
    except BaseException as error:
        abort(error)
    leave(result, 0)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _describe_error(error: BaseException) -> _Failure:
    now = time.monotonic()
    if isinstance(error, ColoError):
        return _Failure(now, str(error), ColoError)
    headline = f"{type(error).__name__}: {error}".splitlines()[0]
    return _Failure(now, f"failed with {headline}\n\n{''.join(traceback.format_exception(error)).rstrip()}")


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code} before it had finished."
    hint = " The usual cause is that the host ran out of memory." if code == -signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}).{hint}"


def _start_method() -> str:
    # CUDA does not survive a fork, and a library may have started it on import. Nor do macOS's system libraries.
    return "fork" if sys.platform == "linux" and not cuda_has_started() else "spawn"
