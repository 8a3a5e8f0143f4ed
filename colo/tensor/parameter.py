"""A parameter that knows its layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from colo import compat
from colo.comm import groups
from colo.comm.mesh import Mesh
from colo.tensor.conversion import Conversion, gather_full
from colo.tensor.spec import REPLICATED, Shard, ShardingSpec

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class _ParameterArguments(NamedTuple):
    """What `ColoParameter` takes to make a given parameter again."""

    local: Tensor
    spec: ShardingSpec
    full_shape: tuple[int, ...]
    requires_grad: bool
    shared_by: tuple[str, ...]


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
        self = compat.make_subclass(cls, local.detach(), requires_grad)
        self.spec = spec
        self.full_shape = torch.Size(full_shape)
        self.shared_by = tuple(shared_by)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """A tensor is made by ``__new__``, so nothing is left to do."""

    @classmethod
    def from_tensor(
        cls, full: Tensor, spec: ShardingSpec | None = None, requires_grad: bool = True, shared_by: Sequence[str] = ()
    ) -> ColoParameter:
        """Keep a copy of this rank's share of ``full``, which every rank must pass alike."""
        spec = spec or ShardingSpec.split(Mesh((1,)))
        for placement in spec.placements:
            if isinstance(placement, Shard) and placement.dim >= full.ndim:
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

        placements: list[dtensor.Placement] = []
        for placement in self.spec.placements:
            if placement is REPLICATED:
                placements.append(dtensor.Replicate())
            elif isinstance(placement, Shard) and not placement.sections:
                placements.append(dtensor.Shard(placement.dim))
            else:
                raise ValueError(f"DTensor cannot describe the sections of {self.spec}; redistribute it first")
        mesh = groups.device_mesh(self.spec.mesh.shape, self.local.device.type)
        stride = torch.empty(self.full_shape, device="meta").stride()
        return dtensor.DTensor.from_local(self.local, mesh, placements, shape=self.full_shape, stride=stride)

    def redistribute(self, spec: ShardingSpec) -> ColoParameter:
        """Collective: a new parameter with the same value under another spec."""
        converted = Conversion(self.spec, spec, self.full_shape)(self.local)
        # A conversion may give a view of its input.
        local = converted.clone(memory_format=torch.contiguous_format)
        return ColoParameter(*self._arguments()._replace(local=local, spec=spec))

    def _arguments(self) -> _ParameterArguments:
        with compat.subclasses_disabled():
            return _ParameterArguments(
                self.local, self.spec, tuple(self.full_shape), self.requires_grad, self.shared_by
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A plain tuple, so that a pickle names no private class.
        return ColoParameter, tuple(self._arguments())

    def __deepcopy__(self, memo: dict[int, Any]) -> ColoParameter:
        if id(self) not in memo:
            memo[id(self)] = ColoParameter(*self._arguments()._replace(local=self.local.clone()))
        return memo[id(self)]

    def __repr__(self) -> str:  # type: ignore[override]
        local, spec, full_shape, requires_grad, shared_by = self._arguments()
        facts = []
        if shared_by:
            facts.append(" = ".join(shared_by))
        facts += [f"shape={full_shape}", f"local={tuple(local.shape)}", repr(spec), str(local.dtype), str(local.device)]
        if not requires_grad:
            facts.append("frozen")
        return f"ColoParameter({', '.join(facts)})"
