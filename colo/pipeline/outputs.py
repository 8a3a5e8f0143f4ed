"""Call a model for what it returns, and not for its loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from colo.errors import ColoError
from colo.pipeline import batches

_PLAIN_VALUES = (int, float, str, bytes, list, tuple, np.ndarray, np.generic)  # a leaf that is a list holds only such


def outputs_of(model: nn.Module, batch: Any) -> Any:
    """The model's result, with None for each object that could not be joined or sent, such as a key-value cache."""
    leaves, _, rebuild = batches.flatten(batches.call(model, batch))
    return rebuild([leaf if isinstance(leaf, (Tensor, *_PLAIN_VALUES)) else None for leaf in leaves])


def logits_of(model: Callable[..., Any], inputs: Mapping[str, Any]) -> Tensor:
    """[rows, positions, vocabulary]. The model may return them alone, or as `logits` in a mapping or any object."""
    output = model(**inputs)
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        raise ColoError(
            "The model's forward gave no logits, which generating, DPO and distilling need. Return a dict or an "
            "object that has `logits`, as [rows, positions, vocabulary], beside the loss."
        )
    return logits


def logits_at(model: nn.Module, batch: tuple[Mapping[str, Any], Tensor]) -> Tensor:
    """[rows, vocabulary], from the model's inputs and one position for each row."""
    inputs, positions = batch
    return logits_of(model, inputs)[torch.arange(len(positions), device=positions.device), positions]
