import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from colo.errors import ColoError
from colo.models import HuggingFace
from colo.models.skeleton import Blueprint, Initializer
from colo.tasks import CausalLM, MaskedLM, TextClassification
from tests.data.helpers import load, write_jsonl
from tests.models.helpers import AUTO, FAMILIES, assert_starts_as, export, family, scrambled


def build(folder, task, corpus=None, seed=0, **options):
    return HuggingFace(str(folder), **options).build(task, corpus, seed)


@pytest.mark.parametrize("name", FAMILIES)
def test_sharded_weights_and_their_export_equal_from_pretrained(tmp_path, name):
    task, model = family(name)
    scrambled(model).save_pretrained(tmp_path / "model", max_shard_size="20KB")
    reference = AUTO[task.name].from_pretrained(tmp_path / "model")
    built = build(tmp_path / "model", task)
    assert all(weight.is_meta for weight in built.module.parameters()) and built.module.training
    assert built.module.config._attn_implementation == ("eager" if name == "resnet" else "sdpa")
    assert_starts_as(built, reference)
    assert not [notice for notice in built.notices() if "checkpoint" in notice]
    reloaded, report = AUTO[task.name].from_pretrained(export(built, tmp_path / "export"), output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(reloaded.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_an_old_bin_file_in_half_precision_equals_from_pretrained(tmp_path):
    task, model = family("bert")
    model.config.save_pretrained(tmp_path)
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    state = scrambled(model).half().state_dict()
    for new, former in old.items():
        state = {name.replace(new, former): tensor for name, tensor in state.items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert_starts_as(build(tmp_path, task), AUTO[task.name].from_pretrained(tmp_path, dtype=torch.float32))


def test_a_checkpoint_of_the_base_model_gains_the_prefix(tmp_path):
    task, model = family("gpt2")
    scrambled(model).bfloat16().transformer.save_pretrained(tmp_path)
    assert_starts_as(build(tmp_path, task), AUTO[task.name].from_pretrained(tmp_path, dtype=torch.float32))


@pytest.mark.parametrize("stored", ["head only", "both alike", "both different"])
def test_a_tie_follows_the_checkpoint_as_from_pretrained_does(tmp_path, stored):
    task, model = family("llama")
    model.config.save_pretrained(tmp_path)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if stored == "head only":
        del state["model.embed_tokens.weight"]
    state["lm_head.weight"] += stored == "both different"
    save_file(state, tmp_path / "model.safetensors")
    built = build(tmp_path, task)
    assert_starts_as(built, AUTO[task.name].from_pretrained(tmp_path))
    assert (built.module.lm_head.weight is built.module.model.embed_tokens.weight) == (stored != "both different")


def test_a_missing_weight_is_initialised_and_reported(tmp_path):
    task, model = family("llama")
    model.save_pretrained(tmp_path)
    state, lost = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    state["stray.weight"] = state.pop(lost)
    save_file(state, tmp_path / "model.safetensors")
    built = build(tmp_path, task)
    missing, unused = built.notices()
    assert f"newly initialised: {lost}." in missing and "stray.weight" in unused
    assert built.weights(lost).std() == pytest.approx(0.02, rel=0.1)


def test_a_head_for_other_classes_is_made_anew_and_the_body_is_kept(tmp_path):
    _, masked = family("bert")
    model = scrambled(transformers.BertForSequenceClassification(masked.config))
    model.save_pretrained(tmp_path / "model")
    rows = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "label": name} for name in ("ant", "bee", "cat")])
    corpus = load(rows, TextClassification(), HuggingFace(str(tmp_path / "model")))
    built = build(tmp_path / "model", TextClassification(), corpus)
    assert built.notices() == ["Made anew for 3 classes: classifier.bias, classifier.weight."]
    assert built.weights("classifier.bias").tolist() == [0, 0, 0]
    assert torch.equal(built.weights("bert.pooler.dense.weight"), model.bert.pooler.dense.weight)


@pytest.mark.parametrize("name", FAMILIES)
def test_initial_weights_follow_the_models_own_rules(tmp_path, name):
    task, reference = family(name)
    reference.config.save_pretrained(tmp_path)
    built = build(tmp_path, task)
    for key, expected in reference.named_parameters():
        value = built.weights(key)
        assert torch.equal(value == 0, expected == 0), key
        if expected.std() == 0:
            assert torch.equal(value, expected), key
        elif expected.numel() >= 256:
            assert value.std() == pytest.approx(expected.std().item(), rel=0.2), key


def test_initial_weights_depend_on_seed_and_name_alone(tmp_path):
    task, model = family("gpt2")
    model.config.save_pretrained(tmp_path)
    names = [name for name, weight in model.named_parameters() if weight.ndim == 2]
    state = torch.get_rng_state()
    first, second = build(tmp_path, task), build(tmp_path, task)
    forwards = {name: first.weights(name) for name in names}
    second.module.transformer = None
    torch.testing.assert_close({name: second.weights(name) for name in reversed(names)}, forwards, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert len({float(value[0, 0]) for value in forwards.values()}) == len(names)
    assert torch.equal(first.weights("lm_head.weight"), forwards["transformer.wte.weight"])
    assert not torch.equal(build(tmp_path, task, seed=1).weights(names[0]), forwards[names[0]])


def test_a_weight_that_no_rule_covers_keeps_its_constructors_value():
    class Scaled(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.linear = torch.nn.Linear(2, 2)
            self.scale = torch.nn.Parameter(torch.full((3,), 0.25))
            self.post_init()

        @classmethod
        def from_config(cls, config, **options):
            return cls(config)

    initial = Initializer(Blueprint(Scaled, transformers.PreTrainedConfig(), False, 0))
    assert initial("scale").tolist() == [0.25] * 3


def test_a_model_of_hundreds_of_gigabytes_builds_and_gives_one_weight(tmp_path):
    transformers.LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, num_key_value_heads=1
    ).save_pretrained(tmp_path)
    built = build(tmp_path, CausalLM())
    assert built.fingerprint()["parameters"] > 6e10
    assert not built.module.model.rotary_emb.inv_freq.is_meta
    assert built.weights("model.layers.79.self_attn.k_proj.weight").shape == (128, 8192)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_reading_weights_leaves_no_page_of_the_file_mapped(tmp_path, file):
    task, model = family("qwen2")
    model.config.save_pretrained(tmp_path)
    (save_file if file.endswith("safetensors") else torch.save)(model.state_dict(), tmp_path / file)
    built = build(tmp_path, task)
    held = [built.weights(name) for name, _ in model.named_parameters()]
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert torch.equal(held[0], model.model.embed_tokens.weight)


def test_a_checkpoint_that_cannot_be_used_is_refused_by_name(tmp_path):
    task, model = family("llama")
    model.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    with pytest.raises(ColoError, match=r"\[32, 48\] in the checkpoint.*\[32, 64\]"):
        build(tmp_path, task, config={"intermediate_size": 64})
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(ColoError, match=r"model\.safetensors is missing or damaged"):
        build(tmp_path, task)
    file.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ColoError, match="git lfs pull"):
        build(tmp_path, task)
    save_file({"other.weight": torch.ones(1)}, file)
    with pytest.raises(ColoError, match=r"No weight.*other\.weight"):
        build(tmp_path, task)
    file.rename(tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(ColoError, match="no index of shards"):
        build(tmp_path, task)
    assert build(tmp_path, task, pretrained=False).weights("model.norm.weight").eq(1).all()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "gone.safetensors"}}))
    with pytest.raises(ColoError, match=r"gone\.safetensors is missing"):
        build(tmp_path, task)


def test_the_fingerprint_tells_models_apart_and_ignores_their_folder(tmp_path):
    _, model = family("bert")
    model.save_pretrained(tmp_path / "a")
    model.save_pretrained(tmp_path / "b")
    scrambled(model).save_pretrained(tmp_path / "c")
    a, b, c = (build(tmp_path / name, MaskedLM()).fingerprint() for name in "abc")
    assert a == b != c
    assert a != build(tmp_path / "a", MaskedLM(), config={"hidden_act": "relu"}).fingerprint()
