"""A model that another one is trained against, such as a teacher."""

from __future__ import annotations

from typing import Self

from torch import nn


class FrozenModel(nn.Module):
    """Holds ``model`` as a submodule of the one that trains, so that the two are planned and sharded together.

    It is no part of what is trained: it stays in evaluation mode, is never reparameterized, and is left out of state
    dicts, checkpoints and exports. Under a 16-bit precision it keeps only the bits that it computes with.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.requires_grad_(False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def frozen_prefixes(model: nn.Module) -> tuple[str, ...]:
    """How the paths of the tensors in a model's `FrozenModel`s start."""
    return tuple(f"{path}." for path, module in model.named_modules() if isinstance(module, FrozenModel))
