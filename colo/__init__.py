"""colo: train any PyTorch model on any mesh, and get the numbers that one device would get."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from colo import released

if TYPE_CHECKING:
    from colo.engine import Engine, Setup, prepare
    from colo.errors import ColoError
    from colo.planner import OperatorHandler
    from colo.reparam import Reparameterization
    from colo.tensor import ColoParameter, Mesh, OpHook, ShardingSpec, use_hooks

__all__ = [
    "ColoError",
    "ColoParameter",
    "Engine",
    "Mesh",
    "OpHook",
    "OperatorHandler",
    "Reparameterization",
    "Setup",
    "ShardingSpec",
    "prepare",
    "use_hooks",
]

released.install()

# From the lightest to the heaviest, so that asking for ColoError imports no torch.
_HOMES = ("errors", "tensor", "reparam", "planner", "engine")


def __getattr__(name: str) -> Any:
    """Imports a public name or a subpackage on first use, so that `--help` does not wait for torch."""
    if name in __all__:
        for home in _HOMES:
            members = vars(importlib.import_module(f"colo.{home}"))
            if name in members:
                return members[name]
    if name in _submodules() or f"colo.{name}" in released.MOVED:
        return importlib.import_module(f"colo.{name}")
    raise AttributeError(f"module 'colo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_submodules()})


def _submodules() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]
