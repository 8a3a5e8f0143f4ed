"""Run code on ranks that each have a strict pretend GPU and NCCL. See docs/dry_run.md."""

import contextlib
import functools
import itertools
import weakref

import torch.distributed as dist

import colo
from benchmarks.pretend_cuda import gpu, plug_in
from tests.gpu.strict_gpu import StrictGpu
from tests.harness import run_on_ranks

_world_numbers = itertools.count()
_has_updated = weakref.WeakSet()  # engines


def run_on_gpus(size, function, *args, **options):
    """As `run_on_ranks`, with each call inside `stand_in(**options)`."""
    return run_on_ranks(size, _call, function, args, options, pool="gpu")


@contextlib.contextmanager
def stand_in(noise=1.0, capability=(9, 0)):
    """Collective. Gives this rank a `StrictGpu`. The process keeps a GPU for good, so use the harness's pool="gpu"."""
    device = install(noise, capability)
    _new_world()
    device.join_ranks()
    yield device
    device.leave_ranks()


def install(noise, capability):
    device = StrictGpu(noise, capability)
    plug_in(device)
    _watch_engines()
    return device


def _call(function, args, options):
    with stand_in(**options):
        return function(*args)


def _new_world():
    """Groups that an earlier test connected would hide a first transfer that blocks."""
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.PrefixStore(f"world-{next(_world_numbers)}", _first_store())
    timeout = dist.group.WORLD._get_backend(dist.group.WORLD._device_types[0]).options._timeout
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=rank, world_size=size, timeout=timeout)


@functools.cache
def _first_store():
    return dist.distributed_c10d._get_default_store()


@functools.cache
def _watch_engines():
    """Every step after an engine's first is steady. Offload updates on the host, which has to wait for gradients."""

    def watched(method):
        @functools.wraps(method)
        def call(engine, *args, **kwargs):
            with gpu.current().steady(engine in _has_updated and not engine.setup.offload):
                result = method(engine, *args, **kwargs)
            if method.__name__ != "backward":
                _has_updated.add(engine)
            return result

        return call

    for name in ("step", "backward", "update"):
        setattr(colo.Engine, name, watched(getattr(colo.Engine, name)))
