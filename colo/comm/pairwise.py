"""Collectives on CPU tensors, built from gloo's sends and receives.

gloo's own collectives are slower: a small one waits about ten times as long, its reduce-scatter is a whole all-reduce,
and its all-gather copies everything twice.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from colo.comm import groups, pool
from colo.comm.pending import Pending
from colo.comm.split import Split

# Below this size a message costs more than a copy, so tensors share one.
_SMALL_BYTES = 1 << 18


class Pairwise:
    """The CPU side of a `Group`, which says what each collective does. ``index`` is this rank's place in ``ranks``."""

    def __init__(self, ranks: tuple[int, ...], index: int) -> None:
        self._ranks = ranks
        self._size = len(ranks)
        self._index = index
        self._others = [member for member in range(self._size) if member != index]
        # All groups send through one process group. The tag keeps their messages apart.
        self._tag = zlib.crc32(repr(ranks).encode()) >> 2

    def all_reduce(self, tensors: Sequence[Tensor]) -> Pending:
        is_large = sum(tensor.nbytes for tensor in tensors) >= _SMALL_BYTES
        if is_large and self._size > 2:
            return self._all_reduce_in_chunks(tensors)
        return self._all_reduce_in_one_round(tensors)

    def all_gather(self, parts: Sequence[Tensor], splits: Sequence[Split]) -> Pending:
        wholes = []
        own_runs = []
        for part, split in zip(parts, splits, strict=True):
            wholes.append(pool.empty(split.whole_shape(part), part))
            own_runs += split.runs(part, self._index)
        views = self._views_by_member(wholes, splits)
        _copy_each(views.pop(self._index), own_runs)
        return self._exchange(self._to_all_others(own_runs), views, lambda: wholes)

    def reduce_scatter(self, wholes: Sequence[Tensor], splits: Sequence[Split]) -> Pending:
        outgoing = self._views_by_member(wholes, splits)
        own_terms = outgoing.pop(self._index)

        # Each other member sends its term of this member's parts.
        parts: dict[int, list[Tensor]] = {}
        incoming: dict[int, list[Tensor]] = {}  # the same memory, as runs
        for member in self._others:
            parts[member] = []
            incoming[member] = []
            for whole, split in zip(wholes, splits, strict=True):
                part = pool.empty(split.part_shape(whole, self._index), whole)
                parts[member].append(part)
                incoming[member] += split.runs(part, self._index)

        def add() -> list[Tensor]:
            _sum_into_first([*incoming.values(), own_terms])
            return parts[self._others[0]]

        return self._exchange(outgoing, incoming, add)

    def all_to_all(self, part: Tensor, joined: Split, cut: Split) -> Pending:
        shape = joined.whole_shape(part)
        shape[cut.dim] = cut.part_shape(part, self._index)[cut.dim]
        result = pool.empty(shape, part)
        outgoing = {}
        incoming = {}
        for member in range(self._size):
            outgoing[member] = joined.runs(cut.part(part, member), self._index)
            incoming[member] = joined.views(result, member)
        _copy_each(incoming.pop(self._index), outgoing.pop(self._index))
        return self._exchange(outgoing, incoming, lambda: [result])

    def exchange_rows(self, sent: Sequence[Tensor], into: Sequence[Tensor], received: Tensor) -> Tensor:
        """``sent`` and ``into`` have a run for each member. Those of ``into`` are views of ``received``."""
        outgoing = {member: [run] for member, run in enumerate(sent)}
        incoming = {member: [run] for member, run in enumerate(into)}
        _copy_each(incoming.pop(self._index), outgoing.pop(self._index))
        return self._exchange(outgoing, incoming, lambda: [received]).wait()[0]

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        if source == self._index:
            pending = self._exchange(self._to_all_others([tensor]), {}, lambda: [tensor])
        else:
            pending = self._exchange({}, {source: [tensor]}, lambda: [tensor])
        return pending.wait()[0]

    def recursive_doubling(self, tensor: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """An all-reduce of one small tensor in log2(members) rounds, where gloo's ring takes one for each member.

        ``combine`` must commute, as a sum or a maximum does. Both ends of each swap then get the same bits.
        """
        # The rounds need a power of two. Each member beyond it is the guest of one below, which acts for both.
        hosts = 1 << (self._size.bit_length() - 1)
        if self._index >= hosts:
            return self._swap(self._index - hosts, tensor)

        guest = self._index + hosts
        has_guest = guest < self._size
        total = tensor
        if has_guest:
            received = torch.empty_like(tensor)
            self._receive(received, guest).wait()
            total = combine(total, received)
        distance = 1
        while distance < hosts:
            total = combine(total, self._swap(self._index ^ distance, total))
            distance *= 2
        if has_guest:
            self._send(total, guest).wait()
        return total

    def _all_reduce_in_one_round(self, tensors: Sequence[Tensor]) -> Pending:
        """Each member sends all of its tensors to each other one, and adds up what it gets."""
        received = self._buffers_for_others(tensors)

        def add() -> list[Tensor]:
            if self._size == 2:
                # Two terms commute, so both members may add into the received one, and leave their inputs alone.
                return _sum_into_first([received[self._others[0]], tensors])
            # More terms give the same bits everywhere only if all members add them in the same order.
            return _sum_into_first([received.get(member, tensors) for member in range(self._size)])

        return self._exchange(self._to_all_others(tensors), received, add)

    def _all_reduce_in_chunks(self, tensors: Sequence[Tensor]) -> Pending:
        """A reduce-scatter and then an all-gather, in place. Member m sums chunk m of every tensor."""
        chunks: dict[int, list[Tensor]] = {member: [] for member in range(self._size)}
        for tensor in tensors:
            for member, chunk in enumerate(tensor.view(-1).tensor_split(self._size)):
                chunks[member].append(chunk)
        own_chunks = chunks.pop(self._index)
        received = self._buffers_for_others(own_chunks)

        def add_and_gather() -> list[Tensor]:
            _sum_into_first([own_chunks, *received.values()])
            return self._exchange(self._to_all_others(own_chunks), chunks, lambda: list(tensors)).wait()

        return self._exchange(chunks, received, add_and_gather)

    def _to_all_others(self, tensors: Sequence[Tensor]) -> dict[int, Sequence[Tensor]]:
        return dict.fromkeys(self._others, tensors)

    def _buffers_for_others(self, like: Sequence[Tensor]) -> dict[int, list[Tensor]]:
        buffers = {}
        for member in self._others:
            buffers[member] = [pool.empty_like(tensor) for tensor in like]
        return buffers

    def _views_by_member(self, wholes: Sequence[Tensor], splits: Sequence[Split]) -> dict[int, list[Tensor]]:
        """For each member, its runs in all of these tensors."""
        views: dict[int, list[Tensor]] = {}
        for member in range(self._size):
            views[member] = []
            for whole, split in zip(wholes, splits, strict=True):
                views[member] += split.views(whole, member)
        return views

    def _exchange(
        self,
        outgoing: Mapping[int, Sequence[Tensor]],
        incoming: Mapping[int, Sequence[Tensor]],
        finish: Callable[[], list[Tensor]],
    ) -> Pending:
        """Send the ``outgoing`` tensors to their members, and fill the ``incoming`` ones from theirs."""
        works = []
        to_unpack: list[tuple[Tensor, list[Tensor]]] = []  # a flat buffer, and the tensors that it arrives for
        for member, tensors in incoming.items():
            for message in _messages(tensors):
                if _is_one_block(message):
                    buffer = message[0]
                else:
                    buffer = _flat_buffer(message)
                    to_unpack.append((buffer, message))
                works.append(self._receive(buffer, member))
        for member, tensors in outgoing.items():
            for message in _messages(tensors):
                if _is_one_block(message):
                    buffer = message[0]
                else:
                    buffer = _flat_buffer(message)
                    _copy_each(_slots(buffer, message), message)
                works.append(self._send(buffer, member))

        def unpack_and_finish() -> list[Tensor]:
            for buffer, message in to_unpack:
                _copy_each(message, _slots(buffer, message))
            return finish()

        return Pending(works, unpack_and_finish)

    def _swap(self, member: int, sent: Tensor) -> Tensor:
        """Send a contiguous tensor to a member, and wait for one like it in return."""
        received = torch.empty_like(sent)
        for work in (self._receive(received, member), self._send(sent, member)):
            work.wait()
        return received

    def _send(self, buffer: Tensor, member: int) -> Any:
        return dist.isend(buffer, self._ranks[member], groups.host_group(), self._tag)

    def _receive(self, buffer: Tensor, member: int) -> Any:
        return dist.irecv(buffer, self._ranks[member], groups.host_group(), self._tag)


def _messages(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """The tensors of each message: each large one alone, then the small ones together.

    The sender and the receiver must agree on this, so only sizes decide, and strides do not.
    """
    messages = []
    small = []
    for tensor in tensors:
        if tensor.nbytes >= _SMALL_BYTES:
            messages.append([tensor])
        elif tensor.nbytes > 0:
            small.append(tensor)
    if small:
        messages.append(small)
    return messages


def _is_one_block(message: Sequence[Tensor]) -> bool:
    """Whether gloo can read or write the message where it lies."""
    return len(message) == 1 and message[0].is_contiguous()


def _flat_buffer(message: Sequence[Tensor]) -> Tensor:
    length = sum(tensor.numel() for tensor in message)
    return pool.empty((length,), message[0])


def _slots(buffer: Tensor, message: Sequence[Tensor]) -> list[Tensor]:
    """Views of a flat buffer, one in the shape of each of the message's tensors."""
    pieces = buffer.split([tensor.numel() for tensor in message])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, message, strict=True)]


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _sum_into_first(terms: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Add the lists of tensors, in their order, to the first list."""
    totals = list(terms[0])
    for term in terms[1:]:
        for total, tensor in zip(totals, term, strict=True):
            total.add_(tensor)
    return totals
