import pytest
import torch
from transformers import get_linear_schedule_with_warmup

from colo.errors import ColoError
from colo.optim import SGD, AdamW, Constant, Cosine, Linear


def _rates(make_scheduler, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, rates = make_scheduler(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def test_cosine_is_torchs_cosine_annealing():
    expected = _rates(lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, eta_min=0.1), 20)
    assert [Cosine(min_lr_ratio=0.1)(step, 20) for step in range(1, 21)] == pytest.approx(expected)


def test_linear_is_that_of_transformers_except_that_warm_up_wastes_no_step_at_zero():
    theirs = _rates(lambda optimizer: get_linear_schedule_with_warmup(optimizer, 4, 20), 20)
    assert [Linear(warmup_steps=4)(step, 20) for step in range(1, 21)] == pytest.approx(theirs[1:5] + theirs[4:])


def test_the_rate_stays_at_its_minimum_after_the_end_step_whatever_the_runs_length():
    schedule = Linear(min_lr_ratio=0.5, end_step=2)
    assert [schedule(step, 5) for step in range(1, 6)] == [1, 0.75, 0.5, 0.5, 0.5]
    assert schedule(2, 500) == 0.75


def test_a_run_shorter_than_its_warm_up_only_warms_up():
    assert [Cosine(warmup_steps=4)(step, 2) for step in (1, 2)] == [0.25, 0.5]
    assert [Constant(warmup_steps=2)(step, 4) for step in (1, 2, 3, 4)] == [0.5, 1, 1, 1]


@pytest.mark.parametrize(
    ("factory", "plain"),
    [
        (AdamW(), lambda weights: torch.optim.AdamW(weights)),
        (AdamW(0.1, [0.5, 0.6], 1e-3, 0.3), lambda weights: torch.optim.AdamW(weights, 0.1, (0.5, 0.6), 1e-3, 0.3)),
        (SGD(weight_decay=0.3), lambda weights: torch.optim.SGD(weights, 0.1, weight_decay=0.3)),
        (SGD(momentum=0.9, nesterov=True), lambda weights: torch.optim.SGD(weights, 0.1, 0.9, nesterov=True)),
    ],
)
def test_optimizers_match_torchs_even_when_a_weight_gets_its_first_gradient_late(factory, plain):
    torch.manual_seed(0)
    ours = [torch.randn(3, 4), torch.randn(4)]
    theirs = [weight.clone() for weight in ours]
    optimizers = factory(list(zip("ab", ours, strict=True))), plain(theirs)
    for step in range(4):
        for index in range(1 if step == 0 else 2):
            ours[index].grad = torch.randn_like(ours[index])
            theirs[index].grad = ours[index].grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", [AdamW, SGD])
def test_vectors_can_be_spared_from_decay(kind):
    matrix, vector = torch.ones(2, 2), torch.ones(2)
    matrix.grad, vector.grad = torch.zeros(2, 2), torch.zeros(2)
    kind(lr=0.5, weight_decay=0.5, decay_vectors=False)([("matrix", matrix), ("vector", vector)]).step()
    assert matrix.unique().tolist() == [0.75] and vector.unique().tolist() == [1]


@pytest.mark.parametrize(
    ("kind", "settings", "key"),
    [
        (AdamW, {"lr": -1}, "optim.lr"),
        (AdamW, {"lr": float("nan")}, "optim.lr"),
        (AdamW, {"betas": [0.9]}, "optim.betas"),
        (AdamW, {"betas": [0.9, 1]}, "optim.betas"),
        (SGD, {"nesterov": True}, "optim.momentum"),
        (Constant, {"warmup_steps": 0.1}, "lr_schedule.warmup_steps"),
        (Cosine, {"min_lr_ratio": 2}, "lr_schedule.min_lr_ratio"),
        (Linear, {"warmup_steps": 5, "end_step": 5}, "lr_schedule.end_step"),
    ],
)
def test_a_bad_setting_is_refused_by_its_key(kind, settings, key):
    with pytest.raises(ColoError, match=key):
        kind(**settings)
