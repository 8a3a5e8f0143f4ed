"""`task=custom` and callbacks, in the trainer and from the command line."""

import dataclasses
import functools
import json
import re
import shlex

import pytest
import torch

from colo import ColoError, models
from colo.checkpoint import CheckpointSettings
from colo.data import Data
from colo.job import get_ready
from colo.tasks import CustomTask
from examples import contrastive
from tests.cli_harness import ROOT, run_cli, start_cli, wait_for
from tests.grids import exhaustive
from tests.job.jobs import exported, metrics, run, summary_of
from tests.objectives import own
from tests.objectives.runs import RATE, ROWS, job_for
from tests.parity import close

OWN = "tests.objectives.own"


def own_job(folder, layout, task=None, train=None, model=own.Reader, **settings):
    task = task or CustomTask(own.Series, functools.partial(own.Series, 7), own.pad)
    return job_for(folder, models.Custom(model), task, Data(), layout, {"steps": 4, **(train or {})}, **settings)


def assert_matches_a_plain_loop(job, model):
    summary = run(job)
    corpus = get_ready(job).corpus
    torch.manual_seed(0)
    plain = model()
    optimizer = torch.optim.SGD(plain.parameters(), RATE)
    outputs = []
    for step in range(job.train.steps):
        batch = corpus.train_batch(step * ROWS, ROWS)
        outputs.append(plain(**batch) if isinstance(batch, dict) else plain(*batch))
        optimizer.zero_grad()
        outputs[-1]["loss"].backward()
        optimizer.step()
    for name in outputs[0]:
        close(metrics(job.run_dir, name), [output[name].item() for output in outputs], name)
    close(exported(job.run_dir), dict(plain.state_dict()), "weights")
    assert not summary["differences"]
    if corpus.val_rows:
        total = sum(plain(**batch)["loss"].item() * len(batch["row"]) for batch in corpus.val_batches(ROWS))
        close(summary["val_loss"], total / corpus.val_rows, "validation loss")


@pytest.mark.parametrize("layout", ["ddp", "zero", "tp", "pipeline", "auto"])
def test_padded_rows_with_noise_train_as_on_one_device(tmp_path, layout):
    assert_matches_a_plain_loop(own_job(tmp_path, layout), own.Reader)


@pytest.mark.parametrize("collate", [own.pad_with_noise, own.pad_and_mix])
def test_a_collate_function_that_draws_or_mixes_gets_the_whole_batch(tmp_path, caplog, collate):
    assert_matches_a_plain_loop(own_job(tmp_path, "ddp", CustomTask(own.Series, collate=collate)), own.Reader)
    assert "every rank loads the whole batch" in caplog.text


@pytest.mark.parametrize("layout", ["auto", "tp"])
def test_negatives_span_the_global_batch(tmp_path, layout):
    job = own_job(tmp_path, layout, CustomTask(contrastive.pairs), model=contrastive.TwoTowers)
    assert_matches_a_plain_loop(job, contrastive.TwoTowers)


def test_each_rank_reads_only_its_own_rows_and_an_epoch_has_each_once(tmp_path):
    task = CustomTask(functools.partial(own.Series, 24, tmp_path / "read"), collate=own.pad)
    run(own_job(tmp_path, "ddp", task))
    # Before those, a rank reads the example that the engine is prepared with.
    read = [list(map(int, (tmp_path / f"read.{rank}").read_text().split())) for rank in range(2)]
    assert sorted(read[0][-12:] + read[1][-12:]) == list(range(24)) != read[0][-12:] + read[1][-12:]
    assert len(read[0]) <= 12 + ROWS + 2


def test_callbacks_see_each_event_log_keep_state_and_stop_the_run(tmp_path):
    def train(steps, **settings):
        job = own_job(tmp_path, "ddp", train={"steps": steps, "eval_every": 2, "log_every": 100})
        checkpoint = CheckpointSettings(every=3, best="val_score")
        return run(dataclasses.replace(job, callbacks={"diary": own.Diary(**settings)}, checkpoint=checkpoint))

    train(3)
    summary = train(9, stop_at=5)
    folder = tmp_path / "run"
    events = [(folder / f"events.{rank}").read_text() for rank in range(2)]
    assert events[0] == events[1]
    assert [" ".join(map(str, json.loads(line))) for line in events[0].splitlines()] == [
        *("start 0", "evaluation 0", "step 1", "step 2", "evaluation 2", "save True 2", "step 3"),
        *("evaluation 3", "save True 3", "end 3"),
        *("start 3", "step 4", "evaluation 4", "step 5", "evaluation 5", "save True 5", "end 5"),
    ]
    rows = {row["step"]: row for row in metrics(folder)}
    assert rows[4]["seen"] == 4 and rows[4]["twice"] == 2 * rows[4]["loss"] and rows[5]["last_word"] == 7
    expected = {"status": "finished", "steps": 5, "stopped_early": True, "best_step": 2, "last_word": 7}
    assert summary.items() >= expected.items() and exported(folder)


def command(folder, *more):
    task = ("task=custom", f"task.dataset._target_={OWN}.Series", f"task.collate._target_={OWN}.pad")
    model = ("model=custom", f"model._target_={OWN}.Reader", "optim=sgd", "optim.lr=0.1", "parallel=ddp")
    loop = ("train.steps=8", "train.batch_size=6", "train.log_every=1", "logger=none", "device=cpu")
    return (*task, *model, *loop, f"callbacks.diary._target_={OWN}.Diary", f"hydra.run.dir={folder}", *more)


def test_a_killed_run_resumes_on_another_mesh_with_the_same_rows(tmp_path):
    assert run_cli(*command(tmp_path / "unbroken")).returncode == 0
    folder = tmp_path / "killed"
    saves = ("checkpoint.every=2", "checkpoint.background=false")
    with start_cli(*command(folder, "mesh=2", "task.workers=2", "callbacks.diary.kill_at=5", *saves)) as killed:
        assert killed.wait().returncode != 0
        assert wait_for(lambda: not killed.processes())
    resumed = run_cli(*command(folder, "mesh=3", "parallel=zero", "task.workers=1"))
    assert resumed.returncode == 0 and "step-000004" in resumed.output, resumed.output
    for name in ("mean_row", "loss"):
        close(metrics(folder, name), metrics(tmp_path / "unbroken", name), name)
    close(exported(folder), exported(tmp_path / "unbroken"), "weights")
    assert metrics(folder)[-1]["seen"] == 8


@pytest.mark.parametrize(
    ("setting", "function", "blame"),
    [
        ("task.dataset.fails_at=17", "__getitem__", "task.dataset, for row 17"),
        (f"task.collate._target_={OWN}.pad_badly", "pad_badly", "task.collate"),
        ("callbacks.diary.fail_at=3", "on_step", "callbacks.diary.on_step, at step 3"),
    ],
)
def test_an_error_in_users_code_shows_their_traceback_first_and_leaves_no_orphan(tmp_path, setting, function, blame):
    with start_cli(*command(tmp_path, "mesh=2", "task.workers=2", "data.shuffle=false", setting)) as started:
        result = started.wait()
        assert wait_for(lambda: not started.processes())
    assert result.returncode != 0 and result.output.count("Traceback") == 1, result.output
    assert re.search(r'File "(.*)", line \d+, in (\w+)', result.output).groups() == (own.__file__, function)
    assert f"KeyError: 'a lost row'\nThis was raised by {blame}." in result.output
    assert "step 2" in result.output  # it came in mid-run


@pytest.mark.parametrize(
    ("task", "data", "cause"),
    [
        (CustomTask(own.Series), Data(), "cannot be stacked"),
        (CustomTask(own.Series, collate=own.join), Data(), "no one dimension that counts the rows"),
        (CustomTask(functools.partial(iter, [1])), Data(), "map-style"),
        (CustomTask(list), Data(), "has no rows"),
        (CustomTask(own.Series, collate=own.pad, targets="labels"), Data(), "dict with `labels`"),
        (CustomTask(own.Series, collate=own.pad, targets=len), Data(), "a whole number for each row"),
        (CustomTask(own.Series), Data(path="rows.csv"), "does not read data.path"),
    ],
)
def test_what_cannot_be_trained_on_is_refused_before_any_rank_starts(tmp_path, task, data, cause):
    with pytest.raises(ColoError, match=cause):
        get_ready(job_for(tmp_path, models.Custom(own.Reader), task, data, None))


def test_a_misspelt_event_is_refused(tmp_path):
    with pytest.raises(ColoError, match="has on_step_end, which is no event"):
        dataclasses.replace(own_job(tmp_path, None), callbacks={"x": type("X", (), {"on_step_end": print})()})


def token_rows():
    return [{"input_ids": ids, "labels": ids} for ids in ([5, 6, 7, 8, 9, 10, 11][: 2 + row % 6] for row in range(12))]


def pad_tokens(rows):
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    return {"input_ids": pad(ids), "labels": pad(ids, padding_value=-100)}


def test_a_hugging_face_model_takes_a_custom_task_whose_targets_are_tokens(tmp_path):
    runs = []
    for layout in (None, "ddp"):
        task = CustomTask(token_rows, collate=pad_tokens, targets="next_token")
        job = job_for(tmp_path / str(layout), models.Tiny(layers=1), task, Data(), layout)
        assert not run(job)["differences"]
        runs.append(exported(job.run_dir))
    close(*runs, "weights")


@pytest.mark.parametrize("name", ["regression", exhaustive("diffusion"), exhaustive("contrastive")])
def test_an_example_learns_by_the_command_in_its_docstring(tmp_path, name):
    line = re.search(r"^python train.py (.*?)\n(\n|\"\"\")", (ROOT / f"examples/{name}.py").read_text(), re.S | re.M)[1]
    arguments = shlex.split(line.replace("\\\n", " "))
    result = run_cli(*arguments, "train.steps=60", "logger=none", f"hydra.run.dir={tmp_path}", cwd=ROOT)
    assert result.returncode == 0, result.output
    summary = summary_of(tmp_path)
    assert summary["val_loss"] < summary["initial_val_loss"] / 2 and not summary["differences"]
