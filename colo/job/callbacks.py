"""`callbacks.<name>._target_`: a user's own code at a few points of a run.

A callback is any object with some of the methods in `EVENTS`. Every rank has its own, and all are called at the same
points, so that they can use the model together. With `state_dict` and `load_state_dict`, it keeps state in checkpoints.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from colo.comm.peers import Peers
from colo.engine import Engine, StepResult
from colo.errors import ColoError, users_code

EVENTS = ("on_start", "on_step", "on_evaluation", "on_save", "on_end")
_OURS = ("step", "loss", "val_loss", "grad_norm", "lr", "tokens", "epoch", "step_s", "tokens_per_s")


class RunView:
    """What a callback sees of its run. `predict` and `generate` are the engine's, so every rank must call them."""

    def __init__(self, engine: Engine, rank: int, folder: Path, last_step: int, tokenizer: Callable[[], Any]) -> None:
        self.rank = rank
        self.folder = folder
        self.last_step = last_step
        self.predict = engine.predict
        self.generate = engine.generate
        self._engine = engine
        self._tokenizer = tokenizer
        self._figures: dict[str, float] = {}  # logged, and not yet taken
        self._stops = False

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return self._engine.steps

    @property
    def tokenizer(self) -> Any:
        """The run's tokenizer as one of transformers', or None if it has none."""
        return self._tokenizer()

    def log(self, **figures: float | Tensor) -> None:
        """Add numbers to this step's line of the metrics. Rank 0's count."""
        for name, value in figures.items():
            if name in _OURS:
                raise ColoError(f"A callback logs {name}, which colo logs itself. Choose another name.")
            if math.isfinite(number := float(value)):  # JSON has no infinity
                self._figures[name] = number

    def stop(self) -> None:
        """End the run after this step, as if it were the last. Any one rank may ask."""
        self._stops = True


def require_events(callbacks: Mapping[str, Any]) -> None:
    """Refuses a callback that would never be called, or whose method is misspelt."""
    for name, callback in callbacks.items():
        methods = [method for method in dir(callback) if method.startswith("on_")]
        unknown = [method for method in methods if method not in EVENTS and callable(getattr(callback, method))]
        if unknown or not methods:
            problem = f"has {unknown[0]}, which is no event" if unknown else "has no method for any event"
            raise ColoError(f"callbacks.{name} {problem}. The events are {', '.join(EVENTS)}.")
        if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
            raise ColoError(f"callbacks.{name} needs both state_dict and load_state_dict to keep state, or neither.")


class Callbacks:
    """One rank's callbacks. Its methods are collective."""

    def __init__(self, callbacks: Mapping[str, Any], view: RunView, peers: Peers, saved: Mapping[str, Any]) -> None:
        """`saved` is their `state` in the checkpoint that the run resumes from."""
        self._callbacks = callbacks
        self._view = view
        self._peers = peers
        self.stopped = False  # whether one has asked to stop. The same on all ranks
        self.has_figures = False  # whether one has logged something that `take_figures` has not yet given
        for name, callback in self._callbacks.items():
            if name in saved and hasattr(callback, "load_state_dict"):
                with users_code(f"callbacks.{name}.load_state_dict"):
                    callback.load_state_dict(saved[name])

    def listen_to(self, event: str) -> bool:
        return any(hasattr(callback, event) for callback in self._callbacks.values())

    def tell(self, event: str, *arguments: StepResult | dict[str, float] | Path) -> None:
        if not self.listen_to(event):
            return
        view = self._view
        for name, callback in self._callbacks.items():
            if hasattr(callback, event):
                with users_code(f"callbacks.{name}.{event}, at step {view.step}"):
                    getattr(callback, event)(view, *arguments)
        stops, has_figures = self._peers.maximum([int(view._stops), int(view.rank == 0 and bool(view._figures))])
        self.stopped, self.has_figures = bool(stops), bool(has_figures)

    def take_figures(self) -> dict[str, float]:
        """What rank 0's have logged since the last call. All ranks get it, since it may decide which step is best."""
        if not self.has_figures:
            return {}
        figures, self._view._figures = self._view._figures, {}
        self.has_figures = False
        return self._peers.on_first(lambda: figures)

    def state(self) -> dict[str, Any]:
        """Rank 0's goes into the checkpoint, and every rank of a resumed run starts from it."""
        states = {}
        for name, callback in self._callbacks.items():
            if not hasattr(callback, "state_dict"):
                continue
            with users_code(f"callbacks.{name}.state_dict"):
                state = callback.state_dict()
            try:
                states[name] = json.loads(json.dumps(state))
            except (TypeError, ValueError) as error:
                raise ColoError(
                    f"callbacks.{name}.state_dict must give what JSON can hold: {error}. Use .tolist() on a tensor."
                ) from None
        return states
