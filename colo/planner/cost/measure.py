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
_UNSEEN_LINK_GB_PER_S = 12.5  # PCIe 3, the slowest link that GPUs of one host are likely to have


def measure(device_type: str, threads: int) -> dict[str, float]:
    """Fields of `Cluster`, for a rank with this many threads."""
    try:
        with _using_threads(threads):
            return _compute(device_type) | (_loopback() if device_type == "cpu" else _peer_copy())
    finally:
        if device_type == "cuda":
            torch.cuda.empty_cache()  # under torchrun, some of it lies on another rank's GPU


def cpu_tflops_now(threads: int) -> float:
    """A quick look at `tflops_fp32` alone: a few products, where `measure` takes a second or two."""
    with _using_threads(threads):
        return _tflops("cpu", torch.float32, rounds=2)


@contextmanager
def _using_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _seconds(work: Callable[[], Any], device_type: str = "cpu", rounds: int = 9) -> float:
    """A low quantile, so that other programs on the machine disturb it little."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        work()
        if device_type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return sorted(times[1:])[rounds // 4]


def _tflops(device: str, dtype: torch.dtype, rounds: int = 9) -> float:
    side = 768 if device == "cpu" else 4096
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    result = torch.empty_like(matrix)
    return 2e-12 * side**3 / _seconds(lambda: torch.mm(matrix, matrix.T, out=result), device, rounds)


def _compute(device: str) -> dict[str, float]:
    def small_calls() -> None:
        x = torch.ones(4, device=device, requires_grad=True) * 1
        for _ in range(200):
            x = torch.ops.aten.mul.Tensor(x, x)
        x.sum().backward()

    large = torch.ones(2, 1 << (23 if device == "cpu" else 26), device=device)
    fp32 = half = _tflops(device, torch.float32)
    if device == "cuda":
        # A GPU without bf16 trains in fp16, and has its fast 16-bit products only there.
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        half = _tflops(device, torch.bfloat16 if has_bf16 else torch.float16)
    elif compat.cpu_has_bf16():
        half = _tflops(device, torch.bfloat16)
    with torch.enable_grad():
        overhead = _seconds(small_calls, device) / 400
    return {
        "tflops_fp32": fp32,
        "tflops_bf16": half,
        "memory_gb_per_s": 1.5e-9 * large.nbytes / _seconds(lambda: large[0].add_(large[1]), device),
        "op_overhead_us": overhead * 1e6,
    }


def _loopback() -> dict[str, float]:
    """Two threads stand in for two ranks, so that no process starts."""
    store = torch.distributed.HashStore()

    def rank(me: int) -> list[float]:
        group = compat.loopback_group(store, me, 2)

        def swap(mine: torch.Tensor, theirs: torch.Tensor) -> None:
            for work in (group.recv([theirs], 1 - me, 0), group.send([mine], 1 - me, 0)):
                work.wait()

        return [_seconds(functools.partial(swap, *torch.ones(2, size)), rounds=31) for size in (16, 1 << 21)]

    with ThreadPoolExecutor(2) as pool:
        (small, large), _ = pool.map(rank, range(2))
    # Ranks never arrive quite together, and a collective also packs and adds: about two more messages' worth.
    return {"intra_host_latency_us": 3e6 * small, "intra_host_gb_per_s": 1e-9 * (1 << 23) / large}


def _peer_copy() -> dict[str, float]:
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
