"""The pretend GPU takes the paths that CUDA takes, and the kernels written for it give the CPU's numbers."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from colo import compat
from tests.gpu.stand_in import run_on_gpus
from tests.parity import close


def _kernel_of(output):
    name = output.grad_fn.name()
    return next((kernel for kernel in ("cudnn", "flash", "efficient") if kernel in name.lower()), "math")


def _attention(dtype, key_heads, mask):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, 5, 8).to(dtype).float() for heads in (4, key_heads, key_heads)]
    masks = {"causal": None, "padding": torch.rand(2, 1, 5, 5) < 0.8, "learnt": torch.randn(1, 4, 5, 5).to(dtype)}
    masks["transposed"] = masks["learnt"].mT
    results = []
    for device, used in (("cpu", torch.float32), ("cuda", dtype)):
        leaves = [tensor.to(device, used, copy=True).requires_grad_() for tensor in inputs]
        bias = None if mask == "causal" else masks[mask].to(device)
        if mask in ("learnt", "transposed"):
            bias = bias.to(used, copy=True).requires_grad_()
        output = F.scaled_dot_product_attention(*leaves, bias, is_causal=bias is None, enable_gqa=key_heads < 4)
        leaves += [bias] if mask == "learnt" else []
        grads = torch.autograd.grad(output, leaves, inputs[0].to(device, used))
        results.append([tensor.detach().float().cpu() for tensor in (output, *grads)])
    close(results[1], results[0], "attention", rtol=max(2 * torch.finfo(dtype).eps, 1e-5), atol=_atol(dtype))
    return _kernel_of(output)


def _atol(dtype):
    return 2e-5 if dtype is torch.float32 else 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("major", "dtype", "key_heads", "mask", "kernel"),
    [
        (9, torch.bfloat16, 2, "causal", "cudnn"),
        (9, torch.bfloat16, 2, "padding", "cudnn"),
        (9, torch.bfloat16, 4, "learnt", "efficient"),
        (9, torch.float32, 4, "causal", "efficient"),
        (9, torch.float32, 4, "learnt", "efficient"),
        (9, torch.float32, 4, "transposed", "math"),
        (9, torch.float32, 2, "causal", "math"),
        (8, torch.bfloat16, 2, "causal", "flash"),
        (8, torch.bfloat16, 2, "padding", "math"),
        (7, torch.float16, 4, "padding", "efficient"),
    ],
)
def test_attention_takes_cudas_kernel_and_matches_the_cpu(major, dtype, key_heads, mask, kernel):
    assert run_on_gpus(1, _attention, dtype, key_heads, mask, noise=0, capability=(major, 0)) == [kernel]


def _attention_with_dropout():
    host_state = torch.get_rng_state()
    q, v = torch.randn(1, 1, 8, 8, device="cuda"), torch.eye(8, device="cuda")[None, None].requires_grad_()
    weights = F.scaled_dot_product_attention(q, q, v, dropout_p=0.5)
    weights.backward(v.detach())
    assert _kernel_of(weights) == "efficient" and 16 < (weights == 0).sum() < 48
    close(v.grad.cpu(), weights.detach().mT.cpu(), "the value's gradient")
    assert torch.equal(torch.get_rng_state(), host_state)


def test_dropout_draws_from_the_gpus_generator_and_backward_drops_the_same_scores():
    run_on_gpus(1, _attention_with_dropout)


def _norm_and_products():
    torch.manual_seed(0)
    x, weight, grad = torch.randn(3, 4, 8), torch.randn(8), torch.randn(3, 4, 8)
    results = []
    for device in ("cpu", "cuda"):
        leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in (x, weight)]
        output = F.rms_norm(leaves[0], (8,), leaves[1], 1e-6)
        results.append([t.detach().cpu() for t in (output, *torch.autograd.grad(output, leaves, grad.to(device)))])
    assert "FusedRmsNorm" in output.grad_fn.name()
    close(results[1], results[0], "rms_norm")
    narrow, total = x[0].bfloat16().cuda(), torch.ones(4, 4, device="cuda")
    torch.addmm(total, narrow, narrow.T, out_dtype=torch.float32, out=total)
    expected = x[0].bfloat16().float() @ x[0].bfloat16().float().T
    close((torch.mm(narrow, narrow.T, out_dtype=torch.float32).cpu(), total.cpu()), (expected, expected + 1), "mm")


def test_the_fused_norm_and_fp32_products_match_the_cpu():
    run_on_gpus(1, _norm_and_products)


def _autocast(dtype):
    wide, host = torch.ones(2, 2, device="cuda"), torch.ones(2, 2)
    with torch.autocast("cuda", dtype):
        narrow = wide @ wide
        results = [narrow, narrow.softmax(0), narrow.exp(), F.layer_norm(narrow, (2,)), narrow.sum(), host @ host]
        with torch.autocast("cuda", enabled=False):
            results.append(wide @ wide)
    return [result.dtype for result in (*results, wide @ wide)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_follows_cudas_lists_and_leaves_the_host_alone(dtype):
    assert run_on_gpus(1, _autocast, dtype) == [[dtype] + [torch.float32] * 7]


def _collectives(device):
    rank = dist.get_rank()
    mine = torch.arange(4.0, device=device) + 10 * rank
    total, first, gathered, part = mine.clone(), mine.clone(), mine.new_empty(8), mine.new_empty(2)
    swapped = mine.new_empty(6 if rank else 2)
    dist.all_reduce(total, dist.ReduceOp.MAX)
    dist.broadcast(first, 1)
    compat.all_gather_single(gathered, mine)
    compat.reduce_scatter_single(part, mine)
    dist.all_to_all_single(swapped, mine, [3, 3] if rank else [1, 1], [1, 3])
    return [tensor.tolist() for tensor in (total, first, gathered, part, swapped)]


def test_collectives_give_what_gloo_gives():
    assert run_on_gpus(2, _collectives, "cuda") == run_on_gpus(2, _collectives, "cpu")
