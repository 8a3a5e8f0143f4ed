"""Parquet files, Arrow files and Hugging Face datasets, all read as batches of Arrow records."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from textwrap import shorten
from typing import Any

from colo.data.columns import Columns
from colo.data.rows import MAX_RECORD_CHARS, Row, too_large
from colo.data.text import open_bytes
from colo.errors import ColoError

BATCH_ROWS = 64
_ARROW_FILE_MAGIC = b"ARROW1"


def read_parquet(path: Path, columns: Columns, part: int = 0, parts: int = 1) -> Iterator[Row]:
    """The file, or one of `parts` shares of its row groups. A share is empty if there are too few."""
    import pyarrow
    import pyarrow.parquet

    with open_bytes(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            # Rounding up puts the first row group in the first share.
            start, stop = (math.ceil(number * file.num_row_groups / parts) for number in (part, part + 1))
            batches = file.iter_batches(BATCH_ROWS, range(start, stop)) if stop > start else ()
            name = f"{path} from row group {start}" if start else str(path)
            yield from read_batches(batches, file.schema_arrow, name, columns)
        except pyarrow.ArrowException as error:
            raise ColoError(f"{path} is not a whole Parquet file: {error} Write or fetch it again.") from None


def read_arrow(path: Path, columns: Columns) -> Iterator[Row]:
    """Arrow has two formats under one suffix: pandas' `to_feather` writes the file, and `datasets` the stream."""
    import pyarrow.ipc

    with open_bytes(path) as stream:
        is_file_format = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
        stream.seek(0)
        try:
            if is_file_format:
                reader = pyarrow.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pyarrow.ipc.open_stream(stream)
            yield from read_batches(batches, reader.schema, str(path), columns)
        except pyarrow.ArrowException as error:
            raise ColoError(f"{path} is not a whole Arrow file: {error} Write or fetch it again.") from None


def read_batches(batches: Iterable[Any], schema: Any, name: str, columns: Columns) -> Iterator[Row]:
    """The rows of Arrow record batches or tables. `name` is what messages call their source."""
    match = columns.match(schema.names, name)
    if match is None:
        raise columns.missing(schema.names, name)
    classes = None
    for role in match.columns.keys() & {"label", "tags"}:
        classes = _class_names(schema, schema.names[match.columns[role]])

    for number, record in enumerate(_records(batches, columns.useful(schema.names)), 1):
        row = columns.row(record, f"{name}, row {number}")
        row.unused_columns = match.unused
        if any(isinstance(value, str) and len(value) > MAX_RECORD_CHARS for value in row.values.values()):
            raise too_large(row.where)
        if classes and isinstance(label := row.values.get("label"), int):
            # `datasets` gives a row with no label the number -1.
            row.values["label"] = classes[label] if 0 <= label < len(classes) else None
            row.classes = classes
        elif classes and any(isinstance(row.values.get(role), list) for role in ("label", "tags")):
            row.classes = classes  # the task that reads a list of classes looks their names up
        yield row


def _records(batches: Iterable[Any], names: list[str]) -> Iterator[dict[str, Any]]:
    """The named columns as Python objects, a few rows at a time, since a file's own batches may be of any size."""
    for batch in batches:
        chosen = batch.select(names)
        json_fields = [field for field in chosen.schema if "arrow.json" in str(field.type)]
        for start in range(0, len(chosen), BATCH_ROWS):
            for record in chosen.slice(start, BATCH_ROWS).to_pylist(maps_as_pydicts="lossy"):
                for field in json_fields:
                    record[field.name] = _with_json_decoded(record[field.name], field.type)
                yield record


def _with_json_decoded(value: Any, arrow_type: Any) -> Any:
    """`datasets` may keep an object whose keys vary as JSON text, at any depth. Only the schema tells it from text."""
    import pyarrow

    if isinstance(value, str) and isinstance(arrow_type, pyarrow.JsonType):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    if isinstance(value, list):
        return [_with_json_decoded(item, arrow_type.value_type) for item in value]
    if isinstance(value, dict) and pyarrow.types.is_struct(arrow_type):
        return {name: _with_json_decoded(item, arrow_type.field(name).type) for name, item in value.items()}
    return value


def _class_names(schema: Any, column: str) -> list[str] | None:
    """The names behind a column of class numbers, which `datasets` keeps in the schema."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    feature = described.get("info", {}).get("features", {}).get(column)
    while isinstance(feature, list) or (isinstance(feature, dict) and "feature" in feature):  # a list of classes
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    return feature.get("names") if isinstance(feature, dict) else None


def is_saved_dataset(path: Path) -> bool:
    """Whether `save_to_disk` wrote this folder, for several splits or for one."""
    if (path / "dataset_dict.json").is_file():
        return True
    return (path / "state.json").is_file() and any(path.glob("*.arrow"))


def load_splits(name: str, subset: str | None, key: str, streaming: bool = False) -> dict[str, Any]:
    """The splits of a dataset on disk or on the hub; a lone one is called `train`. `key` is the setting for `name`."""
    import datasets

    on_disk = Path(name).is_dir()
    try:
        # A dataset held in memory lists no files, and its files are what the token cache is keyed by.
        if on_disk:
            loaded = datasets.load_from_disk(name, keep_in_memory=False)
        elif streaming:
            loaded = datasets.load_dataset(name, subset, streaming=True)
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
    if not isinstance(loaded, dict):
        return {"train": loaded}
    return {str(split): rows for split, rows in loaded.items()}
