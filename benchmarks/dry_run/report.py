"""The dry run's tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from benchmarks.dry_run.step import Measurement

_GIB = 2**30
_ROWS: dict[str, tuple[Callable[[Measurement], float | None], str]] = {
    "launches": (lambda run: run.counts.launches.total(), ",d"),
    "  GiB read and written": (lambda run: run.counts.moved_bytes / _GIB, ",.1f"),
    "  copies on the device": (lambda run: run.counts.copies, ",d"),
    "    GiB": (lambda run: run.counts.copied_bytes / _GIB, ".3f"),
    "  copies to or from the host": (lambda run: run.counts.transfers, ",d"),
    "    MiB": (lambda run: run.counts.transferred_bytes / 2**20, ",.2f"),
    "device messages": (lambda run: run.counts.collectives.total(), ",d"),
    "  GiB": (lambda run: run.counts.collective_bytes / _GIB, ".3f"),
    "host messages": (lambda run: run.counts.host_messages.total(), ",d"),
    "waits": (lambda run: run.counts.waits.total(), ",d"),
    "host time, ms": (lambda run: 1000 * run.host_seconds, ",.0f"),
    "peak, GiB": (lambda run: run.counts.peak_bytes / _GIB, ".3f"),
    "predicted, GiB": (lambda run: run.predicted_bytes and run.predicted_bytes / _GIB, ".3f"),
    "predicted / peak": (lambda run: run.predicted_bytes and run.predicted_bytes / run.counts.peak_bytes, ".3f"),
}


def table(runs: dict[str, Measurement]) -> str:
    """A column for each mesh. Those after the first also give their ratio to it."""
    lines = [f"{'mesh':30}" + "".join(f"{mesh:>22}" for mesh in runs)]
    for label, (read, style) in _ROWS.items():
        values = [read(run) for run in runs.values()]
        line = f"{label:30}"
        for column, value in enumerate(values):
            cell = "-" if value is None else format(value, style)
            if column and value is not None and values[0]:
                cell += f" ({value / values[0]:.2f}x)"
            line += f"{cell:>22}"
        lines.append(line)
    return "\n".join(lines)


def details(run: Measurement, wanted: list[str], top: int) -> str:
    counts = run.counts
    lines = [run.plan_summary, f"The peak falls at {counts.peak_site}."]
    if not run.steady:
        lines.append("The counts were still changing from step to step.")
    if counts.waits:
        lines += _ranking("Waits", _by_both(counts.waits), top)
    if "operators" in wanted:
        by_operator: Counter[str] = Counter()
        for (_, operator), count in counts.launches.items():
            by_operator[operator] += count
        lines += _ranking("Launches by operator", by_operator, top)
    if "lines" in wanted:
        lines += _ranking("Launches by line", _by_site(counts.launches), top)
    if "messages" in wanted:
        lines += _ranking("Device messages", _by_both(counts.collectives), top)
        lines += _ranking("Host messages", _by_both(counts.host_messages), top)
    if "memory" in wanted:
        lines += _memory(run, top)
    return "\n".join(lines)


def _by_both(counts: Counter[tuple[str, str]]) -> Counter[str]:
    return Counter({f"{site}  {what}": count for (site, what), count in counts.items()})


def _by_site(launches: Counter[tuple[str, str]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    operators: dict[str, list[str]] = {}
    for (site, operator), count in launches.most_common():
        totals[site] += count
        operators.setdefault(site, []).append(operator)
    return Counter({f"{site}  {', '.join(operators[site])}": count for site, count in totals.items()})


def _ranking(title: str, counts: Counter[str], top: int) -> list[str]:
    lines = [f"\n{title}"]
    for name, count in counts.most_common(top):
        lines.append(f"{count:10,d}  {name}")
    if rest := sum(count for _, count in counts.most_common()[top:]):
        lines.append(f"{rest:10,d}  others")
    return lines


def _memory(run: Measurement, top: int) -> list[str]:
    nbytes: Counter[str] = Counter()
    blocks: Counter[str] = Counter()
    for lifetime in run.alive_at_peak:
        name = f"{lifetime.site}  {str(lifetime.dtype).removeprefix('torch.')}"
        nbytes[name] += lifetime.nbytes
        blocks[name] += 1
    lines = ["\nAlive at the peak, by where it was allocated: MiB, allocations"]
    for name, size in nbytes.most_common(top):
        lines.append(f"{size / 2**20:10,.1f} {blocks[name]:5d}  {name}")
    if rest := sum(size for _, size in nbytes.most_common()[top:]):
        lines.append(f"{rest / 2**20:10,.1f}        others")
    return lines
