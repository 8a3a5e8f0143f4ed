"""Pipelines against plain PyTorch."""

import copy

import pytest
import torch

import colo
from colo.pipeline import GPipe, Interleaved, OneFOneB
from tests.grids import exhaustive, pairs
from tests.harness import run_on_ranks
from tests.parity import assert_matches, check, plan_of, start
from tests.planner.forcing import one_capture
from tests.reference import make_batch, make_model

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble"]
# Eight stages need eight places to start one.
DEEPER = {"llama": {"num_hidden_layers": 5}, "gpt2": {"n_layer": 4}, "bert": {}, "awkward": {"blocks": 6}}


def _every_schedule(name, mesh, settings):
    model = make_model(name, **(DEEPER[name] if mesh == "4" else {}))
    batches = [make_batch(name, *shape, seed=shape[1]) for shape in ((8, 16), (7, 17), (2, 5))]
    with one_capture():
        for schedule in SCHEDULES:
            engine = assert_matches(
                copy.deepcopy(model), batches, mesh=mesh, pipeline=schedule, clip_norm=0.2, **settings
            )
            held = {name for name, weight in engine.model.named_parameters() if not weight.is_meta}
            assert held and held < {name for name, _ in model.named_parameters()}


@pytest.mark.parametrize(
    ("name", "mesh"),
    [*pairs(["llama", "awkward"], ["2", "4"]), *(exhaustive(name, mesh) for name in ("gpt2", "bert") for mesh in "24")],
)
def test_every_schedule_matches_one_process_as_shapes_change(name, mesh):
    run_on_ranks(int(mesh), _every_schedule, name, mesh, {"micro_batches": 3} if mesh == "2" else {})


@pytest.mark.exhaustive
def test_every_schedule_matches_one_process_with_tensor_and_data_parallelism():
    run_on_ranks(8, _every_schedule, "llama", "2x2x2", {"parallel": "tp", "micro_batches": 2})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("awkward", {"parallel": "zero", "pipeline": "zero_bubble", "recompute": True}),
        exhaustive("awkward", {"parallel": "ddp", "pipeline": "interleaved", "offload": "disk"}),
        exhaustive("t5", {"parallel": "auto", "pipeline": "1f1b", "recompute": True}),
    ],
)
def test_pipelines_compose_with_the_other_axes_and_evaluate(name, settings):
    check(name, "2x2", shapes=[(8, 16), (7, 17), (8, 5)], evaluate=(3, 6), **settings)


def _cuts_and_timeline():
    batch, results = make_batch("stack"), {}
    for schedule in (GPipe(cuts=["blocks.3"]), OneFOneB(cuts=["blocks.3"])):
        engine = start(make_model("stack"), batch, mesh="2", pipeline=schedule, micro_batches=8)
        engine.step(batch)
        results[schedule.name] = engine.plan.estimate.stages[0].memory_bytes, engine.timeline()
    return results, sorted({name.rpartition(".")[0][:8] for name in engine.shards()}), engine.plan.explain()


def test_named_cuts_place_the_weights_and_a_step_leaves_a_timeline():
    (results, first, text), (_, second, _) = run_on_ranks(2, _cuts_and_timeline)
    assert (first, second) == (["blocks.0", "blocks.1", "blocks.2", "embed"], ["blocks.3", "head"])
    assert results["1f1b"][0] < results["gpipe"][0] and "predicted bubble" in text
    timeline = results["1f1b"][1]
    assert "".join(span["kind"][0] for span in timeline["ranks"][1]) == "fb" * 8
    assert "".join(span["kind"][0] for span in timeline["ranks"][0]) == "f" + "fb" * 7 + "b"
    assert 0 < timeline["bubble"] < 1


class Branching(torch.nn.Linear):
    def forward(self, input_ids, labels):
        return self.weight.sum() if input_ids.sum() > 0 else self.bias.sum()


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("stack", {"mesh": "8", "pipeline": "gpipe"}, "can be cut into at most 6"),
        ("stack", {"mesh": "2", "pipeline": GPipe(cuts=["nowhere"])}, "from these: blocks.0, blocks.1"),
        ("stack", {"mesh": "4", "pipeline": "1f1b", "micro_batches": 2}, "Use one of 4, 5, 6"),
        ("stack", {"mesh": "2", "pipeline": Interleaved(), "micro_batches": 5}, "Use one of 1, 2, 3, 4, 6"),
        ("stack", {"mesh": "1x2", "pipeline": "gpipe"}, "first axis"),
        ("stack", {"mesh": "2", "pipeline": "gpipe", "parallel": "tp"}, "last axis"),
        ("stack", {"mesh": "2x2", "pipeline": "gpipe", "parallel": "fsdp"}, "Use parallel=zero"),
        (lambda: Branching(2, 2), {"mesh": "2", "pipeline": "gpipe"}, "branches on a tensor's value"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(model, settings, message):
    with pytest.raises(colo.ColoError, match=message):
        plan_of(make_model(model), make_batch("stack"), **settings)
