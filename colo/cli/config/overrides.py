"""Arguments as people and tools type them, rewritten into Hydra's override grammar."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from colo.errors import ColoError

_SETTING = re.compile(r"\+{0,2}(?!hydra\.)(\w+(?:\.\w+)+=.*)", re.DOTALL)


def without_dashes(arguments: Sequence[str], flags: Collection[str]) -> list[str]:
    """Turns `--optim.lr=0.1`, which is how `wandb agent` passes a value, into `optim.lr=0.1`."""
    return [
        argument[2:] if re.match(r"--[^=]+=", argument) and argument.partition("=")[0] not in flags else argument
        for argument in arguments
    ]


def readable(override: str, *, sweeping: bool = False) -> str:
    """Quotes a value that Hydra cannot read bare, such as a path with `=`, brackets or accents in it."""
    if override.startswith("+experiment="):
        # Many Hydra projects need the plus, so people type it from habit.
        override = override[1:]
    if _parses(override):
        return override
    key, equals, value = override.partition("=")
    if not equals or not _parses(f"{key}=0"):
        raise ColoError(f"Cannot read the argument '{override}'. Write key=value, with no spaces around the '='.")
    if value.startswith("~/"):
        value = os.path.expanduser(value)  # shells leave it alone after a dotted key
    if value.startswith("[") and value.endswith("]"):
        return f"{key}=[{_quote_each(value[1:-1])}]"
    if sweeping and "=" not in value and not key.lstrip("+").startswith("hydra."):
        return f"{key}={_quote_each(value)}"
    return f"{key}={quote(value)}"


def unchecked(override: str, groups: Collection[str]) -> str:
    """Gets an override past those of Hydra's checks that colo makes better itself."""
    if setting := _SETTING.fullmatch(override):
        # With or without a plus: the schema judges the key, and no YAML need mention it.
        return f"++{setting[1]}"
    group, _, option = override.partition("=")
    # Hydra crashes on an option that reads as a number or as null, as in precision=16.
    return f"{group}={quote(option)}" if group in groups and re.fullmatch(r"[\w.]+", option) else override


def fixed_keys(overrides: Sequence[str]) -> frozenset[str]:
    """The keys to which a sweep's command gives one value."""
    parsed = OverridesParser.create().parse_overrides([readable(each, sweeping=True) for each in overrides])
    last = {each.key_or_group: each for each in parsed}
    return frozenset(key for key, each in last.items() if not each.is_sweep_override())


def swept(overrides: Sequence[str], fixed: Collection[str]) -> list[str]:
    """Those of a job's overrides that tell it from the sweep's other jobs."""
    return [each for each in overrides if each.lstrip("+~").partition("=")[0].partition("@")[0] not in fixed]


def quote(text: str) -> str:
    """`text` as an override's value. A plain absolute path, which can be nothing but text, needs no quotes."""
    return text if re.fullmatch(r"/[\w/.-]*", text, re.ASCII) else QuotedString(text, Quote.single).with_quotes()


def _quote_each(values: str) -> str:
    return ",".join(value if _parses(f"key={value}") else quote(value.strip()) for value in values.split(","))


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True
