"""`train.prompts`, against `generate` of the exported model."""

import json

import pytest
import transformers as hf

from colo.data import Data
from colo.models import Tiny
from colo.optim import AdamW
from colo.tasks import CausalLM, Seq2Seq
from colo.tracking.files import read_samples
from tests.job import jobs

PROMPTS = ("one", "<b>three</b>")
ANSWERS = {"one": "uno", "two": "dos", "<b>three</b>": "tres"}


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("chat", {"mesh": 2, "parallel": "zero"}), ("packed chat", {}), ("pairs", {}), ("text", {})],
)
def test_each_evaluation_continues_the_prompts_as_the_export_does(tmp_path, kind, layout):
    rows = []
    for question, answer in ANSWERS.items():
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        forms = {"pairs": {"prompt": question, "completion": answer}, "text": {"text": f"{question} {answer}"}}
        rows.append(forms.get(kind, {"messages": messages}))
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows * 8))
    data = Data(path=str(tmp_path / "rows.jsonl"), seq_len=64, val_fraction=0, pack=kind == "packed chat")
    task = Seq2Seq() if kind == "pairs" else CausalLM()
    settings = {"steps": 20, "eval_every": 10, "prompts": PROMPTS, "sample_tokens": 6, "optim": AdamW(lr=0.02)}
    jobs.run(
        jobs.make_job(tmp_path / "run", data, model=Tiny(hidden_size=32, layers=1), task=task, **settings, **layout)
    )

    samples = read_samples(tmp_path / "run")
    assert [(row["step"], row["prompt"]) for row in samples] == [
        (step, each) for step in (0, 10, 20) for each in PROMPTS
    ]
    export = tmp_path / "run" / "export"
    model = (hf.AutoModelForSeq2SeqLM if kind == "pairs" else hf.AutoModelForCausalLM).from_pretrained(export)
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(export)
    for sample in samples[-2:]:
        text = sample["prompt"]
        if "chat" in kind:
            turn = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(text, return_tensors="pt").input_ids
        written = model.generate(ids, max_new_tokens=6, do_sample=False)[0, 1 if kind == "pairs" else ids.shape[1] :]
        assert sample["completion"] == tokenizer.decode(written, skip_special_tokens=True) != ""
    assert "&lt;b&gt;three" in (tmp_path / "run" / "report.html").read_text()
