import copy
import gc

import pytest
import torch
from torch import nn

import colo
from colo.precision import BF16, BF16Master
from colo.precision.stores import Memory, SplitStore
from tests.grids import exhaustive
from tests.harness import run_on_ranks
from tests.parity import start
from tests.reference import adamw, make_batch, make_model, sgd, train_plainly

MODES = ["bf16", "bf16_master"]


def test_split_and_join_round_trip_every_class_of_value():
    # Every sign, exponent and leading mantissa, with the low halves at which rounding changes.
    lows = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    value = ((torch.arange(1 << 16)[:, None] << 16) + lows).to(torch.int32).view(-1).view(torch.float32)
    store = SplitStore(value.shape, Memory(torch.device("cpu")))
    store.write(value)
    with store.opened():
        pass
    high, joined, number = store.value, store.read(), ~value.isnan()
    assert torch.equal(joined[number].view(torch.int32), value[number].view(torch.int32))
    assert joined[~number].isnan().all() and high[~number].isnan().all()
    tie = (value.view(torch.int32) & 0xFFFF) == 0x8000
    assert torch.equal(high[number & ~tie], value[number & ~tie].bfloat16())
    assert (high[number & tie].float().abs() > value[number & tie].abs()).all()


class Dot(nn.Module):
    """Its gradient is the batch, whatever the weight."""

    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x):
        return (self.weight * x).sum((1, 2)).mean()


@pytest.mark.parametrize("precision", [BF16(native=False), BF16(native=True), "bf16_master"])
@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_the_same_gradients_give_the_bits_of_an_fp32_optimizer(precision, optimizer):
    torch.manual_seed(0)
    plain, batches = Dot(torch.randn(64, 48)), [{"x": torch.randn(1, 64, 48)} for _ in range(5)]
    engine = colo.prepare(copy.deepcopy(plain), optimizer, precision=precision, device="cpu")
    train_plainly(plain, batches, optimizer)
    for batch in batches:
        engine.step(batch)
    assert engine.model.weight.dtype is torch.bfloat16
    assert torch.equal(engine.state_dict()["weight"], plain.weight)
    assert all(value.dtype is torch.float32 for state in engine.optimizer.state.values() for value in state.values())


@pytest.mark.parametrize("precision", ["fp32", BF16(native=False), BF16(native=True), "bf16_master"])
def test_an_optimizer_that_assigns_new_data_trains(precision):
    class Rebinding(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data = weight.data if weight.grad is None else weight.data - weight.grad

    weight, batch = torch.randn(8, 8), {"x": torch.randn(1, 8, 8)}
    engine = colo.prepare(
        Dot(weight.clone()), lambda named: Rebinding([named[0][1]]), precision=precision, device="cpu"
    )
    engine.step(batch)
    assert torch.equal(engine.state_dict()["weight"], weight - batch["x"][0])


def test_bf16_evaluates_in_inference_mode():
    batch = make_batch("stack")
    engine = start(make_model("stack"), batch, precision=BF16(native=False), parallel="ddp")
    expected = engine.evaluate(batch)
    with torch.inference_mode():
        assert engine.evaluate(batch) == expected


def test_an_optimizer_that_fails_leaves_emulated_weights_as_they_were():
    weight = torch.randn(8, 8)
    engine = colo.prepare(Dot(weight.clone()), sgd, precision=BF16(native=False), device="cpu")
    engine.optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.step({"x": torch.ones(1, 8, 8)})
    assert torch.equal(engine.state_dict()["weight"], weight)


@pytest.mark.parametrize("precision", MODES)
def test_updates_too_small_for_bf16_add_up(precision):
    def optimizer(named):
        return torch.optim.SGD([weight for _, weight in named], lr=1e-4)

    plain, batch = Dot(torch.ones(2, 2)), {"x": torch.ones(1, 2, 2)}
    engine = colo.prepare(copy.deepcopy(plain), optimizer, precision=precision, device="cpu")
    train_plainly(plain, [batch] * 100, optimizer)
    for _ in range(100):
        engine.step(batch)
    assert torch.equal(engine.state_dict()["weight"], plain.weight) and plain.weight[0, 0].item() == pytest.approx(
        0.99, abs=1e-4
    )


@pytest.mark.parametrize(("precision", "expected"), [("bf16", 4), ("bf16_master", 6)])
def test_measured_weight_storage(precision, expected):
    def live_bytes():
        gc.collect()
        tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter, colo.ColoParameter))
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t.is_cpu}.values())

    batch, before = {"x": torch.ones(1, 1, 1)}, live_bytes()
    model = Dot(torch.randn(256, 256))
    engine = colo.prepare(
        model, lambda named: torch.optim.SGD([w for _, w in named]), precision=precision, device="cpu"
    )
    engine.step(batch)
    assert (live_bytes() - before) / 256**2 == pytest.approx(expected, abs=0.01)


def test_gradients_of_repeated_tokens_add_up_in_fp32():
    class Table(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).sum()

    engine = colo.prepare(Table(4, 4), sgd, precision=BF16(native=True), device="cpu")
    engine.backward({"ids": torch.zeros(1, 513, dtype=torch.long)})
    assert dict(engine.full_gradients())["weight"][0, 0] == 513


def _close_to_fp32(name, settings):
    model, batch = make_model(name), make_batch(name, 6, padded=name == "gpt2")
    plain = copy.deepcopy(model)
    ((loss, _),), gradients = train_plainly(plain, [batch])
    engine = start(model, batch, lambda named: sgd(named, lr=0.0), **settings)
    result = engine.backward(batch)
    error = sum((gradient - gradients[key]).square().sum() for key, gradient in engine.full_gradients()).sqrt()
    # bf16 keeps 8 bits, so a gradient that is right differs by about a percent, and one in fp32 by nothing.
    assert 1e-4 < error / result.grad_norm < 0.03 and result.loss.item() == pytest.approx(loss, rel=3e-3)
    other = plain.state_dict()
    engine.load_state_dict(other)
    engine.update()
    assert all(torch.equal(value, other[key]) for key, value in engine.state_dict().items())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"parallel": "ddp", "precision": BF16(native=False)}),
        ("gpt2", {"parallel": "ddp", "precision": BF16Master(native=True)}),
        ("llama", {"parallel": "fsdp", "precision": BF16Master(native=False), "recompute": True}),
        ("gpt2", {"parallel": "fsdp", "precision": BF16(native=True)}),
        ("gpt2", {"parallel": "zero", "precision": BF16Master(native=False), "offload": "disk", "recompute": True}),
        ("llama", {"parallel": "zero", "precision": BF16(native=True)}),
        ("gpt2", {"parallel": "tp", "precision": BF16(native=False)}),
        exhaustive(
            "llama", {"parallel": "tp", "precision": BF16(native=True), "pipeline": "zero_bubble", "mesh": "2x2"}
        ),
    ],
)
def test_bf16_gradients_are_close_to_fp32_and_loaded_weights_keep_their_low_bits(name, settings):
    settings = {"mesh": "2", **settings}
    run_on_ranks(colo.Mesh.parse(settings["mesh"]).size, _close_to_fp32, name, settings)
