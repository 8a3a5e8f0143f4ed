"""Planning with no ranks: the solver finds the best plan, and keeps to its budgets of memory and time."""

import dataclasses
import itertools
import json
import random
import re
from unittest import mock

import pytest
import torch
from torch import nn

import colo
from colo.parallel import Auto
from colo.planner import LocalCluster
from colo.planner.cost import measure
from colo.planner.search.search import Search
from tests.parity import CLUSTER, check, plan_of
from tests.planner.forcing import one_capture
from tests.reference import make_batch, make_model


class Small(nn.Module):
    """Its weight has two readers, which can share a conversion."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 16))

    def forward(self, x):
        return nn.functional.linear(nn.functional.linear(x, self.weight), self.weight).sum()


def _search_of(model, batch, **settings):
    """The `Search` that planning this model sets up."""
    with mock.patch.object(Search, "best", autospec=True, side_effect=Search.best) as best:
        plan_of(model, batch, micro_batches=1, **settings)
    return best.call_args.args[0]


def _every_outcome(accounts):
    """The seconds and peak bytes of each combination of choices."""
    nodes = accounts.space.nodes
    outcomes = []
    for picks in itertools.product(*(node.choices() for node in nodes)):
        choices = dict(zip(nodes, picks, strict=True))
        outcomes.append((accounts.total_seconds(choices), accounts.peak_bytes(choices)))
    return outcomes


@pytest.mark.parametrize("seed", range(4))
def test_the_solver_equals_brute_force(seed):
    generator = random.Random(seed)
    figures = {
        key: 10 ** generator.uniform(-2, 0)
        for key in ("intra_host_gb_per_s", "intra_host_latency_us", "memory_gb_per_s")
    }
    batch = {"x": torch.randn(generator.choice([2, 8, 64]), 16)}
    search = _search_of(Small(), batch, mesh="2", cluster=dataclasses.replace(CLUSTER, **figures))
    outcomes = _every_outcome(search.accounts(()))
    least_bytes = min(size for _, size in outcomes)
    _, bytes_of_fastest = min(outcomes)

    for budget in (1e12, (least_bytes + bytes_of_fastest) / 2, least_bytes * 1.001):
        solution = search.best(budget, ())
        assert solution.doubt is None and solution.peak_bytes <= budget
        assert solution.seconds == pytest.approx(min(time for time, size in outcomes if size <= budget), rel=1e-4)
    assert search.best(least_bytes / 2, ()).peak_bytes == pytest.approx(least_bytes, rel=1e-4)


@pytest.mark.exhaustive
def test_a_tightening_budget_changes_the_plan_and_an_impossible_one_names_the_least_that_fits(tmp_path):
    batch = make_batch("stack", 4, 64)
    path = tmp_path / "plan.json"

    def plan(memory_gb):
        return plan_of(make_model("stack"), batch, mesh="2x2", parallel=Auto(memory_gb=memory_gb), micro_batches=1)

    with one_capture():
        free = plan(None).to_dict()
        with pytest.raises(colo.ColoError, match="least that would fit") as refusal:
            plan(1e-6)
        least = float(re.search(r"memory_gb=([\d.e-]+\d)", str(refusal.value))[1])
        plan(least).save(path)
        with pytest.raises(colo.ColoError, match="least that would fit"):
            plan(least * 0.97)
    tight = json.loads(path.read_text())
    assert tight["predicted_memory_mib"] <= least * 1024 < free["predicted_memory_mib"]
    assert tight["predicted_step_s"] > free["predicted_step_s"]
    assert tight["recomputed"] and not free["recomputed"]

    # The ranks reuse the plan, because solving at the least budget is the slow part of this test.
    trained = check("stack", "2x2", shapes=[(4, 64)] * 2, parallel=Auto(plan=str(path)))
    for key in ("parameters", "operators", "recomputed"):
        assert trained[key] == tight[key]


def test_a_time_limit_gives_a_plan_that_says_it_is_not_proven():
    plan = plan_of(make_model("stack"), make_batch("stack"), mesh="2x2", parallel=Auto(time_limit_s=1e-6))
    assert "Not proven best" in plan.summary() and not plan.to_dict()["proven_best"]


def test_the_local_cluster_is_measured_once(tmp_path, monkeypatch):
    monkeypatch.setenv("COLO_CACHE_DIR", str(tmp_path))
    with mock.patch.object(measure, "measure", wraps=measure.measure) as spy:
        first, second = (LocalCluster().profile(2, "cpu") for _ in range(2))
    assert first == second and spy.call_count == 1
