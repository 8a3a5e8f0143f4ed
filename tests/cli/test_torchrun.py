"""Most tests play torchrun's agent themselves, with a store and the same variables: real ranks start slowly."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from colo.errors import ColoError
from colo.launch.torchrun import agree_on_attempt
from tests.cli import jobs
from tests.cli.jobs import command, losses, summary
from tests.cli_harness import PATIENCE_S, ROOT, run_cli, start_cli


@pytest.fixture
def start_hosts(tmp_path):
    """Starts one rank for each command, as if on a host of its own. The store outlives them, as the agent's does."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "OMP_NUM_THREADS": 1}
    with contextlib.ExitStack() as runs:

        def start(*commands, **env):
            env |= shared | {"WORLD_SIZE": len(commands)}
            started = [start_cli(*args, cwd=tmp_path, env=env | {"RANK": rank}) for rank, args in enumerate(commands)]
            return [runs.enter_context(run) for run in started]

        yield start


def test_real_torchrun_makes_one_run_that_matches_one_process(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, "--nproc-per-node=2", ROOT / "train.py", *command(tmp_path, "mesh=2")],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert result.returncode == 0 and result.stdout.count("Export:") == 1, result.stdout + result.stderr
    (folder,) = tmp_path.glob("outputs/*/*")
    assert summary(folder)["world_size"] == 2
    assert run_cli(*command(tmp_path, "hydra.run.dir=one"), cwd=tmp_path).returncode == 0
    jobs.assert_same_losses(folder, tmp_path / "one")


def test_after_a_host_is_killed_a_restart_gives_the_unbroken_losses(tmp_path, start_hosts):
    args = command(tmp_path, "mesh=2", "train.steps=8", "checkpoint.every=3", "model.at=5")
    assert run_cli(*args, "hydra.run.dir=unbroken", cwd=tmp_path).returncode == 0
    args = (*args, "hydra.run.dir=run")
    survivor, victim = start_hosts(args, args, TROUBLE="hang")
    victim.wait_until(lambda: (tmp_path / "troubled").exists() and (tmp_path / "run/checkpoints/step-000003").exists())
    victim.send_signal(signal.SIGKILL)
    assert survivor.wait().returncode != 0
    results = [run.wait() for run in start_hosts(args, args)]
    assert [result.returncode for result in results] == [0, 0], results
    assert "Resuming from" in results[0].output and results[1].output == ""
    assert losses(tmp_path / "run") == losses(tmp_path / "unbroken")


def test_rank_0s_config_is_the_jobs_and_a_hung_host_is_named(tmp_path, start_hosts):
    args = command(tmp_path, "mesh=2", "timeout_s=2")
    first, second = start_hosts((*args, "model.trouble=hang"), args)
    result = first.wait()
    assert result.returncode == 1 and "Timed out after 2 s: rank 1 on " in result.output + second.output
    assert "Rank 1 was given other overrides than rank 0 (model.trouble=hang)" in second.output


@pytest.mark.parametrize(("arg", "message"), [("mesh=2x2", "has 4 ranks, but torchrun started 2"), ("-m", "Drop -m")])
def test_what_torchrun_cannot_run_is_refused(tmp_path, start_hosts, arg, message):
    for run in start_hosts(*[command(tmp_path, arg)] * 2):
        result = run.wait()
        assert result.returncode == 1 and message in result.output and "Traceback" not in result.output


def test_each_attempt_gets_its_own_keys_and_an_absent_rank_is_named():
    store = dist.HashStore()

    def attempt():
        with ThreadPoolExecutor(3) as threads:
            (prefix,) = set(threads.map(lambda rank: agree_on_attempt(store, rank, 3, PATIENCE_S), range(3)))
        return prefix

    assert attempt() != attempt()
    with pytest.raises(ColoError, match="rank 1, rank 2 never joined"):
        agree_on_attempt(store, 0, 3, timeout_s=0.1)


def test_the_slurm_example_builds_a_command_that_torchrun_and_colo_accept(tmp_path):
    from torch.distributed.run import get_args_parser

    for name, script in {"scontrol": r"printf 'a\nb\n'", "srun": r"""printf '%s\n' "$@" """}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_ID": "7", "JOB_NODELIST": "[a,b]", "JOB_NUM_NODES": "2", "GPUS_ON_NODE": "8", "CPUS_PER_TASK": "64"}
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **{f"SLURM_{name}": value for name, value in slurm.items()}}
    words = subprocess.check_output(["bash", ROOT / "examples/slurm.sbatch", "seed=1"], env=env, text=True).splitlines()
    parsed = get_args_parser().parse_args(words[words.index("torchrun") + 1 :])
    assert (parsed.rdzv_endpoint, parsed.nnodes, parsed.training_script) == ("a:29400", "2", "colo-train")
    shown = run_cli(*parsed.training_script_args, "--cfg", "job").output
    assert "mesh: 2x8" in shown and "seed: 1" in shown
