"""What is computed in 16 bits and what in fp32, under native products."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.utils.generic import maybe_autocast

from colo.precision import BF16
from tests.parity import start
from tests.reference import make_batch, make_model, train_plainly

NATIVE = BF16(native=True)


def worst_error(model, batch, **settings):
    """Of any weight's gradient, as a share of its norm. The matrices are first rounded, as bf16 would round them."""
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    _, expected = train_plainly(copy.deepcopy(model), [batch])
    engine = start(model, batch, precision=NATIVE, **settings)
    assert engine.plan.to_dict()["parallel"] == settings["parallel"]
    engine.backward(batch)
    return max((grad - expected[name]).norm() / expected[name].norm() for name, grad in engine.full_gradients())


def long_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=65, **sizes, initializer_range=0.2, use_cache=False))


def test_bf16_gradients_are_close_to_fp32_at_a_real_length():
    assert worst_error(make_model(long_llama), make_batch("llama", 1, 1024), parallel="auto") < 0.03


class Rotary(nn.Module):
    """Its angles reach a thousand radians, where bf16 has steps of 4."""

    def __init__(self, way):
        super().__init__()
        self.way, self.linear = way, nn.Linear(8, 8, bias=False)
        self.register_buffer("rates", torch.rand(1, 8))

    def forward(self, x):
        positions, y = torch.arange(x.shape[1])[:, None].float(), self.linear(x)
        if self.way == "cast":
            angles = y.float().abs() + 1000  # a sum that bf16 would round its first term out of
            return (angles - 1000).square().mean()
        if self.way == "if it is on":
            region = maybe_autocast(x.device.type, enabled=False)
        else:
            region = torch.autocast(x.device.type, enabled=False)
        with region:
            angles = positions @ self.rates
        return (y * angles.cos()).mean()


@pytest.mark.parametrize("parallel", ["auto", "ddp"])
@pytest.mark.parametrize("way", ["always", "if it is on", "cast"])
def test_where_a_model_asks_for_fp32_it_gets_it(way, parallel):
    torch.manual_seed(0)
    assert worst_error(Rotary(way), {"x": torch.randn(2, 1024, 8)}, parallel=parallel) < 0.02


class Seen(TorchDispatchMode):
    """The dtypes of the experts' products, and the shapes of the tensors that are widened to fp32."""

    def __init__(self):
        super().__init__()
        self.experts, self.widened = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_one_experts = function is torch.ops.aten.mm.out and args[1]._base is not None and args[1]._base.ndim == 3
        if "grouped_mm" in str(function) or is_one_experts:
            self.experts |= {args[0].dtype, args[1].dtype}
        copies = function in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)
        if copies and args[-1].dtype is torch.bfloat16 and result.dtype is torch.float32:
            self.widened.add(tuple(result.shape))
        return result


@pytest.mark.parametrize("parallel", ["auto", "ddp"])
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_matrix_is_not_widened_for_a_product_and_experts_multiply_in_bf16(name, parallel):
    model, batch = make_model(name), make_batch(name, 3, 7)
    matrices = {tuple(weight.shape) for weight in model.parameters() if weight.ndim > 1}
    engine = start(model, batch, precision=NATIVE, parallel=parallel)
    engine.evaluate(batch)  # which captures
    with Seen() as seen:
        engine.evaluate(batch)
    assert seen.widened and not seen.widened & matrices
    assert seen.experts == ({torch.bfloat16} if name == "mixtral" else set())


class Transposing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(8, 8) / 3), nn.Parameter(torch.randn(3, 8, 8) / 3)

    def forward(self, x):
        turned, stacked = self.first.T, self.second.transpose(1, 2)
        assert turned.dtype is torch.float32
        with torch.autocast("cpu", enabled=False):
            exact = x @ turned
        y = x @ turned + exact + F.linear(x, self.first) + (turned * self.first).sum(0) + (turned @ self.first)[0]
        return (y[None] @ stacked).square().mean() + torch.lerp(turned, x[:1], 0.5).square().mean()


@pytest.mark.parametrize("parallel", ["auto", "ddp"])
def test_a_transposed_weight_can_be_used_in_any_way(parallel):
    torch.manual_seed(0)
    assert worst_error(Transposing(), {"x": torch.randn(6, 8)}, parallel=parallel) < 0.02


@pytest.mark.parametrize("parallel", ["auto", "ddp"])
def test_experts_gradients_in_bf16_are_close_to_fp32(parallel):
    model = make_model("mixtral")
    for layer in model.model.layers:
        layer.mlp.gate.top_k = 4  # all of them, so that rounding cannot change a token's choice
    assert worst_error(model, make_batch("mixtral"), parallel=parallel) < 0.05
