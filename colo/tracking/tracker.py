"""Sends a run's numbers to its folder, the terminal and W&B. Only rank 0 has a tracker."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from colo.planner.plan import Plan
from colo.tracking import files, report
from colo.tracking.progress import Progress
from colo.tracking.wandb_run import WandB, WandBRun

logger = logging.getLogger(__name__)


class Tracker:
    """Everything that a run reports to, behind `log` and `finish`.

    Making one writes the first summary.json, plan.json and metrics.jsonl, and starts the W&B run.
    """

    def __init__(
        self,
        run_dir: Path,
        settings: WandB | None,
        *,
        config: dict[str, Any],
        plan: Plan,
        summary: dict[str, Any],
        steps: int,
        history: list[dict[str, Any]],
        wandb_state: dict[str, Any],
    ) -> None:
        """`history` and `wandb_state` are those of the run that this one continues, or else empty."""
        self._run_dir = run_dir
        self._config = config
        self._plan_text = plan.explain()
        self.failure: files.CannotWrite | None = None  # why metrics.jsonl takes no more rows
        run_dir.mkdir(parents=True, exist_ok=True)
        (run_dir / "timeline.json").unlink(missing_ok=True)  # an earlier run's, whose layout may have differed
        plan.save(run_dir / "plan.json")
        files.write_summary(run_dir, summary)
        self.metrics = files.MetricsFile(run_dir, history)
        self.progress = Progress(steps)
        self.wandb = WandBRun(settings, run_dir, {**config, "layout": summary["layout"]}, wandb_state)

    def log(self, row: dict[str, Any]) -> None:
        """Record a row of metrics.

        A row that cannot be written sets `failure` and raises nothing. The trainer can then stop all ranks together,
        and try to save.
        """
        # metrics.jsonl has training steps only, so an evaluation alone can only add to its step's row.
        belongs_in_file = "loss" in row or self.metrics.has_step(row["step"])
        if belongs_in_file and self.failure is None:
            try:
                self.metrics.add(row)
            except files.CannotWrite as error:
                self.failure = error
        self.progress.show(row)
        self.wandb.log(row)

    def finish(self, summary: dict[str, Any], timeline: dict[str, Any] | None) -> None:
        """Write the closing summary and the report, and close the W&B run."""
        self.progress.close()
        files.write_summary(self._run_dir, summary)
        uploads = [self._run_dir / "plan.json"]
        pages = {"plan": report.plan_page(self._plan_text)}
        try:
            if timeline is not None:
                pages["timeline"] = report.timeline_page(timeline)
                files.write_json(self._run_dir / "timeline.json", timeline)
                uploads.append(self._run_dir / "timeline.json")
            path = report.write_run_report(self._run_dir, self._config, self._plan_text)
            self.progress.say(f"Report: {path}")
        except files.CannotWrite as error:
            # The report only shows what the other files hold, so its loss does not change how the run ended.
            logger.warning("There is no report: %s", error)
        for line in self.wandb.finish(summary, pages, uploads):
            self.progress.say(line)
