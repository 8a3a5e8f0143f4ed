"""Keep the ranks' gathers and reductions in one order, although eager code may use other weights on each rank.

At first the ranks negotiate before each bucket: they exchange their requests, and all serve the union. Once two steps
in a row have made the same requests on all ranks, later steps replay those, and negotiate only at their end.

Replaying is safe whatever a step then does. A rank that needs something else first serves the rest of the replay, so
every rank starts the same collectives, and only then negotiates. Its peers answer when they reach the step's end.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from colo.comm.collectives import Group


class Round(NamedTuple):
    """Collectives that start together. Weights are given by their number, in rising order."""

    gathers: tuple[int, ...] = ()
    reductions: tuple[int, ...] = ()


_NOTHING = Round()


class _AgreedStep(NamedTuple):
    """A step in which all ranks made the same requests."""

    rounds: list[Round]
    is_repeat: bool  # whether the step before it made them too


class Negotiator:
    """Turns this rank's requests into the rounds that all ranks of ``group`` serve."""

    def __init__(self, group: Group, weight_count: int) -> None:
        self._group = group
        self._weight_count = weight_count
        self._last_steps: dict[bool, _AgreedStep] = {}  # one for training, and one for evaluation
        self.begin_step(training=True)

    def begin_step(self, training: bool) -> None:
        self._training = training
        self._replay: deque[Round] = deque()
        last = self._last_steps.get(training)
        if last and last.is_repeat:
            self._replay.extend(last.rounds)
        self._requests: list[Round] = []
        self._diverged = False  # whether some rank had to serve a round that it did not ask for
        # For each weight, whether this rank has computed a gradient. After `closing_rounds`: whether any rank has.
        self.has_gradient = np.zeros(self._weight_count, bool)

    def rounds_for(self, request: Round) -> Iterator[Round]:
        """Collective: the rounds that this rank must serve now, each before the next. The last covers its request."""
        self._requests.append(request)
        if self._replay and self._replay[0] == request:
            yield self._replay.popleft()
            return
        yield from self._rest_of_replay()
        yield self._negotiate(request)

    def closing_rounds(self) -> Iterator[Round]:
        """Collective: the rounds to serve once this rank has finished the step, until the others have too."""
        yield from self._rest_of_replay()
        while (union := self._negotiate(_NOTHING)) != _NOTHING:
            yield union
        last = self._last_steps.pop(self._training, None)
        if not self._diverged:
            is_repeat = last is not None and last.rounds == self._requests
            self._last_steps[self._training] = _AgreedStep(self._requests, is_repeat)

    def _rest_of_replay(self) -> Iterator[Round]:
        while self._replay:
            self._diverged = True
            yield self._replay.popleft()

    def _negotiate(self, request: Round) -> Round:
        """Collective: the union of all ranks' requests. It runs on the host, and so never waits for a GPU."""
        # One flag for each weight to gather, to reduce, and that has a gradient, and one for having diverged.
        count = self._weight_count
        flags = np.zeros(3 * count + 1, np.uint8)
        to_gather, to_reduce, has_gradient, diverged = np.split(flags, [count, 2 * count, 3 * count])
        to_gather[list(request.gathers)] = 1
        to_reduce[list(request.reductions)] = 1
        has_gradient[:] = self.has_gradient
        diverged[:] = self._diverged

        # The four are views of `flags`, so they now hold the logical or over the ranks.
        flags[:] = self._group.maximum(torch.from_numpy(flags)).numpy()
        union = Round(tuple(np.flatnonzero(to_gather).tolist()), tuple(np.flatnonzero(to_reduce).tolist()))
        self.has_gradient = has_gradient.astype(bool)
        self._diverged = bool(diverged[0]) or union != request
        return union
