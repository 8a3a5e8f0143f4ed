"""Which checkpoints a run may continue from.

A run that resumes with another seed, model or data would go on without an error, and give numbers that no single
command reproduces. So each checkpoint records the identity of its run, and a difference is refused by name unless
`checkpoint.allow_changes` lists it.
"""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from colo.checkpoint import branching
from colo.checkpoint.folder import BEST, MANIFEST, Checkpoint, Damaged, list_checkpoints
from colo.errors import ColoError

logger = logging.getLogger(__name__)

# The keys that decide the numbers. Layout, precision, the run's length and logging are free to change.
_COMPARED = (
    *("model", "task", "data", "reparam", "optim", "lr_schedule", "seed"),
    *("train.batch_size", "train.clip_norm", "train.freeze", "train.ema"),
)
# An earlier release's config lacks these lists, which is the same as having them empty.
_LATER_LISTS = (("optim", "groups"), ("train", "freeze"))
# Data is compared by its content, so it may move.
_PATHS = ("data.path", "data.val_path", "data.cache_dir")
_FREE = (*_PATHS, "task.workers")
# With these changed, the saved tensors would mean something else.
_FIXED = ("optim", "task", "reparam")
_START_ANEW = "or start a new run in another hydra.run.dir"


@dataclass(frozen=True)
class RunIdentity:
    """What makes two runs the same run: the config, and fingerprints of the model and of the data's content."""

    config: dict[str, Any]
    model: dict[str, Any]
    data: dict[str, Any]


class _KeyChange(NamedTuple):
    """A dotted key whose value in the checkpoint differs from the present one."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key} was {_show(self.old)} and is now {_show(self.new)}"


def differing_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The keys, among those that decide a run's numbers, on which two configs disagree. Paths to data don't count."""
    return [change.key for change in _config_changes(before, now)]


def find_resumable(
    run_dir: Path, resume: str | None, identity: RunIdentity, steps: int, allow_changes: Sequence[str] = ()
) -> list[Checkpoint]:
    """The checkpoints to try, newest first; none for a new run. Refuses those of a different run."""
    checkpoints = _open_whole(_candidates(run_dir, resume))
    if checkpoints:
        newest = checkpoints[0]
        if "position" not in newest.manifest["progress"]:
            raise ColoError(
                f"{newest.path} was saved by engine.save, so it has no place in the data to resume from. "
                "Start a new run from its weights, with model.start_from."
            )
        _require_same_run(newest, identity, steps, allow_changes)
        if 0 < steps < newest.step:
            raise ColoError(
                f"train.steps={steps}, but {newest.path} is already at step {newest.step}. "
                f"Set train.steps to {newest.step} or more, or start a new run in another hydra.run.dir."
            )
    return checkpoints


def find_evaluated(run_dir: Path, resume: str | None, identity: RunIdentity) -> list[Checkpoint]:
    """For `mode=eval`: the checkpoint that `resume` names, or the one that its run exports. None without `resume`.

    Only the model must be the same, and what its inputs and classes mean. The data may be any.
    """
    if (run_dir / "checkpoints").exists() or (run_dir / "export").exists():
        raise ColoError(
            f"mode=eval would overwrite the results of the run in {run_dir}. "
            f"Name that run with resume={run_dir}, and drop hydra.run.dir or give another."
        )
    if resume is None:
        return []
    checkpoint = _open_whole(_candidates(run_dir, resume))[0]
    names_a_run = checkpoint.path != Path(resume).expanduser().absolute()
    if names_a_run and (checkpoint.path.parent / BEST).is_dir():
        (best,) = _open_whole([checkpoint.path.parent / BEST])
        # A run that went on without checkpoint.best leaves an old one behind, which it did not export.
        if best.step == _lookup(checkpoint.manifest, "progress.best.step"):
            checkpoint = best

    before = checkpoint.manifest["identity"]
    changes = []
    for change in _config_changes(before["config"], identity.config):
        if change.key in ("task", "data.tokenizer") or _is_allowed(change.key, ["reparam"]):
            changes.append(str(change))
    changes += [f"{key} has changed" for key in _fingerprint_changes("model", before["model"], identity.model)]
    for key in _fingerprint_changes("data", before["data"], identity.data):
        if key in ("data.labels", "data.alphabet"):
            changes.append(f"this data does not give the {key.removeprefix('data.')} of the run's")
    if changes:
        raise ColoError(
            f"Cannot evaluate {checkpoint.path}: {'; '.join(changes[:5])}. "
            "Keep the run's own model and data.path, and name other rows with data.val_path."
        )
    return [checkpoint]


def _open_whole(paths: list[Path]) -> list[Checkpoint]:
    """Those of the checkpoints that are not plainly damaged. It is an error if that leaves none of them."""
    checkpoints = []
    damage = []
    for path in paths:
        try:
            checkpoints.append(Checkpoint.open(path))
        except Damaged as error:
            damage.append(str(error))
    if damage and not checkpoints:
        raise nothing_whole(damage)
    for problem in damage:
        logger.warning("Skipping a damaged checkpoint: %s.", problem)
    return checkpoints


def nothing_whole(damage: list[str]) -> ColoError:
    """The error for a run whose checkpoints are all damaged."""
    return ColoError(
        f"There is no whole checkpoint to resume from: {'; '.join(damage)}. "
        "Restore the file, or start again in another hydra.run.dir."
    )


def _candidates(run_dir: Path, resume: str | None) -> list[Path]:
    """The folders that may be checkpoints, newest first. The run's own come before those that `resume` names."""
    own = _checkpoints_in(run_dir / "checkpoints")
    if resume is None:
        return own
    source = Path(resume).expanduser().absolute()

    # A job that is restarted with the same command must not lose what it has done since it first resumed.
    if own:
        if any(source.resolve() == older.resolve() for older in own[1:]):
            raise ColoError(
                f"resume={resume} would overwrite the later checkpoints in {run_dir}. "
                "Give the new run another hydra.run.dir."
            )
        if not source.resolve().is_relative_to(run_dir.resolve()):
            logger.warning("%s has checkpoints of its own, which are used in place of resume=%s.", run_dir, resume)
        return own

    return _paths_at(source, f"resume={resume}")


def checkpoints_at(source: Path) -> list[Checkpoint]:
    """Those of a run's folder, newest first, or the one that `source` is."""
    return _open_whole(_paths_at(source, str(source)))


def _paths_at(source: Path, as_typed: str) -> list[Path]:
    is_one_checkpoint = (source / MANIFEST).exists() or (source / ".metadata").exists()
    if is_one_checkpoint:
        return [source]
    if found := _checkpoints_in(source / "checkpoints") or _checkpoints_in(source):
        return found
    problem = "has no checkpoint" if source.exists() else "does not exist"
    raise ColoError(f"{as_typed} {problem}. Name a run folder, or one of the folders in its checkpoints/.")


def _checkpoints_in(root: Path) -> list[Path]:
    return [path for _, path in list_checkpoints(root)]


def _require_same_run(checkpoint: Checkpoint, now: RunIdentity, steps: int, allow_changes: Sequence[str]) -> None:
    """Refuses a checkpoint of another config, model or data. The config comes first, since it names the cause."""
    before = checkpoint.manifest["identity"]
    cannot = f"Cannot resume from {checkpoint.path}"

    is_wsd = branching.is_wsd(now.config)
    past_rates = branching.change_to_past_rates(checkpoint, now.config, steps) if is_wsd else None

    refused = []
    for change in _config_changes(before["config"], now.config):
        if is_wsd and _is_allowed(change.key, ["lr_schedule"]) and not _is_allowed(change.key, allow_changes):
            if past_rates:
                raise ColoError(
                    f"{cannot}: {change}. {past_rates} Or go on regardless with {_override_allowing([change])}."
                )
            continue
        if change.key in _FIXED or change.key.startswith("reparam."):
            raise ColoError(f"{cannot}: {change}. Restore it, {_START_ANEW}.")
        if _is_allowed(change.key, allow_changes):
            logger.warning("Resuming although %s.", str(change))
        else:
            refused.append(change)

    model_changes = _fingerprint_changes("model", before["model"], now.model)
    if refused:
        # No setting makes the tensors of another model fit.
        override = "" if model_changes else f" go on regardless with {_override_allowing(refused)},"
        raise ColoError(f"{cannot}: {'; '.join(map(str, refused))}. Restore the old value,{override} {_START_ANEW}.")
    if model_changes:
        raise ColoError(
            f"{cannot}: it holds another model ({', '.join(model_changes[:5])} changed). "
            f"Use the model that made it, {_START_ANEW}."
        )

    if data_changes := _fingerprint_changes("data", before["data"], now.data):
        finding = f"the data has changed ({_data_paths(now.config)}; it differs in {', '.join(data_changes)})"
        if "data" not in allow_changes:
            raise ColoError(
                f"{cannot}: {finding}. "
                f"Restore it, go on regardless with 'checkpoint.allow_changes=[data]', {_START_ANEW}."
            )
        logger.warning("Resuming although %s.", finding)
    if past_rates:
        logger.warning("The steps so far did not follow this run's schedule. %s", past_rates)


def _is_allowed(key: str, allow_changes: Sequence[str]) -> bool:
    """Allowing a section, such as `optim`, allows every key under it."""
    return any(key == allowed or key.startswith(f"{allowed}.") for allowed in allow_changes)


def _override_allowing(changes: Sequence[_KeyChange]) -> str:
    """The command-line override that accepts these changes."""
    keys = []
    for change in changes:
        # A change under `data` usually changes the data's fingerprint too, which only `data` itself allows.
        key = "data" if change.key.startswith("data.") else change.key
        if key not in keys:
            keys.append(key)
    return f"'checkpoint.allow_changes=[{','.join(keys)}]'"


def _data_paths(config: Mapping[str, Any]) -> str:
    """The settings that say where the data is, for a message."""
    settings = []
    for key in ("data.path", "data.val_path"):
        if path := _lookup(config, key):
            settings.append(f"{key}={path}")
    return ", ".join(settings) or "data.path unset"


def _config_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[_KeyChange]:
    """The changes to the keys that decide a run's numbers. A file that has only moved is no change."""
    before, now = _as_stored(before), _as_stored(now)
    for section, key in _LATER_LISTS:
        for config in (before, now):
            if isinstance(config.get(section), dict):
                config[section][key] = config[section].get(key) or []
    for section in _COMPARED:
        for change in _changes(section, _lookup(before, section), _lookup(now, section)):
            if change.key not in _FREE and not _same_file(change.old, change.new):
                yield change


def _fingerprint_changes(name: str, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [change.key for change in _changes(name, before, _as_stored(now), ours=True)]


def _changes(key: str, old: Any, new: Any, *, ours: bool = False) -> Iterator[_KeyChange]:
    """The differences under `key`. `ours` says that colo chose the keys at every depth, as in a fingerprint."""
    is_same_section = isinstance(old, dict) and isinstance(new, dict) and old.get("_target_") == new.get("_target_")
    if not is_same_section:
        if old != new:
            yield _KeyChange(key, old, new)
        return
    # A key of colo's that only one side has comes from another release. Any other, the user added or removed.
    colo_chose_the_keys = ours or str(old.get("_target_")).startswith("colo.")
    names = old.keys() & new.keys() if colo_chose_the_keys else old.keys() | new.keys()
    for name in sorted(names):
        yield from _changes(f"{key}.{name}", old.get(name), new.get(name), ours=ours)


def _lookup(config: Any, key: str) -> Any:
    """The value under a dotted key, or None."""
    for name in key.split("."):
        if not isinstance(config, Mapping):
            return None
        config = config.get(name)
    return config


def _same_file(old: Any, new: Any) -> bool:
    """Whether two values are different spellings of one path, as `model.name` may be."""
    both_exist = all(isinstance(value, str) and os.path.exists(value) for value in (old, new))
    return both_exist and os.path.samefile(old, new)


def _as_stored(value: Any) -> Any:
    """The value as a manifest would give it back: tuples as lists, and paths as text."""
    return json.loads(json.dumps(value, default=str))


def _show(value: Any) -> str:
    """A config value for a message. A whole component goes by its class."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and "_target_" in value:
        return str(value["_target_"])
    return json.dumps(value)
