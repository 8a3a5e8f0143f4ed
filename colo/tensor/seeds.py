"""Random numbers that follow from the run's seed and from where they are drawn, so that no state needs saving."""

from __future__ import annotations

import hashlib

import torch


def derive(*keys: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest(), "little")


def reseed(device: torch.device, *keys: object) -> None:
    seed = derive(*keys)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
