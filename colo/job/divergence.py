"""Noticing a non-finite number, and saving the run as it was before it.

On a GPU the host must run ahead of the device, so a step's loss is read only when it is logged or saved. A non-finite
number may therefore be noticed some steps late. That is safe, because the engine skips a bad update on the device, and
because every save comes after a reading.
"""

from __future__ import annotations

import logging
import math

from colo.checkpoint.rescue import GoodState, weights_are_finite
from colo.comm.peers import SharedError
from colo.job.messages import divergence_message
from colo.job.run import Run
from colo.precision.loss_scale import LEAST_SCALE
from colo.tracking.meter import Reading

logger = logging.getLogger(__name__)


class DivergenceGuard:
    """Checks the steps' results, and keeps what it takes to wind the run back to the last good one."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.engine = run.engine
        self.mark_as_good()

    def note_step(self, step: int) -> None:
        """Call after each step, once the run has counted its rows."""
        self.consumed_by_step[step] = self.run.consumed

    def read_results(self) -> Reading:
        """Checks every unread step and returns the latest. Saves come after this, so none holds a bad step."""
        readings = self.run.records.meter.read()
        first_bad: Reading | None = None
        last_good = self.good_state.step
        for reading in readings:
            if not self.is_good(reading):
                first_bad = first_bad or reading
                continue
            # A GPU may have gone on to good steps before the bad one is seen. The weights then hold those too.
            last_good = reading.step
            self.run.summary |= {"steps": reading.step, "loss": reading.loss}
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
        self.consumed_by_step = {self.engine.steps: self.run.consumed}

    def diverged(self, what: str, last_good: int) -> SharedError:
        """Collective. Saves the run as it was after step `last_good`, and returns the error to raise."""
        if self.run.job.mode == "eval":
            return SharedError(what)
        checkpoints = self.run.checkpoints
        checkpoints.wait()
        earlier = checkpoints.latest
        saved = self.save_good_steps(last_good)
        message = divergence_message(self.run.job, what, self.run.base_rates[0], saved, checkpoints.latest, earlier)
        if self.run.records.tracker is not None:
            self.run.records.tracker.alert("Training diverged", message)
        return SharedError(message)

    def save_good_steps(self, last_good: int) -> str:
        """Winds the run back to step `last_good` and saves it. Returns a sentence on the outcome, or an empty one."""
        if last_good == 0 or not self.run.job.checkpoint.enabled:
            return ""
        if not weights_are_finite(self.engine, self.run.peers):
            return "An update has made some weights non-finite, so they were not saved."
        self.good_state.put_back()
        if self.good_state.has_buffers and self.good_state.step < last_good:
            logger.warning("The buffers are saved as they were after step %d.", self.good_state.step)
        self.engine.steps = last_good
        self.run.consumed = self.consumed_by_step[last_good]
        return self.run.save_before_failing()
