import shutil
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from colo.checkpoint import CheckpointSettings, folder
from colo.optim import SGD, Constant
from colo.parallel import FSDP, Auto, DiskOffload, TensorParallel, Zero
from colo.pipeline import OneFOneB
from colo.precision import BF16, BF16Master
from colo.reparam import LoRA, SpectralNorm
from tests.grids import exhaustive
from tests.job import jobs
from tests.job.jobs import assert_matches, exported, make_data, make_job, metrics, run

MOMENTUM = SGD(lr=0.3, momentum=0.9)
LAYOUTS = {
    "one process": {},
    "4x1 ddp": {"mesh": "4x1"},
    "2x2 fsdp": {"mesh": "2x2", "parallel": FSDP()},
    "2x2 zero": {"mesh": "2x2", "parallel": Zero()},
    "2 zero, on disk": {"mesh": 2, "parallel": Zero(), "offload": DiskOffload()},
    "2x2 tp": {"mesh": "2x2", "parallel": TensorParallel()},
    "2x2 auto": {"mesh": "2x2", "parallel": Auto()},
    "two stages": {"mesh": 2, "pipeline": OneFOneB()},
    "two stages of zero": {"mesh": "2x2", "pipeline": OneFOneB(), "parallel": Zero()},
}


def at(run_dir, step):
    return str(run_dir / "checkpoints" / f"step-{step:06d}")


def assert_identical(one, other):
    for key in ("step", "loss", "grad_norm", "lr", "tokens"):
        assert metrics(one, key) == metrics(other, key)
    torch.testing.assert_close(exported(one), exported(other), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("2x2 zero", "one process"),
        exhaustive("2x2 fsdp", "4x1 ddp"),
        exhaustive("2x2 zero", "two stages"),
        ("2x2 tp", "2 zero, on disk"),
        ("two stages of zero", "2x2 auto"),
        ("2 zero, on disk", "2x2 fsdp"),
    ],
)
def test_three_steps_on_one_layout_and_three_on_another_match_an_unbroken_plain_loop(tmp_path, before, after):
    data, first, second = make_data(tmp_path), tmp_path / "first", tmp_path / "second"
    run(make_job(first, data, every=3, **LAYOUTS[before]))
    run(make_job(second, data, resume=at(first, 3), **LAYOUTS[after]))
    model, losses, norms = jobs.plain_training(6)
    assert_matches(metrics(second, "loss"), losses)
    assert_matches(metrics(second, "grad_norm"), norms)
    # Adam magnifies the rounding of gradients near zero. Losing its moments would move weights by 1e-2.
    torch.testing.assert_close(exported(second), dict(model.state_dict()), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mesh": 2, "parallel": Zero(), "precision": BF16()},
        {"mesh": 2, "parallel": FSDP(), "reparam": SpectralNorm(), "optim": MOMENTUM},
        {"mesh": 2, "precision": BF16Master(), "reparam": LoRA()},
    ],
    ids=["plain", "zero-bf16", "fsdp-spectral-momentum", "master-lora"],
)
def test_five_steps_and_five_more_are_bit_identical_to_ten_with_dropout_on(tmp_path, settings):
    data, whole, halves = make_data(tmp_path, shuffle=True), tmp_path / "whole", tmp_path / "halves"
    run(make_job(whole, data, steps=10, every=5, dropout=0.3, **settings))
    run(make_job(halves, data, steps=10, resume=at(whole, 5), dropout=0.3, **settings))
    assert_identical(whole, halves)


def test_stops_in_the_second_epoch_and_on_its_boundary_keep_the_order_as_the_steps_grow(tmp_path):
    data = make_data(tmp_path, rows=20, val_rows=2, shuffle=True)
    unbroken = run(make_job(tmp_path / "unbroken", data, steps=13, lr_schedule=Constant()))
    for steps in (7, 8, 10, 13):
        summary = run(make_job(tmp_path / "broken", data, steps=steps, lr_schedule=Constant()))
    assert_identical(tmp_path / "unbroken", tmp_path / "broken")
    assert summary["initial_val_loss"] == unbroken["initial_val_loss"]


def test_another_precision_starts_from_the_same_bits(tmp_path):
    data = make_data(tmp_path)
    run(make_job(tmp_path / "fp32", data))
    summary = run(make_job(tmp_path / "bf16", data, steps=0, resume=str(tmp_path / "fp32"), precision=BF16()))
    torch.testing.assert_close(exported(tmp_path / "bf16"), exported(tmp_path / "fp32"), rtol=0, atol=0)
    assert summary["steps"] == 6


def test_a_finished_run_that_is_started_again_only_evaluates_and_exports(tmp_path):
    job = make_job(tmp_path / "run", make_data(tmp_path, val_rows=3))
    first, rows, weights = run(job), metrics(job.run_dir), exported(job.run_dir)
    shutil.rmtree(job.run_dir / "export")
    again = run(job)
    assert metrics(job.run_dir) == rows
    assert all(again[key] == first[key] for key in ("status", "steps", "loss", "val_loss", "initial_val_loss"))
    torch.testing.assert_close(exported(job.run_dir), weights, rtol=0, atol=0)


def test_a_restarted_resume_keeps_its_own_progress(tmp_path, caplog):
    data, first = make_data(tmp_path), tmp_path / "first"
    run(make_job(first, data, steps=2))
    run(make_job(tmp_path / "second", data, steps=4, resume=str(first)))
    with caplog.at_level("INFO", "colo"):
        run(make_job(tmp_path / "second", data, steps=6, resume=str(first)))
    assert f"Resuming from {at(tmp_path / 'second', 4)}" in caplog.text


def test_a_command_to_continue_is_printed_only_if_the_folder_has_the_last_step(tmp_path, capsys):
    data, first = make_data(tmp_path), tmp_path / "first"
    run(make_job(first, data, steps=1, command="go on"))
    assert "To continue with a larger train.steps: go on" in capsys.readouterr().out
    run(make_job(tmp_path / "exported", data, steps=0, resume=str(first), command="go on"))
    run(make_job(first, data, steps=2, checkpoint=CheckpointSettings(enabled=False), command="go on"))
    assert "To continue" not in capsys.readouterr().out


def test_a_background_save_holds_the_state_of_its_own_step(tmp_path):
    data = make_data(tmp_path)
    for name, background in (("behind", True), ("at once", False)):
        run(make_job(tmp_path / name, data, checkpoint=CheckpointSettings(every=1, keep=None, background=background)))
        dcp_to_torch_save(at(tmp_path / name, 2), tmp_path / f"{name}.pt")
    torch.testing.assert_close(torch.load(tmp_path / "behind.pt"), torch.load(tmp_path / "at once.pt"), rtol=0, atol=0)


def test_a_background_save_is_finished_when_the_next_step_raises(tmp_path, monkeypatch):
    monkeypatch.setenv("TROUBLE", "raise 3")
    monkeypatch.setattr(folder, "remove_leftovers", lambda root: time.sleep(0.2))
    with pytest.raises(ValueError, match="a bad row"):
        run(make_job(tmp_path, make_data(tmp_path), net=jobs.Troubled, every=2))
    assert jobs.saved_names(tmp_path) == ["step-000002"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_plain_dcp_reads_fp32_weights_under_the_models_own_names(tmp_path):
    run(make_job(tmp_path, make_data(tmp_path), mesh=2, parallel=Zero(), precision=BF16()))
    weights = {name: torch.empty_like(weight) for name, weight in jobs.Net().named_parameters()}
    saved = dcp.FileSystemReader(at(tmp_path, 6)).read_metadata().state_dict_metadata
    assert {tensor.properties.dtype for tensor in saved.values()} == {torch.float32}
    dcp.load(weights, checkpoint_id=at(tmp_path, 6), no_dist=True)
    torch.testing.assert_close(weights, {name: exported(tmp_path)[name] for name in weights}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (CheckpointSettings(every=2, keep=2), ["step-000006", "step-000007"]),
        (CheckpointSettings(every=3, keep=None), ["step-000003", "step-000006", "step-000007"]),
        (CheckpointSettings(every=0), ["step-000007"]),
        (CheckpointSettings(every=2, enabled=False), []),
    ],
)
def test_the_newest_checkpoints_are_kept(tmp_path, settings, expected):
    run(make_job(tmp_path, make_data(tmp_path), steps=7, checkpoint=settings))
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == expected
