"""The figures that a plan reports for its final choices.

The solver minimises the work of all stages together. Here the schedule is played through, so the bubble counts too.
"""

from __future__ import annotations

from colo.planner.cost.prices import Transfer
from colo.planner.estimate import CollectiveTotal, Estimate, StageEstimate
from colo.planner.search.accounts import Accounts
from colo.planner.search.nodes import Choices


def predict(accounts: Accounts, choices: Choices) -> Estimate:
    memories = []
    device_bytes = [0.0] * accounts.positions
    for peak in accounts.peaks:
        memory = accounts.memory(choices, peak)
        memories.append(memory)
        device_bytes[peak.position] = max(device_bytes[peak.position], sum(memory.values()))

    stages = _stages(accounts, choices, device_bytes)
    forward_s = [stage.forward_s for stage in stages]
    backward_s = [stage.backward_s for stage in stages]
    passes_s = accounts.timetable.duration(forward_s, backward_s)
    busy_share = accounts.micro_batches * sum(forward_s + backward_s) / (accounts.positions * passes_s)
    return Estimate(
        step_s=passes_s + _update_seconds(accounts, choices),
        memory=max(memories, key=lambda by_kind: sum(by_kind.values())),
        traffic=_traffic(accounts, choices),
        stages=stages,
        bubble=max(1 - busy_share, 0.0),
    )


def _stages(accounts: Accounts, choices: Choices, device_bytes: list[float]) -> list[StageEstimate]:
    forward_s, backward_s = accounts.segment_seconds(choices)
    segments = accounts.space.segments
    stages = []
    for stage in range(accounts.timetable.stages):
        numbers = [number for number in range(len(segments)) if accounts.stages[number] == stage]
        stages.append(
            StageEstimate(
                modules=[segments[number].name for number in numbers if segments[number].has_weights],
                forward_s=sum(forward_s[number] for number in numbers),
                backward_s=sum(backward_s[number] for number in numbers),
                memory_bytes=device_bytes[stage % accounts.positions],
            )
        )
    return stages


def _update_seconds(accounts: Accounts, choices: Choices) -> float:
    """The work that is done once a step, such as reducing gradients and updating, on the device that has most."""
    seconds = [0.0] * accounts.positions
    for cost, segments in accounts.costs(choices):
        for segment in segments:
            seconds[accounts.position_of(segment)] += cost.step_s
    return max(seconds)


def _traffic(accounts: Accounts, choices: Choices) -> dict[tuple[int, str], CollectiveTotal]:
    """One rank's collectives in a step, averaged over the pipeline's positions."""
    totals: dict[tuple[int, str], CollectiveTotal] = {}

    def add(transfer: Transfer, count: int) -> None:
        times = count / accounts.positions
        key = (transfer.axis, transfer.move)
        before = totals.get(key, CollectiveTotal(0.0, 0.0))
        totals[key] = CollectiveTotal(
            size_bytes=before.size_bytes + transfer.size_bytes * times,
            seconds=before.seconds + transfer.seconds * times,
        )

    for cost, segments in accounts.costs(choices):
        backward_passes = len(segments)
        forward_passes = len(segments) + accounts.count_recomputed(segments)
        for transfer in cost.transfers:
            passes = backward_passes if transfer.backward else forward_passes
            add(transfer, accounts.micro_batches * passes)
        for transfer in cost.step_transfers:
            add(transfer, len(segments))
    return dict(sorted(totals.items()))
