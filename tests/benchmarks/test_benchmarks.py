import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.comparison import Comparison, Contender
from benchmarks.runs import Measurement, RankRecord, Run, _traced
from benchmarks.workloads import WORKLOADS

RUN = Run(WORKLOADS["tiny"], 2, "cpu", False, False, 1, 3, 60, Path())


def measured(times, memory, ranks=2, losses=(5.0, 4.0), norms=(2.0, 1.0)):
    return Measurement(ranks, 1.0, times, list(losses), list(norms), [], memory, [], [])


def contender(name, *arguments, **faults):
    return Contender(name, name != "colo", False, [measured(*arguments, **faults)])


def test_ratios_are_to_the_fastest_and_the_leanest_peer():
    # The machine runs at half speed during the first heat, which must not make its peer look slow.
    results = [
        {"colo": measured([4.0, 4.0, 4.0], 100), "one": measured([6.0, 6.0, 9.0], 900, ranks=1)},
        {"colo": measured([1.0, 2.0, 2.0], 100), "quick": measured([2.0, 4.0, 5.0], 800)},
        {"colo": measured([2.0, 2.0, 2.0], 100), "lean": measured([9.0, 9.0, 9.0], 400)},
    ]
    contenders = [Contender(name, name != "colo", False) for name in ("colo", "one", "quick", "lean")]
    comparison = Comparison(RUN, contenders, 6e9, 10e9)
    for heat, result in zip(comparison.heats(1), results, strict=True):
        comparison.record(heat, result)
    row = comparison.rows()[0]
    assert row["speed_vs_fastest_peer"] == 1.5
    assert row["speed_vs_fastest_parallel_peer"] == 2
    assert row["memory_vs_leanest_peer"] == 0.25
    assert row["share_of_matrix_rate"] == 0.3
    assert row["agrees"]


@pytest.mark.parametrize("fault", [{"losses": (5.0, 4.01)}, {"norms": (4.0, 2.0)}, {"losses": (5.0, math.nan)}])
def test_a_contender_that_learns_something_else_fails_the_comparison(fault):
    comparison = Comparison(RUN, [contender("colo", [1.0], 1, **fault), contender("ddp", [1.0], 1)], 1, 1)
    assert not comparison.is_sound()
    assert "| NO (" in comparison.markdown()


def test_traced_memory_is_the_bytes_in_live_tensors():
    record, tensors = RankRecord(), {}
    with _traced(record, torch.device("cpu")) as measured:
        tensors["kept"] = torch.empty(2**18)
        torch.empty(2**22)
        with measured():
            tensors["saved"] = torch.empty(2**19)
            torch.empty(2**20)
            torch.empty(2**20)
    assert (record.resting_tensor_mib, record.peak_tensor_mib) == (1, 7)


@pytest.mark.exhaustive
def test_the_command_compares_what_runs_and_says_why_the_rest_does_not(tmp_path):
    arguments = ["--workloads", "tiny", "--batch-size", "3", "--device", "cpu", "--repeats", "1", "--steps", "1"]
    arguments += [
        "--peers",
        "pytorch",
        "ddp",
        "megatron",
        "--colo",
        "parallel=zero",
        "--together",
        "3",
        "--out",
        str(tmp_path),
    ]
    command = [sys.executable, "-m", "benchmarks", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ddp could not run: ValueError: its mean of means is wrong for 3 rows" in done.stdout
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    verdicts = {row["name"]: row["agrees"] for row in result["summary"]}
    assert verdicts == {"colo parallel=zero": True, "pytorch": None, "megatron": True}
