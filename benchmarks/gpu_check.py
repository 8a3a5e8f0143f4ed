"""`make gpu-check`: does colo work on this machine's GPUs, and how fast is it? See docs/gpu_check.md.

It runs a benchmark, the CUDA tests and `mode=check` on each layout that fits, and writes one report. Each is a process
of its own under a time limit. This process needs only the standard library, so that it can say what is missing.
"""

import argparse
import json
import math
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import xml.etree.ElementTree as ElementTree
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import gpu_check_wheels as wheels
from benchmarks.gpu_check_steps import Step

BUDGET_S = 460  # which leaves time, within 8 minutes, to end a step that hangs and to write the report
GOAL_SPEED, GOAL_MEMORY = 1.15, 0.8
_MOST_GPUS = 8
_LOSS_BOUND = 2e-2  # as for bf16 in mode=check
# Just large enough that mode=check streams the plain model through the GPU, as it does for a real one.
_LARGE_MODEL = "mesh=1 parallel=ddp model.hidden_size=2048 model.heads=16 model.layers=5"
_DESCRIBE_GPUS = """
import json, torch
found = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
gpus = [{"name": gpu.name, "bytes": gpu.total_memory, "major": gpu.major} for gpu in found]
print(json.dumps({"gpus": gpus, "torch": torch.__version__}))
"""


class CannotStart(Exception):
    """Nothing was checked. The message says what to do."""


@dataclass(frozen=True)
class Machine:
    device: str
    ranks: int
    precision: str  # the 16-bit one that it multiplies quickly
    memory_bytes: int
    description: str


def find_gpus() -> Machine:
    """Asks in another process, since a broken driver can hang."""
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
    command += [f"--device={machine.device}", f"--ranks={machine.ranks}", f"--precision={machine.precision}"]
    command.append(f"--memory-bytes={machine.memory_bytes}")
    return Step(f"benchmark: {side}", command, limit_s, logs / f"benchmark-{side}.log")


def tests_step(workers: int, scratch: Path, logs: Path, limit_s: float) -> Step:
    command = [sys.executable, "-m", "pytest", "tests/test_cuda.py", "-v", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", "xdist.plugin", "-n", str(workers), f"--junitxml={scratch / 'tests.xml'}"]
    return Step("tests/test_cuda.py", [*command, f"--basetemp={scratch / 'tests'}"], limit_s, logs / "tests.log")


def layout_step(number: int, layout: str, machine: Machine, scratch: Path, logs: Path, limit_s: float) -> Step:
    command = [sys.executable, "train.py", "mode=check", *layout.split(), f"device={machine.device}", "logger=none"]
    command += ["data.seq_len=64", f"train.batch_size={8 * machine.ranks}", "train.check_steps=2"]
    # The watchdog then names a rank that hangs before the step's own limit ends them all.
    command += [f"timeout_s={limit_s / 2:.0f}", f"hydra.run.dir='{scratch / f'layout-{number}'}'"]
    return Step(f"mode=check {layout}", command, limit_s, logs / f"layout-{number}.log")


def judge_tests(step: Step, results: Path, on_gpu: bool) -> None:
    if not results.exists():
        return
    suite = next(ElementTree.parse(results).iter("testsuite"))
    failed, skipped = int(suite.attrib["failures"]) + int(suite.attrib["errors"]), int(suite.attrib["skipped"])
    passed = int(suite.attrib["tests"]) - failed - skipped
    step.note = f"{passed} passed, {failed} failed, {skipped} skipped"
    if on_gpu and not passed and not step.failure:
        step.failure = "no test ran"


def judge_losses(step: Step, own: list[float], plain: list[float]) -> None:
    """A speed counts only if the side that reached it was training."""
    step.note = f"loss {own[0]:.3f} to {own[-1]:.3f}"
    if not (all(map(math.isfinite, own)) and own[-1] < own[0]):
        step.failure = "the loss did not fall"
    elif not abs(own[0] - plain[0]) <= _LOSS_BOUND * plain[0]:
        step.failure = f"its first loss is not the plain loop's {plain[0]:.3f}"


def speed_section(colo: dict[str, Any], plain: dict[str, Any], machine: Machine) -> list[str]:
    speed, memory = plain["step_s"] / colo["step_s"], colo["peak_bytes"] / plain["peak_bytes"]
    shape = colo["workload"]
    lines = [
        "## Speed and memory",
        "",
        f"A Llama of {shape['parameters'] / 1e6:,.1f}M parameters in {shape['layers']} layers, {machine.precision}, "
        f"compiled. Each rank has {shape['rows']} rows of {shape['length']} tokens.",
        "",
        "| | s/step | tokens/s | peak GiB |",
        "|---|---|---|---|",
    ]
    for name, side in (("colo", colo), ("PyTorch with DDP" if machine.ranks > 1 else "PyTorch", plain)):
        figures = f"{side['step_s']:.4f} | {side['tokens_per_s']:,.0f} | {side['peak_bytes'] / 2**30:.2f}"
        lines.append(f"| {name} | {figures} |")
    verdicts = ["met" if speed >= GOAL_SPEED else "not met", "met" if memory <= GOAL_MEMORY else "not met"]
    if machine.device == "cpu":
        verdicts = ["a rehearsal says nothing of it"] * 2
    lines += ["", "| colo against PyTorch | Measured | Goal | |", "|---|---|---|---|"]
    lines.append(f"| Speed | {speed:.2f} | {GOAL_SPEED} or more | {verdicts[0]} |")
    lines.append(f"| Peak memory | {memory:.2f} | {GOAL_MEMORY} or less | {verdicts[1]} |")
    return [*lines, ""]


def report(machine: Machine, steps: list[Step], speed: list[str], seconds: float) -> str:
    failed = [step for step in steps if step.failure]
    verdict = f"FAILED: {len(failed)} of {len(steps)} steps" if failed else f"passed: all {len(steps)} steps"
    software = f"Python {platform.python_version()}, transformers {version('transformers')}"
    lines = [f"# colo's GPU check {verdict}", "", f"{machine.description}, {software}. It took {seconds:.0f} s.", ""]
    lines += [*speed, "## Steps", "", "| Step | s | Result | |", "|---|---|---|---|"]
    for step in steps:
        result = f"FAILED: {step.failure}" if step.failure else "passed"
        lines.append(f"| {step.name} | {step.seconds:.0f} | {result} | {step.note} |")
    for step in failed:
        if output := step.last_lines():
            lines += ["", f"## {step.name}", "", f"The end of {step.log}:", ""]
            lines += ["```", f"$ {shlex.join(step.command)}", output, "```"]
    return "\n".join(lines) + "\n"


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


def run(arguments: argparse.Namespace, scratch: Path) -> bool:
    """Returns whether every step passed."""
    start, budget = time.monotonic(), arguments.budget
    if lacking := wheels.missing(wheels.OWN):
        raise CannotStart(
            f"{sys.executable} lacks {', '.join(lacking)}. Name another with PYTHON=..., or install that."
        )
    if arguments.cpu:
        description = f"A rehearsal on {arguments.cpu} CPU ranks, torch {version('torch')}"
        machine = Machine("cpu", arguments.cpu, "bf16", 0, description)
    else:
        machine = find_gpus()
    provide_packages(arguments.wheels.absolute(), scratch / "site")
    logs = arguments.out.absolute() / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    for stale in (*logs.glob("*.log"), arguments.out / "report.md"):
        stale.unlink(missing_ok=True)
    print(f"{machine.description}. This takes at most {budget:.0f} s.", flush=True)

    cores = len(os.sched_getaffinity(0))
    sides = {side: benchmark_step(side, machine, scratch, logs, 0.35 * budget) for side in ("colo", "plain")}
    tests = tests_step(min(max(cores // 4, 1), 4), scratch, logs, budget)
    checks = []
    large = [_LARGE_MODEL] if machine.device == "cuda" else []
    for number, layout in enumerate([*large, *layouts(machine.ranks, machine.precision)]):
        checks.append(layout_step(number, layout, machine, scratch, logs, 0.25 * budget))

    environment, cancelled = step_environment(scratch, scratch / "site"), threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: cancelled.set())
    # The benchmark has the GPUs to itself. The other steps are small, spend their time starting, and can share them.
    for step in sides.values():
        step.run(environment, start + budget, cancelled)
    with ThreadPoolExecutor(arguments.jobs or min(max(cores // machine.ranks, 2), 5)) as pool:
        list(pool.map(lambda step: step.run(environment, start + budget, cancelled), [tests, *checks]))

    judge_tests(tests, scratch / "tests.xml", machine.device == "cuda")
    speed = []
    if not any(step.failure for step in sides.values()):
        results = {side: json.loads((scratch / f"{side}.json").read_text()) for side in sides}
        for side, step in sides.items():
            judge_losses(step, results[side]["losses"], results["plain"]["losses"])
        speed = speed_section(results["colo"], results["plain"], machine)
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
