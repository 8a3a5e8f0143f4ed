"""train.py on real GPUs, from the first step to the export."""

import contextlib
import json
import socket

import pytest

from tests.cli_harness import TINY, run_cli, start_cli
from tests.cuda import needs_a_gpu
from tests.harness import nccl_environment

pytestmark = needs_a_gpu
ON_A_GPU = *TINY, "device=cuda", "logger=none"


def run_on_two_ranks(*arguments):
    """As torchrun would start them, which lets them share a GPU."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    world = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        runs = []
        for rank in range(2):
            environment = world | nccl_environment(rank, 2) | {"RANK": rank}
            runs.append(stack.enter_context(start_cli(*arguments, "mesh=2", env=environment)))
        for run in runs:
            result = run.wait()
            assert result.returncode == 0, result.output


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.parametrize(
    "options",
    ["precision=bf16 optim=muon train.ema=0.5 train.sample=true", "precision=fp16 reparam=lora data.pack=true"],
)
def test_a_run_lowers_its_loss_and_exports(options, tmp_path):
    result = run_cli(*ON_A_GPU, *options.split(), "train.steps=8", f"hydra.run.dir={tmp_path}")
    assert result.returncode == 0, result.output
    summary = summary_of(tmp_path)
    assert summary["val_loss"] < summary["initial_val_loss"]
    assert any((tmp_path / "export").rglob("*.safetensors"))


def test_a_run_on_two_ranks_resumes_on_one_and_ends_as_an_unbroken_one_on_the_cpu(tmp_path):
    steady = *ON_A_GPU, "lr_schedule=constant", "optim=sgd"
    run_on_two_ranks(*steady, "parallel=zero", f"hydra.run.dir={tmp_path / 'first'}")
    on_one_rank = "mesh=1", "parallel=ddp", "train.steps=4"
    for name, option in (("resumed", f"resume={tmp_path / 'first'}"), ("unbroken", "device=cpu")):
        result = run_cli(*steady, option, *on_one_rank, f"hydra.run.dir={tmp_path / name}")
        assert result.returncode == 0, result.output
    resumed, unbroken = (summary_of(tmp_path / name)["val_loss"] for name in ("resumed", "unbroken"))
    assert resumed == pytest.approx(unbroken, rel=1e-5)
    assert resumed < summary_of(tmp_path / "first")["val_loss"]


def test_mode_check_passes_on_two_ranks(tmp_path):
    run_on_two_ranks(*ON_A_GPU, "mode=check", "parallel=tp", f"hydra.run.dir={tmp_path}")
