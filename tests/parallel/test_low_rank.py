"""LoRA layers that a rank runs as one node, against the summed weights in plain PyTorch."""

import contextlib
import copy
from unittest import mock

import pytest

import colo
from colo.parallel import Manual
from colo.parallel.weights import low_rank
from colo.precision import BF16
from colo.reparam import LoRA
from tests.gpu.stand_in import run_on_gpus
from tests.gpu.test_training import _relative_error, sgd
from tests.grids import exhaustive
from tests.harness import run_on_ranks
from tests.parity import close, start
from tests.reference import make_batch, make_model


def adapted_model():
    """Its query, key and value have biases. The key is not adapted, so a plain layer lies amid the chain."""
    model = make_model("qwen2")
    LoRA(["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"], rank=2, alpha=3).apply(model)
    for name, weight in model.named_parameters():
        if name.endswith(".b"):
            weight.data.normal_(std=0.1)
        if name.endswith("q_proj.bias"):
            weight.requires_grad_(True)
        if ("o_proj" in name and name.endswith(".a")) or ("up_proj" in name and name.endswith(".b")):
            weight.requires_grad_(False)
    return model


def gradients_match(settings, hooked=False):
    """Returns how many layers ran as one node."""
    model, batch = adapted_model(), make_batch("qwen2", padded=True)
    plain = copy.deepcopy(model)
    plain(**batch).loss.backward()
    expected = {}
    for name, weight in plain.named_parameters():
        if weight.requires_grad:
            expected[name.replace("parametrizations.", "").replace(".0.a", ".a").replace(".0.b", ".b")] = weight.grad

    engine = start(model, batch, sgd, **settings)
    with (
        mock.patch.object(low_rank, "adapted_linear", wraps=low_rank.adapted_linear) as fused,
        colo.use_hooks(colo.OpHook()) if hooked else contextlib.nullcontext(),
    ):
        engine.backward(batch)
    found = {name: gradient for name, gradient in engine.full_gradients() if gradient is not None}
    if "precision" in settings:
        assert found.keys() == expected.keys()
        assert all(1e-4 < _relative_error(found, {name: each}) < 0.05 for name, each in expected.items())
    else:
        close(found, expected, "gradients")
    return fused.call_count


@pytest.mark.parametrize(
    ("settings", "calls"),
    [
        ({"mesh": "2", "parallel": Manual(axes=["shard"]), "recompute": True}, 24),
        ({"mesh": "2", "parallel": Manual(axes=["replicate"]), "precision": BF16(native=True)}, 12),
        exhaustive({"mesh": "2", "parallel": "cp"}, 12),
        exhaustive({"mesh": "2", "pipeline": "1f1b", "micro_batches": 2}, 12),
    ],
    ids=str,
)
def test_the_gradients_are_those_of_the_summed_weights(settings, calls):
    assert run_on_ranks(2, gradients_match, settings) == [calls] * 2


def test_with_the_matrices_split_they_are_too():
    run_on_ranks(2, gradients_match, {"mesh": "2", "parallel": "tp"})


def test_under_an_op_hook_the_layers_are_spelt_out():
    assert gradients_match({}, hooked=True) == 0


@pytest.mark.exhaustive
def test_a_gpu_gets_them_in_16_bits():
    assert run_on_gpus(1, gradients_match, {"device": "cuda", "precision": "bf16"}, noise=0.25) == [12]
