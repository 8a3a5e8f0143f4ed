"""Gather or upload weights a bucket ahead, in the order in which the last step used them."""

from __future__ import annotations

import math

from torch import Tensor

from colo.parallel.weights.collectives import ManagedWeight, PendingGather, WeightCollectives

# How many recorded uses a step may skip and still be recognised.
_LOOKAHEAD = 64


class Prefetcher:
    """The record is only a hint: a use that it did not foresee is gathered on the spot."""

    def __init__(self, traffic: WeightCollectives) -> None:
        self._traffic = traffic
        self._records: dict[bool, list[ManagedWeight]] = {}
        self.begin(training=True)

    def begin(self, training: bool) -> None:
        self._arrivals: dict[ManagedWeight, PendingGather] = {}
        self._last_use: dict[ManagedWeight, float] = {}  # the place in the record after which a weight is dropped
        self._expected = self._records.get(training, [])
        self._seen: list[ManagedWeight] = []
        self._training = training
        self._cursor = self._bucket_start = self._horizon = 0

    def finish(self) -> None:
        self._records[self._training] = self._seen
        for weight in list(self._arrivals):
            self._drop(weight)

    def get(self, weight: ManagedWeight) -> Tensor:
        """The weight as operators see it, in its stored dtype."""
        if not self._traffic.must_travel(weight):
            return self._traffic.resident(weight)
        self._seen.append(weight)
        place = self._find(weight)
        if place is not None:
            if place > self._cursor:
                for skipped in [other for other, last in self._last_use.items() if last < place]:
                    self._drop(skipped)
            self._cursor = place + 1
            if place >= self._horizon:
                self._horizon = place
                self._request_bucket()
        if weight not in self._arrivals:
            self._request({weight: -1})
        tensor = self._arrivals[weight].tensors[weight]
        if self._last_use[weight] < self._cursor:
            self._drop(weight)
        if place is not None and place >= self._bucket_start:
            self._request_bucket()
        return tensor

    def done_with(self, weight: ManagedWeight) -> None:
        """This step will not use the weight again."""
        if weight.layout.kept and weight in self._arrivals:
            self._drop(weight)

    def _find(self, weight: ManagedWeight) -> int | None:
        ahead = range(self._cursor, min(self._cursor + _LOOKAHEAD, len(self._expected)))
        return next((place for place in ahead if self._expected[place] is weight), None)

    def _request_bucket(self) -> None:
        self._bucket_start, size = self._horizon, 0
        uses: dict[ManagedWeight, int] = {}
        while self._horizon < len(self._expected):
            weight = self._expected[self._horizon]
            if weight not in uses and weight not in self._arrivals:
                size += weight.used_numel * weight.store.value.element_size()
                if uses and size > self._traffic.bucket_bytes:
                    break
            uses[weight] = self._horizon
            self._horizon += 1
        self._request(uses)

    def _request(self, last_uses: dict[ManagedWeight, int]) -> None:
        if missing := [weight for weight in last_uses if weight not in self._arrivals]:
            self._arrivals.update(self._traffic.gather(missing))
        for weight, place in last_uses.items():
            self._last_use[weight] = math.inf if weight.layout.kept else place

    def _drop(self, weight: ManagedWeight) -> None:
        del self._arrivals.pop(weight).tensors[weight], self._last_use[weight]
