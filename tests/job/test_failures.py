"""A run that meets a non-finite number or a full disk keeps its good steps, and says what happened."""

import errno
import math
import os
import resource
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from colo.checkpoint import CheckpointSettings
from colo.errors import ColoError
from colo.optim import SGD, Constant
from colo.parallel import Zero
from colo.tracking import files
from tests.job import jobs
from tests.job.jobs import assert_matches, exported, make_data, make_job, metrics, run, saved_names, summary_of


@pytest.mark.parametrize("kind", ["nan-loss", "nan-gradient"])
def test_the_steps_before_a_non_finite_one_are_saved_and_go_on_as_if_unbroken(tmp_path, monkeypatch, kind):
    job = make_job(tmp_path, make_data(tmp_path), net=jobs.Troubled, every=2, keep=1)
    monkeypatch.setenv("TROUBLE", f"{kind} 4")
    with pytest.raises(ColoError, match=r"Step 4 has .* gradient norm of nan.*step-000003.*resume=.*step-000002"):
        run(job)
    summary = summary_of(tmp_path)
    assert (summary["status"], summary["steps"]) == ("failed", 3)
    assert saved_names(tmp_path) == ["step-000002", "step-000003"] and not (tmp_path / "export").exists()
    assert "non-finite" in (tmp_path / "report.html").read_text()

    monkeypatch.delenv("TROUBLE")
    run(job)
    assert_matches(metrics(tmp_path, "loss"), jobs.plain_training(6)[1])
    assert metrics(tmp_path, "tokens")[-1] == sum(map(len, jobs.make_rows(24)))


class Normalised(jobs.Net):
    """The row that starts with `bad` puts NaN into its batch norm's statistics."""

    def __init__(self, bad=16):
        super().__init__()
        self.bad, self.norm = bad, nn.BatchNorm1d(1)

    def forward(self, input_ids, labels, attention_mask=None):
        marks = torch.where(input_ids[:, :1] == self.bad, math.nan, input_ids[:, :1].float())
        return super().forward(input_ids, labels) + self.norm(marks).square().mean()


@pytest.mark.parametrize("layout", [{}, {"mesh": 2, "parallel": Zero()}], ids=["one", "zero"])
def test_the_buffers_are_saved_as_they_were_before_the_bad_step(tmp_path, layout):
    job = partial(make_job, data=make_data(tmp_path), net=Normalised, lr_schedule=Constant(), **layout)
    run(job(tmp_path / "short", steps=3))
    jobs.run(job(tmp_path / "bad"), entry=train_to_its_error)
    run(job(tmp_path / "bad", steps=0))
    torch.testing.assert_close(exported(tmp_path / "bad"), exported(tmp_path / "short"), rtol=0, atol=0)


def train_to_its_error(ready):
    with pytest.raises(ColoError, match="Step 4 has a loss of nan"):
        jobs.train(ready)


def test_good_steps_that_a_gpu_made_after_the_bad_one_are_saved_too(tmp_path, monkeypatch):
    monkeypatch.setattr("colo.job.trainer._reading_is_free", lambda device: False)
    monkeypatch.setenv("TROUBLE", "nan-loss 4")
    with pytest.raises(ColoError, match=r"Step 4 has .* saved up to step 6"):
        run(make_job(tmp_path, make_data(tmp_path), net=jobs.Troubled, steps=20, log_every=6))
    assert saved_names(tmp_path) == ["step-000006"]


def test_weights_that_an_update_made_infinite_are_not_saved(tmp_path):
    with pytest.raises(ColoError, match="weights non-finite, so they were not saved"):
        run(make_job(tmp_path, make_data(tmp_path), optim=SGD(lr=1e38, weight_decay=1e38)))
    assert not (tmp_path / "checkpoints").exists()


def test_the_advice_suits_an_optimizer_that_has_no_key_named_lr(tmp_path, monkeypatch):
    monkeypatch.setenv("TROUBLE", "nan-loss 2")
    with pytest.raises(ColoError, match=r"Lower the learning rate \(now 0.001\).*allow_changes=\[optim\]"):
        run(make_job(tmp_path, make_data(tmp_path), net=jobs.Troubled, optim=torch.optim.SGD))


def fill_the_disk(monkeypatch, is_full):
    """From when `is_full(path)` first holds, nothing can be added to the run folder's own files."""
    filled, real_open = [], Path.open

    def open_unless_full(path, mode="r", *args, **kwargs):
        if mode[0] in "wa" and "checkpoints" not in path.parts and (filled or is_full(path)):
            filled.append(path)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return real_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_unless_full)


@pytest.mark.parametrize("steps", [3, 20])
def test_a_full_disk_under_the_metrics_fails_the_run_and_saves_where_it_can(tmp_path, monkeypatch, steps):
    job = make_job(tmp_path / "run", make_data(tmp_path), steps=steps)
    fill_the_disk(monkeypatch, lambda path: path.name == "metrics.jsonl" and len(metrics(job.run_dir)) == 2)
    with pytest.raises(ColoError, match=r"metrics.jsonl could not be written: No space left.* saved up to step"):
        run(job)
    summary = summary_of(job.run_dir)
    assert summary["status"] == "failed" and "No space left" in summary["error"]
    assert saved_names(job.run_dir) == [f"step-{summary['steps']:06d}"] and summary["steps"] in (3, 4)


def test_a_disk_that_fills_as_the_run_starts_leaves_no_status_of_running(tmp_path, monkeypatch):
    job = make_job(tmp_path / "run", make_data(tmp_path))
    fill_the_disk(monkeypatch, lambda path: path.name.startswith("metrics.jsonl"))
    with pytest.raises(ColoError, match="No space left"):
        run(job)
    assert summary_of(job.run_dir)["status"] == "failed"


def test_a_disk_that_fills_after_the_export_costs_only_the_report(tmp_path, monkeypatch, caplog):
    job = make_job(tmp_path / "run", make_data(tmp_path), steps=1, checkpoint=CheckpointSettings(enabled=False))
    fill_the_disk(monkeypatch, lambda path: (job.run_dir / "export").exists())
    run(job)
    assert summary_of(job.run_dir)["status"] == "finished" and "There is no report" in caplog.text


def test_a_row_that_only_partly_fits_is_taken_out_again(tmp_path):
    file, limits = files.MetricsFile(tmp_path, [{"step": 1}]), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        with pytest.raises(ColoError, match="File too large"):
            file.add({"step": 2, "loss": 1.0})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert metrics(tmp_path) == [{"step": 1}]
