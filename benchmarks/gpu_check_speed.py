"""One side of `make gpu-check`'s benchmark: a Llama of about 1B parameters, under colo or under plain PyTorch.

Both sides start from the same weights, see the same batches, and clip and apply AdamW in fp32.
"""

import argparse
import json
import os
import resource
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from colo.launch.forking import lasting_imports

with lasting_imports():
    import torch
    import torch.distributed as dist
    from torch import Tensor, nn
    from transformers import AutoModelForCausalLM, LlamaConfig

    import colo
    from colo.launch.host import stay_forkable, threads_per_rank
    from colo.launch.processes import preload, run_in_children
    from colo.models.skeleton import Blueprint
    from colo.optim import AdamW

WARMUP_STEPS, TIMED_STEPS = 5, 20
LEARNING_RATE, WEIGHT_DECAY, CLIP_NORM = 5e-5, 0.1, 1.0
_USABLE_MEMORY = 0.7

Step = Callable[[dict[str, Tensor]], Tensor]  # from a global batch to this rank's loss


@dataclass(frozen=True)
class Workload:
    """A Llama's shape, and each rank's share of a batch."""

    layers: int = 16
    width: int = 2048
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 32_000
    length: int = 2048
    rows: int = 4  # on each rank

    @property
    def parameters(self) -> int:
        attention = 2 * self.width**2 * (self.heads + self.kv_heads) // self.heads
        return self.vocabulary * self.width + self.layers * (attention + 12 * self.width**2)

    @property
    def plain_bytes(self) -> int:
        """A generous estimate of the plain loop's peak: fp32 state, autocast's copies, activations and logits."""
        for_a_token = 64 * self.width * self.layers + 12 * self.vocabulary
        return 20 * self.parameters + self.rows * self.length * for_a_token

    def config(self) -> LlamaConfig:
        return LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=4 * self.width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            max_position_embeddings=self.length,
            tie_word_embeddings=True,
            use_cache=False,
        )

    def batch(self, step: int, ranks: int) -> Tensor:
        """Low ids are the common ones, so that there is something to learn."""
        draws = torch.rand(ranks * self.rows, self.length, generator=torch.Generator().manual_seed(step))
        return (self.vocabulary**draws).long() - 1


_REHEARSAL = Workload(layers=2, width=64, heads=4, kv_heads=2, vocabulary=256, length=32, rows=2)  # for CPU ranks


def sized_for(memory_bytes: int, precision: str) -> Workload:
    """The full workload, or the nearest to it that the plain loop can hold: fewer rows first, then fewer layers."""
    workload = Workload()
    if precision == "fp16":
        # These GPUs have no flash attention, and PyTorch's other fast kernel cannot share keys between heads.
        workload = replace(workload, kv_heads=workload.heads)
    while workload.plain_bytes > _USABLE_MEMORY * memory_bytes and workload.layers > 1:
        if workload.rows > 1:
            workload = replace(workload, rows=workload.rows // 2)
        else:
            workload = replace(workload, layers=workload.layers - 1)
    return workload


def starting_weight(name: str, shape: torch.Size, device: torch.device) -> Tensor:
    """Drawn on the device, which takes a GPU a hundredth of the host's time."""
    if len(shape) == 1:
        return torch.ones(shape, device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(shape, device=device).normal_(std=0.02, generator=generator)


def colo_step(
    workload: Workload, precision: str, device: torch.device, example: dict[str, Tensor], compiles: bool = True
) -> Step:
    """What `train.py precision=... train.compile=...` runs, with the planner left to choose the layout."""
    model = Blueprint(AutoModelForCausalLM, workload.config(), trust_remote_code=False, seed=0).build()
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    engine = colo.prepare(
        model,
        AdamW(lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY),
        example_batch=example,
        weights=lambda name: starting_weight(name, shapes[name], device).cpu(),
        precision=precision,
        compile=compiles,
        clip_norm=CLIP_NORM,
        targets="next_token",
        device=device.type,
    )
    if dist.get_rank() == 0:
        print(engine.plan.summary(), flush=True)
    return lambda batch: engine.step(batch).loss


def plain_step(workload: Workload, precision: str, device: torch.device, example: dict[str, Tensor]) -> Step:
    """Compiled as torchtitan compiles: each block, and the loss. The whole model would take minutes."""
    with device:
        model = AutoModelForCausalLM.from_config(workload.config(), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.detach().copy_(starting_weight(name, parameter.shape, device))
    for module in (*model.model.layers, model.model.norm):
        module.compile()
    model.loss_function = torch.compile(model.loss_function)
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def step(batch: dict[str, Tensor]) -> Tensor:
        rows = batch["input_ids"].chunk(ranks)[rank].to(device, non_blocking=True)
        with torch.autocast(device.type, torch.float16 if precision == "fp16" else torch.bfloat16):
            loss = model(input_ids=rows, labels=rows).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


# "before" is "uncompiled" under another checkout's package, which the caller puts first on the path.
_UNCOMPILED = partial(colo_step, compiles=False)
_SIDES = {"colo": colo_step, "plain": plain_step, "uncompiled": _UNCOMPILED, "before": _UNCOMPILED}


def _join_ranks(device_type: str, store: str, rank: int, ranks: int) -> torch.device:
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(threads_per_rank(ranks))
    if device_type == "cuda":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl"
    else:
        device = torch.device("cpu")
        backend = "gloo"
    dist.init_process_group(backend, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    return device


def _make_batches(workload: Workload, ranks: int, pinned: bool) -> list[dict[str, Tensor]]:
    """Every step's global batch, made ahead so that making it is not timed."""
    batches = []
    for number in range(WARMUP_STEPS + TIMED_STEPS):
        ids = workload.batch(number, ranks)
        batch = {"input_ids": ids, "labels": ids.clone()}
        if pinned:
            batch = {key: value.pin_memory() for key, value in batch.items()}
        batches.append(batch)
    return batches


def _measure(arguments: argparse.Namespace, store: str, rank: int, abort: object) -> dict[str, Any]:
    """On each rank: train, and return the figures for the report."""
    ranks = arguments.ranks
    on_gpu = arguments.device == "cuda"
    device = _join_ranks(arguments.device, store, rank, ranks)
    workload = sized_for(arguments.memory_bytes, arguments.precision) if on_gpu else _REHEARSAL
    batches = _make_batches(workload, ranks, pinned=on_gpu)
    step = _SIDES[arguments.side](workload, arguments.precision, device, batches[0])

    losses = [step(batch) for batch in batches[:WARMUP_STEPS]]
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()  # compiling tries kernels on buffers of its own
    start = _when_all_are_idle(device)
    losses += [step(batch) for batch in batches[WARMUP_STEPS:]]
    step_s = (_when_all_are_idle(device) - start) / TIMED_STEPS

    peak = torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    launches = _launches(partial(step, batches[0]), on_gpu)
    peaks = torch.tensor([peak])
    mean_losses = torch.stack(losses).float().cpu() / ranks
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    dist.all_reduce(mean_losses)
    dist.destroy_process_group()
    return {
        "workload": asdict(workload) | {"parameters": workload.parameters},
        "step_s": step_s,
        "tokens_per_s": ranks * workload.rows * workload.length / step_s,
        "peak_bytes": peaks.item(),
        "launches": launches,
        "losses": mean_losses.tolist(),
    }


def _launches(step: Callable[[], Any], on_gpu: bool) -> int:
    """The kernels and copies of one more step. A rehearsal counts the CPU's operators instead."""
    kind = "CUDA" if on_gpu else "CPU"
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        step()
        if on_gpu:
            torch.cuda.synchronize()
    return sum(event.device_type.name == kind for event in profile.events())


def _when_all_are_idle(device: torch.device) -> float:
    """The time at which every rank has finished all that it has queued."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    dist.all_reduce(torch.zeros(1))
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=list(_SIDES))
    parser.add_argument("result", type=Path, help="the JSON file to write")
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--ranks", type=int, required=True)
    parser.add_argument("--precision", choices=["bf16", "fp16"], required=True)
    parser.add_argument("--memory-bytes", type=int, required=True, help="of the smallest GPU")
    arguments = parser.parse_args()
    stay_forkable()
    preload()
    with tempfile.TemporaryDirectory() as folder:
        names = [f"rank {rank}" for rank in range(arguments.ranks)]
        result = run_in_children(partial(_measure, arguments, f"{folder}/store"), names)
    arguments.result.write_text(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
