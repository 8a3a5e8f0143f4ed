"""The options and the output that all the commands share."""

import argparse
import dataclasses
import json
import platform
import shlex
import sys
import time
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.processes import cores
from benchmarks.runs import Run

FORMAT_VERSION = 1


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def make_parser(command: str, about: str | None, steps: int = 5, ranks: int | None = None) -> argparse.ArgumentParser:
    """A parser with the shared options. ``steps`` and ``ranks`` are this command's defaults."""
    parser = argparse.ArgumentParser(f"python -m {command}", description=about)
    gpus = torch.cuda.device_count()
    add = parser.add_argument
    add("--workloads", nargs="+", help=f"{', '.join(workloads.WORKLOADS)}, or folders that hold a config.json")
    add("--batch-size", type=positive, help="global; replaces the workload's own")
    add("--seq-len", type=positive, help="replaces the workload's own")
    add("--ranks", type=positive, default=ranks, help=f"default: {ranks or '2, or every GPU'}")
    add("--device", choices=["cpu", "cuda"], default="cuda" if gpus else "cpu")
    add("--precision", choices=["fp32", "bf16"], help="default: fp32, or bf16 on a GPU")
    add("--compile", action=argparse.BooleanOptionalAction, help="default: only on a GPU")
    add("--warmup", type=positive, default=2, help="steps before the timed ones (default: %(default)s)")
    add("--steps", type=positive, default=steps, help="timed steps in each run (default: %(default)s)")
    add("--timeout", type=float, default=900, help="seconds that set-up or a step may take (default: %(default)s)")
    add("--out", type=Path, help="folder for results.md, results.json and ranks.log (default: under outputs/)")
    parser.set_defaults(command=command)
    return parser


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--colo", default="", metavar="SETTINGS", help="train.py's overrides, for every run")


def make_runs(options: argparse.Namespace, default_workloads: Sequence[str]) -> list[Run]:
    """Return a run for each chosen workload, and make the output folder."""
    on_gpu = options.device == "cuda"
    ranks = _count_ranks(options.ranks, on_gpu)
    chosen = [_resized(workloads.find(name), options) for name in options.workloads or default_workloads]
    precision = options.precision or ("bf16" if on_gpu else "fp32")
    compiles = on_gpu if options.compile is None else options.compile

    options.out = options.out or Path("outputs", "benchmarks", time.strftime("%Y-%m-%d_%H-%M-%S"))
    options.out.mkdir(parents=True, exist_ok=True)
    return [
        Run(
            workload,
            ranks,
            options.device,
            bf16=precision == "bf16",
            compile=compiles,
            warmup=options.warmup,
            steps=options.steps,
            timeout_s=options.timeout,
            log=options.out / "ranks.log",
        )
        for workload in chosen
    ]


def _count_ranks(asked: int | None, on_gpu: bool) -> int:
    if not on_gpu:
        return asked or 2
    gpus = torch.cuda.device_count()
    ranks = asked or max(gpus, 1)
    if ranks > gpus:
        raise SystemExit(
            f"{ranks} ranks need as many GPUs, but this host has {gpus}. Lower --ranks or use --device cpu."
        )
    return ranks


def _resized(workload: workloads.Workload, options: argparse.Namespace) -> workloads.Workload:
    return dataclasses.replace(
        workload, batch_size=options.batch_size or workload.batch_size, seq_len=options.seq_len or workload.seq_len
    )


def save(options: argparse.Namespace, sections: Sequence[str], results: Any) -> str:
    """Write results.md and results.json, and return the Markdown."""
    command = f"python -m {options.command} {shlex.join(sys.argv[1:])}".strip()
    versions = _versions("torch", "transformers", "accelerate", "lightning", "deepspeed", "trl", "peft")
    machine = f"{cores()} cores of {_processor()}"
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    text = "\n\n".join([f"`{command}`", f"{machine}; {listed}.", *sections]) + "\n"
    header = {"format_version": FORMAT_VERSION, "command": command, "machine": machine, "versions": versions}
    _write_atomically(options.out / "results.md", text)
    _write_atomically(options.out / "results.json", json.dumps(header | {"results": results}, indent=1))
    return text


def _write_atomically(path: Path, content: str) -> None:
    """An interrupted benchmark then keeps the results that it saved last."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(content)
    partial.replace(path)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = []
    for row in (header, ["---"] * len(header), *rows):
        cells = [str(cell).replace("|", r"\|") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def heading(run: Run) -> str:
    facts = [str(run.workload), "bf16" if run.bf16 else "fp32"]
    if run.compile:
        facts.append("compiled")
    noun = "rank" if run.ranks == 1 else "ranks"
    facts.append(f"{run.ranks} {run.device} {noun}")
    return f"## {', '.join(facts)}"


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _versions(*packages: str) -> dict[str, str]:
    versions = {}
    for package in packages:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    if info.exists():
        for line in info.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
