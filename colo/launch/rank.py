"""What every rank does, whoever started it: take its share of the host, join the process group, run the job."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from colo.check import check
from colo.errors import ColoError
from colo.job import Job, Ready
from colo.launch.processes import Abort, Stopped
from colo.launch.watchdog import ANSWER_S, watch
from colo.trainer import train

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # a container's
_LEAST_RANK_MIB = 100
_CLAIM_PATIENCE_S = 3.0  # the ranks of a run that has just been killed take a moment to go


def show_notices(rank: int = 0) -> None:
    """All ranks have the same things to say, so only rank 0 says them."""
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    for name in ("colo", "hydra_plugins"):
        if logging.getLogger(name).level == logging.NOTSET:
            logging.getLogger(name).setLevel(logging.INFO)
    if rank > 0:
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")


def threads_per_rank(local_ranks: int) -> int:
    """An equal share of the cores, and at most OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, quota // period)
    if "OMP_NUM_THREADS" not in os.environ:
        cores = min(cores, _default_threads())  # which leaves out hyper-threads
    return max(1, min(cores // local_ranks, _default_threads()))


def stay_forkable() -> None:
    """Call before importing users' code. Once OpenMP has started its threads, a forked child hangs in it."""
    _default_threads()
    torch.set_num_threads(1)


def require_devices(job: Job, local_ranks: int) -> None:
    if job.setup.device_type == "cuda" and local_ranks > (gpus := torch.cuda.device_count()):
        raise ColoError(
            f"mesh={job.setup.mesh} needs {local_ranks} GPUs here, but this host has {gpus}. "
            f"Use mesh={max(gpus, 1)}x1, start it on more hosts with torchrun, or add device=cpu."
        )
    if local_ranks * _LEAST_RANK_MIB > (memory_mib := psutil.virtual_memory().total // 2**20):
        raise ColoError(
            f"mesh={job.setup.mesh} would start {local_ranks} processes here, of {_LEAST_RANK_MIB} MiB or more each, "
            f"but this host has {memory_mib} MiB. Use a smaller mesh, or add mode=plan to only see its plan."
        )


@contextlib.contextmanager
def claim(run_dir: Path) -> Iterator[None]:
    """Keeps a second run out of the folder. The kernel lets go when this one ends, however it ends."""
    run_dir.mkdir(parents=True, exist_ok=True)
    folder = os.open(run_dir, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _CLAIM_PATIENCE_S
        while _is_taken(folder):
            if time.monotonic() > deadline:
                raise ColoError(f"Another run is using {run_dir}. Wait for it, or choose another hydra.run.dir.")
            time.sleep(0.1)
        yield
    finally:
        os.close(folder)


def run_rank(ready: Ready, store: dist.Store, timeout_s: float, abort: Abort | None) -> dict[str, Any]:
    """Takes its place from the variables that torchrun sets. Without `abort`, nothing watches for a hung rank."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "gloo"
    if ready.job.setup.device_type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        backend = "cpu:gloo,cuda:nccl"
    # The watchdog has the better message, so it gets time to speak first.
    backend_timeout = timedelta(seconds=1.2 * timeout_s + 6 * ANSWER_S)
    # Subgroups take these defaults, not their parent's timeout.
    for default in ("default_pg_timeout", "default_pg_nccl_timeout"):
        setattr(dist.distributed_c10d, default, backend_timeout)
    watchdog_store = store.clone()  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=backend_timeout)
    with watch(watchdog_store, timeout_s, abort) if abort and size > 1 else contextlib.nullcontext():
        result = check(ready) if ready.job.mode == "check" else train(ready)
    # Not after a failure, when it could wait for a collective that never ends.
    dist.destroy_process_group()
    return result


def unless_interrupted(result: dict[str, Any]) -> dict[str, Any]:
    if result.get("status") == "interrupted":
        raise Stopped(result["signal"])
    return result


@functools.cache
def _default_threads() -> int:
    return torch.get_num_threads()


def _is_taken(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error means a file system without locks, as some clusters have.
        return isinstance(error, BlockingIOError)
    return False
