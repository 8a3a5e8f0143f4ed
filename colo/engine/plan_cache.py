"""Remember captures and plans between runs, so that a command that is run again starts sooner.

A key must stand for all that the result depends on. Nobody can tell that of a user's own code, so only the trainer
gives keys, and only for jobs that run none.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from colo.engine.setup import Setup
from colo.engine.tracing import batch_signature
from colo.host.paths import cache_dir
from colo.parallel.weights.inventory import Inventory
from colo.pipeline import batches

T = TypeVar("T")

_MOST_FILES = 100


def key_of(identity: str | None, *facts: Any) -> str | None:
    """None, which turns the cache off, if the identity is."""
    if identity is None:
        return None
    return hashlib.sha256(repr((identity, facts, _versions())).encode()).hexdigest()[:32]


def model_key_of(identity: str | None, inventory: Inventory, setup: Setup) -> str | None:
    """What all captures of one job have in common."""
    return key_of(identity, inventory.weights, setup.precision)


def traced_on(model: nn.Module, batch: Any, with_shapes: bool = True) -> tuple[Any, ...]:
    """What differs between them. Without the shapes, check that a graph which is found holds for the batch."""
    shapes = [tuple(tensor.shape) for tensor in batches.tensors_in(batch)] if with_shapes else None
    return [module.training for module in model.modules()], batch_signature(batch), shapes


def remembered(key: str | None, make: Callable[[], T]) -> T:
    """What ``make()`` gave for this key before, or gives now. A cache that cannot be read or written is no fault."""
    if key is None:
        return make()
    path = cache_dir() / "plans" / f"{key}.pickle"
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
        return pickle.loads(path.read_bytes())
    result = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(result))
        partial.replace(path)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MOST_FILES]:
            old.unlink()
    return result


@functools.cache
def _versions() -> tuple[Any, ...]:
    """colo's source counts file by file, since a checkout changes while its version stays."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    source = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return sys.version, metadata.version("torch"), metadata.version("transformers"), source
