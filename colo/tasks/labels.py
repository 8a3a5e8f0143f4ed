"""Class labels: their names as typed, and the numbers that the model knows them by."""

import logging
import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from colo.data.cells import as_list
from colo.data.corpus import IGNORE
from colo.data.rows import Row
from colo.errors import ColoError
from colo.tasks.base import Label, Tally

logger = logging.getLogger(__name__)

MAX_CLASSES = 100_000
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")  # not 007, which is a code
_SIGNED = re.compile(r"[-+\u2212](0|[1-9][0-9]{0,17})")
_DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9]{0,14})?[.,][0-9]+([eE][-+]?[0-9]{1,2})?|[-+]?[0-9][eE][-+][0-9]{1,2}")
# What R, pandas, spreadsheets and databases write where there is no value.
_WORDS_FOR_MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"}


def plain_label(text: str) -> str:
    """A label without what programs add to it: ` 1`, `+1` and `1.0` are all `1`."""
    name = unicodedata.normalize("NFKC", text).strip()
    if _SIGNED.fullmatch(name):
        return str(int(name.replace("\u2212", "-")))
    if _DECIMAL.fullmatch(name) and (number := as_number(name)).is_integer():
        return str(int(number))
    return name


def as_number(decimal: str) -> float:
    return float(decimal.replace(",", "."))


def is_unlabelled(row: Row, ignored: Collection[str]) -> bool:
    """Whether a row is to be left out: its dataset marks it as having no class, or its label is among the `ignored`."""
    value = row.values["label"]
    if row.classes and value is None:
        return True
    return bool(ignored) and not isinstance(value, list | dict) and plain_label(row.text("label")) in ignored


def read_label(row: Row, tally: Tally) -> np.ndarray:
    """The label's place among those seen so far. The final numbers wait until all have been seen."""
    return _note_label(_label_name(row), row, tally)


def read_score(row: Row, tally: Tally) -> np.ndarray:
    """A number, which may have a decimal comma."""
    text = unicodedata.normalize("NFKC", row.text("label")).strip().replace("\u2212", "-")
    if re.fullmatch(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}", text):
        raise row.error(f"the score {text} may have a decimal comma, or one between thousands. Write it with a point.")
    try:
        score = as_number(text)
    except ValueError:
        score = math.nan
    if not abs(score) < 1e18:  # or its square would be past what fp32 holds
        raise row.error(
            f"the score is {text!r:.60}, which is not a number that task.kind=regression can take. "
            f"Mend it, or leave such rows out with \"data.ignore_labels=['{text[:60]}']\"."
        )
    return np.array([score], np.float32)


class LabelSetReader:
    """Reads each row's classes: a list, names between commas, bars or semicolons, or a one or a zero for each class."""

    def __init__(self) -> None:
        self._first: tuple[int | None, str] | None = None  # the first row's number of flags if it has flags, and where

    def __call__(self, row: Row, tally: Tally) -> np.ndarray:
        items = as_list(row.values["label"])
        if items is None:
            items = [name for name in re.split(r"[,;|]", row.text("label")) if name.strip()]
        names = [plain_label(row.as_text(int(item) if isinstance(item, bool) else item, "a label")) for item in items]

        # No list of classes has one twice, and none writes them as 1.0 or true.
        has_repeats = len(set(names)) < len(names)
        is_spelt_as_flags = any(isinstance(item, bool | float) for item in items)
        flags = len(names) if names and set(names) <= {"0", "1"} and (has_repeats or is_spelt_as_flags) else None
        self._first = self._first or (flags, row.where)
        if flags != self._first[0]:
            raise row.error(
                f"these labels are not in the form of those at {self._first[1]}. Give every row a list of its "
                "classes, or every row a 1.0 or a 0.0 for each class."
            )
        if flags:
            for number in range(flags):  # a class that no row has is one all the same
                tally.labels.setdefault(str(number), Label(len(tally.labels), row.where, 0))
            names = [str(number) for number, flag in enumerate(names) if flag == "1"]
        elif row.classes:
            names = [row.classes[int(name)] if name.isdigit() else name for name in names]
        # A row may have no class, and the cache takes no row that is empty.
        return np.concatenate([np.array([IGNORE], np.int32), *(_note_label(name, row, tally) for name in names)])


def look_like_scores(names: Sequence[str]) -> bool:
    """Whether all classes are numbers, and either some have decimals, or they are many and leave gaps."""
    if not names or not all(_WHOLE.fullmatch(name) or _DECIMAL.fullmatch(name) for name in names):
        return False
    numbers = [as_number(name) for name in names]
    if not all(number.is_integer() for number in numbers):
        return True
    return len(numbers) > 10 and (min(numbers) not in (0, 1) or max(numbers) - min(numbers) >= len(numbers))


def _note_label(name: str, row: Row, tally: Tally) -> np.ndarray:
    if name not in tally.labels and len(tally.labels) == MAX_CLASSES:
        raise row.error(f"more than {MAX_CLASSES:,} different labels. Check data.label_column.")
    label = tally.labels.get(name) or Label(len(tally.labels), row.where, 0)
    tally.labels[name] = label._replace(rows=label.rows + 1)
    return np.array([label.number], np.int32)


def _label_name(row: Row) -> str:
    value = row.values["label"]
    if isinstance(value, list | dict):
        raise row.error(f"the label is {value!r:.60}. Give each row one class, or set task.kind=multi_label.")
    name = plain_label(row.text("label"))
    if not name:
        raise row.error("this row has no label. Give it one, or leave such rows out with \"data.ignore_labels=['']\".")
    # Text such as "4.5" may be the name of a class, like a section's number.
    if _DECIMAL.fullmatch(name) and (isinstance(value, float) or abs(as_number(name)) < 1):
        raise row.error(f"the label {name} is a score, not a class. Set task.kind=regression, or group the scores.")
    return name


def _gist(name: str) -> str:
    """What labels of one class share. `Positive.` is `positive`, but the letters `A` and `a` may be two classes."""
    return name.casefold().removesuffix(".") if len(name) > 1 else name


class _Classes(NamedTuple):
    names: tuple[str, ...]
    labels_are_numbers: bool = False  # the label "1" means `names[1]`


def number_classes(
    seen: Sequence[Mapping[str, Label]], known: tuple[str, ...] | None, declared: Sequence[str] | None
) -> tuple[tuple[str, ...], list[tuple[int, ...]]]:
    """The classes' names in order, and for each of `seen` (the training rows' first), the class of each label.

    `known` are the model's own classes, and `declared` those that the dataset lists.
    """
    usual = _usual_spellings(seen[0])
    classes = _fit_known(usual, known) or _new_classes(usual, declared)
    if classes.names not in (known, tuple(declared or ())):
        _warn_of_marks_for_no_label(seen[0])
        _warn_of_leading_zeros(seen[0])

    number_of = {_gist(name): number for number, name in enumerate(classes.names)}
    if classes.labels_are_numbers:
        number_of |= {str(number): number for number in range(len(classes.names))}
    for name, label in chain.from_iterable(labels.items() for labels in seen):
        if _gist(name) not in number_of:
            raise ColoError(
                f"{label.first_seen}: the label {name!r} is not among those of the training rows "
                f"({', '.join(classes.names[:20])}). Spell it as they do, or add it to data.ignore_labels."
            )
    numbers = []
    for labels in seen:
        numbers.append(tuple(number_of[_gist(name)] for name in labels))
    return classes.names, numbers


def _usual_spellings(labels: Mapping[str, Label]) -> dict[str, str]:
    """The commonest spelling of each class, by its gist."""
    usual: dict[str, str] = {}
    # A label on one row alone stands out only if few do, as a spreadsheet's "Total" does.
    lone_count = sum(label.rows == 1 for label in labels.values())
    lone_is_odd = lone_count <= min(3, len(labels) - 2)
    for name, label in sorted(labels.items(), key=lambda item: -item[1].rows):
        spelling = usual.setdefault(_gist(name), name)
        if spelling != name:
            logger.warning("%s: the label %r is taken to be %r.", label.first_seen, name, spelling)
        elif label.rows == 1 and lone_is_odd:
            logger.warning("%s: only this row has the label %r. Is it a class?", label.first_seen, name)
    return usual


def _warn_of_marks_for_no_label(labels: Mapping[str, Label]) -> None:
    """Each of these may be meant as a class, so it stays one."""
    negative = [name for name in labels if name.startswith("-") and _WHOLE.fullmatch(name)]
    for name, label in labels.items():
        # -1 beside 1 alone, or on a scale from -2, is a class. Beside 0 it is how SNLI and GLUE mark no label.
        if negative == [name] and "0" in labels:
            doubt = "is taken as a class, which moves the numbers of all others up by one"
        elif name.casefold() in _WORDS_FOR_MISSING:
            doubt = "is taken as a class"
        else:
            continue
        logger.warning(
            "%s: the label %s, on %s rows, %s. If it marks rows with no label, set \"data.ignore_labels=['%s']\".",
            label.first_seen,
            name,
            f"{label.rows:,}",
            doubt,
            name,
        )


def _warn_of_leading_zeros(labels: Mapping[str, Label]) -> None:
    for name, label in labels.items():
        bare = name.lstrip("0") or "0"
        if name.isdigit() and bare != name and bare in labels:
            logger.warning("%s: the labels %r and %r are taken as two classes.", label.first_seen, name, bare)


def _fit_known(usual: dict[str, str], known: tuple[str, ...] | None) -> _Classes | None:
    """A model's own classes are kept where the labels name them, or number them."""
    if not known:
        return None
    if usual.keys() <= set(map(_gist, known)):
        return _Classes(known)
    numbers = tuple(str(number) for number in range(len(known)))
    if not usual.keys() <= set(numbers):
        return None
    # transformers gives a head with no names these.
    if all(name == f"LABEL_{number}" for number, name in enumerate(known)):
        return _Classes(numbers)
    if len(usual) == len(known):
        return _Classes(known, labels_are_numbers=True)
    return None


def _new_classes(usual: dict[str, str], declared: Sequence[str] | None) -> _Classes:
    found = list(usual.values())
    if len(found) < 2:
        raise ColoError(f"Every row has the label {found[0]!r}. Classification needs two classes or more.")
    if declared and usual.keys() <= set(map(_gist, declared)):
        return _Classes(tuple(declared))
    if not all(map(_WHOLE.fullmatch, found)):
        return _Classes(tuple(sorted(found)))
    numbers = sorted(map(int, found))
    # Numbers that start from 0 are taken to be the classes' own, even if a few are absent.
    if numbers[0] == 0 and numbers[-1] < 10 * len(numbers):
        numbers = list(range(numbers[-1] + 1))
    return _Classes(tuple(map(str, numbers)))
