"""The Triton kernel for AdamW, run by Triton's interpreter against torch's own, and compiled for real GPUs."""

import functools
import importlib.util
import re
import sys

import pytest
import torch

from colo.kernels import update
from colo.precision import BF16, FP16, FP32, BF16Master, fused_adamw
from colo.precision.stores import Memory
from tests.gpu.interpreter import source_of

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
PRECISIONS = [FP32(), BF16(native=True), BF16Master(native=True), FP16()]


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setitem(sys.modules, "colo.kernels.update_triton", source_of("update_triton", interpreted=True))


def _adamw(weights):
    groups = [{"params": weights[:1]}, {"params": weights[1:], "weight_decay": 0.0, "lr": 0.03}]
    return torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.999), weight_decay=0.1)


@functools.cache
def _train(precision, skipped):
    """Four steps by the kernel and by torch. The last weight gets its first gradient late."""
    torch.manual_seed(0)
    plain = [torch.randn(shape, requires_grad=True) for shape in ((37, 41), (130, 128), (0, 3), (8, 2), (1, 1), (5, 3))]
    stores = [precision.store(weight.shape, True, True, Memory(torch.device("cpu"))) for weight in plain]
    for store, weight in zip(stores, plain, strict=True):
        store.write(weight.detach())
    handles = [torch.zeros(weight.shape, requires_grad=True) for weight in plain]
    ours, theirs = _adamw(handles), _adamw(plain)
    for step in range(4):
        grads = [torch.randn(weight.shape) for weight in plain[: 6 if step else 5]]
        if step in skipped:
            grads[0][0, 0] = torch.inf
        else:
            for weight, grad in zip(plain, grads, strict=False):
                weight.grad = grad / 3
            theirs.step()
        gradients = {handle: (store, grad) for handle, store, grad in zip(handles, stores, grads, strict=False)}
        fused_adamw.step(ours, gradients, torch.tensor(3.0), torch.tensor(step in skipped))
    return stores, plain, list(ours.state.values()), list(theirs.state.values())


@pytest.mark.filterwarnings("ignore:divide by zero")  # in a first step that is skipped, for a number that goes unused
@pytest.mark.parametrize("skipped", [(), (0, 2)])
@pytest.mark.parametrize("precision", PRECISIONS, ids=lambda precision: precision.name)
def test_the_kernel_clips_steps_and_rounds_as_torch_and_the_stores_do(interpreted, precision, skipped):
    stores, plain, ours, theirs = _train(precision, skipped)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-7)
    for store, weight in zip(stores, plain, strict=True):
        torch.testing.assert_close(store.read(), weight.detach(), rtol=1e-6, atol=1e-7)
        rounded = precision.store(weight.shape, True, True, Memory(torch.device("cpu")))
        rounded.write(store.read())
        assert torch.equal(store.value, rounded.value)


def test_every_precision_gets_the_same_bits(interpreted):
    first, *others = (_train(precision, ())[0][0].read() for precision in PRECISIONS)
    assert all(torch.equal(first, other) for other in others)


def test_what_the_kernel_cannot_do_is_left_to_torch():
    weights = [torch.zeros(1, requires_grad=True)]
    hooked = torch.optim.AdamW(weights)
    hooked.register_step_post_hook(lambda *_: None)
    others = [
        hooked,
        torch.optim.AdamW(weights, amsgrad=True),
        torch.optim.AdamW(weights, maximize=True),
        torch.optim.AdamW(weights, lr=torch.tensor(0.1)),
        torch.optim.Adam(weights, weight_decay=0.1),
        type("Subclass", (torch.optim.AdamW,), {})(weights),
    ]
    assert not any(map(fused_adamw.is_plain_adamw, others))
    assert all(map(fused_adamw.is_plain_adamw, [torch.optim.AdamW(weights, fused=True), torch.optim.Adam(weights)]))


@pytest.mark.parametrize(
    ("storage", "row_bits", "architecture"), [("SPLIT", 9, 90), ("FP32", 0, 90), ("FP16_MASTER", 3, 75)]
)
def test_the_kernel_compiles_to_16_byte_loads_and_stores(storage, row_bits, architecture):
    import triton
    from triton.backends.compiler import GPUTarget

    kernel = source_of("update_triton", interpreted=False).adamw
    kinds = ["*i64", "i32", *["*fp32"] * 3, *["fp32"] * 6, *["constexpr"] * 5]
    constants = {"STORAGE": int(update.Storage[storage]), "ALIGNED": True, "ROW_BITS": row_bits}
    constants |= {"BLOCK": update.BLOCK, "BLOCKS": update.BLOCKS_PER_PROGRAM}
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
    stores = re.findall(r"st\.global\S*", compiled.asm["ptx"])
    assert compiled.asm["cubin"] and stores and all(".v4." in store for store in stores)
    assert sum(".v4." in load for load in re.findall(r"ld\.global\S*", compiled.asm["ptx"])) >= len(stores)
