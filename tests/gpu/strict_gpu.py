"""A pretend GPU that computes real numbers on the CPU, and fails on what would go wrong on a real one."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.pretend_cuda import Gpu, memory
from benchmarks.pretend_cuda.memory import behind, on_device
from benchmarks.pretend_cuda.sites import current_site
from tests.gpu.faults import GpuFault
from tests.gpu.interpreter import interpret
from tests.gpu.nccl import Nccl
from tests.gpu.races import Races, WatchedBlock

# With the operators named *_backward, these are where CUDA adds in an order that changes from run to run.
_NOISY = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "index_add", "scatter_add")
_LARGEST_TRITON_BLOCK = 1 << 20


class StrictGpu(Gpu):
    """``noise`` is the relative error of backward's kernels, in rounding steps of their results' dtype."""

    host_backend = "gloo"

    def __init__(self, noise=1.0, capability=(9, 0)):
        super().__init__(capability)
        self.noise, self.races = noise, Races()
        self.triton_launches = 0
        self._noise_generator = torch.Generator()
        self._nccl, self._steady = None, False

    def join_ranks(self):
        """Collective, once the world's process group exists."""
        self._noise_generator.manual_seed(dist.get_rank())
        self._nccl = Nccl(self)

    def leave_ranks(self):
        """Collective. Some faults show only here, when all the ranks' calls can be compared."""
        nccl, self._nccl = self._nccl, None
        nccl.close()

    @contextlib.contextmanager
    def steady(self, steady=True):
        """Within this context, a wait for the device is a fault."""
        before, self._steady = self._steady, steady
        try:
            yield
        finally:
            self._steady = before

    def allocate(self, like):
        # Memory that nothing has written reads as NaN, or as -1.
        return self._adopt(torch.full((like.untyped_storage().nbytes(),), 0xFF, dtype=torch.uint8))

    def run(self, call):
        draws = torch.Tag.nondeterministic_seeded in call.operator.tags
        with self._own_generator() if draws else contextlib.nullcontext():
            results = call.compute(behind, self._adopt)
        made = memory.tensors_in(results)
        self._launch(str(call.operator), call.tensors, call.written() + made)
        if self.noise and _in_backward() and (call.name.rstrip("_") in _NOISY or "_backward" in call.name):
            self._add_noise(made)
        return results

    def run_triton(self, launch, args, kwargs):
        tensors = memory.tensors_in(*args, *kwargs.values())
        if not all(on_device(tensor) and tensor.is_contiguous() for tensor in tensors):
            raise GpuFault("A Triton kernel is given a tensor that is on the host, or is not contiguous.")
        self._launch("a Triton kernel", [], tensors)
        # Only the weights and the scalars beside them are tensors. The rates are a named tuple, and stay one.
        args = [memory.map_tensors(behind, value) if memory.tensors_in(value) else value for value in args]
        kwargs = {name: behind(value) if on_device(value) else value for name, value in kwargs.items()}
        # The interpreter runs each program in Python, so it gets few and large ones.
        block = min(1 << (max(tensor.numel() for tensor in tensors) - 1).bit_length(), _LARGEST_TRITON_BLOCK)
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"), mock.patch.dict(launch.__globals__, BLOCK=block):
            launch(*args, **kwargs)
        self.triton_launches += 1

    def run_layer_kernel(self, launch, reads, writes):
        if not all(map(on_device, memory.tensors_in(*reads, *writes))):
            raise GpuFault("A Triton kernel is given a tensor that is on the host.")
        self._launch("a Triton kernel", memory.tensors_in(*reads), memory.tensors_in(*writes))
        interpret(launch, memory.map_tensors(behind, list(reads)), memory.map_tensors(behind, list(writes)))

    def copy(self, target, source):
        use = self._launch("a copy", [source], [target])
        host = next((tensor for tensor in (target, source) if not on_device(tensor)), None)
        if host is not None:
            self.races.before_transfer(host, self.stream)
        _on_host(target).copy_(_on_host(source))
        if host is not None and memory.is_pinned(host) and host.is_contiguous():
            self.races.after_transfer(host, use, to_host=host is target)

    def wait(self, reason, clock):
        if self._steady:
            raise GpuFault(f"A steady step waits for the device: {reason}, at {current_site()}.")
        if self._nccl:
            self._nccl.launched()
            if clock is None:
                self._nccl.drain()
        self.races.host_saw(self.races.everything if clock is None else clock)

    def observe(self, clock):
        self.races.host_saw(clock)

    def record_stream(self, block, stream):
        block.recorded_streams.add(stream.cuda_stream)

    def communicate(self, message):
        return self._nccl.start(message) if message.on_device else message.start_on_host()

    def _adopt(self, result):
        self.races.allocating(self.stream)
        return WatchedBlock(result.untyped_storage(), self)

    def _launch(self, what, read, written):
        if self._nccl:
            self._nccl.launched()
        return self.races.touch(self.stream, what, read, written)

    @contextlib.contextmanager
    def _own_generator(self):
        """The CPU's kernels draw from the CPU's generator, which work on a GPU must leave as it is."""
        host_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host_state)

    def _add_noise(self, results):
        for result in results:
            if result.is_floating_point():
                values = behind(result)
                errors = torch.randn(values.shape, generator=self._noise_generator)
                values.copy_(values.double().addcmul(values, errors, value=self.noise * torch.finfo(values.dtype).eps))


def _on_host(tensor):
    return behind(tensor) if on_device(tensor) else tensor


def _in_backward():
    """Not while a forward pass is recomputed, which CUDA repeats exactly."""
    return torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()
