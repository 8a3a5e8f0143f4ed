"""A user's own map-style `Dataset` as a corpus: the same order, resuming and evaluation as any other.

Each row is read under a seed that follows from the run's seed and the row's position in the stream of epochs. So its
random changes are the same on any mesh, with any number of workers, and after a resume.
"""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from colo.data.corpus import Corpus, CorpusSplit, Selection
from colo.data.order import permute
from colo.errors import ColoError, users_code
from colo.pipeline import batches
from colo.tensor.seeds import all_generators_seeded, derive, seed_all_generators

logger = logging.getLogger(__name__)

_ROWS_IN_FINGERPRINT = 8


class LazyDataset:
    """A dataset that each process makes for itself, under the run's seed. Only its recipe is pickled."""

    def __init__(self, source: Any, key: str, seed: int) -> None:
        """`source` is a dataset, or a function or class that makes one. `key` is its name in the config."""
        self._source = source
        self.key = key
        self._seed = derive(seed, key)  # two datasets that are drawn at random must not be drawn alike

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "rows"}

    @cached_property
    def rows(self) -> Any:
        rows = self._source
        if isinstance(rows, type) or (callable(rows) and not hasattr(rows, "__getitem__")):
            with users_code(self.key), all_generators_seeded(self._seed):
                rows = rows()
        if isinstance(rows, IterableDataset) or not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
            raise ColoError(
                f"{self.key} gave a {type(rows).__name__}. Shuffling and resuming need a map-style dataset, which has "
                "__len__ and __getitem__."
            )
        with users_code(self.key):
            if not len(rows):
                raise ColoError(f"{self.key} has no rows.")
        return rows


@dataclass(frozen=True)
class DatasetSplit:
    """`count` rows of a dataset from `start`. With `scatter`, those are places in one fixed shuffle of it."""

    dataset: LazyDataset
    start: int
    count: int
    scatter: bool = False

    def read(self, places: np.ndarray, seeds: Sequence[str]) -> list[Any]:
        """Call it on the main thread, since it borrows the global random generators."""
        rows = self.dataset.rows
        indices = places + self.start
        if self.scatter:
            indices = permute(indices, len(rows), "split")
        samples = []
        with all_generators_seeded(0):
            for index, seed in zip(indices.tolist(), seeds, strict=True):
                seed_all_generators(derive(seed))
                with users_code(f"{self.dataset.key}, for row {index}"):
                    samples.append(rows[index])
        return samples


@dataclass(frozen=True)
class DatasetCorpus(Corpus):
    """Its splits are `DatasetSplit`s, and its batches are whatever `collate_rows` returns."""

    collate_rows: Callable[[list[Any]], Any] | None = None  # None is torch's default
    workers: int = 0
    # Each value's dimension of rows by its path, or None for one that all rows share.
    batch_dims: dict[str, int | None] = field(default_factory=dict)
    # Whether some rows, collated alone, are just as they are in the whole batch, padding apart.
    rows_are_separate: bool = True

    def examined(self) -> DatasetCorpus:
        """This corpus with the two facts above found out, by collating a few rows in several ways."""
        samples = self.samples(self.select_train(0, 8), range(8))
        corpus = replace(self, batch_dims=self._find_row_dims(samples[0]))
        if corpus._collates_rows_apart(samples):
            return corpus
        logger.warning(
            "task.collate draws random numbers or mixes rows, so every rank loads the whole batch to get what one "
            "device would. To have each load only its own rows, move that work into the dataset's __getitem__."
        )
        return replace(corpus, rows_are_separate=False)

    def samples(self, selection: Selection, numbers: Sequence[int]) -> list[Any]:
        """Some of a global batch's rows, as the dataset gives them."""
        seeds = [f"{selection.stream}/{selection.position + number}" for number in numbers]
        return cast(DatasetSplit, selection.split).read(selection.places[list(numbers)], seeds)

    def collated(self, samples: list[Any], seed: str = "") -> Any:
        with users_code("task.collate"), all_generators_seeded(derive(seed)):
            return self._collate_unseeded(samples)

    def whole(self, selection: Selection) -> Any:
        """A global batch, as one device would build it."""
        samples = self.samples(selection, range(len(selection.places)))
        return self.collated(samples, f"{selection.stream}/{selection.position}/batch")

    def train_batch(self, position: int, size: int) -> Any:
        return self.whole(self.select_train(position, size))

    def val_batches(self, size: int) -> Iterator[Any]:
        return map(self.whole, self.select_val(size))

    def example_batch(self, size: int) -> Any:
        return self.train_batch(0, size)

    @property
    def seq_len(self) -> int:
        return max(self.count_tokens(self.example_batch(1)), 1)

    @property
    def largest_id(self) -> int:
        return 0  # unknown

    def fingerprint(self) -> dict[str, Any]:
        """The content is that of a few rows, if they come out the same twice."""
        fingerprint: dict[str, Any] = {"rows": self.train.count, "shuffle": self.shuffle}
        digests = {self._digest(), self._digest()}
        if len(digests) == 1:
            return fingerprint | {"content": digests.pop()}
        logger.warning(
            "task.dataset gives other values when a row is read again, so ranks that share a row, and a resumed run, "
            "may not see the same. Draw from the global generators of torch, NumPy or `random`, which colo seeds."
        )
        return fingerprint

    def _digest(self) -> str:
        places = np.linspace(0, self.train.count - 1, _ROWS_IN_FINGERPRINT).astype(np.int64)
        digest = xxhash.xxh3_128()
        for tensor in batches.tensors_in(self.whole(Selection(self, self.train, places, "fingerprint", 0))):
            # Rounded, since another processor may compute other last bits.
            digest.update((tensor.bfloat16().float() if tensor.is_floating_point() else tensor).numpy().tobytes())
        return digest.hexdigest()

    def _collate_unseeded(self, samples: list[Any]) -> Any:
        if self.collate_rows is not None:
            return self.collate_rows(samples)
        try:
            return default_collate(samples)
        except (RuntimeError, TypeError, KeyError) as error:
            raise ColoError(
                f"The rows of task.dataset cannot be stacked: {error}. Name a function that makes a batch of a list "
                "of rows, padding them if need be, in task.collate."
            ) from None

    def _find_row_dims(self, sample: Any) -> dict[str, int | None]:
        """The dimension that counts rows is the one that is 2 in a batch of two, and 3 in a batch of three."""
        (two, paths, _), (three, later_paths, _) = (batches.flatten(self.collated([sample] * n)) for n in (2, 3))
        dims: dict[str, int | None] = {}
        for path, small, large in zip(paths, two, three, strict=False):
            sizes = list(zip(_shape_of(small), _shape_of(large), strict=False))
            growing = [dim for dim, (before, after) in enumerate(sizes) if before != after]
            if paths != later_paths or [sizes[dim] for dim in growing] not in ([], [(2, 3)]):
                raise ColoError(
                    f"task.collate gives {path or 'a batch'} with no one dimension that counts the rows, so it cannot "
                    "be divided between ranks. Stack or pad the rows, and join or flatten them in the model."
                )
            dims[path] = growing[0] if growing else None
        if all(dim is None for dim in dims.values()):
            raise ColoError("task.collate gives nothing that has an entry for each row. Return the stacked rows.")
        return dims

    def _collates_rows_apart(self, samples: list[Any]) -> bool:
        """Collating must use no random numbers, and give a row the same wherever it stands and whatever is repeated."""
        if self.collate_rows is None:
            return True
        with users_code("task.collate"), all_generators_seeded(0):
            before = _generator_states()
            batch = self._collate_unseeded(samples)
            if _generator_states() != before:
                return False
        # Every row is still there, so the padding stays as it was.
        order = [3, 3, 3, 1, 4, 0, 7, 2, 6, 5]
        ours = batches.copy_rows(batch, order, self.batch_dims)
        again = self.collated([samples[number] for number in order])
        return all(map(_are_equal, batches.flatten(ours)[0], batches.flatten(again)[0]))


def _shape_of(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, Tensor | np.ndarray):
        return tuple(leaf.shape)
    return (len(leaf),) if isinstance(leaf, list | tuple) else ()


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor):
        return one.shape == other.shape and bool(torch.isclose(one, other, 0, 0, equal_nan=True).all())
    return bool(np.array_equal(one, other))


def _generator_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], torch.get_rng_state().numpy().tobytes()


def as_split(split: DatasetSplit) -> CorpusSplit:
    """`Corpus` reads only a split's `count`, in the methods that `DatasetCorpus` leaves as they are."""
    return cast(CorpusSplit, split)
