"""Muon against `torch.optim.Muon`, and other optimizers that need whole matrices against themselves on one process."""

import copy
import dataclasses
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import colo
from colo.optim import Constant, Muon
from colo.optim.stock import OptimizerClass
from colo.parallel.updates.exchange import Parcel, assign_owners
from tests.gpu.stand_in import run_on_gpus
from tests.grids import exhaustive
from tests.harness import run_on_ranks
from tests.job import jobs
from tests.parity import assert_matches, close, start
from tests.reference import Block, Stack, loss_of, make_batch, make_model

MUON = {"lr": 0.02, "weight_decay": 0.1, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
# Two runs of the iteration whose inputs differ in the last bit of bf16 are about this far apart.
ROUNDING = 0.04
LAYOUTS = [
    {"mesh": "2", "parallel": "ddp"},
    {"mesh": "3", "parallel": "zero"},
    {"mesh": "2x2", "parallel": "tp"},
    {"mesh": "2x2", "parallel": "zero", "pipeline": "1f1b", "micro_batches": 2},
    {"mesh": "2", "parallel": "fsdp"},
    {"mesh": "2", "parallel": "zero", "offload": "disk"},
]


def ids(layout):
    return "-".join(map(str, layout.values()))


def on_ranks(layout, function, *args):
    return run_on_ranks(colo.Mesh.parse(layout["mesh"]).size, function, *args, layout)


class ExpertBlock(Block):
    """Has three matrices in one weight, of very different sizes of gradient."""

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(3, 12, 12) / 4)

    def forward(self, x):
        for expert, share in zip(self.experts, (1.0, 0.1, 0.01), strict=True):
            x = x + share * torch.tanh(x @ expert)
        return super().forward(x)


class Experts(Stack):
    def __init__(self):
        super().__init__()
        self.blocks.append(ExpertBlock())


class PlainMuon:
    """torch's Muon on the matrices in the blocks, with each expert as one, and its AdamW on all else."""

    def __init__(self, model):
        self.pieces = {}  # each matrix as a parameter, with the weight that it is a view of
        others = []
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or not ("blocks." in name or "layers." in name):
                others.append(weight)
                continue
            for number, matrix in enumerate(weight.detach().view(-1, *weight.shape[-2:])):
                self.pieces[nn.Parameter(matrix)] = weight, number
        self.optimizers = (
            torch.optim.Muon(list(self.pieces), **MUON),
            torch.optim.AdamW(others, lr=MUON["lr"], weight_decay=MUON["weight_decay"]),
        )

    def step(self):
        for piece, (weight, number) in self.pieces.items():
            piece.grad = weight.grad.view(-1, *piece.shape)[number]
        for optimizer in self.optimizers:
            optimizer.step()


def _muon_agrees(name, layout):
    """Both sides start each step from the engine's weights, so that the rounding does not build up."""
    model = make_model(name)
    plain = copy.deepcopy(model)
    optimizer = PlainMuon(plain)
    batches = [make_batch("stack", 16, 17, seed=seed) for seed in range(3)]
    engine = start(model, batches[0], Muon(**MUON), clip_norm=0.2, **layout)
    hidden = {weight for weight, _ in optimizer.pieces.values()}
    is_fp32 = layout.get("precision", "fp32") == "fp32"
    for batch in batches:
        before = engine.state_dict()
        plain.load_state_dict(before)
        plain.zero_grad()
        loss_of(plain(**batch)).backward()
        engine.backward(batch)
        for key, gradient in engine.full_gradients():
            if is_fp32:
                close(gradient, plain.get_parameter(key).grad, f"gradient of {key}")
            plain.get_parameter(key).grad = gradient  # or Adam would magnify the rounding of one that is near 0
        nn.utils.clip_grad_norm_(plain.parameters(), 0.2)
        optimizer.step()
        engine.update()

        after = engine.state_dict()
        for key, weight in plain.named_parameters():
            if weight not in hidden:
                close(after[key], weight.detach(), key)
                continue
            errors, updates = ((weight.detach() - each[key]).norm(dim=(-2, -1)) for each in (after, before))
            assert (errors < ROUNDING * updates).all(), (key, errors / updates)
    return {name: shard.read().cpu() for name, shard in engine.shards().items() if not shard.spec.split_axes}


def _assert_bit_equal(ranks):
    first = {}
    for weights in ranks:
        for name, values in weights.items():
            assert torch.equal(first.setdefault(name, values), values), name


@pytest.mark.parametrize(
    "layout", [*LAYOUTS, {"mesh": "2", "parallel": "zero", "precision": "bf16"}, {"mesh": "1"}], ids=ids
)
def test_muon_agrees_with_torchs_and_treats_each_expert_as_a_matrix(layout):
    _assert_bit_equal(on_ranks(layout, _muon_agrees, Experts))


def test_muon_finds_the_hidden_matrices_of_a_transformer():
    on_ranks({"mesh": "1x2", "parallel": "tp"}, _muon_agrees, "llama")


@pytest.mark.parametrize(("parallel", "precision"), [("zero", "bf16"), ("ddp", "fp16")])
def test_muon_never_waits_for_a_gpu(parallel, precision):
    layout = {"mesh": "2", "parallel": parallel, "precision": precision, "device": "cuda"}
    _assert_bit_equal(run_on_gpus(2, _muon_agrees, Experts, layout))


def _skips(layout):
    model, batch = make_model(Experts), make_batch("stack")
    engine = start(model, batch, Muon(**MUON), **layout)
    engine.step(batch)
    before = engine.state_dict(), {key: shard.read().cpu() for key, shard in engine.optimizer_shards().items()}
    model.head.register_forward_hook(lambda _, __, logits: logits * torch.nan)
    engine.step(batch)
    after = engine.state_dict(), {key: shard.read().cpu() for key, shard in engine.optimizer_shards().items()}
    close(after, before, "the state", rtol=0, atol=0)


def test_a_step_that_is_not_finite_changes_neither_weights_nor_momentum():
    run_on_gpus(2, _skips, {"mesh": "2", "parallel": "zero", "device": "cuda"})


class Lamb(torch.optim.Optimizer):
    """Scales each update by its weight's norm, and counts its steps in a plain number."""

    def __init__(self, params, lr=0.02):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                mean = state.setdefault("mean", torch.zeros_like(weight)).lerp_(weight.grad, 1 / state["count"])
                weight.sub_(mean * (group["lr"] * (weight.norm() + 0.1) / (mean.norm() + 1e-3)))


def _matches(kind, layout):
    batches = [make_batch("stack", seed=seed) for seed in range(3)]
    optimizer = OptimizerClass(kind, {"lr": 0.02})
    engine = assert_matches(make_model("stack"), batches, optimizer, clip_norm=0.2, **layout)
    assert engine.differences == []


@pytest.mark.parametrize("layout", [exhaustive(each) if each["mesh"] == "2x2" else each for each in LAYOUTS], ids=ids)
def test_any_optimizer_that_needs_whole_weights_matches_one_process(layout):
    for kind in (torch.optim.Adafactor, Lamb):
        on_ranks(layout, _matches, kind)


def _is_exact_in_bf16(layout):
    model, batch = make_model("stack"), make_batch("stack")
    plain = copy.deepcopy(model)
    optimizer = Lamb(plain.parameters())
    engine = start(model, batch, OptimizerClass(Lamb, {}), precision="bf16", **layout)
    for _ in range(2):
        engine.backward(batch)
        for name, gradient in engine.full_gradients():
            plain.get_parameter(name).grad = gradient
        optimizer.step()
        engine.update()
    close(engine.state_dict(), plain.state_dict(), "weights")


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=ids)
def test_such_an_optimizer_updates_the_exact_values_of_bf16_weights(layout):
    on_ranks(layout, _is_exact_in_bf16)


@pytest.mark.parametrize("optim", [OptimizerClass(torch.optim.Adafactor, {}), OptimizerClass(Lamb, {}), Muon(lr=0.002)])
def test_their_state_follows_a_run_to_other_layouts(tmp_path, optim):
    make_job = partial(jobs.make_job, data=jobs.make_data(tmp_path), optim=optim, lr_schedule=Constant())
    jobs.run(make_job(tmp_path / "unbroken", steps=4))
    layouts = {"mesh": 2, "parallel": "zero"}, {"mesh": 2, "pipeline": "1f1b"}, {"mesh": "1x2", "parallel": "tp"}, {}
    for steps, layout in enumerate(layouts, 1):
        jobs.run(make_job(tmp_path / "broken", steps=steps, **layout))
    broken, unbroken = (jobs.exported(tmp_path / name) for name in ("broken", "unbroken"))
    if not isinstance(optim, Muon):
        jobs.assert_matches(broken, unbroken)
        return
    torch.manual_seed(0)
    for name, first in jobs.Net().named_parameters():
        assert (broken[name] - unbroken[name]).norm() < ROUNDING * (unbroken[name] - first).norm(), name


def test_a_model_with_no_hidden_matrix_is_refused(tmp_path):
    job = jobs.make_job(tmp_path / "run", jobs.make_data(tmp_path), optim=Muon())
    with pytest.raises(colo.ColoError, match="finds no hidden matrix"):
        jobs.run(dataclasses.replace(job, setup=dataclasses.replace(job.setup, freeze=["blocks"])))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 9))
def test_no_owner_has_more_than_its_share_and_one_matrix(costs, owners):
    parcels = [Parcel(None, (cost,), None, cost) for cost in costs]
    (assigned,) = assign_owners(parcels, owners)
    loads = [sum(parcel.cost for parcel in parcels if assigned[parcel] == owner) for owner in range(owners)]
    assert sum(loads) == sum(costs) and max(loads) <= sum(costs) / owners + max(costs)
