"""`data.pack`: several rows in one sequence, each with positions of its own from 0.

A batch has `input_ids`, `labels` and `position_ids`, and no mask. `colo.models.packed` makes attention keep to the
rows, and `colo.job.leaks` tests that the whole model does.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from colo.data.cache import Arrays, cache_folder
from colo.data.corpus import IGNORE, Corpus, Encoding
from colo.data.packing import STARTS, DocumentEnd, SingleRows, pack_rows, separate_documents
from colo.data.settings import Data
from colo.errors import ColoError
from colo.tasks.base import Batch, ModelLimits, Task, pad
from colo.tasks.language import CausalLM

logger = logging.getLogger(__name__)

_WHY_NOT = {
    "masked_lm": "an encoder attends both ways, and the kernel that keeps rows apart is causal",
    "seq2seq": "each target would need attention to its own source alone",
    "text_classification": "the model gives one class for a whole sequence",
    "token_classification": "an encoder attends both ways, and the kernel that keeps rows apart is causal",
    "dpo": "its loss needs a sum over each answer by itself",
    "distill": "the teacher would not keep the rows apart",
    "image_classification": "its rows are images, which are all of one size already",
}


@dataclass(frozen=True)
class PackedCausalLM(CausalLM):
    """Collates the sequences of `colo.data.packing`. A sequence's padding is one more row, with no target."""

    pad_id: int = 0

    def collate(self, rows: Sequence[Arrays], encoding: Encoding, seeds: Sequence[str]) -> Batch:
        ids = pad([row["input_ids"] for row in rows], self.pad_id)
        labels = pad([row["labels"] for row in rows], IGNORE)
        is_start = np.zeros(ids.shape, bool)
        for index, row in enumerate(rows):
            end = len(row["input_ids"])
            is_start[index, row[STARTS]] = True
            is_start[index, end : end + 1] = True
        # A row's first token would be predicted from the last of the row before.
        labels.numpy()[is_start] = IGNORE
        places = np.arange(ids.shape[1])
        positions = places - np.maximum.accumulate(places * is_start, axis=1)
        return {"input_ids": ids, "labels": labels, "position_ids": torch.from_numpy(positions)}

    def count_tokens(self, batch: Batch) -> int:
        return int(is_real(batch, self.pad_id).sum())


def is_real(batch: Batch, pad_id: int) -> Tensor:
    """[sequences, length]: False in the padding, which is a last row of nothing but `pad_id`, with no target."""
    row_of_token = (batch["position_ids"] == 0).cumsum(1)
    in_last_row = row_of_token == row_of_token[:, -1:]
    has_content = (batch["input_ids"] != pad_id) | (batch["labels"] != IGNORE)
    return ~in_last_row | (in_last_row & has_content).any(1, keepdim=True)


def pack_corpus(corpus: Corpus, data: Data, limits: ModelLimits) -> Corpus:
    """The corpus with sequences for its rows."""
    require_packable(corpus.task)
    encoding = corpus.encoding
    cache = cache_folder(data.cache_dir)
    train: Any
    val: Any
    if encoding.kind == "packed":
        end = _document_end(encoding)
        train = separate_documents(corpus.train, end, cache)
        val = corpus.val and separate_documents(corpus.val, end, cache)
        logger.info("Documents are kept apart. The most that one sequence has is %s.", f"{train.most_rows:,}")
    else:
        # Rows of ids may be as long as the model allows, which can be far more than a sequence should be.
        room = data.seq_len or max(corpus.train.longest("input_ids"), min(encoding.seq_len, CausalLM.longest_row))
        train = pack_rows(corpus.train, room, data.shuffle, cache)
        # Validation rows stay one to a sequence, so that `train.eval_rows` picks the same with and without packing.
        val = corpus.val and SingleRows(corpus.val)
        logger.info(
            "Packed %s rows into %s sequences of up to %s tokens, which are %.1f%% full.",
            f"{corpus.train_rows:,}",
            f"{train.count:,}",
            f"{room:,}",
            100 * train.tokens / (train.count * room),
        )
    return replace(corpus, task=PackedCausalLM(encoding.pad_id), train=train, val=val)


def require_packable(task: Any) -> None:
    """Refuses every task but the one that predicts the next token, with batches as `CausalLM` makes them."""
    if isinstance(task, CausalLM) and type(task).collate is CausalLM.collate:
        return
    name = task.name if isinstance(task, Task) else type(task).__name__
    why = _WHY_NOT.get(name, "it makes its own batches")
    raise ColoError(f"data.pack=true cannot be used with task={name}: {why}. Leave data.pack=false.")


def _document_end(encoding: Encoding) -> DocumentEnd:
    tokenizer = encoding.tokenizer
    if tokenizer is None or tokenizer.eos_id is None:
        lack = "these tokens come with no tokenizer" if tokenizer is None else f"{tokenizer.name} has none"
        raise ColoError(
            f"data.pack=true parts the documents of a text at the tokenizer's end token, and {lack}. "
            "Choose a data.tokenizer that has one, or leave data.pack=false."
        )
    return DocumentEnd(tokenizer.eos_id, also_starts=tokenizer.eos_id in tokenizer.prefix[:1])
