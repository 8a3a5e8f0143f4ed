"""A pretend GPU that computes shapes only, and counts what a real one would be asked to do."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeProcessGroup  # the import registers the backend

from benchmarks.pretend_cuda import Gpu, memory
from benchmarks.pretend_cuda.collectives import Message, Work
from benchmarks.pretend_cuda.gpu import Operands
from benchmarks.pretend_cuda.memory import Block, behind, block_of, map_tensors, on_device
from benchmarks.pretend_cuda.operators import Call
from benchmarks.pretend_cuda.sites import current_site
from benchmarks.pretend_cuda.streams import Clock, Stream

# Token ids, positions, masks and scalars keep their values, since code branches on them. The rest reads as zero.
_DTYPES_WITH_DATA, _MOST_DATA_BYTES, _SCALAR_BYTES = (torch.int64, torch.int32, torch.bool), 4 << 20, 64
_ROUNDING_BYTES = 512  # of CUDA's caching allocator


@dataclass
class Counts:
    """One step's. Each Counter is keyed by the site and by the operator, kind of message or reason."""

    launches: Counter[tuple[str, str]] = field(default_factory=Counter)  # kernels and all copies, but not NCCL's
    moved_bytes: int = 0  # that kernels and copies read and write, each operand once. Without the Triton update's
    copies: int = 0  # on the device
    copied_bytes: int = 0
    transfers: int = 0  # between the host and the device
    transferred_bytes: int = 0
    collectives: Counter[tuple[str, str]] = field(default_factory=Counter)  # with sends and receives
    collective_bytes: int = 0
    host_messages: Counter[tuple[str, str]] = field(default_factory=Counter)
    waits: Counter[tuple[str, str]] = field(default_factory=Counter)
    peak_bytes: int = field(default=0, compare=False)  # moves a little with the garbage collector
    peak_site: str = field(default="the start of the step", compare=False)


@dataclass(eq=False)
class Lifetime:
    """When some device memory was in use, by the count of allocations and frees."""

    nbytes: int
    site: str
    dtype: torch.dtype
    start: int
    end: float = float("inf")


class _CountedBlock(Block):
    _addresses = itertools.count(1 << 56, 1 << 40)  # far apart, and none that the host could have

    def __init__(self, owner: CountingGpu, backing: torch.UntypedStorage, dtype: torch.dtype) -> None:
        super().__init__(backing)
        self.address = self.address or next(self._addresses)
        self._owner, self._dtype = owner, dtype
        self._lifetime = owner.take(self.nbytes, dtype)

    def resize(self, nbytes: int) -> None:
        super().resize(nbytes)
        self._owner.give_back(self._lifetime)
        self._lifetime = self._owner.take(nbytes, self._dtype)

    def __del__(self) -> None:
        self._owner.give_back(self._lifetime)


class _Stopwatch:
    """Adds up the time spent inside it. It may be entered again from within."""

    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0

    def __enter__(self) -> None:
        if not self._depth:
            self.seconds -= time.perf_counter()
        self._depth += 1

    def __exit__(self, *error: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += time.perf_counter()


class CountingGpu(Gpu):
    host_backend = "fake"

    def __init__(self, capability: tuple[int, int] = (9, 0)) -> None:
        super().__init__(capability)
        # Real backends tell their timeout, and torch's fake one has no options at all.
        options = SimpleNamespace(_timeout=dist.default_pg_timeout, simulate_uniform_ranks=False)
        FakeProcessGroup.options = options  # type: ignore[assignment]
        self.counts, self.simulation = Counts(), _Stopwatch()
        self._lifetimes: list[Lifetime] = []
        self._time = self._peak_time = 0
        self._shapes: dict[Any, Any] = {}
        self._sent: list[Tensor] = []
        self._exchange_is_over = False

    def start_counting(self) -> None:
        self.counts, self.simulation = Counts(peak_bytes=self.live_bytes), _Stopwatch()
        self._lifetimes = [lifetime for lifetime in self._lifetimes if lifetime.end > self._time]
        self._peak_time = self._time

    def alive_at_peak(self) -> list[Lifetime]:
        return [lifetime for lifetime in self._lifetimes if lifetime.start <= self._peak_time < lifetime.end]

    def take(self, nbytes: int, dtype: torch.dtype) -> Lifetime:
        self._time += 1
        lifetime = Lifetime(-(-nbytes // _ROUNDING_BYTES) * _ROUNDING_BYTES, current_site(), dtype, self._time)
        self._lifetimes.append(lifetime)
        self.live_bytes += lifetime.nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        if self.live_bytes > self.counts.peak_bytes:
            self.counts.peak_bytes, self.counts.peak_site, self._peak_time = self.live_bytes, lifetime.site, self._time
        return lifetime

    def give_back(self, lifetime: Lifetime) -> None:
        self._time += 1
        lifetime.end = self._time
        self.live_bytes -= lifetime.nbytes

    def simulating(self) -> _Stopwatch:
        return self.simulation

    def allocate(self, like: Tensor) -> Block:
        nbytes = like.untyped_storage().nbytes()
        if _keeps_data(like):
            return _CountedBlock(self, torch.zeros(nbytes, dtype=torch.uint8).untyped_storage(), like.dtype)
        return _CountedBlock(self, torch.UntypedStorage(nbytes, device="meta"), like.dtype)

    def run(self, call: Call) -> Any:
        launches = call.launches()
        if call.name == "_foreach_copy_":
            self.counts.copies += launches
            self.counts.copied_bytes += sum(target.nbytes for target in call.args[0])
        results = self._results(call)
        if launches:
            self.counts.launches[current_site(), call.name] += launches
            touched = [*memory.tensors_in(call.args), *(call.written() or memory.tensors_in(results))]
            self.counts.moved_bytes += sum(map(_distinct_bytes, touched))
        return results

    def _results(self, call: Call) -> Any:
        if call.reads_values():
            return call.compute(_values_or_zeros, self._adopt)
        written = call.written()
        if written and all(_has_data(tensor) for tensor in call.tensors):
            return call.compute(behind, self._adopt)
        if written:
            return self._run_in_place(call)
        results = self._result_shapes(call)
        if all(map(_has_data, call.tensors)) and all(map(_keeps_data, memory.tensors_in(results))):
            return call.compute(behind, self._adopt)
        return map_tensors(lambda like: memory.tensor_on(self.allocate(like), like), results)

    def run_triton(self, launch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.counts.launches[current_site(), "copy_"] += 1  # the table of the tensors' addresses
        self.counts.launches[current_site(), "triton"] += 1

    def run_layer_kernel(self, launch: Callable[..., Any], reads: Operands, writes: Operands) -> None:
        self.counts.launches[current_site(), "triton"] += 1
        self.counts.moved_bytes += sum(map(_distinct_bytes, memory.tensors_in(*reads, *writes)))

    def copy(self, target: Tensor, source: Tensor) -> None:
        self.counts.launches[current_site(), "copy_"] += 1
        if on_device(target) and on_device(source):
            self.counts.copies += 1
            self.counts.moved_bytes += _distinct_bytes(source) + target.nbytes
            self.counts.copied_bytes += target.nbytes
        else:
            self.counts.transfers += 1
            self.counts.transferred_bytes += target.nbytes
        # Writing to a large host tensor would make the system find memory for it.
        if _has_data(target) and target.nbytes <= _MOST_DATA_BYTES:
            _values_or_zeros(target).copy_(_values_or_zeros(source))

    def wait(self, reason: str, clock: Clock | None) -> None:
        self.counts.waits[current_site(), reason] += 1

    def observe(self, clock: Clock) -> None:
        """Costs nothing."""

    def record_stream(self, block: Block, stream: Stream) -> None:
        """How long it delays the block's reuse depends on the device's speed, which is not modelled."""

    def communicate(self, message: Message) -> Work:
        if message.on_device:
            self.counts.collectives[current_site(), message.kind] += 1
            self.counts.collective_bytes += message.nbytes
            return Work(message, lambda: _echo(message))
        self.counts.host_messages[current_site(), message.kind] += 1
        if self._exchange_is_over:
            self._sent, self._exchange_is_over = [], False
        if message.kind == "send":
            self._sent.append(message.inputs[0].clone())
        return Work(message, lambda: self._finish_on_host(message))

    def _finish_on_host(self, message: Message) -> None:
        """The other ranks are taken to send what this one sent in the same exchange, or else zeros."""
        self._exchange_is_over = True
        if message.kind != "recv":
            _echo(message)
            return
        (target,) = message.outputs
        alike = (sent for sent in reversed(self._sent) if sent.shape == target.shape and sent.dtype is target.dtype)
        target.copy_(next(alike, 0))

    def _adopt(self, result: Tensor) -> Block:
        return _CountedBlock(self, result.untyped_storage(), result.dtype)

    def _result_shapes(self, call: Call) -> Any:
        """The results as meta tensors. torch's meta kernels are slow, and a model repeats its shapes."""
        key = call.operator, _signature(call.args), _signature(list(call.kwargs.items()))
        if key not in self._shapes:
            self._shapes[key] = call.on_stand_ins(_on_meta)
        return self._shapes[key]

    def _run_in_place(self, call: Call) -> Any:
        results, written = memory.tensors_in(self._result_shapes(call)), call.written()
        if not results:
            return None
        if len(results) != len(written) or any(a.shape != b.shape for a, b in zip(results, written, strict=True)):
            return call.compute(_on_meta, self.allocate)
        return written[0] if len(written) == 1 else tuple(written)


def _distinct_bytes(tensor: Tensor) -> int:
    """A dim that is broadcast is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.itemsize


def _keeps_data(like: Tensor) -> bool:
    return like.untyped_storage().nbytes() <= (_MOST_DATA_BYTES if like.dtype in _DTYPES_WITH_DATA else _SCALAR_BYTES)


def _has_data(tensor: Tensor) -> bool:
    return not on_device(tensor) or block_of(tensor).has_data


def _values_or_zeros(tensor: Tensor) -> Tensor:
    if not on_device(tensor):
        return tensor
    return behind(tensor) if _has_data(tensor) else torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(_signature(item) for item in value)
    return type(value), value  # 1, 1.0 and True are equal, but give results of different dtypes


def _echo(message: Message) -> None:
    """Gather as if every rank gave what this one did. A reduction leaves this rank's own term."""
    if message.kind not in ("all_gather", "gather") or len(message.inputs) != 1 or not message.inputs[0].numel():
        return
    mine = _values_or_zeros(message.inputs[0])
    for output in filter(_has_data, message.outputs):
        _values_or_zeros(output).view(-1, mine.numel()).copy_(mine.flatten().clone())
