"""The driver of `make gpu-check`, with quick commands in place of its steps."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import zipfile

import psutil
import pytest

from benchmarks import gpu_check, gpu_check_wheels
from benchmarks.gpu_check_speed import Workload, sized_for
from benchmarks.gpu_check_steps import Machine, Step
from colo import Setup
from colo.models.skeleton import Blueprint
from tests.cli_harness import wait_for

GIB = 2**30


@pytest.fixture
def main(tmp_path, monkeypatch):
    """Runs the command. `scripts` maps the start of a step's name to the Python that it runs in place of its own."""

    def run(*arguments, **scripts):
        def quick_step(name, command, limit_s, log):
            script = next((text for start, text in scripts.items() if name.startswith(start)), "pass")
            return Step(name, [sys.executable, "-S", "-c", script, *command], limit_s, log)

        monkeypatch.setattr(gpu_check, "Step", quick_step)
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(sys, "argv", ["gpu_check", f"--out={tmp_path}", f"--wheels={tmp_path}", *arguments])
        return gpu_check.main()

    return run


def benchmark(colo_losses):
    results = {
        "colo": {"step_s": 0.2, "peak_bytes": 9 * GIB, "losses": colo_losses},
        "plain": {"step_s": 0.25, "peak_bytes": 10 * GIB, "losses": [10.0, 8.0]},
    }
    results["uncompiled"] = results["colo"]
    results["before"] = {"step_s": 0.3, "peak_bytes": 11 * GIB, "losses": [10.0, 8.0]}
    for launches, result in enumerate(results.values(), 1000):
        result.update(
            launches=launches, tokens_per_s=1, workload={"parameters": 1, "layers": 1, "rows": 1, "length": 1}
        )
    return f"import sys, json; json.dump(json.loads({json.dumps(results)!r})[sys.argv[4]], open(sys.argv[5], 'w'))"


@pytest.mark.parametrize(
    ("colo_losses", "layout", "finding"),
    [
        ([10.0, 8.0], "pass", None),
        ([10.0, 8.0], "raise SystemExit('the gradient is off')", "the gradient is off"),
        ([10.0, 10.0], "pass", "the loss did not fall"),
        ([9.0, 8.0], "pass", "its first loss is not the plain loop's"),
    ],
)
def test_the_report_has_the_ratios_and_any_failure_sets_the_status(
    main, tmp_path, monkeypatch, colo_losses, layout, finding
):
    monkeypatch.setattr(gpu_check, "find_gpus", lambda: gpu_check.Machine("cuda", 1, "bf16", 80 * GIB, "A GPU"))
    status = main(benchmark=benchmark(colo_losses), mode=layout)
    report = (tmp_path / "report.md").read_text()
    assert "| 1.25 | 1.15 or more | met |" in report and "| 0.90 | 0.8 or less | not met |" in report
    assert (status, "FAILED" in report) == ((1, True) if finding else (0, False))
    assert finding is None or finding in report


def test_an_earlier_checkout_is_run_in_place_of_this_ones_package(main, tmp_path, capsys, monkeypatch):
    assert main("--cpu=1", f"--before={tmp_path}") == 2 and "has no package colo/" in capsys.readouterr().err
    (tmp_path / "colo").mkdir()
    # A spawned rank imports the main module again, by this name.
    earlier = "import __main__; raise SystemExit(f'the earlier package, under {__main__.__spec__.name}')"
    (tmp_path / "colo" / "__init__.py").write_text(earlier)
    assert main("--cpu=1", f"--before={tmp_path}", benchmark=benchmark([10.0, 8.0])) == 0
    assert "| colo before | 0.3000 | 1 | 11.00 | 1,003 |" in (tmp_path / "report.md").read_text()

    monkeypatch.setattr(gpu_check, "Step", Step)
    gpu_check.benchmark_sides(tmp_path, tmp_path)
    step = gpu_check.benchmark_step(
        "before", gpu_check.Machine("cpu", 1, "bf16", 0, ""), tmp_path, tmp_path, limit_s=60
    )
    step.run(dict(os.environ), time.monotonic() + 60, threading.Event())
    assert step.last_lines() == "the earlier package, under benchmarks.gpu_check_speed"


def test_a_step_that_hangs_fails_and_leaves_no_process(tmp_path):
    log, cancelled = tmp_path / "log", threading.Event()
    script = "import os, time\nif os.fork() == 0:\n  os.setsid()\n  print(os.getpid(), flush=True)\ntime.sleep(600)"
    step = Step("hangs", [sys.executable, "-S", "-c", script], limit_s=3, log=log)
    step.run(dict(os.environ), time.monotonic() + 600, cancelled)
    assert step.failure.startswith("hung")
    child = int(log.read_text())
    assert wait_for(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie", 30)


def test_steps_that_the_budget_does_not_reach_are_failures(main, tmp_path):
    assert main("--cpu=2", "--budget=0") == 1
    assert "FAILED: not run" in (tmp_path / "report.md").read_text()


def test_a_machine_with_no_gpu_is_told_so(main, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "_DESCRIBE_GPUS", """print('{"gpus": [], "torch": "2"}')""")
    assert main() == 2 and "There is no GPU here" in capsys.readouterr().err


def test_a_missing_package_is_named_or_else_unpacked_for_the_steps_alone(main, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check_wheels, "WHEELS", {"pytest": ">=1", "colo-absent": ">=2"})
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main("--cpu=1") == 2 and "lacks colo-absent>=2, and" in capsys.readouterr().err
    with zipfile.ZipFile(tmp_path / "colo_absent-2-py3-none-any.whl", "w") as wheel:
        wheel.writestr("colo_absent.py", "")
        wheel.writestr("colo_absent-2.dist-info/METADATA", "Metadata-Version: 2.1\nName: colo-absent\nVersion: 2\n")
        wheel.writestr("colo_absent-2.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("colo_absent-2.dist-info/RECORD", "")
    assert main("--cpu=1", benchmark=benchmark([10.0, 8.0]), mode="import colo_absent") == 0
    assert subprocess.run([sys.executable, "-c", "import colo_absent"], capture_output=True).returncode == 1


@pytest.mark.parametrize("gpus", range(1, 9))
def test_every_layout_is_one_that_colo_accepts_on_that_many_gpus(gpus):
    for layout in gpu_check.layouts(gpus, "bf16"):
        assert Setup(**dict(word.split("=") for word in layout.split())).mesh.size <= gpus


def test_the_benchmarks_model_is_sized_to_the_gpu():
    from transformers import AutoModelForCausalLM

    large, small = sized_for(80 * GIB, "bf16"), sized_for(15 * GIB, "fp16")
    assert large == Workload() and 1 < small.layers < large.layers and small.plain_bytes < 15 * GIB
    model = Blueprint(AutoModelForCausalLM, large.config(), False, 0).build()
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(large.parameters, rel=1e-3)
    assert large.parameters == pytest.approx(1e9, rel=0.1)


@pytest.mark.parametrize(
    ("cores", "gib", "workers"), [(1, 80, 1), (8, 80, 4), (192, 80, 8), (64, 16, 3), (64, 4, 1)], ids=str
)
def test_the_tests_get_as_many_workers_as_the_cores_and_the_gpus_memory_allow(cores, gib, workers):
    machine = Machine("cuda", 1, "bf16", gib * GIB, "")
    assert gpu_check.workers_for_tests(machine, cores) == workers
