"""The training loop: step, evaluate, log, save. Every rank runs it, and rank 0 does the talking."""

from __future__ import annotations

import functools
import logging
import math
import re
import signal
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from colo.checkpoint.checkpointer import Checkpointer
from colo.checkpoint.export import export_model
from colo.data.corpus import Selection
from colo.data.own_rows import OwnRows
from colo.engine import StepResult
from colo.job import Ready
from colo.peers import Peers, SharedError
from colo.precision.loss_scale import LEAST_SCALE
from colo.setup import Setup
from colo.stopping import StopRequest
from colo.tracking import memory
from colo.tracking.files import read_metrics
from colo.tracking.meter import Meter, Reading
from colo.tracking.tracker import Tracker

logger = logging.getLogger(__name__)

# A model this small is lost in the noise of a process's memory, so it always gets its sample.
_SMALL_MODEL_MIB = 64


def train(ready: Ready) -> dict[str, Any]:
    """Runs the job on this rank, and returns what summary.json holds. Rank 0's is the complete one."""
    run = _Run(ready)
    with run.stop:
        try:
            run.open_records()
            run.loop()
            run.finish()
        except BaseException as error:
            run.fail(error)
            raise
    return run.summary


class _Run:
    def __init__(self, ready: Ready) -> None:
        self.job, self.corpus = ready.job, ready.corpus
        self.peers = Peers()
        self.stop = StopRequest(self.peers)
        self.idle_mib = memory.current_mib(torch.device(self.job.setup.device_type))
        self.built = ready.build_model()
        self.weight_names = list(self.built.module.state_dict())
        self.flops_per_token = functools.cache(self.built.flops_per_token)
        self.engine = ready.start_engine(self.built)
        self.checkpoints = Checkpointer(self.engine, self.job.run_dir, self.job.checkpoint, ready.identity, self.peers)
        self.resumed = self.checkpoints.restore(ready.checkpoints)
        # All that a checkpoint needs besides the engine. The schedule, the shuffle and dropout follow from it.
        self.progress: dict[str, Any] = {"position": 0, "tokens": 0, "initial_val_loss": None, "wandb": {}}
        if self.resumed is not None:
            self.progress |= self.resumed.manifest["progress"]
            if self.engine.loss_scale and "loss_scale" in self.progress:
                self.engine.loss_scale.load_state_dict(self.progress["loss_scale"])
            logger.info("Resuming from %s", self.resumed.path)
        self.meter = Meter(self.engine.peak_flops())
        self.tracker: Tracker | None = None
        self.timeline: dict[str, Any] | None = None
        self.summary: dict[str, Any] = {
            "status": "running",
            "steps": self.engine.steps,
            "world_size": self.peers.size,
            **dict.fromkeys(("loss", "val_loss", "val_accuracy", "step_s", "tokens_per_s", "peak_memory_mib")),
            "initial_val_loss": self.progress["initial_val_loss"],
            "parameters": self.engine.parameter_count,
            "layout": _layout_names(self.job.setup),
        }

    def loop(self) -> None:
        job, engine, settings = self.job, self.engine, self.job.train
        first, last = engine.steps + 1, settings.steps
        already_trained = engine.steps > 0 and engine.steps >= last
        if already_trained or (engine.steps == 0 and settings.eval_at_start):
            self.log({"step": engine.steps, **self.evaluate()})
        if self.stop.granted:
            return

        rates = [group["lr"] for group in engine.optimizer.param_groups]
        self.meter.restart_clock()
        for step, batch in enumerate(self.batches(last - engine.steps), first):
            for group, rate in zip(engine.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * job.lr_schedule(step, last)
            result = engine.step(batch)
            self.record_step(step, batch, result)

            stopping = self.stop.poll(trouble=self.checkpoints.failed)
            evaluating = step == last or bool(settings.eval_every and step % settings.eval_every == 0)
            evaluating = evaluating and self.corpus.val_rows > 0
            logged = stopping or evaluating or step in (first, last) or step % settings.log_every == 0
            saving = self.checkpoints.due(step) and step < last  # `finish` saves the last
            if not (logged or saving or self.meter.warming_up or _reading_is_free(engine.device)):
                continue
            reading = self.read_results()
            if logged:
                self.log(self.metrics_row(reading) | (self.evaluate() if evaluating and not stopping else {}))
            if self.stop.granted:
                return
            if saving:
                self.save(background=True)
            self.meter.restart_clock()

    def batches(self, count: int) -> Iterator[OwnRows]:
        """The next `count` global batches. This rank's rows of each are built while the one before it trains."""
        size, start = self.job.train.batch_size, self.progress["position"]

        def build(index: int) -> OwnRows:
            return self.own_rows(self.corpus.select_train(start + index * size, size), training=True)

        with ThreadPoolExecutor(1, thread_name_prefix="colo-batches") as thread:
            coming = None
            for index in range(count):
                batch = coming.result() if coming else build(0)
                if index + 1 < count:
                    coming = thread.submit(build, index + 1)
                yield batch.count(self.job.task.count_targets)

    def own_rows(self, selection: Selection, training: bool) -> OwnRows:
        return OwnRows(selection, self.engine._own_rows(len(selection.places), training), self.engine.device)

    def save(self, background: bool) -> None:
        if self.engine.loss_scale:
            self.progress["loss_scale"] = self.engine.loss_scale.state_dict()
        self.checkpoints.save(dict(self.progress), background=background)

    def record_step(self, step: int, batch: OwnRows, result: StepResult) -> None:
        if not result.targets:
            logger.warning("No row of step %d has a target, so it changes nothing and its loss is given as 0.", step)
        rows, tokens = self.job.train.batch_size, batch.tokens
        self.progress["position"] += rows
        self.progress["tokens"] += tokens
        flops = tokens * self.flops_per_token(max(tokens // rows, 1))
        self.meter.add(step, result.loss, result.grad_norm, tokens, flops)
        if self.tracker is not None:
            self.tracker.progress.advance(step)

    def read_results(self) -> Reading:
        """Checks every unread step and returns the latest. Saves come after this, so none follows a bad step."""
        readings = self.meter.read()
        for step, loss, grad_norm in readings:
            if math.isfinite(loss) and not math.isfinite(grad_norm) and self.can_lower_loss_scale():
                logger.info("Step %d overflowed fp16, so its update was skipped and the loss scale halved.", step)
            elif not (math.isfinite(loss) and math.isfinite(grad_norm)):
                raise self.diverged(
                    f"Step {step} has a loss of {loss:.4g} and a gradient norm of {grad_norm:.4g}, "
                    "so its update was not applied."
                )
            self.summary |= {"steps": step, "loss": loss}
        return readings[-1]

    def can_lower_loss_scale(self) -> bool:
        return self.engine.loss_scale is not None and self.engine.loss_scale.value.item() > LEAST_SCALE

    def diverged(self, what: str) -> SharedError:
        self.checkpoints.wait()
        latest = self.checkpoints.latest
        go_on = f" To go on from {latest} at a lower rate, add 'checkpoint.allow_changes=[optim.lr]'." if latest else ""
        return SharedError(
            f"Training stopped at a non-finite number. {what} Lower optim.lr (now {self.job.optim.lr:g}), "
            f"set lr_schedule.warmup_steps or train.clip_norm, or look for bad rows in the data.{go_on}"
        )

    def metrics_row(self, reading: Reading) -> dict[str, Any]:
        row = {
            **reading._asdict(),
            "lr": self.engine.optimizer.param_groups[0]["lr"],
            **self.meter.recent_speed(),
            "tokens": self.progress["tokens"],
            "epoch": self.progress["position"] / self.corpus.train_rows,
            "peak_memory_mib": self.peak_memory_mib(),
        }
        if self.engine.loss_scale:
            row["loss_scale"] = self.engine.loss_scale.value.item()
        if not math.isfinite(reading.grad_norm):
            del row["grad_norm"]  # of a step that overflowed. JSON has no infinity
        self.timeline = self.engine.timeline()
        if self.timeline is not None:
            row["bubble"] = self.summary["bubble"] = self.timeline["bubble"]
        return row

    def evaluate(self) -> dict[str, float]:
        """Means over all validation targets. Empty if there are none, or if the run is told to stop meanwhile."""
        sums: Counter[str] = Counter()
        targets = 0
        self.stop.poll_soon()
        for selection in self.corpus.select_val(self.job.train.batch_size, self.job.train.eval_rows):
            result = self.engine.evaluate(self.own_rows(selection, training=False).count(self.job.task.count_targets))
            if result.targets:
                sums.update({"loss": result.loss * result.targets, **result.metrics})
                targets += result.targets
            if self.stop.poll():
                return {}
        self.stop.poll_soon()
        means = {f"val_{name}": total / targets for name, total in sums.items()}
        if not math.isfinite(means.get("val_loss", 0)):
            raise self.diverged(f"The validation loss after {self.engine.steps} steps is {means['val_loss']}.")
        if self.engine.steps or not self.job.train.steps:
            self.summary |= means
        if self.engine.steps == 0:
            self.summary["initial_val_loss"] = self.progress["initial_val_loss"] = means.get("val_loss")
        return means

    def open_records(self) -> None:
        if self.peers.rank != 0:
            return
        history = []
        if self.resumed is not None:
            history = [row for row in read_metrics(self.resumed.run_dir) if row["step"] <= self.resumed.step]
        if history and history[-1]["step"] == self.engine.steps:
            self.summary |= {key: history[-1].get(key) for key in ("loss", "step_s", "tokens_per_s")}
        self.tracker = Tracker(
            self.job.run_dir,
            self.job.logger,
            config=self.job.config,
            plan=self.engine.plan,
            summary=self.summary,
            steps=max(self.job.train.steps, self.engine.steps),
            history=history,
            wandb_state=self.progress["wandb"],
        )
        self.progress["wandb"] = self.tracker.wandb.state

    def log(self, row: dict[str, Any]) -> None:
        if self.tracker is not None and len(row) > 1:
            self.tracker.log(row)

    def say(self, text: str) -> None:
        if self.tracker is not None:
            self.tracker.progress.close()
            self.tracker.progress.say(text)

    def peak_memory_mib(self) -> float:
        return self.peers.maximum([round(10 * memory.peak_mib(self.engine.device))])[0] / 10

    def finish(self) -> None:
        job, engine, export = self.job, self.engine, self.job.run_dir / "export"
        if engine.steps:
            self.save(background=False)
        self.checkpoints.close()
        if not self.stop.granted:
            export_model(
                engine,
                export,
                self.peers,
                names=self.weight_names,
                save_assets=self.built.save_assets,
                repeat_ties=self.built.weights is None,
                base_model=getattr(job.model, "name", None),
            )
        self.summary |= self.meter.typical_speed() | {"peak_memory_mib": self.peak_memory_mib()}
        device = engine.device
        engine.close()
        self.peers.close()
        stopped = {"status": "interrupted", "signal": self.stop.signal}
        self.summary |= stopped if self.stop.granted else {"status": "finished"}
        if self.tracker is None:
            return
        if self.stop.granted:
            saved = f"Saved {self.checkpoints.latest}" if self.checkpoints.up_to_date else "Nothing was saved"
            self.say(f"Stopped by {signal.Signals(self.stop.signal or 0).name} after step {engine.steps}. {saved}")
        else:
            if job.train.sample and job.train.steps:
                self.sample(device)
            self.say(f"Export: {export}")
        if self.checkpoints.up_to_date and job.command:
            more = "" if self.stop.granted else " with a larger train.steps"
            self.say(f"To continue{more}: {job.command}")
        self.tracker.finish(self.summary, self.timeline)

    def sample(self, device: torch.device) -> None:
        needed, used = 4 * self.summary["parameters"] / memory.MIB, memory.peak_mib(device) - self.idle_mib
        if self.job.setup.offload is not None or needed > max(used, _SMALL_MODEL_MIB):
            logger.info("No sample: it would load the whole model, %.0f MiB, on one rank.", needed)
            return
        try:
            self.summary["sample"] = self.built.sample(self.job.run_dir / "export", self.job.setup.seed)
        except Exception as error:
            # The run's work is safe on disk by now, and is not to be called a failure for this.
            logger.warning("No sample: generating failed (%s: %s).", type(error).__name__, error)
        self.summary["peak_memory_mib"] = max(self.summary["peak_memory_mib"], round(memory.peak_mib(device), 1))
        if self.summary.get("sample"):
            self.say(f"\nSample:\n{self.summary['sample']}\n")

    def fail(self, error: BaseException) -> None:
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        self.summary |= self.meter.typical_speed() | {"status": status, "error": str(error) or type(error).__name__}
        if self.tracker is not None:
            # A full disk may be the very cause, and must not hide it.
            with suppress(OSError):
                self.tracker.finish(self.summary, self.timeline)
        if isinstance(error, SharedError):
            # The launcher ends all ranks when one fails, so they wait for rank 0 to write this down.
            self.peers.gather(None)
            self.checkpoints.close()
            self.engine.close()
            self.peers.close()
        elif isinstance(error, Exception):
            # The process is about to end, and would take a half-written checkpoint of a good step with it.
            with suppress(Exception):
                self.checkpoints.wait()


def _reading_is_free(device: torch.device) -> bool:
    """Reading a step's result makes the host wait for a GPU. On a CPU it costs nothing, and finds a NaN at once."""
    return device.type == "cpu"


def _layout_names(setup: Setup) -> dict[str, str]:
    """The components by the names that the command line has for them."""
    layout = {"mesh": str(setup.mesh)}
    for group in ("parallel", "precision", "pipeline", "reparam", "offload"):
        part = getattr(setup, group)
        snake_case = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", type(part).__name__).lower()
        layout[group] = "none" if part is None else getattr(part, "name", snake_case)
    return layout
