"""What every rank does, whoever started it: join the process group and run the job."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from colo import compat
from colo.host import limits as host_limits
from colo.job.check import check
from colo.job.job import Ready
from colo.job.trainer import train
from colo.launch.child import Abort
from colo.launch.processes import Stopped
from colo.launch.tuning import tune_cpu_rank
from colo.launch.watchdog import ANSWER_S, watch
from colo.tracking.files import explaining_a_full_disk

logger = logging.getLogger(__name__)


def show_notices(rank: int = 0) -> None:
    """Print colo's log on stdout. All ranks have the same things to say, so ranks above 0 show only errors."""
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    for name in ("colo", "hydra_plugins"):
        if logging.getLogger(name).level == logging.NOTSET:
            logging.getLogger(name).setLevel(logging.INFO)
    if rank > 0:
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")


def run_rank(ready: Ready, store: dist.Store, timeout_s: float, abort: Abort | None) -> dict[str, Any]:
    """Run this rank's part of the job, and return the summary.

    The rank's place comes from the variables that torchrun sets. Without `abort`, nothing watches for a hung rank.
    """
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    backend = "gloo"
    if ready.job.setup.device_type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        backend = "cpu:gloo,cuda:nccl"
    # The watchdog has the better message, so it gets time to speak first.
    backend_timeout = timedelta(seconds=1.2 * timeout_s + 6 * ANSWER_S)
    compat.set_default_group_timeout(backend_timeout)
    watchdog_store = store.clone()  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=backend_timeout)
    if ready.job.tune_cpu and ready.job.setup.device_type == "cpu":
        tune_cpu_rank(offload=ready.job.setup.offload is not None)
    if backend == "gloo":
        _note_crowding(int(os.environ.get("LOCAL_WORLD_SIZE", size)))

    with contextlib.ExitStack() as stack:
        stack.enter_context(explaining_a_full_disk(ready.job.run_dir))
        if abort is not None and size > 1:
            stack.enter_context(watch(watchdog_store, timeout_s, abort))
        result = check(ready) if ready.job.mode == "check" else train(ready)
    # Not after a failure, when it could wait for a collective that never ends.
    dist.destroy_process_group()
    return result


def _note_crowding(local_ranks: int) -> None:
    cores = host_limits.cores()
    if local_ranks > max(cores, 1):
        message = "%d ranks take turns on %g cores. The result is the same, but fewer ranks would be faster here."
        logger.info(message, local_ranks, cores)


def unless_interrupted(result: dict[str, Any]) -> dict[str, Any]:
    """The summary of a run that went to its end. Raises `Stopped` for one that saved and stopped on a signal."""
    if result.get("status") == "interrupted":
        raise Stopped(result["signal"])
    return result
