import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from colo.launch import watchdog
from tests.cli.jobs import command
from tests.cli_harness import run_cli, wait_for


def test_a_hung_rank_is_named_on_a_mesh_with_subgroups(tmp_path):
    args = command(tmp_path, "mesh=2x2", "parallel=fsdp", "model.trouble=hang", "model.rank=2", "timeout_s=2")
    result = run_cli(*args, cwd=tmp_path)
    verdict = result.output.partition("Timed out after 2 s: ")[2]
    assert verdict.startswith("rank 2 on ") and "is stuck in meet at" in verdict, result.output
    assert verdict.count("rank ") == 1 and "Traceback" not in result.output


def on_autograds_thread(hook):
    """Runs `hook` in backward, on a thread that autograd started, as CUDA does. On a CPU it takes deep nesting."""

    def go_deeper(_):
        if threading.current_thread() is threading.main_thread():
            with torch.enable_grad():
                on_autograds_thread(hook)
        else:
            hook()

    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(go_deeper)
    (leaf * 2).backward()


@pytest.mark.parametrize("waits_for_peers", [True, False])
def test_a_rank_is_found_where_its_backward_thread_is(waits_for_peers):
    lock, arrived = threading.Lock(), threading.Event()
    lock.acquire()
    work = SimpleNamespace(wait=lock.acquire)

    def reduce_gradient():
        arrived.set()
        work.wait()

    def compute_for_ever():
        arrived.set()
        lock.acquire()

    # As if its file had been edited or removed since the run began.
    reduce_gradient.__code__ = reduce_gradient.__code__.replace(co_filename="gone.py")
    hook = reduce_gradient if waits_for_peers else compute_for_ever

    def is_found():
        answer = watchdog._whereabouts(None)
        return answer.waiting == waits_for_peers and f"stuck in {hook.__name__} " in answer.place

    def look():
        try:
            return arrived.wait(60) and wait_for(is_found, 10)
        finally:
            lock.release()

    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(look)
        on_autograds_thread(hook)
    assert found.result()
