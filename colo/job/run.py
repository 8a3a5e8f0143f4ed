"""The state of one rank's part in a run, which the loop, the evaluation and the ending share."""

from __future__ import annotations

import functools
import logging
from typing import Any, NamedTuple

import torch

from colo.checkpoint.checkpointer import Checkpointer
from colo.comm.peers import Peers, SharedError
from colo.data.corpus import Selection
from colo.data.own_rows import OwnRows
from colo.job.job import Ready
from colo.job.messages import layout_names
from colo.job.records import Records
from colo.job.stopping import StopRequest
from colo.tracking import memory

logger = logging.getLogger(__name__)

# summary.json always has these keys. Each is null until it is known.
_FIGURES_TO_COME = ("loss", "val_loss", "val_accuracy", "step_s", "tokens_per_s", "peak_memory_mib")


class Consumed(NamedTuple):
    """How much data the run has trained on. With the step and the seed, `rows` fixes every later batch."""

    rows: int
    tokens: int


class Run:
    """Making one builds the model, starts the engine and restores a checkpoint if there is one.

    Every rank takes the same branches throughout a run, since most of its steps are collective.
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
        self.consumed = Consumed(progress.get("position", 0), progress.get("tokens", 0))
        if self.engine.loss_scale and "loss_scale" in progress:
            self.engine.loss_scale.load_state_dict(progress["loss_scale"])
        if self.resumed:
            logger.info("Resuming from %s", self.resumed.path)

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
        self.records = Records(self.job, self.engine, self.peers, self.summary, progress.get("wandb", {}))

    def own_rows(self, selection: Selection, training: bool) -> OwnRows:
        """A global batch of which this rank builds only the rows that it will read."""
        expected = self.engine.internals.passes.own_rows(len(selection.places), training)
        return OwnRows(selection, expected, self.engine.device)

    def progress(self) -> dict[str, Any]:
        """All that a checkpoint needs besides the engine. The schedule, the shuffle and dropout follow from it."""
        progress = {
            "position": self.consumed.rows,
            "tokens": self.consumed.tokens,
            "initial_val_loss": self.summary["initial_val_loss"],
            "wandb": self.records.wandb_state,
        }
        if self.engine.loss_scale:
            progress["loss_scale"] = self.engine.loss_scale.state_dict()
        return progress

    def save_before_failing(self) -> str:
        """Saves and returns a sentence on the outcome. No older checkpoint is removed, since it may be better."""
        try:
            self.checkpoints.save(self.progress(), prune=False)
        except SharedError as error:
            return str(error)
        if not self.checkpoints.up_to_date:
            return ""
        return f"The run is saved up to step {self.engine.steps}."
