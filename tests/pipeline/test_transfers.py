"""The order of sends and receives is safe even if each one blocks its rank until the other end starts."""

import pytest

from colo.pipeline import GPipe, Interleaved, OneFOneB, ZeroBubble
from colo.pipeline.timetable import Message, Timetable


def run_with_blocking_transfers(timetable):
    """Returns what is left for each rank once none can go on."""
    positions, last = len(timetable.rows), timetable.stages - 1
    queues = []
    for row, due in zip(timetable.rows, timetable.transfers, strict=True):
        items = list(due[0])
        for action, transfers_after in zip(row, due[1:], strict=True):
            items += [action, *transfers_after]
        queues.append(items)
    made, arrived = set(), set()
    while True:
        left = sum(map(len, queues))
        for items in queues:
            if items and isinstance(items[0], Message):
                message = items[0]
                ends = queues[message.source % positions], queues[message.stage % positions]
                if all(end[:1] == [message] for end in ends):
                    assert message in made
                    arrived.update(end.pop(0) for end in ends)
            elif items:
                kind, stage, number = action = items.pop(0)
                if kind != "W" and stage != (0 if kind == "F" else last):
                    assert Message(kind == "F", stage, number) in arrived
                made.add(action.message if kind != "W" else None)
        if left == sum(map(len, queues)):
            return queues


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize("schedule", [GPipe(), OneFOneB(), Interleaved(), ZeroBubble(stages_per_rank=3), ZeroBubble()])
def test_no_schedule_waits_for_itself(schedule, ranks):
    for count in (ranks, 4 * ranks):
        assert not any(run_with_blocking_transfers(schedule.timetable(ranks, count)))
        assert not any(run_with_blocking_transfers(Timetable.forward_only(ranks, schedule.stages(ranks), count)))
