"""Token classification: one tag for each word, as in named-entity recognition."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from colo.data.cache import Arrays
from colo.data.cells import as_list
from colo.data.corpus import IGNORE, Corpus, Encoding
from colo.data.rows import Form, Row
from colo.data.tokenizer import Pretrained, Tokenizer
from colo.tasks import figures
from colo.tasks.base import Tally, Task, tokenizer_of
from colo.tasks.labels import read_label


@dataclass(frozen=True)
class TokenClassification(Task):
    """A word's first piece carries its tag, and its other pieces are no targets."""

    name = "token_classification"
    classifies = True
    forms = (
        Form(
            "words",
            ("tokens", "tags"),
            (),
            {"tokens": ("words",), "tags": ("ner_tags", "labels", "label", "upos", "pos_tags")},
        ),
    )

    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        tokenizer = tokenizer_of(encoding)
        room = encoding.seq_len - len(tokenizer.prefix) - len(tokenizer.suffix)
        for row in rows:
            words = [row.as_text(word, "a word") for word in items_or_words(row, "tokens")]
            tags = items_or_words(row, "tags")
            if len(words) != len(tags):
                raise row.error(f"{len(words)} words but {len(tags)} tags. Give one tag for each word.")

            ids: list[int] = []
            labels: list[int] = []
            for pieces, tag in zip(_pieces_of(words, tokenizer), tags, strict=True):
                if len(pieces):  # a word of only spaces or control characters has none
                    label = IGNORE if str(tag) == str(IGNORE) else _number_of(row, tag, tally)
                    ids += pieces.tolist()
                    labels += [label] + [IGNORE] * (len(pieces) - 1)
            if len(ids) > room:
                tally.note("truncated", row)
            if all(label == IGNORE for label in labels[:room]):
                tally.note("no_targets" if ids else "empty", row)
                continue
            before, after = [IGNORE] * len(tokenizer.prefix), [IGNORE] * len(tokenizer.suffix)
            yield {
                "input_ids": np.array([*tokenizer.prefix, *ids[:room], *tokenizer.suffix], np.int32),
                "labels": np.array([*before, *labels[:room], *after], np.int32),
            }

    def blank_row(self, encoding: Encoding) -> Arrays:
        ids = super().blank_row(encoding)["input_ids"]
        return {"input_ids": ids, "labels": np.zeros_like(ids)}

    def metrics_for(self, corpus: Corpus) -> Any:
        return functools.partial(figures.count_entities, tags=corpus.label_names or ())

    def figures(self, means: dict[str, float]) -> dict[str, float]:
        return figures.f1_figures(means) if "_both" in means else {}


def items_or_words(row: Row, role: str) -> list[Any]:
    """A list, or a cell that has its items between spaces."""
    value = row.values[role]
    if as_list(value) is None and not (isinstance(value, str) and " ... " in value and value.startswith("[")):
        return row.text(role).split()
    return row.items(role)


def _pieces_of(words: list[str], tokenizer: Tokenizer) -> list[np.ndarray]:
    """Each word's ids, as it has them in a sentence: after a space, unless it is the first."""
    spaced = words[:1] + [f" {word}" for word in words[1:]]
    if isinstance(tokenizer, Pretrained) and len(tokenizer.encode([" a"])[0]) > len(tokenizer.encode(["a"])[0]):
        spaced = words  # this tokenizer puts a space before any text by itself, and a second would be a piece
    return tokenizer.encode(spaced) if words else []


def _number_of(row: Row, tag: Any, tally: Tally) -> int:
    """The tag's place among those seen so far. A dataset that lists its tags stores their numbers."""
    if row.classes and isinstance(tag, int) and 0 <= tag < len(row.classes):
        tag = row.classes[tag]
    return int(read_label(replace(row, values={"label": tag}), tally)[0])
