"""Parameter groups, freezing, the average of the weights and `wsd`, through the trainer and against plain loops."""

import dataclasses
import json
from functools import partial

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import get_wsd_schedule

from colo.engine.average import averaged
from colo.errors import ColoError
from colo.job import get_ready
from colo.job.check import check
from colo.optim import SGD, WSD, AdamW, Constant, Muon
from tests.cli.test_config import config_of
from tests.cli_harness import run_cli
from tests.data.training import LAYOUTS
from tests.gpu.stand_in import run_on_gpus
from tests.job import jobs
from tests.job.jobs import assert_matches, exported, make_data, make_job, metrics, run
from tests.parity import plan_of, start
from tests.reference import make_batch, make_model

GROUPS = [{"match": "*.bias", "name": "biases", "lr": 0.05, "weight_decay": 0}, {"match": "blocks.1", "lr": 0.6}]
SETTINGS = {
    "optim": SGD(lr=0.3, momentum=0.5, weight_decay=0.1, groups=GROUPS),
    "freeze": ["blocks.0.up", "norm.weight"],
    "ema": 0.6,
    "lr_schedule": WSD(decay_steps=3),
}
FACTORS = [1, 1, 1, 1, 2 / 3, 1 / 3]


@pytest.fixture(scope="module")
def plainly():
    """What SETTINGS ask for, with no colo code: the average, the losses, and the number of elements that train."""
    torch.manual_seed(0)
    model, rows = jobs.Net(), jobs.make_rows(24)
    first, second = model.blocks
    for weight in (first.up.weight, first.up.bias, first.norm.weight, second.norm.weight):
        weight.requires_grad_(False)
    biases = [first.norm.bias, first.down.bias, second.norm.bias, second.up.bias, second.down.bias]
    groups = [
        {"params": [model.embed.weight, first.down.weight]},
        {"params": biases, "lr": 0.05, "weight_decay": 0},
        {"params": [second.up.weight, second.down.weight], "lr": 0.6},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.3, momentum=0.5, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [*FACTORS, 0].__getitem__)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.6))
    average.update_parameters(model)
    losses = []
    for step in range(6):
        optimizer.zero_grad()
        loss = jobs.plain_loss(model, rows[4 * step : 4 * step + 4])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        average.update_parameters(model)
        losses.append(loss.item())
    return average.module, losses, sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def assert_ends_as_plainly(run_dir, plainly):
    average, losses, trained = plainly
    summary = jobs.summary_of(run_dir)
    assert_matches(metrics(run_dir, "loss"), losses)
    assert_matches(exported(run_dir), dict(average.state_dict()))
    assert_matches(summary["val_loss"], jobs.plain_loss(average, jobs.make_rows(5, seed=1)).item())
    assert summary["trainable_parameters"] == trained


@pytest.mark.parametrize(
    "layout",
    [*LAYOUTS.values(), {"mesh": 2, "parallel": "fsdp"}, {"mesh": 2, "parallel": "zero", "offload": "disk"}],
    ids=[*LAYOUTS, "fsdp", "offload"],
)
def test_groups_freezing_and_the_average_match_plain_pytorch(tmp_path, plainly, layout):
    run(make_job(tmp_path / "run", make_data(tmp_path, val_rows=5), eval_every=2, **SETTINGS, **layout))
    assert_ends_as_plainly(tmp_path / "run", plainly)
    for name, rate in {"default": 0.3, "biases": 0.05, "blocks.1": 0.6}.items():
        assert metrics(tmp_path / "run", f"lr/{name}") == pytest.approx([rate * factor for factor in FACTORS])


def test_they_resume_on_other_layouts_and_mode_eval_takes_the_average(tmp_path, plainly):
    job = partial(make_job, data=make_data(tmp_path, val_rows=5), **SETTINGS)
    run(job(tmp_path / "run", steps=1, lr_schedule=Constant(), **LAYOUTS["tp"]))
    run(job(tmp_path / "run", steps=3, lr_schedule=Constant(), **LAYOUTS["pipeline"]))
    summary = run(job(tmp_path / "run", **LAYOUTS["zero"]))
    assert_ends_as_plainly(tmp_path / "run", plainly)
    assert_matches(
        run(job(tmp_path / "eval", mode="eval", resume=str(tmp_path / "run")))["val_loss"], summary["val_loss"]
    )


@pytest.mark.parametrize("optim", [SETTINGS["optim"], Muon(groups=GROUPS)], ids=["sgd", "muon"])
def test_mode_check_follows_them(tmp_path, optim):
    job = make_job(
        tmp_path / "run", make_data(tmp_path), mode="check", **SETTINGS | {"optim": optim}, **LAYOUTS["zero"]
    )
    assert run(job, check)["status"] == "finished"


def _average_in_bf16():
    batch = make_batch("stack")
    engine = start(make_model("stack"), batch, AdamW(), device="cuda", parallel="zero", precision="bf16", ema=0.999)
    expected = engine.state_dict()
    for _ in range(3):
        engine.step(batch)
        weights = engine.state_dict()
        expected = {name: values.lerp(weights[name], 0.001) for name, values in expected.items()}
    with averaged(engine):
        # The average has moved by millionths, which bf16 would lose.
        torch.testing.assert_close(engine.state_dict(), expected, rtol=2e-7, atol=1e-8)
    torch.testing.assert_close(engine.state_dict(), weights, rtol=0, atol=0)


def test_the_average_is_in_fp32_and_never_waits_for_a_gpu():
    run_on_gpus(2, _average_in_bf16)


def test_the_plan_counts_the_average_and_no_state_of_frozen_weights():
    def predicted(**settings):
        return plan_of(make_model("stack"), make_batch("stack"), targets="next_token", **settings).to_dict()[
            "predicted_memory_mib"
        ]

    elements = sum(weight.numel() for weight in make_model("stack").parameters())
    plain = predicted(predict=True)
    assert predicted(predict=True, ema=0.9) - plain == pytest.approx(4 * elements / 2**20, abs=0.002)
    assert predicted(predict=True, freeze="blocks") < plain


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"freeze": ["blokcs"]},
            "train.freeze has the pattern 'blokcs', which matches no weight. Did you mean 'blocks'",
        ),
        ({"freeze": ["*"]}, "freezes every weight"),
        (
            {"optim": partial(SGD, groups=[{"match": "*.gain"}])},
            r"optim.groups\[0\] has the pattern '\*.gain', which matches no",
        ),
        ({"optim": partial(SGD, groups=[{"match": "blocks"}, {"match": "up"}])}, "Put the narrower pattern first"),
        ({"optim": partial(SGD, groups=[{"match": "up"}]), "freeze": "up"}, "matches only frozen weights"),
        ({"optim": partial(SGD, groups=[{"match": "up", "rate": 1}])}, r"groups\[0\].rate is not a known key"),
        ({"optim": partial(SGD, groups=[{"lr": 1}])}, "must say which weights it matches"),
        ({"ema": 1.0}, "train.ema=1.0 must be a decay between 0 and 1"),
    ],
)
def test_what_cannot_be_meant_is_refused_up_front(tmp_path, settings, message):
    with pytest.raises(ColoError, match=message):
        get_ready(make_job(tmp_path / "run", make_data(tmp_path), **settings | {"optim": settings.get("optim", SGD)()}))


def test_a_tied_weight_goes_by_either_name(tmp_path):
    summary = run(make_job(tmp_path / "run", make_data(tmp_path), steps=1, freeze="head"))
    assert summary["parameters"] - summary["trainable_parameters"] == jobs.VOCAB * 12


@dataclasses.dataclass(frozen=True)
class Halved(SGD):
    def __call__(self, parameters):
        return torch.optim.SGD([weight for _, weight in parameters], lr=self.lr / 2)


def test_a_subclass_keeps_its_own_call():
    assert start(make_model("stack"), make_batch("stack"), Halved(lr=1), parallel="ddp").optimizer.defaults["lr"] == 0.5


def test_a_stock_class_is_a_target_with_its_own_keys_and_defaults(tmp_path):
    optim = ("optim._target_=torch.optim.RMSprop", "optim.alpha=0.9", "optim.eps=1e-3")
    result = run_cli(*jobs.cli_args(tmp_path, *optim, "train.steps=3", "mesh=2", "parallel=zero"), cwd=tmp_path)
    assert result.returncode == 0, result.output
    model, _, _ = jobs.plain_training(3, partial(torch.optim.RMSprop, lr=0.01, alpha=0.9, eps=1e-3))
    assert_matches(exported(tmp_path / "run"), dict(model.state_dict()))
    with pytest.raises(ColoError, match=r"optim.alhpa is not a known key. Did you mean optim.alpha"):
        config_of("optim=custom", optim[0], "optim.alhpa=1")


@pytest.mark.parametrize("decay_type", ["linear", "cosine", "1-sqrt"])
def test_wsd_is_that_of_transformers_after_the_warm_up(decay_type):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = get_wsd_schedule(optimizer, 4, 6, 20, decay_type=decay_type, min_lr_ratio=0.1).lr_lambdas[0]
    ours = WSD(warmup_steps=4, decay_steps=6, decay_type=decay_type, min_lr_ratio=0.1)
    assert [ours(step, 20) for step in range(1, 21)] == pytest.approx([0.25, 0.5, 0.75, 1, *map(theirs, range(4, 20))])


def test_a_cool_down_that_branches_is_the_run_of_that_length(tmp_path):
    def train(folder, *more):
        args = jobs.cli_args(tmp_path, "lr_schedule=wsd", "lr_schedule.warmup_steps=2", "checkpoint.every=4", *more)
        return run_cli(*(arg.replace(f"{tmp_path}/run", folder) for arg in args), cwd=tmp_path)

    assert train("long", "train.steps=10").returncode == 0
    branch = ("resume=long/checkpoints/step-000008", "train.steps=12")
    refused = run_cli(*branch, "lr_schedule.decay_steps=8", "hydra.run.dir=branch", cwd=tmp_path)
    assert refused.returncode == 1 and "set lr_schedule.decay_steps=4" in refused.output
    assert run_cli(*branch, "lr_schedule.decay_steps=4", "hydra.run.dir=branch", cwd=tmp_path).returncode == 0
    assert train("short", "train.steps=12", "lr_schedule.decay_steps=4").returncode == 0
    assert metrics(tmp_path / "branch", "lr") == metrics(tmp_path / "short", "lr")
    assert_matches(exported(tmp_path / "branch"), exported(tmp_path / "short"))
    assert json.loads((tmp_path / "branch/summary.json").read_text())["steps"] == 12
