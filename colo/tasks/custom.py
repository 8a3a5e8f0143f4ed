"""`task=custom`: a user's own dataset, collate function and loss."""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from colo.data.cache import Arrays
from colo.data.corpus import IGNORE, Corpus, Encoding
from colo.data.dataset import DatasetCorpus, DatasetSplit, LazyDataset, as_split
from colo.data.rows import Row
from colo.data.settings import Data
from colo.data.tokenizer import Pretrained
from colo.errors import ColoError, users_code
from colo.pipeline import batches
from colo.pipeline.objective import TARGET_RULES
from colo.tasks.base import Model, Tally, Task

logger = logging.getLogger(__name__)

_DATA_KEYS_USED = ("shuffle", "val_fraction", "cache_dir")


class CustomTask(Task):
    """The model is called with each collated batch, and returns its mean loss.

    `dataset` and `val_dataset` are map-style datasets, or functions that make one. `collate` makes a batch of a list
    of rows. `targets` says what the loss is a mean over: `rows`, `labels`, `next_token`, or a function of the batch
    that counts each row's. Either function may be given by its dotted name. Each rank loads its rows on `workers`
    processes, or with none on its main thread.
    """

    name = "custom"
    forms = ()

    def __init__(
        self, dataset: Any, val_dataset: Any = None, collate: Any = None, targets: Any = None, workers: int = 0
    ) -> None:
        if workers < 0:
            raise ColoError(f"task.workers={workers} must be 0 or more.")
        self._dataset = _imported(dataset, "task.dataset")
        self._val_dataset = _imported(val_dataset, "task.val_dataset")
        self._collate = _imported(collate, "task.collate")
        self._targets = targets if targets in (None, *TARGET_RULES) else _imported(targets, "task.targets")
        self._workers = workers
        self._batch_dims: dict[str, int | None] | None = None  # known once the data is loaded

    def load(self, data: Data, model: Model, seed: int) -> Corpus:
        """The datasets as a corpus. Without `val_dataset`, rows are held out only if `data.val_fraction` asks."""
        for key, value in vars(data).items():
            if key not in _DATA_KEYS_USED and value != vars(Data())[key]:
                raise ColoError(
                    f"task=custom does not read data.{key}. Pass it to your dataset, as task.dataset.{key}."
                )
        train = _whole(self._dataset, "task.dataset", seed)
        val = None if self._val_dataset is None else _whole(self._val_dataset, "task.val_dataset", seed)
        if val is None and data.val_fraction:
            held = min(max(1, round(train.count * data.val_fraction)), train.count - 1)
            train = replace(train, count=train.count - held, scatter=data.shuffle)
            val = replace(train, start=train.count, count=held) if held else None
        logger.info("Data: %s rows to train on and %s to evaluate.", f"{train.count:,}", f"{val.count if val else 0:,}")

        # The model's own tokenizer goes into the export, and to callbacks.
        source = model.tokenizer_source
        tokenizer = Pretrained(source, model.limits().trust_remote_code) if source else None
        corpus = DatasetCorpus(
            self,
            Encoding("custom", 1, tokenizer=tokenizer),
            as_split(train),
            as_split(val) if val else None,
            data.shuffle,
            seed,
            collate_rows=self._collate,
            workers=self._workers,
        ).examined()
        self._batch_dims = corpus.batch_dims
        self._check_targets(corpus.example_batch(8))
        return corpus

    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        raise ColoError("task=custom reads no files of its own. Read them in task.dataset.")

    def count_targets(self, batch: Any) -> Tensor:
        rows = batches.batch_size(batch, self._batch_dims)
        if self._targets in (None, "rows"):
            return torch.ones(rows, dtype=torch.long)
        if self._targets in ("labels", "next_token"):
            if not isinstance(batch, Mapping) or not isinstance(batch.get("labels"), Tensor):
                raise ColoError(f"task.targets={self._targets} needs a batch that is a dict with `labels`.")
            labels = batch["labels"].movedim((self._batch_dims or {}).get("labels") or 0, 0).reshape(rows, -1)
            first = 1 if self._targets == "next_token" else 0  # nothing predicts the first token
            return (labels[:, first:] != IGNORE).sum(1)

        with users_code("task.targets"):
            counts = torch.as_tensor(self._targets(batch))
        if counts.shape != (rows,) or (counts < 0).any() or (counts != counts.long()).any():
            raise ColoError(f"task.targets gave {counts!r:.80} for {rows} rows. Give a whole number for each row.")
        return counts.long()

    def count_tokens(self, batch: Any) -> int:
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        return ids.numel() if isinstance(ids, Tensor) else batches.batch_size(batch, self._batch_dims)

    def _check_targets(self, batch: Any) -> None:
        self.count_targets(batch)
        has_ignored = any(each.dtype is torch.long and each.eq(IGNORE).any() for each in batches.tensors_in(batch))
        if self._targets is None and has_ignored:
            logger.warning(
                "The batch has ignored labels (%d), but every row weighs the same in the loss. If that is a mean over "
                "labels, set task.targets=labels, or next_token if the model shifts them. If not, task.targets=rows.",
                IGNORE,
            )


def _whole(source: Any, key: str, seed: int) -> DatasetSplit:
    dataset = LazyDataset(source, key, seed)
    return DatasetSplit(dataset, 0, len(dataset.rows))


def _imported(value: Any, key: str) -> Callable[..., Any] | Any:
    """What a dotted name stands for. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return pkgutil.resolve_name(value)
    except (ImportError, AttributeError, ValueError) as error:
        rules = f"one of {', '.join(TARGET_RULES)}, or " if key == "task.targets" else ""
        raise ColoError(
            f"Cannot import {key}={value}: {error}. Give {rules}a dotted path such as my_file.my_function, in the "
            "current folder or an installed package."
        ) from None
