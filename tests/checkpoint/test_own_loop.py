"""`engine.save` and `engine.load`."""

import pytest

from colo import ColoError
from tests.harness import run_on_ranks
from tests.job import jobs
from tests.parity import close, start
from tests.reference import adamw, make_batch, make_model, sgd, train_plainly

BATCHES = [make_batch("stack", seed=seed) for seed in range(4)]


def _first_half(folder):
    engine = start(make_model("stack"), BATCHES[0], adamw, mesh=2, parallel="zero")
    for number, batch in enumerate(BATCHES[:2], 1):
        engine.step(batch)
        path = engine.save(folder, {"next": number}, keep=1)
    return path.name


def _second_half(folder):
    engine = start(make_model("stack"), BATCHES[0], adamw, mesh=2, pipeline="1f1b")
    for batch in BATCHES[engine.load(folder)["next"] :]:
        engine.step(batch)
    return engine.steps, engine.state_dict()


def test_a_loop_goes_on_from_its_checkpoint_on_another_layout(tmp_path):
    assert run_on_ranks(2, _first_half, tmp_path) == ["step-000002"] * 2 and jobs.saved_names(tmp_path) == [
        "step-000002"
    ]
    steps, weights = run_on_ranks(2, _second_half, tmp_path)[0]
    plain = make_model("stack")
    train_plainly(plain, BATCHES, adamw)
    assert steps == 4
    close(weights, dict(plain.state_dict()), "weights")


def test_a_loop_and_the_trainer_read_each_others_checkpoints(tmp_path):
    data = jobs.make_data(tmp_path)
    jobs.run(jobs.make_job(tmp_path / "run", data, steps=2))
    engine = start(jobs.Net(), BATCHES[0], adamw, parallel="ddp")
    engine.load(tmp_path / "run")
    assert engine.steps == 2 and engine.optimizer.state
    close(engine.state_dict()["embed.weight"], jobs.exported(tmp_path / "run")["embed.weight"], "embedding")

    engine.step(BATCHES[0])
    path = engine.save(tmp_path / "loop")
    jobs.run(jobs.make_job(tmp_path / "next", data, steps=0, model=jobs.Custom(jobs.Net, str(path))))
    close(jobs.exported(tmp_path / "next")["embed.weight"], engine.state_dict()["embed.weight"], "embedding")
    with pytest.raises(ColoError, match=r"saved by engine\.save"):
        jobs.run(jobs.make_job(tmp_path / "resumed", data, resume=str(path)))


def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    start(make_model("stack"), BATCHES[0], adamw, parallel="ddp").save(tmp_path)
    for name, optimizer, folder, cause in (
        ("awkward", adamw, tmp_path, "in the model, but"),
        ("stack", sgd, tmp_path, "state of AdamW"),
        ("stack", adamw, tmp_path / "nowhere", "does not exist"),
    ):
        engine = start(make_model(name), BATCHES[0], optimizer, parallel="ddp")
        before = engine.state_dict()
        with pytest.raises(ColoError, match=cause):
            engine.load(folder)
        close(engine.state_dict(), before, "weights", rtol=0, atol=0)
