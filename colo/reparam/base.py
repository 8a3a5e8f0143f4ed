"""The base class of reparameterizations: applying one to a model, and removing it.

Applying one finds the targeted weights, makes a `Parts` module for each, and turns the weight's attribute into a
property that calls that module. A tied weight gets one `Parts`, which all its owners share, so it stays tied.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from colo.errors import ColoError
from colo.reparam import owners
from colo.reparam.derived import Parts
from colo.reparam.weights import OwnedWeight, Owner, as_targets, find_weights, reach, select, why_not_a_matrix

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
    """Whether the weights that are neither derived nor spared stop training, as under LoRA."""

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
        weights = find_weights(model)
        spared = self._spared(model, weights)
        chosen = select(weights, self.targets, spared, self._reason_to_skip, type(self).__name__)

        # Whatever can fail comes before the first change to the model.
        made = [self._parts_for(weight, seed) for weight in chosen]
        for weight, parts in zip(chosen, made, strict=True):
            for owner in _distinct(weight.owners):
                owners.attach(owner.module, owner.attribute, parts)

        derived_names = [weight.name for weight in chosen]
        if self._freezes_the_rest:
            still_training = spared | set(derived_names)
            for weight in weights:
                if weight.name not in still_training:
                    _freeze(weight)
        return derived_names

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in vars(self).items() if not key.startswith("_"))
        return f"{type(self).__name__}({settings})"

    def _parts_for(self, weight: OwnedWeight, seed: int) -> Parts:
        """The module that will stand in for `weight`. It has its own copy of this object, fitted to that weight."""
        if not isinstance(weight.value, nn.Parameter) or _why_taken(weight):
            raise ColoError(
                f"{type(self).__name__} cannot derive '{weight.name}', which {_why_taken(weight)}. "
                "Remove that one first, or leave this weight out of targets."
            )
        parts = Parts(copy.copy(self)._fitted_to(weight), weight.name, weight.value, seed)
        parts._was_trainable = _is_trainable(weight)
        return parts

    def _fitted_to(self, weight: OwnedWeight) -> Self:
        """Adjust this copy to the layer that holds `weight`, or refuse the weight."""
        return self

    def _spared(self, model: nn.Module, weights: Sequence[OwnedWeight]) -> set[str]:
        """Return the names of the weights that go on training as they are."""
        return set()

    def _trains(self, part: str, weight: nn.Parameter) -> bool:
        """Whether this part of `weight` gets a gradient."""
        return weight.requires_grad

    def _reason_to_skip(self, weight: OwnedWeight) -> str | None:
        """Why a pattern that only sweeps this weight up leaves it alone, as the end of a sentence about it."""
        if reason := _why_taken(weight) or why_not_a_matrix(weight):
            return reason
        if not _is_trainable(weight):
            return "is frozen"
        return None


def remove(model: nn.Module, name: str | None = None) -> list[str]:
    """Fold the derived weights that `name` matches, or all of them, into plain parameters, and return their names.

    When the last LoRA goes, what LoRA froze is trainable again. Build the optimizer anew afterwards.
    """
    removed = []
    for weight in _derived_matching(model, name):
        parts = weight.value
        assert isinstance(parts, Parts)
        with torch.no_grad():
            plain = nn.Parameter(parts().contiguous(), parts._was_trainable)
        for owner in _distinct(weight.owners):
            owners.detach(owner.module, owner.attribute, plain)
        if parts._kind._freezes_the_rest:
            # It now belongs to the rest, for as long as another LoRA remains.
            _freeze(OwnedWeight(plain, weight.owners))
        removed.append(weight.name)

    still_freezing = any(isinstance(module, Parts) and module._kind._freezes_the_rest for module in model.modules())
    if not still_freezing:
        _thaw(model)
    return removed


def _derived_matching(model: nn.Module, name: str | None) -> list[OwnedWeight]:
    """The derived weights at or under `name`, which must match at least one. None gives all that there are."""
    weights = find_weights(model)
    derived = [weight for weight in weights if isinstance(weight.value, Parts)]
    if name is None:
        return derived
    chosen = [match.weight for match in reach(name, weights) if isinstance(match.weight.value, Parts)]
    if not chosen:
        examples = [weight.name for weight in derived[:3]]
        raise ColoError(f"'{name}' matches none of the {len(derived)} derived weights. Name one such as {examples}.")
    return chosen


def _why_taken(weight: OwnedWeight) -> str | None:
    """The parametrization that keeps this weight from taking another, if there is one."""
    if isinstance(weight.value, Parts):
        return f"already has a {type(weight.value._kind).__name__}"
    if any(owners.has_foreign_parametrization(owner.module) for owner in weight.owners):
        return "belongs to a module that has one of torch's own parametrizations"
    return None


def _is_trainable(weight: OwnedWeight) -> bool:
    """Whether the user left this weight trainable, whatever a reparameterization has frozen since."""
    owner = weight.owners[0]
    return bool(weight.value.requires_grad) or owner.attribute in vars(owner.module).get(_FROZEN, ())


def _distinct(places: Sequence[Owner]) -> list[Owner]:
    """Drop the repeats that a module registered under two names causes."""
    return list({(id(owner.module), owner.attribute): owner for owner in places}.values())


def _freeze(weight: OwnedWeight) -> None:
    """Stop a weight from training, and note that on its first owner so that `_thaw` can undo it."""
    if isinstance(weight.value, Parts):
        return  # an earlier reparameterization's parts go on training
    owner = weight.owners[0]
    if isinstance(weight.value, nn.Module):
        # One of torch's own parametrizations, which keeps its parameters in a submodule.
        prefix = f"parametrizations.{owner.attribute}"
        parameters = dict(owner.module.get_submodule(prefix).named_parameters(prefix=prefix))
    else:
        parameters = {owner.attribute: weight.value}
    for path, parameter in parameters.items():
        if parameter.requires_grad:
            parameter.requires_grad_(False)
            vars(owner.module)[_FROZEN] = (*vars(owner.module).get(_FROZEN, ()), path)


def _thaw(model: nn.Module) -> None:
    """Make trainable again what `_freeze` froze, and nothing that the user froze."""
    for module in model.modules():
        frozen_paths = vars(module).pop(_FROZEN, ())
        if not frozen_paths:
            continue
        for path, parameter in module.named_parameters(remove_duplicate=False):
            if path in frozen_paths:
                parameter.requires_grad_(True)
