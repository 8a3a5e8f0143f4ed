"""One source's rows, read with progress and encoded into the cache."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from tqdm import tqdm

from colo.data.cache import Arrays, RowStore, cache_folder, cached
from colo.data.columns import Columns
from colo.data.corpus import Encoding
from colo.data.grey_levels import GreyRange
from colo.data.images import image_path, wide_levels
from colo.data.rows import Row
from colo.data.settings import Data
from colo.data.sources import ImageFolder, Source, digest_files
from colo.errors import ColoError
from colo.tasks.base import Tally, Task
from colo.tasks.labels import is_unlabelled, plain_label
from colo.tasks.messages import answer_rows, is_conversation, read_conversation
from colo.tasks.tagging import items_or_words

logger = logging.getLogger(__name__)

_PROGRESS_LINE_S = 15
_KINDS = {"ids": "token ids", "packed": "plain text", "answers": "a prompt or messages"}


@dataclass
class Reader:
    """Makes the passes over one source. Each pass's result is cached under the source's content."""

    source: Source
    columns: Columns
    data: Data

    def __post_init__(self) -> None:
        self._stamp = self.source.stamp()

    @cached_property
    def first(self) -> Row:
        for row in self.source.rows(self.columns, self.data):
            return row
        raise ColoError(f"{self.source.name} holds no rows. Give a file with data in it.")

    def check_kind(self, row: Row) -> None:
        """Refuse a row that cannot be in one corpus with the first."""
        require_same_kind(row, self.first)

    @cached_property
    def _key(self) -> list[Any]:
        """All that decides which rows are read."""
        columns, data = self.columns, self.data
        key: list[Any] = [self.source.digest(), columns.forms, columns.named, columns.ignored, data.ignore_labels]
        key += [data.encoding, data.delimiter, data.quoted]
        if self.first.kind == "image" and not isinstance(self.source, ImageFolder):
            # A table's images may change while the table stays as it is.
            paths = map(image_path, self.source.rows(self.columns, data))
            key.append(digest_files(("", path) for path in paths if path and path.is_file()))
        return key

    def _rows(self, doing: str) -> Iterator[Row]:
        """Every row, with progress: a bar on a terminal, and a line now and then elsewhere."""
        title = f"{doing} {self.source.name}"
        shown = time.monotonic()
        chars = 0
        on_terminal = sys.stderr.isatty()
        with tqdm(desc=title, unit=" chars", unit_scale=True, delay=1, leave=False, disable=not on_terminal) as bar:
            for row in self.source.rows(self.columns, self.data):
                self.check_kind(row)
                size = row.count_characters()
                chars += size
                if on_terminal:
                    bar.set_postfix_str(row.where[-40:], refresh=False)
                    bar.update(size or 1)
                elif time.monotonic() - shown > _PROGRESS_LINE_S:
                    shown = time.monotonic()
                    logger.info("%s: %.0f million characters so far, at %s.", title, chars / 1e6, row.where)
                yield row
        if self.source.stamp() != self._stamp:
            raise ColoError(f"{self.source.name} changed while it was being read. Run again once it is whole.")

    def _cached(self, what: object, make: Callable[[dict[str, Any]], Iterable[Arrays]]) -> RowStore:
        return cached(cache_folder(self.data.cache_dir), [self._key, what], make)

    def alphabet(self) -> str:
        """Every character of the rows' text, for the `chars` tokenizer."""

        def scan(facts: dict[str, Any]) -> list[Arrays]:
            seen = set("\n")
            for row in self._rows("Scanning"):
                for each in answer_rows(row):
                    seen.update(*_texts_of(each, with_template=self.data.chat_template is not None))
            facts["alphabet"] = "".join(sorted(seen))
            return []

        return self._cached(["alphabet", self.data.chat_template is not None], scan).facts["alphabet"]

    def grey_range(self) -> GreyRange:
        """The range of levels in the images that are grey and wider than 8 bits."""

        def scan(facts: dict[str, Any]) -> list[Arrays]:
            seen = GreyRange()
            for row in self._rows("Scanning"):
                if (levels := wide_levels(row)) is not None:
                    seen = seen.including(levels)
            facts.update(asdict(seen))
            return []

        return GreyRange(**self._cached("grey range", scan).facts)

    def encode(self, task: Task, encoding: Encoding) -> RowStore:
        """The encoded rows. The store's `facts` are those of the `Tally`."""

        def run(facts: dict[str, Any]) -> Iterator[Arrays]:
            tally = Tally()
            yield from task.encode(self._rows_to_encode(tally), encoding, tally)
            facts.update(counts=tally.counts, first=tally.first, labels=tally.labels)
            facts["stop_token_ids"] = sorted(tally.stop_token_ids)

        return self._cached(recipe_of(task, encoding), run)

    def _rows_to_encode(self, tally: Tally) -> Iterator[Row]:
        ignored_labels = {plain_label(str(label)) for label in self.data.ignore_labels}
        for row in self._rows("Encoding"):
            if row.first:  # the pieces of a long text count as one row
                tally.counts["read"] += 1
            if "label" in row.values and is_unlabelled(row, ignored_labels):
                tally.note("unlabelled", row)
            else:
                yield row


def require_same_kind(row: Row, first: Row) -> None:
    if row.kind != first.kind:
        this, that = (_KINDS.get(each.kind, "text") for each in (row, first))
        raise row.error(f"this row holds {this}, but {first.where} holds {that}. Give every row the same columns.")


def recipe_of(task: Task, encoding: Encoding) -> dict[str, Any]:
    """All that decides how rows are encoded, and no more, so that the cache outlasts a change to anything else."""
    recipe: dict[str, Any] = {"task": [task.name, task.recipe()]}
    if encoding.kind != "packed":  # packed text is cut into rows only as it is read
        recipe["seq_len"] = encoding.seq_len
    if encoding.kind == "ids":
        recipe["vocab_size"] = encoding.vocab_size
    elif encoding.tokenizer:
        recipe["tokenizer"] = encoding.tokenizer.fingerprint()
        recipe["chat_template"] = encoding.tokenizer.chosen_template
    if encoding.image:
        recipe["image"] = asdict(encoding.image)
    return recipe


def _texts_of(row: Row, with_template: bool) -> list[str]:
    """The texts in a row that a tokenizer may be given."""
    if "tokens" in row.values:
        return [" ", *map(str, items_or_words(row, "tokens"))]
    if row.kind != "answers" or not (with_template or is_conversation(row)):
        roles = row.values.keys() & {"text", "text_pair", "system", "instruction", "prompt", "input", "completion"}
        return [row.text(role) for role in roles]
    conversation = read_conversation(row)
    texts = [f"{message['role']}:{message['content']}" for message in conversation.messages]
    if with_template:
        texts.append(json.dumps([conversation.messages, conversation.options], ensure_ascii=False, default=str))
    return texts
