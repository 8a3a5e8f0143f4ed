"""`data.mix`: several corpora as one, whose rows are drawn by weight. `mix_entries.py` reads the setting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from colo.data.cache import Arrays, digest_of
from colo.data.corpus import IGNORE, Corpus, CorpusSplit, Selection
from colo.data.limits import require_batch_fits
from colo.data.packing import STARTS

_SOURCE = "source"  # the column in which a row of a mixture carries its source's number


def shares_of(weights: Sequence[float]) -> tuple[Fraction, ...]:
    """Each weight's share of their sum, exactly as it was typed, so that 0.3 and 0.1 draw as 3 and 1 do."""
    exact = [Fraction(str(weight)) for weight in weights]
    return tuple(weight / sum(exact) for weight in exact)


def draw(shares: Sequence[Fraction], position: int, size: int) -> tuple[np.ndarray, list[int]]:
    """The source of each row in [position, position + size), and how many rows each source gave before those.

    Of the first n rows, the first source gives round(n * share). The second takes its share of the others in the same
    way, and so on. So every stretch of rows has the right proportions, and any position is found at once.
    """
    sources = np.zeros(size, np.int64)
    given_before = []
    undecided = np.arange(size)
    rest = Fraction(1)  # the share of this source and all later ones
    for source, share in enumerate(shares):
        ratio = (share / rest).limit_denominator(2**32) if share else Fraction(0)
        # Python's integers take the position, whose product may not fit in 64 bits.
        before, remainder = divmod(position * ratio.numerator + ratio.denominator // 2, ratio.denominator)
        given = (remainder + np.arange(len(undecided) + 1) * ratio.numerator) // ratio.denominator
        is_taken = np.diff(given) > 0
        sources[undecided[is_taken]] = source
        given_before.append(before)
        undecided, position, rest = undecided[~is_taken], position - before, rest - share
    return sources, given_before


class MixedSplit:
    """Splits end to end, by their source's number."""

    def __init__(self, splits: dict[int, CorpusSplit]) -> None:
        self._splits = splits
        *starts, self.count = 0, *accumulate(split.count for split in splits.values())
        self.starts = dict(zip(splits, starts, strict=True))

    def by_source(self, places: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each source, the numbers of those of these rows that it has, and their places in its own split."""
        for source, split in self._splits.items():
            own_places = places - self.starts[source]
            numbers = np.flatnonzero((own_places >= 0) & (own_places < split.count))
            if numbers.size:
                yield source, numbers, own_places[numbers]

    def rows(self, places: np.ndarray) -> list[Arrays]:
        rows: dict[int, Arrays] = {}
        for source, numbers, own_places in self.by_source(places):
            for number, row in zip(numbers.tolist(), self._splits[source].rows(own_places), strict=True):
                rows[number] = {**row, _SOURCE: np.array([source])}
        return [rows[number] for number in range(len(places))]

    def widest(self, places: np.ndarray) -> set[int]:
        widest: set[int] = set()
        for source, numbers, own_places in self.by_source(places):
            # A source whose rows are all alike names none, but they may be wider than another source's.
            own_widest = self._splits[source].widest(own_places) or {0}
            widest.update(int(numbers[each]) for each in own_widest)
        return widest

    def longest(self, name: str) -> int:
        return max(split.longest(name) for split in self._splits.values())


@dataclass(frozen=True)
class Mixture(Corpus):
    """Each source goes through its own epochs, in its own order, and makes its own rows into tensors."""

    sources: dict[str, Corpus] = field(default_factory=dict)
    shares: tuple[Fraction, ...] = ()
    keys: tuple[str, ...] = ()  # those of every batch, whichever sources it draws on
    # What is added to each source's position. It is 0 unless the run has resumed with other weights or sources.
    shifts: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, sources: dict[str, Corpus], weights: Sequence[float]) -> Mixture:
        corpora = list(sources.values())
        examples = [corpus.example_batch(1) for corpus in corpora]
        keys = dict.fromkeys(key for example in examples for key in example)
        if len({_width(example) for example in examples}) > 1:
            keys["attention_mask"] = None

        # The export needs to know whether any rows were conversations, or at least text.
        main = max(corpora, key=lambda corpus: (corpus.encoding.kind == "answers", corpus.encoding.kind != "ids"))
        val_splits = {number: corpus.val for number, corpus in enumerate(corpora) if corpus.val}
        return cls(
            main.task,
            main.encoding,
            _mixed({number: corpus.train for number, corpus in enumerate(corpora)}),
            _mixed(val_splits) if val_splits else None,
            main.shuffle,
            main.seed,
            main.label_names,
            tuple(sorted({token for corpus in corpora for token in corpus.stop_token_ids})),
            main.id_limit,
            sources,
            shares_of(weights),
            tuple(keys),
            shifts=[0] * len(corpora),
            has_conversations=any(corpus.has_conversations for corpus in corpora),
        )

    @property
    def has_epochs(self) -> bool:
        return False

    @property
    def largest_id(self) -> int:
        return max(corpus.largest_id for corpus in self._corpora)

    @property
    def _corpora(self) -> list[Corpus]:
        return list(self.sources.values())

    def select_train(self, position: int, size: int) -> Selection:
        """Rows [position, position + size) of the endless draw."""
        drawn, _ = draw(self.shares, position, size)
        starts = cast(MixedSplit, self.train).starts
        places = np.zeros(size, np.int64)
        for source, selection in self._own_selections(position, size):
            places[drawn == source] = starts[source] + selection.places
        return Selection(self, self.train, places, str(self.seed), position)

    def _own_selections(self, position: int, size: int) -> Iterator[tuple[int, Selection]]:
        """What each source that has a part in these rows gives to them."""
        drawn, _ = draw(self.shares, position, size)
        own_positions = self._own_positions(position)
        for source, count in enumerate(np.bincount(drawn).tolist()):
            if count:
                yield source, self._corpora[source].select_train(own_positions[source], count)

    def _own_positions(self, position: int) -> list[int]:
        _, given = draw(self.shares, position, 0)
        return [max(0, count + shift) for count, shift in zip(given, self.shifts, strict=True)]

    def read_together(self, selection: Selection) -> None:
        if selection.split is not self.train:
            return
        # A stream may have no row in the first batch, which is the only one that is made on the main thread.
        for corpus, position in zip(self._corpora, self._own_positions(selection.position), strict=True):
            corpus.read_together(corpus.select_train(position, 0))
        for source, own in self._own_selections(selection.position, len(selection.places)):
            self._corpora[source].read_together(own)

    def val_sources(self) -> dict[str, Corpus]:
        """Each is this mixture with one source's validation rows, so that its batches have the keys that all have."""
        views: dict[str, Corpus] = {}
        for number, (name, corpus) in enumerate(self.sources.items()):
            if corpus.val:
                views[name] = replace(self, val=_mixed({number: corpus.val}))
        return views

    def select_val(self, size: int, limit: int | None = None) -> Iterator[Selection]:
        """Each source's validation rows in turn, or the first ``limit`` of each."""
        if self.val is None:
            return
        for number in cast(MixedSplit, self.val).starts:
            val = _mixed({number: cast(CorpusSplit, self._corpora[number].val)})
            yield from Corpus.select_val(replace(self, val=val), size, limit)

    def collate(self, rows: Sequence[Arrays], seeds: Sequence[str]) -> dict[str, Tensor]:
        if STARTS in rows[0]:
            # Packed sequences are alike whatever their source, and only their task knows how to pad their positions.
            return self.task.collate(rows, self.encoding, seeds)
        numbers_of: dict[int, list[int]] = {}
        for number, row in enumerate(rows):
            numbers_of.setdefault(int(row[_SOURCE][0]), []).append(number)
        batches, order = [], []
        for source, numbers in numbers_of.items():
            own_rows = [{name: rows[number][name] for name in rows[number] if name != _SOURCE} for number in numbers]
            batches.append(self._corpora[source].collate(own_rows, [seeds[number] for number in numbers]))
            order += numbers
        return self._join(batches, np.argsort(order))

    def example_batch(self, size: int) -> dict[str, Tensor]:
        """The sources' examples in turn, starting with the widest."""
        if "position_ids" in self.keys:  # they are packed
            return max(self._corpora, key=lambda corpus: corpus.seq_len).example_batch(size)
        count = len(self.sources)
        require_batch_fits(size, self._join([corpus.example_batch(1) for corpus in self._corpora], np.arange(1)))
        each = -(-size // count)
        batches = sorted((corpus.example_batch(each) for corpus in self._corpora), key=_width, reverse=True)
        in_turn = np.arange(count * each).reshape(count, each).T.ravel()
        return self._join(batches, in_turn[:size])

    def _join(self, batches: list[dict[str, Tensor]], order: np.ndarray) -> dict[str, Tensor]:
        """The batches one after another, padded on the right to the widest, and then these of their rows."""
        fills = {"input_ids": self.encoding.pad_id, "labels": IGNORE}
        fills |= {f"rejected_{key}": fill for key, fill in fills.items()}
        joined = {}
        for key in self.keys:
            pieces = [batch[key] if key in batch else _stand_in(key, batch["input_ids"]) for batch in batches]
            if pieces[0].ndim == 2:
                width = max(piece.shape[1] for piece in pieces)
                pieces = [F.pad(piece, (0, width - piece.shape[1]), value=fills.get(key, 0)) for piece in pieces]
            joined[key] = torch.cat(pieces)[torch.from_numpy(order)]
        return joined

    def fingerprint(self) -> dict[str, Any]:
        sources = [corpus.fingerprint() for corpus in self._corpora]
        return sources[0] | {
            "rows": [each["rows"] for each in sources],
            "content": digest_of(sources),
            "weights": [str(share) for share in self.shares],
        }

    def state(self, position: int) -> dict[str, Any]:
        sources = []
        for corpus, own_position in zip(self._corpora, self._own_positions(position), strict=True):
            content = corpus.fingerprint()["content"]
            sources.append({"content": content, "position": own_position, "state": corpus.state(own_position)})
        return {"position": position, "sources": sources}

    def restore(self, state: dict[str, Any]) -> None:
        """Each source goes on where it was, even under new weights. One that is new starts at its beginning."""
        if "sources" not in state:
            return
        saved = list(state["sources"])
        _, given = draw(self.shares, state["position"], 0)
        for number, corpus in enumerate(self._corpora):
            self.shifts[number] = -given[number]
            content = corpus.fingerprint()["content"]
            if own := next((each for each in saved if each["content"] == content), None):
                saved.remove(own)
                self.shifts[number] += own["position"]
                corpus.restore(own["state"])


def _mixed(splits: dict[int, CorpusSplit]) -> CorpusSplit:
    """A `MixedSplit` has all that a `Selection` asks of a split."""
    return cast(CorpusSplit, MixedSplit(splits))


def _width(batch: dict[str, Tensor]) -> int:
    return batch["input_ids"].shape[1] if "input_ids" in batch else 0


def _stand_in(key: str, input_ids: Tensor) -> Tensor:
    """For an input that only other sources have. Packed text has no padding, and one text alone has no second type."""
    return torch.ones_like(input_ids) if key == "attention_mask" else torch.zeros_like(input_ids)
