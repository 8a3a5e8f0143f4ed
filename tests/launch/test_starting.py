"""How ranks start on a host with GPUs, and how the command ends."""

import ctypes
import importlib
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from colo.launch import processes
from tests.cli_harness import PATIENCE_S, ROOT, TINY

MEETING = '''
import os, time
from pathlib import Path

def meet(folder):
    """Stands for a rank's imports. Returns how many ranks got this far while this one was here."""
    Path(folder, f"{os.getpid()}.here").touch()
    deadline = time.monotonic() + 60
    while len(list(Path(folder).glob("*.here"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.02)
    return len(list(Path(folder).glob("*.here")))

class Imports:
    def __reduce__(self):
        return meet, (os.path.dirname(__file__),)

class Work:
    def __init__(self):
        self.met, self.plan = Imports(), bytes(2**20)

    def __call__(self, index, abort):
        return self.met
'''


def test_spawned_ranks_with_a_large_plan_start_together(tmp_path, monkeypatch):
    (tmp_path / "meeting.py").write_text(MEETING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(processes, "_start_method", lambda: "spawn")
    assert processes.run_in_children(importlib.import_module("meeting").Work(), ["rank 0", "rank 1"]) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="ranks are not forked here")
@pytest.mark.parametrize(("driver_says", "method"), [("not initialized", "fork"), ("success", "spawn")])
def test_gpu_ranks_are_forked_unless_cuda_has_started(monkeypatch, driver_says, method):
    status = {"success": 0, "not initialized": 3}[driver_says]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(ctypes, "CDLL", lambda *_, **__: SimpleNamespace(cuDeviceGetCount=lambda count: status))
    assert processes._start_method() == method


@pytest.mark.skipif(processes._start_method() != "fork", reason="a local function cannot be spawned")
def test_a_failure_is_reported_without_waiting_for_the_ranks_other_threads(tmp_path):
    def work(index, abort):
        threading.Timer(60, (tmp_path / "waited").touch).start()
        raise ValueError("the first cause")

    with pytest.raises(processes.Crashed, match="rank 0 failed with ValueError: the first cause"):
        processes.run_in_children(work, ["rank 0"])
    assert not (tmp_path / "waited").exists()


def test_what_the_imports_made_is_freed_at_exit():
    # Triton's extension lists every object of its own that is still alive when Python has shut down.
    script = """
import os, sys
from colo.cli import main

class Cycle:
    def __del__(self, write=os.write):
        write(1, b"the cycle was freed")

cycle = Cycle()
cycle.itself = cycle
sys.argv = ["train.py", "--cfg", "job"]
try:
    main()
finally:
    del cycle
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, timeout=PATIENCE_S)
    assert result.returncode == 0 and b"the cycle was freed" in result.stdout, result.stderr


@pytest.mark.exhaustive
@pytest.mark.skipif(not processes.children_are_forked(), reason="nothing is captured ahead")
def test_the_child_that_captures_ahead_may_die_and_a_refusal_names_no_child(tmp_path):
    script = """
import os
from colo.cli import main
from colo.launch import local

local.capture_ahead = lambda ready: os._exit(9)
main()
"""
    arguments = [
        *TINY,
        "mesh=2",
        "cluster=h100",
        "parallel.memory_gb=0.0001",
        "logger=none",
        f"hydra.run.dir={tmp_path}",
    ]
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.stderr.startswith("Error: No parallel=auto plan"), result.stderr
