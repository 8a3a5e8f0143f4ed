"""Weights derived from other parameters: weight norm, spectral norm, LoRA, and kinds of your own.

A reparameterization replaces a weight with the tensors that it is computed from, its *parts*. Start with `base`, which
applies one to a model, and then read `derived`, the module that holds the parts. `norms` and `lora` are the built-in
kinds. `weights` finds the targets, `owners` edits the modules that hold them, and `adapter` writes PEFT's files.
"""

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
