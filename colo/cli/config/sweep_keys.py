"""The `sweep.*` keys, which rank a sweep's jobs, and what a sweeper such as Optuna is handed for each job.

They belong to no job, so the section is optional, and is taken out before a job's config is checked or hashed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from colo.cli.config.overrides import fixed_keys, swept_overrides
from colo.cli.config.schema import Schema
from colo.errors import ColoError
from colo.tracking.ranking import JobOutcome, Ranking


def ranking_of(config: DictConfig, sweeper: DictConfig) -> Ranking:
    """The config's `sweep` section. `sweeper` is Hydra's, whose `direction=maximize` serves as the metric's goal."""
    section = config.get("sweep")
    if section is None:
        return Ranking()
    if not isinstance(section, DictConfig):
        raise ColoError(f"sweep is a section, so it cannot be {section}. Set sweep.metric=NAME or sweep.goal=max.")
    given: Any = OmegaConf.to_container(section, resolve=True)
    values = Schema.of(Ranking).check(given, prefix="sweep.")
    if values.get("metric") and not values.get("goal") and _direction(sweeper) == "maximize":
        values["goal"] = "max"
    return Ranking(**values)


def steer_sweeper(sweeper: DictConfig, ranking: Ranking, overrides: Sequence[str]) -> None:
    """Turn a sweeper that has a `direction` towards the metric's goal, so that it can be handed the metric itself."""
    for override in swept_overrides(overrides, fixed_keys(overrides)):
        if override.lstrip("+").startswith("sweep."):
            raise ColoError(f"{override} has several values, but a sweep is ranked in one way. Give it one.")
    if ranking != Ranking() and _direction(sweeper) is not None:
        sweeper.direction = "maximize" if ranking.maximises else "minimize"


def objective(outcome: JobOutcome, ranking: Ranking, sweeper: DictConfig) -> float:
    """The job's metric, negated if it is to be maximised by a sweeper that only minimises.

    A failed job gets the worst of infinities. A search then steers away from it, where an exception would end it.
    """
    value = outcome.metrics.get(ranking.metric_for([outcome])) if outcome.finished else None
    cost = ranking.cost(value)
    if ranking.maximises and _direction(sweeper) == "maximize":
        return -cost
    return cost


def swept_values(overrides: Sequence[str]) -> dict[str, str]:
    """Each override's key and value. Text is without the quotes that the command line needed."""
    values = {}
    for typed, parsed in zip(overrides, OverridesParser.create().parse_overrides(list(overrides)), strict=True):
        value = parsed.value()
        values[parsed.get_key_element().lstrip("+")] = value if isinstance(value, str) else typed.partition("=")[2]
    return values


def _direction(sweeper: DictConfig) -> str | None:
    """`minimize` or `maximize`, or None for a sweeper without one direction. Optuna's config has it as an enum."""
    direction = sweeper.get("direction")
    name = getattr(direction, "name", direction)
    return name if isinstance(name, str) else None
