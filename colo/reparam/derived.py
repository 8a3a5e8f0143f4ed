"""The module that holds a derived weight's parts, and the view of it that the engine works with."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from colo.reparam.weights import find_weights, join
from colo.tensor import rebuildable

if TYPE_CHECKING:
    from colo.reparam.base import Reparameterization


def make_parts(kind: "Reparameterization", name: str, weight: Tensor, seed: int) -> dict[str, Tensor]:
    # Seeded by name, so that neither the order of the weights nor the rank that makes them matters.
    digest = hashlib.sha256(f"reparam {seed} {name}".encode()).digest()
    with torch.no_grad():
        return kind.make(weight.detach(), torch.Generator().manual_seed(int.from_bytes(digest[:8], "little")))


class Parts(nn.Module):
    """The tensors that one weight is derived from. All the modules that share the weight share this one module."""

    def __init__(self, kind: "Reparameterization", name: str, weight: nn.Parameter, seed: int) -> None:
        super().__init__()
        parts = make_parts(kind, name, weight, seed)
        self._kind, self._name, self._seed = kind, name, seed
        self._names = tuple(parts)
        self._main = next((part for part, tensor in parts.items() if tensor.shape == weight.shape), None)
        self._was_trainable = weight.requires_grad
        for part, tensor in parts.items():
            if part in kind.buffers:
                self.register_buffer(part, tensor)
            else:
                self.register_parameter(part, nn.Parameter(tensor, kind._trains(part, weight)))

    def forward(self) -> Tensor:
        parts = self._tensors()
        # The engine may have put wider copies in place of the parts, for forward only. They must not be kept alive.
        dtypes = {part: tensor.dtype for part, tensor in parts.items()}
        return rebuildable(self._kind.compute(parts), lambda: self._compute_again(dtypes))

    def right_inverse(self, weight: Tensor) -> tuple[()]:
        """Called by torch when a tensor is assigned to the derived weight."""
        for part, tensor in make_parts(self._kind, self._name, weight, self._seed).items():
            getattr(self, part).copy_(tensor)
        return ()

    def extra_repr(self) -> str:
        return f"{type(self._kind).__name__}: {', '.join(self._names)}"

    def _tensors(self) -> dict[str, Tensor]:
        return {part: getattr(self, part) for part in self._names}

    def _compute_again(self, dtypes: Mapping[str, torch.dtype]) -> Tensor:
        parts = self._tensors()
        parts |= {part: parts[part].to(dtype) for part, dtype in dtypes.items() if parts[part].dtype != dtype}
        return self._kind.compute(parts)


@dataclass(frozen=True)
class Derived:
    """One derived weight, as functions of whole tensors that hold no part of the model."""

    aliases: tuple[str, ...]
    """All the weight's names, the first one first."""
    parts: dict[str, str]
    """Each part's path in `named_parameters()` or `named_buffers()`."""
    main: str | None
    """The first part that has the weight's shape, if any has."""
    make: Callable[[Tensor, int], dict[str, Tensor]]
    """(weight, seed) -> parts."""
    compute: Callable[[Mapping[str, Tensor]], Tensor]
    """parts -> weight."""
    advance: Callable[[Mapping[str, Tensor]], dict[str, Tensor]] | None
    """parts -> the buffers' values for the next step; None for a kind without buffers."""


def derived_weights(model: nn.Module) -> dict[str, Derived]:
    """Describe each derived weight, under its first name."""
    paths = {module: path for path, module in model.named_modules() if isinstance(module, Parts)}
    return {
        weight.name: _describe(weight.value, paths[weight.value], tuple(owner.name for owner in weight.owners))
        for weight in (find_weights(model) if paths else ())
        if isinstance(weight.value, Parts)
    }


@torch.no_grad()
def advance(model: nn.Module) -> None:
    """Update buffers such as spectral norm's vectors. Without the engine, call it after each optimizer step."""
    for module in model.modules():
        if isinstance(module, Parts) and module._kind.buffers:
            for part, value in module._kind.advance(module._tensors()).items():
                getattr(module, part).copy_(value)


def _describe(parts: Parts, path: str, aliases: tuple[str, ...]) -> Derived:
    kind, name = parts._kind, parts._name
    return Derived(
        aliases=aliases,
        parts={part: join(path, part) for part in parts._names},
        main=parts._main,
        make=lambda weight, seed: make_parts(kind, name, weight, seed),
        compute=kind.compute,
        advance=kind.advance if kind.buffers else None,
    )
