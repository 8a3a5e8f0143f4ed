"""Which part of the state each rank writes.

Ranks that hold the same elements are replicas. They lay their common tensors end to end and cut that line into equal
stretches, one for each. So each writes the same number of bytes, and however many replicas there are, cutting adds
only one piece for each to the checkpoint's metadata. Every rank works out its own part, and sends no message.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from colo.comm.mesh import world_rank
from colo.tensor import LocalShard, Mesh


@dataclass(frozen=True)
class Box:
    """A block of a tensor: where it starts in the whole, and where it lies in this rank's shard."""

    key: str
    offsets: tuple[int, ...]
    slices: tuple[slice, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(each.stop - each.start for each in self.slices)

    def narrow(self, dim: int, start: int, stop: int) -> Box:
        offsets, slices = list(self.offsets), list(self.slices)
        offsets[dim] += start
        slices[dim] = slice(slices[dim].start + start, slices[dim].start + stop)
        return replace(self, offsets=tuple(offsets), slices=tuple(slices))


def boxes_to_write(shards: Mapping[str, LocalShard]) -> Iterator[Box]:
    """This rank's part. Over all ranks of a mesh, every element is in exactly one box."""
    # The boxes that this rank has in common with its replicas along each set of axes.
    common: dict[tuple[Mesh, tuple[int, ...]], list[Box]] = {}
    for key, shard in sorted(shards.items()):
        mesh = shard.spec.mesh
        axes = tuple(axis for axis in mesh.active_axes if axis not in shard.spec.split_axes)
        if not shard.shape:
            # A step count. A rank whose share of the weight is empty need not have one, so it stays out of the line.
            if shard.primary:
                yield Box(key, (), ())
        elif math.prod(shard.shape):
            common.setdefault((mesh, axes), []).extend(Box(key, *box) for box in shard.boxes)
    for (mesh, axes), boxes in common.items():
        replicas = mesh.peers(axes)
        sizes = [math.prod(box.sizes) * shards[box.key].dtype.itemsize for box in boxes]
        yield from _stretch(boxes, sizes, replicas.index(world_rank()), len(replicas))


def _stretch(boxes: list[Box], sizes: list[int], index: int, count: int) -> Iterator[Box]:
    """Stretch `index` of `count` along the line of boxes, whose `sizes` are in bytes."""
    begin, end = sum(sizes) * index // count, sum(sizes) * (index + 1) // count
    position = 0
    for box, size in zip(boxes, sizes, strict=True):
        length = max(box.sizes)  # the longest dim allows the finest cut
        # Neighbours round their common boundary alike, so no index is left out or written twice.
        start = max((begin - position) * length // size, 0)
        stop = min((end - position) * length // size, length)
        if start < stop:
            yield box.narrow(box.sizes.index(length), start, stop)
        position += size
