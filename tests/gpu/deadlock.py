"""Replays what each rank gave to NCCL under the harshest of its blocking rules, and finds where ranks would hang.

1. A group's operations run in order on a stream of its own, after the work that their caller's stream had queued.
2. An operation ends only while it is running on all its members. NCCL buffers small sends, but not large ones.
3. A group's first collective, and a pair's first transfer in each direction, block the host until the others' arrive.
4. Any kernel launch may make the host wait for the whole device: CUDA loads a kernel on first use, and the allocator
   frees its cache when memory runs short. This covers every explicit wait too.
"""

from collections import defaultdict, deque
from dataclasses import dataclass


@dataclass(frozen=True)
class Operation:
    key: tuple  # the same on all members: the group, the channel within it, and the number on that channel
    members: tuple[int, ...]
    after: dict  # for each group, how many of this rank's operations on it must end first
    what: str

    @property
    def connects(self):
        return self.key[-1] == 0


@dataclass(frozen=True)
class Launch:
    """One or more kernels in a row."""


@dataclass(frozen=True)
class Waiting:
    """Ends the log of a rank whose stream cannot go on until ``operation`` ends."""

    operation: Operation


def find_deadlock(logs):
    """``logs`` has each rank's entries in order. Returns where each rank hangs, or None if some rank may go on."""
    replay = _Replay(logs)
    while replay.advance_hosts() | replay.advance_devices():
        pass
    for rank, log in enumerate(logs):
        if log and isinstance(log[-1], Waiting) and not replay.remaining[rank]:
            return None  # its wait ends, and what it does next is not known yet
    lines = [replay.describe(rank) for rank in range(len(logs))]
    return "\n".join(filter(None, lines)) or None


class _Replay:
    def __init__(self, logs):
        self.remaining = [deque(log) for log in logs]
        self._queued = [defaultdict(deque) for _ in logs]  # by group
        self._ended_counts = [defaultdict(int) for _ in logs]
        self._arrived = defaultdict(set)
        self._ended = set()

    def advance_hosts(self):
        moved = False
        for rank, entries in enumerate(self.remaining):
            while entries:
                entry = entries[0]
                if isinstance(entry, Operation) and rank not in self._arrived[entry.key]:
                    self._arrived[entry.key].add(rank)
                    moved = True
                if self._blocks_host(rank, entry):
                    break
                if isinstance(entry, Operation):
                    self._queued[rank][entry.key[0]].append(entry)
                entries.popleft()
                moved = True
        return moved

    def advance_devices(self):
        running = defaultdict(set)
        for rank in range(len(self._queued)):
            for operation in self._running(rank):
                running[operation.key, operation.members].add(rank)
        ending = [(key, members) for (key, members), ranks in running.items() if ranks == set(members)]
        for key, members in ending:
            self._ended.add(key)
            for rank in members:
                self._queued[rank][key[0]].popleft()
                self._ended_counts[rank][key[0]] += 1
        return bool(ending)

    def describe(self, rank):
        parts = [f"its device is in {operation.what}" for operation in self._running(rank)]
        entry = self.remaining[rank][0] if self.remaining[rank] else None
        if isinstance(entry, Operation):
            parts.append(f"its host is connecting for {entry.what}")
        elif isinstance(entry, Launch):
            parts.append("its host is launching a kernel, which may wait for the device")
        return f"rank {rank}: {'; '.join(parts)}" if parts else ""

    def _blocks_host(self, rank, entry):
        if isinstance(entry, Launch):
            return any(self._queued[rank].values())
        if isinstance(entry, Waiting):
            return entry.operation.key not in self._ended
        return entry.connects and self._arrived[entry.key] != set(entry.members)

    def _running(self, rank):
        ended = self._ended_counts[rank]
        for queue in self._queued[rank].values():
            if queue and all(ended[group] >= count for group, count in queue[0].after.items()):
                yield queue[0]
