"""Which part of the state each rank writes.

Ranks that hold the same elements are replicas. They lay their common tensors end to end and cut that line into equal
stretches, one for each. So each writes the same number of bytes, and however many replicas there are, cutting adds
only one piece for each to the checkpoint's metadata. Every rank works out its own part, and sends no message.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from colo.comm.mesh import world_rank
from colo.tensor import LocalShard, Mesh


@dataclass(frozen=True)
class ShardBox:
    """A rectangular block of the tensor `key`. `offsets` and `slices` have one entry for each dim."""

    key: str
    offsets: tuple[int, ...]  # where it starts in the whole tensor
    slices: tuple[slice, ...]  # where it lies in this rank's shard

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(each.stop - each.start for each in self.slices)

    def narrow(self, dim: int, start: int, stop: int) -> ShardBox:
        """The part from `start` to `stop` along `dim`, counted from the box's own corner."""
        offsets = list(self.offsets)
        offsets[dim] += start
        slices = list(self.slices)
        slices[dim] = slice(slices[dim].start + start, slices[dim].start + stop)
        return ShardBox(self.key, tuple(offsets), tuple(slices))


def boxes_to_write(shards: Mapping[str, LocalShard]) -> Iterator[ShardBox]:
    """This rank's part. Over all ranks of a mesh, every element is in exactly one box."""
    # The boxes that this rank has in common with its replicas along each set of axes.
    common: dict[tuple[Mesh, tuple[int, ...]], list[ShardBox]] = defaultdict(list)
    for key, shard in sorted(shards.items()):
        mesh = shard.spec.mesh
        replicated_axes = tuple(axis for axis in mesh.active_axes if axis not in shard.spec.split_axes)
        if not shard.shape:
            # A step count. A rank whose share of the weight is empty need not have one, so it stays out of the line.
            if shard.primary:
                yield ShardBox(key, (), ())
        elif math.prod(shard.shape) > 0:
            for offsets, slices in shard.boxes:
                common[mesh, replicated_axes].append(ShardBox(key, offsets, slices))

    for (mesh, replicated_axes), boxes in common.items():
        replicas = mesh.peers(replicated_axes)
        box_bytes = [math.prod(box.sizes) * shards[box.key].dtype.itemsize for box in boxes]
        yield from _stretch(boxes, box_bytes, replicas.index(world_rank()), len(replicas))


def _stretch(boxes: list[ShardBox], box_bytes: list[int], index: int, count: int) -> Iterator[ShardBox]:
    """Stretch `index` of `count` along the line of boxes. A box that crosses one of its ends is cut there."""
    # `begin`, `end` and `position` count bytes along the line. `start` and `stop` count indices of one box.
    begin = sum(box_bytes) * index // count
    end = sum(box_bytes) * (index + 1) // count
    position = 0
    for box, size in zip(boxes, box_bytes, strict=True):
        length = max(box.sizes)  # the longest dim allows the finest cut
        # Neighbours round their common boundary alike, so no index is left out or written twice.
        start = max((begin - position) * length // size, 0)
        stop = min((end - position) * length // size, length)
        if start < stop:
            yield box.narrow(box.sizes.index(length), start, stop)
        position += size
