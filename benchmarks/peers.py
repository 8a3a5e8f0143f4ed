"""The peers, each set up as its own documentation advises.

A peer is a function from a run and a device to a step. A step takes the global batch, and returns this rank's mean loss
and the gradient norm before clipping.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from benchmarks.runs import Run, Step
from benchmarks.workloads import CLIP_NORM, LEARNING_RATE, WEIGHT_DECAY


def pytorch(run: Run, device: torch.device) -> Step:
    """One process, with no parallelism."""
    model = run.workload.model().to(device)
    return _plain_step(_compiled(model, run), run, device, run.bf16)


def ddp(run: Run, device: torch.device) -> Step:
    model = nn.parallel.DistributedDataParallel(run.workload.model().to(device), **_DDP_SETTINGS)
    return _plain_step(_compiled(model, run), run, device, run.bf16)


def fsdp2(run: Run, device: torch.device, reshard: bool) -> Step:
    """One group for each block. Unless they ``reshard``, blocks keep their gathered weights until backward."""
    model = run.workload.model()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if run.bf16 else MixedPrecisionPolicy()
    mesh = init_device_mesh(device.type, (run.ranks,))
    for block in _blocks(model):
        if run.compile:
            block.compile()
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    return _plain_step(model, run, device, autocast=False)


def megatron(run: Run, device: torch.device) -> Step:
    """Attention by heads, the MLP by features, and the embedding, head and loss by vocabulary."""
    model = run.workload.model().to(device)
    if not all(hasattr(getattr(block, "mlp", None), "gate_proj") for block in _blocks(model)):
        raise NotImplementedError("the hand-written plan covers only models laid out like Llama")
    tied = model.lm_head.weight is model.model.embed_tokens.weight
    plan = _megatron_plan(split_heads=model.config.num_key_value_heads % run.ranks == 0)
    parallelize_module(model, init_device_mesh(device.type, (run.ranks,)), plan, src_data_rank=None)
    if tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    if run.compile:
        # A compiled block gives no usable gradient for an input whose all-reduce is still in flight.
        model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: output.clone())
        for block in _blocks(model):
            block.compile()
    # Fused and foreach kernels take DTensors or plain tensors, never a mixture.
    sharded = [parameter for parameter in model.parameters() if isinstance(parameter, DTensor)]
    replicated = [parameter for parameter in model.parameters() if not isinstance(parameter, DTensor)]
    optimizer = _adamw([{"params": sharded}, {"params": replicated}])

    def step(batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        targets = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100).flatten().to(device)
        with _autocast(device, run.bf16):
            logits = model(input_ids=batch["input_ids"].to(device)).logits
        with loss_parallel():
            loss = nn.functional.cross_entropy(logits.float().flatten(0, 1), targets)
            del logits
            loss.backward()
        norm = _clip_mixed(sharded, replicated)
        optimizer.step()
        optimizer.zero_grad()
        return _whole(loss.detach()), norm

    return step


def _clip_mixed(sharded: list[Any], replicated: list[Any]) -> Tensor:
    """Clip the gradients of DTensors and plain tensors by their joint norm, and return it."""
    sharded_grads = [parameter.grad for parameter in sharded]
    replicated_grads = [parameter.grad for parameter in replicated]
    sharded_norm = _whole(nn.utils.get_total_norm(sharded_grads))
    norm = torch.stack([sharded_norm, nn.utils.get_total_norm(replicated_grads)]).norm()
    scale = (CLIP_NORM / (norm + 1e-6)).clamp(max=1.0)
    torch._foreach_mul_([grad.to_local() for grad in sharded_grads] + replicated_grads, scale)
    return norm


def accelerate(run: Run, device: torch.device) -> Step:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    accelerator = Accelerator(
        cpu=device.type == "cpu",
        mixed_precision="bf16" if run.bf16 else "no",
        dynamo_backend="inductor" if run.compile else "no",
        kwargs_handlers=[DistributedDataParallelKwargs(**_DDP_SETTINGS)],
    )
    model = run.workload.model().to(device)
    model, optimizer = accelerator.prepare(model, _adamw(model.parameters()))

    def step(batch: dict[str, Tensor]) -> tuple[Tensor, SupportsFloat]:
        optimizer.zero_grad()
        loss = model(**_own_rows(batch, device)).loss
        accelerator.backward(loss)
        norm = accelerator.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        return loss.detach(), _ExactNorm(model, norm)

    return step


def fabric(run: Run, device: torch.device) -> Step:
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import LightningEnvironment
    from lightning.fabric.strategies import DDPStrategy

    strategy = DDPStrategy(cluster_environment=LightningEnvironment(), **_DDP_SETTINGS)
    precision: Any = "bf16-mixed" if run.bf16 else "32-true"
    runner = Fabric(accelerator=device.type, devices=run.ranks, strategy=strategy, precision=precision)
    runner.launch()
    model = run.workload.model()
    model, optimizer = runner.setup(_compiled(model, run), _adamw(model.parameters()))

    def step(batch: dict[str, Tensor]) -> tuple[Tensor, SupportsFloat]:
        optimizer.zero_grad()
        loss = model(**_own_rows(batch, device)).loss
        runner.backward(loss)
        norm = runner.clip_gradients(model, optimizer, max_norm=CLIP_NORM, error_if_nonfinite=False)
        optimizer.step()
        return loss.detach(), _ExactNorm(model, norm)

    return step


def deepspeed(run: Run, device: torch.device, stage: int) -> Step:
    os.environ["DS_ACCELERATOR"] = device.type
    from deepspeed import initialize

    model = run.workload.model()
    # The default buckets of 5e8 elements would be 2 GB each, whatever the model's size.
    bucket = min(int(5e8), max(parameter.numel() for parameter in model.parameters()))
    zero = {"stage": stage, "overlap_comm": device.type == "cuda", "reduce_bucket_size": bucket}
    config = {
        "train_batch_size": run.workload.batch_size,
        "gradient_clipping": CLIP_NORM,
        "bf16": {"enabled": run.bf16},
        "zero_optimization": zero | {"allgather_bucket_size": bucket},
    }
    engine = initialize(model=model, optimizer=_adamw(model.parameters()), config=config)[0]
    if run.compile:
        engine.compile()
    # On a CPU every rank has now mapped this buffer, and DeepSpeed would leave it behind.
    dist.barrier()
    ending = "_".join(os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT", "RANK"))
    Path(f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_{ending}").unlink(missing_ok=True)

    def step(batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        loss = engine(**_own_rows(batch, device)).loss
        engine.backward(loss)
        engine.step()
        return loss.detach(), torch.as_tensor(engine.get_global_grad_norm())

    return step


PEERS: dict[str, Callable[[Run, torch.device], Step]] = {
    "pytorch": pytorch,
    "ddp": ddp,
    "fsdp2": partial(fsdp2, reshard=True),
    "fsdp2-keep": partial(fsdp2, reshard=False),
    "megatron": megatron,
    "accelerate": accelerate,
    "fabric": fabric,
    "deepspeed-2": partial(deepspeed, stage=2),
    "deepspeed-3": partial(deepspeed, stage=3),
}

_DDP_SETTINGS: dict[str, Any] = {"gradient_as_bucket_view": True, "broadcast_buffers": False}


@dataclass
class _ExactNorm:
    """On a CPU, torch's fp32 norm of a large gradient is off by up to 0.2%. This sums it again, once timing is over."""

    model: nn.Module
    reported: Any

    def __float__(self) -> float:
        grads = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        if isinstance(grads[0], DTensor) or not grads[0].is_cpu:
            return float(self.reported)
        clipped_squares = 0.0
        for grad in grads:
            for piece in grad.view(-1).split(1 << 16):
                clipped_squares += float(piece.double().square().sum())
        # The gradients have been clipped by now, so undo that.
        clipped_by = max(1.0, (float(self.reported) + 1e-6) / CLIP_NORM)
        return clipped_squares**0.5 * clipped_by


def _plain_step(model: Any, run: Run, device: torch.device, autocast: bool) -> Step:
    parameters = list(model.parameters())
    optimizer = _adamw(parameters)

    def step(batch: dict[str, Tensor]) -> tuple[Tensor, SupportsFloat]:
        optimizer.zero_grad()
        with _autocast(device, autocast):
            loss = model(**_own_rows(batch, device)).loss
        loss.backward()
        norm = nn.utils.clip_grad_norm_(parameters, CLIP_NORM)
        optimizer.step()
        return loss.detach(), _ExactNorm(model, _whole(norm))

    return step


def _megatron_plan(split_heads: bool) -> dict[str, ParallelStyle]:
    # A block's input becomes a DTensor once, so that its projections' input gradients share one all-reduce.
    plan: dict[str, ParallelStyle] = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.mlp": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate()),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(use_local_output=False),
        "model.layers.*.mlp.up_proj": ColwiseParallel(use_local_output=False),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    if split_heads:
        layouts: dict[str, Any] = {"hidden_states": Replicate()}
        plan["model.layers.*.self_attn"] = PrepareModuleInput(
            input_kwarg_layouts=layouts, desired_input_kwarg_layouts=layouts
        )
        plan["model.layers.*.self_attn.[qkv]_proj"] = ColwiseParallel()
        plan["model.layers.*.self_attn.o_proj"] = RowwiseParallel()
    return plan


def _adamw(parameters: Iterable[Any]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)


def _autocast(device: torch.device, enabled: bool) -> Any:
    return torch.autocast(device.type, torch.bfloat16) if enabled else nullcontext()


def _compiled(model: nn.Module, run: Run) -> Any:
    return torch.compile(model) if run.compile else model


def _blocks(model: nn.Module) -> nn.ModuleList:
    """The model's layers: its longest module list."""
    return max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=len)


def _own_rows(batch: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """This rank's equal share of a global batch, on its device."""
    rows = len(batch["input_ids"])
    ranks = dist.get_world_size()
    if rows % ranks:
        raise ValueError(f"its mean of means is wrong for {rows} rows on {ranks} ranks")
    return {key: value.chunk(ranks)[dist.get_rank()].to(device, non_blocking=True) for key, value in batch.items()}


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
