"""What lowering does to spare launches and passes over memory, and gradients that travel in bf16."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import colo
from colo.job.compiling import settle_compiling
from colo.kernels.rotary import rotate
from colo.optim import SGD
from colo.parallel import DDP, Zero
from tests.gpu.stand_in import run_on_gpus
from tests.harness import run_on_ranks
from tests.parity import assert_matches, plan_of, start
from tests.reference import adamw, make_batch, make_model


class FourReaders(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(8, 4) for _ in range(4))

    def forward(self, x):
        return [layer(x) for layer in (self.a, self.b, self.c, self.d)]


class Siblings(nn.Module):
    """Four layers of a block read one tensor. The loss does not depend on the one that is `idle`."""

    def __init__(self, idle):
        super().__init__()
        torch.manual_seed(0)
        self.idle = idle
        self.first = nn.Linear(6, 8)
        self.blocks = nn.ModuleList([FourReaders()])

    def forward(self, x, y):
        hidden = self.first(x).tanh()
        results = self.blocks[0](hidden)
        shown = results.pop(self.idle).mean()
        return {"loss": F.mse_loss(results[0] * results[1] + results[2] + hidden[:, :4], y), "shown": shown}


def _rows(seed):
    generator = torch.Generator().manual_seed(seed)
    return {"x": torch.randn(5, 6, generator=generator), "y": torch.randn(5, 4, generator=generator)}


def _siblings_match(idle):
    # AdamW's decay shows whether the idle layer has no gradient, as it should, or one of zeros.
    engine = assert_matches(Siblings(idle), [_rows(0), _rows(1)], optimizer=adamw, mesh="2", parallel="auto")
    return engine.plan.program is not None


@pytest.mark.parametrize("idle", [0, 1, 3])
def test_layers_that_share_an_input_match_when_the_loss_skips_one(idle):
    assert all(run_on_ranks(2, _siblings_match, idle))


def _products_that_add():
    shapes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.addmm_.default:
                shapes.append(tuple(args[0].shape))
            return operator(*args, **kwargs or {})

    engine = start(Siblings(3), _rows(0), parallel="auto")
    engine.step(_rows(0))
    with Watch():
        engine.backward(_rows(0))
    return shapes


def test_their_products_add_up_the_inputs_gradient():
    assert run_on_ranks(1, _products_that_add)[0] == [(5, 8), (5, 8)]


def test_a_rotary_embedding_that_writes_bf16_has_the_bits_of_a_cast():
    torch.manual_seed(0)
    x = torch.randn(2, 5, 3, 8).bfloat16().transpose(1, 2).requires_grad_()
    cos, sin, grad = torch.randn(5, 8), torch.randn(5, 8), torch.randn(2, 3, 5, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        direct, cast = rotate(x, cos, sin, narrows=True), rotate(x.float(), cos, sin).bfloat16()
    assert direct.dtype is torch.bfloat16 and torch.equal(direct, cast)
    assert torch.equal(*(torch.autograd.grad(result, x, grad)[0] for result in (direct, cast)))


def _errors_of_gradients(parallel, mesh, pipeline):
    model, batch = make_model("llama"), make_batch("llama")
    plain = copy.deepcopy(model)
    plain(**batch).loss.backward()
    engine = start(model, batch, mesh=mesh, parallel=parallel, pipeline=pipeline)
    engine.backward(batch)
    assert not engine.differences  # the rounding is no fault of the model
    found = dict(engine.full_gradients())
    assert all(grad.dtype is torch.float32 for grad in found.values())
    errors = [float((found[name] - each.grad).norm() / each.grad.norm()) for name, each in plain.named_parameters()]
    engine.update()
    engine.state_dict()  # which refuses replicas that differ
    return errors


@pytest.mark.parametrize(
    ("kind", "mesh", "pipeline"), [(DDP, "2", None), (DDP, "3", None), (Zero, "2", None), (Zero, "2x2", "1f1b")]
)
def test_gradients_that_are_reduced_in_bf16_are_off_by_its_rounding_and_no_more(kind, mesh, pipeline):
    errors = run_on_ranks(colo.Mesh.parse(mesh).size, _errors_of_gradients, kind(reduce_in_bf16=True), mesh, pipeline)[
        0
    ]
    assert min(errors) > 1e-4 and max(errors) < 2**-7


def test_reducing_in_bf16_is_priced_at_half_the_bytes():
    def reduced_mib(**settings):
        plan = plan_of(make_model("llama"), make_batch("llama"), predict=True, mesh="4", parallel=DDP(**settings))
        return sum(each["mib"] for each in plan.to_dict()["communication"])

    assert reduced_mib(reduce_in_bf16=True) == pytest.approx(reduced_mib() / 2, rel=0.01)


@pytest.mark.parametrize(
    ("device", "run_s", "expected"), [("cuda", 3600, True), ("cuda", 60, False), ("cpu", 1e6, False)]
)
def test_compile_auto_goes_by_the_length_of_the_run(device, run_s, expected, caplog):
    def plan_under(setup):
        assert setup.compile is False
        plan = plan_of(Siblings(0), _rows(0), parallel="auto")
        plan.assumed.steps = round(run_s / plan.estimate.step_s)
        return plan

    with caplog.at_level(logging.INFO, "colo"):
        assert settle_compiling(colo.Setup(compile="auto", device=device), plan_under).compile is expected
    assert f"train.compile=auto is {'on' if expected else 'off'}" in caplog.text


def test_compile_auto_is_refused_in_ones_own_loop():
    with pytest.raises(AssertionError, match="only the trainer knows"):
        run_on_ranks(1, _prepare_with_auto)


def _prepare_with_auto():
    colo.prepare(Siblings(0), adamw, compile="auto")


def test_what_a_norm_hands_to_products_is_sent_in_16_bits():
    def norms(name, **options):
        operators = plan_of(make_model(name, **options), make_batch(name), precision="bf16").program.graph.operators
        return {op.module: op.output.narrow for op in operators if op.target == "colo.rms_norm"}

    assert set(norms("llama").values()) == {True}
    of_t5 = norms("t5")
    assert of_t5["encoder.block.0.layer.0.layer_norm"] and not of_t5["decoder.final_layer_norm"]  # which is scaled next


class SpeltNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8) + 0.5)

    def forward(self, x):
        return self.weight * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())


class OddReaders(nn.Module):
    """The loss's gradient reaches neither one norm nor one layer of a chain. So many products read another norm."""

    def __init__(self, products):
        super().__init__()
        self.products = products
        self.layers = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("branch", "idle", "out")})
        self.first, self.gate, self.norm = nn.Parameter(torch.randn(6, 8)), SpeltNorm(), SpeltNorm()

    def forward(self, x):
        x = x @ self.first
        hidden = x + x.tanh()
        gate = self.gate(hidden).sigmoid().detach()
        normed = self.norm(hidden)
        gate = gate * (self.layers.idle(normed) > 0)
        for _ in range(self.products):
            hidden = hidden + self.layers.branch(normed) * gate / self.products
        return self.layers.out(hidden)[:, :4]


class InABlock(nn.Sequential):
    def __init__(self, products):
        super().__init__(OddReaders(products))

    def forward(self, x, y):
        return F.mse_loss(super().forward(x), y)


def _odd_readers_match(device):
    assert_matches(make_model(InABlock, products=2), [_rows(0), _rows(1)], SGD(weight_decay=0.1), device=device)


def test_what_backward_skips_gets_no_gradient_through_a_residual_or_a_chain():
    _odd_readers_match("cpu")
    run_on_gpus(1, _odd_readers_match, "cuda")


@pytest.mark.parametrize(("products", "narrows"), [(5, True), (6, False)])
def test_the_gradients_of_many_readers_are_not_added_in_16_bits(products, narrows):
    graph = plan_of(make_model(InABlock, products=products), _rows(0), precision="bf16").program.graph
    assert [op.output.narrow for op in graph.operators if op.module == "0.norm"] == [narrows]
