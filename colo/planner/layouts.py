"""How one weight is stored and used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from colo.comm.mesh import Mesh
from colo.tensor.spec import PARTIAL_GRAD, REPLICATED, Layout, Shard, describe, value_layout


@dataclass(frozen=True)
class WeightLayout:
    """Operators see the weight as ``used``. At rest it is split further along ``dim``, over ``gathered_axes``.

    Those axes are among the ones where its gradient is partial. A ``kept`` weight is gathered once a step and not for
    each use, which shares out the optimizer's work and state for the traffic of plain data parallelism.
    """

    used: Layout
    gathered_axes: tuple[int, ...] = ()
    dim: int = 0
    kept: bool = False

    @classmethod
    def data_parallel(cls, mesh: Mesh, shape: Sequence[int] = (), split_axes: Sequence[int] = ()) -> WeightLayout:
        used = tuple(PARTIAL_GRAD if size > 1 else REPLICATED for size in mesh.shape)
        if not split_axes or max(shape, default=0) < 2:
            return cls(used)
        return cls(used, tuple(split_axes), 0 if shape[0] >= mesh.size else shape.index(max(shape)))

    @property
    def stored(self) -> Layout:
        return tuple(Shard(self.dim) if a in self.gathered_axes else at for a, at in enumerate(value_layout(self.used)))

    def averaged_axes(self, mesh: Mesh) -> tuple[int, ...]:
        """The axes along which every rank computes the whole gradient.

        Their results agree only to rounding, since a GPU's kernels add in no fixed order. Replicas that were updated
        by their own would drift apart, so the gradient is averaged.
        """
        return tuple(a for a in mesh.active_axes if self.used[a] is REPLICATED and a not in self.gathered_axes)

    def all_reduced_axes(self, mesh: Mesh) -> tuple[int, ...]:
        """The axes along which the stored shard has replicas. Over ``gathered_axes`` it is reduce-scattered instead."""
        return tuple(a for a in mesh.active_axes if not isinstance(self.stored[a], Shard))

    @property
    def streams(self) -> bool:
        """Whether it is gathered for each use and its gradient reduced after each."""
        return bool(self.gathered_axes) and not self.kept

    def __str__(self) -> str:
        rest = f", stored {describe(self.stored)}{' and gathered once' if self.kept else ''}"
        return describe(self.used) + (rest if self.gathered_axes else "")
