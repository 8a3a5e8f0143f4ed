"""Asynchronous collectives on lists of unevenly split tensors.

Each collective has two implementations. Device tensors go through the backend's own, in `colo.comm.backend`. CPU
tensors go through gloo's sends and receives, in `colo.comm.pairwise`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from colo.comm import backend, groups, pool
from colo.comm.mesh import Mesh, world_rank, world_size
from colo.comm.pairwise import Pairwise
from colo.comm.pending import Pending
from colo.comm.split import Split


def uses_pairs(tensor: Tensor) -> bool:
    """Whether this tensor travels by sends and receives, in place of the backend's collectives."""
    return tensor.is_cpu


class Group:
    """Some ranks, this one among them. A *member* is a position in ``ranks``, and ``index`` is this rank's.

    All members must make the same calls in the same order. The tensors of one call share a dtype and a device.
    """

    def __init__(self, ranks: tuple[int, ...], mesh: Mesh | None = None) -> None:
        self.ranks = ranks
        self.size = len(ranks)
        self.index = ranks.index(world_rank())
        self._mesh = mesh
        self._pairwise = Pairwise(ranks, self.index)

    @classmethod
    def over(cls, mesh: Mesh, axes: Iterable[int]) -> Group:
        """The ranks that differ from this one only on these axes of the mesh."""
        return _group_over(mesh, tuple(axes), world_rank())

    @classmethod
    def world(cls) -> Group:
        return cls.over(Mesh((world_size(),)), (0,))

    def all_reduce(self, tensors: Sequence[Tensor]) -> Pending:
        """Sum contiguous tensors over the members, who all get the same bits. The inputs may be overwritten."""
        if self.size == 1:
            return Pending((), lambda: list(tensors))
        if uses_pairs(tensors[0]):
            return self._pairwise.all_reduce(tensors)
        return backend.all_reduce(tensors, self._native())

    def sum_of(self, tensor: Tensor) -> Pending:
        """As `all_reduce`, for one tensor that must be left as it was."""
        if self.size == 2 and uses_pairs(tensor):
            # Each of two members adds into the buffer that it received, so its own tensor is only read.
            return self.all_reduce([tensor])
        return self.all_reduce([pool.copy(tensor)])

    def maximum(self, tensor: Tensor) -> Tensor:
        """The largest of each element of a small CPU tensor, over the members. It never waits for a device."""
        if self.size == 1:
            return tensor
        return self._pairwise.recursive_doubling(tensor, torch.maximum)

    def differs(self, numbers: Tensor) -> Tensor:
        """Which elements of a small CPU tensor of integers are not the same on all members."""
        # Inverting the bits reverses the order, so one maximum finds the minimum too.
        highest, inverted_lowest = self.maximum(torch.stack([numbers, ~numbers]))
        return highest != ~inverted_lowest

    def all_gather(self, parts: Sequence[Tensor], splits: Sequence[Split]) -> Pending:
        """Each whole tensor, from the members' parts of it."""
        if uses_pairs(parts[0]):
            return self._pairwise.all_gather(parts, splits)
        return backend.all_gather(parts, splits, self.size, self._native())

    def reduce_scatter(self, wholes: Sequence[Tensor], splits: Sequence[Split]) -> Pending:
        """This member's part of each tensor's sum over the members, in new memory."""
        if uses_pairs(wholes[0]):
            return self._pairwise.reduce_scatter(wholes, splits)
        return backend.reduce_scatter(wholes, splits, self.size, self.index, self._native())

    def all_to_all(self, part: Tensor, joined: Split, cut: Split) -> Pending:
        """Turn a part under the split ``joined`` into a part under the split ``cut``, which is of another dim."""
        if uses_pairs(part):
            return self._pairwise.all_to_all(part, joined, cut)
        return backend.all_to_all(part, joined, cut, self.index, self._native())

    def exchange_rows(self, rows: Tensor, to_each: Sequence[int], from_each: Sequence[int]) -> Tensor:
        """An all-to-all of runs of dim 0, of these lengths. What arrives lies in the order of its senders."""
        rows = rows.contiguous()
        received = pool.empty((sum(from_each), *rows.shape[1:]), rows)
        if uses_pairs(rows):
            return self._pairwise.exchange_rows(rows.split(list(to_each)), received.split(list(from_each)), received)
        return backend.exchange_rows(rows, to_each, received, from_each, self._native())

    def stack(self, tensor: Tensor) -> Tensor:
        """Every member's tensor, as [members, *tensor.shape]."""
        if self.size == 1:
            return tensor[None]
        return self.all_gather([tensor[None]], [self._one_row_each]).wait()[0]

    def broadcast(self, tensor: Tensor, member: int) -> Tensor:
        """Overwrite ``tensor`` with one member's, and return it."""
        if self.size == 1:
            return tensor
        if not uses_pairs(tensor):
            return backend.broadcast(tensor, self.ranks[member], self._native())
        if self.size > 2 and self.size == world_size():
            # gloo's own broadcast is a tree, which spares the sender a message to each rank. It needs a process
            # group, and CPU tensors have only that of all ranks.
            return backend.broadcast(tensor, self.ranks[member], groups.host_group())
        return self._pairwise.broadcast(tensor, member)

    @functools.cached_property
    def _one_row_each(self) -> Split:
        return Split(0, tuple(((member, 1),) for member in range(self.size)))

    def _native(self) -> Any:
        """The backend's process group for these ranks. The first call makes all of the mesh's, which is collective."""
        if groups.process_group(self.ranks) is None:
            assert self._mesh is not None, "a group that is not on a mesh needs make_groups first"
            groups.connect(self._mesh)
        return groups.process_group(self.ranks)


@functools.cache
def _group_over(mesh: Mesh, axes: tuple[int, ...], rank: int) -> Group:
    """Cached, because listing a group's members takes longer the more there are."""
    return Group(mesh.peers(axes, rank), mesh)
