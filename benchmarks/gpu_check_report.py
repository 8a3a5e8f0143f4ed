"""Judges the steps of `make gpu-check`, and writes its report. This module needs only the standard library."""

import math
import platform
import shlex
import xml.etree.ElementTree as ElementTree
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.gpu_check_steps import Machine, Step

# colo's speed and peak memory, over those of plain PyTorch.
GOAL_SPEED = 1.15
GOAL_MEMORY = 0.8
_LOSS_BOUND = 2e-2  # as for bf16 in mode=check


def judge_tests(step: Step, results: Path, on_gpu: bool) -> None:
    """Note the counts from pytest's XML. On a GPU, a run in which every test was skipped is a failure."""
    if not results.exists():
        return
    suite = next(ElementTree.parse(results).iter("testsuite"))
    failed = int(suite.attrib["failures"]) + int(suite.attrib["errors"])
    skipped = int(suite.attrib["skipped"])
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


def speed_section(results: dict[str, dict[str, Any]], machine: Machine) -> list[str]:
    """The report's lines on the benchmark, from each side's results."""
    colo, plain = results["colo"], results["plain"]
    speed = plain["step_s"] / colo["step_s"]
    memory = colo["peak_bytes"] / plain["peak_bytes"]
    shape = colo["workload"]
    lines = [
        "## Speed and memory",
        "",
        f"A Llama of {shape['parameters'] / 1e6:,.1f}M parameters in {shape['layers']} layers, {machine.precision}. "
        f"Each rank has {shape['rows']} rows of {shape['length']} tokens.",
        "",
        "| | s/step | tokens/s | peak GiB | launches |",
        "|---|---|---|---|---|",
    ]
    names = {"colo": "colo, compiled", "uncompiled": "colo", "before": "colo before"}
    names["plain"] = "PyTorch with DDP, compiled" if machine.ranks > 1 else "PyTorch, compiled"
    for key, side in results.items():
        figures = f"{side['step_s']:.4f} | {side['tokens_per_s']:,.0f} | {side['peak_bytes'] / 2**30:.2f}"
        lines.append(f"| {names[key]} | {figures} | {side['launches']:,} |")
    lines += ["", "| colo against PyTorch, both compiled | Measured | Goal | |", "|---|---|---|---|"]
    lines.append(f"| Speed | {speed:.2f} | {GOAL_SPEED} or more | {_verdict(speed >= GOAL_SPEED, machine)} |")
    lines.append(f"| Peak memory | {memory:.2f} | {GOAL_MEMORY} or less | {_verdict(memory <= GOAL_MEMORY, machine)} |")
    return [*lines, ""]


def _verdict(is_met: bool, machine: Machine) -> str:
    if machine.device == "cpu":
        return "a rehearsal says nothing of it"
    return "met" if is_met else "not met"


def report(machine: Machine, steps: list[Step], speed: list[str], seconds: float) -> str:
    """The whole report in Markdown: the verdict, the speed, a line for each step, and the logs of those that failed."""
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
