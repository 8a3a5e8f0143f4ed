"""What is computed from a batch: the loss, any metrics, and the number of targets in each row."""

from __future__ import annotations

import dataclasses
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
# Among an objective's results, a name that starts so is of a sum over the rows. All others are means over the targets.
SUM_PREFIX = "sum:"
_IGNORED = -100


@dataclass(frozen=True)
class Objective:
    """A model's loss, which is a mean over targets, and the way to count those so that micro-batches can be weighted.

    ``targets`` is one of `TARGET_RULES`, a function that counts each row's, or None to tell from the batch and model.
    """

    model: nn.Module
    targets: CountTargets | str | None = None
    metrics: Metrics | None = None
    dims: Mapping[str, int | None] | None = None  # the declared batch dimensions, by path

    def __call__(self, batch: Any, with_metrics: bool) -> dict[str, Tensor]:
        """Run the model. Returns the "loss", the scalars that came with it and each metric, in fp32."""
        output = batches.call(self.model, batch)
        loss = self._loss_in(output)
        results = {"loss": loss.float().reshape(()), **_scalars_beside_loss(output, loss.device)}
        if with_metrics and self.metrics:
            for name, value in self.metrics(output, batch).items():
                results[SUM_PREFIX + name] = value.float()
        return results

    def counted(self, batch: Any, shared: batches.SharedValues | None = None) -> WholeBatch:
        """The batch with each row's number of targets."""
        shared = shared or batches.SharedValues(self.dims)
        dims = shared.dims_of(batch)
        counts = self._count(batch, dims).detach().cpu().numpy()
        rows = batches.batch_size(batch, dims)
        if len(counts) != rows:
            raise ColoError(f"`targets` gave {len(counts)} counts for {rows} rows. It must give one for each row.")
        return WholeBatch(batch, counts, dims)

    def _loss_in(self, output: Any) -> Tensor:
        """A model may return the loss itself, or a mapping or any object that has it."""
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        if not isinstance(loss, Tensor):
            found = "no loss"
        elif loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}"
        else:
            return loss
        raise ColoError(
            f"{type(self.model).__name__}.forward gave {found}. It must return the mean loss over its targets, "
            "or an object or dict with `loss`. Does the batch have labels?"
        )

    def _count(self, batch: Any, dims: Mapping[str, int | None]) -> Tensor:
        """[rows]"""
        if callable(self.targets):
            return self.targets(batch)
        rows = batches.batch_size(batch, dims)
        labels = _integer_labels(batch)
        if labels is None and self.targets is None:
            _refuse_ignored_targets(batch)
        if labels is None and self.targets in ("labels", "next_token"):
            raise ColoError(f"targets={self.targets!r} needs a batch that is a dict with integer `labels`.")
        if labels is None or self.targets == "rows":
            return torch.ones(rows, dtype=torch.long)

        row_dim = dims.get("labels") or 0
        is_target = labels.movedim(row_dim, 0).ne(_IGNORED).reshape(rows, -1)  # [rows, positions]
        unshifted = is_target.sum(1, dtype=torch.int32).long()
        shifted = unshifted - is_target[:, :1].sum(1)  # nothing predicts the first token
        rule = self.targets or _inferred_rule(self.model, labels)
        if rule == "next_token":
            return shifted
        # Without a rule, either count will do if both give every row the same share.
        if rule is None and not torch.equal(unshifted * shifted.sum(), shifted * unshifted.sum()):
            raise ColoError(
                "Rows differ in their number of targets, and colo cannot tell whether this model shifts its labels. "
                'Pass targets="next_token" if it does, "labels" if not, or a function that counts each row\'s targets.'
            )
        return unshifted


def _scalars_beside_loss(output: Any, device: torch.device) -> dict[str, Tensor]:
    """The numbers, and the tensors with no dims, in a mapping, a dataclass or a named tuple."""
    fields: Mapping[Any, Any] = {}
    if isinstance(output, Mapping):
        fields = output
    elif dataclasses.is_dataclass(output):
        fields = {field.name: getattr(output, field.name, None) for field in dataclasses.fields(output)}
    elif isinstance(output, tuple):
        fields = dict(zip(getattr(output, "_fields", ()), output, strict=False))

    scalars = {}
    for name, value in fields.items():
        if name == "loss" or not isinstance(name, str):
            continue
        if isinstance(value, Tensor) and value.ndim == 0 and not value.is_complex():
            scalars[name] = value.float()
        elif isinstance(value, int | float):
            scalars[name] = torch.full((), float(value), dtype=torch.float32, device=device)
    return scalars


def _integer_labels(batch: Any) -> Tensor | None:
    if not isinstance(batch, Mapping):
        return None
    labels = batch.get("labels")
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        return labels
    return None


def _refuse_ignored_targets(batch: Any) -> None:
    """For a batch without `labels`. Its rows would weigh the same, which is wrong if some targets are ignored."""
    for tensor in batches.tensors_in(batch):
        if tensor.dtype is torch.long and tensor.eq(_IGNORED).any():
            raise ColoError(
                f"The batch has ignored targets ({_IGNORED}) outside `labels`. Pass targets=<a function that counts "
                'each row\'s targets>, or targets="rows" if all rows weigh the same.'
            )


def _inferred_rule(model: Any, labels: Tensor) -> str | None:
    """Hugging Face's decoder-only language models shift their labels, and its other models do not. Else unknown."""
    if labels.ndim != 2:
        return "labels"
    is_hugging_face = any(kind.__module__.startswith("transformers.models.") for kind in type(model).__mro__)
    if not is_hugging_face:
        return None
    if model.can_generate() and not model.config.is_encoder_decoder:
        return "next_token"
    return "labels"
