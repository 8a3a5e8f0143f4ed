"""Run a function on real ranks. The ranks are forked from a preloaded server and kept between tests."""

import atexit
import contextlib
import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback

import torch
import torch.distributed as dist

_PRELOAD = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining", "tests.warm"]
_TIMEOUT_S = 400
_pools = {}


class RankFailure(AssertionError):
    pass


def nccl_environment(rank, size):
    """What gives a rank its GPU, and keeps NCCL's sockets on the loopback interface.

    With too few GPUs all ranks take turns on the first. NCCL allows that only if it takes them for different hosts.
    """
    environment = {"NCCL_SOCKET_IFNAME": "lo", "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)}
    if size > torch.cuda.device_count():
        environment.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"host-{rank}", NCCL_NET="Socket")
    return environment


def _serve(rank, size, store, pipe, environment, has_nccl):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_TIMEOUT_S)
    backend = "gloo"
    if has_nccl:
        os.environ.update(nccl_environment(rank, size))
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    with contextlib.suppress(EOFError):
        while True:
            work = pipe.recv_bytes()
            try:
                function, args = pickle.loads(work)
                reply = pickle.dumps((True, function(*args)))
            except BaseException:
                reply = pickle.dumps((False, traceback.format_exc()))
            pipe.send_bytes(reply)


class _Pool:
    def __init__(self, size, has_nccl):
        context = multiprocessing.get_context("forkserver")
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = rank, size, f"{self.folder.name}/store", theirs, dict(os.environ), has_nccl
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, function, args):
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, args)))
        results, deadline = {}, time.monotonic() + _TIMEOUT_S
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                raise RankFailure(f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang")
            for pipe in ready:
                succeeded, results[pipe] = pickle.loads(pipe.recv_bytes())
                if not succeeded:
                    raise RankFailure(f"rank {self.pipes.index(pipe)} failed:\n{results[pipe]}")
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def run_on_ranks(size, function, *args, pool="cpu"):
    """Each rank's return value. ``function`` must be importable, and a failure on any rank fails the call.

    Work that changes its process for good, as a pretend GPU does, names a ``pool`` of its own. The pool "nccl" is on
    real GPUs.
    """
    key = pool, size
    if key not in _pools:
        multiprocessing.set_forkserver_preload(_PRELOAD)
        _pools[key] = _Pool(size, has_nccl=pool == "nccl")
        atexit.unregister(_close_all)
        atexit.register(_close_all)
    try:
        return _pools[key].run(function, args)
    except BaseException:
        # Other ranks may be stuck in a collective.
        _pools.pop(key).close()
        raise


def _close_all():
    while _pools:
        _pools.popitem()[1].close()
