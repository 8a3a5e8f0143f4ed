"""What a job takes of this host: cores, GPUs, memory and its run folder."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from colo.errors import ColoError
from colo.host import limits as host_limits
from colo.job.job import Job

_LEAST_RANK_MIB = 100
_CLAIM_PATIENCE_S = 3.0  # the ranks of a run that has just been killed take a moment to go


def threads_per_rank(local_ranks: int) -> int:
    """An equal share of the cores, and at most OMP_NUM_THREADS."""
    cores = int(host_limits.cores())
    if "OMP_NUM_THREADS" not in os.environ:
        cores = min(cores, _default_threads())  # which leaves out hyper-threads
    return max(1, min(cores // local_ranks, _default_threads()))


def stay_forkable() -> None:
    """Keep this process to one thread. Call it before importing users' code, which may compute.

    Once OpenMP has started its threads, a forked child hangs in it.
    """
    _default_threads()  # cached now, before the next line changes it
    torch.set_num_threads(1)


def require_devices(job: Job, local_ranks: int) -> None:
    """Refuse more ranks than this host has GPUs or memory for."""
    if job.setup.device_type == "cuda":
        gpus = torch.cuda.device_count()
        if local_ranks > gpus:
            raise ColoError(
                f"mesh={job.setup.mesh} needs {local_ranks} GPUs here, but this host has {gpus}. "
                f"Use mesh={max(gpus, 1)}x1, start it on more hosts with torchrun, or add device=cpu."
            )
    memory_mib = host_limits.memory_bytes() // 2**20
    if local_ranks * _LEAST_RANK_MIB > memory_mib:
        raise ColoError(
            f"mesh={job.setup.mesh} would start {local_ranks} processes here, of {_LEAST_RANK_MIB} MiB or more each, "
            f"but this host has {memory_mib} MiB. Use a smaller mesh, or add mode=plan to only see its plan."
        )


@contextlib.contextmanager
def claim(run_dir: Path) -> Iterator[None]:
    """Lock the folder, to keep a second run out of it. The kernel lets go when this one ends, however it ends."""
    run_dir.mkdir(parents=True, exist_ok=True)
    folder = os.open(run_dir, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _CLAIM_PATIENCE_S
        while not _try_to_lock(folder):
            if time.monotonic() > deadline:
                raise ColoError(f"Another run is using {run_dir}. Wait for it, or choose another hydra.run.dir.")
            time.sleep(0.1)
        yield
    finally:
        os.close(folder)


@functools.cache
def _default_threads() -> int:
    """What torch chose at start-up: OMP_NUM_THREADS, or else the physical cores."""
    return torch.get_num_threads()


def _try_to_lock(descriptor: int) -> bool:
    """False if another process holds the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return True  # a file system without locks, as some clusters have
    return True
