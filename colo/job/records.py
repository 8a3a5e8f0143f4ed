"""What a run writes down and prints. Every rank has a `Records`, and only rank 0's has a tracker behind it."""

from __future__ import annotations

import math
from typing import Any

from colo.checkpoint.folder import Checkpoint
from colo.comm.peers import Peers
from colo.engine import Engine
from colo.job.job import Job
from colo.tracking import memory
from colo.tracking.files import read_metrics
from colo.tracking.meter import Meter, Reading
from colo.tracking.tracker import Tracker


class Records:
    """Times the steps, makes the lines of metrics.jsonl, and hands them to the tracker."""

    def __init__(
        self, job: Job, engine: Engine, peers: Peers, summary: dict[str, Any], wandb_state: dict[str, Any]
    ) -> None:
        self.job = job
        self.engine = engine
        self.peers = peers
        self.summary = summary
        self.wandb_state = wandb_state
        self.meter = Meter(engine.peak_flops())
        self.tracker: Tracker | None = None  # on rank 0 only
        self.timeline: dict[str, Any] | None = None

    def open(self, resumed: Checkpoint | None) -> None:
        """Starts rank 0's tracker. A resumed run keeps the metrics up to its checkpoint, and drops later ones."""
        if self.peers.rank != 0:
            return
        history = []
        if resumed is not None:
            history = [row for row in read_metrics(resumed.run_dir) if row["step"] <= resumed.step]
        if history and history[-1]["step"] == self.engine.steps:
            # They stand if there is no step left to train.
            for key in ("loss", "step_s", "tokens_per_s"):
                self.summary[key] = history[-1].get(key)
        self.tracker = Tracker(
            self.job.run_dir,
            self.job.logger,
            config=self.job.config,
            plan=self.engine.plan,
            summary=self.summary,
            steps=max(self.job.train.steps, self.engine.steps),
            history=history,
            wandb_state=self.wandb_state,
        )
        self.wandb_state = self.tracker.wandb.state

    def metrics_row(self, reading: Reading, tokens: int, epoch: float) -> dict[str, Any]:
        """Collective. One line of metrics.jsonl, without the validation figures."""
        row: dict[str, Any] = {"step": reading.step, "loss": reading.loss}
        if math.isfinite(reading.grad_norm):  # it is not after an overflow of fp16, and JSON has no infinity
            row["grad_norm"] = reading.grad_norm
        if (rate := self.engine.optimizer.param_groups[0].get("lr")) is not None:
            row["lr"] = float(rate)
        row |= self.meter.recent_speed()
        row["tokens"] = tokens
        row["epoch"] = epoch
        row["peak_memory_mib"] = self.peak_memory_mib()
        if self.engine.loss_scale:
            row["loss_scale"] = self.engine.loss_scale.value.item()
        self.timeline = self.engine.timeline()
        if self.timeline is not None:
            row["bubble"] = self.summary["bubble"] = self.timeline["bubble"]
        return row

    def peak_memory_mib(self) -> float:
        """Collective. The largest rank's, to a tenth of a MiB."""
        tenths = round(10 * memory.peak_mib(self.engine.device))  # the ranks exchange whole numbers
        return self.peers.maximum([tenths])[0] / 10

    def log(self, row: dict[str, Any]) -> None:
        """Records a row on rank 0. An evaluation that found no target, or was stopped, has only its step."""
        has_figures = len(row) > 1
        if self.tracker is not None and has_figures:
            self.tracker.log(row)

    def log_failure(self) -> str | None:
        """On rank 0, why metrics.jsonl cannot be written any more."""
        if self.tracker is None or self.tracker.failure is None:
            return None
        return str(self.tracker.failure)

    def say(self, text: str) -> None:
        """Prints on rank 0, after ending the progress bar."""
        if self.tracker is not None:
            self.tracker.progress.close()
            self.tracker.progress.say(text)
