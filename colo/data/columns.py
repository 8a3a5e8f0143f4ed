"""Matches a file's column names to the roles that a task needs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from colo.data.rows import Form, Row
from colo.errors import ColoError

# The roles that have a `data.<role>_column` setting.
_SETTABLE_ROLES = ("text", "label", "prompt", "completion", "messages", "image")
_MAX_REMEMBERED_MATCHES = 1000


def plain_name(name: str) -> str:
    """A column's name without what does not tell columns apart: ` Text Pair` is `text_pair`."""
    words = name.replace("\ufeff", "").replace("-", " ").casefold().split()
    return "_".join(words)


@dataclass(frozen=True)
class Match:
    """How one list of column names provides one form."""

    kind: str
    columns: dict[str, int]  # the place of each role's column
    names: tuple[str, ...]  # the names of those columns, in the same order
    unused: tuple[str, ...] = ()  # the names of all others
    echoes: dict[str, int] = field(default_factory=dict)  # the places of the form's `echoes`, by name

    def row(self, cells: Sequence[Any], where: str) -> Row:
        values = {role: cells[place] for role, place in self.columns.items()}
        echoes = {name: cells[place] for name, place in self.echoes.items()}
        return Row(where, self.kind, values, column_names=self.names, unused_columns=self.unused, echoes=echoes)


class Columns:
    """Finds the first of a task's forms that a list of column names provides.

    `named` holds the column that the user chose for a role, and `ignored` those that no role may take.
    """

    def __init__(self, forms: Sequence[Form], named: Mapping[str, str], ignored: Iterable[str] = ()) -> None:
        self.named = dict(named)
        self.ignored = sorted(map(plain_name, ignored))
        self.forms = [form for form in forms if set(named) <= set(form.roles)]
        self._matches: dict[tuple[str, ...], Match | None] = {}
        if not self.forms:
            given = " and ".join(f"data.{role}_column" for role in named)
            raise ColoError(f"This task has no use for {given}: its rows hold {_describe(forms, {})}. Leave it unset.")

    def plain_text_kind(self) -> str | None:
        """The kind of the form that needs nothing but text, if the task has one."""
        for form in self.forms:
            if form.required == ("text",):
                return form.kind
        return None

    def match(self, names: Sequence[str], where: str) -> Match | None:
        for form in self.forms:
            if match := self._match_form(form, names, where):
                return match
        return None

    def useful(self, names: Sequence[str]) -> list[str]:
        """Those of the columns that any form could use. A columnar file need not read the others."""
        wanted: set[str] = set()
        for form in self.forms:
            wanted.update(form.echoes)
            for role in form.roles:
                wanted.update(map(plain_name, self._names_for(form, role)))
        return [name for name in names if plain_name(name) in wanted]

    def try_row(self, record: Mapping[str, Any], where: str) -> Row | None:
        """The record as a row, or None if it lacks the columns."""
        # Where one table holds several forms, a row's nulls tell which of them it does not use.
        filled = {name: value for name, value in record.items() if value is not None}
        for cells in (filled, record):
            if match := self._remembered_match(tuple(cells), where):
                return match.row(list(cells.values()), where)
        return None

    def table_row(self, match: Match, names: Sequence[str], cells: Sequence[str], where: str) -> Row:
        """A table's record as a row. `match` is that of the header's `names`."""
        first_place = next(iter(match.columns.values()))
        if not cells[first_place] and match.unused:
            # A table has empty cells where JSON has nulls, so this row may be of another form.
            filled = [name if cell else "" for name, cell in zip(names, cells, strict=False)]
            other = self._remembered_match(tuple(filled), where)
            if other and other.kind == match.kind:
                match = other
        return match.row(cells, where)

    def row(self, record: Any, where: str) -> Row:
        """The record as a row. A task that trains on plain text also takes a bare string."""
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
        """The refusal of a file with these columns, which provide no form."""
        found = ", ".join(f"{name.strip()!r:.60}" for name in list(names)[:40]) or "none"
        roles = []
        for form in self.forms:
            roles += [role for role in form.required if role in _SETTABLE_ROLES]
        keys = ", ".join(f"data.{role}_column" for role in dict.fromkeys([*roles, *self.named]))
        return ColoError(
            f"{where}: the columns are {found}, but this task needs {_describe(self.forms, self.named)}. "
            f"Say which to use with {keys}."
        )

    def _remembered_match(self, names: tuple[str, ...], where: str) -> Match | None:
        """Each JSON record brings its own names, but nearly all bring the same."""
        if names not in self._matches:
            if len(self._matches) > _MAX_REMEMBERED_MATCHES:
                self._matches.clear()
            self._matches[names] = self.match(names, where)
        return self._matches[names]

    def _match_form(self, form: Form, names: Sequence[str], where: str) -> Match | None:
        needed = {*form.required, *self.named}
        candidates: dict[str, list[int]] = {}
        taken: set[int] = set()
        for role in form.roles:
            places = self._find(form, role, names)
            if role in needed and not places:
                return None
            # A column that serves as the prompt, say, is not also the optional `input`.
            if role in needed or (places and taken.isdisjoint(places)):
                candidates[role] = places
                taken.update(places)

        for role, places in candidates.items():
            if len(places) > 1:
                both = " and ".join(repr(names[place]) for place in places)
                raise ColoError(f"{where}: the columns {both} could each be the '{role}'. Rename one of them.")
        chosen = {role: places[0] for role, places in candidates.items()}
        used = tuple(names[place].strip() for place in chosen.values())
        unused = {name.strip(): place for place, name in enumerate(names) if place not in taken and name.strip()}
        watched = set(form.echoes).difference(self.ignored)
        echoes = {name: place for name, place in unused.items() if plain_name(name) in watched}
        return Match(form.kind, chosen, used, tuple(unused), echoes)

    def _names_for(self, form: Form, role: str) -> list[str]:
        """What the role's column may be called, best first."""
        if role in self.named:
            return [self.named[role]]
        usual = (role, *form.other_names.get(role, ()))
        return [name for name in usual if name not in self.ignored]

    def _find(self, form: Form, role: str, names: Sequence[str]) -> list[int]:
        """The columns that have the role's best name. One that is spelt exactly wins over `Text` for `text`."""
        for wanted in self._names_for(form, role):
            exact = [place for place, name in enumerate(names) if name.strip() == wanted]
            if exact:
                return exact
            alike = [place for place, name in enumerate(names) if plain_name(name) == plain_name(wanted)]
            if alike:
                return alike
        return []


def _describe(forms: Sequence[Form], named: Mapping[str, str]) -> str:
    """The columns that would do, as in "'prompt' and 'completion', or 'text'"."""
    choices = []
    for form in forms:
        roles = dict.fromkeys((*form.required, *named))
        choices.append(" and ".join(repr(named.get(role, role)) for role in roles))
    return ", or ".join(choices)
