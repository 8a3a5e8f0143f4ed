"""A parameter that knows its layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from colo import compat
from colo.comm import groups
from colo.comm.mesh import Mesh
from colo.tensor.conversion import Conversion, gather_full
from colo.tensor.spec import REPLICATED, Shard, ShardingSpec

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class ColoParameter(nn.Parameter):
    """This rank's shard of a weight.

    ``shared_by`` has the dotted names under which modules hold it: several for a tied weight. It is an ordinary
    parameter until `use_hooks` is active, and operators on it always give plain tensors.
    """

    spec: ShardingSpec
    full_shape: torch.Size
    shared_by: tuple[str, ...]

    def __new__(
        cls,
        local: Tensor,
        spec: ShardingSpec,
        full_shape: Sequence[int],
        requires_grad: bool = True,
        shared_by: Sequence[str] = (),
    ) -> ColoParameter:
        self = Tensor._make_subclass(cls, local.detach(), requires_grad)
        self.spec, self.full_shape, self.shared_by = spec, torch.Size(full_shape), tuple(shared_by)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def from_tensor(
        cls, full: Tensor, spec: ShardingSpec | None = None, requires_grad: bool = True, shared_by: Sequence[str] = ()
    ) -> ColoParameter:
        """Keep a copy of this rank's share of ``full``, which every rank must pass alike."""
        spec = spec or ShardingSpec.split(Mesh((1,)))
        if any(isinstance(at, Shard) and at.dim >= full.ndim for at in spec.placements):
            raise ValueError(f"{spec} splits a dim that a tensor of shape {tuple(full.shape)} does not have")
        local = spec.shard(full.detach()).clone(memory_format=torch.contiguous_format)
        return cls(local, spec, full.shape, requires_grad, shared_by)

    @property
    def local(self) -> Tensor:
        """The shard as a plain tensor that shares its memory, unseen by hooks and autograd."""
        with compat.subclasses_disabled():
            return self.detach()

    def full_tensor(self) -> Tensor:
        """Collective: the whole weight."""
        return gather_full(self.local, self.spec, self.full_shape)

    def to_dtensor(self) -> DTensor:
        """A DTensor that shares this shard's memory. The first call for a mesh is collective."""
        from torch.distributed import tensor as dtensor

        if any(isinstance(at, Shard) and at.sections for at in self.spec.placements):
            raise ValueError(f"DTensor cannot describe the sections of {self.spec}; redistribute it first")
        placements = [dtensor.Replicate() if at is REPLICATED else dtensor.Shard(at.dim) for at in self.spec.placements]  # type: ignore[union-attr]
        mesh = groups.device_mesh(self.spec.mesh.shape, self.local.device.type)
        stride = torch.empty(self.full_shape, device="meta").stride()
        return dtensor.DTensor.from_local(self.local, mesh, placements, shape=self.full_shape, stride=stride)

    def redistribute(self, spec: ShardingSpec) -> ColoParameter:
        """Collective: a new parameter with the same value under another spec."""
        local = Conversion(self.spec, spec, self.full_shape)(self.local).clone(memory_format=torch.contiguous_format)
        return ColoParameter(local, spec, *self._arguments()[2:])

    def _arguments(self) -> tuple[Any, ...]:
        with compat.subclasses_disabled():
            return self.local, self.spec, tuple(self.full_shape), self.requires_grad, self.shared_by

    def __reduce_ex__(self, protocol: Any) -> Any:
        return ColoParameter, self._arguments()

    def __deepcopy__(self, memo: dict[int, Any]) -> ColoParameter:
        if id(self) not in memo:
            memo[id(self)] = ColoParameter(self.local.clone(), *self._arguments()[1:])
        return memo[id(self)]

    def __repr__(self) -> str:  # type: ignore[override]
        local, spec, shape, trainable, names = self._arguments()
        facts = [*([" = ".join(names)] if names else []), f"shape={shape}", f"local={tuple(local.shape)}", repr(spec)]
        return f"ColoParameter({', '.join(facts)}, {local.dtype}, {local.device}{'' if trainable else ', frozen'})"
