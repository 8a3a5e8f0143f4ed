"""Sends a run's numbers to its folder, the terminal and W&B. Only rank 0 has a tracker."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from colo.planner.plan import Plan
from colo.tracking import files, report
from colo.tracking.progress import Progress
from colo.tracking.wandb_run import WandB, WandBRun


class Tracker:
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
        self._run_dir, self._config, self._plan_text = run_dir, config, plan.explain()
        run_dir.mkdir(parents=True, exist_ok=True)
        (run_dir / "timeline.json").unlink(missing_ok=True)
        plan.save(run_dir / "plan.json")
        files.write_json(run_dir / "summary.json", summary)
        self.metrics = files.MetricsFile(run_dir, history)
        self.progress = Progress(steps)
        self.wandb = WandBRun(settings, run_dir, {**config, "layout": summary["layout"]}, wandb_state)

    def log(self, row: dict[str, Any]) -> None:
        # metrics.jsonl has training steps only, so an evaluation alone can only add to its step's row.
        if "loss" in row or (self.metrics.rows and self.metrics.rows[-1]["step"] == row["step"]):
            self.metrics.add(row)
        self.progress.show(row)
        self.wandb.log(row)

    def finish(self, summary: dict[str, Any], timeline: dict[str, Any] | None) -> None:
        self.progress.close()
        files.write_json(self._run_dir / "summary.json", summary)
        uploads = [self._run_dir / "plan.json"]
        pages = {"plan": report.plan_page(self._plan_text)}
        if timeline is not None:
            uploads.append(self._run_dir / "timeline.json")
            files.write_json(uploads[-1], timeline)
            pages["timeline"] = report.timeline_page(timeline)
        path = report.write_run_report(self._run_dir, self._config, self._plan_text)
        for line in [f"Report: {path}", *self.wandb.finish(summary, pages, uploads)]:
            self.progress.say(line)
