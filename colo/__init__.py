"""colo: train any PyTorch model on any mesh, and get the numbers that one device would get."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from colo.engine import Engine, prepare
    from colo.errors import ColoError
    from colo.planner import OperatorHandler
    from colo.reparam import Reparameterization
    from colo.setup import Setup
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


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and the data readers do not wait for torch."""
    if name in __all__:
        for module in ("errors", "tensor", "reparam", "planner", "setup", "engine"):
            if hasattr(found := importlib.import_module(f"colo.{module}"), name):
                return getattr(found, name)
    raise AttributeError(f"module 'colo' has no attribute {name!r}")
