"""The cache of encoded rows: flat binary columns that are written once and then memory-mapped."""

import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from colo.errors import ColoError
from colo.host.paths import cache_dir

logger = logging.getLogger(__name__)

# Raise this whenever the same files and settings would be encoded differently, so that older entries go unused.
FORMAT_VERSION = 3

# One encoded row: a flat array for each column, such as `input_ids` and `labels`.
Arrays = Mapping[str, np.ndarray]


def digest_of(value: Any) -> str:
    """A hash of any value that JSON can spell. Any other counts by its `str`."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def cache_folder(chosen: str | None) -> Path:
    """`chosen` is `data.cache_dir`."""
    if chosen:
        return Path(chosen).expanduser().absolute()
    return cache_dir().absolute() / "data"


@dataclass
class RowStore:
    """Rows of named integer arrays. A column is `<name>.values`, and `<name>.ends`, where each row stops."""

    folder: Path
    meta: dict[str, Any]

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the memory maps, which pickle would copy whole."""
        return {"folder": self.folder, "meta": self.meta}

    def __len__(self) -> int:
        return self.meta["rows"]

    @property
    def columns(self) -> dict[str, dict[str, Any]]:
        """Each column's `dtype`, `size`, `longest` row, `largest` value and `digest`."""
        return self.meta["columns"]

    @property
    def facts(self) -> dict[str, Any]:
        """What the encoder noted about the rows, such as how many it truncated."""
        return self.meta["facts"]

    @cached_property
    def _maps(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each column's values and ends."""
        maps: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        try:
            for name, column in self.columns.items():
                values = np.memmap(self.folder / f"{name}.values", column["dtype"], "r")
                ends = np.memmap(self.folder / f"{name}.ends", "<i8", "r")
                maps[name] = (values, ends)
        except FileNotFoundError:
            raise ColoError(f"The cache {self.folder} was removed while in use. Run again to rebuild it.") from None
        return maps

    def values(self, name: str) -> np.ndarray:
        """A column's rows, end to end."""
        values, _ = self._maps[name]
        return values

    def lengths(self, name: str, indices: np.ndarray) -> np.ndarray:
        """The lengths of these rows in one column. No row is read."""
        _, ends = self._maps[name]
        starts = np.where(indices > 0, ends[indices - 1], 0)
        return ends[indices] - starts

    def row(self, index: int) -> dict[str, np.ndarray]:
        row = {}
        for name, (values, ends) in self._maps.items():
            start = ends[index - 1] if index else 0
            row[name] = np.asarray(values[start : ends[index]])
        return row


def cached(root: Path, key: Any, encode: Callable[[dict[str, Any]], Iterable[Arrays]]) -> RowStore:
    """The store for `key`, made if need be from `encode(facts)`, which may note what it sees in `facts`."""
    folder = root / digest_of([FORMAT_VERSION, key])
    if (store := _open(folder)) is not None:
        return store
    try:
        root.mkdir(parents=True, exist_ok=True)
        with _locked(folder.with_suffix(".lock")):
            # Whoever held the lock may have made it.
            if (store := _open(folder)) is not None:
                return store
            return _build(folder, encode)
    except OSError as error:
        raise ColoError(
            f"The data cache in {root} cannot be written: {error}. Make room there, or set data.cache_dir."
        ) from None


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        logger.info("Waiting for another process that is preparing the same data.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _build(folder: Path, encode: Callable[[dict[str, Any]], Iterable[Arrays]]) -> RowStore:
    """Writes under another name and then renames, so that no reader sees half of a store."""
    partial = folder.with_suffix(".partial")
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    try:
        partial.mkdir()
        meta = _write(partial, encode)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return RowStore(folder, meta)


def _open(folder: Path) -> RowStore | None:
    """The store in `folder` if it is whole, to the last byte."""
    try:
        meta = json.loads((folder / "meta.json").read_text())
        if meta["format_version"] != FORMAT_VERSION:
            return None
        for name, column in meta["columns"].items():
            if column["digest"] != _digest_column(folder, name):
                return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return RowStore(folder, meta)


def _digest_column(folder: Path, name: str) -> str:
    digest = xxhash.xxh3_128()
    for part in ("values", "ends"):
        with (folder / f"{name}.{part}").open("rb") as stream:
            while block := stream.read(2**20):
                digest.update(block)
    return digest.hexdigest()


def _write(folder: Path, encode: Callable[[dict[str, Any]], Iterable[Arrays]]) -> dict[str, Any]:
    """Returns the store's `meta` as it will be read back, so that a first run and a later one see the same."""
    facts: dict[str, Any] = {}
    columns: dict[str, dict[str, Any]] = {}
    files = {}
    rows = 0
    with ExitStack() as stack:
        for row in encode(facts):
            rows += 1
            for name, array in row.items():
                if name not in columns:
                    columns[name] = {"dtype": array.dtype.str, "size": 0, "longest": 0, "largest": 0}
                    paths = (folder / f"{name}.values", folder / f"{name}.ends")
                    files[name] = [stack.enter_context(path.open("wb")) for path in paths]
                column, (values, ends) = columns[name], files[name]
                column["size"] += array.size
                column["longest"] = max(column["longest"], array.size)
                column["largest"] = int(array.max(initial=column["largest"]))
                values.write(array.astype(column["dtype"], copy=False).tobytes())
                ends.write(column["size"].to_bytes(8, "little"))
    for name, column in columns.items():
        column["digest"] = _digest_column(folder, name)
    text = json.dumps({"format_version": FORMAT_VERSION, "rows": rows, "columns": columns, "facts": facts})
    (folder / "meta.json").write_text(text)
    return json.loads(text)
