"""Rows, and the matching of a file's column names to the roles that a task needs."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from colo.errors import ColoError

MAX_RECORD_CHARS = 32 * 2**20


def too_large(where: str) -> ColoError:
    return ColoError(
        f"{where}: one record is longer than the limit of {MAX_RECORD_CHARS:,} characters. "
        "Look for a quote or bracket that is never closed, or split it into several records."
    )


@dataclass(frozen=True)
class Form:
    """One set of columns that a task can train on. Forms of one `kind` may be mixed in a corpus."""

    kind: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    other_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(slots=True)
class Row:
    """A record's values by role. A long plain text arrives as several rows, from `first` to `last`.

    `classes` are the labels' names in order, where the file declares them. `column_names` are what it calls the roles.
    """

    where: str
    kind: str
    values: dict[str, Any]
    first: bool = True
    last: bool = True
    classes: list[str] | None = None
    column_names: tuple[str, ...] = ()

    def error(self, problem: str) -> ColoError:
        return ColoError(f"{self.where}: {problem}")

    def text(self, role: str) -> str:
        value = self.values.get(role)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if isinstance(value, int | float):
            return json.dumps(value)
        if not isinstance(value, str):
            raise self.error(f"'{role}' must be text, but it is {value!r:.60}. Give a string.")
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise self.error(
                    f"'{role}' holds {value[error.start]!a}, which is half of a character. Mend or remove it."
                ) from None
        return value

    def items(self, role: str) -> list[Any]:
        """A list, which a table's cell spells in JSON."""
        value = self.values.get(role)
        if isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if not isinstance(value, list):
            raise self.error(f"'{role}' must be a list, but it is {value!r:.60}. Write it as a JSON list.")
        return value


@dataclass(frozen=True)
class Match:
    """The place of each role's column, and those columns' names."""

    kind: str
    columns: dict[str, int]
    names: tuple[str, ...]


def _plain(name: str) -> str:
    return "_".join(name.replace("\ufeff", "").replace("-", " ").casefold().split())


class Columns:
    """Finds the first of a task's forms that a list of column names provides."""

    def __init__(self, forms: Sequence[Form], named: Mapping[str, str]) -> None:
        self.named = dict(named)
        self.forms = [form for form in forms if set(named) <= {*form.required, *form.optional}]
        self._seen: dict[tuple[str, ...], Match | None] = {}
        if not self.forms:
            given = " and ".join(f"data.{role}_column" for role in named)
            raise ColoError(f"This task has no use for {given}: its rows hold {_describe(forms, {})}. Leave it unset.")

    def plain_text_kind(self) -> str | None:
        """The kind of the form that needs nothing but text, if the task has one."""
        return next((form.kind for form in self.forms if form.required == ("text",)), None)

    def match(self, names: Sequence[str], where: str) -> Match | None:
        for form in self.forms:
            found = {role: self._candidates(form, role, names) for role in (*form.required, *form.optional)}
            if not all(found[role] for role in (*form.required, *self.named)):
                continue
            for role, places in found.items():
                if len(places) > 1:
                    both = " and ".join(repr(names[place]) for place in places)
                    raise ColoError(f"{where}: the columns {both} could each be the '{role}'. Rename one of them.")
            columns = {role: places[0] for role, places in found.items() if places}
            return Match(form.kind, columns, tuple(names[place].strip() for place in columns.values()))
        return None

    def useful(self, names: Sequence[str]) -> list[str]:
        """Those of the columns that any form could use."""
        roles = ((form, role) for form in self.forms for role in (*form.required, *form.optional))
        places = {place for form, role in roles for place in self._candidates(form, role, names)}
        return [names[place] for place in sorted(places)]

    def _candidates(self, form: Form, role: str, names: Sequence[str]) -> list[int]:
        wanted = (self.named[role],) if role in self.named else (role, *form.other_names.get(role, ()))
        for name in wanted:
            places = [i for i, found in enumerate(names) if found.strip() == name]
            places = places or [i for i, found in enumerate(names) if _plain(found) == _plain(name)]
            if places:
                return places
        return []

    def try_row(self, record: Mapping[str, Any], where: str) -> Row | None:
        # Where one table holds several forms, a row's nulls tell which of them it does not use.
        for names in (tuple(name for name, value in record.items() if value is not None), tuple(record)):
            if names not in self._seen:
                if len(self._seen) > 1000:
                    self._seen.clear()
                self._seen[names] = self.match(names, where)
            if match := self._seen[names]:
                values = {role: record[names[i]] for role, i in match.columns.items()}
                return Row(where, match.kind, values, column_names=match.names)
        return None

    def row(self, record: Any, where: str) -> Row:
        if isinstance(record, str) and (kind := self.plain_text_kind()):
            return Row(where, kind, {"text": record})
        if not isinstance(record, dict):
            raise ColoError(
                f"{where}: a record must be an object with {_describe(self.forms, self.named)}, "
                f"but this is {record!r:.60}."
            )
        row = self.try_row(record, where)
        if row is None:
            raise self.missing(record, where)
        return row

    def missing(self, names: Iterable[str], where: str) -> ColoError:
        found = ", ".join(f"{name.strip()!r:.60}" for name in list(names)[:40]) or "none"
        settable = ("text", "label", "prompt", "completion", "messages", "image")
        roles = dict.fromkeys(role for form in self.forms for role in form.required if role in settable)
        keys = ", ".join(f"data.{role}_column" for role in {**roles, **self.named})
        return ColoError(
            f"{where}: the columns are {found}, but this task needs {_describe(self.forms, self.named)}. "
            f"Say which to use with {keys}."
        )


def _describe(forms: Sequence[Form], named: Mapping[str, str]) -> str:
    return ", or ".join(
        " and ".join(repr(named.get(role, role)) for role in dict.fromkeys((*form.required, *named))) for form in forms
    )
