import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from colo.errors import ColoError
from colo.reparam import LoRA, Reparameterization, SpectralNorm, WeightNorm, advance, derived_weights, remove
from tests.reparam.models import KINDS, disturb, tied, token_ids

LAYERS = {
    "linear": (lambda: nn.Linear(5, 4), (3, 5)),
    "conv": (lambda: nn.Conv2d(2, 4, 3), (3, 2, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose1d(2, 4, 3), (3, 2, 5)),
    "gpt2": (lambda: Conv1D(4, 5), (3, 5)),
}


def layer_and_input(name):
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    return make(), torch.randn(shape)


def parts_of(layer):
    return layer.parametrizations.weight[0]


def sgd_step(layer, x, lr=0.01):
    layer.zero_grad()
    layer(x).sin().sum().backward()
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter -= lr * parameter.grad


@pytest.mark.parametrize("dim", [0, 1, -1, -2, None])
@pytest.mark.parametrize("name", LAYERS)
def test_weight_norm_trains_like_torchs(name, dim):
    ours, x = layer_and_input(name)
    theirs = parametrizations.weight_norm(copy.deepcopy(ours), dim=dim)
    WeightNorm(dim=dim).apply(ours)
    for _ in range(3):
        sgd_step(ours, x)
        sgd_step(theirs, x)
    assert_close(ours.weight, theirs.weight)
    assert_close(parts_of(ours).magnitude.flatten(), theirs.parametrizations.weight.original0.flatten())
    assert_close(parts_of(ours).direction, theirs.parametrizations.weight.original1)


def test_weight_norm_of_a_named_vector_agrees_with_torchs():
    ours, _ = layer_and_input("linear")
    theirs = parametrizations.weight_norm(copy.deepcopy(ours), "bias")
    assert WeightNorm("bias").apply(ours) == ["bias"]
    assert_close(ours.parametrizations.bias[0].magnitude, theirs.parametrizations.bias.original0)


def test_weight_norm_keeps_a_zero_row_zero_and_able_to_learn():
    layer, x = layer_and_input("linear")
    layer.weight.data[1] = 0
    before = layer.weight.detach().clone()
    WeightNorm().apply(layer)
    assert_close(layer.weight, before)
    sgd_step(layer, x)
    assert layer.weight.isfinite().all() and layer.weight[1].abs().min() > 0


def test_weight_norm_has_no_nan_where_a_direction_has_become_zero():
    layer, x = layer_and_input("linear")
    WeightNorm().apply(layer)
    parts_of(layer).direction.data[1] = 0
    layer(x).sum().backward()
    assert not layer.weight[1].any()
    assert all(parameter.grad.abs().max() < 100 for parameter in layer.parameters())


@pytest.mark.parametrize("name", LAYERS)
def test_spectral_norm_trains_like_torchs_from_the_same_vectors(name):
    ours, x = layer_and_input(name)
    theirs = parametrizations.spectral_norm(copy.deepcopy(ours), n_power_iterations=2)
    SpectralNorm(iterations=2).apply(ours)
    theirs.parametrizations.weight[0]._v.copy_(parts_of(ours).v)
    for _ in range(3):
        advance(ours)  # torch advances inside each training forward
        sgd_step(ours, x, lr=0.002)
        sgd_step(theirs, x, lr=0.002)
    assert_close(ours.weight, theirs.eval().weight)


def test_spectral_norm_starts_with_a_largest_singular_value_of_one():
    layer, _ = layer_and_input("linear")
    SpectralNorm().apply(layer)
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=1e-3)


def test_spectral_norm_survives_a_zero_weight():
    layer, x = layer_and_input("linear")
    layer.weight.data.zero_()
    SpectralNorm(iterations=30).apply(layer)
    assert not layer.weight.any()
    sgd_step(layer, x)
    advance(layer)
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("name", LAYERS)
def test_lora_starts_as_the_base_and_adds_an_update_of_its_rank(name):
    layer, _ = layer_and_input(name)
    before = layer.weight.detach().clone()
    LoRA("weight", rank=2).apply(layer)
    assert torch.equal(layer.weight, before)
    assert torch.linalg.matrix_rank((disturb(layer).weight - before).flatten(1), atol=1e-5) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_do_not_depend_on_evaluation_recomputation_or_gpipes_order(kind):
    plain = tied()
    KINDS[kind](["embed", "blocks"]).apply(plain)
    awkward = copy.deepcopy(disturb(plain))
    batches = [token_ids(0), token_ids(1)]
    for ids in batches:
        plain(ids, ids).backward()
    with torch.no_grad():
        awkward(batches[0])
    for loss in [checkpoint(awkward, ids, ids, use_reentrant=False) for ids in batches]:
        loss.backward()
    assert_close([p.grad for p in awkward.parameters()], [p.grad for p in plain.parameters()], rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_bf16_weight_is_the_fp32_result_rounded_once(kind):
    torch.manual_seed(0)
    layer = nn.Linear(1024, 4)
    KINDS[kind]().apply(layer)
    derived = derived_weights(disturb(layer))["weight"]
    parts = {part: layer.state_dict()[path] for part, path in derived.parts.items()}
    narrow = parts[derived.main].bfloat16()
    expected = derived.compute(parts | {derived.main: narrow.float()}).bfloat16()
    assert_close(derived.compute(parts | {derived.main: narrow}), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LoRA(rank=0), "rank is 0"),
        (lambda: LoRA(alpha=0), "alpha is 0"),
        (lambda: LoRA([]), "empty list"),
        (lambda: WeightNorm(3), "targets is 3"),
        (lambda: WeightNorm(dim="rows"), "dim is 'rows'"),
        (lambda: SpectralNorm(iterations=0), "iterations is 0"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ColoError, match=message):
        make()


class Gated(Reparameterization):
    def make(self, weight, generator):
        return {"value": 2 * weight, "gate": torch.zeros_like(weight)}

    def compute(self, parts):
        return parts["value"] * parts["gate"].sigmoid()


def test_a_kind_of_ones_own_needs_only_make_and_compute():
    model = tied()
    before = model(token_ids())
    Gated().apply(model)
    assert_close(model(token_ids()), before)
    parts = parts_of(disturb(model).blocks[0].up)
    remove(model)
    assert_close(model.blocks[0].up.weight, parts.value / (1 + (-parts.gate).exp()))
