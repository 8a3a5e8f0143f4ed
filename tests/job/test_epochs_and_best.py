"""Epochs, the best checkpoint, patience and mode=eval, against a plain loop."""

import dataclasses
import json
import math
from functools import partial

import pytest
import torch

from colo.checkpoint import CheckpointSettings
from colo.data import Data
from colo.errors import ColoError
from colo.job import TrainSettings, get_ready
from colo.optim import SGD, Constant
from colo.parallel import Auto, TensorParallel, Zero
from colo.pipeline import OneFOneB
from tests.job.jobs import (
    BATCH,
    Net,
    assert_matches,
    exported,
    make_data,
    make_job,
    make_rows,
    metrics,
    plain_loss,
    plain_training,
    run,
    saved_names,
    summary_of,
)

LAYOUTS = {
    "ddp": {"mesh": 2},
    "zero": {"mesh": 2, "parallel": Zero()},
    "tp": {"mesh": "1x2", "parallel": TensorParallel()},
    "pipeline": {"mesh": 2, "parallel": Auto(), "pipeline": OneFOneB()},
}


def assert_exports(run_dir, model):
    weights = exported(run_dir)
    assert_matches(weights, {name: model.state_dict()[name] for name in weights})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_epochs_train_on_each_row_that_often_and_end_on_a_short_batch(tmp_path, layout):
    # 21 rows in all, so the last batch has one row for two ranks.
    job = make_job(tmp_path / "run", make_data(tmp_path, rows=7), epochs=3, optim=SGD(lr=0.3), **LAYOUTS[layout])
    run(job)
    model, losses, _ = plain_training(6, partial(torch.optim.SGD, lr=0.3), rows=make_rows(7) * 3)
    assert_matches(metrics(job.run_dir, "loss"), losses)
    assert_exports(job.run_dir, model)
    assert metrics(job.run_dir, "epoch")[-1] == 3


def test_a_run_that_is_given_more_epochs_goes_on_from_the_row_after_its_short_batch(tmp_path):
    data = make_data(tmp_path, rows=7)
    job = partial(make_job, tmp_path / "run", data, lr_schedule=Constant())
    run(job(epochs=1))
    run(job(epochs=2.5, mesh=2))
    assert [round(7 * epoch) for epoch in metrics(tmp_path / "run", "epoch")] == [4, 7, 11, 15, 18]
    with pytest.raises(ColoError, match=r"train.epochs=2, but .* is already at epoch 2.571"):
        get_ready(job(epochs=2))


def test_a_share_of_an_epoch_is_counted_by_its_digits():
    assert TrainSettings(epochs=0.07).end_position(100) == 7


def test_a_line_has_the_mean_loss_of_all_targets_since_the_last_one(tmp_path):
    job = make_job(tmp_path / "run", make_data(tmp_path, val_rows=5), steps=4, log_every=4)
    summary = run(job)
    _, losses, _ = plain_training(4)
    rows = make_rows(16)
    targets = [sum(len(row) - 1 for row in rows[step * BATCH : (step + 1) * BATCH]) for step in range(4)]
    mean = sum(loss * count for loss, count in zip(losses[1:], targets[1:], strict=True)) / sum(targets[1:])
    assert_matches(metrics(job.run_dir, "mean_loss"), [losses[0], mean])
    assert metrics(job.run_dir, "perplexity")[-1] == pytest.approx(math.exp(mean), rel=1e-4)
    assert summary["val_perplexity"] == pytest.approx(math.exp(summary["val_loss"]))
    assert summary["trainable_parameters"] == summary["parameters"]


def overfitting_job(run_dir, data, patience=3, steps=30, **settings):
    """Eight training rows, and a validation set that has some of them: its loss falls, and then rises."""
    job = make_job(
        run_dir,
        data,
        steps=steps,
        eval_every=2,
        patience=patience,
        optim=SGD(lr=1.0),
        lr_schedule=Constant(),
        **settings,
    )
    return dataclasses.replace(job, checkpoint=CheckpointSettings(every=1, keep=1, best="val_loss"))


@pytest.fixture(scope="module")
def overfitting(tmp_path_factory):
    """The data, and by plain PyTorch the best step with its weights and validation loss."""
    folder = tmp_path_factory.mktemp("data")
    rows, val_rows = make_rows(8), make_rows(3) + make_rows(4, seed=1)
    for name, content in (("train", rows), ("val", val_rows)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in content))
    data = Data(path=str(folder / "train.jsonl"), val_path=str(folder / "val.jsonl"), shuffle=False, seq_len=16)

    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    best_loss, best_step, best_model = math.inf, 0, Net()
    for step in range(1, 31):
        optimizer.zero_grad()
        plain_loss(model, rows[:4] if step % 2 else rows[4:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 2 == 0 and (loss := plain_loss(model, val_rows).item()) < best_loss:
            best_loss, best_step = loss, step
            best_model.load_state_dict(model.state_dict())
        if step == best_step + 6:
            break
    assert 4 <= best_step <= 22
    return data, best_step, best_model, best_loss


def test_the_best_step_is_kept_and_exported_and_patience_stops_the_run(tmp_path, overfitting):
    data, best_step, best_model, best_loss = overfitting
    job = overfitting_job(tmp_path / "run", data, **LAYOUTS["zero"])
    for _ in range(2):  # started again, it has nothing left to do
        summary = run(job)
        assert (summary["best_step"], summary["steps"], summary["stopped_early"]) == (best_step, best_step + 6, True)
        assert_matches(summary["best_val_loss"], best_loss)
        assert saved_names(job.run_dir) == ["best", f"step-{best_step + 6:06d}"]
        assert_exports(job.run_dir, best_model)

    evaluation = make_job(tmp_path / "eval", data, mode="eval", resume=str(job.run_dir), **LAYOUTS["tp"])
    run(evaluation)
    assert_matches(summary_of(evaluation.run_dir)["val_loss"], best_loss)
    assert not (evaluation.run_dir / "checkpoints").exists() and not (evaluation.run_dir / "export").exists()
    with pytest.raises(ColoError, match="mode=eval would overwrite"):
        get_ready(dataclasses.replace(evaluation, run_dir=job.run_dir))


def test_a_run_that_resumes_elsewhere_takes_its_best_along_and_waits_no_longer(tmp_path, overfitting):
    data, best_step, best_model, _ = overfitting
    first = overfitting_job(tmp_path / "first", data, steps=best_step + 2)
    assert "stopped_early" not in run(first)
    second = overfitting_job(tmp_path / "second", data, resume=str(first.run_dir), **LAYOUTS["ddp"])
    summary = run(second)
    assert (summary["best_step"], summary["steps"]) == (best_step, best_step + 6)
    assert_exports(second.run_dir, best_model)


def test_an_evaluation_that_a_stop_skipped_is_made_up_for(tmp_path, overfitting, monkeypatch):
    data, best_step, best_model, _ = overfitting
    job = overfitting_job(tmp_path / "run", data)
    with monkeypatch.context() as patch:
        from colo.job import trainer

        record_step = trainer._record_step

        def stop_at_the_best_step(run, step, *rest):
            record_step(run, step, *rest)
            if step == best_step:
                run.stop._note(15, None)

        patch.setattr(trainer, "_record_step", stop_at_the_best_step)
        assert run(job)["best_step"] < best_step
    assert run(job)["best_step"] == best_step
    assert_exports(job.run_dir, best_model)


def test_mode_eval_without_a_run_gives_the_models_own_loss(tmp_path):
    summary = run(make_job(tmp_path / "run", make_data(tmp_path, val_rows=9), mode="eval", **LAYOUTS["pipeline"]))
    torch.manual_seed(0)
    assert_matches(summary["val_loss"], plain_loss(Net(), make_rows(9, seed=1)).item())


@pytest.mark.parametrize("eval_at_start", [True, False])
def test_a_figure_that_the_run_lacks_is_refused_before_the_first_step(tmp_path, eval_at_start):
    job = make_job(tmp_path / "run", make_data(tmp_path, val_rows=5), eval_at_start=eval_at_start)
    with pytest.raises(ColoError, match=r"checkpoint.best=val_los is not among .* val_loss"):
        run(dataclasses.replace(job, checkpoint=CheckpointSettings(best="val_los")))
    assert summary_of(job.run_dir)["steps"] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"patience": 2}, "train.patience needs validation rows"),
        ({"mode": "eval"}, "mode=eval needs validation rows"),
        ({"epochs": 0}, "train.epochs=0 must be more than 0"),
        ({"patience": 0}, "train.patience=0 must be a whole number, 1 or more"),
        ({"prompts": ["a"]}, "train.prompts needs a tokenizer"),
    ],
)
def test_settings_that_cannot_work_are_refused_up_front(tmp_path, settings, message):
    with pytest.raises(ColoError, match=message):
        get_ready(make_job(tmp_path / "run", make_data(tmp_path), **settings))


def test_the_profile_holds_the_steps_after_the_warm_up_for_each_stage(tmp_path):
    job = make_job(tmp_path / "run", make_data(tmp_path), profile=2, **LAYOUTS["pipeline"])
    run(job)
    for rank in range(2):
        names = {
            event["name"] for event in json.loads((job.run_dir / f"profile/rank{rank}.json").read_text())["traceEvents"]
        }
        assert {name for name in names if name.startswith("step ")} == {"step 4", "step 5"}
        assert "aten::mm" in names
