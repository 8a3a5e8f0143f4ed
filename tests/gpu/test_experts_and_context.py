"""Expert and context parallelism under the stand-in, against plain PyTorch on the CPU."""

import copy
from unittest import mock

import pytest
import torch

from benchmarks.pretend_cuda import gpu
from tests.gpu.stand_in import run_on_gpus
from tests.gpu.test_training import _relative_error, _shards, assert_replicas_are_bit_equal, sgd
from tests.grids import exhaustive
from tests.parity import assert_matches, start
from tests.planner.test_context import every_rule_matches, windowed
from tests.planner.test_experts import batches, mixture
from tests.reference import make_model, train_plainly


def _waits_in_a_step(engine, batch):
    """The stand-in would refuse them, so they are counted and let through."""
    device = gpu.current()
    real = device.wait
    reasons = []

    def wait(reason, clock):
        reasons.append(reason)
        with device.steady(False):
            real(reason, clock)

    with mock.patch.object(device, "wait", wait):
        engine.step(batch)
    return len(reasons)


def _with_experts(family, settings, bound):
    # Every token chooses all experts, or rounding could tip a choice and the gradients would differ by far more.
    model = mixture(family, num_local_experts=4, num_experts_per_tok=2 if bound < 1e-3 else 4)
    first, second = batches()
    _, gradients = train_plainly(copy.deepcopy(model), [first], sgd, clip_norm=0.2)
    engine = start(model, first, sgd, device="cuda", clip_norm=0.2, mesh="2", **settings)
    engine.backward(first)
    assert _relative_error(dict(engine.full_gradients()), gradients) < bound
    engine.update()
    return _waits_in_a_step(engine, second), _shards(engine)


@pytest.mark.parametrize(
    ("family", "settings", "bound", "capability", "waits"),
    [
        ("mixtral", {"parallel": "ep", "precision": "bf16"}, 0.03, (9, 0), 2),
        ("gpt_oss", {"parallel": "ep"}, 1e-5, (9, 0), 2),
        exhaustive("mixtral", {"parallel": "ep", "precision": "bf16"}, 0.03, (8, 0), 2),
        exhaustive("gpt_oss", {"parallel": "tp", "precision": "bf16"}, 0.03, (9, 0), 2),
    ],
    ids=str,
)
def test_experts_match_with_at_most_one_wait_in_each_of_two_layers(family, settings, bound, capability, waits):
    ranks = run_on_gpus(2, _with_experts, family, settings, bound, noise=0.25, capability=capability)
    assert max(counted for counted, _ in ranks) <= waits
    assert_replicas_are_bit_equal([shards for _, shards in ranks])


def _with_the_sequence_split():
    settings = {"mesh": "2", "parallel": "cp", "device": "cuda", "clip_norm": 0.2}
    return _shards(assert_matches(make_model(windowed), batches(), sgd, **settings))


def test_a_split_sequence_matches_with_no_wait():
    assert_replicas_are_bit_equal(run_on_gpus(2, _with_the_sequence_split))


def _every_rule(dtype, tolerance):
    every_rule_matches("cuda", dtype, **tolerance)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [exhaustive(torch.float32, {}), (torch.bfloat16, {"rtol": 0.03, "atol": 0.05})], ids=str
)
def test_a_gpus_kernels_give_attention_under_every_rule(dtype, tolerance):
    run_on_gpus(2, _every_rule, dtype, tolerance, noise=0.25)
