"""Composition. This is the one module that reaches into Hydra's internals, which is why Hydra is held to 1.3."""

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

from colo.cli.config.overrides import fixed_keys, readable, swept, unchecked
from colo.cli.config.schema import Schema, locate, missing_key, unknown_key
from colo.errors import ColoError

REFUSAL = "_refusal_"  # holds the error, in the config of a sweep's job that could not be composed
_PACKAGE = Path(__file__).resolve().parents[2]
_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


class Loader(ConfigLoaderImpl):
    """Completes each section from its constructor's signature, and names the jobs of a sweep."""

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.sweep: DictConfig | None = None  # the config that a sweep's jobs are derived from
        # The random part keeps apart two runs that start in the same second.
        start = self.start = f"{time.strftime('%Y-%m-%d/%H-%M-%S')}-{secrets.token_hex(2)}"
        OmegaConf.register_new_resolver("start", lambda: start, replace=True)

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        overrides = [readable(override, sweeping=run_mode == RunMode.MULTIRUN) for override in overrides]
        groups = self.list_groups("")
        passed = [unchecked(override, groups) for override in overrides]
        with plain_errors():
            try:
                config = super().load_configuration(config_name, passed, run_mode, from_shell, validate_sweep_overrides)
            except HydraException as error:
                if not (unknown := re.match(r"Could not override '(?!hydra)(\w+)'", str(error))):
                    raise
                known = super().load_configuration(config_name, [], run_mode)
                raise unknown_key(unknown[1], sorted({*map(str, known), "experiment"} - {"hydra"})) from None
            # Sweepers and the resume command should see what was typed.
            typed = dict(zip(passed, overrides, strict=True))
            config.hydra.overrides.task = [typed[each] for each in _unresolved(config.hydra.overrides.task)]
            _add_defaults(config)
        return config

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        self.sweep = master_config
        try:
            config = super().load_sweep_config(master_config, sweep_overrides)
        except ColoError as error:
            # Hydra would give up the whole sweep.
            config = copy.deepcopy(master_config)
            config.hydra.overrides.task = sweep_overrides
            with open_dict(config):
                config[REFUSAL] = str(error).replace("${", r"\${")
        if not _unresolved(config.hydra.sweep)["subdir"]:
            config.hydra.sweep.subdir = _job_folder(config, master_config)
        return config


def make_parser() -> argparse.ArgumentParser:
    return get_args_parser()


def make_hydra(config_path: str | None, config_dir: str | None) -> tuple[Hydra, Loader]:
    version.setbase("1.3")
    search_path = create_config_search_path(str(_CONF))
    for flag, folder, before in (("--config-path", config_path, "main"), ("--config-dir", config_dir, "schema")):
        if folder is not None:
            if not Path(folder).is_dir():
                raise ColoError(f"{flag} {folder} is not a folder. Name the folder that holds your configs.")
            search_path.prepend("command-line", f"file://{Path(folder).absolute()}", SearchPathQuery(provider=before))
    loader = Loader(search_path)
    return Hydra(task_name="train", config_loader=loader), loader


@contextmanager
def plain_errors() -> Iterator[None]:
    """Hydra's, OmegaConf's and YAML's complaints are about the user's config, so they become ColoErrors."""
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
        cause = str(error.__cause__).splitlines()[:1] if isinstance(error.__cause__, OmegaConfBaseException) else []
        raise ColoError(": ".join(filter(None, [str(error), *cause]))) from None


def fingerprint(config: dict[str, Any]) -> str:
    """Equal for two configs that are the same job. Where a job reports to is no part of it."""
    kept = {name: value for name, value in config.items() if name not in ("hydra", "logger", "timeout_s")}
    text = json.dumps([kept, bool(config.get("logger"))], sort_keys=True, default=str)
    # 0 and 0.0 are one value.
    numbers_alike = json.loads(text, parse_float=lambda x: int(float(x)) if float(x).is_integer() else float(x))
    return hashlib.sha256(json.dumps(numbers_alike).encode()).hexdigest()[:10]


def _job_folder(config: DictConfig, master_config: DictConfig) -> str:
    fixed = fixed_keys(_unresolved(master_config.hydra.overrides.task))
    overrides = swept(_unresolved(config.hydra.overrides.task), fixed)
    # Jobs that differ only in what the fingerprint leaves out still need a folder each.
    unseen = [each for each in overrides if REFUSAL in config or each.lstrip("+").startswith(("logger.", "timeout_s"))]
    suffix = fingerprint(_unresolved(config) | ({"swept": sorted(unseen)} if unseen else {}))
    # The same job has another label once the sweep varies other keys, so only the suffix is looked for.
    for folder in Path(master_config.hydra.sweep.dir).glob(f"*{suffix}"):
        return folder.name
    label = "_".join(re.sub(r"[^\w.]+", "-", each, flags=re.ASCII).strip("-.") for each in overrides)
    return f"{label[:100]}_{suffix}".lstrip("_")


def _add_defaults(config: DictConfig) -> None:
    for section, values in _unresolved(config).items():
        # Users' own targets are left alone: importing them could be slow, and their defaults are theirs to change.
        if isinstance(values, dict) and str(values.get("_target_")).startswith("colo."):
            defaults = Schema.of(locate(values["_target_"], section)).defaults()
            with open_dict(config):
                config[section] = {"_target_": values["_target_"], **defaults, **values}


def _unresolved(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=False)
