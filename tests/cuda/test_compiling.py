"""Blocks that Inductor has compiled for a real GPU, against plain PyTorch on the CPU."""

import pytest

from tests.cuda import needs_a_gpu
from tests.gpu.test_training import _close_in_16_bits
from tests.parity import assert_matches
from tests.reference import make_batch, make_model

pytestmark = needs_a_gpu


@pytest.mark.parametrize(("name", "parallel"), [("llama", "auto"), ("awkward", "auto"), ("gpt2", "zero")])
def test_compiled_blocks_match_at_two_lengths(name, parallel):
    batches = [make_batch(name, 8, length, seed=length) for length in (9, 9, 12)]
    assert_matches(make_model(name), batches, device="cuda", clip_norm=0.2, parallel=parallel, compile=True)


def test_compiled_blocks_in_bf16_are_close_to_fp32():
    _close_in_16_bits("llama", {"precision": "bf16", "parallel": "auto", "compile": True})
