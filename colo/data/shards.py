"""Token shards: files of ready-made ids, as nanoGPT, llm.c and `numpy.save` write them, read where they lie."""

from __future__ import annotations

import logging
import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from colo.data import split_names
from colo.data.cache import RowStore
from colo.data.id_limit import IdLimit
from colo.data.text import COMPRESSIONS, open_bytes, suffix_of
from colo.errors import ColoError

logger = logging.getLogger(__name__)

SUFFIXES = {".bin", ".npy"}
# Up front, a source is read whole if it has at most SPANS * SPAN_TOKENS ids, and otherwise in that many even spans.
SPANS, SPAN_TOKENS = 256, 2**16

# llm.c's header is 256 int32: a magic number, a version, the number of tokens, and zeros.
_LLM_C_BYTES = 1024
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"\x80\x02\x8a\x0a": "a pickle, as torch.save wrote",
    b"version https://git-lfs": "a Git LFS pointer, and not the file itself",
    (20240522).to_bytes(4, "little"): "one of llm.c's files of evaluation questions",
    (20240326).to_bytes(4, "little"): "one of llm.c's files of weights",
    (20240328).to_bytes(4, "little"): "llm.c's tokenizer",
}
# What the scripts that write shards leave beside them.
_SIDECAR = re.compile(r"(meta|metadata|index|info|manifest|stats|vocab|merges|tokenizer|\w*config|\w*tokens(_map)?)")


def is_shard(path: Path) -> bool:
    return suffix_of(path) in SUFFIXES


def shards_or_others(files: Sequence[Path], others: list[Path]) -> list[Path]:
    """Which of a folder's files are its data: the shards among them, or the `others` that hold text or records."""
    shards = [file for file in files if is_shard(file)]
    if not shards:
        return others
    rivals = [file for file in others if not _SIDECAR.fullmatch(file.stem.lower())]
    if not rivals:
        return shards
    # nanoGPT leaves input.txt beside the train.bin and val.bin that it made from it.
    is_raw_text = all(suffix_of(file) == ".txt" for file in rivals) and not split_names.divide_files(rivals)
    if is_raw_text and split_names.divide_files(shards):
        return shards
    logger.warning(
        "%s is passed over for %s. To train on token shards, name them by a glob.", shards[0], rivals[0].name
    )
    return others


@dataclass(frozen=True)
class TokenShard:
    """Where one file keeps its ids."""

    path: Path
    dtype: np.dtype
    offset: int  # the bytes of its header
    tokens: int
    row_length: int | None = None  # of an array of [rows, length]

    @classmethod
    def open(cls, path: Path, token_dtype: str | None) -> TokenShard:
        """A header says what type the ids have. `token_dtype` is for a file with none, whatever its suffix."""
        if path.suffix.lower() in COMPRESSIONS:
            raise ColoError(f"{path} is a compressed token shard, which cannot be read in place. Decompress it.")
        path = path.absolute()
        with open_bytes(path) as stream:
            size = path.stat().st_size
            start = stream.read(_LLM_C_BYTES)
            for magic, what in _OTHER_FORMATS.items():
                if start.startswith(magic):
                    raise ColoError(f"{path} is not a token shard: it is {what}. Give a flat array of token ids.")
            if start.startswith(np.lib.format.MAGIC_PREFIX):
                shard = _numpy_shard(path, stream)
            elif dtype := _LLM_C_DTYPES.get(int.from_bytes(start[:4], "little")):
                shard = cls(path, np.dtype(dtype), _LLM_C_BYTES, int.from_bytes(start[8:12], "little"))
            else:
                shard = _bare_shard(path, size, start, token_dtype)
        expected = shard.offset + shard.tokens * shard.dtype.itemsize
        if size != expected:
            raise ColoError(
                f"{path} is {size:,} bytes long, but its header gives {shard.tokens:,} tokens of {shard.dtype.name}, "
                f"which make {expected:,}. Write or fetch it again."
            )
        if not shard.tokens:
            raise ColoError(f"{path} holds no tokens. Write it again, or remove it.")
        return shard

    def read(self, start: int, stop: int, limit: IdLimit) -> np.ndarray:
        """These ids, checked. Only they are mapped, so neither resident pages nor open files pile up over a run."""
        try:
            mapped = np.memmap(self.path, self.dtype, "r", self.offset + start * self.dtype.itemsize, (stop - start,))
        except (OSError, ValueError) as error:
            raise ColoError(f"{self.path} cannot be read ({error}). Was it moved or cut short while in use?") from None
        if (index := limit.first_outside(mapped)) is not None:
            hint = "" if self.offset else f"If the file's ids are not {self.dtype.name}, set data.token_dtype."
            raise limit.refusal(f"{self.path}, at token {start + index:,},", int(mapped[index]), hint)
        return np.array(mapped, np.int32)


def _numpy_shard(path: Path, stream: IO[bytes]) -> TokenShard:
    formats = np.lib.format
    stream.seek(0)
    try:
        is_first_version = formats.read_magic(stream) == (1, 0)
        read_header = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
        shape, is_by_column, dtype = read_header(stream)
    except ValueError as error:
        raise ColoError(f"{path} is not a whole NumPy file ({error}). Write or fetch it again.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2):
        raise ColoError(
            f"{path} holds {dtype.name} of shape {list(shape)}. A token shard holds whole numbers, as [tokens] or "
            "[rows, length]."
        )
    if is_by_column:
        raise ColoError(f"{path} is stored by column (Fortran order). Save numpy.ascontiguousarray of it.")
    is_rows = len(shape) == 2 and min(shape) > 1
    return TokenShard(path, dtype, stream.tell(), math.prod(shape), shape[1] if is_rows else None)


def _bare_shard(path: Path, size: int, start: bytes, token_dtype: str | None) -> TokenShard:
    """A file that is nothing but ids. `start` is its first bytes."""
    dtype = np.dtype(token_dtype or "uint16").newbyteorder("<")
    if size % dtype.itemsize:
        length = "an odd length" if size % 2 else "a length"
        raise ColoError(
            f"{path} has {length} of {size:,} bytes, which is no whole number of {dtype.name} tokens "
            f"({dtype.itemsize} bytes each). It was cut short, or needs another data.token_dtype."
        )
    if token_dtype is None and size % 4 == 0 and len(start) >= 128:
        # Read as uint16, a wider id falls into its low half and zeros, all of which pass for ids.
        halves = np.frombuffer(start, "<u2")
        if halves[1::2].max() <= 3 < halves[::2].max():
            likely = "uint32" if halves[2::4].any() else "int64"
            raise ColoError(
                f"{path} does not look like uint16: every second id would be 0 or nearly so. Set "
                f"data.token_dtype={likely}, or data.token_dtype=uint16 if that is right after all."
            )
    return TokenShard(path, dtype, 0, size // dtype.itemsize)


class ShardTokens:
    """The ids of several shards end to end, to be sliced like one array."""

    def __init__(self, shards: Sequence[TokenShard], limit: IdLimit) -> None:
        self._shards, self._limit = shards, limit
        self._starts = [0, *accumulate(shard.tokens for shard in shards)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        pieces = [np.zeros(0, np.int32)]
        while start < stop:
            number = bisect_right(self._starts, start) - 1
            first, end = self._starts[number], min(stop, self._starts[number + 1])
            pieces.append(self._shards[number].read(start - first, end - first, self._limit))
            start = end
        return np.concatenate(pieces)

    def sample(self) -> Iterator[np.ndarray]:
        """All the ids if they are few, and otherwise spans of them that include the first and the last."""
        starts: Sequence[int] = range(0, len(self), SPAN_TOKENS)
        if len(starts) > SPANS:
            starts = [number * (len(self) - SPAN_TOKENS) // (SPANS - 1) for number in range(SPANS)]
        for start in starts:
            yield self[start : start + SPAN_TOKENS]


class ShardStore(RowStore):
    """Shards in the place of a cache entry of packed text. Making one checks a sample of the ids."""

    def __init__(self, shards: Sequence[TokenShard], limit: IdLimit) -> None:
        self._tokens = ShardTokens(shards, limit)
        size, largest, digest = len(self._tokens), 0, xxhash.xxh3_128()
        for ids in self._tokens.sample():
            largest = max(largest, int(ids.max()))
            digest.update(ids.astype("<i4", copy=False).tobytes())
        column = {"size": size, "longest": size, "largest": largest, "digest": f"{size}:{digest.hexdigest()}"}
        facts: dict[str, Any] = {"labels": {}, "stop_token_ids": []}
        super().__init__(shards[0].path.parent, {"rows": 1, "columns": {"input_ids": column}, "facts": facts})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    @property
    def is_checked_whole(self) -> bool:
        return len(self._tokens) <= SPANS * SPAN_TOKENS

    def values(self, name: str) -> Any:
        return self._tokens
