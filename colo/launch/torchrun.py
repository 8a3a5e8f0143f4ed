"""Joins the ranks that torchrun started, on one host or several.

Until the process group exists, the ranks talk through torchrun's key-value store.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from colo.errors import ColoError
from colo.job.job import Job, show_data, show_plan
from colo.launch.child import exit_at_once
from colo.launch.host import claim, require_devices, threads_per_rank
from colo.launch.preparation import NO_LIMIT, get_ready_together
from colo.launch.rank import run_rank, unless_interrupted
from colo.tracking.files import explaining_a_full_disk

T = TypeVar("T")

_POLL_S = 0.05
_SHARED_FOLDER_PATIENCE_S = 60.0  # NFS may take that long to show another host's file


def started_by_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def may_restart() -> bool:
    """Whether torchrun was given `--max-restarts`."""
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


class World:
    """The ranks of one attempt at a job. Creating it, and each method, is collective."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        joining_s = timeout_s + 30  # the ranks finish their imports at different times
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=timedelta(seconds=joining_s)))
        prefix = agree_on_attempt(store, self.rank, self.size, joining_s)
        self.store = dist.PrefixStore(prefix, store)

    def from_first(self, name: str, value: T) -> T:
        """Rank 0's value. Each call needs a `name` of its own."""
        if self.rank == 0:
            self.store.set(name, pickle.dumps(value))  # type: ignore[arg-type]
        return pickle.loads(self.store.get(name))

    def run(self, job: Job, on_ready: Callable[[], None]) -> dict[str, Any]:
        """Run the job, and return its summary. Rank 0 calls `on_ready` once the job has passed its checks."""
        if job.mode == "plan":
            return show_plan(job) if self.rank == 0 else {}
        if job.mode == "data":
            return show_data(job) if self.rank == 0 else {}
        if job.setup.mesh.size != self.size:
            raise ColoError(
                f"mesh={job.setup.mesh} has {job.setup.mesh.size} ranks, but torchrun started {self.size}. "
                f"Use a mesh whose axes multiply to {self.size}, or change --nnodes or --nproc-per-node."
            )
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        require_devices(job, local_ranks)
        torch.set_num_threads(threads_per_rank(local_ranks))
        with explaining_a_full_disk(job.run_dir), contextlib.ExitStack() as stack:
            if self.rank == 0:
                stack.enter_context(claim(job.run_dir))
            self._require_shared_folder(job)
            ready = get_ready_together(job, self.store, self.rank, self.size)
            if self.rank == 0:
                on_ready()
            return unless_interrupted(run_rank(ready, self.store, self.timeout_s, self._abort))

    def _require_shared_folder(self, job: Job) -> None:
        """Refuse a run folder in which some rank cannot see a file that rank 0 has made.

        Otherwise each host would write its part of a checkpoint where the others cannot read it.
        """
        marker = job.run_dir / f".shared-{secrets.token_hex(8)}"
        with contextlib.ExitStack() as cleanup:
            if self.rank == 0:
                marker.touch()
                cleanup.callback(marker.unlink, missing_ok=True)
            marker = self.from_first("marker", marker)
            deadline = time.monotonic() + min(self.timeout_s, _SHARED_FOLDER_PATIENCE_S)
            while job.checkpoint.enabled and not marker.exists():
                if time.monotonic() > deadline:
                    raise ColoError(
                        f"Rank {self.rank} on {socket.gethostname()} cannot see rank 0's folder {job.run_dir}. "
                        "Put hydra.run.dir on a file system that all hosts share, or set checkpoint.enabled=false."
                    )
                time.sleep(_POLL_S)
            self._barrier("folder")  # before rank 0 removes the marker

    def _barrier(self, name: str) -> None:
        if self.store.add(f"{name}/count", 1) == self.size:
            self.store.set(f"{name}/all", "")
        self.store.wait([f"{name}/all"], NO_LIMIT)

    def _abort(self, error: BaseException) -> NoReturn:
        """The watchdog's way out. torchrun sees this rank exit, and ends the others."""
        print(f"Error on rank {self.rank}: {error}", file=sys.stderr, flush=True)
        exit_at_once(1)


def agree_on_attempt(store: dist.Store, rank: int, size: int, timeout_s: float) -> str:
    """A key prefix that all ranks share and no earlier attempt has used.

    The store outlives a restart, so without one a rank would dial the address that its peer had last time. The
    restart count will not do, since a replaced host counts from 0. Instead each rank posts a fresh token, and rank 0
    answers every token that it finds, stale or not, until all ranks have turned up under its own.
    """
    if rank == 0:
        return _offer_prefix(store, size, timeout_s)
    return _ask_for_prefix(store, rank, timeout_s)


def _ask_for_prefix(store: dist.Store, rank: int, timeout_s: float) -> str:
    deadline = time.monotonic() + timeout_s
    token = secrets.token_hex(8)
    store.set(f"colo/hello/{rank}", token)
    while not store.check([f"colo/welcome/{token}"]):
        _pause_or_time_out([0], deadline, timeout_s)
    prefix = store.get(f"colo/welcome/{token}").decode()
    store.set(f"{prefix}/here/{rank}", "")
    return prefix


def _offer_prefix(store: dist.Store, size: int, timeout_s: float) -> str:
    deadline = time.monotonic() + timeout_s
    prefix = f"colo/{secrets.token_hex(8)}"
    absent = list(range(1, size))
    while True:
        absent = [rank for rank in absent if not store.check([f"{prefix}/here/{rank}"])]
        if not absent:
            return prefix
        for rank in absent:
            if store.check([f"colo/hello/{rank}"]):
                token = store.get(f"colo/hello/{rank}").decode()
                store.set(f"colo/welcome/{token}", prefix)
        _pause_or_time_out(absent, deadline, timeout_s)


def _pause_or_time_out(absent: list[int], deadline: float, timeout_s: float) -> None:
    if time.monotonic() > deadline:
        names = ", ".join(f"rank {rank}" for rank in absent[:8])
        raise ColoError(f"Timed out after {timeout_s:g} s: {names} never joined. See its log, or raise timeout_s.")
    time.sleep(_POLL_S)
