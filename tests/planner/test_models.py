"""Untouched Hugging Face models under the solver's plans and under random legal ones."""

import copy

import pytest
import torch
import transformers as hf

from tests.grids import exhaustive
from tests.harness import run_on_ranks
from tests.parity import assert_matches, check, start
from tests.planner.forcing import at_random, one_capture
from tests.reference import _DECODER, make_batch, make_model

FULLY_HANDLED = ["gpt2", "llama", "qwen2", "bert", "vit"]


def _under_many_plans(name):
    model = make_model(name)
    batches = [make_batch(name, rows, length, seed=rows, padded=name == "qwen2") for rows, length in ((6, 10), (5, 7))]
    plans = {}
    with one_capture():
        for parallel in ("auto", "tp"):
            engine = assert_matches(copy.deepcopy(model), batches, mesh="2x2", parallel=parallel, clip_norm=0.2)
            plans[parallel] = engine.plan.to_dict()
        for seed in range(2):
            with at_random(seed):
                assert_matches(copy.deepcopy(model), batches, mesh="2x2", clip_norm=0.2)
    return plans


@pytest.mark.parametrize(
    "name", ["llama", "resnet", "awkward", *map(exhaustive, ["gpt2", "bert", "mixtral", "qwen2", "vit", "t5"])]
)
def test_solved_and_random_plans_match_one_process(name):
    plans = run_on_ranks(4, _under_many_plans, name)[0]
    assert plans["auto"]["parallel"] == "auto"
    assert plans["auto"]["predicted_step_s"] <= plans["tp"]["predicted_step_s"] * 1.01
    if name in FULLY_HANDLED:
        assert plans["tp"]["fallbacks"] == []
        assert plans["tp"]["compute_sharded_fraction"] > 0.7
    if name == "gpt2":
        assert "S1(1:1:1)" in plans["tp"]["parameters"]["transformer.h.0.attn.c_attn.weight"]["used"]


@pytest.mark.parametrize("mesh", ["1x3", exhaustive("2x4")])
def test_vocabulary_of_65_and_two_key_value_heads_match(mesh):
    plan = check(
        "llama", mesh, shapes=[(8, 9), (3, 6)], parallel="tp", options={"num_hidden_layers": 1}, evaluate=(1, 5)
    )
    assert plan["compute_sharded_fraction"] > 0.7


def phi3():
    config = hf.Phi3Config(**{**_DECODER, "num_hidden_layers": 1}, pad_token_id=0, sliding_window=6)
    return hf.Phi3ForCausalLM(config)


def _sliding_window():
    batches = [make_batch("llama", 4, length) for length in (5, 9)]
    return assert_matches(make_model(phi3), batches, mesh="2", parallel="tp").plan.to_dict()


def test_unequal_fused_projections_split_and_a_mask_that_stops_being_causal_is_kept():
    plan = run_on_ranks(2, _sliding_window)[0]
    assert plan["parameters"]["model.layers.0.self_attn.qkv_proj.weight"]["used"] == "S0(2:1:1)"


def _dropout(seed):
    model, batch = make_model("gpt2", n_layer=1, resid_pdrop=0.5, attn_pdrop=0.5), make_batch("gpt2", 1)
    batch = {key: value.repeat(4, 1) for key, value in batch.items()}
    results = []
    with one_capture():
        for recompute in (False, True):
            with at_random(seed):
                engine = start(copy.deepcopy(model), batch, mesh="2x2", recompute=recompute)
            losses = [engine.step(batch).loss.item() for _ in range(2)]
            replicas = {name: (shard.boxes, shard.read()) for name, shard in engine.shards().items()}
            results.append((losses, replicas))
    return results


def test_dropout_keeps_replicas_equal_and_survives_recomputation():
    ranks = run_on_ranks(4, _dropout, 1)
    (losses, shards), (recomputed_losses, _) = ranks[0]
    assert losses == pytest.approx(recomputed_losses, rel=1e-6)
    compared = 0
    for (_, others), _ in ranks[1:]:
        for name, (boxes, tensor) in shards.items():
            if others[name][0] == boxes:
                assert torch.equal(others[name][1], tensor), name
                compared += 1
    assert compared
