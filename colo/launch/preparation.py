"""Under torchrun, one rank gets the job ready for all, as the local launcher does before it starts any.

Getting ready reads every byte of the data and of its cache, to find out whether either has changed. Rank 0 does that
for all ranks that can see its cache. On a host that cannot, one rank does it again, into that host's own cache.

The ranks pass these keys through the store:

    cache      rank 0's host, and a marker file by which others can tell whether they see its cache
    first      rank 0's `Ready`, or its error
    <host>     the same from a host that has a cache of its own
    verdict    "ready" once every rank is, or else the first error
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
_TIME_TO_HEAR_OF_ERROR = timedelta(seconds=10)


def get_ready_together(job: Job, store: dist.Store, rank: int, size: int) -> Ready:
    """Collective. Returns when every rank is ready. An error on any rank is raised on all."""
    store = dist.PrefixStore("preparation", store)
    try:
        ready = _lead(job, store, size) if rank == 0 else _follow(job, store, size)
    except Exception as error:
        with contextlib.suppress(dist.DistError):
            store.compare_set("verdict", "", _message_for_peers(error, rank))  # unless there is one already
            _leave(store, rank, size)
        raise
    if store.add("ready", 1) == size:
        store.set("verdict", "ready")
    store.wait(["verdict"], NO_LIMIT)
    verdict = store.get("verdict").decode()
    if verdict != "ready":
        _leave(store, rank, size)
        raise ColoError(verdict)
    return ready


def _message_for_peers(error: Exception, rank: int) -> str:
    message = str(error)
    if not isinstance(error, ColoError):
        message = f"{type(error).__name__}: {message}"
    if rank != 0:
        message = f"Rank {rank} could not start: {message}"
    return message


def _lead(job: Job, store: dist.Store, size: int) -> Ready:
    """Rank 0's part."""
    marker = cache_folder(job.data.cache_dir) / f".shared-{secrets.token_hex(8)}"
    # A cache may be read-only. With no marker, every other host takes it for one of its own.
    with contextlib.suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    try:
        _post(store, "cache", (marker, _host(job)))
        _count(store, "all have looked", size)
        ready = _get_ready_and_post(job, store, "first")
        store.wait(["all have looked"], NO_LIMIT)  # before the marker is removed
        return ready
    finally:
        with contextlib.suppress(OSError):
            marker.unlink()


def _follow(job: Job, store: dist.Store, size: int) -> Ready:
    """Every other rank's part."""
    marker, first_host = _receive(store, "cache")
    host = _host(job)
    shares_cache = host == first_host or os.path.exists(marker)
    _count(store, "all have looked", size)
    if not shares_cache:
        return _get_ready_with_own_cache(job, store, host)
    ready: Ready = _receive(store, "first")
    if host != first_host:
        ready.build_model()  # this host may have to download it, which no timeout should cut short
    return ready


def _get_ready_with_own_cache(job: Job, store: dist.Store, host: str) -> Ready:
    """The first rank here reads the data for this host. What it finds must be what rank 0 found."""
    is_first_here = store.add(f"{host}/ranks", 1) == 1
    own: Ready = _get_ready_and_post(job, store, host) if is_first_here else _receive(store, host)
    first: Ready = _receive(store, "first")
    if own.identity.data != first.identity.data:
        raise _differs_from_first("data")
    if own.identity.model != first.identity.model:
        raise _differs_from_first("model")
    # Each host predicts from its own measurements, and all must decide train.compile=auto alike.
    job = own.job.with_setup(replace(own.job.setup, compile=first.job.setup.compile))
    return replace(own, job=job, checkpoints=first.checkpoints)


def _differs_from_first(what: str) -> ColoError:
    return ColoError(f"The {what} on {socket.gethostname()} differs from rank 0's. Copy it to that host again.")


def _host(job: Job) -> str:
    """A name that is the same on ranks that are sure to share a cache.

    Two hosts may have one name, so torchrun's number for the host is part of it.
    """
    cache = cache_folder(job.data.cache_dir)
    return f"host {socket.gethostname()} {os.environ.get('GROUP_RANK')} {cache}"


def _get_ready_and_post(job: Job, store: dist.Store, key: str) -> Ready:
    try:
        ready = get_ready(job, with_plan=False)
        _post(store, key, ready)
    except Exception as error:
        # The ranks that wait for this key would otherwise wait for ever.
        message = str(error) if isinstance(error, ColoError) else f"Preparing the job failed with {error!r}."
        _post(store, key, ColoError(message))
        raise
    return ready


def _post(store: dist.Store, key: str, value: object) -> None:
    """Store a value of any size, in parts. `key` itself is set last, to the number of parts."""
    content = pickle.dumps(value)
    starts = range(0, len(content), _VALUE_BYTES)
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", content[start : start + _VALUE_BYTES])  # type: ignore[arg-type]
    store.set(key, str(len(starts)))


def _receive(store: dist.Store, key: str) -> Any:
    """Wait for what `_post` posts, and raise it if it is an error."""
    store.wait([key], NO_LIMIT)
    part_count = int(store.get(key))
    parts = [store.get(f"{key}/{number}") for number in range(part_count)]
    value = pickle.loads(b"".join(parts))
    if isinstance(value, ColoError):
        raise value
    return value


def _count(store: dist.Store, key: str, total: int) -> None:
    """Set `key` once this has been called `total` times."""
    if store.add(f"{key}/count", 1) == total:
        store.set(key, "")


def _leave(store: dist.Store, rank: int, size: int) -> None:
    """Call on every rank after an error. The store may live in rank 0's process, so it stays until all have heard."""
    _count(store, "all have heard", size)
    if rank == 0:
        with contextlib.suppress(dist.DistError):
            store.wait(["all have heard"], _TIME_TO_HEAR_OF_ERROR)
