"""Runs a job on this host: gets it ready, then starts one process for each rank."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from colo.job.job import Job, Ready, get_ready, show_plan
from colo.launch.host import claim, require_devices, threads_per_rank
from colo.launch.processes import Abort, import_for_children, preload, run_in_children
from colo.launch.rank import run_rank, show_notices, unless_interrupted
from colo.tracking.files import CannotWrite, explaining_a_full_disk, read_json, write_summary

T = TypeVar("T")


def launch(job: Job, timeout_s: float, on_ready: Callable[[], None], isolated: bool = False) -> dict[str, Any]:
    """Returns the job's summary, or its plan. An `isolated` job leaves this process as it was, fit to run the next."""
    size = job.setup.mesh.size
    threads = threads_per_rank(size)
    with explaining_a_full_disk(job.run_dir), claim(job.run_dir):
        if job.mode == "plan":
            return in_child(show_plan, job) if isolated else _call(show_plan, job, threads)
        require_devices(job, size)
        if size == 1 and not isolated:
            ready = _call(get_ready, job, threads)
            on_ready()
            _take_place(0, 1)
            return unless_interrupted(run_rank(ready, dist.HashStore(), timeout_s, abort=None))
        ready = in_child(get_ready, job)
        on_ready()
        with tempfile.TemporaryDirectory(prefix="colo-") as folder:
            # A file, because a TCP store would listen on every interface.
            work = partial(_rank, ready, f"{folder}/store", threads, timeout_s)
            try:
                return unless_interrupted(run_in_children(work, [f"rank {rank}" for rank in range(size)]))
            except Exception as error:
                _record_failure(job.run_dir, error)
                raise


def in_child(function: Callable[[Job], T], job: Job) -> T:
    """Reading data and planning start threads and may touch a GPU, after which a process cannot fork ranks."""
    preload()
    work = partial(_call, function, job, threads_per_rank(job.setup.mesh.size))
    uses_wandb = job.logger is not None and job.mode == "train" and importlib.util.find_spec("wandb") is not None
    later = ["wandb"] if uses_wandb else []
    return run_in_children(work, ["preparing the job"], meanwhile=partial(import_for_children, *later))


def _call(function: Callable[[Job], T], job: Job, threads: int, *_: Any) -> T:
    show_notices()
    torch.set_num_threads(threads)
    with explaining_a_full_disk(job.run_dir):
        return function(job)


def _rank(ready: Ready, store_path: str, threads: int, timeout_s: float, rank: int, abort: Abort) -> dict[str, Any]:
    size = ready.job.setup.mesh.size
    show_notices(rank)
    torch.set_num_threads(threads)
    _take_place(rank, size)
    return run_rank(ready, dist.FileStore(store_path, -1), timeout_s, abort)


def _take_place(rank: int, size: int) -> None:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)


def _record_failure(run_dir: Path, error: Exception) -> None:
    """Rank 0 may have been killed before it could, or have seen only a lost connection."""
    summary = read_json(run_dir / "summary.json")
    if summary.get("status") in ("running", "failed"):
        with contextlib.suppress(CannotWrite):
            write_summary(run_dir, summary | {"status": "failed", "error": str(error).splitlines()[0]})
