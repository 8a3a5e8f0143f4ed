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
from colo.models import Custom
from colo.tasks import CausalLM
from tests.cli import jobs
from tests.cli.jobs import command, losses, summary
from tests.cli_harness import PATIENCE_S, ROOT, run_cli, start_cli
from tests.data.helpers import load


@pytest.fixture
def start_hosts(tmp_path):
    """Starts one rank for each command, as if on a host of its own. The store outlives them, as the agent's does."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "OMP_NUM_THREADS": 1}
    with contextlib.ExitStack() as runs:

        def start(*commands, hosts=None, **env):
            """`hosts` gives each rank's folder. Ranks in different ones have different caches at one path."""
            env |= shared | {"WORLD_SIZE": len(commands)}
            started = []
            for rank, args in enumerate(commands):
                own, folder = {"RANK": rank, "GROUP_RANK": rank}, tmp_path
                if hosts:
                    folder = hosts[rank]
                    own |= {"GROUP_RANK": hosts.index(folder), "COLO_CACHE_DIR": "/proc/self/cwd/cache"}
                started.append(start_cli(*args, cwd=folder, env=env | own))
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


def test_sigusr2_to_one_rank_saves_and_stops_all(tmp_path, start_hosts):
    args = command(tmp_path, "mesh=2", "model.trouble=crawl", "train.steps=999", "hydra.run.dir=run")
    first, second = start_hosts(args, args)
    second.wait_until((tmp_path / "troubled").exists)
    second.send_signal(signal.SIGUSR2)
    assert [run.wait().returncode for run in (first, second)] == [128 + signal.SIGUSR2] * 2, first.output
    assert (tmp_path / "run" / "checkpoints" / f"step-{summary(tmp_path / 'run')['steps']:06d}").is_dir()


def make_hosts(folder, count):
    hosts = [folder / f"host{number}" for number in range(count)]
    for host in hosts:
        host.mkdir()
        jobs.write_rows(host / "rows.jsonl")
    return hosts


def test_one_rank_reads_the_data_for_each_cache_and_mends_a_damaged_one(tmp_path, start_hosts):
    first, sharing, apart = make_hosts(tmp_path, 3)
    (first / "cache").mkdir()
    (sharing / "cache").symlink_to(first / "cache")
    load(apart / "rows.jsonl", CausalLM(), Custom(jobs.Bigram), cache_dir=str(apart / "cache" / "data"))
    (damaged,) = apart.glob("cache/data/*/input_ids.values")
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[::-1])
    hosts = [first, sharing, apart, apart]
    commands = [command(host, "mesh=4", "train.steps=1", jobs.after_calling("note_reads", host)) for host in hosts]
    results = [run.wait() for run in start_hosts(*commands, hosts=hosts)]
    assert [result.returncode for result in results] == [0] * 4, results
    readers = sorted(path.name for path in tmp_path.glob("host*/reads*") if path.read_text())
    assert readers in (["reads0", "reads2"], ["reads0", "reads3"])
    assert damaged.read_bytes() == whole and not list(tmp_path.glob("*/cache/data/.shared-*"))


@pytest.mark.parametrize(("host", "message"), [(0, "rows.jsonl, line 41"), (1, "differs from rank 0's")])
def test_an_error_in_one_hosts_data_reaches_every_rank(tmp_path, start_hosts, host, message):
    hosts = make_hosts(tmp_path, 2)
    with open(hosts[host] / "rows.jsonl", "a") as rows:
        rows.write('{"input_ids": [1, 2]}\n' if host else '{"input_ids": \n')
    for run in start_hosts(*[command(each, "mesh=2") for each in hosts], hosts=hosts):
        result = run.wait(60)
        assert result.returncode == 1 and message in result.output and "Traceback" not in result.output, result.output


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
