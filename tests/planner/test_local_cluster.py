"""The measured profile of this host. Rates stand in for the timings."""

import json
import os
import platform
import zlib
from types import SimpleNamespace

import pytest
import torch

from colo.host import limits as host_limits
from colo.planner import LocalCluster
from colo.planner.cost import measure, profiles
from tests.job import jobs

COMPUTE = {"tflops_fp32": 50.0, "tflops_bf16": 700.0, "memory_gb_per_s": 3000.0, "op_overhead_us": 8.0}
WITHIN_A_GPU, BETWEEN_GPUS = 1500.0, 25.0


@pytest.fixture
def link_speed(tmp_path, monkeypatch):
    """The link in the profile of a run that sees these GPUs."""
    devices = []

    def allocate(*_, device):
        devices.append(device)
        return SimpleNamespace(nbytes=10**9)

    def seconds(*_):
        return 1 / (WITHIN_A_GPU if devices[-1] == devices[-2] else BETWEEN_GPUS)

    def profile(visible):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "device_count", lambda: len(visible.split(",")))
            patch.setattr(torch, "ones", allocate)
            patch.setattr(torch, "empty_like", allocate)
            return LocalCluster().profile(2, "cuda").intra_host_gb_per_s

    monkeypatch.setenv("COLO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A GPU")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=2**36))
    monkeypatch.setattr(measure, "_compute", lambda _: dict(COMPUTE))
    monkeypatch.setattr(measure, "_seconds", seconds)
    return profile


def test_a_run_that_sees_one_gpu_gives_no_later_run_its_link(link_speed):
    assert link_speed("0") <= BETWEEN_GPUS
    assert link_speed("0,1") == pytest.approx(BETWEEN_GPUS)


def test_a_profile_from_the_first_release_is_not_used(tmp_path, link_speed):
    machine = zlib.crc32(f"{platform.node()} A GPU {torch.__version__}".encode())
    wrong = COMPUTE | {"intra_host_latency_us": 10.0, "intra_host_gb_per_s": WITHIN_A_GPU}
    (tmp_path / "clusters").mkdir()
    (tmp_path / "clusters" / f"v1-cuda-{machine:08x}.json").write_text(json.dumps(wrong))
    assert link_speed("0,1") == pytest.approx(BETWEEN_GPUS)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A CPU whose speed the test sets, with 8 cores and cgroups in a folder."""
    state = SimpleNamespace(tflops=1.0, measurements=0)

    def measured(device_type, threads):
        state.measurements += 1
        link = {"intra_host_latency_us": 100 / state.tflops, "intra_host_gb_per_s": 1.0}
        return COMPUTE | link | {"tflops_fp32": state.tflops * threads}

    monkeypatch.setenv("COLO_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setattr(measure, "measure", measured)
    monkeypatch.setattr(measure, "cpu_tflops_now", lambda threads: state.tflops * threads)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(host_limits, "_CGROUPS", tmp_path / "cgroups")
    monkeypatch.setattr(host_limits, "_MEMBERSHIP", tmp_path / "membership")
    return state


def profile_of_a_new_process():
    profiles._confirmed.clear()
    return LocalCluster().profile(1, "cpu")


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000", "memory.max": 2**28}, 2),
        (
            "0::/job/step",
            {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": 2**28},
            0.5,
        ),
        ("0::/job", {"job/cpu.max": "max 100000", "job/memory.max": 2**28, "memory.max": "max"}, 8),
        (
            "4:memory:/job\n2:cpu,cpuacct:/hidden",
            {
                "cpu/cpu.cfs_quota_us": 300000,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/job/memory.limit_in_bytes": 2**28,
            },
            3,
        ),
    ],
    ids=["container", "slurm", "no quota", "version 1"],
)
def test_the_profile_has_only_the_cores_and_memory_of_its_cgroup(tmp_path, machine, membership, files, cores):
    (tmp_path / "membership").write_text(membership)
    for name, content in files.items():
        (tmp_path / "cgroups" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "cgroups" / name).write_text(f"{content}\n")
    cluster = profile_of_a_new_process()
    assert (cluster.tflops_fp32, cluster.memory_gb) == (cores, 0.25)


def test_a_profile_of_a_busy_machine_gives_way_to_one_of_the_idle_machine_and_not_back(machine):
    found = []
    for machine.tflops in (0.25, 1.0, 0.25, 1.1):
        cluster = profile_of_a_new_process()
        found.append((cluster.tflops_fp32, cluster.intra_host_latency_us))
    assert found == [(2, 400), (8, 100), (8, 100), (8, 100)] and machine.measurements == 2


def test_an_old_profile_is_measured_again(tmp_path, machine):
    profile_of_a_new_process()
    (path,) = tmp_path.glob("clusters/*.json")
    os.utime(path, (0, 0))
    machine.tflops = 0.5
    assert profile_of_a_new_process().tflops_fp32 == 4


def test_an_mfu_above_one_is_warned_of_and_not_reported_and_its_profile_goes(tmp_path, machine, caplog):
    machine.tflops = 1e-12
    summary = jobs.run(jobs.make_job(tmp_path / "run", jobs.make_data(tmp_path), steps=3))
    assert caplog.text.count("which cannot be") == 1
    assert not any("mfu" in figures for figures in [summary, *jobs.metrics(tmp_path / "run")])
    assert not list(tmp_path.glob("clusters/*.json"))
