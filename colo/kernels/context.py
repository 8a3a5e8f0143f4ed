"""Attention with the sequence split between ranks: context parallelism.

Each rank has one run of the positions. It gathers all keys and values, and does so again in backward, so that it keeps
only its own in between. Under a causal mask a late query has more work than an early one. So the first rank and the
last swap the later halves of their queries, as do the second and the last but one, and so on. That gives the balance of
a zigzag split, while every other operator sees plain runs, of any lengths.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from colo.comm.collectives import Group
from colo.comm.split import Split
from colo.kernels.attention_tiles import Attended, MaskRule, TiledAttention
from colo.kernels.products import autocast_dtype
from colo.tensor.spec import cut

_ALIGNMENT = 8  # a GPU's kernels take heads of a multiple of this width


def is_balanced_by_swapping(causal: bool, window: int | None, length: int) -> bool:
    """Whether late queries have much more work than early ones. Under a short window they have about the same."""
    return causal and (window is None or 2 * window > length)


class SequenceSplit(NamedTuple):
    """How a group's members share a sequence. Without a group, this rank has all of it."""

    group: Group | None
    runs: list[range]  # for each member
    swaps: bool

    @classmethod
    def of(cls, group: Group | None, axis_sizes: Sequence[int], length: int, swaps: bool) -> SequenceSplit:
        """``axis_sizes`` are those of the mesh axes that cut the sequence, from the coarsest."""
        runs = []
        for place in itertools.product(*map(range, axis_sizes)):
            ((start, count),) = cut(length, list(zip(place, axis_sizes, strict=True)))
            runs.append(range(start, start + count))
        return cls(group, runs, swaps and group is not None)

    def gather(self, key: Tensor, value: Tensor) -> list[Tensor]:
        if self.group is None:
            return [key, value]
        return self.group.all_gather([key, value], [self._split] * 2).wait()

    def reduce_scatter(self, key_grad: Tensor, value_grad: Tensor) -> list[Tensor]:
        if self.group is None:
            return [key_grad, value_grad]
        return self.group.reduce_scatter([key_grad, value_grad], [self._split] * 2).wait()

    def pieces(self, own: Tensor) -> list[tuple[Tensor, int]]:
        """Collective. From this rank's [rows, heads, positions, width], the runs that it works on, and their starts."""
        if not self.swaps:
            return [(own, self.runs[self._index].start)]
        earlier, _ = self._halves(self._index)
        _, partners = self._halves(self._partner)
        received = self._swap(own[:, :, len(earlier) :], len(partners))
        return [(own[:, :, : len(earlier)], earlier.start), (received, partners.start)]

    def joined(self, pieces: list[Tensor]) -> Tensor:
        """Collective. The reverse of `pieces`. It lies by position in memory, as the next projection wants it."""
        if self.swaps:
            _, later = self._halves(self._index)
            pieces = [pieces[0], self._swap(pieces[1], len(later))]
        return torch.cat([piece.transpose(1, 2) for piece in pieces], 1).transpose(1, 2)

    @property
    def _index(self) -> int:
        return self.group.index if self.group else 0

    @property
    def _partner(self) -> int:
        return len(self.runs) - 1 - self._index

    @property
    def _split(self) -> Split:
        return Split(2, tuple(((run.start, len(run)),) for run in self.runs))

    def _halves(self, member: int) -> tuple[range, range]:
        run = self.runs[member]
        return run[: len(run) // 2], run[len(run) // 2 :]

    def _swap(self, sent: Tensor, coming: int) -> Tensor:
        assert self.group is not None
        to_each, from_each = [0] * len(self.runs), [0] * len(self.runs)
        to_each[self._partner], from_each[self._partner] = sent.shape[2], coming
        return self.group.exchange_rows(sent.permute(2, 0, 1, 3), to_each, from_each).permute(1, 2, 0, 3)


@torch.compiler.disable
def split_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rule: MaskRule,
    dropout: float,
    scale: float | None,
    split: SequenceSplit,
    sinks: Tensor | None,
) -> Tensor:
    """Of this rank's run of each of the three, as [rows, heads, positions, width]. ``rule`` is the whole sequence's."""
    dtype = autocast_dtype(query, otherwise=query.dtype)
    width, value_width = query.shape[-1], value.shape[-1]
    # Zeros added to the heads change no score, and what they add to the result is cut off again.
    padded = max(width, value_width)
    padded += 0 if query.is_cpu else -padded % _ALIGNMENT
    operands = []
    for operand in (query.to(dtype), key.to(dtype), value.to(dtype)):
        if operand.shape[-1] != padded:
            operand = F.pad(operand, (0, padded - operand.shape[-1]))
        operands.append(operand if operand.stride(-1) == 1 else operand.contiguous())
    with torch.autocast(query.device.type, enabled=False):
        result = _SplitAttention.apply(*operands, sinks, rule, dropout, width**-0.5 if scale is None else scale, split)
    return result if padded == value_width else result[..., :value_width]


class _SplitAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        rule: MaskRule,
        dropout: float,
        scale: float,
        split: SequenceSplit,
    ) -> Tensor:
        whole_key, whole_value = split.gather(key, value)
        tiles = TiledAttention(whole_key, whole_value, rule, dropout, scale)
        attended = [tiles.forward(piece, start, sinks) for piece, start in split.pieces(query)]
        result = split.joined([each.result for each in attended])
        ctx.save_for_backward(query, key, value, sinks, result, *(each.log_sums for each in attended))
        ctx.random_states = [each.random_states for each in attended]
        ctx.options = rule, dropout, scale
        ctx.split = split
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        query, key, value, sinks, result, *log_sums = ctx.saved_tensors
        split: SequenceSplit = ctx.split
        whole_key, whole_value = split.gather(key, value)
        tiles = TiledAttention(whole_key, whole_value, *ctx.options)
        key_grad = torch.zeros_like(whole_key, dtype=torch.float32)
        value_grad = torch.zeros_like(whole_value, dtype=torch.float32)

        # The three travel in one message, side by side along the heads.
        pieces = split.pieces(torch.cat([query, result, grad.to(query.dtype)], 1))
        query_grads = []
        sinks_grad = None if sinks is None else torch.zeros_like(sinks)
        for (piece, start), own_log_sums, states in zip(pieces, log_sums, ctx.random_states, strict=True):
            own_query, own_result, own_grad = piece.chunk(3, 1)
            attended = Attended(own_result, own_log_sums, states)
            query_grads.append(tiles.backward(own_grad, own_query, start, attended, key_grad, value_grad))
            if sinks is not None:  # a sink's weight in the softmax is taken from the whole result
                taken = (sinks[:, None] - own_log_sums).exp() * (own_grad * own_result).sum(-1, dtype=torch.float32)
                sinks_grad = sinks_grad - taken.sum((0, 2))
        del tiles, whole_key, whole_value, pieces
        key_grad, value_grad = split.reduce_scatter(key_grad, value_grad)
        return split.joined(query_grads), key_grad.to(key.dtype), value_grad.to(value.dtype), sinks_grad, *[None] * 4
