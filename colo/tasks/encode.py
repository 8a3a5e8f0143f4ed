"""The ways of turning rows into ids that several tasks share."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from colo.data.cache import Arrays
from colo.data.corpus import IGNORE, Encoding
from colo.data.rows import Row
from colo.data.text import cut_point
from colo.data.tokenizer import Pretrained, Tokenizer
from colo.tasks.base import Tally, tokenizer_of

_BATCH_CHARS = 2**18
_BATCH_ROWS = 256


def batched(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Enough rows at a time for a tokenizer to use its threads, and few enough to keep memory flat."""
    batch: list[Row] = []
    chars = 0
    for row in rows:
        batch.append(row)
        chars += sum(len(value) for value in row.values.values() if isinstance(value, str))
        if chars >= _BATCH_CHARS or len(batch) == _BATCH_ROWS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def head(row: Row, role: str, encoding: Encoding) -> str:
    """As much of a text as could possibly fit in a row, so that a huge cell is not tokenized only to be cut."""
    return row.text(role)[: 2**16 + 128 * encoding.seq_len]


def enclose(ids: Sequence[int], prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
    """`ids` between special ids, which appear once even if the text spelt them out."""
    ids, prefix, suffix = list(ids), list(prefix), list(suffix)
    start = [] if ids[: len(prefix)] == prefix else prefix
    end = [] if ids[len(ids) - len(suffix) :] == suffix else suffix
    return start + ids + end


def enclose_within(ids: np.ndarray, prefix: Sequence[int], suffix: Sequence[int], limit: int) -> tuple[list[int], bool]:
    """The same, cut to `limit` with the suffix kept, and whether it was cut."""
    whole = enclose(ids.tolist(), prefix, suffix)
    if len(whole) <= limit:
        return whole, False
    return whole[: limit - len(suffix)] + list(suffix), True


def end_of_text(tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(["\n"])[0].tolist() if tokenizer.eos_id is None else [tokenizer.eos_id]


def _pieces(rows: Iterable[Row], tally: Tally) -> Iterator[Row]:
    for row in rows:
        text = row.text("text")
        if row.first and row.last and not text.strip():
            tally.note("empty", row)
            continue
        start = 0
        while start < len(text):
            stop = cut_point(text, start)
            first, last = row.first and start == 0, row.last and stop == len(text)
            yield Row(row.where, row.kind, {"text": text[start:stop]}, first, last)
            start = stop


def pack(rows: Iterable[Row], tokenizer: Tokenizer, prefix: Sequence[int], tally: Tally) -> Iterator[Arrays]:
    """Documents end to end, each between `prefix` and the end token."""
    start, end = np.array(prefix, tokenizer.dtype), np.array(end_of_text(tokenizer), tokenizer.dtype)
    # Some tokenizers mark the start of whatever they are given. A piece from the middle of a document is therefore
    # tokenized after a letter, whose own ids are then dropped.
    anchor = "a" if isinstance(tokenizer, Pretrained) and "a" in tokenizer.as_transformers().get_vocab() else ""
    anchor_ids = tokenizer.encode([anchor])[0]
    for batch in batched(_pieces(rows, tally)):
        texts = [row.values["text"] for row in batch]
        anchored = [bool(anchor) and not row.first and text[0] in " \n" for row, text in zip(batch, texts, strict=True)]
        encoded = tokenizer.encode([anchor * on + text for on, text in zip(anchored, texts, strict=True)])
        for row, on, ids in zip(batch, anchored, encoded, strict=True):
            if on:
                apart = np.array_equal(ids[: len(anchor_ids)], anchor_ids)
                ids = ids[len(anchor_ids) :] if apart else tokenizer.encode([row.values["text"]])[0]
            if row.first and start.size and not np.array_equal(ids[: start.size], start):
                ids = np.concatenate([start, ids])
            if row.last and end.size and ids[-end.size :].tobytes() != end.tobytes():
                ids = np.concatenate([ids, end])
            yield {"input_ids": ids}


def read_ids(row: Row, role: str, encoding: Encoding) -> np.ndarray:
    items = row.items(role)
    if not items:
        raise row.error(f"'{role}' is empty. Give it ids, or remove the row.")
    limit = encoding.vocab_size or 2**31
    if set(map(type, items)) != {int}:
        for item in items:
            if not (type(item) is int or (isinstance(item, float) and item.is_integer())):
                raise row.error(f"'{role}' must be a flat list of whole numbers, but it holds {item!r:.40}.")
    if min(items) < 0 or max(items) >= limit:
        for item in items:
            if not 0 <= item < limit and not (role == "labels" and item == IGNORE):
                raise row.error(
                    f"'{role}' holds {item}, but the model's ids run from 0 to {limit - 1}"
                    f"{' (-100 is an ignored label)' * (role == 'labels')}. Use ids from this model's tokenizer."
                )
    return np.array(items, np.int32)


def _read_aligned_ids(row: Row, encoding: Encoding, shift: int) -> tuple[np.ndarray, np.ndarray]:
    """`input_ids` with a label for each, less any padding that an `attention_mask` marks."""
    ids = read_ids(row, "input_ids", encoding)
    # Without a shift, ids that stood in for missing labels would teach the model to copy its input.
    labels = ids if shift and row.values.get("labels") in (None, "") else read_ids(row, "labels", encoding)
    if len(labels) != len(ids):
        raise row.error(f"{len(ids)} input_ids but {len(labels)} labels. Give one label for each, -100 to ignore it.")
    kept = unpadded(row, len(ids))
    return ids[kept], labels[kept]


def unpadded(row: Row, length: int) -> np.ndarray:
    if row.values.get("attention_mask") in (None, ""):
        return np.ones(length, bool)
    mask = row.items("attention_mask")
    if len(mask) != length or 1 not in mask or any(item not in (0, 1) for item in mask):
        raise row.error(f"'attention_mask' must be {length} ones and zeros, one for each id, and not all zeros.")
    return np.array(mask, bool)


def given_ids(rows: Iterable[Row], encoding: Encoding, tally: Tally, shift: int) -> Iterator[Arrays]:
    """Rows of ids as they are. One with no target keeps its place, with no weight."""
    limit = encoding.seq_len
    for row in rows:
        ids, labels = _read_aligned_ids(row, encoding, shift)
        if len(ids) > limit:
            tally.note("truncated", row)
        if not (labels[shift:limit] != IGNORE).any():
            tally.note("targets_cut" if (labels[limit:] != IGNORE).any() else "no_targets", row)
        yield {"input_ids": ids[:limit], "labels": labels[:limit]}


def encode_texts(rows: Sequence[Row], role: str, encoding: Encoding, before: str = "") -> list[np.ndarray]:
    return tokenizer_of(encoding).encode([before + head(row, role, encoding) for row in rows])
