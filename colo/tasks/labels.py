"""Class labels: their names as typed, and the numbers that the model knows them by."""

import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from colo.data.rows import Row
from colo.errors import ColoError
from colo.tasks.base import Label, Tally

logger = logging.getLogger(__name__)

MAX_CLASSES = 100_000
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9]{0,14})?[.,][0-9]+([eE][-+]?[0-9]{1,2})?|[-+]?[0-9][eE][-+][0-9]{1,2}")


def read_label(row: Row, tally: Tally) -> np.ndarray:
    """The label's place among those seen so far. The final numbers wait until all have been seen."""
    value = row.values["label"]
    if isinstance(value, list | dict):
        raise row.error(f"the label is {value!r:.60}. Give each row one class, as a name or a number.")
    name = unicodedata.normalize("NFKC", row.text("label")).strip()
    if not name:
        raise row.error("this row has no label. Give it one, or remove it.")
    if _DECIMAL.fullmatch(name):
        number = float(name.replace(",", "."))
        if number.is_integer():
            name = str(int(number))
        elif abs(number) < 1 or isinstance(value, float):
            raise row.error(f"the label {name} is a score, not a class. Group scores into named or numbered classes.")
    if name not in tally.labels and len(tally.labels) == MAX_CLASSES:
        raise row.error(f"more than {MAX_CLASSES:,} different labels. Check data.label_column.")
    label = tally.labels.get(name) or Label(len(tally.labels), row.where, 0)
    tally.labels[name] = label._replace(rows=label.rows + 1)
    return np.array([label.number], np.int32)


def _gist(name: str) -> str:
    """`Positive.` is `positive`, but the letters `A` and `a` may well be two classes."""
    return name.casefold().removesuffix(".") if len(name) > 1 else name


def number_classes(
    seen: Sequence[Mapping[str, Label]], known: tuple[str, ...] | None, declared: Sequence[str] | None
) -> tuple[tuple[str, ...], list[tuple[int, ...]]]:
    """The classes' names in order, and for each of `seen` (the training rows' first), the class of each label."""
    usual = _usual_spellings(seen[0])
    names, numbers = _fit_known(usual, known) or _new_classes(usual, declared)
    numbers = {_gist(name): place for place, name in enumerate(names)} | numbers
    for name, label in seen[-1].items():
        if _gist(name) not in numbers:
            raise ColoError(
                f"{label.first_seen}: the label {name!r} is not among those of the training rows "
                f"({', '.join(names[:20])}). Spell it as they do, or remove the row."
            )
    return names, [tuple(numbers[_gist(name)] for name in labels) for labels in seen]


def _usual_spellings(labels: Mapping[str, Label]) -> dict[str, str]:
    usual: dict[str, str] = {}
    lone = [name for name, label in labels.items() if label.rows == 1]
    for name, label in sorted(labels.items(), key=lambda item: -item[1].rows):
        if (other := usual.setdefault(_gist(name), name)) != name:
            logger.warning("%s: the label %r is taken to be %r.", label.first_seen, name, other)
        elif label.rows == 1 and len(lone) <= min(3, len(labels) - 2):
            logger.warning("%s: only this row has the label %r. Is it a class?", label.first_seen, name)
    return usual


def _fit_known(usual: dict[str, str], known: tuple[str, ...] | None) -> tuple[tuple[str, ...], dict[str, int]] | None:
    """A model's own classes are kept where the labels name them, or number them."""
    if not known:
        return None
    if usual.keys() <= set(map(_gist, known)):
        return known, {}
    unnamed = all(name == f"LABEL_{place}" for place, name in enumerate(known))
    places = {str(place): place for place in range(len(known))}
    if usual.keys() <= places.keys() and (unnamed or len(usual) == len(known)):
        return tuple(places) if unnamed else known, places
    return None


def _new_classes(usual: dict[str, str], declared: Sequence[str] | None) -> tuple[tuple[str, ...], dict[str, int]]:
    found = list(usual.values())
    if len(found) < 2:
        raise ColoError(f"Every row has the label {found[0]!r}. Classification needs two classes or more.")
    if declared and usual.keys() <= set(map(_gist, declared)):
        return tuple(declared), {}
    if not all(map(_WHOLE.fullmatch, found)):
        return tuple(sorted(found)), {}
    # Numbers that start from 0 are taken to be the classes' own, even if a few are absent.
    numbers = sorted(map(int, found))
    own = numbers[0] == 0 and numbers[-1] < 10 * len(numbers)
    return tuple(map(str, range(numbers[-1] + 1) if own else numbers)), {}
