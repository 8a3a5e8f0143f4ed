"""Arguments as people and tools type them, rewritten into Hydra's override grammar."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from colo.errors import ColoError

# `section.key=value`, after up to two pluses, for any section but Hydra's own.
_DOTTED_SETTING = re.compile(r"\+{0,2}(?!hydra\.)(\w+(?:\.\w+)+=.*)", re.DOTALL)


def without_dashes(arguments: Sequence[str], flags: Collection[str]) -> list[str]:
    """Turn `--optim.lr=0.1`, which is how `wandb agent` passes a value, into `optim.lr=0.1`. Real `flags` stay."""
    rewritten = []
    for argument in arguments:
        if re.match(r"--[^=]+=", argument) and argument.partition("=")[0] not in flags:
            argument = argument.removeprefix("--")
        rewritten.append(argument)
    return rewritten


def make_parseable(override: str, *, sweeping: bool = False) -> str:
    """Quote a value that Hydra cannot read bare, such as a path with `=`, brackets or accents in it."""
    if override.startswith("+experiment="):
        # Many Hydra projects need the plus, so people type it from habit.
        override = override.removeprefix("+")
    if _parses(override):
        return override
    key, equals, value = override.partition("=")
    if not equals or not _parses(f"{key}=0"):
        raise ColoError(f"Cannot read the argument '{override}'. Write key=value, with no spaces around the '='.")
    if value.startswith("~/"):
        value = os.path.expanduser(value)  # shells leave it alone after a dotted key
    if value.startswith("[") and value.endswith("]"):
        return f"{key}=[{_quote_each(value[1:-1])}]"
    # In a sweep commas separate the jobs' values, but not in Hydra's own keys, nor in a folder named like `a=1,b=2`.
    commas_separate = sweeping and "=" not in value and not key.lstrip("+").startswith("hydra.")
    if commas_separate:
        return f"{key}={_quote_each(value)}"
    return f"{key}={quote(value)}"


def leave_checks_to_schema(override: str, groups: Collection[str]) -> str:
    """Rewrite an override so that Hydra accepts it, where colo makes the same check with a better message."""
    setting = _DOTTED_SETTING.fullmatch(override)
    if setting:
        # `++` adds or overrides. So with or without a plus the schema judges the key, and no YAML need mention it.
        return f"++{setting[1]}"
    group, _, option = override.partition("=")
    if group in groups and re.fullmatch(r"[\w.]+", option):
        # Hydra crashes on an option that reads as a number or as null, as in precision=16.
        return f"{group}={quote(option)}"
    return override


def fixed_keys(overrides: Sequence[str]) -> frozenset[str]:
    """The keys to which a sweep's command gives one value."""
    parseable = [make_parseable(override, sweeping=True) for override in overrides]
    fixed = set()
    # Where a key is given twice, the last one counts.
    for override in OverridesParser.create().parse_overrides(parseable):
        if override.is_sweep_override():
            fixed.discard(override.key_or_group)
        else:
            fixed.add(override.key_or_group)
    return frozenset(fixed)


def swept_overrides(overrides: Sequence[str], fixed: Collection[str]) -> list[str]:
    """Those of a job's overrides that tell it from the sweep's other jobs."""
    return [override for override in overrides if key_of(override) not in fixed]


def quote(text: str) -> str:
    """`text` as an override's value. A plain absolute path, which can be nothing but text, needs no quotes."""
    if re.fullmatch(r"/[\w/.-]*", text, re.ASCII):
        return text
    return QuotedString(text, Quote.single).with_quotes()


def key_of(override: str) -> str:
    """`optim`, of `+optim@package=sgd`."""
    key = override.lstrip("+~").partition("=")[0]
    return key.partition("@")[0]


def escaped(value: Any) -> Any:
    """`value` with each `${` in its texts escaped, so that resolving it once gives `value` back."""
    if isinstance(value, str):
        # Backslashes mean something only just before `${`, and are doubled there.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return value


def _quote_each(values: str) -> str:
    """Quote those of some comma-separated values that need it."""
    quoted = []
    for value in values.split(","):
        if not _parses(f"key={value}"):
            value = quote(value.strip())
        quoted.append(value)
    return ",".join(quoted)


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True


def sets_steps_last(overrides: Sequence[str]) -> bool:
    """Whether `train.steps` comes after any `train.epochs`. Each takes the other's place, so the later one counts."""
    lengths = [key for key in map(key_of, overrides) if key in ("train.steps", "train.epochs")]
    return lengths[-1:] == ["train.steps"]
