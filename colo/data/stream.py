"""`data.streaming`: a corpus whose rows are encoded as training reaches them. `lanes.py` gives their order."""

from __future__ import annotations

import logging
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from colo.data.cache import Arrays
from colo.data.corpus import Batcher, Corpus, CorpusSplit, Encoding, Selection
from colo.data.id_limit import IdLimit
from colo.data.lanes import LaneReader, RowGroup, StreamRecipe, first_state

logger = logging.getLogger(__name__)

_BATCHES_KEPT = 3  # the one that has been trained on and may be saved, the one in training, and the one being made
_SAMPLE_ROWS = 16


class RecentRows:
    """The groups that hold the last few batches. One thread may call `read` while others look rows up."""

    def __init__(self, recipe: StreamRecipe, state: dict[str, Any], together: bool) -> None:
        self._reader = LaneReader(recipe, state, together)
        self._starts: deque[int] = deque(maxlen=_BATCHES_KEPT)
        self.groups: list[RowGroup] = []  # it is replaced, and never changed

    @property
    def start(self) -> int:
        """The first position that is still within reach."""
        groups = self.groups
        return groups[0].start if groups else self._reader.position

    def read(self, start: int, stop: int) -> list[RowGroup]:
        """Makes sure of rows [start, stop), and returns the groups that were new."""
        if start < stop:
            self._starts.append(start)
        oldest = min(self._starts, default=start)
        new = []
        while start < stop and self._reader.position < stop:
            group = self._reader.next_group()
            if group.rows and group.stop >= oldest:
                new.append(group)
        self.groups = [group for group in self.groups + new if group.stop >= oldest]
        return new

    def rows(self, positions: list[int]) -> list[Arrays] | None:
        """None unless it has them all."""
        groups = self.groups
        if not groups or min(positions) < groups[0].start or max(positions) >= groups[-1].stop:
            return None
        starts = [group.start for group in groups]
        rows = []
        for position in positions:
            group = groups[bisect_right(starts, position) - 1]
            rows.append(group.rows[position - group.start])
        return rows


class StreamSplit:
    """A stream's training rows. A row's place is its position, and the passes follow one another without end."""

    count = 2**48

    def __init__(self, recipe: StreamRecipe, seq_len: int, content: str, id_limit: IdLimit) -> None:
        self.recipe, self.width = recipe, recipe.width
        self._seq_len, self._content, self._id_limit = seq_len, content, id_limit
        self._origin = first_state(recipe.lanes)
        self._warned: set[str] = set()
        # Training reads together with the other ranks. A preview or a sample reads alone, and must not disturb that.
        self._together: RecentRows | None = None
        self._alone: RecentRows | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_together": None, "_alone": None}

    def rows(self, places: np.ndarray) -> list[Arrays]:
        rows = self._look_up(places)
        for position, row in zip(places.tolist(), rows, strict=True):
            for ids in row.values():
                if ids.size and int(ids.max()) >= self._id_limit.size:
                    raise self._id_limit.refusal(f"Row {position:,} of {self.recipe.parts.name}", int(ids.max()))
        return rows

    def widest(self, places: np.ndarray) -> set[int]:
        if self.width:
            return set()
        rows = self._look_up(places)
        return {int(np.argmax([len(row[name]) for row in rows])) for name in rows[0]}

    def longest(self, name: str) -> int:
        return self.width or self._seq_len

    def fingerprint(self) -> str:
        return self._content

    def first_group(self) -> RowGroup:
        self._alone = RecentRows(self.recipe, first_state(self.recipe.lanes), together=False)
        self._warn(self._alone.read(0, 1))
        return self._alone.groups[0]

    def read_together(self, start: int, stop: int) -> None:
        if self._together is None or start < self._together.start:
            self._together = RecentRows(self.recipe, self._state_before(start), together=True)
        self._warn(self._together.read(start, stop))

    def _look_up(self, places: np.ndarray) -> list[Arrays]:
        positions = places.tolist()
        if not positions:
            return []
        if self._together and (rows := self._together.rows(positions)):
            return rows
        start = min(positions)
        if self._alone is None or start < self._alone.start:
            self._alone = RecentRows(self.recipe, self._state_before(start), together=False)
        self._warn(self._alone.read(start, max(positions) + 1))
        return self._alone.rows(positions) or []

    def _warn(self, groups: list[RowGroup]) -> None:
        warnings: dict[str, str] = {}
        for group in groups:
            for encoded in group.encoded:
                warnings = encoded.warnings | warnings
            if group.state["pass"] == 1:
                rows = group.state["pass_start"]
                warnings["end"] = f"The stream of {self.recipe.parts.name} ends after {rows:,} rows, and starts again."
        for kind, warning in warnings.items():
            if kind not in self._warned:
                self._warned.add(kind)
                logger.warning("%s", warning)

    def _state_before(self, position: int) -> dict[str, Any]:
        """The latest state at or before `position`, of those that all ranks know."""
        states = [first_state(self.recipe.lanes), self._origin]
        if self._together:
            states += [group.state for group in self._together.groups]
        return [state for state in states if state["position"] <= position][-1]

    def state(self, position: int) -> dict[str, Any]:
        return {"content": self._content, "position": position, "group": self._state_before(position)}

    def restore(self, state: dict[str, Any]) -> None:
        self._together = self._alone = None
        if state.get("content") == self._content:
            self._origin = state["group"]
        elif "position" in state:
            # The run goes on with other data, to which the cursors mean nothing.
            self._origin = first_state(self.recipe.lanes, state["position"])


@dataclass(frozen=True)
class Stream(Corpus):
    """Its training rows are a `StreamSplit`. Its validation rows are few, and are cached like any corpus's."""

    sample: tuple[Arrays, ...] = ()  # some of the first rows, so that planning encodes nothing
    largest_seen: int = 0

    @classmethod
    def of(
        cls, task: Batcher, encoding: Encoding, train: StreamSplit, val: CorpusSplit | None, seed: int, limit: IdLimit
    ) -> Stream:
        """Reads the first group of rows, so that most mistakes show before any rank starts."""
        group = train.first_group()
        largest = [int(ids.max()) for row in group.rows for ids in row.values()]
        if val:
            largest += [column["largest"] for column in val.store.columns.values()]
        stop_token_ids = {token for block in group.encoded for token in block.stop_token_ids}
        return cls(
            task,
            encoding,
            cast(CorpusSplit, train),
            val,
            shuffle=train.recipe.seed is not None,
            seed=seed,
            stop_token_ids=tuple(sorted(stop_token_ids)),
            id_limit=limit,
            sample=tuple(group.rows[:_SAMPLE_ROWS]),
            largest_seen=max(largest),
        )

    @property
    def stream(self) -> StreamSplit:
        return cast(StreamSplit, self.train)

    @property
    def has_epochs(self) -> bool:
        return False

    @property
    def largest_id(self) -> int:
        """The largest token id in the first rows and in the validation rows."""
        return self.largest_seen

    def select_train(self, position: int, size: int) -> Selection:
        return Selection(self, self.train, np.arange(position, position + size), str(self.seed), position)

    def _example_rows(self, numbers: np.ndarray) -> list[Arrays]:
        return [self.sample[number % len(self.sample)] for number in numbers.tolist()]

    def read_together(self, selection: Selection) -> None:
        if selection.split is self.train:
            self.stream.read_together(selection.position, selection.position + len(selection.places))

    def state(self, position: int) -> dict[str, Any]:
        return self.stream.state(position)

    def restore(self, state: dict[str, Any]) -> None:
        self.stream.restore(state)
