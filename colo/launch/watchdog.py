"""Ends a run in which one rank has kept the others waiting too long, and says which.

A backend's own timeout names the rank that waited, not the one that hung. So each rank counts its collectives.
Once the count has stood still for the timeout, it asks the others where they are, through the store. A rank that does
not answer, or that is neither inside a collective nor ahead of its peers, is the one that hung.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from colo.errors import ColoError
from colo.launch.processes import Abort

ANSWER_S = 5.0
_TICK_S = 0.5
_TORCH = str(Path(torch.__file__).parent)


@contextlib.contextmanager
def watch(store: dist.Store, timeout_s: float, abort: Abort) -> Iterator[None]:
    """`store` must be a client of its own, or a blocked call in the main thread would block this one too."""
    watchdog = _Watchdog(dist.PrefixStore("watchdog", store), timeout_s, abort)
    watchdog.start()
    try:
        yield
    finally:
        watchdog.done.set()
        watchdog.join(2 * _TICK_S)


def blame(answers: dict[int, dict[str, Any]], size: int) -> str | None:
    """Names the hung ranks, given the answers of those that gave one. None if no rank is waiting for another."""
    waiting = {
        rank
        for rank, answer in answers.items()
        if answer["in_collective"]
        # NCCL returns at once, so there a waiting rank shows as one that has issued more than a peer.
        or any(
            count > other["counts"].get(group, count)
            for group, count in answer["counts"].items()
            for other in answers.values()
        )
    }
    if silent := [rank for rank in range(size) if rank not in answers]:
        # Ranks that are done are silent too, and rank 0 may work on alone for as long as it likes.
        if not waiting and not any(answer["on_gpu"] and rank > 0 for rank, answer in answers.items()):
            return None
        return "; ".join(f"rank {rank} does not answer, so it is frozen or its host is lost" for rank in silent[:8])
    if not waiting:
        return None
    hung = [rank for rank in range(size) if rank not in waiting]
    places = "; ".join(f"rank {rank} {answers[rank]['place']}" for rank in (hung or range(size))[:8])
    return places if hung else f"every rank is waiting for another ({places})"


class _Watchdog(threading.Thread):
    def __init__(self, store: dist.Store, timeout_s: float, abort: Abort) -> None:
        super().__init__(name="colo watchdog", daemon=True)
        self.store, self.timeout_s, self.abort = store, timeout_s, abort
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.done = threading.Event()
        self.round = 0

    def run(self) -> None:
        # With the store gone nobody can be asked, and the backend's timeout takes over.
        with contextlib.suppress(dist.DistError):
            counts, idle_s = _collective_counts(), 0.0
            while not self.done.wait(_TICK_S):
                before, counts = counts, _collective_counts()
                # Counted in ticks, so that time spent suspended by Ctrl-Z is no hang.
                idle_s = idle_s + _TICK_S if counts == before else 0.0
                if idle_s >= self.timeout_s:
                    verdict = blame(self._ask(), self.size)
                    if verdict and not self.done.is_set() and _collective_counts() == counts:
                        cure = "If it is only slow, raise timeout_s."
                        self.abort(ColoError(f"Timed out after {self.timeout_s:g} s: {verdict}. {cure}"))
                    idle_s = self.timeout_s / 2
                self._answer()

    def _ask(self) -> dict[int, dict[str, Any]]:
        keys = [f"answer/{self.round}/{rank}" for rank in range(self.size)]
        self.store.set(f"ask/{self.round}", "")
        for _ in range(int(ANSWER_S / _TICK_S)):
            self._answer()
            if self.store.check(keys) or self.done.is_set():
                break
            time.sleep(_TICK_S)
        return {rank: json.loads(self.store.get(key)) for rank, key in enumerate(keys) if self.store.check([key])}

    def _answer(self) -> None:
        while self.store.check([f"ask/{self.round}"]):
            self.store.set(f"answer/{self.round}/{self.rank}", json.dumps(_whereabouts()))
            self.round += 1


def _whereabouts() -> dict[str, Any]:
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])[::-1]
    in_torch = list(itertools.takewhile(lambda frame: frame.filename.startswith(_TORCH), stack))
    caller = stack[len(in_torch)]
    blocked = any(Path(frame.filename).stem in ("distributed_c10d", "_functional_collectives") for frame in in_torch)
    return {
        "counts": _collective_counts(),
        # Waiting on a collective's handle leaves no frame of its own.
        "in_collective": blocked or ".wait()" in (stack[0].line or ""),
        "on_gpu": torch.cuda.is_initialized(),
        "place": f"on {socket.gethostname()} is stuck in {caller.name} at {caller.filename}:{caller.lineno}",
    }


def _collective_counts() -> dict[str, int]:
    """How many collectives this rank has issued, on each backend of each of its groups. torch has no public count."""
    counts = {}
    world: Any = dist.distributed_c10d._world
    for group, ranks in list(world.pg_group_ranks.items()):
        with contextlib.suppress(RuntimeError, AttributeError):
            for device in group._device_types:
                name = f"{group.group_name} {hash(tuple(ranks))} {device.type}"
                counts[name] = group._get_backend(device)._get_sequence_number_for_group()
    return counts
