"""colo as a contender. It is imported only in its own processes, so that it changes nothing for the peers."""

import dataclasses
import pickle
import resource
import shlex
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.processes import Turns, cores, run_on_ranks
from benchmarks.runs import MIB, Measurement, Run, Step, train
from benchmarks.workloads import CLIP_NORM, LEARNING_RATE, WEIGHT_DECAY, initial_weight


def label(settings: str) -> str:
    return f"colo {settings}".strip()


def measure(settings: str, run: Run, predict: bool = False, data_limit_mib: float | None = None) -> Turns[Measurement]:
    """Train with ``settings``, which are train.py's overrides.

    As under train.py, a process of its own makes the plan before the ranks start. That counts towards the first step.
    """
    started_at = time.monotonic()
    threads = max(cores() // run.ranks, 1)
    planner = partial(_plan, settings, run, predict)
    ((ranks, plan, pickled),) = yield from run_on_ranks(
        planner, 1, run.device, run.log, run.timeout_s, threads, grouped=False
    )
    on_rank = partial(train, run, partial(_make_step, pickled, data_limit_mib))
    records = yield from run_on_ranks(on_rank, ranks, run.device, run.log, run.timeout_s)
    return dataclasses.replace(Measurement.of(records, run, started_at), plan=plan)


def _plan(settings: str, run: Run, predict: bool) -> tuple[int, dict[str, Any], bytes]:
    """The number of ranks, the plan's figures for the results, and what the ranks need, pickled."""
    from colo.engine import make_plan

    job = _job(settings, run)
    setup = dataclasses.replace(job.setup, targets=job.task.count_targets)
    plan = make_plan(run.workload.empty_model(), job.optim, setup, run.workload.batch(0), predict=predict)
    figures = {key: value for key, value in plan.to_dict().items() if not isinstance(value, dict | list)}
    figures["summary"] = plan.summary()
    return setup.mesh.size, figures, pickle.dumps((setup, job.optim, plan, job.tune_cpu))


def _job(settings: str, run: Run) -> Any:
    """The job that train.py would build from these overrides, on top of the settings that all contenders share."""
    shared = {
        "mesh": run.ranks,
        "device": run.device,
        "precision": "bf16" if run.bf16 else "fp32",
        "logger": "none",
        "optim.lr": LEARNING_RATE,
        "optim.weight_decay": WEIGHT_DECAY,
        "train.clip_norm": CLIP_NORM,
        "train.compile": run.compile,
    }
    return job_from([f"{key}={value}" for key, value in shared.items()] + shlex.split(settings), Path())


def job_from(overrides: list[str], run_dir: Path) -> Any:
    """The job that train.py would build. Where a key is given twice, the later one counts."""
    from hydra.types import RunMode
    from omegaconf import open_dict

    from colo.cli.config.build import JobRequest, validate
    from colo.cli.config.loader import make_hydra

    overrides = list({override.partition("=")[0]: override for override in overrides}.values())
    config = make_hydra(None, None)[1].load_configuration("config", overrides, RunMode.RUN)
    with open_dict(config):
        del config["hydra"]
    return JobRequest(validate(config), overrides, run_dir, "").build()


def _make_step(pickled: bytes, data_limit_mib: float | None, run: Run, device: torch.device) -> Step:
    import colo
    from colo.launch.tuning import tune_cpu_rank

    setup, optimizer, plan, tune_cpu = pickle.loads(pickled)
    if data_limit_mib:
        resource.setrlimit(resource.RLIMIT_DATA, (int(data_limit_mib * MIB),) * 2)
    if tune_cpu and device.type == "cpu":
        tune_cpu_rank(offload=setup.offload is not None)  # as train.py's ranks do
    model = run.workload.empty_model()
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    engine = colo.prepare(
        model,
        optimizer,
        setup,
        example_batch=run.workload.batch(0),
        weights=lambda name: initial_weight(name, shapes[name]),
        plan=plan,
    )
    return lambda batch: engine.step(batch)[:2]
