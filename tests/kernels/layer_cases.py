"""The fused layers on a GPU, real or pretended, against their formulas in fp64 on the CPU."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F

from colo.kernels import experts, hints, loss_head, triton_launch
from colo.kernels.activations import gated_silu
from colo.kernels.norms import residual_rms_norm
from colo.kernels.paired_heads import linear_log_probs
from colo.kernels.rotary import rotate

# The error's norm over the result's. In 16 bits, that is two roundings.
BOUNDS = {torch.float32: 3e-6, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def draw(*shape, dtype=torch.float32, trains=True):
    return torch.randn(shape).to(dtype).requires_grad_(trains)


def compare(fused, formula, operands, dtype, kernels):
    """Each function gives a tuple of tensors. `kernels` are those that must run."""
    ours = [operand.detach().to("cuda").requires_grad_(operand.requires_grad) for operand in operands]
    exact = [operand.detach().double().requires_grad_(operand.requires_grad) for operand in operands]
    expected = formula(*exact)
    grads = [torch.randn(result.shape).to(dtype) for result in expected]
    torch.autograd.backward(expected, [grad.double() for grad in grads])

    assert triton_launch.works()
    with mock.patch.object(triton_launch, "launch", wraps=triton_launch.launch) as launch:
        with contextlib.nullcontext() if dtype is torch.float32 else torch.autocast("cuda", dtype):
            found = fused(*ours)
        torch.autograd.backward(found, [grad.to("cuda", each.dtype) for grad, each in zip(grads, found, strict=True)])
    assert {call.args[0] for call in launch.call_args_list} == set(kernels.split())

    pairs = [*zip(found, expected, strict=True)]
    pairs += [(mine.grad, theirs.grad) for mine, theirs in zip(ours, exact, strict=True) if theirs.requires_grad]
    for number, (actual, wanted) in enumerate(pairs):
        error = (actual.detach().cpu().double() - wanted.detach()).norm() / wanted.detach().norm()
        assert actual.shape == wanted.shape and error < BOUNDS[dtype], f"result {number} is off by {error:.1e}"
    return found


def activation(dtype, rows, width):
    """On the halves of one tensor, whose rows lie apart."""

    def formula(both):
        gate, up = both.chunk(2, -1)
        return (F.silu(gate) * up,)

    operands = [draw(2, rows, 2 * width, dtype=dtype)]
    compare(lambda both: (gated_silu(*both.chunk(2, -1)),), formula, operands, dtype, "gated_silu gated_silu_backward")


def activation_of_experts(dtype, rows, width):
    function = experts.Activation("side by side", experts._GATED_SILU)
    compare(
        lambda inner, gates: (experts._GatedActivation.apply(inner, gates, function),),
        lambda inner, gates: (F.silu(inner[:, :width]) * inner[:, width:] * gates,),
        [draw(rows, 2 * width, dtype=dtype), draw(rows, 1)],
        dtype,
        "gated_silu gated_silu_backward",
    )


def rotary(dtype, rows, width):
    """On the first part of each head, as a model holds them, and with tables for all rows or for each."""
    width = min(width, 128) // 2 * 2

    def formula(x, cos, sin):
        x = x.transpose(1, 2)[..., :width]
        return (x * cos + torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1) * sin,)

    def fused(x, cos, sin):
        return (rotate(x.transpose(1, 2)[..., :width], cos, sin, narrows=True),)

    for table in ((rows, width), (2, 1, rows, width)):
        operands = [draw(2, rows, 3, width + 2, dtype=dtype), draw(*table, trains=False), draw(*table, trains=False)]
        (result,) = compare(fused, formula, operands, dtype, "rotate")
        assert result.dtype is dtype and result.transpose(1, 2).is_contiguous()


def norm(dtype, rows, width):
    """With a branch and without, with the residual read and not, and with a frozen weight or a frozen input."""

    def formula(x, weight, branch=0):
        return F.rms_norm(x + branch, (width,), weight, 1e-3), x + branch

    def fused(x, weight, branch=None):
        return residual_rms_norm(x, branch, weight, 1e-3, narrows=True)

    kernels = "rms_norm rms_norm_backward"
    x, weight, branch = draw(2, rows, width), draw(width), draw(2, rows, width, dtype=dtype)
    for operands in ([x, weight, branch], [x, weight], [x.detach(), weight.detach(), branch]):
        assert compare(fused, formula, operands, dtype, kernels)[0].dtype is dtype
    compare(lambda *given: fused(*given)[:1], lambda *given: formula(*given)[:1], [x.detach(), weight], dtype, kernels)


def _head(dtype, rows, classes):
    """Operands that 16 bits hold exactly, and labels of which two in three are ignored. No row may be of class 0."""
    x, weight = (draw(size, 16).detach().div(2).to(dtype).float().requires_grad_() for size in (rows, classes))
    bias = torch.randn(classes).index_fill(0, torch.tensor(0), -torch.inf).requires_grad_()
    return [x, weight, bias], torch.randint(1, classes, (rows,)).where(torch.arange(rows) % 3 == 0, -100)


def head(dtype, rows, width):
    """In one chunk and in several, on all rows and on those that the host says may have targets."""
    operands, labels = _head(dtype, 4 * rows + 200, width)
    on_device = labels.to("cuda")
    for most_logits, is_told in ((2**28, False), (1, False), (1, True)):
        if is_told:
            hints.note_most_targets(on_device, -100, int(labels.ne(-100).sum()))
        with (
            mock.patch.multiple(loss_head, _CHUNK_LOGITS_ON_GPU=most_logits, _CHUNK_ROWS_ALWAYS_ALLOWED=64),
            mock.patch.object(loss_head, "losses_and_gradient", wraps=loss_head.losses_and_gradient) as softmax,
        ):
            compare(
                lambda *given: (loss_head.linear_cross_entropy(*given, on_device, -100),),
                lambda *given: (F.cross_entropy(F.linear(*given), labels, reduction="sum"),),
                operands,
                dtype,
                "log_sum_exp softmax_gradient",
            )
        assert (sum(len(call.args[0]) for call in softmax.call_args_list) < len(labels)) == is_told


def log_probs(dtype, rows, width):
    operands, labels = _head(dtype, 4 * rows, width)
    compare(
        lambda *given: (linear_log_probs(*given, labels.to("cuda")),),
        lambda *given: (-F.cross_entropy(F.linear(*given), labels, reduction="none"),),
        operands,
        dtype,
        "log_sum_exp softmax_gradient",
    )


CASES = [activation, activation_of_experts, rotary, norm, head, log_probs]


def run(case, dtype, rows, width):
    torch.manual_seed(0)
    case(dtype, rows, width)
