"""Token classification, regression and several labels a row, against the Hugging Face model's own loss."""

import dataclasses
import random

import numpy as np
import pytest
import torch
import transformers as hf

from colo import ColoError
from colo.data import Data
from colo.job import show_data
from colo.models import Tiny
from colo.tasks import TextClassification, TokenClassification, figures
from tests.data.helpers import load, write_jsonl
from tests.grids import pairs
from tests.job.jobs import run
from tests.objectives.runs import ROWS, assert_steps_match, job_for, two_steps
from tests.parity import close

TAGS = ("B-LOC", "B-PER", "I-LOC", "I-PER", "O")
TASKS = {
    "tags": TokenClassification(),
    "regression": TextClassification("regression"),
    "multi_label": TextClassification("multi_label"),
}


def make_data(folder, kind):
    draw = random.Random(0)
    rows = []
    for row in range(25):
        words = [draw.choice(["Ada", "in", "Rome", "né"]) for _ in range(2 + row % 4)]
        labels = {
            "tags": {"tokens": words, "tags": [draw.choice(TAGS) for _ in words]},
            "regression": {"text": " ".join(words), "score": len(words) / 4 + draw.random() / 4},
            "multi_label": {"text": " ".join(words), "labels": sorted(set(words) - {"in"})},
        }
        rows.append(labels[kind])
    return Data(path=str(write_jsonl(folder / "rows.jsonl", rows)), val_fraction=0.3, shuffle=False)


def entities(tags):
    """As the CoNLL evaluation finds them: each one's type, start and end."""
    found = []
    for place, tag in enumerate(tags):
        if tag.startswith("I-") and found and found[-1][0] == tag[2:] and found[-1][2] == place:
            found[-1][2] += 1
        elif tag != "O":
            found.append([tag[2:], place, place + 1])
    return set(map(tuple, found))


def f1(found, true):
    return 2 * len(found & true) / (len(found) + len(true))


def entities_in(classes, labels):
    found = set()
    for row, (own, true) in enumerate(zip(classes, labels, strict=True)):
        found |= {(row, *each) for each in entities([TAGS[number] for number in own[true != -100]])}
    return found


def plain_figures(kind, logits, labels):
    if kind == "regression":
        error = logits[:, 0] - labels
        pearson = np.corrcoef(logits[:, 0], labels)[0, 1]
        r2 = 1 - error.square().mean() / labels.var(correction=0)
        return {"rmse": error.square().mean().sqrt(), "mae": error.abs().mean(), "pearson": pearson, "r2": r2}
    if kind == "multi_label":
        found, true = (set(map(tuple, each.nonzero().tolist())) for each in (logits > 0, labels))
        return {"f1": f1(found, true), "accuracy": ((logits > 0) == labels).all(1).float().mean()}
    accuracy = (logits.argmax(-1) == labels)[labels != -100].float().mean()
    return {"f1": f1(entities_in(logits.argmax(-1), labels), entities_in(labels, labels)), "accuracy": accuracy}


@pytest.mark.parametrize(("kind", "layout"), pairs(TASKS, ["tp", "zero", "ddp", "pipeline"]))
def test_the_loss_and_gradients_are_the_models_own_and_the_figures_the_usual_ones(tmp_path, kind, layout):
    model = Tiny(hidden_size=16, heads=2, layers=2)
    job = job_for(tmp_path, model, TASKS[kind], make_data(tmp_path, kind), layout, clip_norm=None)
    job = dataclasses.replace(job, train=dataclasses.replace(job.train, steps=0))
    ready, _, steps = two_steps(job)
    summary = run(job)

    auto = hf.AutoModelForTokenClassification if kind == "tags" else hf.AutoModelForSequenceClassification
    plain = auto.from_pretrained(job.run_dir / "export")
    (batch,) = ready.corpus.val_batches(100)
    with torch.no_grad():
        expected = plain_figures(kind, plain(**batch).logits, batch["labels"])
    close({name: summary[f"val_{name}"] for name in expected}, {n: float(v) for n, v in expected.items()}, "figures")
    assert not [name for name in summary if name.startswith("val__")]
    parameters = dict(plain.named_parameters())
    assert_steps_match(steps, parameters, lambda step: plain(**ready.corpus.train_batch(step * ROWS, ROWS)).loss)


def test_entities_are_counted_as_in_the_conll_evaluation():
    torch.manual_seed(0)
    labels = torch.randint(5, (200, 9)).masked_fill(torch.rand(200, 9) < 0.3, -100)
    classes = labels.where(torch.rand(200, 9) < 0.7, torch.randint(5, (200, 9))).clamp(min=0)
    counts = figures.count_entities({"logits": torch.eye(5)[classes]}, {"labels": labels}, TAGS)
    found, true = entities_in(classes, labels), entities_in(labels, labels)
    assert [counts[name] for name in ("_found", "_true", "_both")] == [len(found), len(true), len(found & true)]


def test_a_words_first_piece_carries_its_tag_however_the_row_is_saved(tmp_path):
    import datasets

    (tmp_path / "cells.csv").write_text("Words;NER_tags\nAda né;B-PER O\n")
    write_jsonl(tmp_path / "lists.jsonl", [{"tokens": ["Ada", "né"], "tags": ["B-PER", "O"]}])
    table = datasets.Dataset.from_list([{"tokens": ["Ada", "né"], "ner_tags": [1, 0]}])
    table = table.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=["O", "B-PER"])))
    table.to_parquet(tmp_path / "numbers.parquet")
    for name in ("cells.csv", "lists.jsonl", "numbers.parquet"):
        corpus = load(tmp_path / name, TokenClassification())
        batch = corpus.train_batch(0, 1)
        assert bytes(batch["input_ids"][0].tolist()).decode() == "Ada né"
        tags = {at: corpus.label_names[label] for at, label in enumerate(batch["labels"][0]) if label != -100}
        assert tags == {0: "B-PER", 3: "O"}


@pytest.mark.parametrize(
    "cells",
    [("a|c", "", "b"), ('"c, a"', '""', "b"), ("\"['a', 'c']\"", "[]", "['b']"), ("[1 0 1]", "[0 0 0]", "[0 1 0]")],
)
def test_sets_of_labels_read_alike(tmp_path, cells):
    (tmp_path / "rows.csv").write_text("text,labels\n" + "".join(f"row,{cell}\n" for cell in cells))
    batch = load(tmp_path / "rows.csv", TASKS["multi_label"]).train_batch(0, 3)
    assert batch["labels"].tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0]]


def test_scores_keep_their_values_and_do_not_become_classes_without_a_word(tmp_path, caplog):
    path = tmp_path / "rows.csv"
    path.write_text("text;label\na;1,5\nb;-2e1\nc;3\nd;4.25\n")
    assert load(path, TASKS["regression"]).train_batch(0, 4)["labels"].tolist() == [1.5, -20, 3, 4.25]
    for scores in ([1 + row / 10 for row in range(39)], range(40, 100, 3)):
        path.write_text("text,label\n" + "".join(f"a,{score:g}\n" for score in scores))
        caplog.clear()
        load(path, TextClassification())
        assert f"{len(scores)} unrelated classes" in caplog.text and "task.kind=regression" in caplog.text


@pytest.mark.parametrize(
    ("kind", "rows", "cause"),
    [
        ("regression", [{"text": "a", "label": "high"}], "line 1: the score is 'high'"),
        ("regression", [{"text": "a", "label": None}], "line 1: the score is ''"),
        ("regression", [{"text": "a", "label": "1,250"}], "decimal comma"),
        ("multi_label", [{"text": "a", "labels": each} for each in ([1, 1], [0, 1])], "line 2: these labels are not"),
        ("tags", [{"tokens": ["a", "b"], "tags": ["O"]}], "2 words but 1 tags"),
    ],
)
def test_a_row_that_cannot_be_read_is_named(tmp_path, kind, rows, cause):
    with pytest.raises(ColoError, match=cause):
        load(write_jsonl(tmp_path / "rows.jsonl", rows), TASKS[kind])


@pytest.mark.parametrize(("kind", "shown"), [("tags", "⟦O⟧"), ("regression", "-> ⟦0."), ("multi_label", "Rome⟧")])
def test_the_preview_shows_the_labels(tmp_path, capsys, kind, shown):
    show_data(job_for(tmp_path, Tiny(), TASKS[kind], make_data(tmp_path, kind), None))
    assert shown in capsys.readouterr().out
