"""Keep the ranks' gathers and reductions in one order, although eager code may use other weights on each rank.

At first the ranks vote before each bucket, and all serve the union of their requests. Once two steps in a row have made
the same requests on all ranks, later steps replay that script and vote only at their end.

Replaying is safe whatever a step then does. A rank that needs something else first serves the rest of the script, so
every rank starts the same collectives, and only then calls a vote. Its peers answer when they reach the step's end.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from colo.comm.collectives import Group


class Round(NamedTuple):
    """Weights by their number, in rising order."""

    gathers: tuple[int, ...] = ()
    reductions: tuple[int, ...] = ()


class Negotiator:
    def __init__(self, voters: Group, weight_count: int) -> None:
        self._voters, self._count = voters, weight_count
        # For training and for evaluation: the latest step's rounds if all ranks asked for just those, and its repeats.
        self._history: dict[bool, tuple[list[Round], int]] = {}
        self.begin(training=True)

    def begin(self, training: bool) -> None:
        rounds, repeats = self._history.get(training, ([], 0))
        self._training = training
        self._script = deque(rounds if repeats else ())
        self._requests: list[Round] = []
        self._strayed = False  # whether some rank had to serve a round that it did not ask for
        # For each weight, whether this rank has computed a gradient. After `closing_rounds`: whether any rank has.
        self.has_gradient = np.zeros(self._count, bool)

    def rounds_for(self, request: Round) -> Iterator[Round]:
        """Collective: the rounds that this rank must serve now, each before the next. The last covers its request."""
        self._requests.append(request)
        if self._script and self._script[0] == request:
            yield self._script.popleft()
            return
        yield from self._rest_of_script()
        yield self._vote(request)

    def closing_rounds(self) -> Iterator[Round]:
        """Collective: the rounds to serve once this rank has finished the step, until the others have too."""
        yield from self._rest_of_script()
        while (union := self._vote(Round())) != Round():
            yield union
        earlier, repeats = self._history.pop(self._training, (None, 0))
        if not self._strayed:
            self._history[self._training] = self._requests, repeats + 1 if self._requests == earlier else 0

    def _rest_of_script(self) -> Iterator[Round]:
        while self._script:
            self._strayed = True
            yield self._script.popleft()

    def _vote(self, request: Round) -> Round:
        # One flag for each weight to gather, to reduce, and that has a gradient, and one for having strayed.
        count = self._count
        flags = np.zeros(3 * count + 1, np.uint8)
        to_gather, to_reduce, has_gradient, strayed = np.split(flags, [count, 2 * count, 3 * count])
        to_gather[list(request.gathers)] = to_reduce[list(request.reductions)] = 1
        has_gradient[:], strayed[:] = self.has_gradient, self._strayed
        flags[:] = self._voters.maximum(torch.from_numpy(flags)).numpy()
        union = Round(tuple(np.flatnonzero(to_gather).tolist()), tuple(np.flatnonzero(to_reduce).tolist()))
        self.has_gradient = has_gradient.astype(bool)
        self._strayed = bool(strayed[0]) or union != request
        return union
