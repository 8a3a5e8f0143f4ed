"""Runs a job on this host: gets it ready, then starts one process for each rank.

Getting ready reads the data and makes the plan. It happens once, before any rank starts, so that most mistakes are
refused early and with one message.
"""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from colo.errors import ColoError
from colo.job import out_of_memory
from colo.job.job import Job, Ready, capture_ahead, gains_from_capturing_ahead, get_ready, planned, show_data, show_plan
from colo.launch.child import Abort
from colo.launch.host import claim, require_devices, threads_per_rank
from colo.launch.processes import Crashed, children_are_forked, import_for_children, preload, run_in_children
from colo.launch.rank import run_rank, show_notices, unless_interrupted
from colo.planner import LocalCluster
from colo.tracking.files import CannotWrite, explaining_a_full_disk, read_json, write_summary

T = TypeVar("T")


def launch(job: Job, timeout_s: float, on_ready: Callable[[], None], isolated: bool = False) -> dict[str, Any]:
    """Run the job, and return its summary or its plan. `on_ready` is called once the job has passed its checks.

    An `isolated` job does all of its work in children, which leaves this process fit to fork a sweep's next job.
    """
    size = job.setup.mesh.size
    with explaining_a_full_disk(job.run_dir), claim(job.run_dir):
        if job.mode == "plan":
            return _without_ranks(show_plan, job, isolated)
        if job.mode == "data":
            return _without_ranks(show_data, job, isolated)
        require_devices(job, size)
        attempt = _run_in_this_process if size == 1 and not isolated else _run_in_ranks
        budget_before = out_of_memory.budget_gb(job.run_dir, job.config)
        try:
            return attempt(job, timeout_s, on_ready)
        except Exception:
            if out_of_memory.budget_gb(job.run_dir, job.config) == budget_before:
                raise
        # Outside the handler, whose traceback would keep the first attempt's tensors alive.
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()
        return attempt(job, timeout_s, on_ready)


def in_child(function: Callable[[Job], T], job: Job, meanwhile: Callable[[], None] | None = None) -> T:
    """Call `function(job)` in a child process. This one is idle, so it calls `meanwhile` or imports for the ranks.

    Reading data and planning start threads and may touch a GPU, after which a process cannot fork ranks.
    """
    preload()
    work = partial(_call_in_child, function, job, threads_per_rank(job.setup.mesh.size))
    return run_in_children(work, ["preparing the job"], meanwhile or partial(_import_for_ranks, job))


def _import_for_ranks(job: Job) -> None:
    if job.logger is not None and job.mode in ("train", "eval") and importlib.util.find_spec("wandb") is not None:
        import_for_children("wandb")


def _get_ready_in_children(job: Job) -> Ready:
    """While one child plans, another captures evaluation, for which all ranks would otherwise wait."""
    preload()
    if not (gains_from_capturing_ahead(job) and children_are_forked()):
        return in_child(get_ready, job)
    ready = in_child(_ready_to_plan, job)
    return in_child(lambda _: planned(ready), ready.job, meanwhile=partial(_try_to_capture_ahead, ready))


def _ready_to_plan(job: Job) -> Ready:
    ready = get_ready(job, with_plan=False)
    setup = job.setup
    if setup.device_type == "cpu":  # it is measured now, into the cache, while no capture competes for its cores
        (setup.cluster or LocalCluster()).profile(setup.mesh.size, setup.device_type)
    return ready


def _try_to_capture_ahead(ready: Ready) -> None:
    """A failure is left for the ranks to meet, which know what to do about it."""

    def capture(_index: int, _abort: Abort) -> None:
        logging.disable()  # the child that plans says all that there is to say
        capture_ahead(ready)

    with contextlib.suppress(ColoError, Crashed):
        run_in_children(capture, ["capturing evaluation"])


def _without_ranks(function: Callable[[Job], T], job: Job, isolated: bool) -> T:
    if isolated:
        return in_child(function, job)
    return _call(function, job, threads_per_rank(job.setup.mesh.size))


def _run_in_this_process(job: Job, timeout_s: float, on_ready: Callable[[], None]) -> dict[str, Any]:
    """A job of one rank needs no child, and `breakpoint()` works in it."""
    ready = _call(get_ready, job, threads_per_rank(1))
    on_ready()
    _set_rank_variables(rank=0, size=1)
    return unless_interrupted(run_rank(ready, dist.HashStore(), timeout_s, abort=None))


def _run_in_ranks(job: Job, timeout_s: float, on_ready: Callable[[], None]) -> dict[str, Any]:
    size = job.setup.mesh.size
    ready = _get_ready_in_children(job)
    on_ready()
    with tempfile.TemporaryDirectory(prefix="colo-") as folder:
        # The ranks meet through a file, because a TCP store would listen on every interface.
        work = partial(_rank_main, ready, f"{folder}/store", threads_per_rank(size), timeout_s)
        names = [f"rank {rank}" for rank in range(size)]
        try:
            return unless_interrupted(run_in_children(work, names))
        except Exception as error:
            _record_failure(job.run_dir, error)
            raise


def _call(function: Callable[[Job], T], job: Job, threads: int) -> T:
    """Call it with as many threads as a rank will have, so that what the planner measures holds for the ranks."""
    show_notices()
    torch.set_num_threads(threads)
    with explaining_a_full_disk(job.run_dir):
        return function(job)


def _call_in_child(function: Callable[[Job], T], job: Job, threads: int, _index: int, _abort: Abort) -> T:
    return _call(function, job, threads)


def _rank_main(
    ready: Ready, store_path: str, threads: int, timeout_s: float, rank: int, abort: Abort
) -> dict[str, Any]:
    show_notices(rank)
    torch.set_num_threads(threads)
    _set_rank_variables(rank, ready.job.setup.mesh.size)
    return run_rank(ready, dist.FileStore(store_path, -1), timeout_s, abort)


def _set_rank_variables(rank: int, size: int) -> None:
    """Set what torchrun would, and keep the backends on loopback."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)


def _record_failure(run_dir: Path, error: Exception) -> None:
    """Put the first cause in summary.json. Rank 0 may have been killed first, or have seen only a lost connection."""
    summary = read_json(run_dir / "summary.json")
    if summary.get("status") in ("running", "failed"):
        with contextlib.suppress(CannotWrite):
            write_summary(run_dir, summary | {"status": "failed", "error": str(error).splitlines()[0]})
