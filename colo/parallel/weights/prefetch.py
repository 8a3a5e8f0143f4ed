"""Gather or upload weights a bucket ahead, in the order in which the last step used them."""

from __future__ import annotations

import math

from torch import Tensor

from colo import compat
from colo.parallel.weights.collectives import WeightCollectives
from colo.parallel.weights.gatherer import PendingGather
from colo.parallel.weights.managed_weight import ManagedWeight

_LOOKAHEAD = 64  # how many uses of the trace a step may skip and still be recognised
_UNFORESEEN = -1  # the position of a use that is not in the trace


class Prefetcher:
    """Hands out gathered weights, and frees each after its last use in the bucket that it came in.

    The trace lists every use of a weight in the last step, forward and backward. It is only a hint: a use that it did
    not foresee is gathered on the spot. Three positions move along it::

        ... used ... | bucket in use ... | next bucket, in flight | not asked for yet ...
                          ^ _cursor      ^ _bucket_start          ^ _horizon
    """

    def __init__(self, collectives: WeightCollectives) -> None:
        self._collectives = collectives
        self._traces: dict[bool, list[ManagedWeight]] = {}  # one for training, and one for evaluation
        self._needed_again: dict[bool, dict[int, int]] = {}  # for each, as `_next_needed_again`
        self.begin_step(training=True)

    def begin_step(self, training: bool) -> None:
        self._training = training
        self._trace = self._traces.get(training, [])
        self._next_trace: list[ManagedWeight] = []
        # A recomputed block's backward follows at once, so its weights stay. This has the later use for the earlier.
        self._next_needed_again: dict[int, int] = {}
        self._uses_in_this_backward: dict[ManagedWeight, int] = {}
        self._gathers: dict[ManagedWeight, PendingGather] = {}
        self._last_use: dict[ManagedWeight, float] = {}  # the position after which each gathered weight is freed
        self._cursor = self._bucket_start = self._horizon = 0

    def finish_step(self) -> None:
        self._traces[self._training] = self._next_trace
        self._needed_again[self._training] = self._next_needed_again
        for weight in list(self._gathers):
            self._free(weight)

    def get(self, weight: ManagedWeight) -> Tensor:
        """The weight in `used_shape` and in its stored dtype. Its memory may be freed once the caller lets go."""
        if not self._collectives.needs_gather(weight):
            return self._collectives.gatherer.shard_on_device(weight)
        self._note_use(weight)
        position = self._position_of(weight)
        if position != _UNFORESEEN:
            self._advance_to(position)
        if weight not in self._gathers:
            self._gather({weight: _UNFORESEEN})
        tensor = self._gathers[weight].tensor_of(weight)
        if self._last_use[weight] < self._cursor:
            self._free(weight)
        if position >= self._bucket_start:
            # The newest bucket has come into use, so the next one can travel while this one computes.
            self._gather_next_bucket()
        return tensor

    def done_with(self, weight: ManagedWeight) -> None:
        """This step will not use the weight again, so even one that is gathered once a step can go."""
        if weight.layout.kept and weight in self._gathers:
            self._free(weight)

    def _note_use(self, weight: ManagedWeight) -> None:
        position = len(self._next_trace)
        self._next_trace.append(weight)
        if not compat.in_backward():
            self._uses_in_this_backward.clear()
            return
        earlier = self._uses_in_this_backward.get(weight)
        if earlier is not None and position - earlier < _LOOKAHEAD:
            self._next_needed_again[earlier] = position
        self._uses_in_this_backward[weight] = position

    def _position_of(self, weight: ManagedWeight) -> int:
        """Where the trace next has this weight."""
        for position in range(self._cursor, min(self._cursor + _LOOKAHEAD, len(self._trace))):
            if self._trace[position] is weight:
                return position
        return _UNFORESEEN

    def _advance_to(self, position: int) -> None:
        if position > self._cursor:
            # This step has skipped some uses, so weights may have been gathered for nothing.
            for weight, last_use in list(self._last_use.items()):
                if last_use < position:
                    self._free(weight)
        self._cursor = position + 1
        if position >= self._horizon:
            self._horizon = position
            self._gather_next_bucket()

    def _gather_next_bucket(self) -> None:
        """Move the horizon on by one bucket. Weights that are here already take no room in it."""
        self._bucket_start = self._horizon
        last_uses: dict[ManagedWeight, int] = {}
        size = 0
        while self._horizon < len(self._trace):
            weight = self._trace[self._horizon]
            if weight not in last_uses and weight not in self._gathers:
                size += weight.used_numel * weight.store.value.element_size()
                if last_uses and size > self._collectives.bucket_bytes:
                    break
            last_uses[weight] = self._horizon
            self._horizon += 1
        self._gather(last_uses)

    def _gather(self, last_uses: dict[ManagedWeight, int]) -> None:
        missing = [weight for weight in last_uses if weight not in self._gathers]
        if missing:
            self._gathers.update(self._collectives.gather(missing))
        needed_again = self._needed_again.get(self._training, {})
        for weight, position in last_uses.items():
            self._last_use[weight] = math.inf if weight.layout.kept else needed_again.get(position, position)

    def _free(self, weight: ManagedWeight) -> None:
        self._gathers.pop(weight).free(weight)
        del self._last_use[weight]
