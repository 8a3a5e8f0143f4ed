"""The training loop: step, evaluate, log, save. Every rank runs it, and rank 0 does the talking.

On a GPU the host must run ahead of the device, so a step's loss is read only when it is logged or saved. A non-finite
number may therefore be noticed some steps late. That is safe, because the engine skips a bad update on the device, and
because every save comes after a reading.
"""

from __future__ import annotations

import functools
import logging
import math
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
from colo.job.job import Ready
from colo.job.messages import divergence_message, layout_names
from colo.job.stopping import StopRequest
from colo.planner.cost import profiles
from colo.precision.loss_scale import LEAST_SCALE
from colo.tracking import memory
from colo.tracking.files import CannotWrite, read_metrics, write_summary
from colo.tracking.meter import Meter, Reading
from colo.tracking.tracker import Tracker

logger = logging.getLogger(__name__)

# A model this small is lost in the noise of a process's memory, so it always gets its sample.
_SMALL_MODEL_MIB = 64
# summary.json always has these keys. Each is null until it is known.
_FIGURES_TO_COME = ("loss", "val_loss", "val_accuracy", "step_s", "tokens_per_s", "peak_memory_mib")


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
    """One rank's part in a run. `train` calls `open_records`, `loop` and `finish`, and `fail` if one of them raises.

    Making it builds the model, starts the engine and restores a checkpoint if there is one. Every rank takes the same
    branches throughout, since most steps are collective. Only rank 0 has a tracker, so only it writes and prints.
    """

    def __init__(self, ready: Ready) -> None:
        self.job = ready.job
        self.corpus = ready.corpus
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
            **dict.fromkeys(_FIGURES_TO_COME),
            "initial_val_loss": progress.get("initial_val_loss"),
            "parameters": self.engine.parameter_count,
            "layout": layout_names(self.job.setup),
            "differences": self.checkpoints.differences(),
        }

    # Training

    def loop(self) -> None:
        """Trains from the engine's present step to `train.steps`, or until a stop is granted."""
        engine = self.engine
        settings = self.job.train
        first, last = engine.steps + 1, settings.steps
        # A finished run that is started again evaluates once more, to fill in its summary.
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

            # A failed write is known to one rank at first. It stops all of them here, and `finish` raises it.
            write_failed = self.checkpoints.failed or self.log_failure() is not None
            stopping = self.stop.poll(trouble=write_failed)
            evaluating = self.is_evaluated(step)
            logged = stopping or evaluating or step in (first, last) or step % settings.log_every == 0
            saving = self.checkpoints.due(step) and step < last  # `finish` saves the last
            needs_results = logged or saving or self.meter.warming_up
            if not needs_results and not _reading_is_free(engine.device):
                continue  # the host runs ahead of the GPU, and queues the next step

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
        size = self.job.train.batch_size
        start = self.consumed.rows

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
        """A global batch of which this rank builds only the rows that it will read."""
        return OwnRows(selection, self.engine._own_rows(len(selection.places), training), self.engine.device)

    def set_learning_rates(self, step: int) -> None:
        """The schedule is a function of the step alone, so it has no state to save."""
        factor = self.job.lr_schedule(step, self.job.train.steps)
        for group, rate in zip(self.engine.optimizer.param_groups, self.base_rates, strict=True):
            if rate is not None:
                group["lr"] = rate * factor

    def record_step(self, step: int, batch: OwnRows, result: StepResult) -> None:
        """Counts a step without reading its results, which would wait for a GPU."""
        if not result.targets:
            logger.warning("No row of step %d has a target, so it changes nothing and its loss is given as 0.", step)
        rows = self.job.train.batch_size
        tokens = batch.tokens
        self.consumed = _Consumed(self.consumed.rows + rows, self.consumed.tokens + tokens)
        self.consumed_by_step[step] = self.consumed
        mean_row_length = max(tokens // rows, 1)
        flops = tokens * self.flops_per_token(mean_row_length)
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
        }
        if self.engine.loss_scale:
            progress["loss_scale"] = self.engine.loss_scale.state_dict()
        return progress

    # Evaluation

    def is_evaluated(self, step: int) -> bool:
        """Whether validation follows this step. It always follows the last one."""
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
            batch = self.own_rows(selection, training=False).count(self.job.task.count_targets)
            result = self.engine.evaluate(batch)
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
        # For each step from here on, in case the run has to be saved as it was after that one.
        self.consumed_by_step = {self.engine.steps: self.consumed}

    def diverged(self, what: str, last_good: int) -> SharedError:
        """Collective. Saves the run as it was after step `last_good`, and returns the error to raise."""
        self.checkpoints.wait()
        earlier = self.checkpoints.latest
        saved = self.save_good_steps(last_good)
        message = divergence_message(self.job, what, self.base_rates[0], saved, self.checkpoints.latest, earlier)
        return SharedError(message)

    def save_good_steps(self, last_good: int) -> str:
        """Winds the run back to step `last_good` and saves it. Returns a sentence on the outcome, or an empty one."""
        if last_good == 0 or not self.job.checkpoint.enabled:
            return ""
        if not weights_are_finite(self.engine, self.peers):
            return "An update has made some weights non-finite, so they were not saved."
        self.good_state.put_back()
        if self.good_state.has_buffers and self.good_state.step < last_good:
            logger.warning("The buffers are saved as they were after step %d.", self.good_state.step)
        self.engine.steps = last_good
        self.consumed = self.consumed_by_step[last_good]
        return self.save_before_failing()

    def save_before_failing(self) -> str:
        """Saves and returns a sentence on the outcome. No older checkpoint is removed, since it may be better."""
        try:
            self.checkpoints.save(self.progress(), prune=False)
        except SharedError as error:
            return str(error)
        if not self.checkpoints.up_to_date:
            return ""
        return f"The run is saved up to step {self.engine.steps}."

    # Records

    def open_records(self) -> None:
        """Starts rank 0's tracker. A resumed run keeps the metrics up to its checkpoint, and drops later ones."""
        if self.peers.rank != 0:
            return
        history = []
        if self.resumed is not None:
            history = [row for row in read_metrics(self.resumed.run_dir) if row["step"] <= self.resumed.step]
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

    # The end of a run

    def finish(self) -> None:
        """Saves, exports unless the run was told to stop, frees the engine, and writes the closing records."""
        engine = self.engine
        export = self.job.run_dir / "export"
        if failure := self.peers.on_first(self.log_failure):
            raise SharedError(f"{failure} {self.save_before_failing()}".strip())
        if engine.steps:
            self.checkpoints.save(self.progress())
        self.checkpoints.close()
        if not self.stop.granted:
            export_model(engine, self.built, export, self.job.export, self.peers)

        self.summary |= self.meter.typical_speed()
        self.summary["peak_memory_mib"] = self.peak_memory_mib()
        self.summary["differences"] = self.checkpoints.differences()
        if self.stop.granted:
            self.summary |= {"status": "interrupted", "signal": self.stop.signal}
        else:
            self.summary["status"] = "finished"
        engine.close()
        self.peers.close()
        if self.tracker is not None:
            if self.meter.impossible_mfu is not None and engine.plan.cluster == "local":
                # The profile was measured while the machine was busy.
                profiles.forget(engine.device.type)
            self.say_how_it_ended(export)
            self.tracker.finish(self.summary, self.timeline)

    def say_how_it_ended(self, export: Path) -> None:
        """Prints the closing lines: the sample or the signal, where the result is, and how to go on."""
        job = self.job
        is_saved = self.checkpoints.up_to_date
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
            "differences": self.checkpoints.differences(),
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
