"""The module that holds a derived weight's parts, and the view of it that the engine works with."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from colo.reparam.weights import find_weights, join
from colo.tensor import rebuildable


class Derivation(Protocol):
    """What `Parts` needs of a `Reparameterization`, whose docstrings describe these members."""

    buffers: ClassVar[tuple[str, ...]]
    _freezes_the_rest: ClassVar[bool]

    def make(self, weight: Tensor, generator: torch.Generator) -> dict[str, Tensor]: ...

    def compute(self, parts: Mapping[str, Tensor]) -> Tensor: ...

    def advance(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]: ...

    def _trains(self, part: str, weight: nn.Parameter) -> bool: ...


def make_parts(kind: Derivation, name: str, weight: Tensor, seed: int) -> dict[str, Tensor]:
    """The starting values of the parts of the weight called `name`.

    The generator is seeded by that name, so that neither the order of the weights nor the rank that makes them matters.
    """
    digest = hashlib.sha256(f"reparam {seed} {name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
    with torch.no_grad():
        return kind.make(weight.detach(), generator)


_adapters_off: list[bool] = []  # not empty inside `without_adapters`


@contextmanager
def without_adapters() -> Iterator[None]:
    """For a while, each weight under LoRA is its base, so that the model is the one that training started from."""
    _adapters_off.append(True)
    try:
        yield
    finally:
        _adapters_off.pop()


class Parts(nn.Module):
    """The tensors that one weight is derived from. Calling it gives the weight.

    All the modules that share the weight share this one module. Pickled models refer to the class by this import path
    and to its attributes by name, so neither may change.
    """

    def __init__(self, kind: Derivation, name: str, weight: nn.Parameter, seed: int) -> None:
        super().__init__()
        parts = make_parts(kind, name, weight, seed)
        self._kind = kind
        self._name = name  # of the weight
        self._seed = seed
        self._names = tuple(parts)
        self._main = _first_of_shape(parts, weight.shape)
        self._was_trainable = weight.requires_grad  # what removal restores
        for part, tensor in parts.items():
            if part in kind.buffers:
                self.register_buffer(part, tensor)
            else:
                self.register_parameter(part, nn.Parameter(tensor, kind._trains(part, weight)))

    def forward(self) -> Tensor:
        """The weight, which backward may compute again from the parts in place of keeping it."""
        parts = self._tensors()
        if _adapters_off and "base" in parts:
            return parts["base"]
        # The engine may have put wider copies in place of the parts, for forward only. They must not be kept alive.
        dtypes = {part: tensor.dtype for part, tensor in parts.items()}
        return rebuildable(self._kind.compute(parts), lambda: self._compute_again(dtypes))

    def right_inverse(self, weight: Tensor) -> tuple[()]:
        """Make the parts anew. torch calls this when a tensor is assigned to the derived weight."""
        for part, tensor in make_parts(self._kind, self._name, weight, self._seed).items():
            getattr(self, part).copy_(tensor)
        return ()

    def extra_repr(self) -> str:
        return f"{type(self._kind).__name__}: {', '.join(self._names)}"

    def _tensors(self) -> dict[str, Tensor]:
        return {part: getattr(self, part) for part in self._names}

    def _compute_again(self, dtypes: Mapping[str, torch.dtype]) -> Tensor:
        """The weight as forward had it, when the parts had these dtypes."""
        parts = self._tensors()
        for part, dtype in dtypes.items():
            if parts[part].dtype != dtype:
                parts[part] = parts[part].to(dtype)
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
    if not paths:
        return {}
    derived = {}
    for weight in find_weights(model):
        if isinstance(weight.value, Parts):
            aliases = tuple(owner.name for owner in weight.owners)
            derived[weight.name] = _describe(weight.value, paths[weight.value], aliases)
    return derived


@torch.no_grad()
def advance(model: nn.Module) -> None:
    """Update buffers such as spectral norm's vectors. Without the engine, call it after each optimizer step."""
    for module in model.modules():
        if isinstance(module, Parts) and module._kind.buffers:
            for part, value in module._kind.advance(module._tensors()).items():
                getattr(module, part).copy_(value)


def _first_of_shape(parts: Mapping[str, Tensor], shape: torch.Size) -> str | None:
    """The name of the first part that has this shape."""
    for part, tensor in parts.items():
        if tensor.shape == shape:
            return part
    return None


def _describe(parts: Parts, path: str, aliases: tuple[str, ...]) -> Derived:
    """`path` is where `parts` lies in the model, and `aliases` are the names of the weight that it derives."""
    # The closure below takes these two, and not `parts`, which would keep the model's tensors alive.
    kind = parts._kind
    name = parts._name
    return Derived(
        aliases=aliases,
        parts={part: join(path, part) for part in parts._names},
        main=parts._main,
        make=lambda weight, seed: make_parts(kind, name, weight, seed),
        compute=kind.compute,
        advance=kind.advance if kind.buffers else None,
    )
