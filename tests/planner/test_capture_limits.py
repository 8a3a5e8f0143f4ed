"""When a model is captured again, and how `auto` falls back where it cannot be captured."""

import copy
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from colo import tracing
from colo.parallel import Auto
from tests.harness import run_on_ranks
from tests.parity import assert_matches, plan_of, start
from tests.planner.forcing import forced
from tests.reference import make_batch, make_model


def test_sizes_vary_between_steps_without_a_new_capture():
    batches = [make_batch("llama", *shape) for shape in ((4, 16), (1, 17), (7, 5))]
    with mock.patch.object(tracing, "capture", wraps=tracing.capture) as capture:
        assert_matches(make_model("llama", num_hidden_layers=1), batches)
    assert capture.call_count == 1


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Quirky(nn.Linear):
    def __init__(self, quirk):
        super().__init__(3, 3)
        self.quirk, self.calls, self.centre = quirk, 0, torch.zeros(3)

    def forward(self, x):
        y = super().forward(x)
        if self.quirk == "branches on a tensor's value" and y.sum() > 0:
            y = y * 2
        elif self.quirk == "autograd.Function":
            y = Reversed.apply(y)
        elif self.quirk == "changes calls":
            self.calls += 1
            y = y * self.calls
        elif self.quirk == "branches in evaluation" and not self.training and y.sum() > 0:
            y = y * 2
        elif self.quirk == "changes centre":
            y, self.centre = y - self.centre, y.detach().mean(0)
        elif self.quirk == "shape in place":
            y = y.sum(1, keepdim=True).squeeze_(1) - x[:, 0]
        elif self.quirk == "runs autograd":
            y = y + torch.autograd.grad(y.sin().sum(), self.bias, create_graph=True)[0]
        elif self.quirk in ("reentrant", "not reentrant"):
            y = checkpoint(super().forward, y, use_reentrant=self.quirk == "reentrant")
        elif self.quirk == "scaled":
            y = y * self.calls
        elif self.quirk == "Python's random":
            y = y + 0 * random.random()
        elif self.quirk == "gradient hook":
            y.register_hook(lambda grad: grad * 3)
        elif self.quirk == "computes a size":
            y = y[x[:, 0] > 0]
        elif self.quirk == "length" and x.shape[1] > 4:
            y = y * 2
        return y.sin().mean()


@pytest.mark.parametrize(
    "quirk",
    [
        "branches on a tensor's value",
        "autograd.Function",
        "changes calls",
        "changes centre",
        "shape in place",
        "runs autograd",
        "Python's random",
        "gradient hook",
        "computes a size",
    ],
)
def test_auto_falls_back_and_says_why_where_a_graph_would_differ_from_the_model(quirk):
    torch.manual_seed(0)
    plan = assert_matches(Quirky(quirk), [{"x": torch.randn(6, 3)} for _ in range(2)], parallel="auto").plan
    assert quirk in plan.summary() and plan.to_dict()["parallel"] == "ddp"


@pytest.mark.parametrize("quirk", ["reentrant", "not reentrant"])
@pytest.mark.parametrize(
    "settings", [{"parallel": "auto"}, {"parallel": "ddp"}, {"parallel": "zero", "offload": "host"}]
)
def test_a_models_own_checkpointing_matches(quirk, settings):
    engine = assert_matches(Quirky(quirk), [{"x": torch.randn(6, 3)}] * 2, **settings)
    assert engine.plan.to_dict()["parallel"] == settings["parallel"]


def test_auto_falls_back_to_zero_where_memory_calls_for_it():
    plan = plan_of(Quirky("autograd.Function"), {"x": torch.ones(2, 3)}, mesh="2", parallel=Auto(memory_gb=2e-7))
    assert plan.to_dict()["parallel"] == "zero"


def test_a_branch_on_a_size_is_captured_again_when_it_goes_the_other_way():
    engine = assert_matches(Quirky("length"), [{"x": torch.randn(2, length, 3)} for length in (3, 6, 1, 4)])
    assert engine.plan.to_dict()["parallel"] == "auto"


def _branch_in_evaluation():
    torch.manual_seed(0)
    batch = {"x": torch.randn(64, 3)}
    with forced(lambda node: (0,)):
        assert_matches(Quirky("branches in evaluation"), [batch], evaluate=batch, mesh="2")


def test_evaluation_that_cannot_be_captured_runs_the_models_own_forward():
    run_on_ranks(2, _branch_in_evaluation)


def test_a_number_that_the_loop_changes_on_a_module_is_not_frozen():
    model, batch = Quirky("scaled"), {"x": torch.ones(2, 3)}
    plain = copy.deepcopy(model)
    engine = start(model, batch)
    for scale in (1, 3):
        model.calls = plain.calls = scale
        assert engine.backward(batch).loss.item() == pytest.approx(plain(**batch).item())
