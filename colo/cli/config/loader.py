"""Composes the config.

This is the one module that reaches into Hydra's internals, which is why Hydra is held to 1.3.
"""

from __future__ import annotations

import argparse
import copy
import hashlib
import json
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from colo.cli.config.overrides import (
    fixed_keys,
    leave_checks_to_schema,
    make_parseable,
    sets_steps_last,
    swept_overrides,
)
from colo.cli.config.resumed import inherit_config
from colo.cli.config.schema import Schema, locate, missing_key, unknown_key
from colo.cli.config.sweep_keys import ranking_of, steer_sweeper
from colo.errors import ColoError

REFUSAL = "_refusal_"  # the key that holds the error, in the config of a sweep's job that could not be composed
_NOT_IN_FINGERPRINT = ("hydra", "logger", "sweep", "timeout_s", "tune_cpu")  # they change nothing that a job computes
_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel has conf/ inside the package, and a checkout has it beside the package.
_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


class ConfigLoader(ConfigLoaderImpl):
    """Hydra's loader, which also completes each section from its constructor's signature and names a sweep's jobs."""

    def __init__(self, search_path: ConfigSearchPath, has_own_configs: bool = False) -> None:
        super().__init__(search_path)
        self._has_own_configs = has_own_configs  # a user's primary config describes a whole run, even a resumed one
        self.sweep_config: DictConfig | None = None  # what a sweep's jobs are derived from, once the first one is
        # The value of `${start:}`. The random part keeps apart two runs that start in the same second.
        start = f"{time.strftime('%Y-%m-%d/%H-%M-%S')}-{secrets.token_hex(2)}"
        self.start = start
        OmegaConf.register_new_resolver("start", lambda: start, replace=True)

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """Compose a config from overrides as users type them."""
        typed = [make_parseable(override, sweeping=run_mode == RunMode.MULTIRUN) for override in overrides]
        groups = self.list_groups("")
        passed = [leave_checks_to_schema(override, groups) for override in typed]
        with plain_errors():
            try:
                config = super().load_configuration(config_name, passed, run_mode, from_shell, validate_sweep_overrides)
            except HydraException as error:
                # Hydra's advice for a misspelt top-level key is to add a plus, which is of no use here.
                misspelt = re.match(r"Could not override '(?!hydra)(\w+)'", str(error))
                if not misspelt:
                    raise
                default_config = super().load_configuration(config_name, [], run_mode)
                known = {*map(str, default_config), "experiment"} - {"hydra"}
                raise unknown_key(misspelt[1], sorted(known)) from None
            # Sweepers and the resume command should see what was typed.
            as_typed = dict(zip(passed, typed, strict=True))
            config.hydra.overrides.task = [as_typed[override] for override in unresolved(config.hydra.overrides.task)]
            if config_name == "config" and not self._has_own_configs:
                inherit_config(config, typed)
            _add_defaults(config)
            if sets_steps_last(typed) and "epochs" in config.train:
                config.train.epochs = None
            ranking = ranking_of(config, config.hydra.sweeper)
            if run_mode == RunMode.MULTIRUN:
                steer_sweeper(config.hydra.sweeper, ranking, typed)
        return config

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """Compose the config of one job of a sweep."""
        self.sweep_config = master_config
        try:
            config = super().load_sweep_config(master_config, sweep_overrides)
        except ColoError as error:
            # Hydra would give up the whole sweep. So the job gets a config that holds the error, and fails alone.
            config = copy.deepcopy(master_config)
            config.hydra.overrides.task = sweep_overrides
            with open_dict(config):
                config[REFUSAL] = str(error).replace("${", r"\${")
        # A job must see the direction that `steer_sweeper` gave the sweeper, or it would hand over the wrong sign.
        config.hydra.sweeper = master_config.hydra.sweeper
        if not unresolved(config.hydra.sweep)["subdir"]:
            config.hydra.sweep.subdir = _job_folder(config, master_config)
        return config


def make_parser() -> argparse.ArgumentParser:
    """The parser of Hydra's own flags, such as `--multirun` and `--cfg`."""
    return get_args_parser()


def flags_of(parser: argparse.ArgumentParser) -> list[str]:
    flags: list[str] = []
    for action in parser._actions:
        flags += action.option_strings
    return flags


def make_hydra(config_path: str | None, config_dir: str | None) -> tuple[Hydra, ConfigLoader]:
    """Hydra over colo's configs and the user's. `config_path` is searched before colo's, and `config_dir` after."""
    version.setbase("1.3")
    search_path = create_config_search_path(str(_CONF))
    for flag, folder, before in (("--config-path", config_path, "main"), ("--config-dir", config_dir, "schema")):
        if folder is None:
            continue
        if not Path(folder).is_dir():
            raise ColoError(f"{flag} {folder} is not a folder. Name the folder that holds your configs.")
        search_path.prepend("command-line", f"file://{Path(folder).absolute()}", SearchPathQuery(provider=before))
    loader = ConfigLoader(search_path, has_own_configs=config_path is not None)
    return Hydra(task_name="train", config_loader=loader), loader


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn Hydra's, OmegaConf's and YAML's errors into ColoErrors, since they are about the user's config."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise missing_key(str(error.full_key)) from None
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if group and error.options:
            raise ColoError(f"{group}={option} is not known. Use one of: {', '.join(error.options)}.") from None
        raise ColoError(str(error)) from None
    except OmegaConfBaseException as error:
        raise ColoError(f"Cannot read {error.full_key or 'the config'}: {str(error).splitlines()[0]}.") from None
    except (HydraException, YAMLError) as error:
        parts = [str(error)]
        if isinstance(error.__cause__, OmegaConfBaseException):
            parts += str(error.__cause__).splitlines()[:1]
        raise ColoError(": ".join(part for part in parts if part)) from None


def unresolved(node: Any) -> Any:
    """A part of a config as plain lists and dicts, with its `${...}` left as they are."""
    return OmegaConf.to_container(node, resolve=False)


def fingerprint(config: dict[str, Any]) -> str:
    """A short hash that is equal for two configs that are the same job.

    Whether a job has a logger is part of it. Where the logger reports to is not.
    """
    settings = {name: value for name, value in config.items() if name not in _NOT_IN_FINGERPRINT}
    if settings.get("devices") is None:
        settings.pop("devices", None)
    text = json.dumps([settings, bool(config.get("logger"))], sort_keys=True, default=str)
    normalised = json.loads(text, parse_float=_int_if_whole)  # 0 and 0.0 are one value
    return hashlib.sha256(json.dumps(normalised).encode()).hexdigest()[:10]


def _int_if_whole(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _job_folder(config: DictConfig, master_config: DictConfig) -> str:
    """The name of a job's folder in its sweep's: the overrides that vary, then the fingerprint of its config.

    A rerun thus finds each job's folder again, whatever its number in the sweep.
    """
    fixed = fixed_keys(unresolved(master_config.hydra.overrides.task))
    overrides = swept_overrides(unresolved(config.hydra.overrides.task), fixed)

    # Jobs that differ only in what the fingerprint cannot see still need a folder each.
    unseen = []
    for override in overrides:
        if REFUSAL in config or override.lstrip("+").startswith(("logger.", "timeout_s", "tune_cpu")):
            unseen.append(override)
    identity = unresolved(config)
    if unseen:
        identity["swept"] = sorted(unseen)
    suffix = fingerprint(identity)

    # The same job has another label once the sweep varies other keys, so only the suffix is looked for.
    for folder in Path(master_config.hydra.sweep.dir).glob(f"*{suffix}"):
        return folder.name
    label = "_".join(map(_fit_for_a_folder_name, overrides))
    return f"{label[:100]}_{suffix}".lstrip("_")


def _fit_for_a_folder_name(override: str) -> str:
    """`optim.lr-0.1`, for `optim.lr=0.1`."""
    return re.sub(r"[^\w.]+", "-", override, flags=re.ASCII).strip("-.")


def _add_defaults(config: DictConfig) -> None:
    """Give each of colo's sections the defaults of its constructor, so that `--cfg` and `${...}` see every key.

    Users' own targets are left alone: importing them could be slow, and their defaults are theirs to change.
    """
    for section, values in unresolved(config).items():
        if isinstance(values, dict) and str(values.get("_target_")).startswith("colo."):
            defaults = Schema.of(locate(values["_target_"], section)).defaults()
            with open_dict(config):
                config[section] = {"_target_": values["_target_"], **defaults, **values}
