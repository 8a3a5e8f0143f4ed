import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from colo.host.tuning import calm_gloo_threads, on_own_core
from tests.harness import run_on_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these settings are Linux's")


@pytest.mark.parametrize(("spare", "threads", "pinned"), [(0, 1, True), (1, 1, False), (-1, 1, False), (0, 2, False)])
def test_a_rank_is_pinned_only_where_each_has_one_core_and_only_meanwhile(monkeypatch, spare, threads, pinned):
    cores = os.sched_getaffinity(0)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(len(cores) - spare))
    with mock.patch("torch.get_num_threads", return_value=threads), pytest.raises(KeyError), on_own_core():
        inside = os.sched_getaffinity(0)
        raise KeyError
    assert inside == ({min(cores)} if pinned else cores)
    assert os.sched_getaffinity(0) == cores


def _yielding_threads():
    calm_gloo_threads()
    threads = Path("/proc/self/task").iterdir()
    return {(t / "comm").read_text() for t in threads if os.sched_getscheduler(int(t.name)) == os.SCHED_BATCH}


def test_gloos_socket_threads_and_no_others_stop_interrupting():
    assert run_on_ranks(2, _yielding_threads) == [{"gloo_tcp_loop\n"}] * 2
