"""The figures that a plan reports for its final choices."""

from __future__ import annotations

from colo.planner.cost.prices import Transfer
from colo.planner.estimate import CollectiveTotal, Estimate, StageEstimate
from colo.planner.search.accounts import Accounts
from colo.planner.search.nodes import Choices
from colo.planner.search.timing import StepTime, step_time


def predict(accounts: Accounts, choices: Choices) -> Estimate:
    memories = []
    device_bytes = [0.0] * accounts.positions
    for peak in accounts.peaks:
        memory = accounts.memory(choices, peak)
        memories.append(memory)
        device_bytes[peak.position] = max(device_bytes[peak.position], sum(memory.values()))

    time = step_time(accounts, choices)
    busy_share = accounts.micro_batches * sum(time.forward_s + time.backward_s) / (accounts.positions * time.passes_s)
    return Estimate(
        step_s=time.step_s,
        memory=max(memories, key=lambda by_kind: sum(by_kind.values())),
        traffic=_traffic(accounts, choices),
        stages=_stages(accounts, time, device_bytes),
        bubble=max(1 - busy_share, 0.0),
    )


def _stages(accounts: Accounts, time: StepTime, device_bytes: list[float]) -> list[StageEstimate]:
    segments = accounts.space.segments
    stages = []
    for stage in range(accounts.timetable.stages):
        own = [segment for segment, its_stage in zip(segments, accounts.stages, strict=True) if its_stage == stage]
        stages.append(
            StageEstimate(
                modules=list(dict.fromkeys(segment.name for segment in own if segment.has_weights)),
                forward_s=time.forward_s[stage],
                backward_s=time.backward_s[stage],
                memory_bytes=device_bytes[stage % accounts.positions],
            )
        )
    return stages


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

    for cost, segments in accounts.space.costs(choices):
        backward_passes = len(segments)
        forward_passes = len(segments) + accounts.count_recomputed(segments) * cost.is_repeated
        for transfer in cost.transfers:
            passes = backward_passes if transfer.backward else forward_passes
            add(transfer, accounts.micro_batches * passes)
        for transfer in cost.step_transfers:
            add(transfer, len(segments))
    return dict(sorted(totals.items()))
