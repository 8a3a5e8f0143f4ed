import json

import pytest
import torch
import torch.distributed as dist

from colo.check import check
from colo.errors import ColoError
from colo.models import Tiny
from colo.parallel import FSDP, Auto, Zero
from colo.pipeline import OneFOneB
from colo.precision import BF16
from colo.reparam import LoRA, SpectralNorm, WeightNorm
from tests.cli_harness import run_cli
from tests.trainer.jobs import Net, make_data, make_job, run


class MixesRows(Net):
    def __init__(self):
        super().__init__()
        self.blocks[1].register_forward_hook(lambda module, inputs, x: x - x.mean(0))


class OneSmallWrongGradient(Net):
    """The loss is right, and so is the norm: one gradient, a thousandth of the others, is 1% too large if split."""

    def __init__(self):
        super().__init__()
        self.small = torch.nn.Linear(12, 12, bias=False)
        self.blocks[0].register_forward_hook(self.nudge)

    def nudge(self, module, inputs, x):
        extra = 1e-3 * self.small(x.detach())
        return x + extra + (0.01 * (extra - extra.detach()) if len(x) < 4 else 0)


class WrongLossOnly(Net):
    def forward(self, input_ids, labels, attention_mask=None):
        return super().forward(input_ids, labels) + 1e-3 * len(input_ids)


class FeelsRounding(Net):
    """Its loss is 1 higher with a weight that bf16 cannot tell from 1."""

    def __init__(self):
        super().__init__()
        self.almost_one = torch.nn.Parameter(torch.full((2, 2), 1 + 2**-10), requires_grad=False)

    def forward(self, input_ids, labels, attention_mask=None):
        return super().forward(input_ids, labels) + 2**10 * (self.almost_one.float().mean() - 1)


def _outcome(ready):
    try:
        return check(ready)["status"]
    except ColoError as error:
        return str(error)


def _check_with_one_rank_that_steps_too_far(ready):
    def start_engine(built):
        engine = type(ready).start_engine(ready, built)
        for group in engine.optimizer.param_groups:
            group["lr"] *= 1 + 0.01 * dist.get_rank()
        return engine

    object.__setattr__(ready, "start_engine", start_engine)
    return _outcome(ready)


@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.5},
        {"parallel": FSDP(), "reparam": WeightNorm()},
        {"parallel": Zero(), "reparam": LoRA()},
        {"reparam": SpectralNorm()},
        {"parallel": Zero(), "precision": BF16(), "model": Tiny()},
        {"precision": BF16(), "net": FeelsRounding},
        {"parallel": Auto(), "dropout": 0.5},
        {"pipeline": OneFOneB(), "dropout": 0.5},
    ],
    ids=lambda settings: "-".join(type(value).__name__ for value in settings.values()),
)
def test_a_right_layout_passes(tmp_path, settings):
    result = run(make_job(tmp_path, make_data(tmp_path), mesh=2, mode="check", **settings), check)
    assert result["status"] == "finished" and len(result["steps"]) == 3
    assert json.loads((tmp_path / "check.json").read_text())["steps"] == result["steps"]


@pytest.mark.parametrize(
    ("settings", "finding"),
    [
        ({"net": MixesRows}, "the gradient of embed.weight is off"),
        ({"net": MixesRows, "precision": BF16()}, "the gradient of embed.weight is off"),
        ({"net": OneSmallWrongGradient}, "the gradient of small.weight is off by 0.01 of its scale"),
        ({"net": WrongLossOnly}, "process, the loss is"),
    ],
)
def test_a_wrong_model_is_caught_and_the_first_difference_named(tmp_path, settings, finding):
    assert finding in run(make_job(tmp_path, make_data(tmp_path), mesh=2, mode="check", **settings), _outcome)
    assert json.loads((tmp_path / "check.json").read_text())["status"] == "failed"


def test_a_wrong_update_is_caught(tmp_path):
    job = make_job(tmp_path, make_data(tmp_path), mesh=2, parallel=Zero(), mode="check")
    assert "the update of embed.weight" in run(job, _check_with_one_rank_that_steps_too_far)


def test_a_failed_check_exits_non_zero_with_no_traceback(tmp_path):
    model = ("model=custom", f"model._target_={__name__}.MixesRows", f"data.path={make_data(tmp_path).path}")
    result = run_cli(*model, "mode=check", "mesh=2", "parallel=ddp", "device=cpu")
    assert result.returncode != 0
    assert result.output.count("the gradient of embed.weight") == 1 and "Traceback" not in result.output
