"""Under torchrun, one rank gets the job ready for all, as the local launcher does before it starts any.

Getting ready reads every byte of the data and of its cache, to find out whether either has changed. Rank 0 does that
for all ranks that can see its cache. On a host that cannot, one rank does it again, into that host's own cache.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
import socket
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from colo.data.cache import cache_folder
from colo.errors import ColoError
from colo.job.job import Job, Ready, get_ready

NO_LIMIT = timedelta(days=1)  # tokenizing has no natural bound, and torchrun notices a rank that dies
_VALUE_BYTES = 2**22  # a TCP store refuses a value of more than 8 MiB
_FAREWELL = timedelta(seconds=10)


def get_ready_together(job: Job, store: dist.Store, rank: int, size: int) -> Ready:
    """Collective. Returns when every rank is ready. An error on any rank is raised on all."""
    store = dist.PrefixStore("preparation", store)
    try:
        ready = _lead(job, store, size) if rank == 0 else _follow(job, store, size)
    except Exception as error:
        reason = str(error) if isinstance(error, ColoError) else f"{type(error).__name__}: {error}"
        with contextlib.suppress(dist.DistError):
            store.compare_set("verdict", "", reason if rank == 0 else f"Rank {rank} could not start: {reason}")
            _leave(store, rank, size)
        raise
    if store.add("ready", 1) == size:
        store.set("verdict", "ready")
    store.wait(["verdict"], NO_LIMIT)
    if (verdict := store.get("verdict").decode()) != "ready":
        _leave(store, rank, size)
        raise ColoError(verdict)
    return ready


def _lead(job: Job, store: dist.Store, size: int) -> Ready:
    marker = cache_folder(job.data.cache_dir) / f".shared-{secrets.token_hex(8)}"
    # A cache may be read-only. With no marker, every other host takes it for one of its own.
    with contextlib.suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    try:
        _post(store, "cache", (marker, _host(job)))
        _count(store, "all have looked", size)
        ready = _get_ready_and_post(job, store, "first")
        store.wait(["all have looked"], NO_LIMIT)
        return ready
    finally:
        with contextlib.suppress(OSError):
            marker.unlink()


def _follow(job: Job, store: dist.Store, size: int) -> Ready:
    marker, first_host = _receive(store, "cache")
    host = _host(job)
    shares_cache = host == first_host or os.path.exists(marker)
    _count(store, "all have looked", size)
    if shares_cache:
        ready: Ready = _receive(store, "first")
        if host != first_host:
            ready.build_model()  # this host may have to download it, which no timeout should cut short
        return ready

    is_first_here = store.add(f"{host}/ranks", 1) == 1
    own: Ready = _get_ready_and_post(job, store, host) if is_first_here else _receive(store, host)
    first: Ready = _receive(store, "first")
    if own.identity.data != first.identity.data or own.identity.model != first.identity.model:
        what = "model" if own.identity.data == first.identity.data else "data"
        raise ColoError(f"The {what} on {socket.gethostname()} differs from rank 0's. Copy it to that host again.")
    return replace(own, checkpoints=first.checkpoints)


def _host(job: Job) -> str:
    """The same on ranks that are sure to share a cache. torchrun numbers its hosts, whose names may not differ."""
    cache = cache_folder(job.data.cache_dir)
    return f"host {socket.gethostname()} {os.environ.get('GROUP_RANK')} {cache}"


def _get_ready_and_post(job: Job, store: dist.Store, key: str) -> Ready:
    try:
        ready = get_ready(job, with_plan=False)
        _post(store, key, ready)
    except Exception as error:
        known = isinstance(error, ColoError)
        _post(store, key, ColoError(str(error) if known else f"Preparing the job failed with {error!r}."))
        raise
    return ready


def _post(store: dist.Store, key: str, value: object) -> None:
    content = pickle.dumps(value)
    starts = range(0, len(content), _VALUE_BYTES)
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", content[start : start + _VALUE_BYTES])  # type: ignore[arg-type]
    store.set(key, str(len(starts)))


def _receive(store: dist.Store, key: str) -> Any:
    """Waits for what `_post` posts, and raises it if it is an error."""
    store.wait([key], NO_LIMIT)
    parts = [store.get(f"{key}/{number}") for number in range(int(store.get(key)))]
    value = pickle.loads(b"".join(parts))
    if isinstance(value, ColoError):
        raise value
    return value


def _count(store: dist.Store, key: str, total: int) -> None:
    """Sets `key` once this has been called `total` times."""
    if store.add(f"{key}/count", 1) == total:
        store.set(key, "")


def _leave(store: dist.Store, rank: int, size: int) -> None:
    """The store may live in rank 0's process, so that rank stays until the others have heard of the error."""
    _count(store, "all have heard", size)
    if rank == 0:
        with contextlib.suppress(dist.DistError):
            store.wait(["all have heard"], _FAREWELL)
