"""The entries of `data.mix`, checked, named, and each turned into settings of its own."""

import math
import re
import typing
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

from colo.data.settings import Data
from colo.errors import ColoError

# All sources feed one model, in one kind of batch.
_SHARED_KEYS = ("tokenizer", "chat_template", "pack", "cache_dir", "mix")
_NAME = re.compile(r"[\w-]{1,40}")
# A file or a folder with such a name is better known by the folder above it.
_VAGUE_NAME = re.compile(r"(train(ing)?|data(set)?|tokens|shards?|part|input)?[\d_-]*", re.IGNORECASE)
_EXAMPLE = "'data.mix=[{path:books,weight:3},{path:chats.jsonl,weight:1}]'"


class MixEntry(NamedTuple):
    name: str
    weight: float
    data: Data


def mix_entries(data: Data) -> list[MixEntry]:
    """The sources of a mixture. What an entry leaves out is as the rest of `data` has it."""
    if not data.mix:
        raise ColoError(f"data.mix is empty. List its sources, as in {_EXAMPLE}, or leave it unset.")
    if data.path is not None:
        raise ColoError(f"data.path={data.path} and data.mix are both set. List it in the mix, or set data.path=null.")
    given = list(data.mix)
    shared = replace(data, mix=None, val_path=None)
    if data.val_path:
        # As for one source, these rows stand in for held-out ones. They are a source that is never drawn.
        given.append({"path": data.val_path, "val_path": data.val_path, "val_split": data.val_split, "weight": 0})
        shared = replace(shared, val_split=None, val_fraction=data.val_fraction or 0)

    entries = []
    for number, entry in enumerate(given):
        try:
            entries.append(_read_entry(entry, shared))
        except ColoError as error:
            raise ColoError(f"data.mix[{number}]: {error}") from None
    if not any(entry.weight for entry in entries):
        raise ColoError("The weights of data.mix sum to 0, so no row can be drawn. Give a source a weight above 0.")
    return [entry._replace(name=name) for entry, name in zip(entries, _names(entries), strict=True)]


def _read_entry(entry: Any, shared: Data) -> MixEntry:
    """Its name is empty unless the user gave one."""
    if not isinstance(entry, Mapping) or entry.get("path") is None:
        raise ColoError(f"{entry!r:.80} has no path. Write each source as in {_EXAMPLE}.")
    settings = dict(entry)
    weight, name = settings.pop("weight", 1), str(settings.pop("name", None) or "")
    if type(weight) not in (int, float) or not 0 <= weight < math.inf:
        raise ColoError(f"the weight {weight!r} is not a share of the rows. Give a number, 0 or more.")
    if name and not _NAME.fullmatch(name):
        raise ColoError(f"the name {name!r} cannot be part of a metric's. Use up to 40 letters, digits, '_' and '-'.")
    checked = {key: _checked_value(key, value) for key, value in settings.items()}
    return MixEntry(name, weight, replace(shared, **checked))


def _checked_value(key: str, value: Any) -> Any:
    """The value in the type that the key has in `data`."""
    hints = typing.get_type_hints(Data)
    if key in _SHARED_KEYS:
        raise ColoError(f"'{key}' cannot differ between sources. Set data.{key} for them all.")
    if key not in hints:
        known = ", ".join(["weight", "name", *(each for each in hints if each not in _SHARED_KEYS)])
        raise ColoError(f"'{key}' is not a known key. A source takes {known}.")
    if typing.get_origin(hints[key]) is tuple:
        kinds: tuple[type, ...] = (list, tuple)
    else:
        kinds = typing.get_args(hints[key]) or (hints[key],)
    if type(value) in kinds or (type(value) is int and float in kinds):
        return value
    if str in kinds and (type(value) in (int, float) or isinstance(value, PurePath)):
        return str(value)
    raise ColoError(f"{key}={value!r:.60} has the wrong type. Give it as you would give data.{key}.")


def _names(entries: list[MixEntry]) -> list[str]:
    """The user's name for each source, or else the shortest that its path gives and no other source's does."""
    chosen = [entry.name for entry in entries if entry.name]
    for name, count in Counter(chosen).items():
        if count > 1:
            raise ColoError(f"{count} sources of data.mix have the name {name!r}. Give each its own.")
    choices = [_names_from_path(entry.data) for entry in entries]
    claims = Counter(name for names in choices for name in set(names))
    names, taken = [], set(chosen)
    for entry, candidates in zip(entries, choices, strict=True):
        name = entry.name
        if not name:
            own = [each for each in candidates if claims[each] == 1]
            numbered = [f"{candidates[0]}-{number}" for number in range(1, len(entries) + 1)]
            name = next(each for each in own + numbered if each not in taken)
        names.append(name)
        taken.add(name)
    return names


def _names_from_path(data: Data) -> list[str]:
    """Best first: `wiki/en/train-*.jsonl` gives `en`, `en-train` and `wiki-en`."""
    path = PurePath(str(data.path))
    words = []
    for part in (*path.parent.parts, path.name.partition(".")[0]):
        before_wildcard = re.split(r"[*?\[]", part)[0]
        if word := re.sub(r"[^\w-]+", "_", before_wildcard).strip("_-")[:32]:
            words.append(word)
    last = words[-1] if words else "source"
    *above, name = [word for word in words if not _VAGUE_NAME.fullmatch(word)] or [last]
    details = [data.subset, data.split, last if last != name else None, path.suffix[1:]]
    names = [name, *(f"{name}-{detail}" for detail in details if detail), *(f"{word}-{name}" for word in above[-1:])]
    return [re.sub(r"[^\w-]+", "_", each)[:40] for each in names]
