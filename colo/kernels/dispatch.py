"""Bring each token to the experts that it has chosen, and their results back. No token is dropped.

A *row* here is one token on its way to one expert. The rows are sorted by expert. Where the experts lie on several
ranks, an all-to-all takes each row to its expert's rank, and another brings its result back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colo.comm import pool
from colo.comm.collectives import Group
from colo.kernels import hints


class ExpertPlaces(NamedTuple):
    """Which experts each member of a group holds. Any others are on ranks that have the same tokens, and run there."""

    total: int
    held: tuple[range, ...]

    @property
    def most(self) -> int:
        return max(map(len, self.held))


class Dispatch:
    """One layer's routing. Making it is collective, and is the layer's one wait for a GPU, if it needs any."""

    def __init__(self, chosen: Tensor, places: ExpertPlaces, group: Group | None, needs_sizes: bool) -> None:
        """``chosen`` [tokens, choices] has the experts' numbers. With ``needs_sizes``, `sizes` is always known."""
        members, most = len(places.held), places.most
        self._group = group
        self._chosen_shape = chosen.shape
        self.experts = len(places.held[group.index if group else 0])  # on this rank

        # Each member has `most` slots, one for each of its experts. A last slot takes the rows that stay behind.
        slots = chosen.flatten()
        is_all_here = members == 1 and most == places.total
        if not is_all_here:
            slots = _slot_of_each_expert(places).to(chosen.device, non_blocking=True)[slots]
        sorted_slots, order = slots.sort(stable=True)
        ends = torch.searchsorted(sorted_slots, torch.arange(members * most + 1, device=chosen.device))
        sent = ends.diff().view(members, most)
        self._received = group.exchange_rows(sent, [1] * members, [1] * members) if group else sent
        self.offsets = self._received.sum(0)[: self.experts].cumsum(0, dtype=torch.int32)  # where each expert's end

        self.sizes: list[int] | None = None  # each local expert's number of rows
        self._to_each = self._from_each = [len(order)]
        if needs_sizes or not is_all_here:
            on_host = torch.stack([sent, self._received]).cpu()
            self._to_each, self._from_each = on_host.sum(2).tolist()
            self.sizes = on_host[1].sum(0).tolist()[: self.experts]

        self._order = order[: sum(self._to_each)]  # for each row that is sent, its place in `chosen`
        self._tokens = self._order // chosen.shape[1]
        self._row_of_choice = _inverse(order)
        if group:
            # Rows arrive by sender, and then by expert. The products want them by expert.
            self._by_expert = self._arriving_experts().argsort(stable=True)
            self._by_sender = _inverse(self._by_expert)

    def expert_of_each_row(self) -> Tensor:
        experts = self._arriving_experts()
        return experts[self._by_expert] if self._group else experts

    def send(self, x: Tensor) -> Tensor:
        """From this rank's tokens [tokens, width], its experts' rows [rows, width]."""
        rows = _Linear.apply(x, self._spread, self._collect)
        if self._group:
            return _Linear.apply(rows, self._to_experts, self._to_senders)
        hints.note_sources(rows, self._spread, x)  # so the first product need not keep a copy for each choice
        return rows

    def send_gates(self, gates: Tensor) -> Tensor:
        """From each choice's weight [tokens, choices], each row's [rows, 1]."""
        rows = gates.reshape(-1, 1).index_select(0, self._order)
        return _Linear.apply(rows, self._to_experts, self._to_senders) if self._group else rows

    def bring_back(self, rows: Tensor) -> Tensor:
        """The reverse of `send`, which adds up each token's rows."""
        if self._group:
            rows = _Linear.apply(rows, self._to_senders, self._to_experts)
        return _Linear.apply(rows, self._collect, self._spread)

    def _arriving_experts(self) -> Tensor:
        members, most = self._received.shape
        numbers = torch.arange(members * most, device=self._received.device) % most
        return numbers.repeat_interleave(self._received.flatten(), output_size=sum(self._from_each))

    def _spread(self, x: Tensor) -> Tensor:
        return _rows_at(x, self._tokens)

    def _collect(self, rows: Tensor) -> Tensor:
        """Adding each row to its token would need atomics on a GPU, in no fixed order. Each token looks its rows up."""
        if not len(rows):
            return rows.new_zeros(self._chosen_shape[0], rows.shape[1])
        places = self._row_of_choice.view(self._chosen_shape)
        if len(rows) == places.numel():
            return F.embedding_bag(places, rows, mode="sum")
        is_here = (places < len(rows)).to(rows.dtype)
        return F.embedding_bag(places.clamp(max=len(rows) - 1), rows, mode="sum", per_sample_weights=is_here)

    def _to_experts(self, rows: Tensor) -> Tensor:
        assert self._group is not None
        return _rows_at(self._group.exchange_rows(rows, self._to_each, self._from_each), self._by_expert)

    def _to_senders(self, rows: Tensor) -> Tensor:
        assert self._group is not None
        return self._group.exchange_rows(_rows_at(rows, self._by_sender), self._from_each, self._to_each)


class _Linear(torch.autograd.Function):
    """A function that only copies and adds rows, and its transpose, which is its backward. It keeps no tensor.

    A rank with no rows has this node all the same, and so joins the others' all-to-all in backward.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return there(x.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.back(grad.contiguous()), None, None


@functools.cache
def _slot_of_each_expert(places: ExpertPlaces) -> Tensor:
    slots = [len(places.held) * places.most] * places.total
    for member, held in enumerate(places.held):
        for place, expert in enumerate(held):
            slots[expert] = member * places.most + place
    return torch.tensor(slots)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def _rows_at(matrix: Tensor, places: Tensor) -> Tensor:
    return torch.index_select(matrix.detach(), 0, places, out=pool.empty((len(places), matrix.shape[1]), matrix))
