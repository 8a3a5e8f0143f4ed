"""A cool-down that branches from a checkpoint, under `lr_schedule=wsd`.

Such a run changes its length and its schedule, and is still the run that its command gives from the start, as long as
every step up to the checkpoint keeps its rate.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from colo.checkpoint.folder import Checkpoint
from colo.optim import WSD, Constant, Schedule

# The schedules that a cool-down can follow without a step in the rate, by their `_target_`.
_STABLE_SCHEDULES: dict[str, type[Schedule]] = {"colo.optim.WSD": WSD, "colo.optim.Constant": Constant}


def is_wsd(config: Mapping[str, Any]) -> bool:
    return isinstance(_schedule_of(config), WSD)


def change_to_past_rates(checkpoint: Checkpoint, config: Mapping[str, Any], steps: int) -> str | None:
    """A sentence on how `config`'s schedule, in a run of `steps`, differs up to the checkpoint. None if it does not."""
    old_config = checkpoint.manifest["identity"]["config"]
    old, new = _schedule_of(old_config), _schedule_of(config)
    assert new is not None
    if old is None:
        return "A cool-down can branch only from a run with lr_schedule=wsd or constant."
    # The length of a run of epochs may be unknown. The shortest that it can be has the earliest cool-down.
    old_steps = checkpoint.manifest["progress"].get("last_step") or _steps_in(old_config) or checkpoint.step
    new_steps = steps or checkpoint.step

    for step in range(1, checkpoint.step + 1):
        was, would_be = old(step, old_steps), new(step, new_steps)
        if was == would_be:
            continue
        finding = f"Step {step} ran at {was:.4g} of optim.lr, and this schedule gives it {would_be:.4g}."
        if step <= max(old.warmup_steps, new.warmup_steps):
            return f"{finding} Keep lr_schedule.warmup_steps={old.warmup_steps}."
        if was == 1 and new_steps > checkpoint.step:
            return f"{finding} To cool down from here, set lr_schedule.decay_steps={new_steps - checkpoint.step}."
        return f"{finding} Branch from a checkpoint before the cool-down."
    return None


def _schedule_of(config: Mapping[str, Any]) -> Schedule | None:
    settings = config.get("lr_schedule") or {}
    kind = _STABLE_SCHEDULES.get(settings.get("_target_", ""))
    if kind is None:
        return None
    return kind(**{key: value for key, value in settings.items() if not key.startswith("_")})


def _steps_in(config: Mapping[str, Any]) -> int | None:
    train = config.get("train") or {}
    return None if train.get("epochs") else train.get("steps")
