"""Class labels: their names as typed, and the numbers that the model knows them by."""

import logging
import re
from collections.abc import Collection

import numpy as np

from colo.data.rows import Row
from colo.errors import ColoError
from colo.tasks.base import Tally

logger = logging.getLogger(__name__)

MAX_CLASSES = 100_000
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,17})([.,]0{1,2})?")


def read_label(row: Row, tally: Tally) -> np.ndarray:
    """The label's place among those seen so far. The final numbers wait until all have been seen."""
    if isinstance(row.values["label"], list | dict):
        raise row.error(f"the label is {row.values['label']!r:.60}. Give each row one class, as a name or a number.")
    name = row.text("label").strip()
    if not name or (isinstance(row.values["label"], float) and name == "NaN"):
        raise row.error("this row has no label. Give it one, or remove it.")
    if whole := _WHOLE.fullmatch(name):
        name = whole[1]
    elif isinstance(row.values["label"], float) or re.fullmatch(r"-?[0-9]*\.[0-9]{3,}|-?0?\.[0-9]+", name):
        raise row.error(f"the label {name} is a score, not a class. Group such scores into named or numbered classes.")
    if name not in tally.labels:
        if len(tally.labels) == MAX_CLASSES:
            raise row.error(f"more than {MAX_CLASSES:,} different labels. Check data.label_column.")
        tally.labels[name] = (len(tally.labels), row.where)
    return np.array([tally.labels[name][0]], np.int32)


def number_classes(found: Collection[str], known: tuple[str, ...] | None) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes' names in order, and the number for each label. A model's `known` classes are kept if they fit."""
    numeric = all(_WHOLE.fullmatch(name) for name in found)
    if known:
        for spell in (str, str.casefold):
            places = {spell(name): place for place, name in enumerate(known)}
            if len({spell(name) for name in found} & places.keys()) == len(found):
                return known, {name: places[spell(name)] for name in found}
        unnamed = all(name == f"LABEL_{place}" for place, name in enumerate(known))
        if numeric and all(0 <= int(name) < len(known) for name in found) and (unnamed or len(found) == len(known)):
            names = tuple(map(str, range(len(known)))) if unnamed else known
            return names, {name: int(name) for name in found}
    if len(found) < 2:
        raise ColoError(f"Every row has the label {next(iter(found))!r}. Classification needs two classes or more.")
    if numeric and min(map(int, found)) == 0 and (top := max(map(int, found))) < 10 * len(found):
        names = tuple(map(str, range(top + 1)))
    else:
        names = tuple(sorted(found, key=int) if numeric else sorted(found))
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            logger.warning("The labels %r and %r differ only in case, and count as two classes.", other, name)
    return names, {name: place for place, name in enumerate(names)}
