import json
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from colo.errors import ColoError
from colo.models import Custom, HuggingFace, Tiny
from colo.tasks import CausalLM, ImageClassification, MaskedLM, Seq2Seq, TextClassification
from tests.data.helpers import WORDS, epoch, load, save_tokenizer, write_jsonl
from tests.models.helpers import AUTO, export, family
from tests.tasks.test_classification import picture

SMALL = Tiny(hidden_size=16, layers=1, heads=2)
TASKS = [CausalLM(), MaskedLM(), Seq2Seq(), TextClassification(), ImageClassification()]


def rows_for(task, folder):
    if task.name == "image_classification":
        for seed, name in enumerate(["ant/a", "bee/a", "bee/b"]):
            picture(folder / f"images/{name}.png", seed)
        return folder / "images"
    texts = zip(["a fox", "the lazy dog", "it"], ["ant", "bee", "bee"], strict=True)
    return write_jsonl(folder / "a.jsonl", [{"text": a, "prompt": a, "completion": a, "label": b} for a, b in texts])


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_a_batchs_loss_is_the_mean_of_its_rows_weighted_by_their_targets(tmp_path, task):
    corpus = pickle.loads(
        pickle.dumps(load(rows_for(task, tmp_path), task, SMALL, seq_len=20 - 14 * (task == TASKS[1])))
    )
    model = AUTO[task.name].from_pretrained(export(SMALL.build(task, corpus, 0), tmp_path / "export"))
    alone = [corpus.train_batch(row, 1) for row in range(corpus.train_rows)]
    counts = task.count_targets(epoch(corpus))
    expected = sum(model(**batch).loss * count for batch, count in zip(alone, counts, strict=True)) / counts.sum()
    torch.testing.assert_close(model(**epoch(corpus)).loss, expected, rtol=1e-6, atol=1e-6)
    if task.classifies:
        assert model.config.id2label == {0: "ant", 1: "bee"}


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2"])
@pytest.mark.parametrize("tokenizer", ["bytes", "chars"])
def test_the_exported_tokenizer_gives_the_ids_that_were_trained_on(tmp_path, name, tokenizer):
    family(name)[1].config.save_pretrained(tmp_path / "model")
    source, text = HuggingFace(str(tmp_path / "model")), "Café , naïve 🙂\n  x\n"
    path = write_jsonl(tmp_path / "a.jsonl", [text])
    corpus = load(path, model=source, tokenizer=tokenizer)
    source.build(CausalLM(), corpus, 0).save_assets(tmp_path / "export")
    # AutoTokenizer insists on Qwen2's own rules for a Qwen2 model, whatever the files say.
    loader = transformers.PreTrainedTokenizerFast if name == "qwen2" else transformers.AutoTokenizer
    saved = loader.from_pretrained(tmp_path / "export")
    ids = epoch(corpus)["input_ids"][0].tolist()
    assert saved(text).input_ids == ids[: -1 if tokenizer == "bytes" else None]
    assert saved.decode(ids, skip_special_tokens=True) == text
    assert epoch(load(path, model=HuggingFace(str(tmp_path / "export"))))["input_ids"][0].tolist() == ids


def test_the_exported_chat_template_writes_what_was_trained_on(tmp_path):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}] * 2
    corpus = load(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}]))
    SMALL.build(CausalLM(), corpus, 0).save_assets(tmp_path / "export")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert [saved.apply_chat_template(chat)["input_ids"]] == epoch(corpus)["input_ids"].tolist()


def test_the_exported_image_processor_gives_what_was_trained_on(tmp_path):
    corpus = load(rows_for(ImageClassification(), tmp_path), ImageClassification())
    SMALL.build(ImageClassification(), corpus, 0).save_assets(tmp_path / "export")
    saved = transformers.AutoImageProcessor.from_pretrained(tmp_path / "export", backend="pil")
    pixels = saved(Image.open(tmp_path / "images/ant/a.png"), return_tensors="pt").pixel_values
    torch.testing.assert_close(corpus.train_batch(0, 1)["pixel_values"], pixels)


def test_tinys_vocabulary_follows_the_tokenizer_or_the_ids(tmp_path):
    def rows(path, **settings):
        return len(SMALL.build(CausalLM(), load(path, **settings), 0).weights("lm_head.weight"))

    text = write_jsonl(tmp_path / "a.jsonl", [WORDS])
    save_tokenizer(tmp_path / "tokenizer", 280)
    assert rows(text) == 256
    assert rows(text, tokenizer="chars") == len(set(WORDS))
    assert rows(text, tokenizer=str(tmp_path / "tokenizer")) == 280
    assert rows(write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [1, 999]}])) == 1000


def test_an_untied_t5_is_refused_since_it_would_be_tied():
    with pytest.raises(ColoError, match=r"model\.tie_embeddings"):
        Tiny(tie_embeddings=False).build(Seq2Seq(), None, 0)


def test_the_sample_continues_a_row_and_depends_on_the_seed(tmp_path):
    corpus = load(write_jsonl(tmp_path / "a.jsonl", [WORDS]), tokenizer="chars", seq_len=32)
    built = SMALL.build(CausalLM(), corpus, 0)
    first, again, other = (built.sample(export(built, tmp_path / "export"), seed) for seed in (0, 0, 1))
    assert first == again != other
    assert first.startswith(WORDS[:16]) and len(first) == 32
    ids = load(write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [1, 2]}]))
    assert SMALL.build(CausalLM(), ids, 0).sample(tmp_path / "export", 0) is None


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_flops_agree_with_torchs_count(tmp_path, name):
    task, model = family(name, attn_implementation="eager")
    model.config.save_pretrained(tmp_path / "model")
    source = HuggingFace(str(tmp_path / "model"))
    corpus = load(rows_for(task, tmp_path) if name == "resnet" else None, task, source, seq_len=64)
    batch = corpus.train_batch(0, 2)
    with FlopCounterMode(display=False) as counter:
        model(**batch)
    estimate = source.build(task, corpus, 0).flops_per_token(corpus.seq_len) * corpus.count_tokens(batch)
    assert estimate == pytest.approx(3 * counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize("is_on", [False, True])
def test_a_balancing_loss_that_is_off_is_announced(tmp_path, is_on):
    task, model = family("mixtral")
    model.config.save_pretrained(tmp_path)
    notices = HuggingFace(str(tmp_path), config={"output_router_logits": is_on}).build(task, None, 0).notices()
    assert ["nothing balances the experts" in notice for notice in notices] == ([] if is_on else [True])


@pytest.mark.parametrize(
    "name, task, cure",
    [("bert", CausalLM(), "masked_lm"), ("t5", CausalLM(), "seq2seq"), ("llama", MaskedLM(), "causal_lm")],
)
def test_a_task_that_the_model_cannot_do_is_refused(tmp_path, name, task, cure):
    family(name)[1].config.save_pretrained(tmp_path)
    with pytest.raises(ColoError, match=f"Use task={cure}"):
        HuggingFace(str(tmp_path)).build(task, None, 0)


def test_rows_longer_than_the_models_positions_are_refused(tmp_path):
    family("gpt2")[1].config.save_pretrained(tmp_path)
    assert load(None, model=HuggingFace(str(tmp_path))).seq_len == 64
    with pytest.raises(ColoError, match="65 is more than the model's 64"):
        load(None, model=HuggingFace(str(tmp_path)), seq_len=65)


def test_a_misspelt_config_key_or_folder_is_refused(tmp_path):
    family("llama")[1].config.save_pretrained(tmp_path)
    with pytest.raises(ColoError, match="Did you mean attention_dropout"):
        HuggingFace(str(tmp_path), config={"atention_dropout": 0.1}).limits()
    with pytest.raises(ColoError, match="is no folder"):
        HuggingFace(str(tmp_path / "absent")).limits()


def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = family("llama")[1].config.to_dict() | {"model_type": "own", "auto_map": classes}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    with pytest.raises(ColoError, match=r"model\.trust_remote_code=true"):
        HuggingFace(str(tmp_path / "model")).build(CausalLM(), None, 0)
    assert not (tmp_path / "ran").exists()
    built = HuggingFace(str(tmp_path / "model"), trust_remote_code=True).build(CausalLM(), None, 0)
    reloaded = AUTO["causal_lm"].from_pretrained(export(built, tmp_path / "export"), trust_remote_code=True)
    assert type(reloaded).__name__ == "OwnModel"


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, 256)
        self.shift = nn.Parameter(torch.tensor([random.random(), np.random.rand()]))

    def forward(self, input_ids, labels):
        logits = self.table(input_ids)
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), "logits": logits}


class NeedsMask(Bigram):
    def forward(self, input_ids, attention_mask, labels):
        return super().forward(input_ids * attention_mask, labels)["loss"]


def test_a_custom_model_keeps_the_weights_that_its_constructor_gives_under_the_seed():
    torch.manual_seed(3)
    random.seed(3)
    np.random.seed(3)
    expected = Bigram().state_dict()
    built = Custom(Bigram).build(CausalLM(), None, 3)
    assert built.weights is None
    torch.testing.assert_close(built.module.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("record", [{"text": "abcdef"}, {"prompt": "abc", "completion": "def"}])
def test_a_custom_forward_may_take_the_mask_or_leave_it(tmp_path, record):
    corpus = load(write_jsonl(tmp_path / "a.jsonl", [record]), model=Custom(Bigram))
    plain, masked = (Custom(each).build(CausalLM(), corpus, 0) for each in (Bigram, NeedsMask))
    assert plain.module(**epoch(corpus))["loss"] == masked.module(**epoch(corpus))
    assert plain.sample(export(plain, tmp_path / "export"), 0).startswith("abc")
    assert masked.sample(tmp_path / "export", 0) is None


def test_a_custom_model_that_cannot_take_the_batch_is_refused(tmp_path):
    corpus = load(rows_for(ImageClassification(), tmp_path), ImageClassification())
    with pytest.raises(ColoError, match="labels, pixel_values"):
        Custom(Bigram).build(ImageClassification(), corpus, 0)
    with pytest.raises(ColoError, match="returned dict"):
        Custom(dict).build(CausalLM(), None, 0)
