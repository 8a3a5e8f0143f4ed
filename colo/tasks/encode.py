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
        chars += row.count_characters()
        if chars >= _BATCH_CHARS or len(batch) == _BATCH_ROWS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def head(row: Row, role: str, encoding: Encoding) -> str:
    """As much of a role's text as could possibly fit in a row."""
    return clip(row.text(role), encoding)


def clip(text: str, encoding: Encoding) -> str:
    """Spares tokenizing a huge cell only to cut it. No token is taken to be longer than 128 characters."""
    return text[: 2**16 + 128 * encoding.seq_len]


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
    """The ids that end a document: the end token, or a line feed where there is none."""
    if tokenizer.eos_id is None:
        return tokenizer.encode(["\n"])[0].tolist()
    return [tokenizer.eos_id]


def _pieces(rows: Iterable[Row], tally: Tally) -> Iterator[Row]:
    """The documents, cut where no token spans the cut, into pieces that take little memory to tokenize."""
    for row in rows:
        text = row.text("text")
        if column := row.first_echo_not_in(text):
            tally.note("column_left_out", row, repr(column))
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
    anchor = _anchor_for(tokenizer)
    for batch in batched(_pieces(rows, tally)):
        for piece, ids in zip(batch, _encode_pieces(batch, tokenizer, anchor), strict=True):
            # A text may spell out its own start and end tokens.
            if piece.first and start.size and not np.array_equal(ids[: start.size], start):
                ids = np.concatenate([start, ids])
            if piece.last and end.size and not np.array_equal(ids[-end.size :], end):
                ids = np.concatenate([ids, end])
            yield {"input_ids": ids}


def _anchor_for(tokenizer: Tokenizer) -> str:
    """A letter to put before a piece from the middle of a document, or "" if none is needed.

    Some tokenizers mark the start of whatever they are given. The letter takes that mark, and its ids are dropped.
    """
    if isinstance(tokenizer, Pretrained) and "a" in tokenizer.as_transformers().get_vocab():
        return "a"
    return ""


def _encode_pieces(pieces: list[Row], tokenizer: Tokenizer, anchor: str) -> Iterator[np.ndarray]:
    """The ids that each piece would have inside its whole document."""
    texts = []
    for piece in pieces:
        text = piece.values["text"]
        starts_between_words = not piece.first and text[0] in " \n"
        texts.append(anchor + text if starts_between_words else text)
    anchor_ids, *encoded = tokenizer.encode([anchor, *texts])
    for piece, text, ids in zip(pieces, texts, encoded, strict=True):
        if len(text) == len(piece.values["text"]):
            yield ids
        elif np.array_equal(ids[: len(anchor_ids)], anchor_ids):
            yield ids[len(anchor_ids) :]
        else:
            # The anchor merged with the text, so the piece is better off without it.
            yield tokenizer.encode([piece.values["text"]])[0]


def read_ids(row: Row, role: str, encoding: Encoding) -> np.ndarray:
    """A list of ids that the model has. Rows are long, so each is searched item by item only to name a fault."""
    items = row.items(role)
    if not items:
        raise row.error(f"'{role}' is empty. Give it ids, or remove the row.")
    if set(map(type, items)) != {int}:
        for item in items:
            if not (type(item) is int or (isinstance(item, float) and item.is_integer())):
                raise row.error(f"'{role}' must be a flat list of whole numbers, but it holds {item!r:.40}.")
    limit = encoding.vocab_size or 2**31
    if min(items) < 0 or max(items) >= limit:
        for item in items:
            if not 0 <= item < limit and not (role == "labels" and item == IGNORE):
                hint = " (-100 is an ignored label)" if role == "labels" else ""
                raise row.error(
                    f"'{role}' holds {item}, but the model's ids run from 0 to {limit - 1}{hint}. "
                    "Use ids from this model's tokenizer."
                )
    return np.array(items, np.int32)


def _read_aligned_ids(row: Row, encoding: Encoding, shift: int) -> tuple[np.ndarray, np.ndarray]:
    """`input_ids` with a label for each, less any padding that an `attention_mask` marks."""
    ids = read_ids(row, "input_ids", encoding)
    # Without a shift, ids that stood in for missing labels would teach the model to copy its input.
    labels = ids if shift and not row.has("labels") else read_ids(row, "labels", encoding)
    if len(labels) != len(ids):
        raise row.error(f"{len(ids)} input_ids but {len(labels)} labels. Give one label for each, -100 to ignore it.")
    kept = unpadded(row, len(ids))
    return ids[kept], labels[kept]


def unpadded(row: Row, length: int) -> np.ndarray:
    """For each of a row's `length` ids, whether it is real and not padding."""
    if not row.has("attention_mask"):
        return np.ones(length, bool)
    mask = row.items("attention_mask")
    if len(mask) != length or 1 not in mask or any(item not in (0, 1) for item in mask):
        raise row.error(f"'attention_mask' must be {length} ones and zeros, one for each id, and not all zeros.")
    return np.array(mask, bool)


def given_ids(rows: Iterable[Row], encoding: Encoding, tally: Tally, shift: int) -> Iterator[Arrays]:
    """Rows of ids as they are. One with no target keeps its place, with no weight.

    `shift` is 1 where the model predicts each label from the ids before it, so that the first is no target.
    """
    limit = encoding.seq_len
    for row in rows:
        ids, labels = _read_aligned_ids(row, encoding, shift)
        if len(ids) > limit:
            tally.note("truncated", row)
        if not (labels[shift:limit] != IGNORE).any():
            tally.note("targets_cut" if (labels[limit:] != IGNORE).any() else "no_targets", row)
        yield {"input_ids": ids[:limit], "labels": labels[:limit]}


def encode_texts(rows: Sequence[Row], role: str, encoding: Encoding, before: str = "") -> list[np.ndarray]:
    """The ids of each row's text in that role, with no special id added."""
    return tokenizer_of(encoding).encode([before + head(row, role, encoding) for row in rows])
