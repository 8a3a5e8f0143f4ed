import copy

import pytest
import torch
import transformers
from peft import PeftModel
from torch import nn
from torch.testing import assert_close

from colo.errors import ColoError
from colo.reparam import LoRA, remove
from tests.reparam.models import VOCAB, Block, disturb, tied, token_ids

SIZES = {"vocab_size": VOCAB, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = {"bos_token_id": 0, "eos_token_id": 0}


def llama():
    config = transformers.LlamaConfig(**SIZES, intermediate_size=12, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config), token_ids()


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **IDS)), token_ids()


def bert():
    config = transformers.BertConfig(**SIZES, intermediate_size=12)
    return transformers.BertForSequenceClassification(config), token_ids()


def resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    return transformers.ResNetForImageClassification(config), torch.randn(2, 3, 16, 16)


def convolutions():
    strided = nn.Conv2d(2, 4, (3, 2), stride=2, padding=1, dilation=2, padding_mode="circular")
    return nn.Sequential(strided, nn.Conv2d(4, 4, 3, groups=2)), torch.randn(2, 2, 9, 9)


def repeated_names():
    return nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), Block())), torch.randn(2, 5, 8)


def logits(model, x):
    output = model.eval()(x)
    return getattr(output, "logits", output)


@pytest.mark.filterwarnings("ignore:.*(tie|fan_in_fan_out)", "error:.*missing adapter keys")
@pytest.mark.parametrize(
    ("build", "loras"),
    [
        (llama, [LoRA()]),
        (llama, [LoRA(["embed_tokens", "q_proj"], rank=3, alpha=5)]),
        (llama, [LoRA("q_proj", heads="lm_head")]),
        (gpt2, [LoRA()]),
        (gpt2, [LoRA(["lm_head", "wpe", "c_attn"])]),
        (bert, [LoRA()]),
        (bert, [LoRA("dense")]),
        (resnet, [LoRA()]),
        (convolutions, [LoRA(rank=2)]),
        (repeated_names, [LoRA("0")]),
        (repeated_names, [LoRA("0", rank=2, alpha=3), LoRA(rank=4)]),
    ],
)
def test_the_adapter_under_peft_and_the_folded_model_give_the_same_logits(build, loras, tmp_path):
    torch.manual_seed(0)
    model, x = build()
    base = copy.deepcopy(model)
    for lora in loras:
        lora.apply(model)
    disturb(model)(x)  # in training mode, to move batch norm's statistics
    expected = logits(model, x)
    assert (expected - logits(base, x)).abs().max() > 0.01
    assert LoRA.save_adapter(tmp_path, model)
    assert_close(logits(PeftModel.from_pretrained(base, tmp_path), x), expected)
    remove(model)
    assert_close(logits(model, x), expected)


def test_a_new_classification_head_trains_in_full_and_joins_the_adapter():
    model, _ = bert()
    LoRA("query").apply(model)
    query = "bert.encoder.layer.0.attention.self.query.weight"
    heads = {f"{module}.{name}" for module in ("classifier", "bert.pooler.dense") for name in ("weight", "bias")}
    assert LoRA.adapter_names(model) == {f"{query}.a", f"{query}.b"} | heads
    with pytest.raises(ColoError, match="lacks 6 tensors"):
        LoRA.save_adapter("unused", model, {})


def test_no_adapter_is_written_where_peft_would_give_other_logits(tmp_path, caplog):
    attention = nn.TransformerEncoderLayer(8, 2, 8)
    assert LoRA().apply(copy.deepcopy(attention)) == ["linear1.weight", "linear2.weight"]
    LoRA("out_proj").apply(attention)
    assert not LoRA.save_adapter(tmp_path, attention)
    assert "self_attn.out_proj.weight" in caplog.text

    model = tied()
    LoRA().apply(model)
    model.blocks[0].up.bias.requires_grad_(True)
    assert not LoRA.save_adapter(tmp_path, model)
    assert not list(tmp_path.iterdir())
