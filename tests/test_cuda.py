"""The CUDA paths, against plain PyTorch on the CPU. They skip without a GPU."""

import copy

import pytest
import torch

from tests.cli_harness import TINY, run_cli
from tests.parity import assert_matches, start
from tests.reference import adamw, make_batch, make_model, train_plainly

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


@pytest.mark.parametrize("name", ["llama", "gpt2", "awkward"])
@pytest.mark.parametrize(
    "settings",
    [
        {"parallel": "ddp", "micro_batches": 2},
        {"parallel": "auto", "recompute": True},
        {"parallel": "auto", "compile": True},
        {"parallel": "zero", "offload": "host"},
        {"parallel": "zero", "offload": "disk"},
    ],
    ids=str,
)
def test_one_gpu_matches_the_cpu(name, settings):
    batches = [make_batch(name, 8, length, seed=length) for length in (9, 9, 12)]
    assert_matches(make_model(name), batches, evaluate=make_batch(name, 3), device="cuda", clip_norm=0.2, **settings)


@pytest.mark.parametrize("parallel", ["ddp", "auto"])
def test_bf16_gradients_are_close_to_fp32(parallel):
    model, batch = make_model("llama"), make_batch("llama")
    _, gradients = train_plainly(copy.deepcopy(model), [batch])
    engine = start(model, batch, device="cuda", precision="bf16", parallel=parallel)
    norm = engine.backward(batch).grad_norm.item()
    error = sum((gradient - gradients[name]).square().sum() for name, gradient in engine.full_gradients()).sqrt()
    assert 1e-4 < error / norm < 0.03


def test_a_steady_step_never_waits_for_the_gpu():
    batch = {key: value.pin_memory() for key, value in make_batch("llama").items()}
    engine = start(make_model("llama"), batch, adamw, device="cuda", precision="bf16", clip_norm=1.0)
    before = [engine.step(batch).loss.item() for _ in range(2)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = engine.step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.loss.item() < before[0]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    "layout",
    ["parallel=ddp", "parallel=fsdp", "parallel=zero", "parallel=tp", "pipeline=1f1b", "pipeline=zero_bubble"],
)
def test_two_gpus_match_one_process(layout, tmp_path):
    result = run_cli(*TINY, "mode=check", "device=cuda", "mesh=2", layout, f"hydra.run.dir={tmp_path}")
    assert result.returncode == 0, result.output
