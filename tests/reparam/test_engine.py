"""Each kind under each layout, against its formula in a plain PyTorch loop."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import colo
from colo.precision import BF16
from colo.reparam import derived_weights
from tests.grids import pairs
from tests.harness import run_on_ranks
from tests.reparam.models import KINDS, tied, token_ids

TARGETS, SEED, STEPS, RATE, CLIP = ["embed", "conv", "up", "down"], 3, 3, 0.2, 0.5


def model_with_a_zero_row():
    model = tied()
    model.blocks[0].up.weight.data[2] = 0
    return model


def batch(step):
    return {"input_ids": token_ids(step, rows=6), "labels": token_ids(step + 100, rows=6)}


def formula(kind, part):
    if kind == "weight_norm":
        return torch._weight_norm(part("direction"), part("magnitude"))
    if kind == "spectral_norm":
        return part("original") / (part("u") @ part("original").flatten(1) @ part("v"))
    return part("base") + 16 / 8 * (part("b") @ part("a")).view_as(part("base"))


def starting_tensors(kind):
    """The oracle's one input from colo: the parts' first values, some of which are random."""
    model = model_with_a_zero_row()
    KINDS[kind](TARGETS).apply(model, seed=SEED)
    state = model.state_dict()
    return {name: tensor for name, tensor in state.items() if "parametrizations" not in name} | {
        f"{name}.{part}": state[path]
        for name, derived in derived_weights(model).items()
        for part, path in derived.parts.items()
    }


@cache
def plain_training(kind):
    model, tensors = tied(), starting_tensors(kind)
    endings = (".a", ".b") if kind == "lora" else (".weight", ".bias", ".magnitude", ".direction", ".original")
    trained = {name: tensor.requires_grad_() for name, tensor in tensors.items() if name.endswith(endings)}
    optimizer = torch.optim.SGD(trained.values(), lr=RATE, momentum=0.5)

    def weights():
        return {
            name: tensors[name] if name in tensors else formula(kind, lambda part, name=name: tensors[f"{name}.{part}"])
            for name, _ in model.named_parameters()
        }

    history = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = torch.func.functional_call(model, weights(), kwargs=batch(step))
        loss.backward()
        history.append([loss.item(), torch.nn.utils.clip_grad_norm_(trained.values(), CLIP).item()])
        optimizer.step()
        for name in [name.removesuffix(".original") for name in tensors if name.endswith(".original")]:
            matrix = tensors[f"{name}.original"].detach().flatten(1)
            tensors[f"{name}.u"] = F.normalize(matrix @ tensors[f"{name}.v"], dim=0)
            tensors[f"{name}.v"] = F.normalize(matrix.T @ tensors[f"{name}.u"], dim=0)
    return {"history": history, "tensors": tensors, "folded": weights(), "trained": set(trained)}


def engine_training(kind, settings):
    engine = colo.prepare(
        model_with_a_zero_row(),
        lambda named: torch.optim.SGD([tensor for _, tensor in named], lr=RATE, momentum=0.5),
        colo.Setup(reparam=KINDS[kind](TARGETS), seed=SEED, clip_norm=CLIP, targets="labels", device="cpu", **settings),
        example_batch=batch(0),
    )
    history = []
    for step in range(STEPS):
        engine.evaluate(batch(50))  # must move no vector and cost no gradient
        history.append([value.item() for value in engine.step(batch(step))[:2]])
    return {
        "history": history,
        "tensors": {name: tensor.clone() for name, tensor in engine.full_tensors()},
        "folded": {name: tensor.clone() for name, tensor in engine.full_tensors(fold=True)},
        "trained": {name for name, _ in engine.optimizer_shards()},
    }


def on_ranks(kind, settings):
    results = run_on_ranks(colo.Mesh.parse(settings["mesh"]).size, engine_training, kind, settings)
    assert set().union(*(result["trained"] for result in results)) == plain_training(kind)["trained"]
    return results


def layouts(*texts):
    """Parametrize a test by ``kind`` and ``settings``."""
    words = {"recompute": {"recompute": True}, "accumulate": {"micro_batches": 2}}
    words["native_bf16"] = {"precision": BF16(native=True)}  # the products that a GPU does
    settings = [{} for _ in texts]
    for each, text in zip(settings, texts, strict=True):
        for word in text.split():
            each |= words.get(word) or dict([word.split("=")])
    ids = [f"{kind}-{text}" for kind in KINDS for text in texts]
    return pytest.mark.parametrize(("kind", "settings"), pairs(KINDS, settings), ids=ids)


@layouts(
    "mesh=1 parallel=ddp",
    "mesh=2 parallel=ddp accumulate",
    "mesh=2 parallel=fsdp accumulate",
    "mesh=2x2 parallel=fsdp recompute",
    "mesh=4 parallel=zero accumulate",
    "mesh=2 parallel=zero recompute",
    "mesh=2 parallel=zero offload=disk",
    "mesh=2 parallel=auto",
    "mesh=2 parallel=tp recompute",
    "mesh=2x2 parallel=zero pipeline=1f1b recompute",
)
def test_training_matches_the_formula_on_one_process(kind, settings):
    expected = plain_training(kind)
    for result in on_ranks(kind, settings):
        for key in ("history", "tensors", "folded"):
            assert_close(result[key], expected[key], rtol=1e-5, atol=2e-5)


@layouts(
    "mesh=2 parallel=ddp precision=bf16",
    "mesh=2 parallel=fsdp precision=bf16 recompute",
    "mesh=2 parallel=zero precision=bf16 recompute",
    "mesh=2 parallel=fsdp native_bf16",
    "mesh=2 parallel=zero native_bf16",
    "mesh=2x2 parallel=tp precision=bf16 pipeline=1f1b",
)
def test_bf16_makes_the_same_updates_to_its_own_precision(kind, settings):
    start, expected = starting_tensors(kind), plain_training(kind)
    for result in on_ranks(kind, settings):
        assert_close(result["history"], expected["history"], rtol=2e-2, atol=0)
        for name, tensor in expected["tensors"].items():
            actual = result["tensors"][name]
            if name in expected["trained"]:
                assert (actual - tensor).norm() <= 0.05 * (tensor - start[name]).norm(), name
            elif kind == "lora":
                # A frozen matrix keeps no remainder, so it comes back rounded to bf16's 8 bits.
                assert_close(actual, start[name], rtol=2**-8, atol=0)
