"""One source's rows, read with progress and encoded into the cache."""

import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from tqdm import tqdm

from colo.data.cache import Arrays, Store, cache_folder, cached
from colo.data.corpus import Encoding
from colo.data.images import image_path
from colo.data.rows import Columns, Row
from colo.data.settings import Data
from colo.data.sources import ImageFolder, Source, digest_files
from colo.errors import ColoError
from colo.tasks.base import Tally, Task
from colo.tasks.chat import has_message_lists, read_messages

logger = logging.getLogger(__name__)

_PROGRESS_LINE_S = 15
_KINDS = {"ids": "token ids", "packed": "plain text", "answers": "a prompt or messages"}


@dataclass
class Reader:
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
        if row.kind != self.first.kind:
            this, that = (_KINDS.get(each.kind, "text") for each in (row, self.first))
            raise row.error(
                f"this row holds {this}, but {self.first.where} holds {that}. Give every row the same columns."
            )

    @cached_property
    def _key(self) -> list[Any]:
        """All that decides which rows are read."""
        data = self.data
        key = [self.source.digest(), self.columns.forms, self.columns.named, data.encoding, data.delimiter, data.quoted]
        if self.first.kind == "image" and not isinstance(self.source, ImageFolder):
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
                size = sum(len(value) for value in row.values.values() if isinstance(value, str))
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

    def alphabet(self) -> str:
        def scan(facts: dict[str, Any]) -> list[Arrays]:
            seen = set("\n")
            for row in self._rows("Scanning"):
                is_chat = row.kind == "answers" and ("messages" in row.values or has_message_lists(row))
                for role in row.values.keys() & {"text", "text_pair", "prompt", "completion", "messages"}:
                    if is_chat:
                        seen.update(*(f"{turn['role']}:{turn['content']}" for turn in read_messages(row, role)))
                    else:
                        seen.update(row.text(role))
            facts["alphabet"] = "".join(sorted(seen))
            return []

        return cached(cache_folder(self.data.cache_dir), ["alphabet", self._key], scan).facts["alphabet"]

    def encode(self, task: Task, encoding: Encoding) -> Store:
        def run(facts: dict[str, Any]) -> Iterator[Arrays]:
            tally = Tally()

            def counted() -> Iterator[Row]:
                for row in self._rows("Encoding"):
                    tally.counts["read"] += row.first
                    yield row

            yield from task.encode(counted(), encoding, tally)
            facts.update(counts=tally.counts, first=tally.first, labels=tally.labels)
            facts["stop_token_ids"] = sorted(tally.stop_token_ids)

        how = {
            "task": [task.name, task.recipe()],
            "seq_len": None if encoding.kind == "packed" else encoding.seq_len,
            "ids": encoding.vocab_size if encoding.kind == "ids" else None,
            "tokenizer": encoding.tokenizer.fingerprint() if encoding.tokenizer and encoding.kind != "ids" else None,
            "image": encoding.image and asdict(encoding.image),
        }
        return cached(cache_folder(self.data.cache_dir), [self._key, how], run)
