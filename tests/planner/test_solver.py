"""Planning with no ranks: optimality, budgets, saved plans and what cannot be captured."""

import copy
import dataclasses
import itertools
import json
import random
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import colo
from colo import tracing
from colo.parallel import Auto
from colo.planner import LocalCluster
from colo.planner.cost import measure
from colo.planner.search.search import Search
from tests.harness import run_on_ranks
from tests.parity import CLUSTER, assert_matches, check, plan_of, start
from tests.planner.forcing import forced, one_capture
from tests.reference import make_batch, make_model


class Small(nn.Module):
    """Its weight has two readers, which can share a conversion."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 16))

    def forward(self, x):
        return nn.functional.linear(nn.functional.linear(x, self.weight), self.weight).sum()


def _search_of(model, batch, **settings):
    searches, real = [], Search.best
    with mock.patch.object(Search, "best", lambda self, *args: searches.append(self) or real(self, *args)):
        plan_of(model, batch, micro_batches=1, **settings)
    return searches[0]


@pytest.mark.parametrize("seed", range(4))
def test_the_solver_equals_brute_force(seed):
    generator = random.Random(seed)
    figures = {
        key: 10 ** generator.uniform(-2, 0)
        for key in ("intra_host_gb_per_s", "intra_host_latency_us", "memory_gb_per_s")
    }
    batch = {"x": torch.randn(generator.choice([2, 8, 64]), 16)}
    search = _search_of(Small(), batch, mesh="2", cluster=dataclasses.replace(CLUSTER, **figures))
    accounts = search.accounts(())
    nodes = accounts.space.nodes
    every = (dict(zip(nodes, picks, strict=True)) for picks in itertools.product(*(node.choices() for node in nodes)))
    outcomes = [(accounts.total_seconds(choices), accounts.peak_bytes(choices)) for choices in every]
    smallest, fastest = min(size for _, size in outcomes), min(outcomes)[1]
    for budget in (1e12, (smallest + fastest) / 2, smallest * 1.001):
        solution = search.best(budget, ())
        assert solution.doubt is None and solution.peak_bytes <= budget
        assert solution.seconds == pytest.approx(min(time for time, size in outcomes if size <= budget), rel=1e-4)
    assert search.best(smallest / 2, ()).peak_bytes == pytest.approx(smallest, rel=1e-4)


def test_a_tightening_budget_changes_the_plan_and_an_impossible_one_names_the_least_that_fits():
    batch = make_batch("stack", 4, 64)

    def plan(memory_gb):
        return plan_of(
            make_model("stack"), batch, mesh="2x2", parallel=Auto(memory_gb=memory_gb), micro_batches=1
        ).to_dict()

    with one_capture():
        free = plan(None)
        with pytest.raises(colo.ColoError, match="least that would fit") as refusal:
            plan(1e-6)
        least = float(re.search(r"memory_gb=([\d.e-]+\d)", str(refusal.value))[1])
        tight = plan(least)
        with pytest.raises(colo.ColoError, match="least that would fit"):
            plan(least * 0.97)
    assert tight["predicted_memory_mib"] <= least * 1024 < free["predicted_memory_mib"]
    assert tight["predicted_step_s"] > free["predicted_step_s"] and tight["recomputed"] and not free["recomputed"]
    check("stack", "2x2", shapes=[(4, 64)] * 2, parallel=Auto(memory_gb=least), micro_batches=1)


def test_a_time_limit_gives_a_plan_that_says_it_is_not_proven():
    plan = plan_of(make_model("stack"), make_batch("stack"), mesh="2x2", parallel=Auto(time_limit_s=1e-6))
    assert "Not proven best" in plan.summary() and not plan.to_dict()["proven_best"]


def test_a_saved_plan_is_reused_as_it_is_and_refused_for_another_model_or_mesh(tmp_path):
    path, batch = tmp_path / "plan.json", make_batch("stack")
    first = plan_of(make_model("stack"), batch, predict=True, mesh="2x2", parallel="tp")
    first.save(path)
    assert all(word in first.explain() for word in ("blocks.[0-3].up.weight", "activations", "all-", "ddp", "zero"))
    again = plan_of(make_model("stack"), batch, mesh="2x2", parallel=Auto(plan=str(path))).to_dict()
    assert all(
        again[key] == json.loads(path.read_text())[key] for key in ("parameters", "operators", "predicted_step_s")
    )
    for name, mesh, message in (("awkward", "2x2", "another model"), ("stack", "4", "made for mesh=2x2")):
        with pytest.raises(colo.ColoError, match=message):
            plan_of(make_model(name), batch, mesh=mesh, parallel=Auto(plan=str(path)))
    path.write_text(path.read_text().replace('"used": "', '"used": "S7,'))
    with pytest.raises(colo.ColoError, match="is not a plan"):
        plan_of(make_model("stack"), batch, mesh="2x2", parallel=Auto(plan=str(path)))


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


def test_a_label_outside_the_vocabulary_is_an_error_in_the_fused_head():
    batch = make_batch("stack")
    engine = start(make_model("stack"), batch)
    with pytest.raises(RuntimeError, match="outside the classes"):
        engine.step({**batch, "labels": batch["input_ids"] + 30})


def test_the_fused_head_in_several_chunks_matches_one_process():
    with mock.patch("colo.kernels.loss_head.chunk_rows", return_value=7):
        assert_matches(make_model("stack"), [make_batch("stack")] * 2, micro_batches=2, evaluate=make_batch("stack", 5))


def _with_unlike_chunks(rest):
    def batch(targets_of_second_rank):
        ids = make_batch("stack", 2, seed=targets_of_second_rank)["input_ids"]
        return {
            "input_ids": ids,
            "labels": ids.masked_fill(torch.arange(9) > torch.tensor([[8], [targets_of_second_rank]]), -100),
        }

    with (
        mock.patch("colo.kernels.loss_head.chunk_rows", return_value=5),
        forced(lambda node: _data_parallel(node, rest)),
    ):
        engine = assert_matches(
            make_model("stack"), [batch(8), batch(3), batch(8)], mesh=2, parallel=Auto(bucket_mb=1e-4)
        )
    assert engine.plan.layouts["head.weight"].gathered_axes


def _data_parallel(node, rest):
    if hasattr(node, "op"):
        return node.preferring(node.data_parallel_fit)
    return node.preferring(lambda mode: mode[1] != rest)


@pytest.mark.parametrize("rest", ["kept", "streamed"])
def test_ranks_whose_heads_have_different_numbers_of_chunks_stay_in_step(rest):
    run_on_ranks(2, _with_unlike_chunks, rest)


def test_the_local_cluster_is_measured_once(tmp_path, monkeypatch):
    monkeypatch.setenv("COLO_CACHE_DIR", str(tmp_path))
    with mock.patch.object(measure, "measure", wraps=measure.measure) as spy:
        first, second = (LocalCluster().profile(2, "cpu") for _ in range(2))
    assert first == second and spy.call_count == 1
