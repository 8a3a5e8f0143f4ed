"""NCCL, strictly: it refuses what NCCL refuses, pairs calls by their order alone, and keeps a log for `deadlock`."""

import functools
from collections import Counter, defaultdict

import torch
import torch.distributed as dist

from benchmarks.pretend_cuda.collectives import Work
from benchmarks.pretend_cuda.memory import behind, on_device
from benchmarks.pretend_cuda.sites import current_site
from benchmarks.pretend_cuda.streams import Stream, merge
from tests.gpu.deadlock import Launch, Operation, Waiting, find_deadlock
from tests.gpu.faults import GpuFault
from tests.gpu.mailbox import Mailbox

_DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
)
_REDUCTIONS = {"SUM": torch.add, "AVG": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
# How long a rank waits before it looks for a deadlock. The verdict comes from the logs, and never from the time.
_PATIENCE_S = 0.25


class Nccl:
    def __init__(self, gpu):
        self._gpu, self._mailbox = gpu, Mailbox()
        self._streams = defaultdict(Stream)  # by group
        self._counts = Counter()  # by group and channel
        self._log, self._published = [], 0
        self._unfinished = {}

    def launched(self):
        if self._log and not isinstance(self._log[-1], Launch):
            self._log.append(Launch())

    def start(self, message):
        _require_acceptable(message)
        exchange = _Exchange(message)
        operation = self._record(message, exchange)
        stream = self._streams[message.group.group_name]
        stream.wait_stream(self._gpu.stream)
        self._gpu.races.touch(stream, operation.what, message.inputs, message.outputs if exchange.senders else [])
        for rank, values in exchange.outgoing().items():
            self._mailbox.send(rank, operation.key, (exchange.signature, operation.what, _to_bytes(values)))
        self._unfinished[operation.key] = operation, exchange
        return _NcclWork(message, functools.partial(self._finish, operation.key), self._gpu, dict(stream.clock))

    def drain(self):
        """Finish what nobody has waited for, as a wait for the whole device does."""
        for key in list(self._unfinished):
            self._finish(key)

    def close(self):
        """Collective: fail if the ranks' calls could have blocked each other."""
        self.drain()
        self._publish(list(self._log))
        for rank in range(self._mailbox.size):
            self._mailbox.send(rank, "closing", None)
        while not self._mailbox.has_arrived(range(self._mailbox.size), "closing", _PATIENCE_S):
            self._look_for_deadlock()
        self._mailbox.close()
        self._look_for_deadlock()

    def _record(self, message, exchange):
        group = message.group.group_name
        channel = "collectives" if message.peer is None else exchange.members
        number = self._counts[group, channel]
        self._counts[group, channel] += 1
        clock = self._gpu.stream.clock
        after = {name: clock.get(stream.cuda_stream, 0) for name, stream in self._streams.items()}
        what = f"the {message.kind} of {exchange.signature[1]} among ranks {exchange.members} at {current_site()}"
        self._log.append(Operation((group, channel, number), exchange.members, after, what))
        return self._log[-1]

    def _finish(self, key):
        if key not in self._unfinished:
            return
        operation, exchange = self._unfinished.pop(key)
        while not self._mailbox.has_arrived(exchange.heard_from, key, _PATIENCE_S):
            self._publish([*self._log, Waiting(operation)])
            self._look_for_deadlock()
        incoming = {}
        for rank in exchange.heard_from:
            signature, what, incoming[rank] = self._mailbox.letters.pop((rank, key))
            if signature != exchange.signature:
                raise GpuFault(f"Calls are out of order or unlike: {operation.what} meets rank {rank}'s {what}.")
        exchange.deliver(incoming)

    def _publish(self, log):
        if (state := (len(log), log[-1:])) != self._published:
            self._published = state
            for rank in range(self._mailbox.size):
                self._mailbox.send(rank, "log", log)

    def _look_for_deadlock(self):
        logs = [self._mailbox.letters.get((rank, "log")) for rank in range(self._mailbox.size)]
        if None not in logs and (where := find_deadlock(logs)):
            raise GpuFault(f"Under NCCL these ranks can block each other for good.\n{where}")


class _NcclWork(Work):
    def __init__(self, message, finish, gpu, clock):
        super().__init__(message, finish)
        self._gpu, self._clock = gpu, clock

    def wait(self, timeout=None):
        """It is the current stream that waits, and not the host."""
        merge(self._gpu.stream.clock, self._clock)
        return super().wait()


def _require_acceptable(message):
    for tensor in message.tensors:
        if not on_device(tensor):
            raise GpuFault(f"NCCL's {message.kind} is given a tensor on {tensor.device} beside ones on the GPU.")
        if tensor.dtype not in _DTYPES:
            raise GpuFault(f"NCCL's {message.kind} is given {tensor.dtype}, which NCCL lacks.")
        if tensor.dtype is not message.tensors[0].dtype:
            raise GpuFault(f"NCCL's {message.kind} is given both {tensor.dtype} and {message.tensors[0].dtype}.")
        if not tensor.is_contiguous():
            raise GpuFault(f"NCCL's {message.kind} is given a non-contiguous tensor, of strides {tensor.stride()}.")


def _to_bytes(values):
    return values.contiguous().view(torch.uint8).numpy().tobytes()


class _Exchange:
    """What one call sends to each member, and what it makes of what they send."""

    def __init__(self, message):
        self._message, self._kind, self._rank = message, message.kind, dist.get_rank()
        self._dtype = message.tensors[0].dtype
        ranks = tuple(dist.get_process_group_ranks(message.group))
        options = message.args[-1]
        self._reduction = options.reduceOp.op.name if self._kind in ("all_reduce", "reduce_scatter") else None
        self._root = ranks[options.rootRank] if self._kind == "broadcast" else None
        if self._kind == "send":
            self.members, self.heard_from = (self._rank, ranks[message.peer]), ()
        elif self._kind == "recv":
            self.members, self.heard_from = (ranks[message.peer], self._rank), (ranks[message.peer],)
        elif self._kind in ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"):
            self.members = self.heard_from = ranks
        else:
            raise NotImplementedError(f"The stand-in has no {self._kind}.")
        # The members whose values end up in this rank's outputs.
        self.senders = self.heard_from
        if self._kind == "broadcast":
            self.senders = () if self._root == self._rank else (self._root,)
        # What all members must agree on.
        count = sum(tensor.numel() for tensor in message.inputs or message.outputs)
        size = f"{self._dtype}" if self._kind == "all_to_all" else f"{count} {self._dtype}"
        self.signature = self._kind if message.peer is None else "transfer", size, self._reduction, self._root

    def outgoing(self):
        if self._kind == "recv":
            return {}
        values = torch.cat([behind(tensor).flatten() for tensor in self._message.inputs])
        if self._kind == "send":
            return {self.members[1]: values}
        if self._kind == "broadcast" and self._rank != self._root:
            return dict.fromkeys(self.members, values[:0])
        if self._kind in ("reduce_scatter", "all_to_all"):
            return dict(zip(self.members, values.split(self._part_sizes(self._message.inputs, 3)), strict=True))
        return dict.fromkeys(self.members, values)

    def deliver(self, incoming):
        if not self.senders:
            return
        parts = [self._from_bytes(incoming[rank]) for rank in self.senders]
        outputs = self._message.outputs
        if self._kind == "all_to_all" and (sizes := list(map(len, parts))) != self._part_sizes(outputs, 2):
            raise GpuFault(f"An all_to_all expects parts of {self._part_sizes(outputs, 2)}, and is sent {sizes}.")
        # Every member adds in the same order, and so gets the same bits, as it does from NCCL.
        values = functools.reduce(_REDUCTIONS[self._reduction], parts) if self._reduction else torch.cat(parts)
        if self._reduction == "AVG":
            values = values / len(parts)
        sizes = [output.numel() for output in outputs]
        if len(values) != sum(sizes):
            raise GpuFault(f"NCCL's {self._kind} gives {len(values)} elements, and its output has {sum(sizes)}.")
        for output, part in zip(outputs, values.split(sizes), strict=True):
            behind(output).copy_(part.view(output.shape))

    def _part_sizes(self, tensors, position):
        """Each member's share of the elements. all_to_all_single may have its rows at ``position`` in the call."""
        count = len(self.members)
        if len(tensors) == count:
            return [tensor.numel() for tensor in tensors]
        (whole,) = tensors
        if self._kind == "all_to_all" and self._message.args[position]:
            return [rows * whole.shape[1:].numel() for rows in self._message.args[position]]
        if whole.numel() % count:
            raise GpuFault(f"NCCL's {self._kind} cannot split {whole.numel()} elements evenly among {count} ranks.")
        return [whole.numel() // count] * count

    def _from_bytes(self, raw):
        return torch.frombuffer(bytearray(raw), dtype=self._dtype) if raw else torch.empty(0, dtype=self._dtype)
