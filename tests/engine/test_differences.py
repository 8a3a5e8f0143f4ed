"""A run that cannot match one device says so, with the figures and the cure. One that can says nothing."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import colo
from tests.harness import run_on_ranks
from tests.parity import assert_matches, close, start

CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.2])
BATCH = {"x": torch.arange(32.0).view(8, 4).sin(), "labels": torch.tensor([0, 0, 2, 0, 1, 1, 2, 1])}


class Classifier(nn.Module):
    def __init__(self, class_weights=None, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(dropout), nn.Linear(4, 3))
        self.register_buffer("class_weights", class_weights)

    def forward(self, x, labels):
        return F.cross_entropy(self.layers(x), labels, weight=self.class_weights)


def test_the_warning_has_the_true_losses_and_the_cure(caplog):
    model = Classifier(CLASS_WEIGHTS)
    whole = model(**BATCH).item()
    halves = [model(BATCH["x"][rows], BATCH["labels"][rows]).item() for rows in (slice(4), slice(4, 8))]

    (warning,) = start(model, BATCH, parallel="ddp", micro_batches=2).differences

    assert warning in caplog.text
    assert "differs from one device" in warning and "targets=" in warning
    figures = re.search(r"loss is (\S+) whole and (\S+) in two pieces", warning).groups()
    assert list(map(float, figures)) == pytest.approx([whole, sum(halves) / 2], rel=1e-5)


def test_the_cure_for_class_weights_is_exact():
    model, weigh = Classifier(CLASS_WEIGHTS), lambda batch: CLASS_WEIGHTS[batch["labels"]]
    assert assert_matches(model, [BATCH] * 2, parallel="ddp", micro_batches=2, targets=weigh).differences == []


def _class_weights_after_a_batch_of_one_class():
    common = {**BATCH, "labels": torch.zeros(8, dtype=torch.long)}
    layouts = [
        {"parallel": "ddp"},
        {"parallel": "zero"},
        {"parallel": "auto", "micro_batches": 2},
        {"parallel": "ddp", "pipeline": "gpipe", "micro_batches": 2},
    ]
    for layout in layouts:
        (warning,) = start(Classifier(CLASS_WEIGHTS), common, mesh=2, **layout).differences
        assert "differs from one device" in warning
    assert not common["labels"].any()

    # No alarm where the weights are equal, or where `targets` accounts for them.
    assert not start(Classifier(torch.ones(3)), common, mesh=2, parallel="ddp").differences
    model, weigh = Classifier(CLASS_WEIGHTS), lambda batch: CLASS_WEIGHTS[batch["labels"]]
    assert not assert_matches(model, [common, BATCH], mesh=2, parallel="ddp", targets=weigh).differences


def test_class_weights_are_found_though_the_first_batch_has_one_class():
    run_on_ranks(2, _class_weights_after_a_batch_of_one_class)


@pytest.mark.parametrize("parallel", ["ddp", "auto"])
def test_dropout_raises_no_alarm_and_hides_none(parallel):
    assert not start(Classifier(dropout=0.5), BATCH, parallel=parallel, micro_batches=2).differences
    assert start(Classifier(CLASS_WEIGHTS, dropout=0.5), BATCH, parallel=parallel, micro_batches=2).differences


def test_with_no_example_the_first_batch_is_tried():
    engine = colo.prepare(Classifier(CLASS_WEIGHTS), _sgd, micro_batches=2, device="cpu")
    assert not engine.differences
    engine.step(BATCH)
    assert len(engine.differences) == 1


def test_two_parameters_on_one_storage_are_named():
    model = Classifier()
    model.again = nn.Parameter(model.layers[0].weight.data[:2])
    (warning,) = start(model, BATCH, parallel="ddp").differences
    assert "again and layers.0.weight share 8 elements" in warning and "differs from one device" in warning


class Lars(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.grad *= weight.norm() / (weight.grad.norm() + 1e-6)
        super().step()


class Logged(torch.optim.SGD):
    """A subclass that is still elementwise."""


def _sgd(named, kind=torch.optim.SGD):
    return kind([weight for _, weight in named], lr=0.1)


def _optimizer_subclasses():
    def lars(named):
        return _sgd(named, Lars)

    for parallel in ("ddp", "zero", "auto"):
        assert not assert_matches(Classifier(), [BATCH] * 2, lars, mesh=2, parallel=parallel).differences
    harmless = assert_matches(Classifier(), [BATCH] * 2, lambda named: _sgd(named, Logged), mesh=2, parallel="zero")
    assert not harmless.differences


def test_a_subclass_of_sgd_is_tried_and_not_trusted():
    run_on_ranks(2, _optimizer_subclasses)


class Distilled(Classifier):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.layers).requires_grad_(False)

    def forward(self, x, labels):
        return super().forward(x, labels) + (self.layers(x) - self.teacher(x)).square().mean()


@pytest.mark.parametrize("precision", ["bf16", "bf16_master"])
def test_a_frozen_copy_that_the_loop_averages_into_keeps_small_changes(precision):
    model = Distilled()
    expected = model.teacher[0].weight.detach().clone()
    engine = start(model, BATCH, parallel="ddp", precision=precision)
    for _ in range(3):
        engine.step(BATCH)
        # Each change is far below the last of a bf16 number's 8 bits.
        expected.lerp_(engine.state_dict()["layers.0.weight"], 0.001)
        with torch.no_grad():
            model.teacher[0].weight.lerp_(model.layers[0].weight, 0.001)
    close(engine.state_dict()["teacher.0.weight"], expected, "the average", rtol=0, atol=1e-8)


def _experts(router_weight):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2}
    router = {"output_router_logits": True, "router_aux_loss_coef": router_weight}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **heads, **router, use_cache=False))
    ids = torch.randint(32, (4, 6))
    return model, {"input_ids": ids, "labels": ids}


def _evaluate_experts():
    model, batch = _experts(router_weight=0.1)
    # The model hooks itself in its first pass, which only the planning rank has traced.
    engine = assert_matches(model, [batch], mesh=2, evaluate={name: ids[:3] for name, ids in batch.items()})
    assert not engine.differences
    assert start(*_experts(router_weight=0.001), mesh=2, parallel="ddp").differences


def test_a_routers_loss_is_exact_under_auto_and_warned_of_under_ddp():
    run_on_ranks(2, _evaluate_experts)


def _assign_data(parallel):
    model = Classifier()
    engine = start(model, BATCH, mesh=2, parallel=parallel)
    engine.step(BATCH)
    expected = engine.state_dict()["layers.0.weight"] / 2
    weight = model.layers[0].weight
    weight.data = weight.data / 2
    close(engine.state_dict()["layers.0.weight"], expected, "the halved weight")
    plain = Classifier()
    plain.load_state_dict(engine.state_dict())
    close(engine.step(BATCH).loss, plain(**BATCH).detach(), "the next loss")


@pytest.mark.parametrize("parallel", ["ddp", "zero"])
def test_a_loop_may_assign_a_weights_data(parallel):
    run_on_ranks(2, _assign_data, parallel)


def _assign_data_under_fsdp():
    with pytest.raises(colo.ColoError, match=r"assigned to the \.data of layers\.0\.weight"):
        _assign_data("fsdp")


def test_an_assignment_that_fsdp_would_ignore_is_refused():
    run_on_ranks(2, _assign_data_under_fsdp)
