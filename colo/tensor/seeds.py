"""Random numbers that follow from the run's seed and from where they are drawn, so that no state needs saving."""

from __future__ import annotations

import hashlib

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
