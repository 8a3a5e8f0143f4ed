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

from colo.data import arrow
from colo.data.json_files import read_json
from colo.data.rows import Columns, Row
from colo.data.settings import Data
from colo.data.tables import read_table
from colo.data.text import read_plain_text, suffix_of
from colo.errors import ColoError

logger = logging.getLogger(__name__)

_JSON = {".json", ".jsonl", ".ndjson", ".jsonlines"}
_TABLES = {".csv", ".tsv", ".tab", ".psv"}
_PARQUET = {".parquet", ".pq"}
_TEXT = {".txt", ".text", ".md", ".rst"}
_IMAGES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_UNREADABLE = {".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".tar", ".zst", ".arrow", ".pkl", ".npy", ".pt"}
_KNOWN = _JSON | _TABLES | _PARQUET | _TEXT
_NOT_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos"}
_VALIDATION_SPLITS = ("validation", "valid", "val", "dev")
_SPLIT_OF = {word: word for word in ("train", *_VALIDATION_SPLITS, "test")} | {"training": "train", "testing": "test"}


class Source(ABC):
    """Somewhere that rows come from."""

    name: str

    @abstractmethod
    def rows(self, columns: Columns, data: Data) -> Iterator[Row]: ...

    @abstractmethod
    def digest(self) -> str:
        """Changes whenever the rows might."""

    def stamp(self) -> object:
        """A quick look that tells whether the source was written to between two calls."""
        return None


def _unreadable(path: Path, error: OSError) -> ColoError:
    return ColoError(f"{path} cannot be read: {error.strerror}. Check that it is there, and its permissions.")


def digest_files(files: Iterable[tuple[str, Path]]) -> str:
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
    name: str
    paths: list[Path]

    def rows(self, columns: Columns, data: Data) -> Iterator[Row]:
        for path in self.paths:
            suffix = suffix_of(path)
            if suffix in _UNREADABLE or suffix in _IMAGES:
                raise ColoError(
                    f"{path}: this task cannot read {suffix} files. Give text, JSON Lines, JSON, CSV, TSV or "
                    "Parquet; for a folder of images, use task=image_classification."
                )
            if suffix in _JSON:
                yield from read_json(path, columns, data.encoding)
            elif suffix in _PARQUET:
                yield from arrow.read_parquet(path, columns)
            elif suffix in _TABLES or data.delimiter or columns.named or not (kind := columns.plain_text_kind()):
                yield from read_table(path, columns, data)
            else:
                yield from read_plain_text(path, kind, data.encoding)

    def digest(self) -> str:
        return digest_files((suffix_of(path), path) for path in self.paths)

    def stamp(self) -> object:
        try:
            return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, self.paths)]
        except OSError as error:
            raise _unreadable(error.filename, error) from None


@dataclass
class ImageFolder(Source):
    name: str
    classes: dict[Path, str]

    def rows(self, columns: Columns, data: Data) -> Iterator[Row]:
        for path, label in self.classes.items():
            yield Row(str(path), "image", {"image": path, "label": label})

    def digest(self) -> str:
        return digest_files((label, path) for path, label in self.classes.items())


@dataclass
class HubDataset(Source):
    name: str
    dataset: Any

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
    """The training rows, and the validation rows if they are kept apart."""
    splits: dict[str, Source] = _splits(data.path, "path", data, images) if data.path else {"train": Embedded()}
    train = _pick(splits, data.split, ("train",), "split")
    if data.val_path:
        splits = _splits(data.val_path, "val_path", data, images)
    elif not data.val_split and (data.val_fraction is not None or not splits.keys() & set(_VALIDATION_SPLITS)):
        return train, None
    val = _pick(splits, data.val_split, (*_VALIDATION_SPLITS, "test"), "val_split")
    return train, None if val is train and not data.val_split else val


def _pick(splits: dict[str, Source], name: str | None, usual: tuple[str, ...], key: str) -> Source:
    for candidate in (name,) if name else usual:
        if candidate in splits:
            return splits[candidate]
    if name is None and len(splits) == 1:
        return next(iter(splits.values()))
    raise ColoError(f"There is no split {name or usual[0]!r}, only {list(splits)}. Choose one with data.{key}.")


def _splits(given: str, key: str, data: Data, images: bool) -> dict[str, Source]:
    path = Path(given).expanduser()
    if path.is_file():
        return {"train": Files(given, [path])}
    if arrow.is_saved_dataset(path) or (not path.exists() and _could_be_hub_name(given)):
        loaded = arrow.load_splits(str(path), data.subset, key)
        return {split: HubDataset(f"{given} ({split})", rows) for split, rows in loaded.items()}
    if not path.is_dir():
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))
        files = list(dict.fromkeys(file for match in matches for file in (_walk(match) if match.is_dir() else [match])))
        if not files:
            problem = "is not a regular file" if path.exists() else f"matches no file (looking from {Path.cwd()})"
            raise ColoError(f"data.{key}={given} {problem}. Give a file, a folder or a glob.")
        pictures = {file: file.absolute().parent.name for file in files if file.suffix.lower() in _IMAGES}
        return {"train": ImageFolder(given, pictures) if images and pictures else Files(given, files)}
    files = _walk(path)
    if images and (found := [file for file in files if file.suffix.lower() in _IMAGES]):
        return _image_splits(path, found)
    return _file_splits(path, files, key)


def _could_be_hub_name(name: str) -> bool:
    path = Path(name)
    return (
        re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None
        and suffix_of(path) not in _KNOWN | _UNREADABLE
        and not (len(path.parts) == 2 and path.parent.is_dir())
    )


def _walk(folder: Path) -> list[Path]:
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


def _file_splits(folder: Path, files: list[Path], key: str) -> dict[str, Source]:
    usable = [file for file in files if suffix_of(file) in _KNOWN and file.stem.lower() not in _NOT_DATA]
    if not usable:
        raise ColoError(
            f"data.{key}={folder} holds no text, JSON Lines, JSON, CSV, TSV or Parquet file among its {len(files)} "
            f"files. Name other text files by a glob, such as '{folder}/**/*.py'; for images, use "
            "task=image_classification."
        )
    if skipped := sorted(set(files) - set(usable)):
        logger.info("%s: passing over %d files that are not data, such as %s.", folder, len(skipped), skipped[0].name)
    groups: dict[str | None, list[Path]] = {}
    for file in usable:
        words = re.split(r"[^a-z]+", str(file.relative_to(folder)).lower())
        groups.setdefault(next((_SPLIT_OF[word] for word in words if word in _SPLIT_OF), None), []).append(file)
    if None in groups and "train" in groups and len(groups) > 2:
        logger.warning(
            "%s is read whole, test and validation files too, because %s names no split. If the folder is split, "
            "move that file, or set data.path and data.val_path to the files.",
            folder,
            groups[None][0].name,
        )
    # Only a folder in which every file names its split is taken as split: one stray "test" in a name is not.
    if None in groups or "train" not in groups or len(groups) == 1:
        return {"train": Files(str(folder), usable)}
    return {str(split): Files(f"{folder} ({split})", paths) for split, paths in groups.items()}


def _image_splits(folder: Path, files: list[Path]) -> dict[str, Source]:
    parts = {file: file.relative_to(folder).parts for file in files}
    tops = {names[0].lower() for names in parts.values()}
    # One folder called "train" among others is a class of vehicle.
    if not (tops <= _SPLIT_OF.keys() or len(tops & _SPLIT_OF.keys()) > 1):
        for file, names in parts.items():
            if len(names) == 1:
                raise ColoError(
                    f"{file} is in no class's folder. Arrange images as {folder}/<class>/<image>, or give a table "
                    "with the columns 'image' and 'label'."
                )
        return {"train": ImageFolder(str(folder), {file: names[0] for file, names in parts.items()})}
    splits: dict[str, dict[Path, str]] = {}
    for file, names in parts.items():
        if len(names) < 3 or names[0].lower() not in _SPLIT_OF:
            raise ColoError(
                f"{folder} is divided into splits, but {file} is not at <split>/<class>/<image>. Move it, or set "
                "data.path to the folder that holds the training classes."
            )
        splits.setdefault(_SPLIT_OF[names[0].lower()], {})[file] = names[1]
    return {split: ImageFolder(f"{folder} ({split})", classes) for split, classes in splits.items()}
