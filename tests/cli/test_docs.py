"""Runs each `python train.py` line in the docs' bash blocks at a tiny size. A page's commands share one folder."""

import json
import re
import shlex

import pytest

from tests.cli_harness import ROOT, run_cli
from tests.grids import exhaustive

SMALL = ("train.steps=1", "train.eval_at_start=false", "train.eval_rows=2", "train.sample=false", "data.seq_len=16")


def commands(page):
    blocks = re.findall(r"^```bash\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[2:] for line in lines if line.startswith("python train.py")]


def shrunk(args):
    small = [*args, *SMALL]
    if not any(arg.startswith("logger") for arg in args):
        small.append("logger=none")
    # A capture takes most of a tiny run, so only commands that are about layouts make one.
    if not any(arg.startswith(("parallel", "pipeline", "mode=plan")) for arg in args):
        small.append("parallel=ddp")
    if "experiment=optuna" in args:
        small.append("hydra.sweeper.n_trials=1")
    return small


PAGES = [page for page in (*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))) if commands(page)]


def test_the_readmes_own_objective_is_short_and_learns(tmp_path):
    pattern = r"```python\n(.*?)```\s+```sh\npython train.py (.*?)```"
    code, command = re.search(pattern, (ROOT / "README.md").read_text(), re.DOTALL).groups()
    (tmp_path / "mine.py").write_text(code)
    result = run_cli(*shlex.split(command.replace("\\\n", "")), "logger=none", "hydra.run.dir=run", cwd=tmp_path)
    assert result.returncode == 0 and len((code + command).splitlines()) <= 20, result.output
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["val_loss"] < summary["initial_val_loss"] and summary["val_error"] < 0.5


def test_the_pages_have_commands_to_run():
    assert {page.name for page in PAGES} >= {"configuration.md", "sweeps.md"}


SLOW_PAGES = (
    "parallelism.md",
    "sweeps.md",
    "checkpoints.md",
    "reparameterization.md",
    "training.md",
    "optimizers.md",
    "correctness.md",
)
CASES = [exhaustive(page) if page.name in SLOW_PAGES else page for page in PAGES]


@pytest.mark.parametrize("page", CASES, ids=lambda page: page.name)
def test_a_pages_commands_work(page, tmp_path):
    for name in ("README.md", "docs", "examples", "benchmarks"):
        (tmp_path / name).symlink_to(ROOT / name)
    for args in commands(page):
        result = run_cli(*shrunk(args), cwd=tmp_path)
        assert result.returncode == 0, f"{shlex.join(args)}\n{result.output}"
