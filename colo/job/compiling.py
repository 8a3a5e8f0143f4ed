"""`train.compile=auto`: compile if the run is long enough to repay it."""

import dataclasses
import logging
from collections.abc import Callable

from colo.engine.setup import Setup
from colo.planner.explain import time_text
from colo.planner.plan import Plan

logger = logging.getLogger(__name__)

# Both are estimates. Blocks of one kind share a compilation, so its time hardly depends on the model's size.
_COMPILING_S = 60.0
_SHARE_SAVED_ON_A_GPU = 0.1


def settle_compiling(setup: Setup, plan_under: Callable[[Setup], Plan]) -> Setup:
    """With true or false in place of auto. ``plan_under`` gives a plan with a predicted time, and the run's length."""
    if setup.compile != "auto":
        return setup
    uncompiled = dataclasses.replace(setup, compile=False)
    repays, reason = _verdict(uncompiled, plan_under)
    logger.info("train.compile=auto is %s: %s.", "on" if repays else "off", reason)
    return dataclasses.replace(setup, compile=repays)


def _verdict(setup: Setup, plan_under: Callable[[Setup], Plan]) -> tuple[bool, str]:
    if setup.device_type == "cpu" and getattr(setup.cluster, "device", "cpu") == "cpu":
        return False, "a CPU gains little from it"
    plan = plan_under(setup)
    if plan.estimate is None or plan.assumed.steps is None:
        return False, "the run's time cannot be predicted"
    run_s = plan.assumed.steps * plan.estimate.step_s
    return run_s * _SHARE_SAVED_ON_A_GPU > _COMPILING_S, f"the run is predicted to take {time_text(run_s)} without it"
