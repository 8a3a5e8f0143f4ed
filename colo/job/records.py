"""What a run writes down and prints. Every rank has a `Records`, and only rank 0's has a tracker behind it."""

from __future__ import annotations

import math
from typing import Any

from colo.checkpoint.folder import Checkpoint
from colo.comm.peers import Peers
from colo.engine import Engine, StepResult
from colo.job.job import Job
from colo.tasks import DPO, CausalLM, Distill, MaskedLM, Seq2Seq, Task
from colo.tracking import memory
from colo.tracking.files import read_metrics
from colo.tracking.meter import Meter, Reading
from colo.tracking.tracker import Tracker

_LARGEST_LOG = 700  # the exponential of anything larger is past what a float holds


def perplexity(task: Task, loss: float) -> float | None:
    """The exponential of a loss that is a cross-entropy for each token. None for any other."""
    is_cross_entropy = isinstance(task, CausalLM | MaskedLM | Seq2Seq) and not isinstance(task, DPO | Distill)
    if is_cross_entropy and loss < _LARGEST_LOG:
        return math.exp(loss)
    return None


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

    def open(self, resumed: Checkpoint | None, last_step: int) -> None:
        """Starts rank 0's tracker. A resumed run keeps the metrics up to its checkpoint, and drops later ones."""
        if self.peers.rank != 0:
            return
        history = []
        if resumed is not None and self.job.mode == "train":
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
            steps=max(last_step, self.engine.steps),
            history=history,
            wandb_state=self.wandb_state,
            resumed_dir=resumed.run_dir if resumed else None,
        )
        self.wandb_state = self.tracker.wandb.state

    def metrics_row(self, reading: Reading, result: StepResult, tokens: int, epoch: float | None) -> dict[str, Any]:
        """Collective. One line of metrics.jsonl, without the validation figures."""
        row: dict[str, Any] = {"step": reading.step, "loss": reading.loss}
        if math.isfinite(reading.grad_norm):  # it is not after an overflow of fp16, and JSON has no infinity
            row["grad_norm"] = reading.grad_norm
        row["mean_loss"] = self.meter.mean_loss()
        if (value := perplexity(self.job.task, row["mean_loss"])) is not None:
            row["perplexity"] = value
        row |= self._rates()
        row |= self.meter.recent_speed()
        row["tokens"] = tokens
        if epoch is not None:
            row["epoch"] = epoch
        row["peak_memory_mib"] = self.peak_memory_mib()
        if self.engine.loss_scale:
            row["loss_scale"] = self.engine.loss_scale.value.item()
        self.timeline = self.engine.timeline()
        if self.timeline is not None:
            row["bubble"] = self.summary["bubble"] = self.timeline["bubble"]
        for name, scalar in result.metrics.items():
            if math.isfinite(value := scalar.item()):
                is_taken = name in row or name.startswith("val_")
                row[f"model_{name}" if is_taken else name] = value
        return row

    def _rates(self) -> dict[str, float]:
        """The first group's learning rate as `lr` and, where there are several groups, each under its name."""
        groups = self.engine.optimizer.param_groups
        rates = {}
        for index, group in enumerate(groups):
            if group.get("lr") is None:
                continue  # the optimizer finds its own
            if index == 0:
                rates["lr"] = float(group["lr"])
            if len(groups) > 1:
                rates[f"lr/{group.get('name', index)}"] = float(group["lr"])
        return rates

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
