"""Finds memory that two streams, or a stream and the host, use in no set order.

The stand-in does all work at once, so a race never changes its numbers. The streams' clocks show it instead.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch

from benchmarks.pretend_cuda.memory import Block, block_of, on_device
from benchmarks.pretend_cuda.streams import merge
from tests.gpu.faults import GpuFault

_POISON = 0xFF  # in every byte, this is NaN or -1


@dataclass(frozen=True)
class Use:
    stream: int
    number: int  # in the stream's order
    what: str

    def precedes(self, *clocks):
        return any(self.number <= clock.get(self.stream, 0) for clock in clocks)


class WatchedBlock(Block):
    def __init__(self, backing, gpu):
        super().__init__(backing)
        self.home = gpu.stream.cuda_stream  # the allocator reuses a block only on the stream that it was made on
        self.uses = defaultdict(dict)  # for each stream, the latest Use of each (first byte, end, whether it writes)
        self.recorded_streams = set()
        self._gpu = gpu
        self._count(self.nbytes)

    def resize(self, nbytes):
        self._count(nbytes - self.nbytes)
        super().resize(nbytes)
        if nbytes:
            self.home = self._gpu.stream.cuda_stream
        else:
            self._gpu.races.freed(self)
            self.uses.clear()

    def __del__(self):
        self._count(-self.nbytes)
        self._gpu.races.freed(self)

    def _count(self, nbytes):
        self._gpu.live_bytes += nbytes
        self._gpu.peak_bytes = max(self._gpu.peak_bytes, self._gpu.live_bytes)


@dataclass
class _Transfer:
    """A copy to or from pinned memory that the host has not seen end."""

    use: Use
    host: torch.Tensor  # as bytes
    expected: torch.Tensor  # what `host` must hold until then
    arriving: torch.Tensor | None  # what it holds afterwards, for a copy to the host


class Races:
    def __init__(self):
        self.everything = {}  # a clock that counts all work so far
        self._host_clock = {}  # the work that the host knows to be done
        self._freed_in_use = defaultdict(list)  # by the stream that may reuse the memory
        self._transfers = []

    def touch(self, stream, what, read, written):
        """Queue on ``stream`` one piece of work that uses these tensors."""
        use = Use(stream.cuda_stream, stream.advance(), what)
        self.everything[use.stream] = use.number
        for tensors, writes in ((read, False), (written, True)):
            for tensor in tensors:
                if on_device(tensor) and tensor.numel():
                    self._touch_one(tensor, use, writes, stream.clock)
        return use

    def freed(self, block):
        for stream, uses in block.uses.items():
            if stream != block.home and stream not in block.recorded_streams:
                self._freed_in_use[block.home].extend(uses.values())

    def allocating(self, stream):
        for use in self._freed_in_use.pop(stream.cuda_stream, ()):
            if not use.precedes(stream.clock, self._host_clock):
                raise GpuFault(
                    f"Memory is freed, and may be reused, while {use.what} uses it on another stream. "
                    "Call record_stream on the tensor, or wait for that stream first."
                )

    def before_transfer(self, host, stream):
        """An earlier copy of the same host memory must be over, as far as ``stream`` can tell."""
        start, end = host.data_ptr(), host.data_ptr() + host.nbytes
        for transfer in list(self._transfers):
            if transfer.host.data_ptr() < end and start < transfer.host.data_ptr() + transfer.host.nbytes:
                if transfer.arriving is not None and not transfer.use.precedes(stream.clock):
                    raise GpuFault("A copy uses host memory that another stream is still filling.")
                self._transfers = [other for other in self._transfers if other is not transfer]
                _end(transfer)

    def after_transfer(self, host, use, to_host):
        """The host's own operators cannot be watched, so what has yet to arrive reads as NaN."""
        raw = host.detach().reshape(-1).view(torch.uint8)
        arriving = raw.clone() if to_host else None
        if to_host:
            raw.fill_(_POISON)
        self._transfers.append(_Transfer(use, raw, raw.clone(), arriving))

    def host_saw(self, clock):
        """The work that ``clock`` counts is done."""
        merge(self._host_clock, clock)
        transfers, self._transfers = self._transfers, []
        for transfer in transfers:
            if transfer.use.precedes(self._host_clock):
                _end(transfer)
            else:
                self._transfers.append(transfer)

    def _touch_one(self, tensor, use, writes, clock):
        first = tensor.storage_offset() * tensor.itemsize
        end = first + (tensor.nbytes if tensor.is_contiguous() else _span(tensor))
        block = block_of(tensor)
        for stream, uses in block.uses.items():
            if stream == use.stream:
                continue
            for (other_first, other_end, other_writes), other in uses.items():
                conflicts = (writes or other_writes) and first < other_end and other_first < end
                if conflicts and not other.precedes(clock, self._host_clock):
                    raise GpuFault(
                        f"{use.what} {'writes' if writes else 'reads'} a tensor that {other.what} may still be "
                        f"{'writing' if other_writes else 'reading'} on another stream. Wait for it first."
                    )
        block.uses[use.stream][first, end, writes] = use


def _span(tensor):
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _end(transfer):
    if not torch.equal(transfer.host, transfer.expected):
        raise GpuFault("The host changed pinned memory while a copy was using it. Synchronize with the copy first.")
    if transfer.arriving is not None:
        transfer.host.copy_(transfer.arriving)
