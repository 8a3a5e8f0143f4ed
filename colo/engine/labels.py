"""A batch's labels, as the start-up check uses them: to find two pieces that differ, or to make two that do."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from colo.pipeline import batches
from colo.pipeline.micro_batches import WholeBatch


def mean_labels(batch: WholeBatch) -> np.ndarray:
    """A number for each row."""
    leaves, _, _ = batches.flatten(batch.batch)
    found = _find_labels(batch)
    if found is None:
        return np.zeros(len(batch.counts))
    index, row_dim = found
    labels = leaves[index].movedim(row_dim, 0)
    return labels.reshape(len(labels), -1).double().mean(1).cpu().numpy()


def relabelled(batch: WholeBatch, pieces: list[list[int]], classes: list[int], class_count: int) -> Any | None:
    """A copy of the batch in which each piece has only its own class. None if no tensor could be the labels."""
    leaves, _, rebuild = batches.flatten(batch.batch)
    found = _find_labels(batch)
    if found is None:
        return None
    index, row_dim = found
    if leaves[index].max() >= class_count:
        return None
    leaves[index] = leaves[index].clone()
    labels = leaves[index].movedim(row_dim, 0)
    for rows, label in zip(pieces, classes, strict=True):
        labels[rows] = torch.where(labels[rows] < 0, labels[rows], label)  # what is ignored stays so
    return rebuild(leaves)


def _find_labels(batch: WholeBatch) -> tuple[int, int] | None:
    """The index and the row dimension of the leaf `labels`, or else of the smallest tensor of whole numbers."""
    leaves, paths, _ = batches.flatten(batch.batch)
    candidates = []
    for index, row_dim in enumerate(batches.batch_dims(batch.batch, batch.dims)):
        leaf = leaves[index]
        if isinstance(leaf, Tensor) and row_dim is not None and leaf.numel() and not leaf.is_floating_point():
            candidates.append((paths[index] != "labels", leaf.numel(), index, row_dim))
    if not candidates:
        return None
    _, _, index, row_dim = min(candidates)
    return index, row_dim
