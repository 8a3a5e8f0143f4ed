"""Each of the stand-in's checks catches a fault planted for it, and lets the corrected code through."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import colo
from colo import compat
from colo.optim import SGD
from tests.gpu.faults import GpuFault
from tests.gpu.stand_in import run_on_gpus, stand_in
from tests.harness import RankFailure, run_on_ranks
from tests.parity import CLUSTER


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def _errors(function, args):
    try:
        with stand_in() as gpu:
            function(gpu, *args)
    except (GpuFault, RuntimeError) as error:
        return str(error)
    return ""


def errors(function, *args, size=1):
    """Each rank's message, or "". On several ranks, only for faults that show when all have finished."""
    return run_on_ranks(size, _errors, function, args, pool="gpu")


def assert_caught(function, message, size=1):
    """``function(gpu, faulty)`` fails with the fault, and passes without it."""
    assert all(message in error for error in errors(function, True, size=size))
    assert errors(function, False, size=size) == [""] * size


def _adds(gpu, faulty):
    ones(3) + (torch.ones(3) if faulty else torch.tensor(1.0))


def _looks_up(gpu, faulty):
    nn.functional.embedding(torch.tensor([0], device="cpu" if faulty else "cuda"), ones(2, 2))


def _concatenates(gpu, faulty):
    torch.stack([ones(), torch.ones(()) if faulty else ones()])


def _adds_lists(gpu, faulty):
    torch._foreach_add_([ones(3)], [torch.ones(3) if faulty else ones(3)])


@pytest.mark.parametrize("function", [_adds, _looks_up, _concatenates, _adds_lists])
def test_mixed_devices_fail(function):
    assert_caught(function, "same device")


WAITS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "equal": lambda x: torch.equal(x, x),
    "unique": lambda x: x.unique(),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "host indices": lambda x: x[torch.tensor([0, 1])],
    "cpu": lambda x: x.cpu(),
    "blocking upload": lambda x: torch.ones(4).pin_memory().cuda(),
    "tensor": lambda x: torch.tensor([1.0], device="cuda"),
    "pageable download": lambda x: torch.empty(4).copy_(x, non_blocking=True),
    "large pageable upload": lambda x: torch.ones(1 << 16).to("cuda", non_blocking=True),
    "fp32 grouped product": lambda x: torch._grouped_mm(ones(4, 4), ones(1, 4, 4), offs=x[:1].int() * 4),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "event": lambda x: torch.cuda.current_stream().record_event().synchronize(),
}


def _waits(gpu, name, steady):
    x = ones(4)
    with gpu.steady(steady):
        WAITS[name](x)


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_fails_in_a_steady_step_and_only_there(name):
    assert "waits for the device" in errors(_waits, name, True)[0]
    assert errors(_waits, name, False) == [""]


def _only_queues(gpu):
    x, registered = ones(4), torch.ones(1 << 16)
    assert torch.cuda.cudart().cudaHostRegister(registered.data_ptr(), registered.nbytes, 0) == 0
    with gpu.steady():
        x[x > 0] = 2.0
        assert x.to("cuda") is x
        registered.to("cuda", non_blocking=True)
        arriving = x.to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    assert arriving.tolist() == [2.0] * 4
    assert torch.cuda.cudart().cudaHostUnregister(registered.data_ptr()) == 0 and not registered.is_pinned()


def test_pinned_copies_and_masked_fills_do_not_wait():
    assert errors(_only_queues) == [""]


class Peeking(nn.Linear):
    peeks = False

    def forward(self, x):
        loss = super().forward(x).square().mean()
        return loss * loss.item() if self.peeks else loss


def _steps(gpu, faulty):
    engine = colo.prepare(Peeking(4, 4), SGD(), device="cuda", cluster=CLUSTER)
    engine.model.peeks = True
    engine.step({"x": torch.ones(2, 4)})
    engine.model.peeks = faulty
    engine.step({"x": torch.ones(2, 4)})


def test_an_engines_steps_are_steady_from_the_second():
    assert_caught(_steps, "waits for the device: aten._local_scalar_dense.default, at gpu/test_faults.py")


def _reduces_shorts(gpu, faulty):
    dist.all_reduce(ones(4, dtype=torch.int16 if faulty else torch.int32))


def _reduces_columns(gpu, faulty):
    dist.all_reduce(ones(4, 4)[:, 0] if faulty else ones(4, 4)[0])


def _gathers_into_another_dtype(gpu, faulty):
    compat.all_gather_single(ones(4, dtype=torch.bfloat16 if faulty else torch.float32), ones(4))


def _gives_nccl_a_host_tensor(gpu, faulty):
    dist.all_reduce(torch.ones(1) if faulty else ones(1), group=dist.new_group(backend="nccl"))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_reduces_shorts, "NCCL lacks"),
        (_reduces_columns, "non-contiguous"),
        (_gathers_into_another_dtype, "is given both"),
        (_gives_nccl_a_host_tensor, "needs gloo"),
    ],
)
def test_what_nccl_refuses_fails(function, message):
    assert_caught(function, message)


def _reads_a_sum(gpu, faulty):
    flat = ones(8)
    work = dist.all_reduce(flat[:4], async_op=True)
    flat[4:].add_(1)
    if not faulty:
        work.wait()
    flat.sum()


def _overwrites_an_input(gpu, faulty):
    part = ones(4)
    work = dist.all_gather([ones(4)], part, async_op=True)
    part.sum()
    if not faulty:
        work.wait()
    part.zero_()


def _reads_a_side_stream(gpu, faulty):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = ones(4)
    if not faulty:
        torch.cuda.current_stream().wait_event(side.record_event())
    x.sum()


def _frees_what_a_side_stream_reads(gpu, faulty):
    x, side = ones(4), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if not faulty:
        x.record_stream(side)
    del x
    ones(4)


def _refills_pinned_memory(gpu, faulty):
    staging = torch.ones(4, pin_memory=True)
    staging.to("cuda", non_blocking=True)
    if not faulty:
        torch.cuda.synchronize()
    staging.zero_()
    torch.cuda.synchronize()


def _reads_a_download(gpu, faulty):
    arriving = ones(4).to("cpu", non_blocking=True)
    if not faulty:
        torch.cuda.current_stream().synchronize()
    if arriving.isnan().all():
        raise GpuFault("it reads as NaN")


def _reads_a_freed_storage(gpu, faulty):
    x = ones(4)
    x.untyped_storage().resize_(0)
    if not faulty:
        x.untyped_storage().resize_(16)
    x.zero_()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_reads_a_sum, "reads a tensor that the all_reduce"),
        (_overwrites_an_input, "writes a tensor that the all_gather"),
        (_reads_a_side_stream, "may still be writing on another stream"),
        (_frees_what_a_side_stream_reads, "record_stream"),
        (_refills_pinned_memory, "changed pinned memory"),
        (_reads_a_download, "NaN"),
        (_reads_a_freed_storage, "storage was freed"),
    ],
)
def test_using_memory_too_early_fails(function, message):
    assert_caught(function, message)


def _reduces_in_its_own_order():
    for count in (2, 3) if dist.get_rank() else (3, 2):
        dist.all_reduce(ones(count))


def _waits_on_groups_in_its_own_order():
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[::-1] if dist.get_rank() else groups:
        dist.all_reduce(ones(1), group=group)


def _leaves_out_a_collective():
    if dist.get_rank():
        dist.all_reduce(ones(1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_reduces_in_its_own_order, "out of order"),
        (_waits_on_groups_in_its_own_order, "block each other"),
        (_leaves_out_a_collective, "block each other"),
    ],
)
def test_collectives_out_of_order_fail_and_do_not_hang(function, message):
    with pytest.raises(RankFailure, match=message):
        run_on_gpus(2, function)


def _lanes():
    """A group for each direction between two ranks: this rank's for sending, and for receiving."""
    rank, lanes = dist.get_rank(), [dist.new_group(), dist.new_group()]
    for sender, lane in enumerate(lanes):
        (dist.send if rank == sender else dist.recv)(ones(1), 1 - rank, lane)
    return lanes[rank], lanes[1 - rank]


def _swap(outgoing, incoming, between=lambda work: None):
    peer, sent, received = 1 - dist.get_rank(), ones(4), ones(4)
    sending = dist.isend(sent, peer, outgoing)
    between(sending)
    dist.irecv(received, peer, incoming).wait()
    sending.wait()


def _swaps_on_one_group(gpu, faulty):
    outgoing, incoming = _lanes()
    if faulty:
        outgoing = incoming = dist.new_group()
        for sender in range(2):
            (dist.send if dist.get_rank() == sender else dist.recv)(ones(1), 1 - dist.get_rank(), outgoing)
    _swap(outgoing, incoming)


def _swaps_after_waiting_for_the_send(gpu, faulty):
    _swap(*_lanes(), between=lambda work: faulty and work.wait())


def _swaps_around_a_kernel(gpu, faulty):
    _swap(*_lanes(), between=lambda work: faulty and ones(1))


def _swaps_on_lanes_warmed_backwards(gpu, faulty):
    lanes = _lanes()
    _swap(*(lanes[::-1] if faulty else lanes))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_swaps_on_one_group, "its device is in the send"),
        (_swaps_after_waiting_for_the_send, "its device is in the send"),
        (_swaps_around_a_kernel, "its host is launching a kernel"),
        (_swaps_on_lanes_warmed_backwards, "its host is connecting"),
    ],
)
def test_sends_that_can_block_each_other_fail(function, message):
    assert_caught(function, message, size=2)


def _output_and_gradient(dtype):
    torch.manual_seed(0)
    x, weight = (torch.randn(64, 64).to("cuda", dtype).requires_grad_() for _ in range(2))
    output = x @ weight
    output.backward(output.detach())
    return output.detach().cpu(), weight.grad.double().cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_backward_differs_between_ranks_by_the_noise_asked_for(dtype):
    (_, exact), (_, again) = run_on_gpus(2, _output_and_gradient, dtype, noise=0)
    (output, gradient), (other_output, other_gradient) = run_on_gpus(2, _output_and_gradient, dtype, noise=4)
    assert torch.equal(exact, again) and torch.equal(output, other_output)
    assert not torch.equal(gradient, other_gradient)
    assert ((gradient - exact).norm() / exact.norm()).item() == pytest.approx(4 * torch.finfo(dtype).eps, rel=0.2)
