"""What is computed from a batch: the loss, any metrics, and the weight of each row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from colo.errors import ColoError
from colo.pipeline import batches
from colo.pipeline.micro_batches import WholeBatch

CountTargets: TypeAlias = Callable[[Any], Tensor]
Metrics: TypeAlias = Callable[[Any, Any], Mapping[str, Tensor]]
TARGET_RULES = ("rows", "labels", "next_token")
_IGNORED = -100


@dataclass(frozen=True)
class Objective:
    model: nn.Module
    targets: CountTargets | str | None = None
    metrics: Metrics | None = None
    dims: Mapping[str, int | None] | None = None

    def __call__(self, batch: Any, with_metrics: bool) -> dict[str, Tensor]:
        output = batches.call(self.model, batch)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else "no loss"
            raise ColoError(
                f"{type(self.model).__name__}.forward gave {found}. It must return the mean loss over its targets, "
                "or an object or dict with `loss`. Does the batch have labels?"
            )
        extra = self.metrics(output, batch) if with_metrics and self.metrics else {}
        return {"loss": loss.float().reshape(()), **{name: value.float() for name, value in extra.items()}}

    def counted(self, batch: Any, shared: batches.SharedValues | None = None) -> WholeBatch:
        """The batch with each row's number of targets."""
        dims = (shared or batches.SharedValues(self.dims)).dims_of(batch)
        counts = self._count(batch, dims).detach().cpu().numpy()
        if len(counts) != (rows := batches.batch_size(batch, dims)):
            raise ColoError(f"`targets` gave {len(counts)} counts for {rows} rows. It must give one for each row.")
        return WholeBatch(batch, counts, dims)

    def _count(self, batch: Any, dims: Mapping[str, int | None]) -> Tensor:
        if callable(self.targets):
            return self.targets(batch)
        rows, labels = batches.batch_size(batch, dims), _labels(batch, self.targets)
        if self.targets == "rows" or labels is None:
            if self.targets in ("labels", "next_token"):
                raise ColoError(f"targets={self.targets!r} needs a batch that is a dict with integer `labels`.")
            return torch.ones(rows, dtype=torch.long)
        row_dim = dims.get("labels") or 0
        kept = labels.movedim(row_dim, 0).ne(_IGNORED).reshape(rows, -1)
        every = kept.sum(1, dtype=torch.int32).long()
        shifted = every - kept[:, :1].sum(1)
        rule = self.targets or ("labels" if labels.ndim != 2 else _rule_of(self.model))
        if rule is None and not torch.equal(every * shifted.sum(), shifted * every.sum()):
            raise ColoError(
                "Rows differ in their number of targets, and colo cannot tell whether this model shifts its labels. "
                'Pass targets="next_token" if it does, "labels" if not, or a function that counts each row\'s targets.'
            )
        return shifted if rule == "next_token" else every


def _labels(batch: Any, rule: str | None) -> Tensor | None:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        return labels
    whole_numbers = (t for t in batches.flatten(batch)[0] if isinstance(t, Tensor) and t.dtype is torch.long)
    if rule is None and any(tensor.eq(_IGNORED).any() for tensor in whole_numbers):
        raise ColoError(
            f"The batch has ignored targets ({_IGNORED}) outside `labels`. Pass targets=<a function that counts each "
            'row\'s targets>, or targets="rows" if all rows weigh the same.'
        )
    return None


def _rule_of(model: nn.Module) -> str | None:
    """Hugging Face's decoder-only language models shift their labels, and its other models do not."""
    if not any(kind.__module__.startswith("transformers.models.") for kind in type(model).__mro__):
        return None
    generates = model.can_generate() and not model.config.is_encoder_decoder  # type: ignore[operator, union-attr]
    return "next_token" if generates else "labels"
