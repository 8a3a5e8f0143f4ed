"""Mixtures of experts under every strategy of their operator, against plain PyTorch."""

import copy

import pytest
import torch
import transformers as hf

import colo
from colo.parallel import Manual
from colo.reparam import LoRA
from tests.grids import exhaustive, pairs
from tests.harness import run_on_ranks
from tests.parallel.test_compile import counted
from tests.parity import assert_matches, close, plan_of, start
from tests.planner import forcing
from tests.reference import VOCABULARY, make_batch, make_model

SIZES = {
    **{"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.1},
    **{"use_cache": False, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2},
}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
FAMILIES = {
    "mixtral": {"num_local_experts": 5, **BALANCED},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 24, "head_dim": 8, "norm_topk_prob": True, **BALANCED},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 24, **LATENT},
        **{"num_key_value_heads": 4, "num_hidden_layers": 3, "first_k_dense_replace": 1},
    },
    "gpt_oss": {"num_local_experts": 6, "head_dim": 8, "sliding_window": 4, **BALANCED},
}


def mixture(family, **changes):
    def build():
        config = hf.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
        return hf.AutoModelForCausalLM.from_config(config)

    model = make_model(build)
    for name, weight in model.named_parameters():
        if name.endswith("proj_bias") or (not weight.any() and weight.ndim > 1):
            weight.data.normal_(std=0.1)
    return model


def batches(padded=False, shapes=((8, 9), (5, 7))):
    return [make_batch("llama", *shape, seed=seed, padded=padded) for seed, shape in enumerate(shapes)]


def experts_strategies(plan):
    return {tuple(names) for name, names in plan["operators"].items() if name.endswith(":experts")}


def _matches(family, settings, changes=None, padded=False):
    engine = assert_matches(mixture(family, **changes or {}), batches(padded), clip_norm=0.2, **settings)
    assert not engine.differences
    return engine.plan.to_dict()


@pytest.mark.parametrize(("family", "mesh"), pairs(FAMILIES, ["1x3", "1x2", "2x2"]))
def test_a_family_matches_with_its_experts_spread_and_its_balancing_loss_on(family, mesh):
    settings = {"mesh": mesh, "parallel": "ep", "evaluate": make_batch("llama", 1, 5)}
    plan = run_on_ranks(colo.Mesh.parse(mesh).size, _matches, family, settings, None, mesh == "1x2")[0]
    assert plan["fallbacks"] == []
    assert {names[-1] for names in experts_strategies(plan)} == {"split experts and dim 0"}
    stored = {each["used"].split(",")[-1] for name, each in plan["parameters"].items() if ".experts." in name}
    assert stored == {"S0"}


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("2x2", {"parallel": "ep", "pipeline": "gpipe", "micro_batches": 1}),
        ("2x2", {"parallel": Manual(axes=["shard", "expert"]), "recompute": True}),
        exhaustive("2x2", {"parallel": Manual(axes=["expert", "tensor"])}),
        exhaustive("2x2", {"parallel": Manual(axes=["expert", "expert"])}),
        exhaustive("2x2", {"parallel": Manual(axes=["context", "expert"])}),
        exhaustive("1x2", {"parallel": "cp"}),
        exhaustive("1x2", {"parallel": "tp"}),
        exhaustive("2", {"parallel": "auto"}),
    ],
    ids=str,
)
def test_experts_combine_with_the_other_ways_to_split(mesh, settings):
    plan = run_on_ranks(colo.Mesh.parse(mesh).size, _matches, "qwen3_moe", {"mesh": mesh, **settings})[0]
    assert plan["fallbacks"] == []
    assert not any(name.startswith("replicate") for names in experts_strategies(plan) for name in names[-1:])


@pytest.mark.parametrize("parallel", ["cp", exhaustive("tp")])
def test_attention_with_sinks_is_one_operator_that_splits(parallel):
    plan = run_on_ranks(2, _matches, "gpt_oss", {"mesh": "2", "parallel": parallel}, None, True)[0]
    assert any(name.endswith(":attention") for name in plan["operators"])
    assert not any("softmax" in name and "attn" in name for name in plan["operators"])


def _under_each_strategy(family, lora):
    """Every pair of strategies on two axes, with the rest of the model as the search starts from."""
    tried = []
    with forcing.one_capture():
        for first, second in ((2, 3), (3, 6), (6, 5), (7, 3), (4, 7), (5, 0), (6, 7)):

            def choose(node, first=first, second=second):
                if getattr(node, "saved", None) is None:
                    return (0, 0)
                if node.op.target == "colo.experts":
                    return first, second
                return node.preferring(node.data_parallel_fit)

            model = mixture(family, num_hidden_layers=1, num_local_experts=8)
            if lora:
                LoRA(rank=2, experts=True).apply(model)
                for name, weight in model.named_parameters():
                    if name.endswith(".b"):
                        weight.data.normal_(std=0.1)
            with forcing.forced(choose):
                tried += experts_strategies(_lora_matches(model, mesh="2x2").plan.to_dict())
    return {name for names in tried for name in names}


def _lora_matches(model, **settings):
    """As `assert_matches`, whose names of weights are not those of a reparameterized model."""
    plain = copy.deepcopy(model)
    engine = start(model, batches()[0], **settings)
    result = engine.backward(batches()[0])
    loss = plain(**batches()[0]).loss
    loss.backward()
    close(result.loss, loss.detach(), "loss")
    expected = {}
    for name, weight in plain.named_parameters():
        expected[name.replace("parametrizations.", "").replace(".0.a", ".a").replace(".0.b", ".b")] = weight.grad
    for name, gradient in engine.full_gradients():
        if gradient is not None or expected.get(name) is not None:
            close(gradient, expected[name], f"gradient of {name}")
    return engine


@pytest.mark.parametrize(
    ("family", "lora"),
    [("gpt_oss", False), exhaustive("mixtral", True), exhaustive("gpt_oss", True), exhaustive("mixtral", False)],
)
def test_every_strategy_of_the_experts_matches(family, lora):
    names = run_on_ranks(4, _under_each_strategy, family, lora)[0]
    assert names >= {"split dim 0", "split experts and dim 0", "split experts and dim 1", "split dim 1"}
    assert names >= {"split experts", "split inner width"}


def _with_lora():
    model = mixture("qwen3_moe")
    LoRA(rank=2, experts=True).apply(model)
    for name, weight in model.named_parameters():
        if name.endswith(".b"):
            weight.data.normal_(std=0.1)
    plan = _lora_matches(model, mesh="2", parallel="ep").plan
    (op, _) = (op for op in plan.program.graph.operators if op.target == "colo.experts")
    return (
        op["up"].kind,
        op["up_first"].shape,
        {str(each) for name, each in plan.layouts.items() if ".experts." in name},
    )


def test_lora_gives_each_expert_its_own_factors_which_stay_with_it():
    assert run_on_ranks(2, _with_lora)[0] == ("weight", (8, 2, 32), {"S0"})


def _with_an_idle_rank():
    model = mixture("gpt_oss")
    for layer in model.model.layers:
        layer.mlp.router.bias.data[2:] = -30  # of six experts on three ranks, only the first rank's are chosen
    engine = assert_matches(model, batches(shapes=((8, 9), (2, 5))), mesh="1x3", parallel="ep")
    return {name: figure.item() for name, figure in engine.backward(batches()[0]).metrics.items()}


def test_ranks_whose_experts_get_no_token_still_take_part_and_the_load_says_so():
    metrics = run_on_ranks(3, _with_an_idle_rank)[0]
    assert metrics["expert_load"] == 3 and metrics["idle_experts"] == pytest.approx(4 / 6) and metrics["aux_loss"] > 0


def _under_micro_batches(settings):
    model, batch = mixture("mixtral"), batches()[0]
    plain = copy.deepcopy(model)
    engine = start(model, batch, micro_batches=2, **settings)
    result = engine.backward(batch)
    halves = [{name: values[rows] for name, values in batch.items()} for rows in (slice(4), slice(4, 8))]
    targets = [(half["labels"][:, 1:] != -100).sum() for half in halves]
    loss = sum(plain(**half).loss * count for half, count in zip(halves, targets, strict=True)) / sum(targets)
    loss.backward()
    close(result.loss, loss.detach(), "loss")
    close(dict(engine.full_gradients()), {name: each.grad for name, each in plain.named_parameters()}, "gradients")
    return engine.differences


def test_under_micro_batches_the_balancing_loss_is_each_ones_over_all_ranks_weighted_by_its_targets():
    (warning,) = run_on_ranks(4, _under_micro_batches, {"mesh": "2x2", "parallel": "ep", "pipeline": "1f1b"})[0]
    assert "differs from one device" in warning


def _from_one_layout_to_another(folder):
    first = start(mixture("mixtral"), batches()[0], mesh="1x3", parallel="ep")
    first.step(batches()[0])
    first.save(folder)
    second = start(mixture("mixtral"), batches()[0], mesh="3", parallel="zero")
    second.load(folder)
    close(second.state_dict(), first.state_dict(), "weights", rtol=0, atol=0)
    ids = batches()[0]["input_ids"][:2, :3]
    assert torch.equal(first.generate(ids, max_new_tokens=4), second.generate(ids, max_new_tokens=4))


def test_a_checkpoint_moves_between_layouts_which_generate_alike(tmp_path):
    run_on_ranks(3, _from_one_layout_to_another, tmp_path)


@pytest.mark.parametrize(
    ("make", "settings", "cause"),
    [
        (lambda: make_model("stack"), {"mesh": 2, "parallel": "ep", "targets": "next_token"}, "no experts to split"),
        (lambda: mixture("mixtral", num_hidden_layers=1), {"mesh": 4, "parallel": "ep"}, "5 experts cannot give each"),
        (None, {"mesh": "2x1", "parallel": "ep"}, "splits the experts over the last axis, which is 1"),
        (None, {"mesh": "2x2", "parallel": Manual(axes=["tensor"])}, "has 1 roles, but there are 2 axes"),
        (None, {"mesh": "2x2", "parallel": Manual(axes=["zero1", "shard"])}, "both zero1 and shard"),
    ],
)
def test_a_role_that_cannot_be_met_is_refused(make, settings, cause):
    with pytest.raises(colo.ColoError, match=cause):
        plan_of(make and make(), batches()[0], **settings)


def test_experts_that_keep_their_own_code_are_priced_and_listed_once(monkeypatch):
    monkeypatch.setattr("colo.planner.capture.experts._activation_of", lambda module: None)
    unsplit = plan_of(mixture("mixtral"), batches()[0], mesh=2, parallel=Manual(axes=["replicate"]))
    assert unsplit.explain().count("grouped_mm") == 1 and "model.layers.[0-1].mlp.experts" in unsplit.explain()
    product = next(op for op in unsplit.program.graph.operators if "grouped_mm" in op.target)
    pricing = colo.planner.Pricing(colo.Mesh((2,)), unsplit.pricing.cluster, unsplit.program.graph.example)
    flops = 2 * (8 * 9 * 2) * 32 * 48
    assert pricing.strategy(product, unsplit.program.strategies[product]).forward_s > flops / pricing.flops_per_s


def _compiled(name, settings):
    with counted() as counter:
        model = mixture("mixtral") if name == "mixtral" else make_model(name)
        assert_matches(model, batches(), mesh="2", compile=True, **settings)
    return counter.calls


@pytest.mark.parametrize(
    ("name", "settings"),
    [exhaustive("mixtral", {"parallel": "ep"}), exhaustive("llama", {"parallel": "cp", "recompute": True})],
)
def test_the_rest_of_a_block_compiles(name, settings):
    assert min(run_on_ranks(2, _compiled, name, settings)) >= 4
