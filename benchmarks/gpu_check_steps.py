"""Runs a step of `make gpu-check` as a process of its own, and ends it and all that it started when its time is up."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Machine:
    """The devices that the steps run on."""

    device: str
    ranks: int
    precision: str  # the 16-bit one that it multiplies quickly
    memory_bytes: int  # of the smallest GPU
    description: str


@dataclass
class Step:
    """One command of the check, and afterwards its outcome. ``failure`` is None once it has passed."""

    name: str
    command: list[str]
    limit_s: float  # so that a step that hangs leaves the others their time
    log: Path
    seconds: float = 0.0
    failure: str | None = "not run: the time was used up, or the check was interrupted"
    note: str = ""

    def run(self, environment: dict[str, str], deadline: float, cancelled: threading.Event) -> None:
        """`deadline` is on the monotonic clock, and holds for the whole check."""
        start = time.monotonic()
        if start >= deadline or cancelled.is_set():
            return
        deadline = min(deadline, start + self.limit_s)
        with self.log.open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(self.command, cwd=ROOT, env=environment, start_new_session=True, **streams)
        while process.poll() is None and time.monotonic() < deadline and not cancelled.is_set():
            time.sleep(0.05)
        self.seconds = time.monotonic() - start
        self.failure = self._failure_of(process.returncode, cancelled.is_set())
        _end(process)
        print(f"{'FAILED' if self.failure else 'passed'}  {self.seconds:4.0f} s  {self.name}", flush=True)

    def _failure_of(self, exit_status: int | None, was_cancelled: bool) -> str | None:
        if exit_status == 0:
            return None
        if exit_status is not None:
            return f"exit status {exit_status}"
        if was_cancelled:
            return "interrupted"
        return f"hung, or too slow: ended after {self.seconds:.0f} s"

    def last_lines(self, count: int = 40) -> str:
        if not self.log.exists():
            return ""
        lines = self.log.read_text(errors="replace").splitlines()
        return "\n".join(lines[-count:])


def _end(process: subprocess.Popen) -> None:
    """Kill the process, if it still runs, and all that it started."""
    import psutil  # which may only just have been unpacked

    # The tests start commands in sessions of their own, which a signal to the group would miss.
    descendants = []
    if process.returncode is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    # A process that is stuck in the GPU's driver outlives even SIGKILL.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(3)
