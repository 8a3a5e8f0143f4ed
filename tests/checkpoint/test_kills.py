"""Real processes, killed or starved at a chosen step, and then started again with the same command."""

import os
import signal

import pytest

from tests.cli_harness import run_cli, start_cli, wait_for
from tests.grids import exhaustive
from tests.job import jobs
from tests.job.jobs import cli_args, metrics, saved_names, summary_of


def assert_finishes_as_if_unbroken(args, folder, resumed_step, steps):
    result = run_cli(*args)
    assert result.returncode == 0, result.output
    assert f"Resuming from {folder}/checkpoints/step-{resumed_step:06d}" in result.output
    assert metrics(folder, "step") == list(range(1, steps + 1))
    jobs.assert_matches(metrics(folder, "loss"), jobs.plain_training(steps)[1])
    assert not any("." in name for name in saved_names(folder))


def test_save_at_10_die_at_14_and_resume_to_20_logs_each_step_once(tmp_path):
    args, folder = cli_args(tmp_path, "mesh=2", "train.steps=20", "checkpoint.every=10"), tmp_path / "run"
    with start_cli(*args, cwd=tmp_path, env={"TROUBLE": "pause 14"}) as run:
        run.wait_until(lambda: (tmp_path / "paused").exists() and (folder / "checkpoints" / "step-000010").exists())
        run.wait_until(lambda: (folder / "metrics.jsonl").read_text().count("\n") == 13)
        os.killpg(run.pid, signal.SIGKILL)
        assert wait_for(lambda: not run.processes())
    with open(folder / "metrics.jsonl", "a") as file:
        file.write('{"step": 14, "lo')
    assert_finishes_as_if_unbroken(args, folder, 10, 20)


def test_a_kill_during_a_save_leaves_the_checkpoint_before_it(tmp_path):
    args = cli_args(tmp_path, "mesh=2", "parallel=zero", "train.steps=6", "checkpoint.every=2", "checkpoint.keep=1")
    assert run_cli(*args, env={"TROUBLE": "kill-in-save 4"}).returncode != 0
    assert saved_names(tmp_path / "run") == ["step-000002", "step-000004.partial"]
    assert_finishes_as_if_unbroken(args, tmp_path / "run", 2, 6)


def test_a_full_disk_is_reported_with_its_file_and_leaves_the_checkpoint_before_it(tmp_path):
    args = cli_args(tmp_path, "mesh=2", "train.steps=6", "checkpoint.every=2", "checkpoint.keep=1")
    result = run_cli(*args, env={"TROUBLE": "full-disk 4"})
    assert result.returncode != 0 and "Traceback" not in result.output
    assert "step-000004.partial/__0_0_0.distcp: File too large" in result.output
    assert saved_names(tmp_path / "run") == ["step-000002"] and summary_of(tmp_path / "run")["status"] == "failed"
    assert_finishes_as_if_unbroken(args, tmp_path / "run", 2, 6)


@pytest.mark.parametrize(("how", "mesh"), [exhaustive("sigterm", 1), ("ctrl-c", 2), ("sigterm to one rank", 2)])
def test_a_signal_saves_and_then_exits(tmp_path, how, mesh):
    args, folder = cli_args(tmp_path, f"mesh={mesh}", "train.steps=30", "checkpoint.every=0"), tmp_path / "run"
    with start_cli(*args, cwd=tmp_path, env={"TROUBLE": "slow 2"}) as run:
        run.wait_until((tmp_path / "slow").exists)
        if how == "ctrl-c":
            run.press_ctrl_c()
        else:
            os.kill(run.pid if how == "sigterm" else int((tmp_path / "slow").read_text()), signal.SIGTERM)
        result = run.wait()
        assert wait_for(lambda: not run.processes())
    assert result.returncode == 128 + (signal.SIGINT if how == "ctrl-c" else signal.SIGTERM), result.output
    summary = summary_of(folder)
    assert summary["status"] == "interrupted" and "Traceback" not in result.output
    assert saved_names(folder) == [f"step-{summary['steps']:06d}"] and not (folder / "export").exists()
    assert metrics(folder, "step")[-1] == summary["steps"] < 30
    assert_finishes_as_if_unbroken(args, folder, summary["steps"], 30)


def test_a_non_finite_loss_on_one_rank_ends_all_ranks_with_one_message(tmp_path):
    result = run_cli(*cli_args(tmp_path, "mesh=2", "checkpoint.every=1"), env={"TROUBLE": "nan-loss 3"})
    assert result.returncode != 0 and "Traceback" not in result.output
    assert result.output.count("Step 3 has a loss of nan") == 1
    assert saved_names(tmp_path / "run") == ["step-000001", "step-000002"]
    assert summary_of(tmp_path / "run")["status"] == "failed"
