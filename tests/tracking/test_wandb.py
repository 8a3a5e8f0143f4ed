import json
import shutil
import socket
import struct
from types import SimpleNamespace
from unittest.mock import MagicMock

import psutil
import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from colo.errors import ColoError
from colo.tracking import WandB
from colo.tracking.files import read_metrics, read_samples
from colo.tracking.tracker import Tracker
from tests.cli_harness import run_cli, start_cli
from tests.job import jobs
from tests.job.jobs import cli_args, make_data, make_job, metrics, run


def read_offline_run(path):
    """The file is a 7-byte header, then LevelDB log blocks of 32 KiB that hold protobuf records."""
    content, at, pending, records = path.read_bytes(), 7, b"", []
    while at + 7 <= len(content):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        length, kind = struct.unpack_from("<HB", content, at + 4)
        pending += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            records.append(Record.FromString(pending))
            pending = b""

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    start = next(record.run for record in records if record.HasField("run"))
    return SimpleNamespace(
        start=start,
        config=values(start.config.update),
        history=[values(record.history.item) for record in records if record.HasField("history")],
        axes={record.metric.glob_name: record.metric.step_metric for record in records if record.HasField("metric")},
        summary=values(item for record in records for item in record.summary.update),
        alerts=[record.alert for record in records if record.HasField("alert")],
        artifacts=[record.artifact for record in records if record.HasField("artifact")],
        files={file.path for record in records for file in record.files.files},
    )


def offline_runs(folder):
    return [read_offline_run(path) for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"))]


def test_with_no_key_a_job_makes_one_offline_run_without_a_prompt_and_its_resume_joins_the_group(tmp_path):
    val_path = jobs.write_rows(tmp_path / "val.jsonl", jobs.make_rows(3))
    args = [arg for arg in cli_args(tmp_path) if arg not in ("logger=none", "data.val_fraction=0")]
    args += [f"data.val_path={val_path}", "logger.project=p", "logger.entity=e", "logger.name=n", "logger.tags=[a,b]"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        env = {"WANDB_MODE": None, "WANDB_BASE_URL": url, "HOME": tmp_path, "NETRC": None}
        result = run_cli(*args, "mesh=2", "train.steps=3", env=env)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert result.returncode == 0, result.output
    folder = tmp_path / "run"
    assert f"wandb sync {next(folder.glob('wandb/offline-run-*'))}" in result.output
    (first,) = offline_runs(folder)
    assert (first.start.project, first.start.entity, first.start.display_name) == ("p", "e", "n")
    assert list(first.start.tags) == ["a", "b"] and first.config["optim"]["lr"] == 0.01
    assert first.config["layout"].items() >= {"mesh": "2", "parallel": "ddp", "precision": "fp32"}.items()
    steps = [row for row in first.history if "train/loss" in row]
    assert [row["train/loss"] for row in steps] == metrics(folder, "loss")
    assert steps[-1].keys() >= {"train/grad_norm", "train/lr", "speed/tokens_per_s", "memory/peak_memory_mib"}
    assert [row["step"] for row in first.history if "val/loss" in row] == [0, 3]
    assert {first.axes[f"{section}/*"] for section in ("train", "val", "speed", "memory")} == {"step"}
    assert "plan.json" in first.files and any(path.startswith("media/html/report/plan") for path in first.files)

    assert run_cli(*args, "train.steps=5").returncode == 0
    (second,) = (other for other in offline_runs(folder) if other.start.run_id != first.start.run_id)
    assert second.start.run_group == first.start.run_group != ""
    assert [row["step"] for row in second.history if "train/loss" in row] == [4, 5]


def test_training_goes_on_when_wandbs_process_dies_in_mid_run(tmp_path):
    args = [arg for arg in cli_args(tmp_path, "train.steps=8") if arg != "logger=none"]
    with start_cli(*args, cwd=tmp_path, env={"TROUBLE": "slow 2"}) as command:
        command.wait_until((tmp_path / "slow").exists)
        children = psutil.Process(int((tmp_path / "slow").read_text())).children()
        (service,) = (child for child in children if child.name() == "wandb-core")
        service.kill()
        result = command.wait()
    assert result.returncode == 0 and result.output.count("W&B failed") == 1, result.output
    assert "Traceback" not in result.output
    assert metrics(tmp_path / "run", "step") == list(range(1, 9))


@pytest.fixture
def init(monkeypatch):
    """Stands in for a W&B account."""
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: not prompt)
    monkeypatch.setattr(wandb, "Html", MagicMock())
    monkeypatch.setattr(wandb, "init", MagicMock(return_value=MagicMock(dir="wandb/run/files")))
    return wandb.init


def test_online_a_resume_continues_the_same_run(tmp_path, init):
    for steps in (1, 2):
        run(make_job(tmp_path, make_data(tmp_path), steps=steps, logger=WandB()))
    first, second = (call.kwargs for call in init.call_args_list)
    assert first["mode"] == second["mode"] == "online"
    assert first["id"] == second["id"] and second["resume"] == "allow"


def test_a_server_that_cannot_be_reached_means_an_offline_run(tmp_path, init):
    init.side_effect = [wandb.errors.CommError("timed out"), init.return_value]
    assert run(make_job(tmp_path, make_data(tmp_path), steps=1, logger=WandB()))["status"] == "finished"
    assert [call.kwargs["mode"] for call in init.call_args_list] == ["online", "offline"]
    assert init.return_value.log.call_args_list[0].args[0]["step"] == 1


def test_an_agents_run_id_and_project_are_used(tmp_path, init, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    monkeypatch.setenv("WANDB_PROJECT", "theirs")
    run(make_job(tmp_path, make_data(tmp_path), steps=1, logger=WandB()))
    assert (init.call_args.kwargs["id"], init.call_args.kwargs["project"]) == ("given", "theirs")


@pytest.mark.parametrize("settings", [{"mode": "ofline"}, {"project": "a/b"}, {"tags": [""]}])
def test_what_wandb_would_reject_is_refused_up_front(settings):
    with pytest.raises(ColoError, match=f"logger.{next(iter(settings))}"):
        WandB(**settings)


SUMMARY = {"status": "finished", "steps": 2, "layout": {}, "parameters": 1}


def make_tracker(folder, settings=None, history=(), mode="train", **more):
    plan = SimpleNamespace(explain=lambda: "", save=lambda path: path.write_text("{}"))
    run = {"config": {"mode": mode}, "plan": plan, "summary": SUMMARY, "steps": 2, "wandb_state": {}}
    return Tracker(folder, settings, history=list(history), **run, **more)


def training_row(step, **more):
    return {"step": step, "loss": 1.0, "step_s": 1.0, "tokens_per_s": 1.0, **more}


@pytest.mark.parametrize("log_export", [False, True])
def test_samples_an_alert_and_the_export_reach_wandb_and_no_figure_is_twice_in_its_summary(
    tmp_path, monkeypatch, log_export
):
    from wandb.sdk.data_types.table import MEDIA_TMP

    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))
    shutil.rmtree(MEDIA_TMP.name, ignore_errors=True)  # as a fork does when it ends
    (tmp_path / "export").mkdir()
    (tmp_path / "export" / "model.safetensors").write_text("weights")
    tracker = make_tracker(tmp_path, WandB(name="optim.lr=0.1 é", log_export=log_export))
    for step in (1, 2):
        tracker.log(training_row(step, **{"aux": 1, "lr/*.bias": 1, "val_loss": 2, "val_loss/a": 3}))
        tracker.log_samples(step, [("<b>", f"text {step}")])
    tracker.alert("Diverged " * 20, "why")
    tracker.log_export(tmp_path / "export")
    tracker.finish(SUMMARY | {"loss": 1, "aux": 1, "val_loss": 2, "val_accuracy": None, "step_s": 0.5}, None)
    wandb.teardown()

    (logged,) = offline_runs(tmp_path)
    assert logged.history[0].keys() >= {"train/aux", "lr/*.bias", "val/loss", "val/loss/a"}
    # Whether the log also holds the last values that W&B adds by itself depends on when it flushes them.
    closing = {"train/loss": 1, "train/aux": 1, "val/loss": 2, "speed/step_s": 0.5}
    assert {key: logged.summary[key] for key in closing} == closing
    assert not logged.summary.keys() & {"loss", "aux", "val_loss", "step_s", "val_accuracy", "val/accuracy"}
    tables = [json.loads(path.read_text())["data"] for path in tmp_path.glob("wandb/offline-*/files/media/table/*")]
    assert max(tables, key=len) == [[1, "<b>", "text 1"], [2, "<b>", "text 2"]]
    assert [(alert.title[:8], alert.text) for alert in logged.alerts] == [("Diverged", "why")]
    models = [artifact for artifact in logged.artifacts if artifact.type == "model"]
    assert [entry.path for model in models for entry in model.manifest.contents] == ["model.safetensors"] * log_export
    report = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;</span>text 2" in report and "text 1" not in report


def test_a_resumed_run_keeps_the_samples_up_to_its_checkpoint(tmp_path):
    first = make_tracker(tmp_path / "a")
    for step in (0, 2, 4):
        first.log_samples(step, [("p", "old"), ("q", "old")])
    for folder in ("b", "a"):
        resumed = make_tracker(tmp_path / folder, history=[training_row(2)], resumed_dir=tmp_path / "a")
        assert [row["step"] for row in read_samples(tmp_path / folder)] == [0, 0, 2, 2]
        resumed.log_samples(2, [("p", "new")])
        assert [row["completion"] for row in read_samples(tmp_path / folder)] == ["old", "old", "new"]
    make_tracker(tmp_path / "a")
    assert not (tmp_path / "a" / "samples.jsonl").exists()


def test_a_run_that_only_evaluates_has_its_row_and_a_report(tmp_path):
    tracker = make_tracker(tmp_path, mode="eval")
    tracker.log({"step": 7, "val_loss": 2.5})
    tracker.finish(SUMMARY | {"val_loss": 2.5, "loss": None, "val_loss/a": 1.25}, None)
    assert read_metrics(tmp_path) == [{"step": 7, "val_loss": 2.5}]
    report = (tmp_path / "report.html").read_text()
    assert "2.5000" in report and "1.25" in report and "<svg" not in report
