import csv
import re
import shlex
import signal
import statistics

import pytest
import yaml

from tests.cli import jobs
from tests.cli.jobs import command, losses, summary
from tests.cli_harness import ROOT, run_cli, start_cli
from tests.tracking.test_wandb import offline_runs


def job_folders(sweep_dir):
    return sorted(path for path in sweep_dir.iterdir() if path.is_dir())


def table(output):
    """Each job's status, by its overrides."""
    return dict(re.findall(r"^\d+ +(\S.*?)  +(finished|skipped|failed|interrupted)\b", output, re.MULTILINE))


def test_four_jobs_make_four_folders_and_one_group_and_a_printed_command_resumes(tmp_path):
    args = command(tmp_path, "logger=wandb", "mesh=1x1,2x2", "optim.lr=1e-3,1e-4", "hydra.sweep.dir=a=1 b")
    result = run_cli("-m", *args, cwd=tmp_path)
    assert result.returncode == 0, result.output
    folders = job_folders(tmp_path / "a=1 b")
    runs = [run for folder in folders for run in offline_runs(folder)]
    assert len(folders) == len({run.start.run_id for run in runs}) == len({run.start.display_name for run in runs}) == 4
    (group,) = {run.start.run_group for run in runs}
    assert [(run.config["mesh"], run.config["optim"]["lr"]) for run in runs] == [
        (mesh, lr) for mesh in ("1x1", "2x2") for lr in (1e-4, 1e-3)
    ]
    assert [summary(folder)["world_size"] for folder in folders] == [1, 1, 4, 4]
    jobs.assert_same_losses(folders[0], folders[2])
    assert losses(folders[0]) != losses(folders[1])
    assert "mesh=2x2 optim.lr=0.001" in (tmp_path / "a=1 b" / "report.html").read_text()

    before = losses(folders[1])
    _, program, *pasted = shlex.split(re.search(r"To continue.*?: (.*)", result.output)[1])
    resumed = run_cli(*pasted, "train.steps=5", cwd=tmp_path)
    assert program.endswith("train.py") and resumed.returncode == 0, resumed.output
    assert "Resuming from" in resumed.output and losses(folders[1])[:-2] == before
    assert [run.start.run_group for run in offline_runs(folders[1])] == [group, group]


def test_invalid_jobs_show_at_once_and_the_others_finish(tmp_path):
    args = command(tmp_path, "precision=16,fp32", "parallel=tp,ddp", "hydra.sweep.dir=sweep")
    result = run_cli(*args, "-m", cwd=tmp_path)
    assert result.returncode == 1 and "Traceback" not in result.output
    assert table(result.output) == {
        f"parallel={parallel} precision={precision}": "failed" if "tp" in parallel or "16" in precision else "finished"
        for parallel in ("tp", "ddp")
        for precision in ("16", "fp32")
    }
    first, second = result.output.split("== Job ")[1:3]
    assert "precision=16 is not known" in first and "last axis" in second
    assert len(list((tmp_path / "sweep").glob("*/error.txt"))) == 3


def test_a_job_whose_only_rank_dies_does_not_end_the_sweep(tmp_path):
    result = run_cli("-m", *command(tmp_path, "model.rank=0", "model.trouble=die,none"), cwd=tmp_path)
    assert result.returncode == 1
    assert table(result.output) == {"model.trouble=die": "failed", "model.trouble=none": "finished"}


def test_jobs_that_differ_only_in_their_logging_each_run(tmp_path):
    result = run_cli("-m", *command(tmp_path, "logger.mode=disabled", "logger.name=a,b"), cwd=tmp_path)
    assert table(result.output) == {"logger.name=a": "finished", "logger.name=b": "finished"}


def test_a_rerun_finds_finished_jobs_by_their_config_and_notices_changed_data(tmp_path):
    def sweep(*more):
        return run_cli("-m", *command(tmp_path, "hydra.sweep.dir=sweep", *more), cwd=tmp_path)

    assert sweep("optim.lr=0.1").returncode == 0
    (folder,) = job_folders(tmp_path / "sweep")
    written = (folder / "summary.json").stat().st_mtime_ns
    wider = sweep("optim.lr=0.2,1e-1", "seed=0")
    assert wider.returncode == 0 and table(wider.output) == {"optim.lr=0.2": "finished", "optim.lr=0.1": "skipped"}
    assert (folder / "summary.json").stat().st_mtime_ns == written
    assert f"{summary(folder)['val_loss']:.5g}" in re.search(r".* skipped .*", wider.output)[0]
    jobs.write_rows(tmp_path / "rows.jsonl", seed=1)
    stale = sweep("optim.lr=0.1")
    assert stale.returncode == 1 and "the data has changed" in stale.output


def test_sigterm_saves_the_running_job_and_a_rerun_takes_the_sweep_up_there(tmp_path):
    args = ("-m", *command(tmp_path, "seed=0,1", "model.rank=0", "train.steps=100", "hydra.sweep.dir=sweep"))
    with start_cli(*args, cwd=tmp_path, env={"TROUBLE": "crawl"}) as run:
        run.wait_until((tmp_path / "troubled").exists)
        run.send_signal(signal.SIGTERM)
        result = run.wait()
    assert result.returncode == 143 and table(result.output) == {"seed=0": "interrupted"}
    rerun = run_cli(*args, cwd=tmp_path)
    assert table(rerun.output) == {"seed=0": "finished", "seed=1": "finished"}
    assert rerun.output.count("Resuming from") == 1


def test_optuna_finds_the_trial_with_the_lowest_validation_loss(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    example = ("--config-dir", ROOT / "examples" / "conf", "experiment=optuna", "hydra.sweeper.n_trials=3")
    result = run_cli("-m", *example, *command(tmp_path, "hydra.sweep.dir=sweep"), cwd=tmp_path)
    assert result.returncode == 0, result.output
    found = yaml.safe_load((tmp_path / "sweep" / "optimization_results.yaml").read_text())
    folders = job_folders(tmp_path / "sweep")
    best = min(folders, key=lambda folder: summary(folder)["val_loss"])
    assert len(folders) == 3 and found["best_value"] == summary(best)["val_loss"]
    config = yaml.safe_load((best / ".hydra" / "config.yaml").read_text())
    assert found["best_params"]["optim.lr"] == config["optim"]["lr"]

    # The same first trial, which has finished, under a metric that turns the sweeper round.
    ranking = ("hydra.sweeper.n_trials=2", "sweep.metric=val_loss", "sweep.goal=max")
    again = run_cli("-m", *example, *command(tmp_path, "hydra.sweep.dir=sweep", *ranking), cwd=tmp_path)
    assert list(table(again.output).values()) == ["skipped"] * 2, again.output
    found = yaml.safe_load((tmp_path / "sweep" / "optimization_results.yaml").read_text())
    losses = [float(row["val_loss"]) for row in results(tmp_path / "sweep")]
    assert found["best_value"] == losses[0] > losses[1]


def results(sweep_dir):
    with (sweep_dir / "results.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_sweep_is_ranked_by_any_metric_and_averaged_over_seeds(tmp_path):
    def sweep(*more):
        return run_cli("-m", *command(tmp_path, "hydra.sweep.dir=sweep", *more), cwd=tmp_path)

    result = sweep("seed=0,1", "optim.lr=0.1", "sweep.metric=grad_norm", "sweep.goal=max")
    assert result.returncode == 0, result.output
    rows = results(tmp_path / "sweep")
    last_lines = [(tmp_path / "sweep" / row["folder"] / "metrics.jsonl").read_text().splitlines()[-1] for row in rows]
    norms = [yaml.safe_load(line)["grad_norm"] for line in last_lines]
    assert [float(row["grad_norm"]) for row in rows] == norms == sorted(norms, reverse=True)
    mean, spread = statistics.mean(norms), statistics.stdev(norms)
    assert [float(rows[0][key]) for key in ("grad_norm_mean", "grad_norm_std", "seeds")] == [mean, spread, 2]
    assert re.search(rf"all jobs +{mean:.5g} +{spread:.5g} +2", result.output)
    assert "sweep" not in yaml.safe_load((tmp_path / "sweep" / rows[0]["folder"] / ".hydra/config.yaml").read_text())

    misspelt = sweep("seed=0", "optim.lr=0.1", "sweep.metric=val_los")
    assert misspelt.returncode == 1 and "Did you mean val_loss?" in misspelt.output and "Skipped" in misspelt.output
    for wrong, cause in [
        ("sweep.goal=up", "min or max"),
        ("sweep.metrik=a", "sweep.metric?"),
        ("sweep.metric=a,b", "one"),
    ]:
        refused = sweep(wrong)
        assert refused.returncode == 1 and cause in refused.output and "== Job" not in refused.output, refused.output


def test_the_arguments_that_wandb_agent_makes_of_the_example_train_and_log_its_metric(tmp_path):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    sweep = yaml.safe_load((ROOT / "examples" / "wandb_sweep.yaml").read_text())
    drawn = {key: {"value": space.get("values", [space.get("max")])[0]} for key, space in sweep["parameters"].items()}
    args = create_sweep_command_args({"args": drawn})["args"]
    fixed = [part for part in sweep["command"] if not part.startswith("${")]
    job = command(tmp_path, "logger=wandb", "hydra.run.dir=run")
    result = run_cli(*job, *fixed, *args, cwd=tmp_path, env={"WANDB_RUN_ID": "trial1"})
    assert result.returncode == 0, result.output
    (run,) = offline_runs(tmp_path / "run")
    assert (run.start.run_id, run.config["optim"]["lr"], run.config["train"]["clip_norm"]) == ("trial1", 0.03, None)
    assert run.config["precision"]["_target_"].endswith("BF16")
    assert any(sweep["metric"]["name"] in row for row in run.history)
