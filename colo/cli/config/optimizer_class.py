"""`optim._target_=<an optimizer class>`, such as `torch.optim.RMSprop`.

Any other section's target is called at once. An optimizer class needs the weights first, so it becomes a factory.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig

from colo.cli.config.schema import ConfigKey, Schema, locate
from colo.optim import SGD, AdamW, Muon
from colo.optim.stock import OptimizerClass

_KEYS_OF_FACTORY = ("decay_vectors", "groups")  # colo's own keys, which the class does not get


def optimizer_class(values: Mapping[str, Any]) -> type[torch.optim.Optimizer] | None:
    """The class that the `optim` section names. None for a factory, which a partial call of a class is too."""
    target = locate(values["_target_"], "optim")
    if isinstance(target, type) and issubclass(target, torch.optim.Optimizer) and not values.get("_partial_"):
        return target
    return None


def check_optimizer_class(kind: type[torch.optim.Optimizer], values: Mapping[str, Any]) -> dict[str, Any]:
    """The section, checked against the class's arguments after the first."""
    of_class = Schema.of(kind)
    keys = dict(list(of_class.keys.items())[1:])
    for name in _KEYS_OF_FACTORY:
        keys[name] = Schema.of(OptimizerClass).keys[name]

    typed = _typed_keys()
    own = {}
    for name, value in values.items():
        # The section also has the keys of the option that it replaces, which is `optim=adamw` unless another is
        # chosen. A file that names the class may have set the same values on purpose, so there the class gets them.
        is_inherited = name not in typed and _is_default_of_colo(name, value)
        if not is_inherited or (name in keys and "_target_" not in typed):
            own[name] = value
    return Schema(keys, of_class.takes_other_keys).check(own, prefix="optim.")


def factory_for(kind: type[torch.optim.Optimizer], arguments: dict[str, Any]) -> OptimizerClass:
    of_factory = {name: arguments.pop(name) for name in _KEYS_OF_FACTORY if name in arguments}
    return OptimizerClass(kind, arguments, **of_factory)


def _typed_keys() -> set[str]:
    """The keys under `optim` that the command line sets."""
    if not HydraConfig.initialized():
        return set()
    keys = set()
    for override in HydraConfig.get().overrides.task:
        section, _, key = override.lstrip("+").partition("=")[0].partition(".")
        if section == "optim":
            keys.add(key.partition(".")[0])
    return keys


def _is_default_of_colo(name: str, value: Any) -> bool:
    for factory in (AdamW, SGD, Muon):
        default = dataclasses.asdict(factory()).get(name, ConfigKey())
        if value == (list(default) if isinstance(default, tuple) else default):
            return True
    return False
