import ipaddress
import os
import signal
import sys

import pytest
import torch

from colo.launch import host
from colo.launch.watchdog import Whereabouts, blame
from tests.cli import jobs
from tests.cli.jobs import command, note, summary
from tests.cli_harness import TINY, run_cli, start_cli, wait_for


def assert_no_orphan(run):
    assert wait_for(lambda: not run.processes(), 30), run.processes()


def test_ranks_match_one_process_share_the_cores_and_listen_on_loopback_only(tmp_path):
    with start_cli(*command(tmp_path, "hydra.run.dir=one"), cwd=tmp_path) as run:
        assert run.wait().returncode == 0, run.output
        alone = note(tmp_path, 0)
        assert alone["pid"] == run.pid
    with start_cli(*command(tmp_path, "mesh=3", "hydra.run.dir=a=b/three"), cwd=tmp_path) as run:
        assert run.wait().returncode == 0, run.output
        assert_no_orphan(run)
    jobs.assert_same_losses(tmp_path / "a=b" / "three", tmp_path / "one")
    assert run.output.count("Export:") == 1
    for each in (note(tmp_path, rank) for rank in range(3)):
        assert 1 <= each["threads"] <= max(1, os.cpu_count() // 3)
        assert each["listening"] and all(ipaddress.ip_address(ip).is_loopback for ip in each["listening"])


@pytest.mark.parametrize(
    ("cores", "default", "omp", "local_ranks", "threads"),
    [(16, 8, None, 1, 8), (16, 8, None, 4, 2), (16, 8, None, 32, 1), (4, 64, None, 2, 2), (16, 2, "2", 4, 2)],
)
def test_threads_are_divided_among_ranks(monkeypatch, cores, default, omp, local_ranks, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(host, "_default_threads", lambda: default)
    monkeypatch.setattr(host.host_limits, "_CGROUPS", host.Path(os.devnull))
    monkeypatch.setenv("OMP_NUM_THREADS", omp) if omp else monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert host.threads_per_rank(local_ranks) == threads


@pytest.mark.parametrize(
    ("trouble", "message"),
    [("raise", "rank 1 failed with ValueError: the first cause"), ("die", "rank 1 was ended by signal 9")],
)
def test_a_failed_rank_is_the_only_error_shown_and_leaves_no_orphan(tmp_path, trouble, message):
    with start_cli(*command(tmp_path, "mesh=3", f"model.trouble={trouble}", "hydra.run.dir=run"), cwd=tmp_path) as run:
        result = run.wait()
        assert_no_orphan(run)
    assert result.returncode == 1 and f"Error: {message}" in result.output
    assert result.output.count("Traceback") == (trouble == "raise") and "Connection" not in result.output
    assert summary(tmp_path / "run")["status"] == "failed" and message in summary(tmp_path / "run")["error"]


@pytest.mark.parametrize(
    ("trouble", "rank", "message"), [("hang", 2, "is stuck in meet at"), ("freeze", 1, "does not answer")]
)
def test_a_hung_rank_times_out_and_is_named(tmp_path, trouble, rank, message):
    args = command(tmp_path, "mesh=3", f"model.trouble={trouble}", f"model.rank={rank}", "timeout_s=2")
    with start_cli(*args, cwd=tmp_path) as run:
        result = run.wait()
        assert_no_orphan(run)
    verdict = result.output.partition("Timed out after 2 s: ")[2]
    assert result.returncode == 1 and verdict.startswith(f"rank {rank} ") and message in verdict, result.output
    assert verdict.count("rank ") == 1 and "Traceback" not in result.output


def test_nobody_is_blamed_unless_a_rank_is_waiting():
    busy = Whereabouts(waiting=False, place="is here")
    waiting = Whereabouts(waiting=True, place="is here")
    assert blame({0: busy, 1: busy}, 2) is None
    assert blame({0: busy}, 2) is None
    assert blame({0: waiting, 1: busy, 2: waiting}, 3) == "rank 1 is here"
    assert blame({0: waiting, 1: waiting}, 2).startswith("every rank is waiting")


def test_a_hung_pipeline_stage_is_told_from_those_that_wait_for_it(tmp_path):
    model = ("model._target_=tests.cli.jobs.HangingTiny", "model.layers=3", "logger=none", "data.val_fraction=0")
    layout = ("mesh=3x1", "pipeline=1f1b", "parallel=ddp", "device=cpu", "timeout_s=2")
    result = run_cli(*TINY, *model, *layout, cwd=tmp_path)
    verdict = result.output.partition("Timed out after 2 s: ")[2]
    assert verdict.startswith("rank 1 on ") and "in step_or_hang" in verdict, result.output
    assert verdict.count("rank ") == 1


def test_no_rank_outlives_a_killed_parent(tmp_path):
    with start_cli(*command(tmp_path, "mesh=2", "model.trouble=hang"), cwd=tmp_path) as run:
        run.wait_until((tmp_path / "troubled").exists)
        assert len(run.processes()) == 3
        run.send_signal(signal.SIGKILL)
        assert_no_orphan(run)


@pytest.mark.parametrize("mesh", [1, 2])
def test_ctrl_c_before_training_starts_exits_quietly(tmp_path, mesh):
    with start_cli(*command(tmp_path, f"mesh={mesh}", "model.trouble=slow-start"), cwd=tmp_path) as run:
        run.wait_until((tmp_path / "troubled").exists)
        run.press_ctrl_c()
        result = run.wait()
        assert_no_orphan(run)
    assert result.returncode == 130 and "Traceback" not in result.output and "Error" not in result.output


def test_a_second_ctrl_c_ends_ranks_that_cannot_save(tmp_path):
    with start_cli(*command(tmp_path, "mesh=2", "model.trouble=hang"), cwd=tmp_path) as run:
        run.wait_until((tmp_path / "troubled").exists)
        for _ in range(100):
            run.send_signal(signal.SIGINT)
            if wait_for(lambda: not run.running, 1.2):
                break
        assert run.wait(0).returncode == 130 and "Traceback" not in run.output
        assert_no_orphan(run)


@pytest.mark.parametrize(("mesh", "under_submitit"), [(1, True), (2, False), (2, True)])
def test_sigusr2_saves_and_stops_and_only_then_lets_submitit_requeue(tmp_path, mesh, under_submitit):
    args = command(tmp_path, f"mesh={mesh}", "model.trouble=crawl", "model.rank=0", "train.steps=999")
    if under_submitit:
        args = (*args, jobs.after_calling("handle_warnings_as_submitit_does", tmp_path))
    with start_cli(*args, "hydra.run.dir=run", cwd=tmp_path) as run:
        run.wait_until((tmp_path / "troubled").exists)
        # Slurm may signal every process of the job.
        (os.killpg if under_submitit else os.kill)(run.pid, signal.SIGUSR2)
        result = run.wait()
        assert_no_orphan(run)
    assert result.returncode == (77 if under_submitit else 128 + signal.SIGUSR2), result.output
    saved = f"step-{summary(tmp_path / 'run')['steps']:06d}"
    assert "Stopped by SIGUSR2" in result.output and (tmp_path / "run" / "checkpoints" / saved).is_dir()
    assert not under_submitit or (tmp_path / "requeued").read_text() == saved


def test_two_runs_that_start_together_share_no_port_or_folder(tmp_path):
    args = command(tmp_path, "mesh=2", "model.trouble=wait")
    with start_cli(*args, cwd=tmp_path) as first, start_cli(*args, cwd=tmp_path) as second:
        first.wait_until(lambda: len(list(tmp_path.glob("outputs/*/*/metrics.jsonl"))) == 2)
        taken = next(tmp_path.glob("outputs/*/*"))
        intruder = run_cli(*args, "seed=1", f"hydra.run.dir={taken}", cwd=tmp_path)
        (tmp_path / "go").touch()
        assert first.wait().returncode == second.wait().returncode == 0
    assert intruder.returncode == 1 and f"Another run is using {taken}" in intruder.output
    assert "seed: 0" in (taken / ".hydra" / "config.yaml").read_text()
    assert [summary(folder)["status"] for folder in tmp_path.glob("outputs/*/*")] == ["finished"] * 2


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.device_count() > 0, reason="ranks are not forked here")
def test_a_model_file_in_the_current_folder_may_compute_as_it_is_imported(tmp_path):
    source = "import torch\nfrom tests.cli.jobs import Bigram\ntorch.ones(10**6).exp()\n"
    source += "def make():\n    torch.ones(10**6).exp()\n    return Bigram()\n"
    (tmp_path / "mine.py").write_text(source)
    result = run_cli("-m", *command(tmp_path, "model._target_=mine.make"), cwd=tmp_path, timeout=120)
    assert result.returncode == 0, result.output


def test_more_ranks_than_the_host_can_hold_are_refused(tmp_path):
    # The data is missing too, so that no rank would start even if the mesh were let through.
    result = run_cli("device=cuda", f"mesh={torch.cuda.device_count() + 2}", "data.path=missing", cwd=tmp_path)
    assert result.returncode == 1 and "GPUs here, but this host has" in result.output
    result = run_cli("device=cpu", "mesh=1000x1000", "data.path=missing", cwd=tmp_path)
    assert result.returncode == 1 and "would start 1000000 processes" in result.output


@pytest.mark.exhaustive
def test_ranks_that_are_spawned_as_on_a_gpu_host_match_forked_ones(tmp_path):
    source = "from colo.launch import processes\nfrom tests.cli.jobs import Bigram\n"
    (tmp_path / "spawning.py").write_text(f"{source}processes._start_method = lambda: 'spawn'\n")
    for name, target in (("forked", "tests.cli.jobs.Bigram"), ("spawned", "spawning.Bigram")):
        result = run_cli(
            *command(tmp_path, "mesh=2", f"model._target_={target}", f"hydra.run.dir={name}"), cwd=tmp_path
        )
        assert result.returncode == 0, result.output
    assert jobs.losses(tmp_path / "spawned") == jobs.losses(tmp_path / "forked")
