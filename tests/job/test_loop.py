import html
import json
from functools import partial

import pytest
import torch

from colo.models import Custom
from colo.optim import SGD, Linear
from colo.parallel import FSDP, Zero
from colo.pipeline import OneFOneB
from colo.tasks import CausalLM
from colo.tracking.meter import Meter
from tests.job import jobs
from tests.job.jobs import assert_matches, make_data, make_job, metrics, run


@pytest.mark.parametrize("layout", [{}, {"mesh": 2, "parallel": Zero()}, {"mesh": "2x2", "parallel": FSDP()}], ids=str)
def test_the_losses_norms_and_export_are_those_of_a_plain_loop(tmp_path, layout):
    optim = SGD(lr=0.5, momentum=0.9, weight_decay=0.01)
    run(make_job(tmp_path, make_data(tmp_path), optim=optim, **layout))
    model, losses, norms = jobs.plain_training(6, partial(torch.optim.SGD, lr=0.5, momentum=0.9, weight_decay=0.01))
    assert_matches(metrics(tmp_path, "loss"), losses)
    assert_matches(metrics(tmp_path, "grad_norm"), norms)
    assert_matches(jobs.exported(tmp_path), dict(model.state_dict()))


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_warm_up_and_token_counts_do_not_depend_on_the_ranks(tmp_path, ranks):
    data, schedule = make_data(tmp_path, rows=80), Linear(warmup_steps=10)
    run(make_job(tmp_path, data, mesh=ranks, steps=40, lr_schedule=schedule))
    rates = [0.001 * step for step in range(1, 11)] + [0.01 * left / 30 for left in range(30, 0, -1)]
    assert metrics(tmp_path, "lr") == pytest.approx(rates)
    lengths = [len(row) for row in jobs.make_rows(80)] * 2
    assert metrics(tmp_path, "tokens") == [sum(lengths[: 4 * step]) for step in range(1, 41)]
    assert metrics(tmp_path, "epoch")[-1] == 2


def test_the_run_folder_has_what_the_contract_lists(tmp_path):
    data = make_data(tmp_path, val_rows=7)
    returned = run(make_job(tmp_path / "run", data, steps=11, log_every=4, eval_every=5))
    folder = tmp_path / "run"
    assert sorted(path.name for path in folder.iterdir()) == [
        "checkpoints", "export", "metrics.jsonl", "plan.json", "report.html", "summary.json",
    ]  # fmt: skip
    rows, summary = metrics(folder), jobs.summary_of(folder)
    assert [row["step"] for row in rows] == [1, 4, 5, 8, 10, 11]
    assert [row["step"] for row in rows if "val_loss" in row] == [5, 10, 11]
    assert all(row[key] > 0 for row in rows for key in ("loss", "grad_norm", "lr", "step_s", "tokens_per_s"))
    assert summary == {"format_version": 1, **returned}
    assert (summary["status"], summary["steps"], summary["world_size"]) == ("finished", 11, 1)
    assert (summary["loss"], summary["val_loss"]) == (rows[-1]["loss"], rows[-1]["val_loss"])
    assert summary["differences"] == [] and "from one device" not in (folder / "report.html").read_text()
    assert summary["val_accuracy"] is None and summary["step_s"] > 0
    assert summary["peak_memory_mib"] >= rows[-1]["peak_memory_mib"] > 50
    assert jobs.saved_names(folder) == ["step-000011"]


@pytest.mark.parametrize(("val_rows", "eval_rows"), [(7, None), (1, None), (7, 5)])
def test_each_validation_row_counts_once_before_and_after_training(tmp_path, val_rows, eval_rows):
    summary = run(make_job(tmp_path, make_data(tmp_path, val_rows=val_rows), mesh=4, steps=2, eval_rows=eval_rows))
    rows = jobs.make_rows(val_rows, seed=1)[:eval_rows]
    assert_matches(summary["initial_val_loss"], jobs.plain_loss(jobs.plain_training(0)[0], rows).item())
    assert_matches(summary["val_loss"], jobs.plain_loss(jobs.plain_training(2)[0], rows).item())


def test_evaluating_does_not_change_training_and_the_first_evaluation_can_be_turned_off(tmp_path):
    data = make_data(tmp_path, val_rows=3)
    run(make_job(tmp_path / "often", data, dropout=0.3, eval_every=1))
    summary = run(make_job(tmp_path / "once", data, dropout=0.3, eval_at_start=False))
    assert metrics(tmp_path / "often", "loss") == metrics(tmp_path / "once", "loss")
    assert summary["initial_val_loss"] is None


class Pairwise(jobs.Net):
    """Its loss depends on which rows are together."""

    def forward(self, input_ids, labels, attention_mask=None):
        return super().forward(input_ids, labels) + self.embed(input_ids[:, 0]).mean(0).square().sum()


def test_a_difference_from_one_device_is_in_the_summary_and_on_the_report(tmp_path):
    run(make_job(tmp_path, make_data(tmp_path), net=Pairwise, micro_batches=2, steps=1))
    (difference,) = jobs.summary_of(tmp_path)["differences"]
    assert "differs from one device" in difference
    assert html.escape(difference) in (tmp_path / "report.html").read_text()


def without_dropout_in_its_blocks():
    model = jobs.Net(dropout=0.5)
    model.blocks.eval()
    return model


def test_a_submodule_that_the_model_put_in_eval_mode_stays_so_across_evaluations(tmp_path, caplog):
    run(make_job(tmp_path, make_data(tmp_path, val_rows=2), net=without_dropout_in_its_blocks, eval_every=2))
    assert_matches(metrics(tmp_path, "loss"), jobs.plain_training(6)[1])
    assert "1 of its submodules, such as 'blocks', in evaluation mode" in caplog.text


def test_a_model_that_is_in_eval_mode_as_a_whole_is_trained_in_train_mode():
    built = Custom(lambda: jobs.Net().eval()).build(CausalLM(), None, 0)
    assert all(module.training for module in built.module.modules()) and not built.notices()


def test_no_steps_export_the_initial_weights(tmp_path):
    summary = run(make_job(tmp_path, make_data(tmp_path, val_rows=3), steps=0))
    torch.testing.assert_close(jobs.exported(tmp_path), dict(jobs.plain_training(0)[0].state_dict()), rtol=0, atol=0)
    assert metrics(tmp_path) == [] and not (tmp_path / "checkpoints").exists()
    assert summary["status"] == "finished" and summary["val_loss"] == summary["initial_val_loss"] > 0


def test_the_meter_reads_nothing_from_the_device_until_it_is_asked():
    meter, unreadable = Meter(None), torch.zeros((), device="meta")
    meter.add(1, unreadable, unreadable, tokens=1, flops=0)
    with pytest.raises(NotImplementedError, match="meta"):
        meter.read()


def test_a_gpu_is_waited_for_only_after_the_first_two_steps_and_those_logged_or_saved(tmp_path, monkeypatch):
    read, waits = Meter.read, []

    def noting_read(meter):
        readings = read(meter)
        waits.append(readings[-1].step)
        return readings

    monkeypatch.setattr(Meter, "read", noting_read)
    monkeypatch.setattr("colo.job.trainer._reading_is_free", lambda device: False)
    run(make_job(tmp_path, make_data(tmp_path), steps=9, log_every=5, every=7))
    assert waits == [1, 2, 5, 7, 9]


def test_the_step_time_is_a_median_without_the_first_two_steps_or_the_pauses(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("colo.tracking.meter.time.perf_counter", lambda: now[0])
    meter = Meter(peak_flops=100)
    for step, seconds in enumerate([50, 40, 1, 2, 9], 1):
        now[0] += 1000
        meter.restart_clock()
        now[0] += seconds
        meter.add(step, torch.tensor(1.0), torch.tensor(1.0), tokens=10, flops=50)
        meter.read()
    assert meter.typical_speed() == {"step_s": 2, "tokens_per_s": 5, "mfu": 0.25}


def test_a_pipeline_records_its_bubble_and_one_steps_timeline(tmp_path):
    summary = run(make_job(tmp_path, make_data(tmp_path), mesh=2, pipeline=OneFOneB(), micro_batches=4, steps=3))
    timeline = json.loads((tmp_path / "timeline.json").read_text())
    assert 0 < timeline["bubble"] == summary["bubble"] == metrics(tmp_path, "bubble")[-1] < 1
    for events in timeline["ranks"]:
        assert sorted(event["micro_batch"] for event in events if event["kind"] == "forward") == [0, 1, 2, 3]
    assert (tmp_path / "report.html").read_text().count("<rect") == 16
