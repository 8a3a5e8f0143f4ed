"""Packed attention against plain attention on each row, on the CPU and through each kernel of the pretend GPU."""

import itertools
import math

import pytest
import torch

from benchmarks.pretend_cuda import gpu
from colo.kernels.packed_attention import packed_attention, row_lengths
from tests.gpu.stand_in import run_on_gpus

ROWS = [[7, 1, 2, 3], [13]]
POSITIONS = torch.stack([torch.cat([torch.arange(size) for size in sizes]) for sizes in ROWS])


def plain(query, key, value, window):
    key, value = (tensor.repeat_interleave(2, dim=1) for tensor in (key, value))
    distance = torch.arange(13)[:, None] - torch.arange(13)
    sees = (distance >= 0) & (distance <= POSITIONS[:, None, :, None]) & (distance < (window or 13))
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    return scores.masked_fill(~sees, -math.inf).softmax(-1) @ value


def compare(device, dtype, window, widths, dropout=0.0):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 4, 13, widths[0]), (2, 2, 13, widths[0]), (2, 2, 13, widths[1]), (2, 4, 13, widths[1])]
    *operands, grad = (torch.randn(shape, generator=generator).to(dtype).float() for shape in shapes)
    theirs = [operand.clone().requires_grad_() for operand in operands]
    expected = plain(*theirs, window)
    ours = [operand.to(device, dtype).requires_grad_() for operand in operands]
    found = packed_attention(*ours, row_lengths(POSITIONS.to(device), slots=6), window, dropout)
    pairs = zip(
        (found, *torch.autograd.grad(found, ours, grad.to(device, dtype))),
        (expected, *torch.autograd.grad(expected, theirs, grad)),
        strict=True,
    )
    tolerance = {"rtol": 1e-5, "atol": 2e-5} if dtype is torch.float32 else {"rtol": 0.02, "atol": 0.02}
    for actual, wanted in pairs:
        torch.testing.assert_close(actual.detach().cpu().float(), wanted.detach(), **tolerance)


def test_lengths_are_read_from_positions():
    assert row_lengths(POSITIONS, slots=5).tolist() == [[7, 1, 2, 3, 0], [13, 0, 0, 0, 0]]


@pytest.mark.parametrize(("window", "widths"), [(None, (8, 8)), (3, (8, 8)), (7, (6, 4))])
def test_a_cpu_gives_each_row_its_own_attention(window, widths):
    compare("cpu", torch.float32, window, widths)


def _on_a_gpu(dtypes):
    for dtype, window, widths in itertools.product(dtypes, (None, 3), ((8, 8), (12, 6))):
        compare("cuda", dtype, window, widths)
        compare("cuda", dtype, window, widths, dropout=1e-12)  # takes dropout's path, and drops nothing
    query = torch.ones(2, 2, 13, 8, device="cuda", dtype=dtypes[0])
    with gpu.current().steady():
        lengths = row_lengths(POSITIONS.pin_memory().to("cuda", non_blocking=True), slots=6)
        dropped = packed_attention(query, query, query, lengths, dropout=0.5)
    assert (dropped.cpu() != 1).any()


@pytest.mark.parametrize(
    ("capability", "dtypes"), [((9, 0), [torch.bfloat16, torch.float32]), ((7, 5), [torch.float16])], ids=str
)
def test_each_kernel_of_a_gpu_gives_each_row_its_own_attention(capability, dtypes):
    run_on_gpus(2, _on_a_gpu, dtypes, capability=capability, noise=0)
