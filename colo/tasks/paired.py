"""The tasks that train against a frozen model: preferences, and distillation. `colo.models.paired` has their losses."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from colo.data.cache import Arrays
from colo.data.corpus import IGNORE, Encoding
from colo.data.rows import Form, Row
from colo.errors import ColoError
from colo.tasks.base import Batch, Tally, pad, tokenizer_of
from colo.tasks.chat import ChatEncoder
from colo.tasks.language import CausalLM
from colo.tasks.messages import answer_rows


@dataclass(frozen=True)
class DPO(CausalLM):
    """Direct preference optimisation. The smaller `beta` is, the further the model may move from its start."""

    beta: float = 0.1

    name = "dpo"
    metrics = None
    longest_row = 1024
    forms = (
        Form(
            "answers",
            ("chosen", "rejected"),
            ("prompt", "input", "history", "system", "tools", "documents", "chat_template_kwargs"),
            {"prompt": ("question", "instruction"), "system": ("system_prompt",), "input": ("context",)},
        ),
    )

    def __post_init__(self) -> None:
        if not 0 < self.beta < math.inf:
            raise ColoError(f"task.beta={self.beta} must be more than 0, such as 0.1.")

    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        chat = ChatEncoder(tokenizer_of(encoding), tally)
        limit = encoding.seq_len
        for row in rows:
            answers = [self._encode_answer(each, chat, encoding, tally) for each in answer_rows(row)]
            if any(len(ids) > limit for ids, _ in answers):
                tally.note("truncated", row)
            if not all(is_target[1:limit].any() for _, is_target in answers):
                has_both = all(is_target[1:].any() for _, is_target in answers)
                tally.note("targets_cut" if has_both else "no_targets", row)
                continue

            arrays = {}
            for prefix, (ids, is_target) in zip(("", "rejected_"), answers, strict=True):
                arrays[f"{prefix}input_ids"] = ids[:limit].astype(np.int32)
                arrays[f"{prefix}labels"] = np.where(is_target, ids.astype(np.int32), np.int32(IGNORE))[:limit]
            if np.array_equal(arrays["input_ids"], arrays["rejected_input_ids"]):
                tally.note("same_answers", row)
            yield arrays

    def collate(self, rows: Sequence[Arrays], encoding: Encoding, seeds: Sequence[str]) -> Batch:
        """`input_ids` and `labels` are the chosen answer's. All four tensors are padded to one length."""
        batch = {}
        for name, fill in (("input_ids", encoding.pad_id), ("labels", IGNORE)):
            both = pad([row[key] for key in (name, f"rejected_{name}") for row in rows], fill)
            batch[name], batch[f"rejected_{name}"] = both.split(len(rows))
        return batch

    def blank_row(self, encoding: Encoding) -> Arrays:
        row = super().blank_row(encoding)
        return dict(row) | {f"rejected_{name}": values for name, values in row.items()}

    def count_targets(self, batch: Batch) -> Tensor:
        """The loss is a mean over pairs."""
        return torch.ones(len(batch["input_ids"]), dtype=torch.long)

    def count_tokens(self, batch: Batch) -> int:
        """Those of both answers, each with its prompt, up to its last target."""
        labels = torch.cat([batch["labels"], batch["rejected_labels"]])
        return int(((labels != IGNORE) * torch.arange(1, labels.shape[1] + 1)).amax(1).sum())


@dataclass(frozen=True)
class Distill(CausalLM):
    """Learn a teacher's distribution of the next token. `teacher` is named as `model.name` is, or is a model source."""

    teacher: Any
    temperature: float = 1.0

    name = "distill"
    metrics = None

    def __post_init__(self) -> None:
        if not self.teacher:
            raise ColoError("task=distill needs task.teacher: a hub id, a model's folder, or an earlier run's.")
        if not 0 < self.temperature < math.inf:
            raise ColoError(f"task.temperature={self.temperature} must be more than 0, such as 1 or 2.")

    def collate(self, rows: Sequence[Arrays], encoding: Encoding, seeds: Sequence[str]) -> Batch:
        """`distilled` marks the positions that predict a target."""
        batch = super().collate(rows, encoding, seeds)
        return batch | {"distilled": F.pad(batch["labels"][:, 1:] != IGNORE, (0, 1))}
