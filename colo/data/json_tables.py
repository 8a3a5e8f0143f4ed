"""A JSON file's top-level object, which is one record or a whole table in any of the shapes that pandas writes."""

from collections.abc import Iterator
from typing import Any

from colo.data.columns import Columns
from colo.data.rows import Row
from colo.errors import ColoError

# An object with one of these keys is a message or an image, and not a column of cells by their row's name.
_KEYS_OF_A_VALUE = {"role", "from", "bytes", "path"}


def rows_of_object(value: dict[str, Any], where: str, columns: Columns) -> Iterator[Row]:
    as_one_row = columns.try_row(value, where)
    if as_one_row is None:
        records = _wrapped_records(value, where, columns)
    elif _has_columns_of_objects(value):
        records = _records_of_objects(value)
    elif _has_columns_of_lists(value, as_one_row):
        records = _records_of_lists(value, where)
    else:
        yield as_one_row
        return
    for place, record in records.items():
        yield columns.row(record, f"{where}, {place}")


def _numbered(records: list[Any]) -> dict[str, Any]:
    return {f"record {number}": record for number, record in enumerate(records, 1)}


def _wrapped_records(value: dict[str, Any], where: str, columns: Columns) -> dict[str, Any]:
    """The records inside an object whose own keys are not the task's columns, by their place in it."""
    # {"columns": ["text", "label"], "data": [["a", 0], ...]}
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return _records_under_header(value["columns"], value["data"], where)

    # {"version": 1, "data": [{"text": "a", "label": 0}, ...]}
    keys = [key for key, items in value.items() if isinstance(items, list) and items and isinstance(items[0], dict)]
    if len(keys) > 1:
        raise ColoError(f"{where}: the rows could be those under any of {keys}. Give each its own file.")
    if keys:
        return _numbered(value[keys[0]])

    # {"0": {"text": "a", "label": 0}, ...}
    first = next(iter(value.values()), None)
    if isinstance(first, dict) and (next(iter(value)).isdigit() or columns.try_row(first, where)):
        return {f"row {name}": record for name, record in value.items()}
    raise columns.missing(value, where)


def _records_under_header(header: list[Any], lines: list[Any], where: str) -> dict[str, Any]:
    records = []
    for number, cells in enumerate(lines, 1):
        if isinstance(cells, dict):
            records.append(cells)
        elif isinstance(cells, list) and len(cells) == len(header):
            records.append(dict(zip(map(str, header), cells, strict=True)))
        else:
            raise ColoError(f"{where}, record {number}: {cells!r:.60} must have one value for each of {header}.")
    return _numbered(records)


def _has_columns_of_objects(value: dict[str, Any]) -> bool:
    """As in {"text": {"0": "a", "1": "b"}, "label": {"0": 0, "1": 1}}."""
    return all(isinstance(cells, dict) and _KEYS_OF_A_VALUE.isdisjoint(cells) for cells in value.values())


def _records_of_objects(value: dict[str, Any]) -> dict[str, Any]:
    records = {}
    for row_name in next(iter(value.values())):
        records[f"row {row_name}"] = {column: cells.get(row_name) for column, cells in value.items()}
    return records


def _has_columns_of_lists(value: dict[str, Any], as_one_row: Row) -> bool:
    """As in {"text": ["a", "b"], "label": [0, 1]}. A list of ids or of messages is one row's value."""
    if not all(isinstance(cells, list) and cells for cells in value.values()):
        return False
    return not any(isinstance(cells[0], int | dict) for role, cells in as_one_row.values.items() if role != "label")


def _records_of_lists(value: dict[str, Any], where: str) -> dict[str, Any]:
    if len({len(cells) for cells in value.values()}) > 1:
        raise ColoError(f"{where}: the columns {list(value)} differ in length. Give each one value a row.")
    return _numbered([dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)])
