"""The engine on one real GPU, against plain PyTorch on the CPU."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import colo
from colo.precision import fused_adamw
from tests.cuda import needs_a_gpu
from tests.parallel.test_low_rank import gradients_match
from tests.parity import assert_matches, start
from tests.planner.test_fused_head import rows_projected
from tests.precision.test_updates import Dot
from tests.reference import adamw, make_batch, make_model, train_plainly

pytestmark = needs_a_gpu


@pytest.mark.parametrize("name", ["llama", "gpt2", "awkward"])
@pytest.mark.parametrize(
    "settings",
    [
        {"parallel": "ddp", "micro_batches": 2},
        {"parallel": "auto", "recompute": True},
        {"parallel": "zero", "offload": "host"},
        {"parallel": "zero", "offload": "disk"},
    ],
    ids=str,
)
def test_one_gpu_matches_the_cpu(name, settings):
    batches = [make_batch(name, 8, length, seed=length) for length in (9, 9, 12)]
    assert_matches(make_model(name), batches, evaluate=make_batch(name, 3), device="cuda", clip_norm=0.2, **settings)


@pytest.mark.parametrize("settings", [{}, {"precision": "bf16"}], ids=str)
def test_lora_layers_run_as_one_node_and_match(settings):
    assert gradients_match({"device": "cuda", **settings}) == 12


def test_the_head_skips_the_rows_without_targets():
    assert rows_projected("llama", {}, {}) == [64, 192]


def test_convolutions_are_exact_in_fp32():
    assert_matches(make_model("resnet"), [make_batch("resnet")], device="cuda", parallel="ddp")


@pytest.mark.parametrize("parallel", ["ddp", "auto"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_gradients_are_close_to_fp32_at_a_real_length(precision, parallel):
    model, batch = make_model("llama"), make_batch("llama", 4, 1024)
    _, gradients = train_plainly(copy.deepcopy(model), [batch])
    engine = start(model, batch, device="cuda", precision=precision, parallel=parallel, micro_batches=2)
    norm = engine.backward(batch).grad_norm.item()
    error = sum((gradient - gradients[name]).square().sum() for name, gradient in engine.full_gradients()).sqrt()
    assert 1e-4 < error / norm < 0.03


@pytest.mark.parametrize("parallel", ["ddp", "auto"])
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_attention_needs_no_math_kernel(name, parallel):
    batches = [make_batch(name, 4, 18, padded=padded) for padded in (True, False)]
    engine = start(make_model(name), batches[0], device="cuda", parallel=parallel)
    for batch in batches:
        engine.backward(batch)  # which captures, on the CPU
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]):
            assert engine.step(batch).loss.isfinite()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16_master"])
@pytest.mark.parametrize("shape", [(300, 512), (37, 41)])
def test_the_update_kernel_runs_and_matches_torch(shape, precision):
    assert fused_adamw.kernel_works(torch.device("cuda"))
    torch.manual_seed(0)
    # Whole numbers, which a 16-bit gradient holds exactly.
    plain, batches = Dot(torch.randn(shape)), [{"x": torch.randint(-9, 9, (1, *shape)).float()} for _ in range(4)]
    engine = colo.prepare(copy.deepcopy(plain), adamw, precision=precision, device="cuda", clip_norm=1.0)
    train_plainly(plain, batches, adamw, clip_norm=1.0)
    for batch in batches:
        engine.step(batch)
    torch.testing.assert_close(engine.state_dict()["weight"], plain.weight.detach(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("parallel", ["auto", "ddp"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_steady_step_never_waits_for_the_gpu(precision, parallel):
    batch = make_batch("llama", padded=True)
    engine = start(
        make_model("llama"), batch, adamw, device="cuda", precision=precision, parallel=parallel, clip_norm=1.0
    )
    before = [engine.step(batch).loss.item() for _ in range(2)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [engine.step(batch) for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results[-1].loss.item() < before[0]
