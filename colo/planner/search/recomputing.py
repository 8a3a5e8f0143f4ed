"""Which blocks to recompute, once every node has its choice."""

from __future__ import annotations

from collections import defaultdict

from colo.planner.search.accounts import Accounts
from colo.planner.search.nodes import Choices


def recomputing_enough(accounts: Accounts, choices: Choices, budget: float) -> Accounts:
    """As ``accounts``, which recompute nothing, with as few blocks recomputed as will fit. If none will, with all.

    Each position takes its earliest blocks, whose activations wait longest.
    """
    space = accounts.space
    saved_bytes: dict[int, float] = defaultdict(float)  # by a segment's kind, for one micro-batch
    for node in space.operators:
        saved_bytes[space.segments[node.first_segments[0]].kind] += node.option(choices[node]).forward_memory.activation

    waiting: list[list[int]] = [[] for _ in range(accounts.positions)]
    for number, segment in enumerate(space.segments):
        if segment.may_be_recomputed:
            waiting[accounts.position_of(number)].append(number)

    # A round counts on freeing all of a block's activations, though its inputs stay. So it never takes too many.
    while True:
        recomputed = set(accounts.recomputed)
        for position, blocks in enumerate(waiting):
            peaks = [peak for peak in accounts.peaks if peak.position == position and not peak.after_backward]
            excess = max(accounts.bytes_at(choices, peak) for peak in peaks) - budget if blocks else 0
            if excess <= 0:
                blocks.clear()
            while excess > 0 and blocks:
                block = blocks.pop(0)
                recomputed.add(block)
                excess -= accounts.micro_batches_held(block) * saved_bytes[space.segments[block].kind]
        if recomputed == accounts.recomputed:
            return accounts
        accounts = Accounts(space, accounts.timetable, accounts.stages, frozenset(recomputed))
