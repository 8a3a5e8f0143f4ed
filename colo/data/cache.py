"""The cache of encoded rows: flat binary columns that are written once and then memory-mapped."""

import json
import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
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
FORMAT_VERSION = 2
Arrays = Mapping[str, np.ndarray]


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def cache_folder(chosen: str | None) -> Path:
    if chosen:
        return Path(chosen).expanduser().absolute()
    return cache_dir().absolute() / "data"


@dataclass
class Store:
    """Rows of named integer arrays. A column is `<name>.values`, and `<name>.ends`, where each row stops."""

    folder: Path
    meta: dict[str, Any]

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder, "meta": self.meta}

    def __len__(self) -> int:
        return self.meta["rows"]

    @property
    def columns(self) -> dict[str, dict[str, Any]]:
        """Each column's `dtype`, `size`, `longest` row, `largest` value and `digest`."""
        return self.meta["columns"]

    @property
    def facts(self) -> dict[str, Any]:
        return self.meta["facts"]

    @cached_property
    def _maps(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        try:
            return {
                name: (
                    np.memmap(self.folder / f"{name}.values", column["dtype"], "r"),
                    np.memmap(self.folder / f"{name}.ends", "<i8", "r"),
                )
                for name, column in self.columns.items()
            }
        except FileNotFoundError:
            raise ColoError(f"The cache {self.folder} was removed while in use. Run again to rebuild it.") from None

    def values(self, name: str) -> np.ndarray:
        return self._maps[name][0]

    def lengths(self, name: str, indices: np.ndarray) -> np.ndarray:
        """The lengths of these rows in one column. No row is read."""
        _, ends = self._maps[name]
        starts = np.where(indices > 0, ends[indices - 1], 0)
        return ends[indices] - starts

    def row(self, index: int) -> dict[str, np.ndarray]:
        return {
            name: np.asarray(values[ends[index - 1] if index else 0 : ends[index]])
            for name, (values, ends) in self._maps.items()
        }


def cached(root: Path, key: Any, encode: Callable[[dict[str, Any]], Iterable[Arrays]]) -> Store:
    """The store for `key`, made if need be from `encode(facts)`, which may note what it sees in `facts`."""
    folder = root / digest_of([FORMAT_VERSION, key])
    if (store := _open(folder)) is not None:
        return store
    partial = folder.with_suffix(".partial")
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=1)
        except Timeout:
            logger.info("Waiting for another process that is preparing the same data.")
            lock.acquire()
        try:
            if (store := _open(folder)) is not None:
                return store
            for stale in (partial, folder):
                shutil.rmtree(stale, ignore_errors=True)
            partial.mkdir()
            meta = _write(partial, encode)
            partial.rename(folder)
            return Store(folder, meta)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            lock.release()
    except OSError as error:
        raise ColoError(
            f"The data cache in {root} cannot be written: {error}. Make room there, or set data.cache_dir."
        ) from None


def _open(folder: Path) -> Store | None:
    """The store in `folder` if it is whole, to the last byte."""
    try:
        meta = json.loads((folder / "meta.json").read_text())
        whole = meta["format_version"] == FORMAT_VERSION and all(
            column["digest"] == _digest_column(folder, name) for name, column in meta["columns"].items()
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return Store(folder, meta) if whole else None


def _digest_column(folder: Path, name: str) -> str:
    digest = xxhash.xxh3_128()
    for part in ("values", "ends"):
        with (folder / f"{name}.{part}").open("rb") as stream:
            while block := stream.read(2**20):
                digest.update(block)
    return digest.hexdigest()


def _write(folder: Path, encode: Callable[[dict[str, Any]], Iterable[Arrays]]) -> dict[str, Any]:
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
