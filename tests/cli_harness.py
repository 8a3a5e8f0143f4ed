"""Runs `python train.py ...` as a real process, forked from a server that has already paid for the imports.

result = run_cli(*TINY, "mesh=2", f"hydra.run.dir={tmp_path}")      # .returncode, .output
with start_cli(...) as run:                                         # to signal a run, or to have two at once
    run.wait_until(lambda: ...); run.send_signal(signal.SIGTERM); result = run.wait()

A run inherits `os.environ` as it is at the call, changed by `env` (None removes a name). It starts in `cwd`, by default
a temporary folder, and can import `tests.*`.
"""

import atexit
import contextlib
import functools
import importlib.util
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
TINY = ("train.steps=2", "train.batch_size=4", "train.eval_rows=4", "train.sample=false", "data.seq_len=16")
PATIENCE_S = 240  # bounds a hang; no test measures time


@dataclass
class Result:
    returncode: int
    output: str  # stdout and stderr, interleaved


class Run:
    """One command, which leads its own session so that everything it starts can be found."""

    def __init__(self, folder, pid):
        self._folder, self.pid = folder, pid

    @property
    def output(self):
        return (self._folder / "output").read_text(errors="replace")

    @property
    def running(self):
        return not (self._folder / "returncode").exists()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def press_ctrl_c(self):
        os.killpg(self.pid, signal.SIGINT)

    def processes(self):
        """The command's live processes, orphans included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def wait_until(self, condition, timeout=PATIENCE_S):
        """Waits, while the command runs, for `condition()` to hold."""
        wait_for(lambda: not self.running or condition(), timeout)
        assert condition(), f"never happened:\n{self.output}"

    def wait(self, timeout=PATIENCE_S):
        assert wait_for(lambda: not self.running, timeout), f"still running after {timeout} s:\n{self.output}"
        return Result(int((self._folder / "returncode").read_text()), self.output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


def wait_for(condition, timeout=PATIENCE_S):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def start_cli(*args, cwd=None, env=None):
    server, home = _server()
    folder = Path(tempfile.mkdtemp(dir=home))
    (folder / "output").touch()
    environ = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    request = {"args": [str(arg) for arg in args], "cwd": str(cwd or folder), "env": environ, "folder": str(folder)}
    print(json.dumps(request), file=server.stdin, flush=True)
    wait_for(lambda: (folder / "pid").exists() or server.poll() is not None)
    assert (folder / "pid").exists(), f"the server did not start the run:\n{(home / 'log').read_text()}"
    return Run(folder, int((folder / "pid").read_text()))


def run_cli(*args, cwd=None, env=None, timeout=PATIENCE_S):
    with start_cli(*args, cwd=cwd, env=env) as run:
        return run.wait(timeout)


@functools.cache
def _server():
    home = Path(tempfile.mkdtemp(prefix="colo-cli-"))
    with open(home / "log", "w") as log:
        command = [sys.executable, "-m", "tests.cli_harness"]
        server = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True)

    @atexit.register
    def stop():
        server.communicate()
        shutil.rmtree(home, ignore_errors=True)

    return server, home


def _serve():
    from colo.launch.forking import cuda_has_started, lasting_imports

    with lasting_imports():
        import colo.cli.command  # noqa: F401
        from colo.launch.processes import preload

    preload(*(["wandb"] if importlib.util.find_spec("wandb") else []), "tests.warm")
    fresh = cuda_has_started()  # a fork could then not use the GPU
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        request = json.loads(line)
        if os.fork() == 0:
            # Only a parent can learn an exit code, so each run gets one that does nothing else.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if (pid := os.fork()) == 0:
                os._exit(_run(**request, fresh=fresh))
            _publish(request["folder"], "returncode", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)


def _run(args, cwd, env, folder, fresh):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    output = os.open(f"{folder}/output", os.O_WRONLY | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    _publish(folder, "pid", os.getpid())
    code = 0
    try:
        os.environ.clear()
        os.environ.update(env)
        os.chdir(cwd)
        sys.argv = [str(ROOT / "train.py"), *args]
        if fresh:
            os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [env.get("PYTHONPATH")])])
            os.execv(sys.executable, [sys.executable, *sys.argv])
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as request:
        code = request.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    return code


def _publish(folder, name, value):
    Path(folder, "partial").write_text(str(value))
    os.replace(f"{folder}/partial", f"{folder}/{name}")


if __name__ == "__main__":
    _serve()
