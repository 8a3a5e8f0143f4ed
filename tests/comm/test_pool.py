import contextlib
import os
import random
import resource
from unittest import mock

import pytest
import torch

from colo.comm import pool
from colo.precision import BF16
from tests.grids import exhaustive
from tests.harness import run_on_ranks
from tests.parity import assert_matches, start
from tests.reference import make_batch, make_model

KIB = 1024


def take(region, kib):
    return region.take((kib, KIB), torch.uint8)


@contextlib.contextmanager
def installed(region):
    pool.install(region)
    try:
        yield
    finally:
        pool.install(None)


def test_tensors_never_overlap_and_all_memory_comes_back():
    region, live, draw = pool.Pool(4096 * KIB), {}, random.Random(0)
    for mark in range(2000):
        if live and draw.random() < 0.5:
            live.pop(draw.choice(list(live)))
        elif (tensor := region.take((draw.randrange(1, 30000),), torch.int32)) is not None:
            live[mark] = tensor.fill_(mark)
        if mark % 100 == 0:
            region.release_gaps()
            assert all((tensor == mark).all() for mark, tensor in live.items())
    live.clear()
    del tensor
    assert take(region, 4096) is not None


def test_memory_stays_taken_while_a_view_or_autograd_holds_it():
    region = pool.Pool(64 * KIB)
    view = take(region, 64)[3]
    assert take(region, 1) is None
    del view
    loss = (region.take((16 * KIB,), torch.float32) * torch.ones(1, requires_grad=True)).sum()
    assert take(region, 1) is None
    loss.backward()
    assert take(region, 64) is not None


def test_gradients_of_another_size_fit_where_the_activations_were():
    region = pool.Pool(1000 * KIB)
    activations, gradients = [take(region, 30) for _ in range(30)], []
    while activations:
        del activations[-3:]
        gradients += [take(region, 44), take(region, 44)]
    assert all(gradient is not None for gradient in gradients)


def test_a_full_pool_leaves_the_tensor_to_torch():
    with installed(pool.Pool(64 * KIB)), pool.in_use():
        assert torch.equal(pool.copy(torch.arange(10**5)), torch.arange(10**5))


def test_no_pool_is_reserved_under_a_limit_that_would_count_it():
    with mock.patch("resource.getrlimit", return_value=(2**40, resource.RLIM_INFINITY)):
        assert pool.reserve() is None


def test_a_process_with_several_pools_can_fork():
    regions = [pool.reserve() for _ in range(3)]
    if (child := os.fork()) == 0:
        os._exit(len(regions))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def _with_every_tensor_pooled(check, *arguments):
    """Test models are too small for the pool. Fresh blocks hold NaNs, so that reading one before writing it shows."""
    original, taken = pool.Pool.take, []

    def take(self, shape, dtype):
        taken.append(shape)
        tensor = original(self, shape, dtype)
        tensor.view(-1).view(torch.uint8).fill_(255)
        return tensor

    every_size = mock.patch.object(pool, "_LEAST_BYTES", 1)
    with installed(pool.reserve()), every_size, mock.patch.object(pool.Pool, "take", take):
        result = check(*arguments)
    assert len(taken) > 50
    return result


def _matches(name, settings):
    batches = [make_batch(name, rows, 9, seed=seed) for seed, rows in enumerate((8, 7, 8))]
    assert_matches(make_model(name), batches, clip_norm=0.2, **settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"parallel": "tp", "micro_batches": 2, "recompute": True}),
        exhaustive("gpt2", {"parallel": "zero"}),
        ("llama", {"parallel": "auto", "pipeline": "zero_bubble"}),
    ],
)
def test_training_in_pooled_memory_matches_one_process(name, settings):
    run_on_ranks(2, _with_every_tensor_pooled, _matches, name, {"mesh": 2, **settings})


def test_pooled_memory_changes_no_bit_of_emulated_bf16():
    def train():
        batch = make_batch("llama", 4)
        engine = start(make_model("llama"), batch, precision=BF16(native=False), parallel="ddp")
        for _ in range(3):
            engine.step(batch)
        return engine.state_dict()

    torch.testing.assert_close(_with_every_tensor_pooled(train), train(), rtol=0, atol=0)
