"""Saving the good steps of a run that has met a non-finite number."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from colo.comm.peers import Peers

if TYPE_CHECKING:
    from colo.engine import Engine


class GoodState:
    """A copy of what a bad step changes although its update is skipped.

    The weights and the optimizer are left alone by such a step. But its forward pass has already put NaN into buffers
    such as batch norm's statistics, and it has halved fp16's loss scale.
    """

    def __init__(self, engine: Engine) -> None:
        self.step = engine.steps
        self._engine = engine
        self._buffers = {
            name: buffer.detach().clone() for name, buffer in engine.internals.state.saved_buffers().items()
        }
        self._loss_scale = engine.loss_scale.state_dict() if engine.loss_scale else None

    @property
    def has_buffers(self) -> bool:
        return bool(self._buffers)

    @torch.no_grad()
    def put_back(self) -> None:
        """Returns the buffers and the loss scale to what they were after `step`."""
        for name, buffer in self._engine.internals.state.saved_buffers().items():
            buffer.copy_(self._buffers[name])
        if self._engine.loss_scale and self._loss_scale:
            self._engine.loss_scale.load_state_dict(self._loss_scale)


def weights_are_finite(engine: Engine, peers: Peers) -> bool:
    """Collective. Whether the weights are fit to be saved.

    A finite gradient can still overflow in the update, which only the next step's loss shows.
    """
    buffers = engine.internals.state.saved_buffers()  # a mask may hold infinities on purpose
    weights = [shard for name, shard in engine.shards().items() if name not in buffers]
    finite_here = all(shard.read().isfinite().all() for shard in weights)
    return all(peers.gather(finite_here))
