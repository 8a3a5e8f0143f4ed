"""ddp, fsdp, zero and offload against plain PyTorch."""

import contextlib
import copy
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import colo
from colo.comm import collectives
from colo.parallel import DiskOffload, Zero
from colo.parallel.weights.prefetch import Prefetcher
from tests.grids import exhaustive, pairs
from tests.harness import run_on_ranks
from tests.parity import assert_matches, check, close, start
from tests.reference import adamw, loss_of, make_batch, make_model, sgd

STRATEGIES = ["ddp", "fsdp", "zero"]
MESHES = ["1", "2x1", "3", "2x2"]
SMALL_BUCKETS = Zero(bucket_mb=0.004)


@pytest.mark.parametrize(("parallel", "mesh"), pairs(STRATEGIES, MESHES))
def test_tied_llama_with_unequal_targets_and_uneven_batches_matches_one_process(parallel, mesh):
    check("llama", mesh, shapes=[(8, 16), (7, 17), (2, 5)], parallel=parallel, micro_batches=3, evaluate=(7, 5))


@pytest.mark.parametrize("name", ["llama", exhaustive("gpt2"), "awkward"])
@pytest.mark.parametrize(("mesh", "offload"), pairs(MESHES, ["host", "disk", "none"]))
def test_zero_and_offload_match_one_process(mesh, offload, name):
    settings = {"parallel": Zero(bucket_mb=0.01), "offload": offload, "recompute": offload == "host"}
    check(name, mesh, shapes=[(8, 9), (7, 9)], evaluate=(1, 5), **settings)


@pytest.mark.parametrize("parallel", STRATEGIES)
def test_adamw_with_recomputation_matches_one_process(parallel):
    # Adam turns the rounding of a gradient that is truly zero into a step of up to its learning rate.
    wider = {"rtol": 1e-5, "atol": 1e-4}
    check("llama", "4", parallel=parallel, optimizer=adamw, recompute=True, weights_within=wider, evaluate=(1, 5))


def _on_backend_collectives(parallel):
    with mock.patch.object(collectives, "uses_pairs", lambda tensor: not tensor.is_floating_point()):
        assert_matches(make_model("gpt2"), [make_batch("gpt2", 5)] * 2, mesh="2x2", parallel=parallel)


@pytest.mark.parametrize("parallel", ["ddp", "zero"])
def test_the_collectives_that_gpus_use_match_too(parallel):
    run_on_ranks(4, _on_backend_collectives, parallel)


def two_groups(named):
    named = list(named)
    vectors, matrices = ([w for _, w in named if (w.ndim == 1) == flag] for flag in (True, False))
    return torch.optim.SGD([{"params": vectors, "lr": 0.3}, {"params": matrices, "weight_decay": 0.1}], 0.1, 0.9)


def _own_loop(parallel):
    plain = make_model("llama")
    plain.model.layers[0].requires_grad_(False)
    model = copy.deepcopy(plain)
    if torch.distributed.get_rank():
        nn.init.zeros_(model.lm_head.weight)  # rank 0's weights count
    engine = colo.prepare(model, two_groups, parallel=parallel, device="cpu")
    optimizer = two_groups((name, weight) for name, weight in plain.named_parameters() if weight.requires_grad)
    schedules = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (engine.optimizer, optimizer)]
    for seed in range(3):
        batch = make_batch("llama", 5, seed=seed)
        optimizer.zero_grad()
        plain(**batch).loss.backward()
        optimizer.step()
        engine.step(batch)
        for schedule in schedules:
            schedule.step()
    close(engine.state_dict(), dict(plain.state_dict()), "weights")
    assert not any("layers.0." in name for name, _ in engine.optimizer_shards())


@pytest.mark.parametrize(("ranks", "parallel"), pairs([1, 2, 3, 4], STRATEGIES))
def test_own_loop_with_two_groups_and_a_frozen_layer_matches_one_process(ranks, parallel):
    run_on_ranks(ranks, _own_loop, parallel)


def _ten_and_a_hundred(settings):
    batch = make_batch("stack", 4, 101)
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][0, 11:] = batch["labels"][2:] = -100
    engine = assert_matches(make_model("stack"), [batch], **settings)
    assert engine.step(batch).targets == 110
    before = engine.state_dict()
    assert engine.step({**batch, "labels": torch.full_like(batch["labels"], -100)}).targets == 0
    close(engine.state_dict(), before, "weights", rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings", [{"parallel": "ddp"}, {"parallel": "fsdp", "micro_batches": 2}, {"pipeline": "gpipe"}]
)
def test_rows_with_10_100_and_no_targets_give_one_mean(settings):
    run_on_ranks(2, _ten_and_a_hundred, {"mesh": "2", **settings})


class Routed(nn.Module):
    """Each row takes its own expert, so ranks use different weights, in different orders."""

    def __init__(self, listed=True):
        super().__init__()
        self.shared = nn.Linear(4, 4)
        experts = {str(number): nn.Linear(4, 4) for number in range(4)}
        self.experts = nn.ModuleList(experts.values()) if listed else nn.ModuleDict(experts)

    def forward(self, x, route):
        experts = list(self.experts.children())
        return torch.stack(
            [self.shared(experts[int(at)](row)).sin().sum() for row, at in zip(x, route, strict=True)]
        ).mean()


def _routed(parallel, listed=True):
    torch.manual_seed(0)
    batches = [
        {"x": torch.randn(4, 4), "route": torch.tensor(route)} for route in ([0, 1, 2, 0], [1, 1, 0, 2], [2, 2, 2, 2])
    ]
    try:
        return assert_matches(Routed(listed), batches, mesh="2", parallel=parallel).plan.summary()
    except colo.ColoError as error:
        return str(error)


@pytest.mark.parametrize("parallel", ["ddp", Zero(bucket_mb=1e-4), "zero"])
def test_a_weight_that_only_one_rank_uses_matches(parallel):
    assert run_on_ranks(2, _routed, parallel)[0].startswith("Plan: ")


@pytest.mark.parametrize("listed", [True, False])
def test_fsdp_names_a_weight_that_only_one_rank_uses(listed):
    assert all("Only some ranks' batches use experts." in error for error in run_on_ranks(2, _routed, "fsdp", listed))


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Binary(nn.Module):
    def __init__(self, clamps=False):
        super().__init__()
        self.weight, self.scale, self.clamps = nn.Parameter(torch.randn(5, 4)), nn.Parameter(torch.tensor(0.5)), clamps

    def forward(self, x):
        if self.clamps:
            self.weight.data.clamp_(-1, 1)
        return (F.linear(x, Straight.apply(self.weight)) * self.scale).sin().mean()


def _binary():
    torch.manual_seed(0)
    batches = [{"x": torch.randn(4, 4)}] * 2
    assert_matches(Binary(), batches, mesh="2", parallel="zero")
    with pytest.raises(colo.ColoError, match="changes or hooks its weight weight"):
        start(Binary(clamps=True), batches[0], mesh="2", parallel="zero").step(batches[0])
    with pytest.raises(colo.ColoError, match="cannot shard scale"):
        start(Binary(), batches[0], mesh="2", parallel="fsdp")
    with pytest.raises(colo.ColoError, match="different batches"):
        start(Binary(), batches[0], mesh="2", parallel="ddp").step(
            {"x": torch.ones(4, 4) * torch.distributed.get_rank()}
        )


def test_zero_follows_a_custom_function_and_what_would_be_silently_wrong_is_refused():
    run_on_ranks(2, _binary)


def _most_gathered():
    model, batch = make_model("llama", num_hidden_layers=6), make_batch("llama")
    total = sum(weight.numel() for weight in model.parameters())
    real = Prefetcher.get
    seen = {}  # a weak reference to the memory of each gathered weight
    most = 0  # elements alive at once

    def get(prefetcher, weight):
        nonlocal most
        tensor = real(prefetcher, weight)
        seen[tensor.data_ptr()] = weakref.ref(tensor.untyped_storage())
        most = max(most, sum(storage.nbytes() // 4 for ref in seen.values() if (storage := ref()) is not None))
        return tensor

    engine = start(model, batch, mesh="2", parallel=SMALL_BUCKETS)
    with mock.patch.object(Prefetcher, "get", get):
        engine.step(batch)
        engine.step(batch)  # which prefetches
    return most / total, sum(weight.numel() for weight in model.parameters()) / total


def test_zero_stores_a_share_and_frees_each_weight_after_its_use():
    for gathered, stored in run_on_ranks(2, _most_gathered):
        assert gathered < 0.1 and stored == pytest.approx(0.5, abs=0.01)


def test_batch_norm_statistics_advance_once_under_recomputation():
    assert_matches(make_model("resnet"), [make_batch("resnet", 4)] * 2, parallel="ddp", recompute=True)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    engine = colo.prepare(Binary(), adamw, device="cpu")
    before = engine.state_dict()
    assert not engine.step({"x": torch.full((2, 4), torch.inf)}).loss.isfinite()
    close(engine.state_dict(), before, "weights", rtol=0, atol=0)


def test_rows_of_unequal_targets_need_a_rule_when_the_shift_is_unknown():
    model, batch = make_model("stack"), make_batch("stack")
    expected = loss_of(model(**batch)).item()
    with pytest.raises(colo.ColoError, match="next_token"):
        colo.prepare(copy.deepcopy(model), sgd, device="cpu").step(batch)
    engine = colo.prepare(model, sgd, targets="next_token", micro_batches=3, device="cpu")
    assert engine.step(batch).loss.item() == pytest.approx(expected)


@pytest.mark.parametrize("fault", ["unwritable", "full", "fills up"])
def test_an_unusable_offload_folder_is_named(tmp_path, fault):
    (tmp_path / "file").touch()
    folder = tmp_path / ("file" if fault == "unwritable" else "") / "offload"
    patches = {
        "full": mock.patch("shutil.disk_usage", return_value=mock.Mock(free=10)),
        "fills up": mock.patch("os.posix_fallocate", side_effect=OSError(28, "No space left on device"), create=True),
    }
    with patches.get(fault, contextlib.nullcontext()), pytest.raises(colo.ColoError, match=f"{folder}.*offload.path"):
        colo.prepare(Binary(), sgd, offload=DiskOffload(str(folder)), device="cpu")
