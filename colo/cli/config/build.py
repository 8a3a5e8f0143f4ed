"""Checks a composed config against the schema, and constructs the `Job` that it describes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from colo.cli.config.loader import REFUSAL, fingerprint, plain_errors
from colo.cli.config.schema import Key, Schema, locate, missing_key
from colo.engine.setup import Setup
from colo.errors import ColoError
from colo.job.job import Job
from colo.models import Custom, ModelSource
from colo.tensor import Mesh

_SETUP_SECTIONS = ("parallel", "precision", "pipeline", "reparam", "offload", "cluster")
_JOB_SECTIONS = ("model", "task", "data", "optim", "lr_schedule", "logger", "train", "checkpoint", "export")
_OPTIONAL = ("pipeline", "reparam", "offload", "logger")
_TRAIN_KEYS_OF_SETUP = ("micro_batches", "clip_norm", "recompute", "compile")


@dataclass(frozen=True)
class Request:
    """What a command asks for, as plain data."""

    config: dict[str, Any]
    overrides: list[str]
    run_dir: Path
    command: str  # continues the run

    def build(self) -> Job:
        config = self.config
        train = {name: value for name, value in config["train"].items() if name not in _TRAIN_KEYS_OF_SETUP}
        sections = {name: config[name] for name in (*_SETUP_SECTIONS, *_JOB_SECTIONS)} | {"train": train}
        parts = {name: _component(name, values) for name, values in sections.items()}
        setup = Setup(
            mesh=Mesh.parse(config["mesh"]),
            device=config["device"],
            seed=config["seed"],
            **{name: parts[name] for name in _SETUP_SECTIONS},
            **{name: config["train"][name] for name in _TRAIN_KEYS_OF_SETUP if name in config["train"]},
        )
        return Job(
            setup=setup,
            **{name: parts[name] for name in _JOB_SECTIONS},
            resume=config["resume"],
            mode=config["mode"],
            run_dir=self.run_dir,
            config=config,
            command=self.command,
        )

    def save(self) -> None:
        folder = self.run_dir / ".hydra"
        folder.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(self.config, folder / "config.yaml")
        OmegaConf.save(OmegaConf.create(self.overrides), folder / "overrides.yaml")

    def was_saved(self) -> bool:
        """Whether the run folder was last used for this very job."""
        path = self.run_dir / ".hydra" / "config.yaml"
        saved: Any = OmegaConf.to_container(OmegaConf.load(path)) if path.exists() else {}
        return fingerprint(saved) == fingerprint(self.config)


def validate(composed: DictConfig) -> dict[str, Any]:
    """The config as plain, resolved values of the right types."""
    if REFUSAL in composed:
        raise ColoError(composed[REFUSAL])
    with plain_errors():
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    setup, job = Schema.of(Setup).keys, Schema.of(Job).keys
    scalars = {
        "mode": Key(job["mode"].hint),
        "mesh": Key(str),
        "device": Key(setup["device"].hint),
        "seed": Key(setup["seed"].hint),
        "resume": Key(job["resume"].hint),
        "timeout_s": Key(float),
    }
    sections = {name: values.pop(name, None) for name in (*_JOB_SECTIONS, *_SETUP_SECTIONS)}
    # A user's own primary config may be older than this section.
    sections["export"] = sections["export"] or {"_target_": "colo.checkpoint.ExportSettings"}
    config = Schema(scalars | dict.fromkeys(sections, Key(default=None))).check(values)
    if not 0 < config["timeout_s"] < 1e8:
        raise ColoError(f"timeout_s={config['timeout_s']:g} is out of range. Give a positive number of seconds.")
    for name, section in sections.items():
        extra = {key: setup[key] for key in _TRAIN_KEYS_OF_SETUP} if name == "train" else {}
        config[name] = _validate_section(name, section, extra)
    return config


def _validate_section(name: str, values: Any, extra: dict[str, Key]) -> dict[str, Any] | None:
    if not values and name in _OPTIONAL:
        return None
    if not isinstance(values, dict):
        raise ColoError(f"{name} is a section, so it cannot be {values}. Set its keys, as in {name}.KEY=VALUE.")
    if "_target_" not in values:
        if name not in _OPTIONAL:
            raise missing_key(f"{name}._target_")
        key = f"{name}.{next(iter(values))}"
        raise ColoError(f"{key} is set, but {name}=none takes no keys. Choose another {name}=..., or drop {key}.")
    schema = Schema.of(locate(values["_target_"], name))
    return Schema(schema.keys | extra, schema.takes_others).check(values, f"{name}.")


def _component(name: str, values: dict[str, Any] | None) -> Any:
    if values is None:
        return None
    if name == "model":
        target = locate(values["_target_"], name)
        if not (isinstance(target, type) and issubclass(target, ModelSource)):
            # Deferred, nested modules included, so that every rank constructs it under the seed.
            return Custom(functools.partial(_construct, values))
    return _construct(values)


def _construct(values: dict[str, Any]) -> Any:
    try:
        return instantiate({"_convert_": "all", **values})
    except InstantiationException as error:
        failure = error.__cause__ or ColoError(str(error))
    # Hydra's wrapper would hide a component's own refusal.
    raise failure
