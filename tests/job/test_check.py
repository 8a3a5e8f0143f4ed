import json
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from colo.errors import ColoError
from colo.job.check import check
from colo.models import Tiny
from colo.parallel import FSDP, Auto, Zero
from colo.pipeline import OneFOneB
from colo.precision import BF16, FP16
from colo.reparam import LoRA, SpectralNorm, WeightNorm
from tests.cli_harness import run_cli
from tests.job.jobs import Block, Net, make_data, make_job, run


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
        {"parallel": Zero(), "reparam": LoRA(), "precision": BF16()},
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


class OverflowsAtFirst(Net):
    """Its gradient overflows fp16 at the first loss scale. Its loss is 64 higher with a weight rounded to bf16."""

    def __init__(self):
        super().__init__()
        self.almost_one = torch.nn.Parameter(torch.full((2, 2), 1 + 2**-10), requires_grad=False)

    def forward(self, input_ids, labels, attention_mask=None):
        return 100 * super().forward(input_ids, labels) + 2**16 * (1 + 2**-10 - self.almost_one.float().mean())


def _check_and_give_loss_scales(ready):
    def start_engine(built):
        engine = type(ready).start_engine(ready, built)
        scales.extend([engine.loss_scale.value.item(), engine.loss_scale])
        return engine

    scales = []
    object.__setattr__(ready, "start_engine", start_engine)
    return _outcome(ready), scales[0], scales[1].value.item()


def test_fp16_is_checked_with_its_own_rounding_and_after_its_overflows(tmp_path):
    job = make_job(tmp_path, make_data(tmp_path), net=OverflowsAtFirst, mesh=2, precision=FP16(), mode="check")
    outcome, first_scale, last_scale = run(job, _check_and_give_loss_scales)
    assert outcome == "finished" and last_scale < first_scale


def test_a_wrong_update_is_caught(tmp_path):
    job = make_job(tmp_path, make_data(tmp_path), mesh=2, parallel=Zero(), mode="check")
    assert "the update of embed.weight" in run(job, _check_with_one_rank_that_steps_too_far)


def test_a_failed_check_exits_non_zero_with_no_traceback(tmp_path):
    model = ("model=custom", f"model._target_={__name__}.MixesRows", f"data.path={make_data(tmp_path).path}")
    result = run_cli(*model, "mode=check", "mesh=2", "parallel=ddp", "device=cpu")
    assert result.returncode != 0
    assert result.output.count("the gradient of embed.weight") == 1 and "Traceback" not in result.output


class Deep(Net):
    def __init__(self):
        super().__init__(width=64)
        self.blocks = torch.nn.ModuleList(Block(64, 0.0) for _ in range(12))


class ReachesItsWeightsOddly(Net):
    """Outside their modules, through `.data`, inside a list, and again when it recomputes."""

    def forward(self, input_ids, labels, attention_mask=None):
        first, second = self.blocks
        x = self.embed(input_ids) * first.up.weight.data.abs().max()
        x = x + torch.cat([first.up.weight, second.down.weight.T]).reshape(-1, 12)[: x.shape[1]]
        x = checkpoint(second, first(x), use_reentrant=False)
        return torch.nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


class LiveBytes(TorchDispatchMode):
    """Follows the most memory that the tensors which operators make under it have held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = [each.untyped_storage() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if not tensor.is_meta and not any(tensor.untyped_storage() is storage for storage in given):
                self.live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
                self.peak = max(self.peak, sum(self.live.values()))
        return result


def _as_if_large(entry, ready):
    from colo.job.check import plain, streaming

    with mock.patch.object(plain, "_RESIDENT_BYTES", 0), mock.patch.object(streaming, "_SHELVED_BYTES", 0):
        return entry(ready)


def _bytes_beside_the_engine(ready):
    def start_engine(built):
        engine = type(ready).start_engine(ready, built)
        engine.backward, engine.update = partial(unseen, engine.backward), partial(unseen, engine.update)
        memory.__enter__()
        return engine

    def unseen(method, *args):
        memory.__exit__(None, None, None)
        try:
            return method(*args)
        finally:
            memory.__enter__()

    def build_model():
        with torch.utils._python_dispatch._disable_current_modes():  # a custom model is built whole
            return type(ready).build_model(ready)

    memory = LiveBytes()
    vars(ready).update(start_engine=start_engine, build_model=build_model)
    try:
        assert check(ready)["status"] == "finished"
    finally:
        memory.__exit__(None, None, None)
    return memory.peak


def test_the_check_of_a_large_model_holds_only_a_few_tensors_beside_the_engine(tmp_path):
    job = make_job(tmp_path, make_data(tmp_path), net=Deep, mode="check", check_steps=2)
    weights = sum(weight.nbytes for weight in Deep().parameters())
    assert run(job, partial(_as_if_large, _bytes_beside_the_engine)) < weights / 2


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({"model": Tiny(layers=1), "precision": BF16(), "parallel": Zero()}, "finished"),
        ({"model": Tiny(layers=1), "reparam": SpectralNorm()}, "finished"),
        ({"net": ReachesItsWeightsOddly}, "finished"),
        ({"net": OneSmallWrongGradient, "mesh": 2}, "the gradient of small.weight is off by 0.01 of its scale"),
    ],
)
def test_a_large_model_is_judged_as_a_small_one_is(tmp_path, settings, outcome):
    job = make_job(tmp_path, make_data(tmp_path), mode="check", check_steps=2, **settings)
    assert outcome in run(job, partial(_as_if_large, _outcome))


def test_the_plain_model_runs_without_tf32_and_leaves_the_switches_as_they_were(tmp_path):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    class NotesSwitches(Net):
        def forward(self, input_ids, labels, attention_mask=None):
            seen.append(switches())
            return super().forward(input_ids, labels)

    seen = []
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        run(make_job(tmp_path, make_data(tmp_path), net=NotesSwitches, mode="check", check_steps=1), check)
        assert seen[-1] == (False, False) and switches() == (True, True)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
