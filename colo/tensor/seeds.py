"""Random numbers that follow from the run's seed and from where they are drawn, so that no state needs saving."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*keys: object) -> int:
    """A 56-bit number that follows from the keys' reprs. Unlike ``hash``, it is the same in every process."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def reseed(device: torch.device, *keys: object) -> None:
    """Seed the generators of the CPU and of this device from the keys."""
    seed = derive(*keys)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def seed_all_generators(seed: int) -> None:
    """The global ones of torch on the CPU, NumPy and `random`. A user's code may draw from any."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def all_generators_seeded(seed: int) -> Iterator[None]:
    """As `seed_all_generators`, for a while."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            seed_all_generators(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
