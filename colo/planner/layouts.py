"""How one weight is stored and used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from colo.comm.mesh import Mesh
from colo.tensor.spec import PARTIAL_GRAD, REPLICATED, Layout, Shard, axes_of, describe, value_layout


@dataclass(frozen=True)
class WeightLayout:
    """The layout in which operators use a weight, and how it is sharded further in storage.

    The usual kinds of parallelism, on a mesh of one axis:

        DDP               used=G                                 all-reduce the gradient
        ZeRO-3            used=G, gathered_axes=(0,)             all-gather and reduce-scatter for each use
        ZeRO-1            used=G, gathered_axes=(0,), kept=True  the same once a step, which is DDP's traffic
        tensor parallel   used=S0 or S1                          no collective on the weight
    """

    used: Layout
    gathered_axes: tuple[int, ...] = ()  # the axes that shard it in storage only. A trained weight is G on them
    dim: int = 0  # the dim that those axes split
    kept: bool = False  # whether the gathered weight is kept for the whole step

    @classmethod
    def data_parallel(cls, mesh: Mesh, shape: Sequence[int] = (), split_axes: Sequence[int] = ()) -> WeightLayout:
        """The layout for ranks that each use the whole weight on their own rows, and store it over ``split_axes``."""
        used = tuple(PARTIAL_GRAD if ranks > 1 else REPLICATED for ranks in mesh.shape)
        if not split_axes or max(shape, default=0) < 2:
            return cls(used)
        # Shards of dim 0 are contiguous, so it is split unless that would leave ranks with nothing.
        dim = 0 if shape[0] >= mesh.size else shape.index(max(shape))
        return cls(used, tuple(split_axes), dim)

    @property
    def stored(self) -> Layout:
        """The layout of the weight between uses, and of its reduced gradient and optimizer state."""
        placements = []
        for axis, placement in enumerate(value_layout(self.used)):
            placements.append(Shard(self.dim) if axis in self.gathered_axes else placement)
        return tuple(placements)

    @property
    def streams(self) -> bool:
        """Whether it is gathered for each use, and its gradient reduced after each."""
        return bool(self.gathered_axes) and not self.kept

    @property
    def gathers_finest_cut(self) -> bool:
        """Whether storage makes the finest cuts of its dim, which a valid layout must: a gather undoes only those.

        Where several axes split one dim, the later axis makes the finer cut.
        """
        return not self.gathered_axes or all(axis < self.gathered_axes[0] for axis in axes_of(self.used, self.dim))

    def averaged_axes(self, mesh: Mesh) -> tuple[int, ...]:
        """The axes along which every rank computes the whole gradient.

        Their results agree only to rounding, since a GPU's kernels add in no fixed order. Replicas that were updated
        by their own would drift apart, so the gradient is averaged.
        """
        return tuple(
            axis for axis in mesh.active_axes if self.used[axis] is REPLICATED and axis not in self.gathered_axes
        )

    def all_reduced_axes(self, mesh: Mesh) -> tuple[int, ...]:
        """The axes along which the stored shard has replicas. Over ``gathered_axes`` it is reduce-scattered instead."""
        stored = self.stored
        return tuple(axis for axis in mesh.active_axes if not isinstance(stored[axis], Shard))

    def __str__(self) -> str:
        text = describe(self.used)
        if self.gathered_axes:
            text += f", stored {describe(self.stored)}"
            if self.kept:
                text += " and gathered once"
        return text
