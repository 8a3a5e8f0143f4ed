"""`resume=<run>` as a whole command: the run's own config stands in for the defaults, under the command's overrides."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf, open_dict

from colo.checkpoint.folder import MANIFEST, list_checkpoints
from colo.cli.config.overrides import escaped, key_of
from colo.engine.setup import Setup
from colo.errors import ColoError

# These describe one command, and not the run.
_NOT_INHERITED = ("mode", "resume", "checkpoint.allow_changes")
# These go back to their defaults where they cannot go with the mesh or the strategy that the command gives.
_LAYOUT = ("parallel", "pipeline", "offload", "train.micro_batches")


def inherit_config(config: DictConfig, overrides: Sequence[str]) -> None:
    """Fills a composed config from the run that the command resumes, if it names one."""
    typed = [key_of(override) for override in overrides]
    # A recipe describes a whole run by itself.
    if "resume" not in typed or "experiment" in typed or not isinstance(config.get("resume"), str):
        return
    saved = _saved_config(Path(config.resume).expanduser())
    if saved is None:
        return  # the resume is refused later, with its cause

    own = OmegaConf.create(OmegaConf.to_container(config, resolve=False))
    with open_dict(config):
        for name, value in saved.items():
            # A group that the command names, as in optim=sgd, replaces the whole section.
            if name not in typed:
                config[name] = value
        for key in (*typed, *_NOT_INHERITED):
            _put_back(config, own, key)
        if str(config.mesh) != str(saved.get("mesh")):
            _put_back(config, own, "parallel.plan")  # a saved plan is for one mesh
            _put_back(config, own, "devices")
        if not _layout_is_possible(config):
            for key in _LAYOUT:
                _put_back(config, own, key)


def _layout_is_possible(config: DictConfig) -> bool:
    try:
        parts = {name: instantiate(config[name], _convert_="all") for name in ("parallel", "pipeline", "offload")}
        Setup(mesh=config.mesh, devices=config.get("devices"), micro_batches=config.train.get("micro_batches"), **parts)
    except (ColoError, InstantiationException, TypeError):
        return False  # if the command's own values are at fault, the schema will say how
    return True


def _saved_config(source: Path) -> dict[str, Any] | None:
    """The config of a run folder, of its checkpoints/ or of one checkpoint. Its `${` are escaped."""
    if (path := source / ".hydra" / "config.yaml").is_file():
        saved: Any = OmegaConf.to_container(OmegaConf.load(path), resolve=False)
        return saved
    checkpoints = list_checkpoints(source) + list_checkpoints(source / "checkpoints")
    for folder in (source, *(path for _, path in checkpoints)):
        try:
            return escaped(json.loads((folder / MANIFEST).read_bytes())["identity"]["config"])
        except (OSError, ValueError, KeyError):
            continue
    return None


def _put_back(config: DictConfig, own: Any, key: str) -> None:
    """Gives a dotted key the value that the command alone gives it, or removes it if that gives it none."""
    if key.startswith("hydra"):
        return
    *parents, name = key.split(".")
    values: Any = OmegaConf.to_container(own, resolve=False)
    for parent in parents:
        values = values.get(parent) if isinstance(values, dict) else None
    if isinstance(values, dict) and name in values:
        OmegaConf.update(config, key, values[name], merge=False, force_add=True)
    elif isinstance(section := OmegaConf.select(config, ".".join(parents)), DictConfig):
        section.pop(name, None)
