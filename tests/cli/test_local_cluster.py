"""The measured profile of a host with GPUs, whose copies are stood in for by rates."""

import json
import platform
import zlib
from types import SimpleNamespace

import pytest
import torch

from colo.planner import LocalCluster, measure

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
