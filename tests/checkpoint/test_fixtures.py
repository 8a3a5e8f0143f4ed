"""Files that the first release wrote. Every later release must open them, so never write them again.

For a new format_version, add a folder beside them: `python -m tests.checkpoint.test_fixtures tests/fixtures/format-N`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cli_harness import run_cli
from tests.job import jobs

FIXTURES = sorted((Path(__file__).parent.parent / "fixtures").glob("format-*"))
RUN = (
    *("model=custom", "model._target_=tests.job.jobs.Net", "+model.width=8", "device=cpu", "logger=none"),
    *("data.path=rows.jsonl", "data.val_fraction=0", "data.seq_len=16", "optim.lr=0.01"),
    *("train.steps=6", "train.batch_size=4", "train.log_every=1"),
    # The test model had another import path when format-1 was written. Its fingerprint is still compared.
    "checkpoint.allow_changes=[model]",
)
LAYOUT = ("mesh=2", "parallel=tp", "cluster=h100")


def train(cwd, run_dir, *args):
    result = run_cli(*RUN, *args, f"hydra.run.dir={run_dir}", cwd=cwd)
    assert result.returncode == 0, result.output


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_an_old_checkpoint_goes_on_as_its_own_run_did(fixture, tmp_path):
    train(fixture, tmp_path, "resume=checkpoints/step-000003", "parallel=ddp")
    assert jobs.metrics(tmp_path, "step") == [4, 5, 6]
    jobs.assert_matches(jobs.metrics(tmp_path, "loss"), json.loads((fixture / "losses.json").read_text())[3:])


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_an_old_plan_is_followed(fixture, tmp_path):
    plan = fixture / "checkpoints" / "step-000003" / "plan.json"
    train(fixture, tmp_path, *LAYOUT, f"parallel.plan='{plan}'", "resume=checkpoints/step-000003")
    old, new = (json.loads(path.read_text()) for path in (plan, tmp_path / "plan.json"))
    assert new["compute_sharded_fraction"] == pytest.approx(old["compute_sharded_fraction"])
    jobs.assert_matches(jobs.metrics(tmp_path, "loss"), json.loads((fixture / "losses.json").read_text())[3:])


def write_fixture(folder):
    folder.mkdir(exist_ok=True)
    jobs.write_rows(folder / "rows.jsonl", jobs.make_rows(10))
    with tempfile.TemporaryDirectory() as scratch:
        train(folder, scratch, *LAYOUT, "checkpoint.every=3")
        shutil.copytree(f"{scratch}/checkpoints/step-000003", folder / "checkpoints" / "step-000003")
        (folder / "losses.json").write_text(json.dumps(jobs.metrics(Path(scratch), "loss")) + "\n")


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]).absolute())
