"""mesh=auto, and the parts of the cost model that it leans on."""

import dataclasses
import json
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM

import colo
from colo.cli.config.build import JobRequest
from colo.engine import Engine, graphs, tracing
from colo.job import out_of_memory
from colo.job.job import capture_ahead, get_ready, planned, show_plan
from colo.launch.local import launch
from colo.parallel import Auto, Manual
from colo.pipeline import Interleaved, OneFOneB, ZeroBubble
from colo.tensor import Mesh
from colo.tensor.moves import Move
from tests.cli.test_config import config_of
from tests.cli_harness import TINY
from tests.grids import exhaustive
from tests.harness import run_on_ranks
from tests.parity import CLUSTER, _named_case, plan_of
from tests.planner.forcing import one_capture
from tests.reference import make_batch, make_model

# As slow as a GPU is for a large model, so that a tiny one has the same choices to make.
GPUS = dataclasses.replace(
    CLUSTER, device="cuda", devices_per_host=4, inter_host_gb_per_s=0.0005, intra_host_gb_per_s=0.05, overlap=0.75
)


def job_of(folder, *overrides):
    overrides = [*TINY, "logger=none", *overrides]
    return JobRequest(config_of(*overrides), overrides, folder, "").build()


def stack_plan(predict=False, rows=16, length=4, **settings):
    settings = {"cluster": GPUS, "targets": "next_token", **settings}
    return plan_of(make_model("stack"), make_batch("stack", rows, length), predict, **settings)


@pytest.mark.parametrize("share", [None, 0.6])
def test_four_ranks_train_in_the_layout_that_is_chosen_also_under_a_budget(share):
    with one_capture():
        free = plan_of(make_model("stack"), make_batch("stack"), mesh="auto", devices=4, targets="next_token")
        memory_gb = share and share * free.estimate.memory_bytes / 2**30
    settings = {"mesh": "auto", "parallel": Auto(memory_gb=memory_gb), "clip_norm": 0.2}
    plan = run_on_ranks(4, _named_case, "stack", settings, ((8, 9), (7, 9)), {})[0]
    assert Mesh.parse(plan["mesh"]).size == 4 and plan["command"].startswith(f"mesh={plan['mesh']} ")
    assert not share or plan["predicted_memory_mib"] <= 1024 * memory_gb


def test_no_mesh_that_a_user_could_give_is_faster_and_slow_links_between_hosts_get_a_pipeline():
    with one_capture():
        chosen = stack_plan(mesh="auto", devices=8, predict=True)
        given = [stack_plan(mesh=mesh, parallel=name) for mesh in ("8", "2x4") for name in ("auto", "tp", "cp")]
        given.append(stack_plan(mesh="2x4", pipeline="1f1b"))
        again = stack_plan(mesh=chosen.mesh, pipeline=chosen.pipeline, micro_batches=chosen.micro_batches)
    assert chosen.pipeline and chosen.estimate.step_s <= min(plan.estimate.step_s for plan in given)
    assert chosen.runners_up and all(chosen.estimate.step_s <= rival.step_s for rival in chosen.runners_up)
    assert all(again.to_dict()[key] == chosen.to_dict()[key] for key in ("operators", "parameters", "command"))
    assert re.search(r"pipeline=\w+ .* faster", given[0].advice) and again.advice is None


def test_auto_never_loses_to_its_own_table_whose_rows_meet_the_budget_in_their_own_ways():
    with one_capture():
        roomy = stack_plan(mesh="2x2", rows=32, length=32).estimate.memory_bytes / 2**30
        for share in (1.1, 0.7, 0.45):
            plan = stack_plan(mesh="2x2", rows=32, length=32, parallel=Auto(memory_gb=share * roomy), predict=True)
            fitting = {name: row for name, row in plan.alternatives.items() if row.memory_bytes <= plan.budget_bytes}
            assert {"zero", "tp"} <= set(fitting)
            # Only a graph adds up the number of targets over its ranks, which shows in a model as small as this.
            counting_s = plan.micro_batches * 5e-6
            assert all(plan.estimate.step_s <= row.step_s + counting_s for row in fitting.values())


class Unsplittable(nn.Linear):
    def forward(self, x):
        return torch.cdist(super().forward(x), self.weight).mean()


def test_auto_keeps_a_slow_graph_where_the_loss_has_an_unknown_operator_that_might_join_rows():
    plan = plan_of(Unsplittable(64, 64), {"x": torch.zeros(256, 64)}, mesh=4, predict=True)
    assert plan.program and "cdist" in plan.fallbacks[0]
    assert plan.estimate.step_s > 1.2 * plan.alternatives["ddp"].step_s


def test_what_the_user_has_set_stays_set(tmp_path):
    with one_capture():
        plan = stack_plan(mesh="auto", devices=8, parallel="tp", pipeline="gpipe", micro_batches=2, recompute=True)
        assert (plan.parallel, plan.pipeline, plan.micro_batches, len(plan.recomputed)) == ("tp", "gpipe", 2, 4)
        assert stack_plan(mesh="auto", devices=8, parallel=Manual(axes=["shard", "tensor"])).stage_mesh.ndim == 2
        typed = job_of(tmp_path, "mesh=auto", "devices=8", "pipeline=none", "train.recompute=false").setup
        assert typed.recompute == "never" and stack_plan(mesh=typed.mesh).pipeline is None


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))

    def forward(self, x):
        x = self.layers(x)
        return F.cross_entropy(x @ x.T, torch.arange(len(x)))


def test_a_model_whose_rows_meet_gets_no_pipeline():
    plan = plan_of(Contrastive(), {"x": torch.zeros(16, 256)}, mesh="auto", devices=8, cluster=GPUS)
    assert plan.pipeline is None and plan.micro_batches == 1


def test_a_model_that_does_not_fit_is_offloaded_or_told_how_many_devices_it_needs():
    with one_capture():
        weights_gb = 4 * sum(weight.numel() for weight in make_model("stack").parameters()) / 2**30
        tight = {"parallel": Auto(memory_gb=2.5 * weights_gb), "rows": 2}
        offloaded = stack_plan(mesh="auto", devices=1, **tight)
        assert offloaded.offload.name == "host" and "offload=host" in offloaded.command
        with pytest.raises(colo.ColoError, match="devices=") as refusal:
            stack_plan(mesh="1", **tight)
        devices = int(re.search(r"devices=(\d+)", str(refusal.value))[1])
        assert f"devices={devices}" in offloaded.note
        assert stack_plan(mesh="auto", devices=devices, **tight).offload is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mesh": "2x2", "devices": 8}, "Add mesh=auto"),
        ({"mesh": "auto", "devices": 0}, "1 or more"),
        ({"parallel": "zero", "recompute": "selective"}, "needs the model's graph"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, cause):
    with pytest.raises(colo.ColoError, match=cause):
        colo.Setup(**settings)


@pytest.mark.parametrize(("variables", "devices"), [({}, 1), ({"WORLD_SIZE": "6"}, 6), ({"SLURM_NTASKS": "3"}, 3)])
def test_unset_devices_are_those_at_hand(monkeypatch, variables, devices):
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: False)
    assert colo.Setup(mesh="auto", device="cpu").mesh.size == devices


def test_a_plan_says_what_it_assumed_and_a_second_one_comes_from_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("COLO_CACHE_DIR", str(tmp_path))
    settings = "mode=plan", "cluster=h100", "train.batch_size=8", "data.seq_len=32", "train.steps=1000000"
    with mock.patch.object(graphs, "graph_of", wraps=graphs.graph_of) as capture:
        first = show_plan(job_of(tmp_path, *settings, "mesh=auto", "devices=2"))
        assert first == show_plan(job_of(tmp_path, *settings, "mesh=auto", "devices=2"))
        repeated = show_plan(job_of(tmp_path, *settings, *first["command"].split()))
        assert capture.call_count == 1 and repeated["predicted_step_s"] == first["predicted_step_s"]
        show_plan(job_of(tmp_path, *settings, "model.hidden_size=48"))
        assert capture.call_count == 2
    assert first["predicted_tokens_per_s"] == pytest.approx(8 * 32 / first["predicted_step_s"], rel=1e-3)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("8 rows of 32 tokens", "MFU", "for 1,000,000 steps", first["command"]))


def _failing_once(folder, failures):
    real, budgets = Engine.step, []

    def step(engine, batch):
        budgets.append(engine.plan.budget_bytes)
        if len(budgets) <= failures:
            raise torch.OutOfMemoryError("out of memory")
        return real(engine, batch)

    torch.distributed.destroy_process_group()
    job = job_of(
        folder,
        "train.steps=1",
        "train.batch_size=128",
        "train.sample=false",
        "train.eval_at_start=false",
        "tune_cpu=false",
    )
    with mock.patch.object(Engine, "step", step), mock.patch.object(out_of_memory.logger, "warning") as warning:
        try:
            status = launch(job, 60, on_ready=lambda: None)["status"]
        except torch.OutOfMemoryError:
            status = "failed"
    return status, budgets, warning.call_count


@pytest.mark.parametrize(("failures", "expected"), [(1, "finished"), exhaustive(2, "failed")])
def test_a_first_step_that_runs_out_of_memory_is_planned_again_once(tmp_path, failures, expected):
    status, budgets, warnings = run_on_ranks(1, _failing_once, tmp_path, failures, pool=f"memory {failures}")[0]
    assert (status, len(budgets), warnings) == (expected, 2, 1) and budgets[1] < budgets[0]
    assert json.loads((tmp_path / "plan.json").read_text())["predicted_memory_mib"] <= budgets[1] / 2**20
    assert ("Measured step time" in (tmp_path / "report.html").read_text()) == (expected == "finished")


@pytest.mark.parametrize("schedule", [OneFOneB(), Interleaved(), ZeroBubble()], ids=lambda each: each.name)
def test_an_abridged_timetable_takes_as_long_and_holds_as_much_as_the_whole_one(schedule):
    whole, abridged = schedule.timetable(4, 24), schedule.abridged_timetable(4, 24)
    seconds = [1.0] * whole.stages, [2.0] * whole.stages
    assert abridged.unlisted and abridged.duration(*seconds) == pytest.approx(whole.duration(*seconds), rel=0.01)
    assert sum(abridged.in_flight(0).values()) == sum(whole.in_flight(0).values())


def test_a_collective_across_hosts_has_the_cards_of_all_its_members_and_slows_as_it_grows():
    cluster = dataclasses.replace(GPUS, intra_host_gb_per_s=400, inter_host_gb_per_s=50, fabric_gb_per_s=9000)

    def seconds(mesh, axes):
        mesh = Mesh.parse(mesh)
        return cluster.link(mesh, axes).seconds(Move.ALL_GATHER, 1e9, len(mesh.peers(axes, 0)))

    assert seconds("8x4", (0, 1)) == seconds("32", (0,)) < seconds("8x4", (0,)) / 2
    assert seconds("8x4", (1,)) < seconds("32", (0,)) < seconds("512", (0,)) / 4


def test_a_gpus_step_is_as_long_as_the_slower_of_host_and_device_and_offload_is_not_free():
    def step_s(op_overhead_us, **settings):
        return stack_plan(
            cluster=dataclasses.replace(GPUS, op_overhead_us=op_overhead_us, host_link_gb_per_s=0.01), **settings
        ).estimate.step_s

    with one_capture():
        assert step_s(0.1) == step_s(1) < step_s(1, offload="host")
        assert step_s(2e5) == pytest.approx(2 * step_s(1e5), rel=0.01)


def _captures_in_a_run(job):
    ready = get_ready(job, with_plan=False)
    capture_ahead(ready)
    ready = planned(ready)
    with mock.patch.object(tracing, "capture", wraps=tracing.capture) as capture:
        engine = ready.start_engine(ready.build_model())
        batch = ready.corpus.train_batch(0, 3)
        result = engine.evaluate(batch)
    plain = AutoModelForCausalLM.from_config(engine.model.config)
    plain.load_state_dict(engine.state_dict())
    assert result.loss == pytest.approx(plain.eval()(**batch).loss.item(), rel=1e-5) and result.metrics
    return capture.call_count


def test_the_ranks_find_evaluation_captured_ahead(tmp_path, monkeypatch):
    monkeypatch.setenv("COLO_CACHE_DIR", str(tmp_path))
    assert _captures_in_a_run(job_of(tmp_path, "cluster=h100")) == 0
