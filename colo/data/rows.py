"""A row: one record of a user's file, with its values under the roles that a task knows them by."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from colo.data.cells import as_list
from colo.errors import ColoError

MAX_RECORD_CHARS = 32 * 2**20


def too_large(where: str) -> ColoError:
    return ColoError(
        f"{where}: one record is longer than the limit of {MAX_RECORD_CHARS:,} characters. "
        "Look for a quote or bracket that is never closed, or split it into several records."
    )


def is_missing(value: Any) -> bool:
    """Whether this is what a file holds in place of a value: JSON's null, pandas' NaN, or a table's empty cell."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value == ""


@dataclass(frozen=True)
class Form:
    """One set of columns that a task can train on, each named by its role, such as `text` or `label`.

    Forms of one `kind` may be mixed in a corpus. `other_names` are what else files call a role, best first.
    `echoes` name columns that are not trained on, but whose loss would matter unless the others repeat them.
    """

    kind: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    other_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    echoes: tuple[str, ...] = ()

    @property
    def roles(self) -> tuple[str, ...]:
        return (*self.required, *self.optional)


@dataclass(slots=True)
class Row:
    """A record's values by role. A long plain text arrives as several rows, from `first` to `last`."""

    where: str  # the file and line, for messages
    kind: str  # that of the form which the record matched
    values: dict[str, Any]
    first: bool = True
    last: bool = True
    classes: list[str] | None = None  # the labels' names in order, where the file declares them
    column_names: tuple[str, ...] = ()  # what the file calls each of `values`
    unused_columns: tuple[str, ...] = ()
    echoes: dict[str, Any] = field(default_factory=dict)  # the values of the form's `echoes`, by column
    folder: Path | None = None  # where a relative path in the record starts from

    def error(self, problem: str) -> ColoError:
        return ColoError(f"{self.where}: {problem}")

    def has(self, role: str) -> bool:
        return not is_missing(self.values.get(role))

    def has_items(self, role: str) -> bool:
        """Whether the role has a value other than an empty list."""
        return self.has(role) and as_list(self.values[role]) != []

    def column_name(self, role: str) -> str:
        """What the file calls this role."""
        return dict(zip(self.values, self.column_names, strict=False)).get(role, role)

    def first_echo_not_in(self, text: str) -> str | None:
        """The first of the form's `echoes` whose value `text` does not repeat, spaces apart."""
        for column, value in self.echoes.items():
            if is_missing(value) or as_list(value) == []:
                continue
            if "".join(str(value).split()) not in "".join(text.split()):
                return column
        return None

    def require_echoes_in(self, text: str) -> None:
        """Refuses a row with a column that matters, but that would not reach the model as part of `text`."""
        if column := self.first_echo_not_in(text):
            raise self.error(
                f"the column '{column}' would never reach the model. Make it a part of '{self.column_names[0]}', "
                f"or set 'data.ignore_columns=[{column}]'."
            )

    def count_characters(self) -> int:
        return sum(len(value) for value in self.values.values() if isinstance(value, str))

    def text(self, role: str) -> str:
        value = self.values.get(role)
        if isinstance(value, str) and value.isascii():
            return value
        return self.as_text(value, f"'{self.column_name(role)}'")

    def as_text(self, value: Any, what: str) -> str:
        """A value from anywhere in this row as text that a tokenizer can take. `what` names it in a refusal."""
        if isinstance(value, str):
            self._require_whole_characters(value, what)
            return value
        if is_missing(value):
            return ""
        if isinstance(value, int | float):
            return json.dumps(value)
        # Databases write Parquet files with decimal numbers, and with text that is not marked as such.
        if isinstance(value, Decimal):
            return str(value)
        if isinstance(value, bytes):
            try:
                return value.decode()
            except UnicodeDecodeError:
                raise self.error(f"{what} holds bytes that are not UTF-8 text. Save it as text.") from None
        raise self.error(f"{what} must be text, but it is {value!r:.60}. Give a string.")

    def items(self, role: str) -> list[Any]:
        """The role's value as a list, which a table's cell holds as text."""
        value = self.values.get(role)
        items = as_list(value)
        if items is not None:
            return items
        if isinstance(value, str) and " ... " in " ".join(value.split()):
            raise self.error(
                f"'{role}' has '...' in place of its middle, as a long list does when it is saved in a table. "
                "Save the data as JSON Lines or Parquet."
            )
        raise self.error(f"'{role}' must be a list, but it is {value!r:.60}. Write it as a JSON list.")

    def _require_whole_characters(self, text: str, what: str) -> None:
        """JSON can spell one half of a surrogate pair, which no encoding can write."""
        if text.isascii():
            return
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.error(
                f"{what} holds {text[error.start]!a}, which is half of a character. Mend or remove it."
            ) from None
