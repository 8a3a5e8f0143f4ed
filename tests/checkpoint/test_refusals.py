import dataclasses
import json
import shutil
from functools import partial

import pytest

from colo.checkpoint import CheckpointSettings, differing_keys
from colo.errors import ColoError
from colo.job import get_ready
from colo.models import Custom
from colo.optim import AdamW
from tests.job import jobs
from tests.job.jobs import make_data, make_job, metrics, run

CONFIG = {
    "mesh": "1x1",
    "seed": 0,
    "model": {"_target_": "my.Net", "width": 12},
    "optim": {"_target_": "colo.optim.AdamW", "lr": 0.01},
    "reparam": None,
    "data": {"path": "a.jsonl", "seq_len": 16},
    "train": {"steps": 6, "batch_size": 4, "log_every": 1},
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    job = make_job(folder / "run", make_data(folder), every=2, config=CONFIG)
    run(job)
    return job


@pytest.fixture
def job(finished, tmp_path):
    """A copy of the finished run, which has checkpoints of steps 2, 4 and 6."""
    return dataclasses.replace(finished, run_dir=shutil.copytree(finished.run_dir, tmp_path / "run"))


def changed(section, **values):
    return CONFIG | {section: CONFIG[section] | values}


def _truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def _flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def _change_the_position(path):
    path.write_text(path.read_text().replace('"position": 24', '"position": 25'))


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.distcp", _truncate),
        ("*.distcp", _flip_a_bit),
        ("*.distcp", lambda path: path.unlink()),
        (".metadata", _flip_a_bit),
        ("checkpoint.json", _truncate),
        ("checkpoint.json", _change_the_position),
    ],
)
def test_a_damaged_file_is_named_and_the_last_whole_checkpoint_used(job, finished, caplog, pattern, damage):
    victim = next((job.run_dir / "checkpoints" / "step-000006").glob(pattern))
    damage(victim)
    with caplog.at_level("INFO", "colo"):
        run(job)
    assert str(victim) in caplog.text and f"Resuming from {job.run_dir}/checkpoints/step-000004" in caplog.text
    assert metrics(job.run_dir, "loss") == metrics(finished.run_dir, "loss")
    assert get_ready(job).checkpoints[0].step == 6 and get_ready(job).checkpoints[0].damage() is None


@pytest.mark.parametrize("damage", [_truncate, _flip_a_bit])
def test_a_run_with_no_whole_checkpoint_is_refused_and_not_started_again(job, finished, damage):
    for path in job.run_dir.glob("checkpoints/*/*.distcp"):
        damage(path)
    with pytest.raises(ColoError, match=r"no whole checkpoint.*step-000006/.*distcp"):
        run(job)
    assert metrics(job.run_dir) == metrics(finished.run_dir)


def test_a_damaged_later_checkpoint_does_not_push_out_a_whole_one(job):
    _truncate(next(job.run_dir.glob("checkpoints/step-000006/*.distcp")))
    train = dataclasses.replace(job.train, steps=5)
    run(dataclasses.replace(job, train=train, checkpoint=CheckpointSettings(keep=1)))
    assert jobs.saved_names(job.run_dir) == ["step-000005"]


def test_a_later_format_is_refused_and_not_taken_for_damage(job):
    path = job.run_dir / "checkpoints" / "step-000006" / "checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(ColoError, match=r"format_version 3.*Upgrade"):
        get_ready(job)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (changed("optim", lr=0.02), "optim.lr was 0.01 and is now 0.02"),
        (changed("train", batch_size=8), "train.batch_size was 4 and is now 8"),
        (changed("model", depth=3), "model.depth was null and is now 3"),
        (changed("optim", _target_="colo.optim.SGD"), "optim was colo.optim.AdamW and is now colo.optim.SGD"),
        (CONFIG | {"seed": 1}, "seed was 0 and is now 1"),
        (CONFIG | {"reparam": {"_target_": "colo.reparam.LoRA"}}, "reparam was null"),
    ],
)
def test_a_differing_key_is_named(job, config, message):
    with pytest.raises(ColoError, match=message):
        get_ready(dataclasses.replace(job, config=config))


def test_layout_length_logging_and_keys_of_later_releases_may_differ():
    free = {"mesh": "2x2", "precision": {"_target_": "colo.precision.BF16"}, "logger": None}
    assert differing_keys(CONFIG, changed("train", steps=9, log_every=5) | free) == []
    assert differing_keys(CONFIG, changed("optim", new_key=1, lr=1)) == ["optim.lr"]


@pytest.mark.parametrize("target", ["my.Net", "colo.models.HuggingFace"])
def test_a_key_added_to_a_mapping_or_dropped_from_it_is_a_change(target):
    without, with_key = (changed("model", _target_=target, config=config) for config in ({}, {"dropout": 0.1}))
    assert differing_keys(without, with_key) == differing_keys(with_key, without) == ["model.config.dropout"]


def test_a_change_that_is_allowed_by_name_takes_effect(job):
    more = dataclasses.replace(job.train, steps=7)
    allowed = CheckpointSettings(allow_changes=["optim.lr"])
    run(dataclasses.replace(job, config=changed("optim", lr=0), optim=AdamW(lr=0), train=more, checkpoint=allowed))
    assert metrics(job.run_dir, "lr")[5] > 0 == metrics(job.run_dir, "lr")[6]


def test_another_model_under_the_same_config_is_refused(job):
    with pytest.raises(ColoError, match="another model"):
        get_ready(dataclasses.replace(job, model=Custom(partial(jobs.Net, width=8))))


def test_data_may_move_but_not_change(job, tmp_path):
    rows = jobs.make_rows(120)
    data = dataclasses.replace(job.data, path=jobs.write_rows(tmp_path / "moved.jsonl", rows))
    moved = dataclasses.replace(job, data=data, config=changed("data", path=data.path))
    assert get_ready(moved).checkpoints[0].step == 6
    rows[50], rows[51] = rows[51], rows[50]
    jobs.write_rows(tmp_path / "moved.jsonl", rows)
    with pytest.raises(ColoError, match=r"data has changed \(data.path=.*moved.jsonl"):
        get_ready(moved)


def test_a_resume_that_cannot_be_meant_is_refused(job, tmp_path):
    with pytest.raises(ColoError, match=r"train\.steps=3, but .* step 6"):
        get_ready(dataclasses.replace(job, train=dataclasses.replace(job.train, steps=3)))
    with pytest.raises(ColoError, match="would overwrite the later checkpoints"):
        get_ready(dataclasses.replace(job, resume=str(job.run_dir / "checkpoints" / "step-000002")))
    with pytest.raises(ColoError, match="does not exist"):
        get_ready(dataclasses.replace(job, run_dir=tmp_path / "new", resume=str(tmp_path / "typo")))
