"""A saved plan.json is reused as it is, or refused with a reason."""

import json

import pytest

import colo
from colo.parallel import Auto
from tests.parity import plan_of
from tests.reference import make_batch, make_model

BATCH = make_batch("stack")


@pytest.fixture(scope="module")
def tp_plan():
    return plan_of(make_model("stack"), BATCH, predict=True, mesh="2x2", parallel="tp")


@pytest.fixture
def path(tp_plan, tmp_path):
    tp_plan.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


def reuse(path, model="stack", mesh="2x2"):
    return plan_of(make_model(model), BATCH, mesh=mesh, parallel=Auto(plan=str(path)))


def test_the_printed_plan_has_weights_memory_collectives_and_alternatives(tp_plan):
    text = tp_plan.explain()
    for word in ("blocks.[0-3].up.weight", "activations", "all-", "ddp", "zero"):
        assert word in text


def test_a_saved_plan_is_reused_as_it_is(path):
    saved = json.loads(path.read_text())
    again = reuse(path).to_dict()
    for key in ("parameters", "operators", "predicted_step_s"):
        assert again[key] == saved[key]


def test_a_plan_for_another_model_or_mesh_is_refused(path):
    with pytest.raises(colo.ColoError, match="another model"):
        reuse(path, model="awkward")
    with pytest.raises(colo.ColoError, match="made for mesh=2x2"):
        reuse(path, mesh="4")


@pytest.mark.parametrize(
    ("stored", "used"),
    [("R,S0", "S7,G,S0"), ("R,S0", "G"), ("R,S7", "G,S7"), ("R,R", "P,R"), ("S0,S0", "G,S0")],
    ids=["too many axes", "too few axes", "no such dim", "a partial sum", "storage is not the finest cut"],
)
def test_an_edited_layout_that_cannot_run_is_refused(path, stored, used):
    content = json.loads(path.read_text())
    content["parameters"]["blocks.0.up.weight"].update(stored=stored, used=used)
    path.write_text(json.dumps(content))
    with pytest.raises(colo.ColoError, match=f"is not a plan.*cannot be stored as {stored} and used as {used}"):
        reuse(path)
