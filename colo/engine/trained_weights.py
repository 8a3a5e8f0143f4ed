"""Settle which weights a model has, which of them train, and what each is to the optimizer."""

from __future__ import annotations

from torch import nn

from colo.engine.setup import Setup
from colo.errors import ColoError
from colo.optim.groups import GroupedFactory, WeightFacts
from colo.optim.muon import Muon
from colo.optim.patterns import as_patterns, weights_matching
from colo.parallel.updates.hidden import weight_kinds
from colo.parallel.weights.inventory import Inventory
from colo.precision.update import OptimizerFactory
from colo.tensor.modules import tensor_at


def settle_weights(model: nn.Module, setup: Setup, trains: bool = True) -> Inventory:
    """Reparameterize and freeze the model, in place. Unless it ``trains``, all of it is frozen and in evaluation mode.

    Freezing comes second, so that a pattern can reach an adapter's factors.
    """
    if setup.reparam:
        setup.reparam.apply(model, seed=setup.seed)
    if not trains:
        return Inventory(model.requires_grad_(False).eval())

    inventory = Inventory(model)
    if not inventory.trained_shapes():
        raise ColoError("The model has no weight with requires_grad=True, so there is nothing to train.")
    if not setup.freeze:
        return inventory

    names = inventory.names()
    frozen = []
    for pattern in as_patterns("train.freeze", setup.freeze):
        frozen += weights_matching("train.freeze", pattern, names)
    if set(frozen) >= inventory.trained_shapes().keys():
        raise ColoError(
            f"train.freeze=[{','.join(setup.freeze)}] freezes every weight that would train. "
            "Narrow its patterns, or use mode=eval to evaluate the model."
        )
    for name in frozen:
        tensor_at(model, inventory.weights[name].paths[0]).requires_grad_(False)
    return Inventory(model)


def fit_optimizer(optimizer: OptimizerFactory, model: nn.Module, inventory: Inventory) -> OptimizerFactory:
    """A factory that forms its groups from this whole model, whichever of the weights it is then given.

    A function of the user's own is returned as it is, and so is a subclass with a `__call__` of its own.
    """
    if not isinstance(optimizer, GroupedFactory):
        return optimizer
    if type(optimizer).__call__ not in (GroupedFactory.__call__, Muon.__call__):
        return optimizer
    kinds = weight_kinds(model, inventory)
    facts = {}
    for name, names in inventory.names().items():
        entry = inventory.weights[name]
        facts[name] = WeightFacts(names, entry.shape, entry.trainable, kinds[name])
    return optimizer._fitted_to(facts)
