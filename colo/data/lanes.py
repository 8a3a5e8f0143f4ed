"""The order of a stream's rows, and how ranks share the work of encoding them.

A *pass* reads each part of the source once. The parts are shuffled and dealt to a fixed number of *lanes*, and a lane
reads its own in *blocks* of records. The lanes take turns to give the rows of their next block, and the rows of a few
turns are shuffled together, as a *group*.

None of that depends on the ranks. They only divide the blocks between them: one rank encodes each, and sends the ids to
the others. So every rank has every row and every lane's cursor, and any mesh can go on from any other's.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice, repeat
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

from colo import compat
from colo.comm.mesh import world_rank, world_size
from colo.data.cache import Arrays
from colo.data.order import permute
from colo.data.parts import SourceParts
from colo.data.rows import Row
from colo.errors import ColoError

BLOCK_CHARS = 2**16
_GROUP_TURNS = 8
# Where there are more ranks than lanes, several read one lane and each encodes some of its blocks. Beyond this many,
# reading would take longer than encoding.
_LARGEST_TEAM = 16
_MOST_BARREN_RECORDS = 10_000  # in a row, before a stream is taken to have nothing to teach


class Encoded(NamedTuple):
    """What a block's records come to."""

    rows: list[Arrays]  # packed text is one row, not yet cut into windows
    warnings: dict[str, str]  # by their kind, of which the log shows the first
    stop_token_ids: set[int]


class Cursor(NamedTuple):
    """How far a lane has got."""

    part: int = 0  # among the lane's own
    block: int = 0  # of that part
    used: int = 0  # of that block's rows, or its tokens if they are packed


class RawBlock(NamedTuple):
    part: int
    number: int
    records: list[Row]


class EncodedBlock(NamedTuple):
    part: int
    number: int
    record_count: int
    encoded: Encoded


# What reading a lane's next block gives: the block, a fault in the data, or None at the lane's end.
Fetched = EncodedBlock | ColoError | None


@dataclass(frozen=True)
class StreamRecipe:
    """All that decides a stream's rows."""

    parts: SourceParts
    encode: Callable[[list[Row]], Encoded]
    width: int | None  # the tokens in a row, if the text is packed
    lanes: int
    seed: int | None  # None keeps the source's order
    first: tuple[int, int]  # the part and the record where training starts. Those before are held out.
    block_chars: int

    def blocks(self, pass_number: int, lane: int, cursor: Cursor) -> Iterator[RawBlock | ColoError | None]:
        """A lane's blocks from its cursor on. Its end, or a fault, is repeated for ever."""
        try:
            for own_part in count(cursor.part):
                part = own_part * self.lanes + lane
                if part >= self.parts.count:
                    break
                if self.seed is not None:
                    part = int(permute(np.array([part]), self.parts.count, f"{self.seed}/{pass_number}")[0])
                skipped = cursor.block if own_part == cursor.part else 0
                for number, records in islice(enumerate(self._blocks_of(part)), skipped, None):
                    yield RawBlock(own_part, number, records)
        except ColoError as error:
            yield from repeat(error)
        yield from repeat(None)

    def _blocks_of(self, part: int) -> Iterator[list[Row]]:
        first_part, first_record = self.first
        if part < first_part:
            return
        block, chars = [], 0
        for row in islice(self.parts.rows(part), first_record if part == first_part else 0, None):
            block.append(row)
            chars += size_of(row)
            if chars >= self.block_chars:
                yield block
                block, chars = [], 0
        if block:
            yield block


def size_of(row: Row) -> int:
    """A record's rough cost in characters. Lists, of ids or of messages, are not measured."""
    has_list = any(isinstance(value, list) for value in row.values.values())
    return max(row.count_characters(), 1024 if has_list else 64)


@dataclass
class Lane:
    cursor: Cursor | None  # None once it has ended
    skip: int = 0  # what is used already of the first block, after a resume
    leftover: np.ndarray | None = None  # the packed tokens that do not yet fill a row
    fetched: deque[Fetched] = field(default_factory=deque)
    reader: Iterator[RawBlock | ColoError | None] | None = None  # on the ranks that read this lane


class RowGroup(NamedTuple):
    """Rows from `state["position"]` on, and the state from which they can be made again."""

    state: dict[str, Any]
    rows: list[Arrays]
    encoded: list[Encoded]  # the blocks that they came from

    @property
    def start(self) -> int:
        return self.state["position"]

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)


def first_state(lanes: int, position: int = 0) -> dict[str, Any]:
    return {"position": position, "pass": 0, "pass_start": position, "turn": 0, "cursors": [list(Cursor())] * lanes}


# One for each default process group, of which a process may have several in turn.
_background_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _background_group() -> Any:
    """A gloo group of all ranks, for streams alone. The first call is collective."""
    if dist.group.WORLD not in _background_groups:
        _background_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=compat.world_timeout())
    return _background_groups[dist.group.WORLD]


class LaneReader:
    """Gives a stream's groups in order, from a state. If it works `together` with the other ranks, it is collective."""

    def __init__(self, recipe: StreamRecipe, state: dict[str, Any], together: bool) -> None:
        self._recipe = recipe
        self.position, self._pass = state["position"], state["pass"]
        self._pass_start, self._turn = state["pass_start"], state["turn"]
        cursors = [cursor and Cursor(*cursor) for cursor in state["cursors"]]
        self._lanes = [Lane(cursor, skip=cursor.used if cursor else 0) for cursor in cursors]

        self._rank, self._ranks = (world_rank(), world_size()) if together else (0, 1)
        self._team = min(max(1, self._ranks // recipe.lanes), _LARGEST_TEAM)
        self._group = None
        if self._ranks > 1:
            # Batches are made on a thread, whose collectives must not cross those of training.
            self._group = _background_group()

    def next_group(self) -> RowGroup:
        if not any(lane.cursor for lane in self._lanes):
            self._start_next_pass()
        cursors = [lane.cursor and list(lane.cursor) for lane in self._lanes]
        state = {"position": self.position, "pass": self._pass, "pass_start": self._pass_start, "turn": self._turn}
        group = RowGroup(state | {"cursors": cursors}, [], [])
        turns = 0
        while turns < _GROUP_TURNS and any(lane.cursor for lane in self._lanes):
            if self._lanes[self._turn].cursor and (rows := self._take_turn(self._lanes[self._turn], group)):
                group.rows.extend(rows)
                turns += 1
            self._turn = (self._turn + 1) % len(self._lanes)

        if self._recipe.seed is not None:
            order = permute(np.arange(len(group.rows)), len(group.rows), f"{self._recipe.seed}/group/{group.start}")
            group.rows[:] = [group.rows[index] for index in order.tolist()]
        self.position = group.stop
        return group

    def _start_next_pass(self) -> None:
        recipe = self._recipe
        if self.position == self._pass_start:
            if recipe.width:
                raise ColoError(
                    f"{recipe.parts.name} does not fill one row of {recipe.width} tokens. Lower data.seq_len, give "
                    "more text, or leave data.streaming unset."
                )
            raise self._nothing_to_learn("none of its rows has")
        self._pass, self._pass_start, self._turn = self._pass + 1, self.position, 0
        self._lanes = [Lane(Cursor()) for _ in self._lanes]

    def _nothing_to_learn(self, which: str) -> ColoError:
        return ColoError(
            f"{self._recipe.parts.name}: {which} a target to learn. Give rows with text or an answer, or raise "
            "data.seq_len if their prompts fill it."
        )

    def _take_turn(self, lane: Lane, group: RowGroup) -> list[Arrays]:
        """The rows of the lane's next block, or of as many as it takes to make a row. None are left at its end."""
        barren_records = 0
        while block := self._next_block(lane):
            group.encoded.append(block.encoded)
            rows, used = self._rows_of(lane, block.encoded.rows)
            if rows:
                lane.cursor = Cursor(block.part, block.number, used)
                return rows
            barren_records = 0 if block.encoded.rows else barren_records + block.record_count
            if barren_records > _MOST_BARREN_RECORDS:
                raise self._nothing_to_learn(f"none of {barren_records:,} rows in succession has")
        lane.cursor = None
        return []

    def _rows_of(self, lane: Lane, encoded: list[Arrays]) -> tuple[list[Arrays], int]:
        """The rows that a block completes, and how much of the block they use."""
        width = self._recipe.width
        skip, lane.skip = lane.skip, 0
        if width is None or not encoded:
            return encoded[skip:], len(encoded)
        own = encoded[0]["input_ids"]
        tokens = own[skip:] if lane.leftover is None else np.concatenate([lane.leftover, own])
        whole = len(tokens) // width * width
        # The first window takes all that earlier blocks left, so what is left now lies in this one.
        lane.leftover = tokens[whole:]
        return [{"input_ids": window} for window in tokens[:whole].reshape(-1, width)], len(own) - len(lane.leftover)

    def _next_block(self, lane: Lane) -> EncodedBlock | None:
        if not lane.fetched:
            self._fetch()
        # A fault is raised only when its turn comes, which is at the same row however far ahead the ranks have read.
        if isinstance(lane.fetched[0], ColoError):
            raise lane.fetched[0]
        block = lane.fetched.popleft()
        assert not isinstance(block, ColoError)
        return block

    def _fetch(self) -> None:
        """Gets blocks for the lane whose turn it is, and for as many of the next as keep each rank busy with one."""
        upcoming = [(self._turn + step) % len(self._lanes) for step in range(len(self._lanes))]
        wanted = [number for number in upcoming if self._lanes[number].cursor and not self._lanes[number].fetched]
        jobs = []  # each block's lane, its place in the lane's team, and the rank that has that place
        for number in wanted[: self._ranks]:
            for member in range(self._team):
                jobs.append((number, member, (number * self._team + member) % self._ranks))

        # All ranks encode before any sends, so that they work at the same time.
        results = [[self._encode(number, member) if rank == self._rank else None] for number, member, rank in jobs]
        for (number, _, rank), result in zip(jobs, results, strict=True):
            if self._ranks > 1:
                dist.broadcast_object_list(result, rank, self._group, device=torch.device("cpu"))
            self._lanes[number].fetched.extend(result)

    def _encode(self, number: int, member: int) -> Fetched:
        """Reads a block for each member of a lane's team, and encodes this member's."""
        lane = self._lanes[number]
        if lane.reader is None:
            assert lane.cursor is not None
            lane.reader = self._recipe.blocks(self._pass, number, lane.cursor)
        raw = list(islice(lane.reader, self._team))[member]
        if not isinstance(raw, RawBlock):
            return raw
        try:
            return EncodedBlock(raw.part, raw.number, len(raw.records), self._recipe.encode(raw.records))
        except ColoError as error:
            return error
