"""Turn the contenders' measurements on one workload into a table and a verdict."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from benchmarks.options import heading, table
from benchmarks.processes import Failed
from benchmarks.runs import Measurement, Run

# Relative bounds on every step's loss and gradient norm. They are wider than the tests' because AdamW magnifies
# rounding from step to step. AdamW also hides a wrong gradient scale from the loss, which is why the norm is checked.
_TOLERANCES = {"fp32": (1e-4, 2e-3), "bf16": (5e-3, 5e-2)}


@dataclass
class Contender:
    """A variant of colo or a peer, with its measurements over all repeats."""

    name: str
    is_peer: bool
    bf16: bool
    measurements: list[Measurement] = field(default_factory=list)
    failure: str | None = None
    paces: list[float] = field(default_factory=list)
    """Each step's time over that of the first contender's step in the same round. The machine's drift cancels."""

    @property
    def pace(self) -> float:
        return statistics.median(self.paces)

    @property
    def times(self) -> list[float]:
        times = []
        for measurement in self.measurements:
            times += measurement.step_s
        return times

    @property
    def ranks(self) -> int:
        return self.measurements[0].ranks

    @property
    def step_s(self) -> float:
        return statistics.median(self.times)

    @property
    def peak_memory_mib(self) -> float:
        return statistics.median(measurement.peak_memory_mib for measurement in self.measurements)


@dataclass
class Comparison:
    """All contenders on one workload. The first is the yardstick that the others are timed against."""

    run: Run
    contenders: list[Contender]
    flops_per_step: float
    flops_per_s: float
    """The matrix-product rate of all the ranks together."""

    def heats(self, together: int) -> Iterator[list[Contender]]:
        """The groups that take turns: the yardstick, and up to ``together`` others. One that failed is left out."""
        if together < 1:
            for contender in self.contenders:
                if not contender.failure:
                    yield [contender]
            return
        yardstick = self.contenders[0]
        others = _without_failures(self.contenders[1:])
        # With no others, the yardstick still runs once.
        for start in range(0, max(len(others), 1), together):
            heat = _without_failures([yardstick, *others[start : start + together]])
            if heat:
                yield heat

    def record(self, heat: Sequence[Contender], results: Mapping[str, Measurement | Failed]) -> None:
        yardstick = results.get(self.contenders[0].name)
        for contender in heat:
            result = results[contender.name]
            if isinstance(result, Failed):
                contender.failure = str(result)
                continue
            contender.measurements.append(result)
            if isinstance(yardstick, Measurement):
                for own_s, yardstick_s in zip(result.step_s, yardstick.step_s, strict=True):
                    contender.paces.append(own_s / yardstick_s)

    def rows(self) -> list[dict[str, Any]]:
        """The figures of each contender that has run, as results.json holds them."""
        done = [contender for contender in self.contenders if contender.measurements]
        peers = [contender for contender in done if contender.is_peer]
        return [self._row(contender, peers, reference=(peers or done)[0]) for contender in done]

    def _row(self, contender: Contender, peers: Sequence[Contender], reference: Contender) -> dict[str, Any]:
        # One process is a yardstick for speed, but has no ranks to share memory or traffic with.
        parallel_peers = [peer for peer in peers if peer.ranks == self.run.ranks]
        pace = pace_quartiles = memory_ratio = None
        if contender.paces:
            pace = contender.pace
            pace_quartiles = quartiles(contender.paces)
        if peers:
            memory_ratio = contender.peak_memory_mib / min(peer.peak_memory_mib for peer in peers)
        return {
            "name": contender.name,
            "step_s": contender.step_s,
            "step_s_quartiles": quartiles(contender.times),
            "time_vs_first_quartiles": pace_quartiles,
            "time_vs_first": pace,
            "peak_memory_mib": contender.peak_memory_mib,
            "first_step_s": statistics.median(run.first_step_s for run in contender.measurements),
            "share_of_matrix_rate": self.flops_per_step / contender.step_s / self._rate(contender),
            "speed_vs_fastest_peer": _speed(contender, peers),
            "speed_vs_fastest_parallel_peer": _speed(contender, parallel_peers),
            "memory_vs_leanest_peer": memory_ratio,
            "last_loss": contender.measurements[0].losses[-1],
            **_agreement(contender, reference),
        }

    def is_sound(self) -> bool:
        """Whether every variant of colo ran, and nobody learned something else."""
        ran = not any(contender.failure for contender in self.contenders if not contender.is_peer)
        return ran and all(row["agrees"] is not False for row in self.rows())

    def to_dict(self) -> dict[str, Any]:
        return {
            "workload": asdict(self.run.workload),
            **{key: getattr(self.run, key) for key in ("ranks", "device", "bf16", "compile", "warmup", "steps")},
            "flops_per_step": self.flops_per_step,
            "flops_per_s": self.flops_per_s,
            "summary": self.rows(),
            "contenders": [asdict(contender) for contender in self.contenders],
        }

    def markdown(self) -> str:
        header = [
            "",
            "Step, s (quartiles)",
            "Time vs first row (quartiles)",
            "Peak MiB per rank",
            "First step, s",
            "Share of matrix rate",
            "Speed vs fastest peer",
            f"vs fastest {self.run.ranks}-rank peer",
            "Memory vs leanest peer",
            "Last loss",
            "Learns the same (loss, norm)",
        ]
        paragraphs = [
            heading(self.run),
            table(header, map(_cells, self.rows())),
            f"The machine multiplies matrices at {self.flops_per_s / 1e9:,.0f} GFLOP/s, "
            f"which would take {self.flops_per_step / self.flops_per_s:.3g} s a step.",
        ]
        for contender in self.contenders:
            if contender.failure:
                paragraphs.append(f"{contender.name} could not run: {contender.failure}")
        return "\n\n".join(paragraphs)

    def _rate(self, contender: Contender) -> float:
        """The matrix-product rate that is open to a contender. One process gets all the cores, but only one GPU."""
        if self.run.device == "cuda":
            return self.flops_per_s * contender.ranks / self.run.ranks
        return self.flops_per_s


def _without_failures(contenders: Sequence[Contender]) -> list[Contender]:
    return [contender for contender in contenders if not contender.failure]


def _agreement(contender: Contender, reference: Contender) -> dict[str, Any]:
    """How far the contender's losses and norms are from those of the reference's first run."""
    expected = reference.measurements[0]
    loss = max(_deviation(run.losses, expected.losses) for run in contender.measurements)
    norm = max(_deviation(run.grad_norms, expected.grad_norms) for run in contender.measurements)
    loss_bound, norm_bound = _TOLERANCES["bf16" if contender.bf16 or reference.bf16 else "fp32"]
    agrees: bool | None = loss <= loss_bound and norm <= norm_bound
    if agrees and contender is reference:
        agrees = None  # agreeing with itself shows nothing
    return {"agrees": agrees, "loss_deviation": loss, "grad_norm_deviation": norm}


def _deviation(actual: Sequence[float], expected: Sequence[float]) -> float:
    """The largest relative difference. A NaN counts as infinite, since ``max`` could pass over it."""
    gaps = [abs(left - right) / abs(right) for left, right in zip(actual, expected, strict=True)]
    if any(map(math.isnan, gaps)):
        return math.inf
    return max(gaps)


def quartiles(times: Sequence[float]) -> list[float]:
    """The lower and the upper one."""
    if len(times) == 1:
        return [times[0], times[0]]
    lower, _, upper = statistics.quantiles(times, method="inclusive")
    return [lower, upper]


def _speed(contender: Contender, peers: Sequence[Contender]) -> float | None:
    """How many times as fast as the fastest of these peers the contender is."""
    if not peers:
        return None
    if all(one.paces for one in (contender, *peers)):
        return min(peer.pace for peer in peers) / contender.pace
    return min(peer.step_s for peer in peers) / contender.step_s


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        row["name"],
        _with_quartiles(row["step_s"], row["step_s_quartiles"], ".3g"),
        _with_quartiles(row["time_vs_first"], row["time_vs_first_quartiles"], ".2f"),
        f"{row['peak_memory_mib']:,.0f}",
        f"{row['first_step_s']:.1f}",
        f"{row['share_of_matrix_rate']:.0%}",
        _ratio(row["speed_vs_fastest_peer"]),
        _ratio(row["speed_vs_fastest_parallel_peer"]),
        _ratio(row["memory_vs_leanest_peer"]),
        f"{row['last_loss']:.4f}",
        _verdict(row),
    ]


def _with_quartiles(median: float | None, quartiles: Sequence[float], style: str) -> str:
    if median is None:
        return ""
    lower, upper = quartiles
    return f"{median:{style}} ({lower:{style}} to {upper:{style}})"


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"


def _verdict(row: dict[str, Any]) -> str:
    if row["agrees"] is None:
        return "reference"
    answer = "yes" if row["agrees"] else "NO"
    return f"{answer} ({row['loss_deviation']:.0e}, {row['grad_norm_deviation']:.0e})"
