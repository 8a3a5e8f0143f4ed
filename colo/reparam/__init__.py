"""Weights derived from other parameters: weight norm, spectral norm, LoRA, and kinds of your own."""

from colo.reparam.base import Reparameterization, remove
from colo.reparam.derived import Derived, advance, derived_weights
from colo.reparam.lora import LoRA
from colo.reparam.norms import SpectralNorm, WeightNorm

__all__ = [
    "Derived",
    "LoRA",
    "Reparameterization",
    "SpectralNorm",
    "WeightNorm",
    "advance",
    "derived_weights",
    "remove",
]
