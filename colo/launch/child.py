"""The child's side of `processes.py`: do the work, send the parent one report, and exit at once."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from colo.errors import ColoError
from colo.job.stopping import STOP_SIGNALS
from colo.launch.forking import lasting_imports

Abort = Callable[[BaseException], NoReturn]  # ends a child with this error, from any of its threads
Work = Callable[[int, Abort], Any]  # takes the child's index, and returns something that can be pickled


@dataclass(frozen=True)
class ChildFailure:
    """What a child reports in place of a result. It is text, because not every exception can be pickled."""

    time: float  # monotonic, so comparable between the processes of one host
    message: str
    is_colo_error: bool = False  # such a message is meant for the user, and has no traceback

    @classmethod
    def of(cls, error: BaseException) -> ChildFailure:
        now = time.monotonic()
        if isinstance(error, ColoError):
            return cls(now, str(error), is_colo_error=True)
        headline = f"{type(error).__name__}: {error}".splitlines()[0]
        details = "".join(traceback.format_exception(error)).rstrip()
        return cls(now, f"failed with {headline}\n\n{details}")


def child_main(work: Work | Path, index: int, to_parent: Connection, parent_pid: int) -> NoReturn:
    """A child's whole life. A forked child is given its work, and a spawned one the path of its pickle."""
    # The terminal sends Ctrl-C to every process. The parent passes it on as SIGTERM, which raises nothing.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    was_forked = not isinstance(work, Path)
    if was_forked:
        atexit._clear()  # these exit hooks are the parent's
    reporting = threading.Lock()

    def report_and_exit(report: bytes, exit_code: int) -> NoReturn:
        reporting.acquire()  # and never released: of the main thread and the watchdog, only the first reports
        # Sent while this rank's connections are still open, so it precedes the errors of the ranks that lose them.
        with contextlib.suppress(OSError):
            to_parent.send_bytes(report)
        exit_at_once(exit_code)

    def abort(error: BaseException) -> NoReturn:
        report_and_exit(pickle.dumps(ChildFailure.of(error)), exit_code=1)

    try:
        # Not the connection's own pickler, which would move tensors to shared memory that ends with this process.
        result = pickle.dumps(_load_work(work)(index, abort))
    except BaseException as error:
        abort(error)
    report_and_exit(result, exit_code=0)


def exit_at_once(code: int) -> NoReturn:
    """End this process. An orderly exit would wait for threads that are stuck in a collective."""
    if threading.current_thread() is threading.main_thread():
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)


def _load_work(work: Work | Path) -> Work:
    if not isinstance(work, Path):
        return work
    with lasting_imports():  # unpickling imports the modules that the work names
        return pickle.loads(work.read_bytes())


def _exit_with_parent(parent_pid: int) -> None:
    """A parent that is killed outright cannot tell its children. They find that they have been adopted."""
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    os._exit(1)
