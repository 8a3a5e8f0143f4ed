"""Files as text: compression, encodings, line ends, and plain text in pieces."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from colo.data.rows import MAX_RECORD_CHARS, Row, too_large
from colo.errors import ColoError

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
PIECE_CHARS = 2**14  # the most of a long text that is tokenized at once
_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)


class ByteSpan(NamedTuple):
    """Some bytes of an uncompressed UTF-8 file, which a stream reads without those before them."""

    start: int
    stop: int
    is_last: bool


def name_of(path: Path, span: ByteSpan | None) -> str:
    """What messages call the text whose lines they count."""
    return f"{path} from byte {span.start}" if span and span.start else str(path)


def suffix_of(path: Path) -> str:
    """The suffix that names the format: `.csv` for `Rows.CSV.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSIONS else suffix


@contextmanager
def open_bytes(path: Path, decompress: bool = True) -> Iterator[IO[bytes]]:
    """The file's content, decompressed if its suffix says so."""
    opener = COMPRESSIONS.get(path.suffix.lower(), open) if decompress else open
    try:
        with opener(path, "rb") as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ColoError(f"{path} cannot be read: {error}. Check that it is whole and readable.") from None


@contextmanager
def open_text(path: Path, encoding: str | None, span: ByteSpan | None = None) -> Iterator[IO[str]]:
    """The file without its byte-order mark, and with every line end as a line feed."""
    with open_bytes(path) as stream:
        if span:
            stream.seek(span.start)
            stream = io.BytesIO(stream.read(span.stop - span.start))
        # The standard library's reader of byte-order marks is in `json`. It answers "utf-8" where there is none.
        detected = json.detect_encoding(stream.read(4))
        stream.seek(0)
        if encoding is None or detected != "utf-8":
            encoding = detected
        text = io.TextIOWrapper(stream, encoding)
        try:
            yield text
        except UnicodeError:
            stream.seek(0)
            line = _first_undecodable_line(io.TextIOWrapper(stream, encoding, errors="replace"))
            raise ColoError(
                f"{name_of(path, span)}, line {line}: this is not {encoding} text. Save the file as UTF-8, "
                "or name its encoding, such as data.encoding=cp1252."
            ) from None


def _first_undecodable_line(stream: IO[str]) -> int:
    """A decoding error gives a place in the decoder's own block, so the file is read again to find the line."""
    line = 1
    while block := stream.read(PIECE_CHARS):
        before, found, _ = block.partition("\ufffd")
        line += before.count("\n")
        if found:
            break
    return line


def lines_of(stream: IO[str], path: Path | str) -> Iterator[str]:
    """The stream's lines. One past the limit is refused before it is read whole."""
    number = 0
    while line := stream.readline(MAX_RECORD_CHARS + 2):
        number += 1
        if len(line) > MAX_RECORD_CHARS + 1:
            raise too_large(f"{path}, line {number}")
        # Files joined with `cat` keep their byte-order marks.
        yield line.removeprefix("\ufeff")


def cut_point(text: str, start: int = 0) -> int:
    """Where a piece that begins at `start` should end: before a space between words, which no token spans."""
    stop = start + PIECE_CHARS
    if stop >= len(text):
        return len(text)
    if gap := _LAST_WORD_GAP.match(text, start, stop):
        return gap.end()
    line_end = text.rfind("\n", start + 1, stop)
    return line_end if line_end > 0 else stop


def read_plain_text(path: Path, kind: str, encoding: str | None, span: ByteSpan | None = None) -> Iterator[Row]:
    """The file as one document that ends in one line feed, in pieces so that it may be of any size."""
    held = ""  # what has been read and not yet given out
    line = 1  # where that starts
    name = name_of(path, span)
    first = span is None or span.start == 0
    with open_text(path, encoding, span) as stream:
        while block := stream.read(PIECE_CHARS):
            held += block
            if "\0" in block:
                line += held.partition("\0")[0].count("\n")
                raise ColoError(
                    f"{name}, line {line}: a zero byte, so this is not plain text. "
                    "Give text, JSON Lines, JSON, CSV, TSV or Parquet, under its usual suffix."
                )
            while len(held) > 2 * PIECE_CHARS:
                cut = cut_point(held)
                yield Row(f"{name}, line {line}", kind, {"text": held[:cut]}, first, last=False)
                line += held.count("\n", 0, cut)
                held, first = held[cut:], False
    if span and not span.is_last:
        yield Row(f"{name}, line {line}", kind, {"text": held}, first, last=False)
    elif held.strip() or not first:
        yield Row(f"{name}, line {line}", kind, {"text": held.rstrip("\n") + "\n"}, first)
