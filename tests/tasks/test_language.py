import csv
import json

import pytest
import torch

from colo.data import Data
from colo.errors import ColoError
from colo.models import Tiny
from colo.tasks import CausalLM, MaskedLM, Seq2Seq, example_batch
from tests.data.helpers import END, WORDS, epoch, load, save_tokenizer, write_jsonl

CHAT = [
    {"role": "system", "content": "It is four."},
    {"role": "user", "content": "What is two and two?"},
    {"role": "assistant", "content": "It is four."},
    {"role": "user", "content": "and then"},
    {"role": "assistant", "content": "it sleeps"},
]
TURNS = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content }}</s>\n{% endfor %}"
TEMPLATES = {
    "ordinary": TURNS + "{% if add_generation_prompt %}[assistant]\n{% endif %}",
    "no generation prompt": TURNS,
    "marks the last turn": TURNS.replace("]\n", "]{{ '!' if loop.last }}\n"),
}


def targets(batch, row=0):
    return [label for label in batch["labels"][row].tolist() if label != -100]


def test_given_ids_are_used_as_they_are_and_padded_on_the_right(tmp_path):
    records = [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, {"input_ids": [8, 9]}, {"input_ids": [3]}]
    corpus = load(write_jsonl(tmp_path / "a.jsonl", records))
    assert {name: value.tolist() for name, value in epoch(corpus).items()} == {
        "input_ids": [[5, 6, 7], [8, 9, 0], [3, 0, 0]],
        "labels": [[-100, -100, 7], [8, 9, -100], [3, -100, -100]],
        "attention_mask": [[1, 1, 1], [1, 1, 0], [1, 0, 0]],
    }
    assert CausalLM().count_targets(epoch(corpus)).tolist() == [1, 1, 0]
    assert corpus.encoding.tokenizer is None


def test_padding_that_a_row_brings_is_not_trained_on(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 0, 0]}])
    assert targets(epoch(load(path))) == [5, 6]


@pytest.mark.parametrize(
    "record, cause",
    [
        ({"input_ids": [1, 50]}, "holds 50.*0 to 49"),
        ({"input_ids": [1, -100]}, "holds -100"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "holds -1"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids but 1 labels"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [[1, 2]]}, "flat list"),
        ({"input_ids": []}, "empty"),
        ({"text": "abc"}, "plain text.*line 1 holds token ids"),
    ],
)
def test_bad_ids_are_refused_with_their_line(tmp_path, record, cause):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2]}, record])
    with pytest.raises(ColoError, match=f"line 2: .*{cause}"):
        load(path, model=Tiny(vocab_size=50))


def test_only_the_completion_and_its_end_are_targets(tmp_path):
    batch = epoch(load(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "2+2=", "completion": "4"}])))
    assert batch["input_ids"].tolist() == [[*b"2+2=4", END]]
    assert batch["labels"].tolist() == [[-100] * 4 + [ord("4"), END]]


@pytest.mark.parametrize("spelt_out", [False, True])
def test_with_padding_as_the_end_token_the_real_end_is_a_target_and_the_start_is_single(tmp_path, spelt_out):
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    start, end = ("<s>", "</s>") if spelt_out else ("", "")
    answers = [" fox", " fox jumps over a lazy dog"]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": start + "the", "completion": each + end} for each in answers])
    corpus = load(path, tokenizer=str(tmp_path / "tokenizer"))
    batch = epoch(corpus)
    assert corpus.encoding.pad_id == tokenizer.eos_token_id == batch["input_ids"][0, -1]
    for row, answer in enumerate(answers):
        assert tokenizer.decode(batch["input_ids"][row][batch["attention_mask"][row] == 1]) == f"<s>the{answer}</s>"
        assert tokenizer.decode(targets(batch, row)) == answer + "</s>"


def test_a_token_that_would_span_the_join_leaks_no_prompt_into_the_targets(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "two a", "completion": "nd two"}])
    assert tokenizer.decode(targets(epoch(load(path, tokenizer=str(tmp_path / "tokenizer"))))) == "nd two</s>"


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_conversation_follows_the_template_and_trains_on_the_assistant_alone(tmp_path, template):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", chat_template=TEMPLATES[template])
    records = [{"messages": CHAT}, {"prompt": CHAT[:-1], "completion": CHAT[-1:]}]
    batch = epoch(load(write_jsonl(tmp_path / "a.jsonl", records), tokenizer=str(tmp_path / "tokenizer")))
    assert batch["input_ids"][0].tolist() == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert batch["input_ids"][0].tolist().count(tokenizer.bos_token_id) == 1
    assert tokenizer.decode(targets(batch, 0)) == "It is four.</s>it sleeps</s>"
    assert tokenizer.decode(targets(batch, 1)) == "it sleeps</s>"


def test_a_conversation_needs_no_template_and_may_be_in_sharegpt_form(tmp_path):
    turns = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]
    batch = epoch(load(write_jsonl(tmp_path / "a.jsonl", [{"conversations": turns}])))
    assert batch["input_ids"].tolist() == [[*b"user:\nhi\nassistant:\nyo", END]]
    assert targets(batch) == [*b"yo", END]


def test_a_tables_cells_may_hold_lists_of_messages_or_json_to_learn(tmp_path):
    asked, answered = (json.dumps([{"role": role, "content": "hi"}]) for role in ("user", "assistant"))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "completion"), (asked, answered), ("as JSON:", answered)])
    batch = epoch(load(tmp_path / "a.csv"))
    assert [targets(batch, 0), targets(batch, 1)] == [[*b"hi", END], [*answered.encode(), END]]


def test_truncation_is_counted_and_reported_from_the_cache_too(tmp_path, caplog):
    records = [{"prompt": "p" * size, "completion": "cccc"} for size in (2, 6, 8, 20)]
    for _ in range(2):
        caplog.clear()
        corpus = load(write_jsonl(tmp_path / "a.jsonl", records), seq_len=8)
        assert CausalLM().count_targets(epoch(corpus)).tolist() == [5, 2]
        assert "3 of 4 rows are longer than 8" in caplog.text
        assert "2 of 4 rows lose all their targets" in caplog.text and "line 3" in caplog.text


@pytest.mark.parametrize(
    "record, cause",
    [
        ({"prompt": "p" * 20, "completion": "c"}, r"data\.seq_len"),
        ({"input_ids": [1] * 10, "labels": [-100] * 9 + [1]}, r"data\.seq_len"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, "none of the 2 rows has a target"),
        ({"messages": CHAT[:2]}, "none of the 2 rows has a target"),
    ],
)
def test_data_left_with_no_target_is_refused(tmp_path, record, cause):
    with pytest.raises(ColoError, match=cause):
        load(write_jsonl(tmp_path / "a.jsonl", [record] * 2), seq_len=8)


def test_masking_follows_berts_shares_and_depends_only_on_seed_and_position(tmp_path):
    (tmp_path / "a.txt").write_text((WORDS * 3)[:201])
    corpus = load(tmp_path / "a.txt", MaskedLM(), seq_len=100, val_fraction=0.5)
    batch = corpus.train_batch(0, 200)
    original = torch.tensor([*(WORDS * 3)[:100].encode()]).expand(200, -1)
    chosen = batch["labels"] != -100
    assert MaskedLM().count_targets(batch).tolist() == [15] * 200
    assert torch.equal(batch["labels"][chosen], original[chosen])
    assert torch.equal(batch["input_ids"][~chosen], original[~chosen])
    assert (batch["input_ids"][chosen] == 253).float().mean() == pytest.approx(0.8, abs=0.03)
    assert (batch["input_ids"] == original)[chosen].float().mean() == pytest.approx(0.1, abs=0.03)
    assert len(chosen.unique(dim=0)) == 200
    assert torch.equal(corpus.train_batch(7, 3)["input_ids"], batch["input_ids"][7:10])
    other = load(tmp_path / "a.txt", MaskedLM(), seq_len=100, val_fraction=0.5, seed=1)
    assert not torch.equal(other.train_batch(0, 200)["labels"], batch["labels"])
    assert torch.equal(next(other.val_batches(1))["labels"], next(corpus.val_batches(1))["labels"])


def test_masked_ids_with_no_labels_are_refused(tmp_path):
    records = [{"input_ids": [1, 2], "labels": labels} for labels in ([-100, 5], None)]
    with pytest.raises(ColoError, match="line 2: 'labels' must be a list"):
        load(write_jsonl(tmp_path / "a.jsonl", records), MaskedLM())


def test_masking_needs_a_mask_token(tmp_path):
    save_tokenizer(tmp_path)
    with pytest.raises(ColoError, match="mask token"):
        load(None, MaskedLM(), tokenizer=str(tmp_path))


def test_the_log_names_the_columns_that_were_taken(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("id,Input,output\na,b,c\n")
    caplog.set_level("INFO", "colo")
    for path in (tmp_path / "a.csv", write_jsonl(tmp_path / "a.jsonl", [{"id": 1, "Input": "b", "output": "c"}])):
        load(path, Seq2Seq())
        assert f"{path} (Input, output). Columns not used: id." in caplog.text


def test_seq2seq_keeps_the_end_token_of_what_it_truncates(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"source": "a", "target": "xyzxyzxyz"}, {"source": "bcdef", "target": "w"}]
    )
    batch = epoch(load(path, Seq2Seq(prefix="> "), seq_len=6))
    assert batch["input_ids"].tolist() == [[*b"> a", END, 254, 254], [*b"> bcd", END]]
    assert batch["labels"].tolist() == [[*b"xyzxy", END], [*b"w", END, -100, -100, -100, -100]]
    assert Seq2Seq().count_targets(batch).tolist() == [6, 2]


@pytest.mark.parametrize("task", [CausalLM(), MaskedLM(), Seq2Seq()], ids=lambda task: task.name)
def test_a_batch_made_without_data_is_shaped_like_a_real_one(tmp_path, task):
    record = {"source": WORDS, "target": WORDS} if task.name == "seq2seq" else {"text": WORDS}
    real = load(write_jsonl(tmp_path / "a.jsonl", [record]), task, seq_len=16).train_batch(0, 3)
    blank = example_batch(Data(seq_len=16), task, Tiny(), 3)
    assert {k: (v.shape, v.dtype) for k, v in blank.items()} == {k: (v.shape, v.dtype) for k, v in real.items()}


def test_the_token_that_ends_a_trained_turn_is_known_from_the_cache_too(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", chat_template=TEMPLATES["ordinary"].replace("</s>", "<eot>"))
    tokenizer.add_tokens(["<eot>"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}])
    for _ in range(2):
        corpus = load(path, tokenizer=str(tmp_path / "tokenizer"))
        assert corpus.stop_token_ids == (tokenizer.convert_tokens_to_ids("<eot>"),)
    assert load(path).stop_token_ids == (END,)
