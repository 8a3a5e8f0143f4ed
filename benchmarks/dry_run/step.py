"""Prepare one rank's engine in a fake world, step it until it is steady, and measure a step."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import colo
from benchmarks.dry_run.counter import CountingGpu, Counts, Lifetime
from benchmarks.dry_run.host import SkipLargeHostWork
from benchmarks.pretend_cuda import plug_in
from colo.engine import make_plan

# Optimizer state appears in the first step, and the order of prefetches is learnt in the next ones.
_LEAST_WARM_UP, _MOST_WARM_UP = 2, 4


@dataclass
class Measurement:
    counts: Counts
    host_seconds: float
    predicted_bytes: float | None  # None if the plan was not priced
    alive_at_peak: list[Lifetime]
    steady: bool  # whether the counts had begun to repeat
    plan_summary: str


def measure(
    build_model: Callable[[], nn.Module],
    optimizer: Callable[..., torch.optim.Optimizer],
    setup: colo.Setup,
    batch: dict[str, Tensor],
    rank: int = 0,
    capability: tuple[int, int] = (9, 0),
    timed_steps: int = 3,
    predict: bool = True,
) -> Measurement:
    """Gives this process a pretend GPU for good. The model's weights may be on the meta device."""
    device = CountingGpu(capability)
    plug_in(device)
    plan = make_plan(build_model(), optimizer, setup, batch)
    if plan.estimate is None and predict:
        plan = make_plan(build_model(), optimizer, setup, batch, predict=True)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=rank, world_size=setup.mesh.size)
    try:
        with SkipLargeHostWork() if setup.offload else nullcontext():
            engine = _prepare(build_model(), optimizer, setup, batch, plan)
            pinned = {name: values.pin_memory() for name, values in batch.items()}  # as the trainer does
            seconds, steady = _step_until_steady(device, engine, pinned, timed_steps)
    finally:
        gc.unfreeze()
        dist.destroy_process_group()
    predicted = plan.estimate.memory_bytes if plan.estimate else None
    return Measurement(device.counts, seconds, predicted, device.alive_at_peak(), steady, plan.summary())


def _prepare(model: nn.Module, optimizer: Any, setup: colo.Setup, batch: Any, plan: Any) -> colo.Engine:
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    layouts = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    del tensors

    def read(name: str) -> Tensor:
        shape, dtype = layouts[name]
        return torch.empty(shape, dtype=dtype, device="cuda")

    engine = colo.prepare(model, optimizer, setup, example_batch=batch, weights=read, plan=plan)
    # As in a real run, the collector need not walk what start-up made.
    gc.collect()
    gc.freeze()
    return engine


def _step_until_steady(device: CountingGpu, engine: colo.Engine, batch: Any, timed_steps: int) -> tuple[float, bool]:
    """The least host time of ``timed_steps`` steps in a row with equal counts, and whether there were such steps."""
    for _ in range(_LEAST_WARM_UP):
        _step(device, engine, batch)
    times: list[float] = []
    for _ in range(_MOST_WARM_UP + timed_steps):
        previous = device.counts
        seconds = _step(device, engine, batch)
        times = [*times, seconds] if device.counts == previous else [seconds]
        if len(times) >= max(timed_steps, 2):
            return min(times), True
    return min(times), False


def _step(device: CountingGpu, engine: colo.Engine, batch: Any) -> float:
    """The processor time of one step, less that of the simulation."""
    device.start_counting()
    start, processor_start = time.perf_counter(), time.process_time()
    engine.step(batch)
    elapsed = time.perf_counter() - start
    # The processor's clock is too slow to read at each operator. It discounts the time that other processes took.
    running_share = min((time.process_time() - processor_start) / elapsed, 1.0) or 1.0
    return (elapsed - device.simulation.seconds) * running_share
