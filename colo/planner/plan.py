"""The plan as a user holds it. Its fields are in `plan_data`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from colo.planner import explain, plan_file
from colo.planner.plan_data import PlanData


class Plan(PlanData):
    """How a model is split over a mesh, and what that is predicted to cost.

    Read it through `summary`, `explain`, `to_dict` and `save`. Its fields are internal.
    """

    def summary(self) -> str:
        """One line for the log."""
        return explain.summary(self)

    def explain(self) -> str:
        """The tables that ``mode=plan`` prints."""
        return explain.in_full(self)

    def to_dict(self) -> dict[str, Any]:
        """The content of plan.json."""
        return plan_file.to_dict(self)

    def save(self, path: str | Path) -> None:
        """Write a plan.json, which ``parallel.plan`` can reuse."""
        Path(path).write_text(plan_file.to_text(self.to_dict()))

    def __repr__(self) -> str:
        return f"<{self.summary()}>"
