"""A PEFT adapter as `model.name`. PEFT on one process is the oracle."""

import json
import pickle
import shutil
from functools import partial

import pytest
import torch

from colo.data.tokenizer import Bytes
from colo.errors import ColoError
from colo.models import HuggingFace, hub
from colo.tasks import TextClassification
from colo.tensor import ShardingSpec
from tests.models.helpers import AUTO, family, scrambled
from tests.models.test_shares import MESH, become, bytes_read, layouts, needs_counters

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = torch.randint(4, 250, (2, 7), generator=torch.Generator().manual_seed(0))


def save_adapter(folder, name, task=None, tokens=None, **settings):
    """Saves a base model and an adapter in which every trainable tensor has moved. Returns PEFT's model too."""
    own_task, base = family(name)
    task = task or own_task
    scrambled(base).save_pretrained(folder / "base")
    model = AUTO[task.name].from_pretrained(folder / "base")
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "lora_alpha": 6, **settings}))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) / 10)
    adapted.save_pretrained(folder / "adapter")
    return task, adapted.eval()


def start_from(name, task):
    """colo's model with its starting weights, as a rank builds it."""
    source = HuggingFace(str(name))
    source.build(task, None, 0)
    built = pickle.loads(pickle.dumps(source)).build(task, None, 0)
    for key, weight in built.module.named_parameters():
        torch.utils.swap_tensors(weight, torch.nn.Parameter(built.weights(key)))
    return built.module.eval()


def assert_same_logits(model, oracle, name="llama"):
    inputs = {"input_ids": IDS}
    if name == "t5":
        inputs["decoder_input_ids"] = IDS
    if name == "resnet":
        inputs = {"pixel_values": torch.rand(2, 3, 16, 16)}
    torch.testing.assert_close(model(**inputs).logits, oracle(**inputs).logits, rtol=1e-5, atol=2e-5)


CASES = {
    "all linear": ("llama", {"target_modules": "all-linear"}),
    "patterns": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"1.self_attn.v_proj": 1}},
    ),
    "one end of a tie": ("llama", {"target_modules": ["lm_head"]}),
    "a tied embedding": ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
    "a copied head": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "a tie that is kept": ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "an adapted tie": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "more tokens": ("llama", {"tokens": 270}),
    "fewer tokens": ("qwen2", {"tokens": 255, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "dora": ("qwen2", {"use_dora": True, "target_modules": ["embed_tokens", "k_proj", "up_proj"]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all", "use_dora": True}),
    "classifier": (
        "bert",
        {"task": TextClassification(), "target_modules": ["query"], "modules_to_save": ["classifier", "pooler"]},
    ),
    "seq2seq": ("t5", {"target_modules": ["q", "wo"]}),
    "convolution": ("resnet", {"target_modules": ["convolution"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_model_starts_as_peft_runs_the_adapter(tmp_path, case):
    name, settings = CASES[case]
    task, oracle = save_adapter(tmp_path, name, **settings)
    model = start_from(tmp_path / "adapter", task)
    assert_same_logits(model, oracle, name)
    if name == "llama":
        stays_tied = case not in ("one end of a tie", "a tied embedding", "a copied head")
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == stays_tied


@needs_counters
def test_a_rank_reads_only_its_share_of_the_base_and_gets_the_whole_weights_bits(tmp_path, monkeypatch):
    task, oracle = save_adapter(tmp_path, "gpt2", r=1, target_modules=["c_fc"])
    weights = HuggingFace(str(tmp_path / "adapter")).build(task, None, 0).weights
    name = "transformer.h.1.mlp.c_fc.weight"
    whole = weights(name)
    torch.testing.assert_close(whole, oracle.merge_and_unload().get_parameter(name), rtol=0, atol=1e-7)
    become(monkeypatch, 5)
    for layout in layouts(whole):
        where = ShardingSpec(MESH, layout)
        share, count = bytes_read(partial(weights.read_share, name, where))
        assert torch.equal(share, where.shard(whole))
        assert count < share.nbytes + 3 * 4 * sum(whole.shape) + 200  # and the factors, for each of up to 3 boxes


def test_an_adapter_and_its_base_come_from_the_hub_with_the_nearest_tokenizer(tmp_path, monkeypatch):
    task, oracle = save_adapter(tmp_path, "llama")
    edit_config(tmp_path / "adapter", base_model_name_or_path="someone/base")
    shutil.copy(tmp_path / "base" / "config.json", tmp_path / "adapter")  # as some trainers leave it
    Bytes().as_transformers().save_pretrained(tmp_path / "base")

    def download(name, patterns, revision, progress=False):
        snapshot = tmp_path / "cache" / name
        snapshot.mkdir(parents=True, exist_ok=True)
        for pattern in patterns:
            for path in (tmp_path / name.removeprefix("someone/")).glob(pattern):
                shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr(hub, "download", download)
    source = HuggingFace("someone/adapter")
    assert source.tokenizer_source == str(tmp_path / "cache/someone/base")
    assert not list((tmp_path / "cache").glob("*/base/*.safetensors"))
    weights = source._build(source._load_config(), task, None, 0, with_files=True).weights
    for name, expected in oracle.merge_and_unload().named_parameters():
        torch.testing.assert_close(weights(name), expected, rtol=0, atol=1e-7)
    Bytes().as_transformers().save_pretrained(tmp_path / "adapter")
    assert HuggingFace("someone/adapter").tokenizer_source == str(tmp_path / "cache/someone/adapter")


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_what_cannot_be_merged_is_refused_by_name(tmp_path):
    task, _ = save_adapter(tmp_path, "llama")
    family("llama", num_hidden_layers=1)[1].save_pretrained(tmp_path / "shallow")
    family("llama", hidden_size=16)[1].save_pretrained(tmp_path / "narrow")
    original = (tmp_path / "adapter" / "adapter_config.json").read_text()
    refusals = [
        ({"peft_type": "PREFIX_TUNING"}, "peft_type=PREFIX_TUNING"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5], "lora_bias": True}, "alora_invocation_tokens, lora_bias"),
        ({"a_later_feature": True}, "a_later_feature"),
        ({"use_dora": True}, "magnitude_vector"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/gone"}, "/gone is no folder.*base_model_name_or_path"),
        ({"base_model_name_or_path": str(tmp_path / "adapter")}, "an adapter too"),
        ({"base_model_name_or_path": str(tmp_path / "shallow")}, "layers.1.*does not have"),
        ({"base_model_name_or_path": str(tmp_path / "narrow")}, r"whose weight is \[16, 16\]"),
    ]
    for changes, message in refusals:
        (tmp_path / "adapter" / "adapter_config.json").write_text(original)
        edit_config(tmp_path / "adapter", **changes)
        with pytest.raises(ColoError, match=message):
            HuggingFace(str(tmp_path / "adapter")).build(task, None, 0)


def test_a_resumed_run_notices_that_its_adapter_has_another_scale(tmp_path):
    task, _ = save_adapter(tmp_path, "llama")
    before = HuggingFace(str(tmp_path / "adapter")).build(task, None, 0).fingerprint()
    edit_config(tmp_path / "adapter", lora_alpha=7)
    assert HuggingFace(str(tmp_path / "adapter")).build(task, None, 0).fingerprint()["adapter"] != before["adapter"]
