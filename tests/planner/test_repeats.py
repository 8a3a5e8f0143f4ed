"""A block that repeats another is copied and not traced, but only where that gives the same graph."""

import pytest
import torch
from torch import nn

from colo.planner.capture import repeats
from colo.reparam import LoRA
from tests.grids import exhaustive
from tests.parity import assert_matches, plan_of
from tests.reference import make_batch, make_model


@pytest.fixture
def copied(monkeypatch):
    """The paths of the blocks that were copied."""
    paths = []
    real = repeats._copied

    def record(body, copies, original, path):
        paths.append(path)
        return real(body, copies, original, path)

    monkeypatch.setattr(repeats, "_copied", record)
    return paths


def _numbers(paths):
    return sorted({int(path.rpartition(".")[2]) for path in paths})


def test_later_blocks_are_copies_that_train_their_own_weights(copied):
    assert_matches(make_model("llama", num_hidden_layers=3), [make_batch("llama", padded=True)] * 2)
    assert _numbers(copied) == [1, 2]


def _with_another_scale(model):
    model.transformer.h[1].attn.scaling *= 3


def _with_a_hook(model):
    model.transformer.h[1].mlp.register_forward_hook(lambda module, inputs, output: output * 3)


def _with_a_frozen_weight(model):
    model.transformer.h[1].mlp.c_fc.weight.requires_grad_(False)


def _with_a_users_module(model):
    class Counting(nn.Module):
        calls = iter(range(1000))

        def forward(self, x):
            return x * (1 + next(self.calls) % 3)

    for block in model.transformer.h:
        block.mlp.dropout = Counting()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (_with_another_scale, [2]),
        (_with_a_hook, [2]),
        exhaustive(_with_a_frozen_weight, [2]),
        (_with_a_users_module, []),
    ],
)
def test_a_block_that_may_differ_is_traced_for_itself(copied, change, expected):
    model = make_model("gpt2", n_layer=3)
    change(model)
    assert_matches(model, [make_batch("gpt2")])
    assert _numbers(copied) == expected


def test_a_block_that_reads_its_own_number_is_not_a_copy(copied):
    model = make_model("gpt2", n_layer=3, scale_attn_by_inverse_layer_idx=True)
    assert_matches(model, [make_batch("gpt2")])
    assert not copied


@pytest.mark.exhaustive
def test_adapted_blocks_are_copies_too(copied):
    plan_of(make_model("llama", num_hidden_layers=4), make_batch("llama"), reparam=LoRA())
    assert _numbers(copied) == [2, 3]  # the first block's input has no gradient


class Doubling(nn.Module):
    """Its blocks are torch's own, and change their input in place."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x) + x
        return x.square().mean()


def test_blocks_that_change_their_input_are_all_traced(copied):
    assert_matches(make_model(Doubling), [{"x": torch.randn(6, 4, generator=torch.Generator().manual_seed(0))}])
    assert not copied
