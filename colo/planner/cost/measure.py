"""Time this machine's products, memory, operator calls and local link, in a second or two."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from colo import compat

_GPU_LATENCY_US = 10.0
_CHAINED_CALLS = 200
_UNSEEN_LINK_GB_PER_S = 12.5  # PCIe 3, the slowest link that GPUs of one host are likely to have


def measure(device_type: str, threads: int) -> dict[str, float]:
    """Fields of `Cluster`, for a rank with this many threads."""
    try:
        with _using_threads(threads):
            figures = _compute(device_type)
            if device_type == "cpu":
                return figures | _loopback()
            return figures | _peer_copy()
    finally:
        if device_type == "cuda":
            torch.cuda.empty_cache()  # under torchrun, some of it lies on another rank's GPU


def cpu_tflops_now(threads: int) -> float:
    """A quick look at `tflops_fp32` alone: a few products, where `measure` takes a second or two."""
    with _using_threads(threads):
        return _tflops("cpu", torch.float32, rounds=2)


@contextmanager
def _using_threads(threads: int) -> Iterator[None]:
    """0 leaves the number of threads as it is."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _seconds(work: Callable[[], Any], device_type: str = "cpu", rounds: int = 9) -> float:
    """How long `work` takes once warm: the lower quartile, which other programs on the machine disturb little."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        work()
        if device_type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return sorted(times[1:])[rounds // 4]


def _tflops(device: str, dtype: torch.dtype, rounds: int = 9) -> float:
    """The rate of a square matrix product, which takes 2 * side**3 operations."""
    side = 768 if device == "cpu" else 4096
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    result = torch.empty_like(matrix)
    return 2e-12 * side**3 / _seconds(lambda: torch.mm(matrix, matrix.T, out=result), device, rounds)


def _compute(device: str) -> dict[str, float]:
    """The figures of one device."""
    fp32 = _tflops(device, torch.float32)
    if device == "cuda":
        # A GPU without bf16 trains in fp16, and has its fast 16-bit products only there.
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        half = _tflops(device, torch.bfloat16 if has_bf16 else torch.float16)
    elif compat.cpu_has_bf16():
        half = _tflops(device, torch.bfloat16)
    else:
        half = fp32  # the operands are widened for the product
    return {
        "tflops_fp32": fp32,
        "tflops_bf16": half,
        "op_overhead_us": _op_overhead_us(device),
        "memory_gb_per_s": _memory_gb_per_s(device),
    }


def _op_overhead_us(device: str) -> float:
    """The cost of calling an operator on a tensor too small to matter, averaged over forward and backward."""

    def forward_and_backward() -> None:
        x = torch.ones(4, device=device, requires_grad=True) * 1
        for _ in range(_CHAINED_CALLS):
            x = torch.ops.aten.mul.Tensor(x, x)
        x.sum().backward()

    with torch.enable_grad():
        return 1e6 * _seconds(forward_and_backward, device) / (2 * _CHAINED_CALLS)


def _memory_gb_per_s(device: str) -> float:
    """By an in-place sum of two vectors too large for the cache, which reads both and writes one."""
    length = 2**23 if device == "cpu" else 2**26
    total, addend = torch.ones(2, length, device=device)
    return 1e-9 * 3 * total.nbytes / _seconds(lambda: total.add_(addend), device)


def _loopback() -> dict[str, float]:
    """The link between two CPU ranks on this host. Two threads stand in for them, so that no process starts."""
    store = torch.distributed.HashStore()
    large_elements = 2**21

    def time_exchanges(me: int) -> tuple[float, float]:
        group = compat.loopback_group(store, me, 2)

        def exchange(mine: torch.Tensor, theirs: torch.Tensor) -> None:
            for work in (group.recv([theirs], 1 - me, 0), group.send([mine], 1 - me, 0)):
                work.wait()

        def seconds_for(elements: int) -> float:
            mine, theirs = torch.ones(2, elements)
            return _seconds(functools.partial(exchange, mine, theirs), rounds=31)

        return seconds_for(16), seconds_for(large_elements)

    with ThreadPoolExecutor(2) as pool:
        (small_s, large_s), _ = pool.map(time_exchanges, range(2))
    return {
        # Ranks never arrive quite together, and a collective also packs and adds: about two more messages' worth.
        "intra_host_latency_us": 1e6 * 3 * small_s,
        "intra_host_gb_per_s": 1e-9 * 4 * large_elements / large_s,
    }


def _peer_copy() -> dict[str, float]:
    """The link between two GPUs of this host, by a copy from the first to the second."""
    if torch.cuda.device_count() < 2:
        # A copy within one GPU runs at the speed of its memory, which says nothing of any link.
        return {"intra_host_latency_us": _GPU_LATENCY_US, "intra_host_gb_per_s": _UNSEEN_LINK_GB_PER_S}
    source = torch.ones(1 << 25, device="cuda:0")
    target = torch.empty_like(source, device="cuda:1")

    def copy() -> None:
        target.copy_(source)
        torch.cuda.synchronize(target.device)

    seconds = _seconds(copy, "cuda")
    return {"intra_host_latency_us": _GPU_LATENCY_US, "intra_host_gb_per_s": 1e-9 * source.nbytes / seconds}
