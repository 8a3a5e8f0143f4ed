"""Files that releases wrote. Every later release must open them, so never write them again.

For a new format_version, add its run to RUNS, and then its folder:
`python -m tests.checkpoint.test_fixtures tests/fixtures/format-N`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.cli_harness import run_cli
from tests.job import jobs

FIXTURES = sorted((Path(__file__).parent.parent / "fixtures").glob("format-*"))
RUNS = {
    # The test model had another import path when format-1 was written. Its fingerprint is still compared.
    "format-1": (
        "model=custom",
        "model._target_=tests.job.jobs.Net",
        "+model.width=8",
        "checkpoint.allow_changes=[model]",
    ),
    # It leaves out the frozen weights of `base`, and holds an average.
    "format-2": (
        "model=hf",
        "model.name=base",
        "reparam=lora",
        "reparam.rank=2",
        "train.ema=0.5",
        "train.sample=false",
    ),
}
COMMON = (
    *("data.path=rows.jsonl", "data.val_fraction=0", "data.seq_len=16", "optim.lr=0.01"),
    *("train.steps=6", "train.batch_size=4", "train.log_every=1", "device=cpu", "logger=none"),
)
LAYOUT = ("mesh=2", "parallel=tp", "cluster=h100")


def train(cwd, run_dir, *args):
    result = run_cli(*RUNS[cwd.name], *COMMON, *args, f"hydra.run.dir={run_dir}", cwd=cwd)
    assert result.returncode == 0, result.output


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_an_old_checkpoint_goes_on_as_its_own_run_did(fixture, tmp_path):
    train(fixture, tmp_path, "resume=checkpoints/step-000003", "parallel=ddp")
    assert jobs.metrics(tmp_path, "step") == [4, 5, 6]
    jobs.assert_matches(jobs.metrics(tmp_path, "loss"), json.loads((fixture / "losses.json").read_text())[3:])
    if (fixture / "export.safetensors").exists():
        jobs.assert_matches(jobs.exported(tmp_path), load_file(fixture / "export.safetensors"))


def test_an_old_plan_is_followed(tmp_path):
    fixture = FIXTURES[0]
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
        save_file(jobs.exported(Path(scratch)), folder / "export.safetensors")
        (folder / "losses.json").write_text(json.dumps(jobs.metrics(Path(scratch), "loss")) + "\n")


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]).absolute())
