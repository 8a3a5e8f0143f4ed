"""Count one rank's training step on a GPU, without a GPU.

It takes the overrides of train.py, and several meshes:

  python -m benchmarks.dry_run model=hf model.name=<folder> data.seq_len=8192 precision=bf16 parallel=zero mesh=8,512
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from hydra.types import RunMode
from omegaconf import open_dict

from benchmarks.dry_run import report
from benchmarks.dry_run.step import Measurement, measure
from colo.cli.config.build import JobRequest, validate
from colo.cli.config.loader import make_hydra
from colo.errors import ColoError
from colo.job import Job
from colo.tasks import example_batch

_DEFAULTS = {"cluster": "h100", "device": "cuda", "logger": "none"}


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_intermixed_args(arguments)
    given = {override.partition("=")[0]: override for override in options.overrides}
    meshes = given.pop("mesh", "mesh=8").removeprefix("mesh=").split(",")
    overrides = [f"{key}={value}" for key, value in _DEFAULTS.items() if key not in given] + list(given.values())
    runs = {}
    try:
        for mesh in meshes:
            runs[mesh] = _measure(_job([*overrides, f"mesh={mesh}"]), options, "train.batch_size" in given)
            print(f"mesh={mesh}: {report.details(runs[mesh], options.show, options.top)}\n", flush=True)
    except ColoError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    print(report.table(runs))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.dry_run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("overrides", nargs="*", help="as for train.py; mesh=8 and cluster=h100 unless given")
    add("--rows", type=_positive, default=1, help="rows for each rank of the mesh, unless train.batch_size is given")
    add("--rank", type=int, default=0, help="the rank to run, such as a pipeline's last")
    add("--capability", type=_capability, default=(9, 0), help="the GPU's: 9.0 (H100), 8.0 (A100), 7.5 (T4)")
    add("--show", action="append", default=[], choices=["operators", "lines", "messages", "memory"], help="repeatable")
    add("--top", type=_positive, default=25, help="the length of each list that --show prints")
    add("--steps", type=_positive, default=3, help="steady steps; the host time is the least of them")
    add("--no-prediction", action="store_true", help="do not price ddp, zero or fsdp, which takes a capture")
    return parser


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be 1 or more")
    return int(text)


def _capability(text: str) -> tuple[int, int]:
    major, _, minor = text.partition(".")
    return int(major), int(minor or 0)


def _job(overrides: list[str]) -> Job:
    _, loader = make_hydra(None, None)
    composed = loader.load_configuration("config", overrides, RunMode.RUN)
    with open_dict(composed):
        del composed["hydra"]
    return JobRequest(validate(composed), overrides, Path(), "").build()


def _measure(job: Job, options: argparse.Namespace, batch_size_is_given: bool) -> Measurement:
    setup = job.setup
    if not 0 <= options.rank < setup.mesh.size:
        raise ColoError(f"--rank {options.rank} is not in mesh={setup.mesh}. Give 0 to {setup.mesh.size - 1}.")
    if setup.compile:
        raise ColoError("The dry run counts a step before compiling. Drop train.compile=true.")
    rows = job.train.batch_size if batch_size_is_given else options.rows * setup.mesh.size
    return measure(
        lambda: job.model.build(job.task, None, setup.seed).module,
        job.optim,
        setup,
        example_batch(job.data, job.task, job.model, rows),
        options.rank,
        options.capability,
        options.steps,
        not options.no_prediction,
    )
