"""The state of one rank's part in a run, which the loop, the evaluation and the ending share."""

from __future__ import annotations

import functools
import logging
import math
from typing import Any, NamedTuple

import torch

from colo.checkpoint.checkpointer import Checkpointer
from colo.comm.peers import Peers, SharedError
from colo.job.best import Best
from colo.job.callbacks import Callbacks, RunView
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
        trains = self.job.mode == "train"
        self.corpus = ready.corpus
        self.identity = ready.identity
        self.peers = Peers()
        self.stop = StopRequest(self.peers)
        self.idle_mib = memory.current_mib(torch.device(self.job.setup.device_type))
        self.built = ready.build_model()
        self.flops_per_token = functools.cache(self.built._step_flops_per_token)
        self.engine = ready.start_engine(self.built)
        # Before a checkpoint puts back the rates of its own step. An optimizer that finds its own rate has None.
        groups = self.engine.optimizer.param_groups if self.engine.optimizer else []
        self.base_rates = [group.get("lr") for group in groups]

        self.checkpoints = Checkpointer(self.engine, self.job.run_dir, self.job.checkpoint, ready.identity, self.peers)
        self.resumed = self.checkpoints.restore(ready.checkpoints)
        progress = self.resumed.manifest["progress"] if self.resumed else {}
        self.consumed = Consumed(progress.get("position", 0), progress.get("tokens", 0))
        if trains and self.resumed:
            self.corpus.restore(progress.get("data") or {"position": self.consumed.rows})
        if self.engine.loss_scale and "loss_scale" in progress:
            self.engine.loss_scale.load_state_dict(progress["loss_scale"])
        if self.resumed:
            logger.info("Resuming from %s" if trains else "Evaluating %s", self.resumed.path)
        self.end_position = self.job.train.end_position(self.corpus.train_rows) if trains else None
        self.last_step = self._last_step()
        self.best = Best(self.job, self.checkpoints, self.peers, self.resumed)

        self.summary: dict[str, Any] = {
            "status": "running",
            "steps": self.engine.steps,
            "world_size": self.peers.size,
            **dict.fromkeys(_FIGURES_TO_COME),
            "initial_val_loss": progress.get("initial_val_loss"),
            "parameters": self.engine.parameter_count,
            "layout": layout_names(self.engine.setup),
            "differences": self.checkpoints.differences(),
            **self.best.summary(),
        }
        wandb_state = {}  # an evaluation is a W&B run of its own
        if trains:
            wandb_state = progress.get("wandb", {})
            self._say_what_trains()
        self.records = Records(self.job, self.engine, self.peers, self.summary, wandb_state)

        view = RunView(self.engine, self.peers.rank, self.job.run_dir, self.last_step, self._tokenizer)
        self.callbacks = Callbacks(self.job.callbacks, view, self.peers, progress.get("callbacks", {}))

    @property
    def epoch(self) -> float | None:
        """How many times the training rows have been gone through. None for a mixture or a stream."""
        return self.consumed.rows / self.corpus.train_rows if self.corpus.has_epochs else None

    @property
    def ends_early(self) -> bool:
        """Whether the run is to finish before its last step, as patience or a callback may ask."""
        return self.best.out_of_patience or self.callbacks.stopped

    def progress(self) -> dict[str, Any]:
        """All that a checkpoint needs besides the engine. The schedule, the shuffle and dropout follow from it."""
        progress = {
            "position": self.consumed.rows,
            "tokens": self.consumed.tokens,
            "last_step": self.last_step,
            "data": self.corpus.state(self.consumed.rows),
            "initial_val_loss": self.summary["initial_val_loss"],
            "wandb": self.records.wandb_state,
        }
        if self.best.standing.step is not None:
            progress["best"] = self.best.state()
        if self.engine.loss_scale:
            progress["loss_scale"] = self.engine.loss_scale.state_dict()
        if states := self.callbacks.state():
            progress["callbacks"] = states
        return progress

    def save(self, *, background: bool = False, prune: bool = True) -> None:
        """Collective. Saves a checkpoint of the present step, unless there is one."""
        self.best.link()
        if not self.callbacks.listen_to("on_save"):
            self.checkpoints.save(self.progress(), background=background, prune=prune)
            return
        # A callback is given a checkpoint that is whole, so the save cannot go on in the background.
        before = self.checkpoints.latest
        self.checkpoints.save(self.progress(), prune=prune)
        if (latest := self.checkpoints.latest) and latest != before:
            self.callbacks.tell("on_save", latest)
            self.log_callbacks()

    def log_callbacks(self) -> dict[str, float]:
        """Collective. Records what callbacks have logged after this step's own line, and returns it."""
        figures = self.callbacks.take_figures()
        self.records.log({"step": self.engine.steps, **figures})
        return figures

    def save_before_failing(self) -> str:
        """Saves and returns a sentence on the outcome. No older checkpoint is removed, since it may be better."""
        try:
            self.save(prune=False)
        except SharedError as error:
            return str(error)
        if not self.checkpoints.up_to_date:
            return ""
        return f"The run is saved up to step {self.engine.steps}."

    def _tokenizer(self) -> Any:
        tokenizer = self.corpus.encoding.tokenizer
        return tokenizer.as_transformers() if tokenizer else None

    def _last_step(self) -> int:
        if self.job.mode == "eval":
            return self.engine.steps
        if self.end_position is None:
            return self.job.train.steps
        # From the position, because a run that is given more epochs has already had a short batch.
        rows_left = max(self.end_position - self.consumed.rows, 0)
        return self.engine.steps + math.ceil(rows_left / self.job.train.batch_size)

    def _say_what_trains(self) -> None:
        shapes = self.engine.internals.inventory.trained_shapes().values()
        trained = self.summary["trainable_parameters"] = sum(math.prod(shape) for shape in shapes)
        total = self.engine.parameter_count
        share = f"{100 * trained / max(total, 1):.3g}%"
        logger.info(
            "Training %s of %s parameters (%s) up to step %d.", f"{trained:,}", f"{total:,}", share, self.last_step
        )
