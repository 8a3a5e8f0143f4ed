"""Checks a composed config against the schema, and constructs the `Job` that it describes.

A config is a few scalars, such as `mesh` and `seed`, and sections. A section is a constructor call: `_target_` names
the class, and the other keys are its arguments.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf

from colo import tasks
from colo.cli.config.loader import REFUSAL, fingerprint, plain_errors, unresolved
from colo.cli.config.optimizer_class import check_optimizer_class, factory_for, optimizer_class
from colo.cli.config.overrides import escaped, key_of
from colo.cli.config.schema import REQUIRED, ConfigKey, Schema, locate, missing_key
from colo.comm.mesh import AutoMesh
from colo.engine.setup import Setup
from colo.errors import ColoError, users_code
from colo.job.job import Job
from colo.models import Custom, ModelSource
from colo.parallel import Manual

# Each section becomes the argument of the same name, of `Setup` or of `Job`.
_SETUP_SECTIONS = ("parallel", "precision", "pipeline", "reparam", "offload", "cluster")
_JOB_SECTIONS = ("model", "task", "data", "optim", "lr_schedule", "logger", "train", "checkpoint", "export")
# These may be switched off, as in `pipeline=none`.
_OPTIONAL_SECTIONS = ("pipeline", "reparam", "offload", "logger")
# Users write these under `train`, though they are arguments of `Setup`.
_TRAIN_KEYS_OF_SETUP = ("micro_batches", "clip_norm", "recompute", "compile", "freeze", "ema")


@dataclass(frozen=True)
class JobRequest:
    """What a command asks for, as plain data that can be saved, compared and sent to another rank."""

    config: dict[str, Any]  # as `validate` returns it
    overrides: list[str]
    run_dir: Path
    command: str  # continues the run

    def build(self) -> Job:
        """Construct every component. Each checks its own arguments, so this is where most refusals come from."""
        config = self.config
        setup_arguments = {name: _component(name, config[name]) for name in _SETUP_SECTIONS}

        train = dict(config["train"])
        for name in _TRAIN_KEYS_OF_SETUP:
            if name in train:
                setup_arguments[name] = train.pop(name)
        sections = config | {"train": train}
        job_arguments = {name: _component(name, sections[name]) for name in _JOB_SECTIONS}

        callbacks = config.get("callbacks", {})
        for name in ("mesh", "devices", "device", "seed"):
            setup_arguments[name] = config.get(name)
        setup = _keeping_what_was_typed(Setup(**setup_arguments), self.overrides)
        return Job(
            setup=setup,
            resume=config["resume"],
            mode=config["mode"],
            tune_cpu=config["tune_cpu"],
            callbacks={name: _users_object(f"callbacks.{name}", each) for name, each in callbacks.items()},
            run_dir=self.run_dir,
            config=config,
            command=self.command,
            **job_arguments,
        )

    def save(self) -> None:
        """Write the config and the overrides where Hydra would.

        It is called once the job has passed its checks, so a refused command leaves an earlier run's files alone.
        """
        folder = self.run_dir / ".hydra"
        folder.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(escaped(self.config), folder / "config.yaml")
        OmegaConf.save(OmegaConf.create(self.overrides), folder / "overrides.yaml")

    def was_saved(self) -> bool:
        """Whether the run folder was last used for this very job."""
        path = self.run_dir / ".hydra" / "config.yaml"
        if not path.exists():
            return False
        saved = unresolved(OmegaConf.load(path))
        return fingerprint(saved) == fingerprint(escaped(self.config))


def _keeping_what_was_typed(setup: Setup, overrides: list[str]) -> Setup:
    """A default leaves a choice to the planner. Typed, it settles the choice under mesh=auto or parallel=manual."""
    typed = {key_of(override) for override in overrides}
    is_open = isinstance(setup.mesh, AutoMesh)
    if "train.recompute" in typed and setup.recompute is False and (is_open or isinstance(setup.parallel, Manual)):
        setup = dataclasses.replace(setup, recompute="never")
    if is_open:
        ruled_out = frozenset(typed & {"pipeline", "offload"})
        setup = dataclasses.replace(setup, mesh=AutoMesh(setup.mesh.shape, ruled_out))
    return setup


def validate(composed: DictConfig) -> dict[str, Any]:
    """The config as plain, resolved values of the right types. A section that is switched off is None."""
    if REFUSAL in composed:
        raise ColoError(composed[REFUSAL])
    with plain_errors():
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)

    sections = {name: values.pop(name, None) for name in (*_JOB_SECTIONS, *_SETUP_SECTIONS)}
    # A user's own primary config may be older than this key and this section.
    values.setdefault("tune_cpu", True)
    sections["export"] = sections["export"] or {"_target_": "colo.checkpoint.ExportSettings"}

    if values.get("devices") is None:  # so the config of a job that does not use this key is as it ever was
        values.pop("devices", None)
    callbacks = values.pop("callbacks", None)
    config = _top_level_schema().check(values)
    if callbacks:
        config["callbacks"] = _validate_callbacks(callbacks)
    if not 0 < config["timeout_s"] < 1e8:
        raise ColoError(f"timeout_s={config['timeout_s']:g} is out of range. Give a positive number of seconds.")
    for name, section in sections.items():
        config[name] = _validate_section(name, section)
    return config


def _top_level_schema() -> Schema:
    """The scalars, each of which must have a value."""
    setup_keys = Schema.of(Setup).keys
    job_keys = Schema.of(Job).keys
    keys = {
        "mode": ConfigKey(job_keys["mode"].hint),
        "mesh": ConfigKey(str),
        "devices": ConfigKey(int, default=None),
        "device": ConfigKey(setup_keys["device"].hint),
        "seed": ConfigKey(setup_keys["seed"].hint),
        "resume": ConfigKey(job_keys["resume"].hint),
        "timeout_s": ConfigKey(float),
        "tune_cpu": ConfigKey(bool),
    }
    # Sections are checked one by one. They are listed here so that a misspelt one gets its "Did you mean".
    for name in (*_JOB_SECTIONS, *_SETUP_SECTIONS, "callbacks"):
        keys[name] = ConfigKey(default=None)
    return Schema(keys)


def _validate_callbacks(callbacks: Any) -> dict[str, Any]:
    """One that is set to null is left out, which is how a command switches off one of its recipe's."""
    if not isinstance(callbacks, dict) or "_target_" in callbacks:
        raise ColoError("Each callback needs a name, as in callbacks.NAME._target_=my_file.MyCallback.")
    checked = {}
    for name, values in callbacks.items():
        if values is not None:
            checked[name] = _validate_section(f"callbacks.{name}", values)
    return checked


def _validate_section(name: str, values: Any) -> dict[str, Any] | None:
    if not values and name in _OPTIONAL_SECTIONS:
        return None
    if not isinstance(values, dict):
        raise ColoError(f"{name} is a section, so it cannot be {values}. Set its keys, as in {name}.KEY=VALUE.")
    if "_target_" not in values:
        if name not in _OPTIONAL_SECTIONS:
            raise missing_key(f"{name}._target_")
        key = f"{name}.{next(iter(values))}"
        raise ColoError(f"{key} is set, but {name}=none takes no keys. Choose another {name}=..., or drop {key}.")

    if name == "optim" and (kind := optimizer_class(values)):
        return check_optimizer_class(kind, values)
    schema = Schema.of(locate(values["_target_"], name))
    if name == "model" and not _is_model_source(values):
        schema.keys.setdefault("start_from", ConfigKey(str | None, default=None))
    if name == "task":
        values = {key: _as_function(value, f"task.{key}") for key, value in values.items()}
    if name == "train":
        setup_keys = Schema.of(Setup).keys
        for key in _TRAIN_KEYS_OF_SETUP:
            schema.keys[key] = setup_keys[key]
    return schema.check(values, prefix=f"{name}.")


def _as_function(values: Any, key: str) -> Any:
    """A `_target_` that still lacks an argument is the collate or counting function itself, and does not make one."""
    if key not in ("task.collate", "task.targets") or not isinstance(values, dict) or "_target_" not in values:
        return values
    target = locate(values["_target_"], key)
    lacking = [name for name, each in Schema.of(target).keys.items() if each.default is REQUIRED and name not in values]
    return values | {"_partial_": True} if lacking and not isinstance(target, type) else values


def _users_object(key: str, values: dict[str, Any]) -> Any:
    with users_code(key):
        return _construct(values)


def _custom_task(values: dict[str, Any]) -> Any:
    """Its datasets are made later, by each process that reads them."""
    arguments = {}
    for key, value in values.items():
        if not isinstance(value, dict):
            arguments[key] = value
        elif "_target_" not in value:
            raise missing_key(f"task.{key}._target_")
        elif key in ("dataset", "val_dataset"):
            arguments[key] = functools.partial(_construct, value)
        else:
            arguments[key] = _users_object(f"task.{key}", value)
    return locate(arguments.pop("_target_"), "task")(**arguments)


def _component(section: str, values: dict[str, Any] | None) -> Any:
    """The object that a section describes."""
    if values is None:
        return None
    if section == "model" and not _is_model_source(values):
        # A user's own module is constructed later, nested ones included, on every rank and under the seed.
        if _takes_start_from(values):
            return Custom(functools.partial(_construct, values))
        arguments = {key: value for key, value in values.items() if key != "start_from"}
        return Custom(functools.partial(_construct, arguments), values.get("start_from"))
    if section == "task" and locate(values["_target_"], section) is tasks.CustomTask:
        return _custom_task(values)
    if section == "optim" and (kind := optimizer_class(values)):
        arguments = {key: value for key, value in values.items() if key != "_target_"}
        return factory_for(kind, _construct(arguments))
    return _construct(values)


def _is_model_source(values: dict[str, Any]) -> bool:
    target = locate(values["_target_"], "model")
    return isinstance(target, type) and issubclass(target, ModelSource)


def _takes_start_from(values: dict[str, Any]) -> bool:
    """A user's constructor that has an argument of this name keeps it."""
    return "start_from" in Schema.of(locate(values["_target_"], "model")).keys


def _construct(values: dict[str, Any]) -> Any:
    try:
        # The values are final, but `instantiate` resolves them, and then again as it reads them.
        return instantiate({"_convert_": "all", **escaped(escaped(values))})
    except InstantiationException as error:
        failure = error.__cause__ or ColoError(str(error))
    # Raised outside the `except`, because Hydra's wrapper would hide a component's own refusal.
    raise failure
