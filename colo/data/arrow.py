"""Parquet files and Hugging Face datasets, both read as batches of Arrow records."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from textwrap import shorten
from typing import Any

from colo.data.rows import MAX_RECORD_CHARS, Columns, Row, too_large
from colo.data.text import open_bytes
from colo.errors import ColoError

BATCH_ROWS = 64


def read_parquet(path: Path, columns: Columns) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    with open_bytes(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            yield from read_batches(file.iter_batches(BATCH_ROWS), file.schema_arrow, str(path), columns)
        except pyarrow.ArrowException as error:
            raise ColoError(f"{path} is not a whole Parquet file: {error} Write or fetch it again.") from None


def read_batches(batches: Iterable[Any], schema: Any, name: str, columns: Columns) -> Iterator[Row]:
    match = columns.match(schema.names, name)
    if match is None:
        raise columns.missing(schema.names, name)
    classes = _class_names(schema, schema.names[match.columns["label"]]) if "label" in match.columns else None
    useful, number = columns.useful(schema.names), 0
    for batch in batches:
        for record in batch.select(useful).to_pylist():
            number += 1
            row = columns.row(record, f"{name}, row {number}")
            if any(isinstance(value, str) and len(value) > MAX_RECORD_CHARS for value in row.values.values()):
                raise too_large(row.where)
            if classes and isinstance(label := row.values.get("label"), int):
                row.values["label"] = classes[label] if 0 <= label < len(classes) else None
                row.classes = classes
            yield row


def _class_names(schema: Any, column: str) -> list[str] | None:
    """The names behind a column of class numbers, which `datasets` keeps in the schema."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    feature = described.get("info", {}).get("features", {}).get(column)
    return feature.get("names") if isinstance(feature, dict) else None


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def load_splits(name: str, subset: str | None, key: str) -> dict[str, Any]:
    """The splits of a dataset on disk or on the hub; a lone one is called `train`."""
    import datasets

    on_disk = Path(name).is_dir()
    try:
        # A dataset held in memory lists no files, and its files are what the token cache is keyed by.
        if on_disk:
            loaded = datasets.load_from_disk(name, keep_in_memory=False)
        else:
            loaded = datasets.load_dataset(name, subset, keep_in_memory=False)
    except Exception as error:  # The hub's client and each format's builder raise types of their own.
        reason = shorten(str(error), 300)
        if on_disk:
            raise ColoError(f"data.{key}={name} is a damaged dataset ({reason}). Save it again.") from None
        raise ColoError(
            f"data.{key}={name} is no file or folder in {Path.cwd()}, and cannot be loaded as a Hugging Face dataset "
            f"({reason}). Check the name; a dataset with several parts needs data.subset."
        ) from None
    return {str(split): rows for split, rows in loaded.items()} if isinstance(loaded, dict) else {"train": loaded}
