"""`make gpu-check`: does colo work on this machine's GPUs, and how fast is it? See docs/gpu_check.md.

It runs a benchmark, the CUDA tests and `mode=check` on each layout that fits, and writes one report. Each is a process
of its own under a time limit. This process needs only the standard library, so that it can say what is missing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from benchmarks import gpu_check_wheels as wheels
from benchmarks.gpu_check_report import judge_losses, judge_tests, report, speed_section
from benchmarks.gpu_check_steps import Machine, Step

BUDGET_S = 460  # which leaves time, within 8 minutes, to end a step that hangs and to write the report
_MOST_GPUS = 8
_MOST_TEST_WORKERS = 8
_BYTES_FOR_A_TEST_WORKER = 5 * 2**30  # it keeps several ranks alive, each with a CUDA context
# Just large enough that mode=check streams the plain model through the GPU, as it does for a real one.
_LARGE_MODEL = "mesh=1 parallel=ddp model.hidden_size=2048 model.heads=16 model.layers=5"
_DESCRIBE_GPUS = """
import json, torch
found = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
gpus = [{"name": gpu.name, "bytes": gpu.total_memory, "major": gpu.major} for gpu in found]
print(json.dumps({"gpus": gpus, "torch": torch.__version__}))
"""
# With alter_sys the benchmark becomes the main module, where ranks that are spawned look for its functions.
_WITH_ANOTHER_PACKAGE = """
import runpy, sys
sys.path.insert(0, {folder!r})
runpy.run_module("benchmarks.gpu_check_speed", run_name="__main__", alter_sys=True)
"""


class CannotStart(Exception):
    """Nothing was checked. The message says what to do."""


def find_gpus() -> Machine:
    """This machine's GPUs. It asks in another process, since a broken driver can hang."""
    try:
        result = subprocess.run([sys.executable, "-c", _DESCRIBE_GPUS], capture_output=True, text=True, timeout=90)
    except subprocess.TimeoutExpired:
        raise CannotStart("PyTorch did not list the GPUs within 90 s. Check the driver with nvidia-smi.") from None
    if result.returncode:
        raise CannotStart(f"PyTorch could not list the GPUs:\n{result.stderr[-2000:]}")
    found = json.loads(result.stdout.splitlines()[-1])
    gpus = found["gpus"][:_MOST_GPUS]
    if not gpus:
        raise CannotStart(
            f"There is no GPU here that torch {found['torch']} can use, so nothing was checked. "
            "To rehearse the same steps on two CPU ranks: make gpu-check CHECK_ARGS=--cpu=2"
        )
    memory = min(gpu["bytes"] for gpu in gpus)
    names = " and ".join(sorted({gpu["name"] for gpu in gpus}))
    precision = "bf16" if all(gpu["major"] >= 8 for gpu in gpus) else "fp16"
    description = f"{len(gpus)} x {names}, {memory / 2**30:.0f} GiB, torch {found['torch']}"
    return Machine("cuda", len(gpus), precision, memory, description)


def layouts(ranks: int, half: str) -> list[str]:
    """The overrides of each layout that fits on this many devices. fp32 has the tight bounds."""
    found = [f"mesh={ranks} parallel=ddp", f"mesh={ranks} parallel=auto precision={half}"]
    found.append(f"mesh={ranks} parallel=zero offload=host precision={half}")
    found.append(f"mesh={ranks} parallel=zero offload=disk")
    if half != "fp16":
        found.append(f"mesh={ranks} parallel=zero precision=fp16")
    if ranks >= 2:
        found += [f"mesh={ranks} parallel={parallel}" for parallel in ("zero", "fsdp", "auto")]
        found.append(f"mesh={ranks // 2}x2 parallel=tp")
        for schedule in ("gpipe", "1f1b", "interleaved", "zero_bubble"):
            found.append(f"mesh=2x{ranks // 2} pipeline={schedule}")
    if ranks >= 4:
        found.append(f"mesh=2x{ranks // 2} parallel=fsdp precision={half}")
        found.append(f"mesh=4x{ranks // 4} pipeline=zero_bubble parallel=zero")
        found.append(f"mesh=2x{ranks // 4}x2 pipeline=1f1b parallel=tp")
    return found


def benchmark_step(side: str, machine: Machine, scratch: Path, logs: Path, limit_s: float) -> Step:
    command = [sys.executable, "-m", "benchmarks.gpu_check_speed", side, str(scratch / f"{side}.json")]
    if side == "before":
        command[1:3] = ["-c", _WITH_ANOTHER_PACKAGE.format(folder=str(scratch / "before"))]
    command += [f"--device={machine.device}", f"--ranks={machine.ranks}", f"--precision={machine.precision}"]
    command.append(f"--memory-bytes={machine.memory_bytes}")
    return Step(f"benchmark: {side}", command, limit_s, logs / f"benchmark-{side}.log")


def workers_for_tests(machine: Machine, cores: int) -> int:
    """As many as the cores and the GPU's memory allow: one alone would need about 10 minutes."""
    return max(1, min(cores // 2, machine.memory_bytes // _BYTES_FOR_A_TEST_WORKER, _MOST_TEST_WORKERS))


def tests_step(workers: int, scratch: Path, logs: Path, limit_s: float) -> Step:
    command = [sys.executable, "-m", "pytest", "tests/cuda", "-v", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", "xdist.plugin", "-n", str(workers), "--dist=worksteal", f"--junitxml={scratch / 'tests.xml'}"]
    return Step("tests/cuda", [*command, f"--basetemp={scratch / 'tests'}"], limit_s, logs / "tests.log")


def layout_step(number: int, layout: str, machine: Machine, scratch: Path, logs: Path, limit_s: float) -> Step:
    command = [sys.executable, "train.py", "mode=check", *layout.split(), f"device={machine.device}", "logger=none"]
    command += ["data.seq_len=64", f"train.batch_size={8 * machine.ranks}", "train.check_steps=2"]
    # The watchdog then names a rank that hangs before the step's own limit ends them all.
    command += [f"timeout_s={limit_s / 2:.0f}", f"hydra.run.dir='{scratch / f'layout-{number}'}'"]
    return Step(f"mode=check {layout}", command, limit_s, logs / f"layout-{number}.log")


def step_environment(scratch: Path, site: Path) -> dict[str, str]:
    """Off the network, and out of the user's caches, where figures measured on a shared GPU must not end up."""
    environment = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment.update(COLO_CACHE_DIR=str(scratch / "cache"), HF_HUB_OFFLINE="1", WANDB_MODE="disabled")
    environment.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTHONUNBUFFERED="1")
    return environment


def provide_packages(folder: Path, site: Path) -> None:
    """Unpacks into `site` whatever this Python lacks."""
    if not (lacking := wheels.missing(wheels.WHEELS)):
        return
    if reason := wheels.install(lacking, folder, site):
        raise CannotStart(
            f"{sys.executable} lacks {', '.join(lacking)}, and {reason.rstrip('.')}.\nOn a machine with a network, run "
            f"`make gpu-check-wheels {wheels.this_target()}`, and copy the folder that it fills to {folder}."
        )
    print(f"For this check only, from {folder}: {', '.join(lacking)}", flush=True)
    sys.path.insert(0, str(site))


def find_machine(cpu_ranks: int | None) -> Machine:
    if lacking := wheels.missing(wheels.OWN):
        raise CannotStart(
            f"{sys.executable} lacks {', '.join(lacking)}. Name another with PYTHON=..., or install that."
        )
    if not cpu_ranks:
        return find_gpus()
    return Machine("cpu", cpu_ranks, "bf16", 0, f"A rehearsal on {cpu_ranks} CPU ranks, torch {version('torch')}")


def layout_steps(machine: Machine, scratch: Path, logs: Path, limit_s: float) -> list[Step]:
    chosen = layouts(machine.ranks, machine.precision)
    if machine.device == "cuda":
        chosen.insert(0, _LARGE_MODEL)
    return [layout_step(number, layout, machine, scratch, logs, limit_s) for number, layout in enumerate(chosen)]


def judge_benchmark(sides: dict[str, Step], machine: Machine, scratch: Path) -> list[str]:
    """The report's lines on speed, or none unless the two compiled sides ran."""
    results = {}
    for side, step in sides.items():
        if not step.failure:
            results[side] = json.loads((scratch / f"{side}.json").read_text())
    if not results.keys() >= {"colo", "plain"}:
        return []
    for side, result in results.items():
        judge_losses(sides[side], result["losses"], results["plain"]["losses"])
    return speed_section(results, machine)


def benchmark_sides(before: Path | None, scratch: Path) -> list[str]:
    """With another checkout, a folder of `scratch` is given its package and nothing else of it."""
    sides = ["colo", "plain", "uncompiled"]
    if before is None:
        return sides
    if not (before / "colo" / "__init__.py").is_file():
        raise CannotStart(f"--before={before} has no package colo/. Name a checkout, such as `git worktree add` makes.")
    (scratch / "before").mkdir()
    (scratch / "before" / "colo").symlink_to(before.absolute() / "colo")
    return [*sides, "before"]


def run(arguments: argparse.Namespace, scratch: Path) -> bool:
    """Run the whole check, and return whether every step passed."""
    start = time.monotonic()
    budget = arguments.budget
    machine = find_machine(arguments.cpu)
    provide_packages(arguments.wheels.absolute(), scratch / "site")
    logs = arguments.out.absolute() / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    for stale in (*logs.glob("*.log"), arguments.out / "report.md"):
        stale.unlink(missing_ok=True)
    print(f"{machine.description}. This takes at most {budget:.0f} s.", flush=True)

    cores = len(os.sched_getaffinity(0))
    sides = {}
    for side in benchmark_sides(arguments.before, scratch):
        sides[side] = benchmark_step(side, machine, scratch, logs, 0.35 * budget)
    tests = tests_step(workers_for_tests(machine, cores), scratch, logs, budget)
    checks = layout_steps(machine, scratch, logs, 0.25 * budget)

    environment = step_environment(scratch, scratch / "site")
    cancelled = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: cancelled.set())
    # The benchmark has the GPUs to itself. The other steps are small, spend their time starting, and can share them.
    for step in sides.values():
        step.run(environment, start + budget, cancelled)
    jobs = arguments.jobs or min(max(cores // machine.ranks, 2), 5)
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda step: step.run(environment, start + budget, cancelled), [tests, *checks]))

    judge_tests(tests, scratch / "tests.xml", machine.device == "cuda")
    speed = judge_benchmark(sides, machine, scratch)
    steps = [tests, *checks, *sides.values()]
    text = report(machine, steps, speed, time.monotonic() - start)
    (arguments.out / "report.md").write_text(text)
    print(f"\n{text}\nReport: {arguments.out / 'report.md'}")
    return not any(step.failure for step in steps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", type=int, metavar="RANKS", help="rehearse on this many CPU ranks, at a tiny size")
    parser.add_argument("--budget", type=float, default=BUDGET_S, metavar="SECONDS", help="for the whole check")
    parser.add_argument("--jobs", type=int, help="how many steps may share the GPUs at once")
    parser.add_argument("--before", type=Path, metavar="FOLDER", help="an earlier checkout to compare with")
    parser.add_argument("--wheels", type=Path, default=Path(".whl"), help="what `make gpu-check-wheels` filled")
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu-check"), help="for the report and the logs")
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory(prefix="colo-gpu-check-", ignore_cleanup_errors=True) as scratch:
            return 0 if run(arguments, Path(scratch)) else 1
    except CannotStart as reason:
        print(reason, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
