"""The export as other programs see it. transformers and PEFT are the oracles."""

import json
import os
import stat

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from colo.checkpoint import ExportSettings
from colo.data import Data
from colo.errors import ColoError
from colo.models import Custom, HuggingFace
from colo.optim import AdamW
from colo.parallel import Zero
from colo.reparam import LoRA
from colo.tasks import CausalLM, ImageClassification, MaskedLM, Seq2Seq, TextClassification
from tests.data.helpers import save_tokenizer, write_jsonl
from tests.job import jobs
from tests.job.jobs import make_data, make_job, run
from tests.models.helpers import AUTO, DECODER, FAMILIES, SIZES, family, scrambled
from tests.models.test_sources import rows_for

EXPERTS = {**DECODER, "moe_intermediate_size": 8, "num_experts_per_tok": 2}
CONVERTED = {
    "mixtral": {**DECODER, "num_local_experts": 3},
    "qwen3_moe": {**EXPERTS, "num_experts": 11},
    "gpt_neox": {**SIZES, "vocab_size": 260},
    "nomic_bert": {**SIZES, "vocab_size": 260},  # q, k and v are stored as one matrix
}
TURNS = (
    "{% for m in messages %}<turn>{{ m.role }} {{ m.content }}</turn>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant {% endif %}"
)
CHAT = [{"role": "user", "content": "the fox"}, {"role": "assistant", "content": "the dog"}]


def saved(folder, name, **changes):
    """Saves a small model with transformers alone, and returns its task and the model."""
    if name not in FAMILIES:
        task = MaskedLM() if "bert" in name else CausalLM()
        model = AUTO[task.name].from_config(transformers.AutoConfig.for_model(name, **CONVERTED.get(name, DECODER)))
    else:
        task, model = family(name, **changes)
    scrambled(model).save_pretrained(folder)
    return task, model.eval()


def train(tmp_path, task=None, rows=None, steps=0, **settings):
    """Trains tmp_path/base, and returns the export's folder."""
    task = task or CausalLM()
    data = Data(path=str(rows or rows_for(task, tmp_path)), val_fraction=0)
    settings.setdefault("model", HuggingFace(str(tmp_path / "base")))
    run(make_job(tmp_path / "run", data, task=task, steps=steps, **settings))
    return tmp_path / "run" / "export"


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [*CONVERTED, "llama", "bert", "t5", "vit"])
def test_the_untrained_export_is_what_save_pretrained_writes(tmp_path, name):
    task, _ = saved(tmp_path / "base", name)
    AUTO[task.name].from_pretrained(tmp_path / "base").save_pretrained(tmp_path / "again")
    assert_same(tensors_in(train(tmp_path, task)), tensors_in(tmp_path / "again"))


def test_a_fused_matrix_is_put_together_from_plain_and_derived_weights(tmp_path):
    task, _ = saved(tmp_path / "base", "nomic_bert")
    assert_same(tensors_in(train(tmp_path, task, reparam=LoRA("q_proj"))), tensors_in(tmp_path / "base"))


def test_a_model_that_starts_at_random_has_the_stored_names_too(tmp_path):
    saved(tmp_path / "base", "mixtral")
    export = train(tmp_path, model=HuggingFace(str(tmp_path / "base"), pretrained=False))
    assert tensors_in(export).keys() == tensors_in(tmp_path / "base").keys()


@pytest.mark.parametrize("name", ["mixtral", "gpt_neox"])
def test_an_export_of_the_first_release_opens(tmp_path, name):
    _, model = saved(tmp_path / "base", name)
    save_file(model.state_dict(), tmp_path / "base" / "model.safetensors")  # under the names in memory
    again = transformers.AutoModelForCausalLM.from_pretrained(train(tmp_path))
    assert_same(again.state_dict(), model.state_dict())


def test_a_large_export_comes_in_shards_from_a_sharded_run(tmp_path):
    _, model = saved(tmp_path / "base", "mixtral")
    export = train(tmp_path, export=ExportSettings(max_shard_size="40KB"), mesh=2, parallel=Zero())
    shards = [load_file(path) for path in export.glob("model-*-of-*.safetensors")]
    assert len(shards) > 3 and all(sum(tensor.nbytes for tensor in shard.values()) <= 40_000 for shard in shards)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(export).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "spelt", "dtype"), [("resnet", "bf16", torch.bfloat16), ("t5", "fp16", torch.float16)]
)
def test_a_16_bit_export_is_what_transformers_saves_in_that_dtype(tmp_path, name, spelt, dtype):
    task, _ = saved(tmp_path / "base", name, **({"id2label": {0: "ant", 1: "bee"}} if name == "resnet" else {}))
    AUTO[task.name].from_pretrained(tmp_path / "base", dtype=dtype).save_pretrained(tmp_path / "again")
    export = train(tmp_path, task, export=ExportSettings(dtype=spelt))
    assert_same(tensors_in(export), tensors_in(tmp_path / "again"))
    assert transformers.AutoConfig.from_pretrained(export).dtype == dtype


def test_a_weight_too_large_for_fp16_is_refused(tmp_path):
    def large():
        model = jobs.Net()
        model.gain[0] = 1e6
        return model

    with pytest.raises(ColoError, match=r"gain holds 1e\+06.*export.dtype=bf16"):
        run(make_job(tmp_path, make_data(tmp_path), model=Custom(large), steps=0, export=ExportSettings("fp16")))
    assert not list(tmp_path.glob("export*"))


@pytest.mark.parametrize("settings", [{"dtype": "int8"}, {"max_shard_size": "big"}, {"max_shard_size": 0}], ids=str)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(ColoError, match=f"export.{next(iter(settings))}="):
        ExportSettings(**settings)


def save_chat_tokenizer(folder):
    """It has 262 tokens, of which the two markers of a turn are added last."""
    save_tokenizer(folder, 260)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<turn>", "</turn>"], special_tokens=True)
    tokenizer.chat_template = TURNS
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_generation_stops_at_the_end_of_turn_that_was_trained(tmp_path):
    tokenizer = save_chat_tokenizer(tmp_path / "base")
    family("llama", vocab_size=len(tokenizer), num_hidden_layers=1)[1].save_pretrained(tmp_path / "base")
    rows = write_jsonl(tmp_path / "chat.jsonl", [{"messages": CHAT}])
    model = transformers.AutoModelForCausalLM.from_pretrained(train(tmp_path, rows=rows, steps=30, optim=AdamW(0.02)))
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    answer = model.generate(prompt, max_new_tokens=20)[0, prompt.shape[1] :]
    assert tokenizer.decode(answer).endswith("dog</turn>") and len(answer) < 20
    assert model.config.eos_token_id in model.generation_config.eos_token_id


@pytest.mark.parametrize("name", ["llama", "phi"], ids=["tied", "a head with a bias"])
def test_a_larger_vocabulary_grows_the_embedding_as_transformers_does(tmp_path, name):
    task, model = saved(tmp_path / "base", name)
    source = HuggingFace(str(tmp_path / "base"), config={"vocab_size": 265})
    grown = AUTO[task.name].from_pretrained(train(tmp_path, task, model=source))
    model.resize_token_embeddings(265)
    jobs.assert_matches(grown.state_dict(), model.state_dict())
    with pytest.raises(ColoError, match=r"\[260.* in the checkpoint"):
        HuggingFace(str(tmp_path / "base"), config={"vocab_size": 259}).build(task, None, 0)


def test_a_multimodal_model_keeps_its_processor(tmp_path):
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

    text, vision = DECODER | {"vocab_size": 270, "head_dim": 8}, SIZES | {"image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    save_tokenizer(tmp_path / "words", 260)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "words", extra_special_tokens=marks)
    images = Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=4).save_pretrained(tmp_path / "base")
    export = train(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(export)
    assert (processor.image_seq_length, processor.image_processor.size["height"]) == (4, 16)
    assert_same(tensors_in(export), tensors_in(tmp_path / "base"))


def logits(model, task):
    ids = torch.tensor([[5, 6, 7, 8]])
    inputs = {"input_ids": ids, "decoder_input_ids": ids} if task.name == "seq2seq" else {"input_ids": ids}
    if task.name == "image_classification":
        inputs = {"pixel_values": torch.linspace(-1, 1, 768).view(1, 3, 16, 16)}
    return model.eval()(**inputs).logits


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(
    ("name", "task", "loader"),
    [
        ("llama", CausalLM(), peft.AutoPeftModelForCausalLM),
        ("t5", Seq2Seq(), peft.AutoPeftModelForSeq2SeqLM),
        ("bert", TextClassification(), peft.AutoPeftModelForSequenceClassification),
        ("bert", MaskedLM(), peft.AutoPeftModel),
        ("vit", ImageClassification(), peft.AutoPeftModel),
    ],
    ids=lambda each: getattr(each, "name", None),
)
def test_the_adapter_loads_by_itself_from_any_folder(tmp_path, monkeypatch, name, task, loader):
    saved(tmp_path / "base", name, **({"id2label": {0: "ant", 1: "bee"}} if task.classifies else {}), pad_token_id=0)
    monkeypatch.chdir(tmp_path)
    export = train(tmp_path, task, steps=2, model=HuggingFace("base"), reparam=LoRA())
    monkeypatch.chdir(export)
    adapted = loader.from_pretrained(export / "adapter")
    jobs.assert_matches(logits(adapted, task), logits(AUTO[task.name].from_pretrained(export), task))
    umask = os.umask(0)
    os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in export.rglob("*.*")} == {0o666 & ~umask}


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("lora", [LoRA(), LoRA(heads="embed_tokens"), LoRA("embed_tokens")], ids=repr)
def test_the_adapter_holds_a_grown_embedding(tmp_path, lora):
    tokenizer = save_chat_tokenizer(tmp_path / "base")
    saved(tmp_path / "base", "llama")
    rows = write_jsonl(tmp_path / "chat.jsonl", [{"messages": CHAT}])
    with pytest.raises(ColoError, match=rf"\+model.config.vocab_size={len(tokenizer)}"):
        train(tmp_path, rows=rows)
    source = HuggingFace(str(tmp_path / "base"), config={"vocab_size": len(tokenizer)})
    export = train(tmp_path, rows=rows, steps=2, model=source, reparam=lora)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(export / "adapter")
    folded = transformers.AutoModelForCausalLM.from_pretrained(export)
    jobs.assert_matches(logits(adapted, CausalLM()), logits(folded, CausalLM()))
    assert any("embed_tokens" in name and "lora" not in name for name in tensors_in(export / "adapter"))
    assert json.loads((export / "adapter/generation_config.json").read_text())["eos_token_id"][-1] == len(tokenizer) - 1
