"""Run a function on fresh ranks.

Ranks are forked from a parent that has imported what all contenders share and has run no tensor operation. That saves
ten seconds a run, and leaves each contender its own allocator, threads and peak memory.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp
import transformers.models.auto.modeling_auto
import transformers.models.llama.modeling_llama  # noqa: F401

T = TypeVar("T")
Turns = Generator[None, None, T]
"""Work that stands still between turns. Each `next` gives it one."""

_parent: Connection | None = None


class Failed(Exception):
    """A run gave no result. The message is the first cause."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def wait_for_turn() -> None:
    """On every rank: end this turn."""
    assert _parent is not None
    _parent.send(("waiting", None))
    _parent.recv()


def take_turns(work: Mapping[str, Turns[T]]) -> dict[str, T | Failed]:
    """Give each a turn, round after round and in changing order, until all have ended."""
    running, results = dict(work), {}
    try:
        while running:
            for name, turns in list(running.items()):
                try:
                    next(turns)
                except (StopIteration, Failed) as end:
                    results[name] = end if isinstance(end, Failed) else end.value
                    del running[name]
            running = dict(reversed(running.items()))
    finally:
        for turns in running.values():
            turns.close()
    return results


def finish(turns: Turns[T]) -> T:
    """Give it all its turns at once."""
    result = take_turns({"": turns})[""]
    if isinstance(result, Failed):
        raise result
    return result


def run_on_ranks(
    function: Callable[[], T],
    ranks: int,
    device: str,
    log: Path,
    timeout_s: float,
    threads: int | None = None,
    grouped: bool = True,
) -> Turns[list[T]]:
    """Return each rank's result. The ranks share the cores equally, and what they print goes to `log`."""
    context = multiprocessing.get_context("fork")
    threads = threads or max(cores() // ranks, 1)
    processes, pipes = [], []
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe()
                store = Path(folder) / "store" if grouped else None
                arguments = function, rank, ranks, threads, device, store, log, theirs
                processes.append(context.Process(target=_rank_main, args=arguments))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            while (messages := _hear_from_all(pipes, processes, timeout_s))[0][0] == "waiting":
                yield
                for pipe in pipes:
                    with suppress(OSError):  # a rank that has died is found when it does not answer
                        pipe.send(None)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [result for _, result in messages]


def _hear_from_all(pipes: list[Connection], processes: list[Any], timeout_s: float) -> list[tuple[str, Any]]:
    deadline, messages = time.monotonic() + timeout_s, {}
    while pending := [pipe for pipe in pipes if pipe not in messages]:
        ready: list[Any] = wait(pending, max(deadline - time.monotonic(), 0))
        if not ready:
            raise Failed(f"no result within {timeout_s:g} s")
        for pipe in ready:
            messages[pipe] = _receive(pipe, processes[pipes.index(pipe)], pipes.index(pipe))
    return [messages[pipe] for pipe in pipes]


def _receive(pipe: Connection, process: Any, rank: int) -> tuple[str, Any]:
    try:
        kind, content = pipe.recv()
    except (EOFError, OSError):
        process.join()
        code = process.exitcode
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        raise Failed(f"rank {rank} {cause}") from None
    if kind == "failed":
        raise Failed(content)
    return kind, content


def _rank_main(
    function: Callable[[], Any],
    rank: int,
    ranks: int,
    threads: int,
    device: str,
    store: Path | None,
    log: Path,
    parent: Connection,
) -> None:
    global _parent
    _parent = parent
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # Launchers' variables, which the peers read. Nothing listens on the port: ranks meet through the file.
    environment = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks} if store else {}
    environment |= {"OMP_NUM_THREADS": threads, "MASTER_PORT": 20000 + os.getppid() % 20000}
    os.environ.update({name: str(value) for name, value in environment.items()}, MASTER_ADDR="127.0.0.1")
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
    try:
        torch.set_num_threads(threads)
        if device == "cuda":
            torch.cuda.set_device(rank)
        if store:
            backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.FileStore(str(store), ranks), rank=rank, world_size=ranks)
        message: tuple[str, Any] = "done", function()
    except Exception as error:
        traceback.print_exc()
        message = "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    sys.stdout.flush()
    sys.stderr.flush()
    parent.send(message)
    # Leaving now would break connections that another rank may still be reading from.
    threading.Event().wait()


def _exit_with_parent() -> None:
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
