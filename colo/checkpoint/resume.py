"""Which checkpoints a run may continue from."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colo.checkpoint.folder import MANIFEST, Checkpoint, Damaged, list_checkpoints
from colo.errors import ColoError

logger = logging.getLogger(__name__)

# The keys that decide the numbers. Layout, precision, the run's length and logging are free to change.
_COMPARED = ("model", "task", "data", "reparam", "optim", "lr_schedule", "seed", "train.batch_size", "train.clip_norm")
# Data is compared by its content, so it may move.
_PATHS = ("data.path", "data.val_path", "data.cache_dir")
# With these changed, the saved tensors would mean something else.
_FIXED = ("optim", "task", "reparam")


@dataclass(frozen=True)
class Identity:
    """What makes two runs the same run: the config, and fingerprints of the model and of the data's content."""

    config: dict[str, Any]
    model: dict[str, Any]
    data: dict[str, Any]


def differing_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The keys, among those that decide a run's numbers, on which two configs disagree. Paths to data don't count."""
    return [key for key, _, _ in _config_changes(before, now)]


def find_resumable(
    run_dir: Path, resume: str | None, identity: Identity, steps: int, allow_changes: Sequence[str] = ()
) -> list[Checkpoint]:
    """The checkpoints to try, newest first; none for a new run. Refuses those of a different run."""
    paths = _candidates(run_dir, resume)
    checkpoints: list[Checkpoint] = []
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
    if checkpoints:
        newest = checkpoints[0]
        _require_same_run(newest, identity, allow_changes)
        if 0 < steps < newest.step:
            raise ColoError(
                f"train.steps={steps}, but {newest.path} is already at step {newest.step}. "
                f"Set train.steps to {newest.step} or more, or start a new run in another hydra.run.dir."
            )
    return checkpoints


def nothing_whole(damage: list[str]) -> ColoError:
    return ColoError(
        f"There is no whole checkpoint to resume from: {'; '.join(damage)}. "
        "Restore the file, or start again in another hydra.run.dir."
    )


def _candidates(run_dir: Path, resume: str | None) -> list[Path]:
    own = [path for _, path in list_checkpoints(run_dir / "checkpoints")]
    if resume is None:
        return own
    source = Path(resume).expanduser().absolute()
    if own:
        # A job that is restarted with the same command must not lose what it has done since it first resumed.
        if source.resolve() in [path.resolve() for path in own[1:]]:
            raise ColoError(
                f"resume={resume} would overwrite the later checkpoints in {run_dir}. "
                "Give the new run another hydra.run.dir."
            )
        if not source.resolve().is_relative_to(run_dir.resolve()):
            logger.warning("%s has checkpoints of its own, which are used in place of resume=%s.", run_dir, resume)
        return own
    if (source / MANIFEST).exists() or (source / ".metadata").exists():
        return [source]
    if found := list_checkpoints(source / "checkpoints") or list_checkpoints(source):
        return [path for _, path in found]
    problem = "has no checkpoint" if source.exists() else "does not exist"
    raise ColoError(f"resume={resume} {problem}. Name a run folder, or one of the folders in its checkpoints/.")


def _require_same_run(checkpoint: Checkpoint, now: Identity, allow_changes: Sequence[str]) -> None:
    before = checkpoint.manifest["identity"]
    start_anew = "or start a new run in another hydra.run.dir"
    refused = []
    for key, old, new in _config_changes(before["config"], now.config):
        change = f"{key} was {_show(old)} and is now {_show(new)}"
        if key in _FIXED or key.startswith("reparam."):
            raise ColoError(f"Cannot resume from {checkpoint.path}: {change}. Restore it, {start_anew}.")
        if any(key == allowed or key.startswith(f"{allowed}.") for allowed in allow_changes):
            logger.warning("Resuming although %s.", change)
        else:
            refused.append((key, change))
    model_changes = [key for key, _, _ in _changes("model", before["model"], _plain(now.model), ours=True)]
    if refused:
        keys = ",".join(dict.fromkeys("data" if key.startswith("data.") else key for key, _ in refused))
        override = "" if model_changes else f" go on regardless with 'checkpoint.allow_changes=[{keys}]',"
        raise ColoError(
            f"Cannot resume from {checkpoint.path}: {'; '.join(change for _, change in refused)}. "
            f"Restore the old value,{override} {start_anew}."
        )
    if model_changes:
        raise ColoError(
            f"Cannot resume from {checkpoint.path}: it holds another model ({', '.join(model_changes[:5])} changed). "
            f"Use the model that made it, {start_anew}."
        )
    if data_changes := [key for key, _, _ in _changes("data", before["data"], _plain(now.data), ours=True)]:
        paths = ", ".join(f"{key}={_lookup(now.config, key)}" for key in _PATHS[:2] if _lookup(now.config, key))
        change = f"the data has changed ({paths or 'data.path unset'}; it differs in {', '.join(data_changes)})"
        if "data" not in allow_changes:
            raise ColoError(
                f"Cannot resume from {checkpoint.path}: {change}. "
                f"Restore it, go on regardless with 'checkpoint.allow_changes=[data]', {start_anew}."
            )
        logger.warning("Resuming although %s.", change)


def _config_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    before, now = _plain(before), _plain(now)
    for section in _COMPARED:
        for key, old, new in _changes(section, _lookup(before, section), _lookup(now, section)):
            if key not in _PATHS and not _same_file(old, new):
                yield key, old, new


def _changes(key: str, old: Any, new: Any, *, ours: bool = False) -> Iterator[tuple[str, Any, Any]]:
    """`ours` says that colo chose the keys at every depth, as it does in a fingerprint."""
    if isinstance(old, dict) and isinstance(new, dict) and old.get("_target_") == new.get("_target_"):
        # A key of colo's that only one side has comes from another release. Any other, the user added or removed.
        shared_only = ours or str(old.get("_target_")).startswith("colo.")
        for name in sorted(old.keys() & new.keys() if shared_only else old.keys() | new.keys()):
            yield from _changes(f"{key}.{name}", old.get(name), new.get(name), ours=ours)
    elif old != new:
        yield key, old, new


def _lookup(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return config


def _same_file(old: Any, new: Any) -> bool:
    both_exist = all(isinstance(value, str) and os.path.exists(value) for value in (old, new))
    return both_exist and os.path.samefile(old, new)


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _show(value: Any) -> str:
    if isinstance(value, dict) and "_target_" in value:
        return str(value["_target_"])
    return value if isinstance(value, str) else json.dumps(value)
