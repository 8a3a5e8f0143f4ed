"""One run of one contender: what it is asked to do, and what is measured on its ranks."""

import json
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.processes import wait_for_turn
from benchmarks.workloads import Workload

# From a global batch to this rank's loss, and the gradient norm before clipping.
Step = Callable[[dict[str, Tensor]], tuple[Tensor, SupportsFloat]]
MIB = 2**20


@dataclass(frozen=True)
class Run:
    """What each contender is asked to do."""

    workload: Workload
    ranks: int
    device: str
    bf16: bool
    compile: bool
    warmup: int
    steps: int
    timeout_s: float
    log: Path
    trace_tensors: bool = False
    """Follow tensor allocations up to the end of the warm-up. That costs memory, so it is for runs that ignore RSS."""


@dataclass
class RankRecord:
    """Times are seconds, memory is MiB, and lists have an entry for each step, warm-up included."""

    first_step_at: float = 0.0
    step_s: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    memory_mib: list[float] = field(default_factory=list)
    peak_memory_mib: float = 0.0
    resting_tensor_mib: float | None = None
    peak_tensor_mib: float | None = None


@dataclass
class Measurement:
    """The ranks' records as one: a step lasts as long as on its slowest rank, and memory is the largest rank's."""

    ranks: int
    first_step_s: float
    step_s: list[float]
    losses: list[float]
    grad_norms: list[float]
    memory_mib: list[float]
    peak_memory_mib: float
    resting_tensor_mib: list[float | None]
    peak_tensor_mib: list[float | None]
    plan: dict[str, Any] | None = None

    @classmethod
    def of(cls, records: Sequence[RankRecord], run: Run, started_at: float) -> "Measurement":
        def across_ranks(name: str, combine: Callable[[Any], float]) -> list[float]:
            """One figure for each step, from the records' lists of this name."""
            by_rank = [getattr(record, name) for record in records]
            return [combine(values) for values in zip(*by_rank, strict=True)]

        return cls(
            ranks=len(records),
            first_step_s=max(record.first_step_at for record in records) - started_at,
            step_s=across_ranks("step_s", max)[run.warmup :],
            losses=across_ranks("losses", statistics.fmean),
            grad_norms=across_ranks("grad_norms", statistics.fmean),
            memory_mib=across_ranks("memory_mib", max),
            peak_memory_mib=max(record.peak_memory_mib for record in records),
            resting_tensor_mib=[record.resting_tensor_mib for record in records],
            peak_tensor_mib=[record.peak_tensor_mib for record in records],
        )


def train(run: Run, make_step: Callable[[Run, torch.device], Step]) -> RankRecord:
    """Set a contender up on this rank and time its steps, one in each turn."""
    device = torch.device(f"cuda:{dist.get_rank()}" if run.device == "cuda" else "cpu")
    record = RankRecord()
    tracing = _traced(record, device) if run.trace_tensors else nullcontext(nullcontext)
    with tracing as measured:
        step = make_step(run, device)
        for index in range(run.warmup - 1):
            _time_step(step, run.workload.batch(index), device, record)
        with measured():
            _time_step(step, run.workload.batch(run.warmup - 1), device, record)
    for index in range(run.warmup, run.warmup + run.steps):
        wait_for_turn()
        _time_step(step, run.workload.batch(index), device, record)
    record.peak_memory_mib = peak_bytes(device) / MIB
    return record


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # macOS counts bytes, and Linux KiB.
    return peak if sys.platform == "darwin" else 1024 * peak


def _bytes_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated()
    return psutil.Process().memory_info().rss


def matrix_product_rate(device: str, bf16: bool) -> float:
    """Return the best FLOP/s that this rank reaches, while the other ranks try the same."""
    best = 0.0
    # A CPU without bf16 instructions does bf16's work fastest in fp32.
    dtypes = [torch.float32, torch.bfloat16] if bf16 else [torch.float32]
    for dtype in dtypes:
        for size in (512, 1024, 2048, 4096, 8192):
            left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
            dist.barrier()
            times = []
            for _ in range(5):
                start = _now(left.device)
                torch.mm(left, right, out=out)
                times.append(_now(left.device) - start)
            best = max(best, 2 * size**3 / min(times))
            # Larger products would only take longer. All ranks must stop at the same size.
            slowest = torch.tensor(min(times))
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            if slowest > 0.02:
                break
    return best


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()


def _time_step(step: Step, batch: dict[str, Tensor], device: torch.device, record: RankRecord) -> None:
    start = _now(device)
    loss, grad_norm = step(batch)
    end = _now(device)
    record.first_step_at = record.first_step_at or end
    record.step_s.append(end - start)
    record.losses.append(float(loss))
    record.grad_norms.append(float(grad_norm))
    record.memory_mib.append(_bytes_in_use(device) / MIB)


def _traced(record: RankRecord, device: torch.device) -> AbstractContextManager[Callable[[], Any]]:
    """A context that gives another, for one step. The bytes in tensors at its start and its peak go in the record."""
    if device.type == "cuda":
        return nullcontext(lambda: _measured_on_gpu(record))
    return _traced_on_cpu(record)


@contextmanager
def _measured_on_gpu(record: RankRecord) -> Iterator[None]:
    torch.cuda.reset_peak_memory_stats()
    record.resting_tensor_mib = torch.cuda.memory_allocated() / MIB
    yield
    record.peak_tensor_mib = torch.cuda.max_memory_allocated() / MIB


@contextmanager
def _traced_on_cpu(record: RankRecord) -> Iterator[Callable[[], Any]]:
    """A CPU's allocator keeps no count, so the profiler follows every allocation from the set-up on."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield lambda: record_function("measured step")
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    record.resting_tensor_mib, record.peak_tensor_mib = _replay(events)


def _replay(events: list[dict[str, Any]]) -> tuple[float, float]:
    """The MiB in live tensors when the measured step starts, and the most from then on."""
    start = next(event["ts"] for event in events if event.get("name") == "measured step")
    allocations = [event for event in events if event.get("name") == "[memory]"]
    live: dict[int, int] = {}  # the size at each address
    total = resting = peak = 0
    for event in sorted(allocations, key=lambda event: event["ts"]):
        # A negative size is a release.
        address = event["args"]["Addr"]
        size = event["args"]["Bytes"]
        total -= live.pop(address, 0)
        if size > 0:
            live[address] = size
            total += size
        if event["ts"] < start:
            resting = total
        else:
            peak = max(peak, total)
    return resting / MIB, max(peak, resting) / MIB
