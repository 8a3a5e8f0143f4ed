"""`checkpoint.best` and `train.patience`: following one validation figure, and keeping the weights of its best step.

A new best is saved as any checkpoint is, and then linked as `checkpoints/best`, which pruning leaves alone. Each
checkpoint also records the best so far, so a resumed run keeps and stops just as an unbroken one would.
"""

from __future__ import annotations

import logging
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from colo.checkpoint import folder
from colo.checkpoint.checkpointer import Checkpointer
from colo.checkpoint.folder import BEST, Checkpoint, Damaged
from colo.comm.peers import Peers, SharedError
from colo.errors import ColoError
from colo.job.job import Job
from colo.tracking.ranking import higher_is_better

logger = logging.getLogger(__name__)


@dataclass
class Standing:
    """How the figure has gone so far. Checkpoints store these fields."""

    metric: str
    value: float | None = None  # the best so far
    step: int | None = None  # at which it came
    evaluated_step: int = 0  # of the latest evaluation that was counted
    without_gain: int = 0  # evaluations since the best


class Best:
    """Every rank has one. All see the same figures, so they take the same branches."""

    def __init__(self, job: Job, checkpoints: Checkpointer, peers: Peers, resumed: Checkpoint | None) -> None:
        trains = job.mode == "train"
        self.keeps_weights = trains and job.checkpoint.best is not None
        self._patience = job.train.patience if trains else None
        self._is_on = self.keeps_weights or self._patience is not None
        self.path = job.run_dir / "checkpoints" / BEST
        self.standing = Standing(job.checkpoint.best or "val_loss")
        self._checkpoints = checkpoints
        self._peers = peers
        self._unlinked = False  # whether the latest checkpoint is a new best that is not yet at `path`
        if resumed is not None and self._is_on:
            self._take_over(resumed)

    @property
    def out_of_patience(self) -> bool:
        return self._patience is not None and self.standing.without_gain >= self._patience

    def has_missed(self, step: int) -> bool:
        """Whether an evaluation of this step would still count."""
        return self._is_on and step > self.standing.evaluated_step

    def state(self) -> dict[str, Any]:
        return asdict(self.standing)

    def summary(self) -> dict[str, Any]:
        """The entries for summary.json."""
        if self.standing.step is None:
            return {}
        return {"best_step": self.standing.step, f"best_{self.standing.metric}": self.standing.value}

    def require_metric_in(self, figures: dict[str, float]) -> None:
        """Refuses a name that evaluation does not give."""
        if self._is_on and figures and self.standing.metric not in figures:
            raise SharedError(
                f"checkpoint.best={self.standing.metric} is not among this run's validation figures. "
                f"Use one of: {', '.join(figures)}."
            )

    def count(self, step: int, figures: dict[str, float]) -> bool:
        """Notes an evaluation. Returns whether the caller must now save, because this step's weights are to be kept."""
        standing = self.standing
        if not figures or not self.has_missed(step):
            return False
        self.require_metric_in(figures)
        value = figures[standing.metric]
        standing.evaluated_step = step
        if not self._is_gain(value):
            standing.without_gain += 1
            return False
        standing.value = value
        standing.step = step
        standing.without_gain = 0
        return self.keeps_weights

    def link_later(self) -> None:
        """Call once the save of a new best has begun. It may go on in the background until `link`."""
        self._unlinked = True

    def link(self) -> None:
        """Collective. Call before the next save, whose pruning could remove the new best, and at the run's end."""
        if not self._unlinked:
            return
        self._unlinked = False
        self._checkpoints.wait()
        source = self._checkpoints.latest
        assert source is not None
        self._peers.on_first(lambda: _link_folder(source, self.path))

    def _is_gain(self, value: float) -> bool:
        if self.standing.value is None:
            return True
        if higher_is_better(self.standing.metric):
            return value > self.standing.value
        return value < self.standing.value

    def _take_over(self, resumed: Checkpoint) -> None:
        """Goes on from the checkpoint's standing, if it is of the same figure and its weights can still be found."""
        saved = resumed.manifest["progress"].get("best")
        if saved is None or saved["metric"] != self.standing.metric:
            return
        standing = Standing(**saved)
        if self.keeps_weights and standing.step is not None:
            step = standing.step
            if not self._peers.on_first(lambda: self._link_earlier_best(resumed, step)):
                logger.warning("The weights of step %d, the best so far, are gone. The best is sought anew.", step)
                return
        self.standing = standing

    def _link_earlier_best(self, resumed: Checkpoint, step: int) -> bool:
        """The run may continue another folder's, or have been killed between saving its best and linking it."""
        beside = resumed.path.parent
        for source in (self.path, resumed.path, beside / BEST, folder.checkpoint_path(beside, step)):
            if _step_in(source) != step:
                continue
            if source != self.path:
                _link_folder(source, self.path)
            return True
        return False


def _step_in(path: Path) -> int | None:
    try:
        return Checkpoint.open(path).step
    except Damaged:
        return None


def _link_folder(source: Path, path: Path) -> None:
    """Makes `path` a second name for the checkpoint's files, which take no further space."""
    partial = folder.partial_path(path)
    try:
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(source, partial, copy_function=_link_or_copy)
        folder.publish(partial, path)
    except OSError as error:
        raise ColoError(f"{path} could not be written: {error}. Free some space, then run again.") from None


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another disk, or a file system without hard links
        shutil.copyfile(source, target)
        folder.sync(Path(target))
