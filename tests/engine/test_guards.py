"""Code that the engine cannot follow is stopped, and what a pass leaves behind never reaches the next."""

import copy
import random

import pytest
import torch
from torch import nn

import colo
from colo.planner.search.nodes import WeightNode
from colo.precision import BF16
from colo.tensor import PARTIAL_GRAD
from tests.harness import run_on_ranks
from tests.parity import assert_matches, close, start
from tests.planner.forcing import forced
from tests.reference import make_batch, make_model, train_plainly

BATCH = {"x": torch.arange(12.0).view(4, 3).sin()}


class Model(nn.Module):
    def __init__(self, extra=lambda model, y: 0):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.extra = nn.Linear(3, 3), extra
        self.listed = [self.layer.weight]

    def forward(self, x):
        y = self.layer(x)
        return (y + self.extra(self, y)).sin().mean()


def test_a_private_reference_to_a_weight_is_refused():
    with pytest.raises(colo.ColoError, match=r"reaches layer\.weight through a reference"):
        start(Model(lambda model, y: model.listed[0].square().sum()), BATCH).step(BATCH)


def test_autograd_inside_forward_is_refused_where_weights_are_fetched():
    model = Model(lambda model, y: torch.autograd.grad(y.sum(), model.layer.bias, create_graph=True)[0])
    with pytest.raises(colo.ColoError, match="runs autograd inside its forward"):
        start(model, BATCH, precision="bf16").step(BATCH)


@pytest.mark.parametrize("change", [lambda w: w.register_hook(torch.zeros_like), lambda w: w.requires_grad_(False)])
def test_a_hook_or_freeze_that_would_be_ignored_is_refused(change):
    engine = start(Model(), BATCH)
    change(engine.model.layer.weight)
    with pytest.raises(colo.ColoError, match=r"layer\.weight was .* after prepare"):
        engine.step(BATCH)


def test_a_hook_from_before_prepare_is_refused():
    model = Model()
    model.layer.bias.register_hook(torch.zeros_like)
    with pytest.raises(colo.ColoError, match=r"layer\.bias has a gradient hook"):
        start(model, BATCH)


@pytest.mark.parametrize(
    "settings", [{"parallel": "ddp"}, {"parallel": "zero", "offload": "host"}, {"parallel": "auto"}]
)
def test_a_step_that_fails_halfway_leaves_no_gradient_behind(settings):
    model, batch = make_model("stack"), make_batch("stack")
    _, gradients = train_plainly(copy.deepcopy(model), [batch])
    engine, broken = start(model, batch, micro_batches=2, **settings), copy.deepcopy(batch)
    broken["input_ids"][-1] = 999
    with pytest.raises(IndexError):
        engine.step(broken)
    engine.backward(batch)
    close(dict(engine.full_gradients()), gradients, "gradients")


def _evaluate_in_between():
    def sharded_on_one_axis(node):
        if not isinstance(node, WeightNode):
            return node.preferring(node.data_parallel_fit)
        return tuple(node.candidates[0].index((PARTIAL_GRAD, rest)) for rest in ("whole", "kept"))

    model = Model()
    model.started = random.SystemRandom().random()  # differs between ranks, and must not make them capture apart
    _, gradients = train_plainly(copy.deepcopy(model), [BATCH])
    with forced(sharded_on_one_axis):
        engine = start(model, BATCH, mesh="2x2")
    engine.backward(BATCH)
    engine.evaluate(BATCH)
    close(dict(engine.full_gradients()), gradients, "gradients")


def test_evaluation_between_backward_and_update_leaves_the_gradients_alone():
    run_on_ranks(4, _evaluate_in_between)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 4))

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.layers(x), labels)


@pytest.mark.parametrize("parallel", ["ddp", "auto"])
def test_filler_rows_do_not_advance_running_statistics(parallel):
    engine = start(
        Normed(), batch := {**BATCH, "labels": torch.tensor([0, 1, -100, -100])}, parallel=parallel, micro_batches=2
    )
    engine.step(batch)
    assert engine.state_dict()["layers.1.num_batches_tracked"] == 1


def test_the_lowest_fp32_number_can_mask_a_bf16_product():
    def masked(model, y):
        return y.masked_fill(torch.arange(3) == 1, torch.finfo(y.dtype).min).softmax(-1)

    expected = assert_matches(Model(masked), [BATCH]).evaluate(BATCH).loss
    engine = start(Model(masked), BATCH, precision=BF16(native=True))
    engine.step(BATCH)
    assert engine.evaluate(BATCH).loss == pytest.approx(expected, rel=0.02)
