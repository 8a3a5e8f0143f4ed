"""Run a function on fresh ranks.

Ranks are forked from a parent that has imported what all contenders share and has run no tensor operation. That saves
ten seconds a run, and leaves each contender its own allocator, threads and peak memory.

Several runs can be alive at once and take turns. The ranks of one stop in `wait_for_turn` and tell the parent, where
`run_on_ranks` then yields, and `take_turns` goes on to the next run.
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
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp
import transformers.models.auto.modeling_auto
import transformers.models.llama.modeling_llama  # noqa: F401

T = TypeVar("T")
Turns = Generator[None, None, T]
"""Work that stands still between turns. Each `next` gives it one."""

_parent: Connection | None = None  # in a rank: its pipe to the parent


class _Message(NamedTuple):
    """From a rank to the parent."""

    kind: Literal["waiting", "done", "failed"]
    content: Any = None  # the function's result, or the cause of the failure


class Failed(Exception):
    """A run gave no result. The message is the first cause."""


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def wait_for_turn() -> None:
    """On every rank: end this turn, and wait for the next."""
    assert _parent is not None
    _parent.send(_Message("waiting"))
    _parent.recv()


def take_turns(work: Mapping[str, Turns[T]]) -> dict[str, T | Failed]:
    """Give each a turn, round after round and in changing order, until all have ended."""
    running = dict(work)
    results: dict[str, T | Failed] = {}
    try:
        while running:
            for name, turns in list(running.items()):
                try:
                    next(turns)
                except StopIteration as end:
                    results[name] = end.value
                    del running[name]
                except Failed as failure:
                    results[name] = failure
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
    """Run ``function`` on each rank, and return their results. What they print goes to ``log``.

    The ranks share the cores equally, unless each is given ``threads``. If ``grouped``, they form a process group.
    """
    context = multiprocessing.get_context("fork")
    threads = threads or max(cores() // ranks, 1)
    processes = []
    pipes = []
    sys.stdout.flush()  # or each fork would print what is buffered again
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder) / "store" if grouped else None
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe()
                arguments = function, rank, ranks, threads, device, store, log, theirs
                process = context.Process(target=_rank_main, args=arguments)
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            messages = _hear_from_all(pipes, processes, timeout_s)
            while messages[0].kind == "waiting":
                yield
                for pipe in pipes:
                    with suppress(OSError):  # a rank that has died is found when it does not answer
                        pipe.send(None)
                messages = _hear_from_all(pipes, processes, timeout_s)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [message.content for message in messages]


def _hear_from_all(pipes: list[Connection], processes: list[Any], timeout_s: float) -> list[_Message]:
    """One message from each rank. The first failure is raised at once, since the other ranks may wait for ever."""
    deadline = time.monotonic() + timeout_s
    messages = {}
    silent = list(pipes)
    while silent:
        ready: list[Any] = wait(silent, max(deadline - time.monotonic(), 0))
        if not ready:
            raise Failed(f"no result within {timeout_s:g} s")
        for pipe in ready:
            rank = pipes.index(pipe)
            messages[rank] = _receive(pipe, processes[rank], rank)
            silent.remove(pipe)
    return [messages[rank] for rank in range(len(pipes))]


def _receive(pipe: Connection, process: Any, rank: int) -> _Message:
    try:
        message = pipe.recv()
    except (EOFError, OSError):
        process.join()
        if process.exitcode < 0:
            raise Failed(f"rank {rank} was killed by {signal.Signals(-process.exitcode).name}") from None
        raise Failed(f"rank {rank} exited with code {process.exitcode}") from None
    if message.kind == "failed":
        raise Failed(message.content)
    return message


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
    _set_environment(rank, ranks, threads, grouped=store is not None)
    try:
        torch.set_num_threads(threads)
        if device == "cuda":
            torch.cuda.set_device(rank)
        if store:
            backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.FileStore(str(store), ranks), rank=rank, world_size=ranks)
        message = _Message("done", function())
    except Exception as error:
        traceback.print_exc()
        one_line = " ".join(str(error).split())
        message = _Message("failed", f"{type(error).__name__}: {one_line[:400]}")
    sys.stdout.flush()
    sys.stderr.flush()
    parent.send(message)
    # Leaving now would break connections that another rank may still be reading from.
    threading.Event().wait()


def _set_environment(rank: int, ranks: int, threads: int, grouped: bool) -> None:
    """Set a launcher's variables, which the peers read. Nothing listens on the port: ranks meet through a file."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(
        OMP_NUM_THREADS=str(threads),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(20000 + os.getppid() % 20000),
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
    )
    if grouped:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))


def _exit_with_parent() -> None:
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
