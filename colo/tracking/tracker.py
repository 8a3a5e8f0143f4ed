"""Sends a run's numbers to its folder, the terminal and W&B. Only rank 0 has a tracker."""

from __future__ import annotations

import logging
from collections.abc import Sequence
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
        resumed_dir: Path | None = None,
    ) -> None:
        """`history` and `wandb_state` are those of the run that this one continues, or else empty.

        `resumed_dir` is that run's folder, if it is not `run_dir`. Its samples are kept as far as `history` goes.
        """
        self._run_dir = run_dir
        self._config = config
        self._plan_text = plan.explain()
        self._only_evaluates = config.get("mode") == "eval"
        self.failure: files.CannotWrite | None = None  # why metrics.jsonl takes no more rows
        run_dir.mkdir(parents=True, exist_ok=True)
        (run_dir / "timeline.json").unlink(missing_ok=True)  # an earlier run's, whose layout may have differed
        plan.save(run_dir / "plan.json")
        files.write_summary(run_dir, summary)
        self.metrics = files.MetricsFile(run_dir, history)
        self.samples = files.SamplesFile(run_dir, _samples_so_far(resumed_dir or run_dir, history))
        self.progress = Progress(None if self._only_evaluates else steps)
        self.wandb = WandBRun(settings, run_dir, {**config, "layout": summary["layout"]}, wandb_state)

    def log(self, row: dict[str, Any]) -> None:
        """Record a row of metrics.

        A row that cannot be written sets `failure` and raises nothing. The trainer can then stop all ranks together,
        and try to save.
        """
        # A training run's metrics.jsonl has training steps only, so an evaluation alone can only add to its step's row.
        belongs_in_file = self._only_evaluates or "loss" in row or self.metrics.has_step(row["step"])
        if belongs_in_file and self.failure is None:
            try:
                self.metrics.add(row)
            except files.CannotWrite as error:
                self.failure = error
        self.progress.show(row)
        self.wandb.log(row)

    def log_samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        """Record what the model wrote at this step, as pairs of a prompt and its completion."""
        if not samples:
            return
        try:
            self.samples.add(step, samples)
        except files.CannotWrite as error:
            logger.warning("The samples of step %d are not saved: %s", step, error)
        self.wandb.log_samples(step, self.samples.rows)

    def alert(self, title: str, text: str) -> None:
        """Have W&B notify the user. Call it before `finish`."""
        self.wandb.alert(title, text)

    def log_export(self, folder: Path) -> None:
        """Upload the export as a W&B artifact, if `logger.log_export` asks for that. Call it before `finish`."""
        self.wandb.log_export(folder)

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


def _samples_so_far(run_dir: Path, history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The samples that a resumed run keeps. Every evaluated step is logged, so none lies past the last row."""
    if not history:
        return []
    return [row for row in files.read_samples(run_dir) if row["step"] <= history[-1]["step"]]
