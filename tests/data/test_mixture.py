"""A mixture draws its sources by weight, and each row trains as it would alone."""

import json
import math
from collections import Counter

import numpy as np
import pytest
import torch

from colo.data import Data
from colo.data.mix_entries import mix_entries
from colo.data.mixture import draw, shares_of
from colo.errors import ColoError
from colo.tasks import TextClassification
from colo.tasks.preview import show_corpus
from tests import reference
from tests.data.helpers import END, load, write_jsonl
from tests.data.training import (
    assert_resumes_on_other_meshes,
    assert_trains_as_plainly,
    on_each_layout,
    unpadded_rows,
)
from tests.job import jobs

TOKENS = np.random.default_rng(1).integers(jobs.VOCAB, size=42)
WINDOWS = TOKENS.reshape(7, 6).tolist()


def shards_and_ids(folder, weights=(1, 2)):
    """Five windows and two to evaluate, and nine rows of ids, some wider and some narrower, with three to evaluate."""
    (folder / "web").mkdir(exist_ok=True)
    TOKENS[:30].astype("<u2").tofile(folder / "web" / "train.bin")
    TOKENS[30:].astype("<u2").tofile(folder / "web" / "val.bin")
    ids = jobs.write_rows(folder / "ids.jsonl", jobs.make_rows(9))
    val = jobs.write_rows(folder / "held.jsonl", jobs.make_rows(3, seed=1))
    web = {"path": str(folder / "web"), "weight": weights[0], "seq_len": 6}
    return [web, {"path": ids, "val_path": val, "weight": weights[1]}]


@pytest.mark.parametrize("weights", [(3, 1), (0.7, 0, 0.2, 0.1, 0), (1e-3, 1, math.pi), (1,) * 12])
@pytest.mark.parametrize("start", [0, 10**15])
def test_any_stretch_has_the_weights_proportions_however_it_is_cut_into_batches(weights, start):
    shares = shares_of(weights)
    whole, before = draw(shares, start, 3000)
    assert sum(before) == start
    for source, weight in enumerate(weights):
        excess = np.cumsum(whole == source) - np.arange(1, 3001) * weight / sum(weights)
        assert np.abs(excess).max() <= (3 if weight else 0)
    for offset in (1, 7, 1234):
        part, given = draw(shares, start + offset, 50)
        assert part.tolist() == whole[offset : offset + 50].tolist()
        assert given == [count + int((whole[:offset] == source).sum()) for source, count in enumerate(before)]


@on_each_layout
def test_training_on_a_mixture_matches_a_plain_loop(tmp_path, layout):
    windows, ids = iter(WINDOWS[:5] * 2), iter(jobs.make_rows(9) * 2)
    rows = [next(windows if position % 3 == 1 else ids) for position in range(20)]
    data = Data(mix=shards_and_ids(tmp_path), shuffle=False)
    assert_trains_as_plainly(tmp_path / "run", data, rows, WINDOWS[5:] + jobs.make_rows(3, seed=1), layout)


def test_a_mixture_that_stops_twice_sees_the_rows_of_an_unbroken_run(tmp_path):
    assert_resumes_on_other_meshes(tmp_path, Data(mix=shards_and_ids(tmp_path, (0.3, 0.5))))


def test_each_source_has_its_own_epochs_and_validation_rows(tmp_path):
    corpus = load(None, mix=shards_and_ids(tmp_path), shuffle=True, val_fraction=None)
    counts = Counter(map(tuple, unpadded_rows(corpus.train_batch(0, 135))))
    assert counts == {tuple(row): 9 for row in WINDOWS[:5]} | {tuple(row): 10 for row in jobs.make_rows(9)}
    assert not corpus.has_epochs and corpus.val_rows == 5

    held = {name: next(source.val_batches(8)) for name, source in corpus.val_sources().items()}
    assert {name: unpadded_rows(batch) for name, batch in held.items()} == {
        "web": WINDOWS[5:],
        "ids": jobs.make_rows(3, seed=1),
    }
    assert held["web"].keys() == held["ids"].keys() == corpus.example_batch(1).keys()
    assert [len(selection.places) for selection in corpus.select_val(8, limit=2)] == [2, 2]

    common = load(None, mix=[{"path": str(tmp_path / "web")}], val_path=str(tmp_path / "held.jsonl"), val_fraction=None)
    assert list(common.val_sources()) == ["held"]
    assert unpadded_rows(next(common.val_batches(8))) == jobs.make_rows(3, seed=1)


def test_text_chat_and_shards_in_one_batch_have_the_loss_that_they_have_alone(tmp_path, capsys):
    (tmp_path / "book.txt").write_text("abcdefghij" * 3)
    turns = [[{"role": "user", "content": "q" * n}, {"role": "assistant", "content": "a"}] for n in (1, 5, 9)]
    write_jsonl(tmp_path / "chat.jsonl", [{"messages": messages} for messages in turns])
    mix = [{"path": str(tmp_path / "book.txt"), "seq_len": 10}, {"path": str(tmp_path / "chat.jsonl")}]
    mix.append(shards_and_ids(tmp_path)[0])
    corpus = load(None, mix=mix)
    assert corpus.stop_token_ids == (END,) and corpus.encoding.kind == "answers"

    model = reference.make_model("llama", vocab_size=256)
    total = targets = 0
    for entry in mix:
        for position in range(2):
            row = load(entry["path"], seq_len=entry.get("seq_len")).train_batch(position, 1)
            count = row["labels"][:, 1:].ne(-100).sum()
            total, targets = total + model(**row).loss * count, targets + count
    selection = corpus.select_train(0, 6)
    whole = selection.batch()
    jobs.assert_matches(model(**whole).loss, total / targets)
    for number in range(6):
        expected = {name: values[number : number + 1] for name, values in whole.items()}
        torch.testing.assert_close(selection.batch(range(number, number + 1)), expected, rtol=0, atol=0)
    assert corpus.example_batch(2)["attention_mask"].sum(1).tolist() == [corpus.seq_len, 10]

    figures = show_corpus(corpus)["sources"]
    assert [figures[name]["share_of_targets"] for name in ("book", "chat", "web")] == [9 / 16, 2 / 16, 5 / 16]
    assert "== chat: 33.3% of the rows" in capsys.readouterr().out


def test_sources_share_their_classes(tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", [{"text": "x", "label": "pos"}])
    second = write_jsonl(tmp_path / "b.jsonl", [{"body": "yy", "label": label} for label in ("neg", "pos")])
    corpus = load(None, TextClassification(), mix=[{"path": str(first)}, {"path": str(second), "text_column": "body"}])
    assert corpus.label_names == ("neg", "pos")
    assert corpus.train_batch(0, 4)["labels"].tolist() == [1, 0, 1, 1]


def test_under_new_weights_each_source_goes_on_where_it_was(tmp_path):
    before = load(None, mix=shards_and_ids(tmp_path, (1, 2)))
    after = load(None, mix=shards_and_ids(tmp_path, (1, 1))[::-1])
    assert before.fingerprint() != load(None, mix=shards_and_ids(tmp_path, (1, 1))).fingerprint()
    assert before.fingerprint() == load(None, mix=shards_and_ids(tmp_path, (0.1, 0.2))).fingerprint()
    after.restore(json.loads(json.dumps(before.state(6))))
    assert unpadded_rows(after.train_batch(6, 2)) == [jobs.make_rows(9)[4], WINDOWS[2]]


def test_sources_get_short_names_that_differ():
    paths = {
        "data/books.jsonl.gz": "books",
        "corpora/web/train-*.parquet": "web",
        "en/wiki/**/*.txt": "en-wiki",
        "de/wiki/**/*.txt": "de-wiki",
        "my <notes>.txt": "my_notes",
        "train.bin": "train",
    }
    mix = [{"path": path} for path in paths]
    mix += [{"path": "c4", "subset": "fr"}, {"path": "c4", "subset": "es"}, {"path": "x"}, {"path": "x"}]
    mix.append({"path": "y", "name": "x-1"})
    names = [entry.name for entry in mix_entries(Data(mix=mix))]
    assert names == [*paths.values(), "c4-fr", "c4-es", "x-2", "x-3", "x-1"]


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        ([], "is empty"),
        ([{"path": "a", "weight": 0}, {"path": "b", "weight": 0.0}], "sum to 0"),
        ([{"path": "a"}, {"path": "b", "weight": -1}], r"data.mix\[1\]: the weight -1"),
        *(([{"path": "a", "weight": weight}], "the weight") for weight in (math.nan, math.inf, "much", True, None)),
        ([{"weight": 1}], "has no path"),
        ([{"path": "a", "wieght": 1}], "'wieght' is not a known key"),
        ([{"path": "a", "tokenizer": "bytes"}], "cannot differ"),
        ([{"path": "a", "val_fraction": "half"}], "wrong type"),
        ([{"path": "a", "val_fraction": 2}], "not a share"),
        ([{"path": "a", "name": "a/b"}], "metric"),
        ([{"path": "a", "name": "n"}, {"path": "b", "name": "n"}], "2 sources"),
        ([{"path": "nowhere/*.jsonl"}], "matches no file"),
    ],
)
def test_a_bad_mixture_is_refused_with_its_cause(mix, cause):
    with pytest.raises(ColoError, match=cause):
        load(None, mix=mix)


def test_a_path_beside_a_mixture_is_refused():
    with pytest.raises(ColoError, match="both set"):
        load("a.txt", mix=[{"path": "b.txt"}])
