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
        return [time for measurement in self.measurements for time in measurement.step_s]

    @property
    def step_s(self) -> float:
        return statistics.median(self.times)

    @property
    def peak_memory_mib(self) -> float:
        return statistics.median(measurement.peak_memory_mib for measurement in self.measurements)


@dataclass
class Comparison:
    run: Run
    contenders: list[Contender]
    flops_per_step: float
    flops_per_s: float
    """The matrix-product rate of all the ranks together."""

    def heats(self, together: int) -> Iterator[list[Contender]]:
        """The groups that take turns. Each starts with the same contender, which the others are timed against."""
        if together < 1:
            yield from ([one] for one in self.contenders if not one.failure)
            return
        first, *others = self.contenders
        others = [other for other in others if not other.failure]
        for start in range(0, len(others) or 1, together):
            if heat := [one for one in (first, *others[start : start + together]) if not one.failure]:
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
                contender.paces += [own / other for own, other in zip(result.step_s, yardstick.step_s, strict=True)]

    def rows(self) -> list[dict[str, Any]]:
        done = [contender for contender in self.contenders if contender.measurements]
        peers = [contender for contender in done if contender.is_peer]
        # One process is a yardstick for speed, but has no ranks to share memory or traffic with.
        rivals = [peer for peer in peers if peer.measurements[0].ranks == self.run.ranks]
        return [
            {
                "name": contender.name,
                "step_s": contender.step_s,
                "step_s_quartiles": _quartiles(contender.times),
                "time_vs_first_quartiles": _quartiles(contender.paces) if contender.paces else None,
                "time_vs_first": contender.pace if contender.paces else None,
                "peak_memory_mib": contender.peak_memory_mib,
                "first_step_s": statistics.median(run.first_step_s for run in contender.measurements),
                "share_of_matrix_rate": self.flops_per_step / contender.step_s / self._rate(contender),
                "speed_vs_fastest_peer": _speed(contender, peers),
                "speed_vs_fastest_parallel_peer": _speed(contender, rivals),
                "memory_vs_leanest_peer": (
                    contender.peak_memory_mib / min(peer.peak_memory_mib for peer in peers) if peers else None
                ),
                "last_loss": contender.measurements[0].losses[-1],
                **_agreement(contender, (peers or done)[0]),
            }
            for contender in done
        ]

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
        header = ["", "Step, s (quartiles)", "Time vs first row (quartiles)", "Peak MiB per rank", "First step, s"]
        header += ["Share of matrix rate"]
        header += ["Speed vs fastest peer", f"vs fastest {self.run.ranks}-rank peer", "Memory vs leanest peer"]
        rows = self.rows()
        notes = [
            f"The machine multiplies matrices at {self.flops_per_s / 1e9:,.0f} GFLOP/s, "
            f"which would take {self.flops_per_step / self.flops_per_s:.3g} s a step."
        ]
        notes += [f"{one.name} could not run: {one.failure}" for one in self.contenders if one.failure]
        cells = table([*header, "Last loss", "Learns the same (loss, norm)"], map(_cells, rows))
        return "\n\n".join([heading(self.run), cells, *notes])

    def _rate(self, contender: Contender) -> float:
        # One process gets all the cores, but only one of the GPUs.
        return self.flops_per_s * (contender.measurements[0].ranks / self.run.ranks if self.run.device == "cuda" else 1)


def _agreement(contender: Contender, reference: Contender) -> dict[str, Any]:
    expected = reference.measurements[0]
    loss = max(_deviation(run.losses, expected.losses) for run in contender.measurements)
    norm = max(_deviation(run.grad_norms, expected.grad_norms) for run in contender.measurements)
    loss_bound, norm_bound = _TOLERANCES["bf16" if contender.bf16 or reference.bf16 else "fp32"]
    agrees = loss <= loss_bound and norm <= norm_bound
    return {
        "agrees": None if agrees and contender is reference else agrees,
        "loss_deviation": loss,
        "grad_norm_deviation": norm,
    }


def _deviation(actual: Sequence[float], expected: Sequence[float]) -> float:
    gaps = [abs(left - right) / abs(right) for left, right in zip(actual, expected, strict=True)]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def _quartiles(times: Sequence[float]) -> list[float]:
    return statistics.quantiles(times, method="inclusive")[::2] if len(times) > 1 else [times[0], times[0]]


def _speed(contender: Contender, peers: Sequence[Contender]) -> float | None:
    paced = all(one.paces for one in (contender, *peers))
    own, *others = (one.pace if paced else one.step_s for one in (contender, *peers))
    return min(others) / own if others else None


def _cells(row: dict[str, Any]) -> list[str]:
    (low, high), pace = row["step_s_quartiles"], row["time_vs_first"]
    ratios = [row[key] for key in ("speed_vs_fastest_peer", "speed_vs_fastest_parallel_peer", "memory_vs_leanest_peer")]
    verdict = f"{'yes' if row['agrees'] else 'NO'} ({row['loss_deviation']:.0e}, {row['grad_norm_deviation']:.0e})"
    return [
        row["name"],
        f"{row['step_s']:.3g} ({low:.3g} to {high:.3g})",
        "{:.2f} ({:.2f} to {:.2f})".format(pace, *row["time_vs_first_quartiles"]) if pace else "",
        f"{row['peak_memory_mib']:,.0f}",
        f"{row['first_step_s']:.1f}",
        f"{row['share_of_matrix_rate']:.0%}",
        *("" if ratio is None else f"{ratio:.2f}" for ratio in ratios),
        f"{row['last_loss']:.4f}",
        "reference" if row["agrees"] is None else verdict,
    ]
