"""From `data.path` to rows: which files it means, and which reader each one gets."""

import glob
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from colo.data import arrow, shards, split_names
from colo.data.columns import Columns
from colo.data.json_files import holds_json_rows, read_json
from colo.data.rows import Row
from colo.data.settings import Data
from colo.data.split_names import VALIDATION_SPLITS
from colo.data.tables import holds_table_rows, read_table
from colo.data.text import read_plain_text, suffix_of
from colo.errors import ColoError

logger = logging.getLogger(__name__)

JSON = {".json", ".jsonl", ".ndjson", ".jsonlines"}
_TABLES = {".csv", ".tsv", ".tab", ".psv"}
PARQUET = {".parquet", ".pq"}
_ARROW = {".arrow", ".feather"}
_TEXT = {".txt", ".text", ".md", ".rst"}
_IMAGES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_UNREADABLE = {".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".tar", ".zst", ".pkl", ".pt"}
# What is picked up from a folder.
_DATA = JSON | _TABLES | PARQUET | _TEXT
_NAMES_OF_NO_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos"}


class Source(ABC):
    """Somewhere that rows come from."""

    name: str

    @abstractmethod
    def rows(self, columns: Columns, data: Data) -> Iterator[Row]:
        """Every row, read afresh on each call."""

    @abstractmethod
    def digest(self) -> str:
        """Changes whenever the rows might."""

    def stamp(self) -> object:
        """A quick look that tells whether the source was written to between two calls."""
        return None


def _unreadable(path: Path, error: OSError) -> ColoError:
    return ColoError(f"{path} cannot be read: {error.strerror}. Check that it is there, and its permissions.")


def digest_files(files: Iterable[tuple[str, Path]]) -> str:
    """A hash of the files' content. Each comes with whatever else decides its meaning, such as its suffix."""
    digest = xxhash.xxh3_128()
    for meaning, path in files:
        try:
            digest.update(f"{meaning}:{path.stat().st_size}:".encode(errors="replace"))
            with path.open("rb") as stream:
                while block := stream.read(2**20):
                    digest.update(block)
        except OSError as error:
            raise _unreadable(path, error) from None
    return digest.hexdigest()


@dataclass
class Files(Source):
    """Files of text or records, in any mixture of formats."""

    name: str
    paths: list[Path]

    def rows(self, columns: Columns, data: Data) -> Iterator[Row]:
        for path in self.paths:
            folder = path.parent
            for row in read_file(path, columns, data):
                row.folder = folder
                yield row

    def digest(self) -> str:
        return digest_files((suffix_of(path), path) for path in self.paths)

    def stamp(self) -> list[tuple[int, int]]:
        try:
            return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, self.paths)]
        except OSError as error:
            raise _unreadable(error.filename, error) from None


def read_file(path: Path, columns: Columns, data: Data) -> Iterator[Row]:
    suffix = suffix_of(path)
    if suffix in _UNREADABLE or suffix in _IMAGES:
        raise ColoError(
            f"{path}: this task cannot read {suffix} files. Give text, JSON Lines, JSON, CSV, TSV or Parquet; save a "
            "spreadsheet as CSV UTF-8; for a folder of images, use task=image_classification."
        )
    if suffix in JSON:
        return read_json(path, columns, data.encoding)
    if suffix in PARQUET:
        return arrow.read_parquet(path, columns)
    if suffix in _ARROW:
        return arrow.read_arrow(path, columns)
    if suffix in _TABLES or data.delimiter:
        return read_table(path, columns, data)

    # The suffix settles nothing. Records that were taken for plain text would train with no error.
    if holds_json_rows(path, columns, data.encoding):
        return read_json(path, columns, data.encoding)
    if kind := plain_text_kind(path, columns, data):
        return read_plain_text(path, kind, data.encoding)
    return read_table(path, columns, data)


def has_format_suffix(path: Path) -> bool:
    """Whether the suffix names a format other than plain text."""
    return suffix_of(path) in JSON | _TABLES | PARQUET | _ARROW | _IMAGES | _UNREADABLE


def plain_text_kind(path: Path, columns: Columns, data: Data) -> str | None:
    """The kind of row that a file of text gives, or None if it is to be read as a table."""
    kind = columns.plain_text_kind()
    if kind is None or data.delimiter or columns.named or holds_table_rows(path, columns, data):
        return None
    return kind


@dataclass
class ImageFolder(Source):
    """Image files, each with the class that its folder names."""

    name: str
    classes: dict[Path, str]

    def rows(self, columns: Columns, data: Data) -> Iterator[Row]:
        for path, label in self.classes.items():
            yield Row(str(path), "image", {"image": path, "label": label})

    def digest(self) -> str:
        return digest_files((label, path) for path, label in self.classes.items())


@dataclass
class HubDataset(Source):
    """One split of a `datasets` dataset, from the hub or from `save_to_disk`."""

    name: str
    dataset: Any  # an `IterableDataset` if it is streamed from the hub
    path: str
    split: str

    def rows(self, columns: Columns, data: Data) -> Iterator[Row]:
        batches = self.dataset.with_format("arrow").iter(arrow.BATCH_ROWS)
        return arrow.read_batches(batches, self.dataset.features.arrow_schema, self.name, columns)

    def digest(self) -> str:
        features = repr(self.dataset.features)
        return digest_files((features, Path(file["filename"])) for file in self.dataset.cache_files)


class Embedded(Source):
    """The language reference that ships inside Python, for a first run with no download."""

    name = "Python's documentation (pydoc_data)"

    def rows(self, columns: Columns, data: Data) -> Iterator[Row]:
        kind = columns.plain_text_kind()
        if kind is None:
            raise ColoError("data.path is unset, and the built-in corpus is plain text only. Set data.path.")
        for topic, text in self._topics():
            yield Row(f"pydoc_data, topic {topic}", kind, {"text": text})

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(repr(self._topics()).encode())

    def _topics(self) -> list[tuple[str, str]]:
        try:
            from pydoc_data.topics import topics
        except ImportError:
            raise ColoError("This Python was built without pydoc_data, the default corpus. Set data.path.") from None
        return sorted(topics.items())


def find_sources(data: Data, images: bool) -> tuple[Source, Source | None]:
    """The training rows, and the validation rows if they are kept apart. `images` says that the task reads them."""
    splits: dict[str, Source] = {"train": Embedded()}
    if data.path:
        splits = _splits(data.path, "path", data, images)
    train = _pick(splits, data.split, ("train",), "split")
    val = _find_validation(data, splits, images)
    if val is train and not data.val_split:
        val = None

    if unused := [name for name, source in splits.items() if source is not train and source is not val]:
        logger.info("Splits of %s that are not used: %s.", data.path, ", ".join(unused))
    if isinstance(train, Files) and isinstance(val, Files):
        train = _without_files_of(val, train)
    if isinstance(train, Files):
        split_names.warn_of_held_out_files(train.name, train.paths)
    return train, val


def _find_validation(data: Data, splits: dict[str, Source], images: bool) -> Source | None:
    """`splits` are those of `data.path`."""
    has_own_split = not splits.keys().isdisjoint(VALIDATION_SPLITS)
    if data.val_path:
        splits = _splits(data.val_path, "val_path", data, images)
    elif not data.val_split and (data.val_fraction is not None or not has_own_split):
        return None
    return _pick(splits, data.val_split, (*VALIDATION_SPLITS, "test"), "val_split")


def _without_files_of(val: Files, train: Files) -> Files:
    """`data.val_path` may name a file inside the folder of `data.path`. To name the same files twice is a choice."""
    held_out = {path.resolve() for path in val.paths}
    kept = [path for path in train.paths if path.resolve() not in held_out]
    if not kept or len(kept) == len(train.paths):
        return train
    logger.info("%s is for validation, so it is not trained on with the rest of %s.", val.name, train.name)
    return Files(train.name, kept)


def _pick(splits: dict[str, Source], name: str | None, usual: tuple[str, ...], key: str) -> Source:
    """The split that the user named in `data.<key>`, or else the first of the usual ones, or else the only one."""
    wanted = (name,) if name else usual
    for candidate in wanted:
        if candidate in splits:
            return splits[candidate]
    if name is None and len(splits) == 1:
        return next(iter(splits.values()))
    raise ColoError(f"There is no split {wanted[0]!r}, only {list(splits)}. Choose one with data.{key}.")


def _splits(given: str, key: str, data: Data, images: bool) -> dict[str, Source]:
    """The splits of what `data.<key>` gives. Whatever is not divided is one split called `train`."""
    path = Path(given).expanduser()
    if path.is_file():
        return {"train": Files(given, [path])}
    if arrow.is_saved_dataset(path) or (not path.exists() and _could_be_hub_name(given)):
        loaded = arrow.load_splits(str(path), data.subset, key, data.streaming)
        return {split: HubDataset(f"{given} ({split})", rows, str(path), split) for split, rows in loaded.items()}
    if not path.is_dir():
        return {"train": _glob_source(given, key, images)}
    files = _walk(path)
    if images and (pictures := _pictures(files)):
        return _image_splits(path, pictures)
    return _file_splits(path, files, key)


def _could_be_hub_name(name: str) -> bool:
    """`owner/name` could be, unless it has a data file's suffix or `owner` is a folder here."""
    path = Path(name)
    return (
        re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None
        and suffix_of(path) not in _DATA | _ARROW | _UNREADABLE | shards.SUFFIXES
        and not (len(path.parts) == 2 and path.parent.is_dir())
    )


def _glob_source(given: str, key: str, images: bool) -> Source:
    pattern = Path(given).expanduser()
    files: list[Path] = []
    for match in sorted(map(Path, glob.glob(str(pattern), recursive=True))):
        files += _walk(match) if match.is_dir() else [match]
    files = list(dict.fromkeys(files))
    if not files:
        problem = "is not a regular file" if pattern.exists() else f"matches no file (looking from {Path.cwd()})"
        raise ColoError(f"data.{key}={given} {problem}. Give a file, a folder or a glob.")
    if images and (pictures := _pictures(files)):
        if key == "path":
            # An image's own name and its class's say nothing of its split.
            above_classes = {file.absolute().parent.parent for file in pictures}
            split_names.warn_of_held_out_files(given, sorted(above_classes))
        return ImageFolder(given, {file: file.absolute().parent.name for file in pictures})
    return Files(given, files)


def _walk(folder: Path) -> list[Path]:
    """Every file below `folder` but the hidden ones and Office's lock files. Links are followed, but not in circles."""
    files: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        files += [Path(parent, name) for name in names if not name.startswith((".", "~$"))]
    return sorted(files)


def _pictures(files: list[Path]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in _IMAGES]


def _is_data(file: Path) -> bool:
    # A folder from `save_to_disk` keeps its rows in `data-*.arrow`, beside its state and its caches.
    if (file.name == "state.json" or file.suffix == ".arrow") and arrow.is_saved_dataset(file.parent):
        return file.name.startswith("data-")
    return suffix_of(file) in _DATA and file.stem.lower() not in _NAMES_OF_NO_DATA


def _file_splits(folder: Path, files: list[Path], key: str) -> dict[str, Source]:
    usable = shards.shards_or_others(files, [file for file in files if _is_data(file)])
    if not usable:
        raise ColoError(
            f"data.{key}={folder} holds no text, JSON Lines, JSON, CSV, TSV or Parquet file among its {len(files)} "
            f"files, and no token shard. Name other files by a glob, such as '{folder}/**/*.py'; for images, use "
            "task=image_classification."
        )
    if skipped := sorted(set(files) - set(usable)):
        logger.info("%s: passing over %d files that are not data, such as %s.", folder, len(skipped), skipped[0].name)
    divided = split_names.divide_files(usable)
    if divided is None:
        return {"train": Files(str(folder), usable)}
    return {split: Files(f"{folder} ({split})", paths) for split, paths in divided.items()}


def _image_splits(folder: Path, files: list[Path]) -> dict[str, Source]:
    divided = split_names.divide_images(folder, files)
    if divided.keys() == {"train"}:
        return {"train": ImageFolder(str(folder), divided["train"])}
    return {split: ImageFolder(f"{folder} ({split})", classes) for split, classes in divided.items()}
