"""Asynchronous collectives on lists of unevenly split tensors.

Device tensors go through the backend's own collectives, in the buffers of `colo.comm.flat`. CPU tensors go through
gloo's sends and receives: gloo's small collectives wait about ten times as long, its reduce-scatter is a whole
all-reduce, and its all-gather copies everything twice.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from colo import compat
from colo.comm import flat, groups, host, pool
from colo.comm.mesh import Mesh, world_rank, world_size
from colo.comm.ranges import Ranges, take

# Below this size a message costs more than a copy, so tensors share one.
_SMALL_BYTES = 1 << 18


def uses_pairs(tensor: Tensor) -> bool:
    return tensor.is_cpu


@dataclass(frozen=True)
class Split:
    """The indices of one dim that each member of a group holds."""

    dim: int
    ranges: tuple[Ranges, ...]

    @functools.cached_property
    def equal_parts(self) -> flat.EqualParts:
        return flat.EqualParts(self.dim, self.ranges)

    def views(self, whole: Tensor, member: int) -> list[Tensor]:
        return [whole.narrow(self.dim, start, length) for start, length in self.ranges[member]]

    def runs(self, part: Tensor, member: int) -> list[Tensor]:
        """A member's own tensor, cut to line up with `views`."""
        return list(part.split([length for _, length in self.ranges[member]], self.dim))

    def part(self, whole: Tensor, member: int) -> Tensor:
        return take(whole, self.dim, self.ranges[member])

    def whole_shape(self, part: Tensor) -> list[int]:
        shape = list(part.shape)
        shape[self.dim] = self.equal_parts.total
        return shape

    def part_shape(self, whole: Tensor, member: int) -> list[int]:
        shape = list(whole.shape)
        shape[self.dim] = sum(length for _, length in self.ranges[member])
        return shape


class Pending:
    """Communication under way. `wait` gives its results, once."""

    def __init__(self, works: Iterable[Any], finish: Callable[[], list[Tensor]]) -> None:
        self._works, self._finish = list(works), finish

    def wait(self) -> list[Tensor]:
        for work in self._works:
            work.wait()
        results = self._finish()
        del self._works, self._finish
        return results


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    buffer = pool.empty((_numel(tensors),), tensors[0])
    for slot, tensor in zip(_slots(buffer, tensors), tensors, strict=True):
        slot.copy_(tensor)
    return buffer


def _unpack(buffer: Tensor, tensors: Sequence[Tensor]) -> None:
    for slot, tensor in zip(_slots(buffer, tensors), tensors, strict=True):
        tensor.copy_(slot)


def _slots(buffer: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = buffer.split([tensor.numel() for tensor in like])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


def _numel(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _messages(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Each large tensor alone, then the small ones together. Both ends must agree, so only sizes decide."""
    small = [tensor for tensor in tensors if 0 < tensor.nbytes < _SMALL_BYTES]
    return [[tensor] for tensor in tensors if tensor.nbytes >= _SMALL_BYTES] + ([small] if small else [])


class Group:
    """Some ranks, this one among them. The tensors of one call share a dtype and a device."""

    def __init__(self, ranks: tuple[int, ...], mesh: Mesh | None = None) -> None:
        self.ranks, self.size, self.index = ranks, len(ranks), ranks.index(world_rank())
        self._mesh = mesh
        self._others = [member for member in range(self.size) if member != self.index]
        self._tag = zlib.crc32(repr(ranks).encode()) >> 2

    @classmethod
    def over(cls, mesh: Mesh, axes: Iterable[int]) -> Group:
        return _group_over(mesh, tuple(axes), world_rank())

    @classmethod
    def world(cls) -> Group:
        return cls.over(Mesh((world_size(),)), (0,))

    def all_reduce(self, tensors: Sequence[Tensor]) -> Pending:
        """Sum contiguous tensors. The inputs are used up, and every member gets the same bits."""
        if self.size == 1:
            return Pending((), lambda: list(tensors))
        if not uses_pairs(tensors[0]):
            return self._backend_all_reduce(tensors)
        if self.size > 2 and sum(tensor.nbytes for tensor in tensors) >= _SMALL_BYTES:
            return self._all_reduce_in_parts(tensors)
        copies = {member: [pool.empty_like(tensor) for tensor in tensors] for member in self._others}

        def finish() -> list[Tensor]:
            # The order of the sum must not depend on who adds, except that two terms commute.
            members = [*self._others, self.index] if self.size == 2 else range(self.size)
            return _sum_into_first([copies.get(member, tensors) for member in members])

        return self._swap(dict.fromkeys(self._others, tensors), copies, finish)

    def sum_of(self, tensor: Tensor) -> Pending:
        """As `all_reduce`, for one tensor that is left as it was."""
        only_read = self.size == 2 and uses_pairs(tensor)
        return self.all_reduce([tensor if only_read else pool.copy(tensor)])

    def maximum(self, tensor: Tensor) -> Tensor:
        """The largest of each element of a small CPU tensor, over the members. It never waits for a device."""
        if self.size == 1:
            return tensor
        return host.recursive_doubling(tensor, torch.maximum, self.ranks, self.index, groups.host_group(), self._tag)

    def differs(self, numbers: Tensor) -> Tensor:
        """Which elements of a small CPU tensor of integers are not the same on all members."""
        highest, inverted_lowest = self.maximum(torch.stack([numbers, ~numbers]))
        return highest != ~inverted_lowest

    def all_gather(self, parts: Sequence[Tensor], splits: Sequence[Split]) -> Pending:
        if not uses_pairs(parts[0]):
            return self._backend_all_gather(parts, splits)
        wholes = [pool.empty(split.whole_shape(part), part) for part, split in zip(parts, splits, strict=True)]
        mine = [run for part, split in zip(parts, splits, strict=True) for run in split.runs(part, self.index)]
        views = self._views(wholes, splits)
        for view, run in zip(views.pop(self.index), mine, strict=True):
            view.copy_(run)
        return self._swap(dict.fromkeys(self._others, mine), views, lambda: wholes)

    def reduce_scatter(self, wholes: Sequence[Tensor], splits: Sequence[Split]) -> Pending:
        """Each member's part of the sum, in new memory."""
        if not uses_pairs(wholes[0]):
            return self._backend_reduce_scatter(wholes, splits)
        views = self._views(wholes, splits)
        pairs = list(zip(wholes, splits, strict=True))

        def empty_parts() -> tuple[list[Tensor], list[Tensor]]:
            parts = [pool.empty(split.part_shape(whole, self.index), whole) for whole, split in pairs]
            return parts, [run for part, s in zip(parts, splits, strict=True) for run in s.runs(part, self.index)]

        mine = views.pop(self.index)
        received = {member: empty_parts() for member in self._others}
        incoming = {member: runs for member, (_, runs) in received.items()}

        def add() -> list[Tensor]:
            _sum_into_first([*incoming.values(), mine])
            return received[self._others[0]][0]

        return self._swap(views, incoming, add)

    def all_to_all(self, part: Tensor, joined: Split, cut: Split) -> Pending:
        """Turn a part under the split ``joined`` into a part under the split ``cut``, of another dim."""
        if not uses_pairs(part):
            return self._backend_all_to_all(part, joined.equal_parts, cut.equal_parts)
        shape = joined.whole_shape(part)
        shape[cut.dim] = cut.part_shape(part, self.index)[cut.dim]
        result = pool.empty(shape, part)
        members = range(self.size)
        outgoing = {m: joined.runs(cut.part(part, m), self.index) for m in members}
        incoming = {m: joined.views(result, m) for m in members}
        for view, run in zip(incoming.pop(self.index), outgoing.pop(self.index), strict=True):
            view.copy_(run)
        return self._swap(outgoing, incoming, lambda: [result])

    def stack(self, tensor: Tensor) -> Tensor:
        """Every member's tensor, along a new first dim."""
        return tensor[None] if self.size == 1 else self.all_gather([tensor[None]], [self._one_each]).wait()[0]

    def broadcast(self, tensor: Tensor, member: int) -> Tensor:
        """Overwrite ``tensor`` with one member's."""
        if self.size == 1:
            return tensor
        # gloo's own broadcast is a tree, which spares the sender a message to each rank, but it needs a group.
        if uses_pairs(tensor) and (self.size == 2 or self.size < world_size()):
            ends = (dict.fromkeys(self._others, (tensor,)), {}) if member == self.index else ({}, {member: [tensor]})
            return self._swap(*ends, lambda: [tensor]).wait()[0]
        dense = tensor.contiguous()
        group = groups.host_group() if uses_pairs(tensor) else self._native()
        if dense.numel():
            dist.broadcast(flat.movable(dense), self.ranks[member], group=group)
        return tensor if dense is tensor else tensor.copy_(dense)

    @functools.cached_property
    def _one_each(self) -> Split:
        return Split(0, tuple(((member, 1),) for member in range(self.size)))

    def _backend_all_reduce(self, tensors: Sequence[Tensor]) -> Pending:
        works = []
        sums: dict[int, Tensor] = {}
        for together in flat.share_buffers([tensor.nbytes for tensor in tensors]):
            buffer = flat.pack([tensors[index] for index in together])
            works.append(dist.all_reduce(buffer, group=self._native(), async_op=True))
            sums.update(zip(together, flat.unpack(buffer, [tensors[index].shape for index in together]), strict=True))
        return Pending(works, lambda: [sums[index][0] for index in range(len(tensors))])

    def _backend_all_gather(self, parts: Sequence[Tensor], splits: Sequence[Split]) -> Pending:
        padded = [split.equal_parts.pad(part) for part, split in zip(parts, splits, strict=True)]
        works = []
        stacks: dict[int, Tensor] = {}
        for together in flat.share_buffers([self.size * part.nbytes for part in padded]):
            mine = flat.pack([padded[index] for index in together])
            buffer = mine.new_empty(self.size, mine.numel())
            ends = flat.movable(buffer), flat.movable(mine)
            works.append(compat.all_gather_single(*ends, group=self._native(), async_op=True))
            stacks.update(zip(together, flat.unpack(buffer, [padded[index].shape for index in together]), strict=True))
        return Pending(works, lambda: [split.equal_parts.join(stacks[index]) for index, split in enumerate(splits)])

    def _backend_reduce_scatter(self, wholes: Sequence[Tensor], splits: Sequence[Split]) -> Pending:
        works = []
        sums: dict[int, Tensor] = {}
        for together in flat.share_buffers([whole.nbytes for whole in wholes]):
            stacks = [splits[index].equal_parts.stack(wholes[index]) for index in together]
            buffer = flat.pack(stacks, self.size)
            mine = buffer.new_empty(1, buffer.shape[1])
            ends = mine.view(-1), buffer.view(-1)
            works.append(compat.reduce_scatter_single(*ends, group=self._native(), async_op=True))
            sums.update(zip(together, flat.unpack(mine, [stack.shape[1:] for stack in stacks]), strict=True))

        def trim() -> list[Tensor]:
            return [split.equal_parts.trim(sums[index][0], self.index) for index, split in enumerate(splits)]

        return Pending(works, trim)

    def _backend_all_to_all(self, part: Tensor, joined: flat.EqualParts, cut: flat.EqualParts) -> Pending:
        sent = cut.stack(joined.pad(part)).contiguous()
        received = torch.empty_like(sent)
        work = dist.all_to_all_single(flat.movable(received), flat.movable(sent), group=self._native(), async_op=True)
        return Pending([work], lambda: [cut.trim(joined.join(received), self.index)])

    def _all_reduce_in_parts(self, tensors: Sequence[Tensor]) -> Pending:
        def chunks(member: int) -> list[Tensor]:
            return [tensor.view(-1).tensor_split(self.size)[member] for tensor in tensors]

        mine, theirs = chunks(self.index), {member: chunks(member) for member in self._others}
        received = {member: [pool.empty_like(chunk) for chunk in mine] for member in self._others}

        def finish() -> list[Tensor]:
            _sum_into_first([mine, *received.values()])
            return self._swap(dict.fromkeys(self._others, mine), theirs, lambda: list(tensors)).wait()

        return self._swap(theirs, received, finish)

    def _views(self, wholes: Sequence[Tensor], splits: Sequence[Split]) -> dict[int, list[Tensor]]:
        pairs = list(zip(wholes, splits, strict=True))
        return {m: [view for whole, split in pairs for view in split.views(whole, m)] for m in range(self.size)}

    def _swap(self, outgoing: dict[int, Any], incoming: dict[int, Any], finish: Callable[[], list[Tensor]]) -> Pending:
        """Send some tensors to each member and fill others from each."""
        works, packed, group = [], [], groups.host_group()
        for member, tensors in incoming.items():
            for message in _messages(tensors):
                buffer = message[0]
                if len(message) > 1 or not buffer.is_contiguous():
                    buffer = pool.empty((_numel(message),), buffer)
                    packed.append((buffer, message))
                works.append(dist.irecv(buffer, self.ranks[member], group, self._tag))
        for member, tensors in outgoing.items():
            for message in _messages(tensors):
                buffer = message[0] if len(message) == 1 and message[0].is_contiguous() else _pack(message)
                works.append(dist.isend(buffer, self.ranks[member], group, self._tag))

        def unpack() -> list[Tensor]:
            for buffer, message in packed:
                _unpack(buffer, message)
            return finish()

        return Pending(works, unpack)

    def _native(self) -> Any:
        if groups.process_group(self.ranks) is None:
            assert self._mesh is not None, "a group that is not on a mesh needs make_groups first"
            groups.connect(self._mesh)
        return groups.process_group(self.ranks)


@functools.cache
def _group_over(mesh: Mesh, axes: tuple[int, ...], rank: int) -> Group:
    """Cached, because listing a group's members takes longer the more there are."""
    return Group(mesh.peers(axes, rank), mesh)


def _sum_into_first(terms: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    for term in terms[1:]:
        for total, tensor in zip(terms[0], term, strict=True):
            total.add_(tensor)
    return list(terms[0])
