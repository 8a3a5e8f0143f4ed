"""`resume=<run>` reads that run's config, and the command line overrides it."""

import json
import shlex

import pytest

from colo.cli.config.build import JobRequest
from tests.cli.test_config import config_of
from tests.cli_harness import run_cli
from tests.job import jobs

FIRST = (
    "mesh=2x2",
    "pipeline=1f1b",
    "parallel=zero",
    "precision=bf16",
    "optim=sgd",
    "optim.momentum=0.5",
    "train.epochs=2",
    "train.micro_batches=2",
    "logger=none",
    r"data.path='\${x}.txt'",
    "checkpoint.allow_changes=[seed]",
)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    request = JobRequest(config_of(*FIRST), [], tmp_path_factory.mktemp("first"), "")
    request.save()
    return request


def test_alone_it_gives_the_runs_config_without_what_was_meant_for_one_command(first):
    checkpoint = first.config["checkpoint"] | {"allow_changes": []}
    assert config_of(f"resume={first.run_dir}") == first.config | {
        "resume": str(first.run_dir),
        "checkpoint": checkpoint,
    }


def test_a_key_changes_one_value_and_a_group_its_whole_section(first):
    config = config_of(f"resume={first.run_dir}", "optim.lr=0.3", "precision=fp32", "mesh=2x4", "train.steps=7")
    assert config["optim"] == first.config["optim"] | {"lr": 0.3}
    assert config["precision"] == config_of()["precision"]
    assert (config["mesh"], config["parallel"], config["pipeline"]) == (
        "2x4",
        *map(first.config.get, ("parallel", "pipeline")),
    )
    assert (config["train"]["steps"], config["train"]["epochs"]) == (7, None)


@pytest.mark.parametrize("override", ["mesh=1", "parallel=fsdp"])
def test_a_layout_that_cannot_go_with_the_commands_is_dropped(first, override):
    config, alone = config_of(f"resume={first.run_dir}", override), config_of(override)
    assert (config["parallel"], config["pipeline"], config["train"]["micro_batches"]) == (alone["parallel"], None, None)
    assert config["precision"] == first.config["precision"]


def test_a_recipe_is_a_whole_config_by_itself(first):
    config = config_of(f"resume={first.run_dir}", "experiment=shakespeare", "data.path=a.txt")
    assert config | {"resume": None} == config_of("experiment=shakespeare", "data.path=a.txt")


def test_the_later_of_steps_and_epochs_counts():
    assert config_of("train.steps=5", "train.epochs=2")["train"]["epochs"] == 2
    assert config_of("train.epochs=2", "train.steps=5")["train"]["epochs"] is None


def test_a_checkpoint_alone_continues_the_run_and_so_does_the_command_that_is_printed(tmp_path):
    first = run_cli(*jobs.cli_args(tmp_path, "train.steps=6", "checkpoint.every=2", "checkpoint.keep=3"), cwd=tmp_path)
    assert first.returncode == 0, first.output
    second = run_cli("resume=run/checkpoints/step-000002", "hydra.run.dir=second", cwd=tmp_path)
    assert second.returncode == 0, second.output
    assert jobs.metrics(tmp_path / "second", "loss") == jobs.metrics(tmp_path / "run", "loss")

    _, _, *printed = shlex.split(second.output.partition("larger train.steps: ")[2].splitlines()[0])
    third = run_cli(*printed, "train.steps=7", cwd=tmp_path)
    assert third.returncode == 0, third.output
    assert json.loads((tmp_path / "second/summary.json").read_text())["steps"] == 7
