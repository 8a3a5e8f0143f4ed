"""The base class of reparameterizations: applying one to a model, and removing it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from colo.errors import ColoError
from colo.reparam import owners
from colo.reparam.derived import Parts
from colo.reparam.weights import Owner, Weight, as_targets, find_weights, reach, select, why_not_a_matrix

# On a module: which of its parameters a reparameterization froze. A mark on the parameter would not survive deepcopy.
_FROZEN = "_frozen_by_reparameterization"


class Reparameterization(ABC):
    """A way to derive a weight from other tensors, its parts. A subclass writes `make` and `compute`.

    `targets` is a dotted name, a glob pattern, or a list of them; None means the whole model. Vectors, embeddings and
    frozen weights are skipped unless a target names them.
    """

    buffers: ClassVar[tuple[str, ...]] = ()
    """The parts that are state and not parameters. `advance` updates them."""

    _freezes_the_rest: ClassVar[bool] = False

    def __init__(self, targets: str | Iterable[str] | None = None) -> None:
        self.targets = as_targets(targets, "reparam.targets")
        if self.targets == ():
            raise ColoError("reparam.targets is an empty list. Name some weights, or use null for the whole model.")

    @abstractmethod
    def make(self, weight: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        """Return the parts for a whole weight, which may be on meta. Draw random numbers from the CPU `generator`."""

    @abstractmethod
    def compute(self, parts: Mapping[str, Tensor]) -> Tensor:
        """Return the weight. It is traced, so change nothing in place and branch on no tensor's value."""

    def advance(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return new values for `buffers`. Called once after each optimizer step, and never by forward."""
        return {}

    def apply(self, model: nn.Module, seed: int = 0) -> list[str]:
        """Derive the targeted weights of `model`, in place, and return their names. An error leaves it unchanged."""
        name = type(self).__name__
        weights = find_weights(model)
        spared = self._spared(model, weights)
        chosen = select(weights, self.targets, spared, self._reason_to_skip, name)
        made = []
        for weight in chosen:
            if not isinstance(weight.value, nn.Parameter) or _why_taken(weight):
                raise ColoError(
                    f"{name} cannot derive '{weight.name}', which {_why_taken(weight)}. "
                    "Remove that one first, or leave this weight out of targets."
                )
            made.append(Parts(copy.copy(self)._fitted_to(weight), weight.name, weight.value, seed))
            made[-1]._was_trainable = _is_trainable(weight)
        for weight, parts in zip(chosen, made, strict=True):
            for owner in _distinct(weight.owners):
                owners.attach(owner.module, owner.attribute, parts)
        if self._freezes_the_rest:
            derived = {weight.name for weight in chosen}
            _freeze([weight for weight in weights if weight.name not in spared | derived])
        return [weight.name for weight in chosen]

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in vars(self).items() if not key.startswith("_"))
        return f"{type(self).__name__}({settings})"

    def _fitted_to(self, weight: Weight) -> Self:
        """Adjust this copy to the layer that holds `weight`, or refuse the weight."""
        return self

    def _spared(self, model: nn.Module, weights: Sequence[Weight]) -> set[str]:
        """Return the names of the weights that go on training as they are."""
        return set()

    def _trains(self, part: str, weight: nn.Parameter) -> bool:
        return weight.requires_grad

    def _reason_to_skip(self, weight: Weight) -> str | None:
        return _why_taken(weight) or why_not_a_matrix(weight) or (None if _is_trainable(weight) else "is frozen")


def remove(model: nn.Module, name: str | None = None) -> list[str]:
    """Fold the derived weights that `name` matches, or all of them, into plain parameters, and return their names.

    When the last LoRA goes, what LoRA froze is trainable again. Build the optimizer anew afterwards.
    """
    weights = find_weights(model)
    reached = weights if name is None else [weight for weight, _ in reach(name, weights)]
    chosen = [(weight, weight.value) for weight in reached if isinstance(weight.value, Parts)]
    if name is not None and not chosen:
        derived = [weight.name for weight in weights if isinstance(weight.value, Parts)]
        raise ColoError(f"'{name}' matches none of the {len(derived)} derived weights. Name one such as {derived[:3]}.")
    for weight, parts in chosen:
        with torch.no_grad():
            plain = nn.Parameter(parts().contiguous(), parts._was_trainable)
        for owner in _distinct(weight.owners):
            owners.detach(owner.module, owner.attribute, plain)
        if parts._kind._freezes_the_rest:
            _freeze([Weight(plain, weight.owners)])
    if not any(isinstance(module, Parts) and module._kind._freezes_the_rest for module in model.modules()):
        _thaw(model)
    return [weight.name for weight, _ in chosen]


def _why_taken(weight: Weight) -> str | None:
    """The parametrization that keeps this weight from taking another, if there is one."""
    if isinstance(weight.value, Parts):
        return f"already has a {type(weight.value._kind).__name__}"
    if any(owners.has_foreign_parametrization(owner.module) for owner in weight.owners):
        return "belongs to a module that has one of torch's own parametrizations"
    return None


def _is_trainable(weight: Weight) -> bool:
    """Whether the user left this weight trainable, whatever a reparameterization has frozen since."""
    owner = weight.owners[0]
    return bool(weight.value.requires_grad) or owner.attribute in vars(owner.module).get(_FROZEN, ())


def _distinct(places: Sequence[Owner]) -> list[Owner]:
    """Drop the repeats that a module registered under two names causes."""
    return list({(id(owner.module), owner.attribute): owner for owner in places}.values())


def _freeze(weights: Sequence[Weight]) -> None:
    for weight in weights:
        if isinstance(weight.value, Parts):
            continue
        _, module, attribute = weight.owners[0]
        if isinstance(weight.value, nn.Module):
            attribute = f"parametrizations.{attribute}"
            held = dict(module.get_submodule(attribute).named_parameters(prefix=attribute))
        else:
            held = {attribute: weight.value}
        for path, parameter in held.items():
            if parameter.requires_grad:
                parameter.requires_grad_(False)
                vars(module)[_FROZEN] = (*vars(module).get(_FROZEN, ()), path)


def _thaw(model: nn.Module) -> None:
    for module in model.modules():
        if paths := vars(module).pop(_FROZEN, ()):
            for path, parameter in module.named_parameters(remove_duplicate=False):
                if path in paths:
                    parameter.requires_grad_(True)
