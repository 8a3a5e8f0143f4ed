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
from pathlib import Path
from typing import Any, NamedTuple

import torch

from colo.checkpoint.checkpointer import Checkpointer
from colo.checkpoint.export import export_model
from colo.checkpoint.rescue import GoodState, weights_are_finite
from colo.comm.peers import Peers, SharedError
from colo.data.corpus import Selection
from colo.data.own_rows import OwnRows
from colo.engine import StepResult
from colo.engine.setup import Setup
from colo.job.job import Ready
from colo.job.stopping import StopRequest
from colo.optim import SGD, AdamW
from colo.planner.cost import profiles
from colo.precision.loss_scale import LEAST_SCALE
from colo.tracking import memory
from colo.tracking.files import CannotWrite, read_metrics, write_summary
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


class _Consumed(NamedTuple):
    """How much data the run has trained on. With the step and the seed, `rows` fixes every later batch."""

    rows: int
    tokens: int


class _Run:
    """One rank's part in a run. `train` calls `open_records`, `loop` and `finish`, and `fail` if one of them raises."""

    def __init__(self, ready: Ready) -> None:
        self.job, self.corpus = ready.job, ready.corpus
        self.peers = Peers()
        self.stop = StopRequest(self.peers)
        self.idle_mib = memory.current_mib(torch.device(self.job.setup.device_type))
        self.built = ready.build_model()
        self.flops_per_token = functools.cache(self.built.flops_per_token)
        self.engine = ready.start_engine(self.built)
        # Before a checkpoint puts back the rates of its own step. An optimizer that finds its own rate has None.
        self.base_rates = [group.get("lr") for group in self.engine.optimizer.param_groups]

        self.checkpoints = Checkpointer(self.engine, self.job.run_dir, self.job.checkpoint, ready.identity, self.peers)
        self.resumed = self.checkpoints.restore(ready.checkpoints)
        progress = self.resumed.manifest["progress"] if self.resumed else {}
        self.consumed = _Consumed(progress.get("position", 0), progress.get("tokens", 0))
        self.wandb_state = progress.get("wandb", {})
        self.inherited_differences: list[str] = progress.get("differences", [])
        if self.engine.loss_scale and "loss_scale" in progress:
            self.engine.loss_scale.load_state_dict(progress["loss_scale"])
        if self.resumed:
            logger.info("Resuming from %s", self.resumed.path)
        self.mark_as_good()

        self.meter = Meter(self.engine.peak_flops())
        self.tracker: Tracker | None = None  # on rank 0 only
        self.timeline: dict[str, Any] | None = None
        self.summary: dict[str, Any] = {
            "status": "running",
            "steps": self.engine.steps,
            "world_size": self.peers.size,
            **dict.fromkeys(("loss", "val_loss", "val_accuracy", "step_s", "tokens_per_s", "peak_memory_mib")),
            "initial_val_loss": progress.get("initial_val_loss"),
            "parameters": self.engine.parameter_count,
            "layout": _layout_names(self.job.setup),
            "differences": self.differences(),
        }

    # Training

    def loop(self) -> None:
        engine, settings = self.engine, self.job.train
        first, last = engine.steps + 1, settings.steps
        already_trained = engine.steps > 0 and engine.steps >= last
        if already_trained or (engine.steps == 0 and settings.eval_at_start):
            self.log({"step": engine.steps, **self.evaluate()})
        if self.stop.granted:
            return

        self.meter.restart_clock()
        for step, batch in enumerate(self.batches(last - engine.steps), first):
            self.set_learning_rates(step)
            result = engine.step(batch)
            self.record_step(step, batch, result)

            stopping = self.stop.poll(trouble=self.checkpoints.failed or self.log_failure() is not None)
            evaluating = self.is_evaluated(step)
            logged = stopping or evaluating or step in (first, last) or step % settings.log_every == 0
            saving = self.checkpoints.due(step) and step < last  # `finish` saves the last
            if not (logged or saving or self.meter.warming_up or _reading_is_free(engine.device)):
                continue
            reading = self.read_results()
            if logged:
                row = self.metrics_row(reading)
                if evaluating and not stopping:
                    row |= self.evaluate()
                self.log(row)
            if self.stop.granted:
                return
            if saving:
                self.checkpoints.save(self.progress(), background=True)
            self.meter.restart_clock()

    def batches(self, count: int) -> Iterator[OwnRows]:
        """The next `count` global batches. This rank's rows of each are built while the one before it trains."""
        size, start = self.job.train.batch_size, self.consumed.rows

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

    def set_learning_rates(self, step: int) -> None:
        factor = self.job.lr_schedule(step, self.job.train.steps)
        for group, rate in zip(self.engine.optimizer.param_groups, self.base_rates, strict=True):
            if rate is not None:
                group["lr"] = rate * factor

    def record_step(self, step: int, batch: OwnRows, result: StepResult) -> None:
        """Counts a step without reading its results, which would wait for a GPU."""
        if not result.targets:
            logger.warning("No row of step %d has a target, so it changes nothing and its loss is given as 0.", step)
        rows, tokens = self.job.train.batch_size, batch.tokens
        self.consumed = _Consumed(self.consumed.rows + rows, self.consumed.tokens + tokens)
        self.consumed_by_step[step] = self.consumed
        flops = tokens * self.flops_per_token(max(tokens // rows, 1))
        self.meter.add(step, result.loss, result.grad_norm, tokens, flops)
        if self.tracker is not None:
            self.tracker.progress.advance(step)

    def progress(self) -> dict[str, Any]:
        """All that a checkpoint needs besides the engine. The schedule, the shuffle and dropout follow from it."""
        progress = {
            "position": self.consumed.rows,
            "tokens": self.consumed.tokens,
            "initial_val_loss": self.summary["initial_val_loss"],
            "wandb": self.wandb_state,
            "differences": self.differences(),
        }
        if self.engine.loss_scale:
            progress["loss_scale"] = self.engine.loss_scale.state_dict()
        return progress

    # Evaluation

    def is_evaluated(self, step: int) -> bool:
        if self.corpus.val_rows == 0:
            return False
        every = self.job.train.eval_every
        return step == self.job.train.steps or bool(every and step % every == 0)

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

        steps = self.engine.steps
        means = {f"val_{name}": total / targets for name, total in sums.items()}
        if not math.isfinite(means.get("val_loss", 0)):
            raise self.diverged(f"The validation loss after {steps} steps is {means['val_loss']}.", last_good=steps)
        if steps == 0:
            self.summary["initial_val_loss"] = means.get("val_loss")
        if steps > 0 or self.job.train.steps == 0:
            self.summary |= means
        return means

    # Non-finite numbers

    def read_results(self) -> Reading:
        """Checks every unread step and returns the latest. Saves come after this, so none holds a bad step."""
        readings = self.meter.read()
        first_bad: Reading | None = None
        last_good = self.good_state.step
        for reading in readings:
            if not self.is_good(reading):
                first_bad = first_bad or reading
                continue
            # A GPU may have gone on to good steps before the bad one is seen. The weights then hold those too.
            last_good = reading.step
            self.summary |= {"steps": reading.step, "loss": reading.loss}
        if first_bad is not None:
            step, loss, grad_norm = first_bad
            raise self.diverged(
                f"Step {step} has a loss of {loss:.4g} and a gradient norm of {grad_norm:.4g}, "
                "so its update was not applied.",
                last_good,
            )
        self.mark_as_good()
        return readings[-1]

    def is_good(self, reading: Reading) -> bool:
        """An overflow of fp16 counts as good while the loss scale can still be lowered: that is how it is found."""
        if not math.isfinite(reading.loss):
            return False
        if math.isfinite(reading.grad_norm):
            return True
        if self.engine.loss_scale is None or self.engine.loss_scale.value.item() <= LEAST_SCALE:
            return False
        logger.info("Step %d overflowed fp16, so its update was skipped and the loss scale halved.", reading.step)
        return True

    def mark_as_good(self) -> None:
        """Notes the present step as the earliest that a later bad step can send the run back to."""
        self.good_state = GoodState(self.engine)
        self.consumed_by_step = {self.engine.steps: self.consumed}

    def diverged(self, what: str, last_good: int) -> SharedError:
        """Collective. Saves the run as it was after step `last_good`, and returns the error to raise."""
        self.checkpoints.wait()
        earlier = self.checkpoints.latest
        saved = self.save_good_steps(last_good)

        sets_lr = isinstance(self.job.optim, AdamW | SGD) or "lr" in (self.job.config.get("optim") or {})
        rate, key = ("optim.lr", "optim.lr") if sets_lr else ("the learning rate", "optim")
        if self.base_rates[0] is not None:
            rate += f" (now {float(self.base_rates[0]):g})"
        sentences = [
            f"Training stopped at a non-finite number. {what}",
            f"Lower {rate}, set lr_schedule.warmup_steps or train.clip_norm, or look for bad rows in the data.",
            saved,
        ]
        if latest := self.checkpoints.latest:
            sentences.append(f"To go on from {latest} at a lower rate, add 'checkpoint.allow_changes=[{key}]'.")
        if earlier and earlier != latest:
            sentences.append(f"If the loss had already risen, use resume={earlier} in another hydra.run.dir.")
        return SharedError(" ".join(filter(None, sentences)))

    def save_good_steps(self, last_good: int) -> str:
        """Returns a sentence on the outcome, or none if there was nothing to save."""
        if last_good == 0 or not self.job.checkpoint.enabled:
            return ""
        if not weights_are_finite(self.engine, self.peers):
            return "An update has made some weights non-finite, so they were not saved."
        self.good_state.put_back()
        if self.good_state.has_buffers and self.good_state.step < last_good:
            logger.warning("The buffers are saved as they were after step %d.", self.good_state.step)
        self.engine.steps, self.consumed = last_good, self.consumed_by_step[last_good]
        return self.save_before_failing()

    def save_before_failing(self) -> str:
        """Returns a sentence on the outcome. It removes no checkpoint, since an older one may be the better one."""
        try:
            self.checkpoints.save(self.progress(), prune=False)
        except SharedError as error:
            return str(error)
        return f"The run is saved up to step {self.engine.steps}." if self.checkpoints.up_to_date else ""

    # Records

    def differences(self) -> list[str]:
        """The warnings so far of how the run differs from one device, with those of the runs that it continues."""
        found = self.inherited_differences + self.engine.differences + self.engine._optimizer_state.differences
        return list(dict.fromkeys(found))

    def open_records(self) -> None:
        if self.peers.rank != 0:
            return
        history = []
        if self.resumed is not None:
            history = [row for row in read_metrics(self.resumed.run_dir) if row["step"] <= self.resumed.step]
        if history and history[-1]["step"] == self.engine.steps:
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

    def metrics_row(self, reading: Reading) -> dict[str, Any]:
        """Collective. One line of metrics.jsonl, without the validation figures."""
        row: dict[str, Any] = {"step": reading.step, "loss": reading.loss}
        if math.isfinite(reading.grad_norm):  # it is not after an overflow of fp16, and JSON has no infinity
            row["grad_norm"] = reading.grad_norm
        if (rate := self.engine.optimizer.param_groups[0].get("lr")) is not None:
            row["lr"] = float(rate)
        row |= self.meter.recent_speed()
        row["tokens"] = self.consumed.tokens
        row["epoch"] = self.consumed.rows / self.corpus.train_rows
        row["peak_memory_mib"] = self.peak_memory_mib()
        if self.engine.loss_scale:
            row["loss_scale"] = self.engine.loss_scale.value.item()
        self.timeline = self.engine.timeline()
        if self.timeline is not None:
            row["bubble"] = self.summary["bubble"] = self.timeline["bubble"]
        return row

    def peak_memory_mib(self) -> float:
        """Collective. The largest rank's, to a tenth of a MiB."""
        return self.peers.maximum([round(10 * memory.peak_mib(self.engine.device))])[0] / 10

    def log(self, row: dict[str, Any]) -> None:
        has_figures = len(row) > 1
        if self.tracker is not None and has_figures:
            self.tracker.log(row)

    def log_failure(self) -> str | None:
        """On rank 0, why metrics.jsonl cannot be written any more."""
        if self.tracker is None or self.tracker.failure is None:
            return None
        return str(self.tracker.failure)

    def say(self, text: str) -> None:
        if self.tracker is not None:
            self.tracker.progress.close()
            self.tracker.progress.say(text)

    # The end of a run

    def finish(self) -> None:
        """Saves, exports unless the run was told to stop, frees the engine, and writes the closing records."""
        engine, export = self.engine, self.job.run_dir / "export"
        if failure := self.peers.on_first(self.log_failure):
            raise SharedError(f"{failure} {self.save_before_failing()}".strip())
        if engine.steps:
            self.checkpoints.save(self.progress())
        self.checkpoints.close()
        if not self.stop.granted:
            export_model(engine, self.built, export, self.job.export, self.peers)

        self.summary |= self.meter.typical_speed()
        self.summary["peak_memory_mib"] = self.peak_memory_mib()
        self.summary["differences"] = self.differences()
        if self.stop.granted:
            self.summary |= {"status": "interrupted", "signal": self.stop.signal}
        else:
            self.summary["status"] = "finished"
        engine.close()
        self.peers.close()
        if self.tracker is not None:
            if self.meter.impossible_mfu is not None and engine.plan.cluster == "local":
                profiles.forget(engine.device.type)
            self.say_how_it_ended(export)
            self.tracker.finish(self.summary, self.timeline)

    def say_how_it_ended(self, export: Path) -> None:
        job, is_saved = self.job, self.checkpoints.up_to_date
        if self.stop.granted:
            saved = f"Saved {self.checkpoints.latest}" if is_saved else "Nothing was saved"
            self.say(f"Stopped by {signal.Signals(self.stop.signal or 0).name} after step {self.engine.steps}. {saved}")
            how_to_go_on = "To continue"
        else:
            if job.train.sample and job.train.steps:
                self.sample(export)
            self.say(f"Export: {export}")
            how_to_go_on = "To continue with a larger train.steps"
        if is_saved and job.command:
            self.say(f"{how_to_go_on}: {job.command}")

    def sample(self, export: Path) -> None:
        """Generates text from the export, unless that would take more memory than training did."""
        device = self.engine.device
        needed_mib = 4 * self.summary["parameters"] / memory.MIB
        used_mib = memory.peak_mib(device) - self.idle_mib
        if self.job.setup.offload is not None or needed_mib > max(used_mib, _SMALL_MODEL_MIB):
            logger.info("No sample: it would load the whole model, %.0f MiB, on one rank.", needed_mib)
            return
        try:
            self.summary["sample"] = self.built.sample(export, self.job.setup.seed)
        except Exception as error:
            # The run's work is safe on disk by now, and is not to be called a failure for this.
            logger.warning("No sample: generating failed (%s: %s).", type(error).__name__, error)
        self.summary["peak_memory_mib"] = max(self.summary["peak_memory_mib"], round(memory.peak_mib(device), 1))
        if self.summary.get("sample"):
            self.say(f"\nSample:\n{self.summary['sample']}\n")

    def fail(self, error: BaseException) -> None:
        """Writes down why the run ended. The caller raises the error again."""
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        self.summary |= self.meter.typical_speed()
        self.summary |= {
            "status": status,
            "error": str(error) or type(error).__name__,
            "differences": self.differences(),
        }
        # A full disk may be the very cause, and must not hide it.
        with suppress(OSError, CannotWrite):
            if self.tracker is not None:
                self.tracker.finish(self.summary, self.timeline)
            elif self.peers.rank == 0:
                write_summary(self.job.run_dir, self.summary)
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
    return {
        "mesh": str(setup.mesh),
        "parallel": _name_of(setup.parallel),
        "precision": _name_of(setup.precision),
        "pipeline": _name_of(setup.pipeline),
        "reparam": _name_of(setup.reparam),
        "offload": _name_of(setup.offload),
    }


def _name_of(component: Any) -> str:
    """A user's own component need not have a `name`. It then goes by its class: WeightNorm is weight_norm."""
    if component is None:
        return "none"
    if hasattr(component, "name"):
        return component.name
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", type(component).__name__).lower()
