"""Every way to split a model, on real NCCL ranks, against plain PyTorch on the CPU."""

import dataclasses

import pytest
import torch

import colo
from colo.job import get_ready
from colo.optim import AdamW
from colo.parallel import Manual
from tests.cuda import needs_a_gpu
from tests.gpu.test_training import _close_in_16_bits, _matches_in_fp32, assert_replicas_are_bit_equal
from tests.harness import run_on_ranks
from tests.job import test_packing
from tests.planner import test_context, test_experts

pytestmark = needs_a_gpu


def on_nccl(mesh, function, *arguments):
    return run_on_ranks(colo.Mesh.parse(mesh).size, function, *arguments, pool="nccl")


def ids(value):
    return "-".join(map(str, value.values())) if isinstance(value, dict) else str(value)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("awkward", {"mesh": "2", "parallel": "ddp", "micro_batches": 2}),
        ("llama", {"mesh": "2", "parallel": "zero", "recompute": True}),
        ("llama", {"mesh": "2", "parallel": "fsdp"}),
        ("stack", {"mesh": "2", "parallel": "zero", "offload": "host"}),
        ("llama", {"mesh": "2", "parallel": "tp"}),
        ("llama", {"mesh": "2", "parallel": "tp", "compile": True}),
        ("llama", {"mesh": "2", "parallel": "cp"}),
        ("resnet", {"mesh": "2", "parallel": "auto"}),
        ("awkward", {"mesh": "2", "pipeline": "1f1b", "micro_batches": 3}),
        ("llama", {"mesh": "2", "pipeline": "gpipe", "micro_batches": 2}),
        ("stack", {"mesh": "2", "pipeline": "interleaved", "micro_batches": 2}),
        ("stack", {"mesh": "2", "pipeline": "zero_bubble", "micro_batches": 2}),
        ("gpt2", {"mesh": "2x2", "parallel": Manual(axes=["shard", "tensor"])}),
        ("llama", {"mesh": "2x2", "parallel": "zero", "pipeline": "1f1b", "micro_batches": 2}),
        ("stack", {"mesh": "4", "pipeline": "1f1b", "micro_batches": 4}),
    ],
    ids=ids,
)
def test_fp32_matches_one_process_and_replicas_stay_bit_equal(name, settings):
    assert_replicas_are_bit_equal(on_nccl(settings["mesh"], _matches_in_fp32, name, settings))


def test_sharded_adamw_matches_torchs():
    settings = {"mesh": "2", "parallel": "zero", "optimizer": AdamW(), "weights_within": {"rtol": 1e-5, "atol": 1e-4}}
    on_nccl("2", _matches_in_fp32, "awkward", settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"mesh": "2", "precision": "bf16", "parallel": "tp"}),
        ("llama", {"mesh": "2", "precision": "bf16", "parallel": "fsdp"}),
        ("llama", {"mesh": "2", "precision": "bf16", "parallel": "cp"}),
        ("stack", {"mesh": "2", "precision": "bf16", "parallel": "zero", "offload": "disk", "recompute": True}),
        ("stack", {"mesh": "2", "precision": "bf16_master", "pipeline": "gpipe", "micro_batches": 2}),
        ("stack", {"mesh": "2", "precision": "fp16", "parallel": "zero"}),
    ],
    ids=ids,
)
def test_16_bits_are_close_to_fp32_and_replicas_stay_bit_equal(name, settings):
    assert_replicas_are_bit_equal(on_nccl(settings["mesh"], _close_in_16_bits, name, settings))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_match_when_spread(family):
    on_nccl("2", test_experts._matches, family, {"mesh": "2", "parallel": "ep", "device": "cuda"})


def _every_rule_in_bf16():
    test_context.every_rule_matches("cuda", torch.bfloat16, rtol=0.03, atol=0.05)


def test_a_split_sequence_gives_attention_under_every_rule():
    on_nccl("2", _every_rule_in_bf16)


@pytest.mark.parametrize("parallel", ["zero", "tp"])
def test_packed_gradients_are_those_of_the_rows_alone(tmp_path, parallel):
    job = test_packing.packed_job(tmp_path, "a sliding window", mesh=2, parallel=parallel)
    job = dataclasses.replace(job, setup=dataclasses.replace(job.setup, device="cuda"))
    on_nccl("2", test_packing._matches, get_ready(job), "a sliding window")
