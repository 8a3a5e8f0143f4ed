"""Which rows share a sequence, and what a packed batch holds."""

import json
import pickle

import numpy as np
import pytest
import torch

from colo.data import Data
from colo.data.packing import DocumentEnd, fill_sequences
from colo.errors import ColoError
from colo.models import Tiny
from colo.tasks import CausalLM, MaskedLM, Seq2Seq, load_corpus
from colo.tasks.preview import show_corpus


def load(folder, records, task=None, seed=0, **settings):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return load_corpus(Data(path=str(path), **{"pack": True, **settings}), task or CausalLM(), Tiny(), seed)


def rows_in(batch):
    """The ids and labels of each row, padding included."""
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()[1:]
    ids, labels = (batch[name].flatten().tensor_split(starts) for name in ("input_ids", "labels"))
    return [(each.tolist(), its.tolist()) for each, its in zip(ids, labels, strict=True)]


NUMBERED = [{"input_ids": [number] * (2 + number * 7 % 23)} for number in range(1, 301)]


@pytest.mark.parametrize("shuffle", [True, False])
def test_an_epoch_has_each_row_once_and_padding_is_not_counted(tmp_path, shuffle):
    corpus = load(tmp_path, NUMBERED, seq_len=32, val_fraction=0, shuffle=shuffle)
    batch = corpus.train_batch(corpus.train_rows, corpus.train_rows)
    rows = [(ids, labels) for ids, labels in rows_in(batch) if ids[0]]
    assert sorted(ids for ids, _ in rows) == [record["input_ids"] for record in NUMBERED]
    assert all(labels == [-100, *ids[1:]] for ids, labels in rows)
    tokens = sum(len(record["input_ids"]) for record in NUMBERED)
    assert 0.95 * 32 * corpus.train_rows < corpus.count_tokens(batch) == tokens < batch["input_ids"].numel()
    assert corpus.task.count_targets(batch).sum() == tokens - len(NUMBERED)
    assert show_corpus(corpus)["train"]["tokens"] == tokens
    if not shuffle:
        assert max(abs(ids[0] - place) for place, (ids, _) in enumerate(rows)) < 170  # 64 sequences' worth


def test_a_rank_builds_its_sequences_as_they_are_in_the_whole_batch(tmp_path):
    corpus = load(tmp_path, NUMBERED, seq_len=45)
    assert len(pickle.dumps(corpus)) < 4000
    selection = pickle.loads(pickle.dumps(corpus)).select_train(5, 6)
    whole = corpus.train_batch(5, 6)
    for rows in (range(0), range(1), range(2, 6)):
        torch.testing.assert_close(selection.batch(rows), {name: each[list(rows)] for name, each in whole.items()})


def test_packing_does_not_depend_on_the_cache_and_is_part_of_the_fingerprint(tmp_path):
    first, again = (load(tmp_path, NUMBERED, seq_len=32, cache_dir=str(tmp_path / name)) for name in "ab")
    assert first.fingerprint() == again.fingerprint()
    others = load(tmp_path, NUMBERED, seq_len=33), load(tmp_path, NUMBERED, seq_len=32, pack=False)
    assert all(other.fingerprint()["content"] != first.fingerprint()["content"] for other in others)


def test_widely_varied_rows_waste_little_and_no_sequence_is_crowded():
    lengths = np.random.default_rng(0).lognormal(5, 1, 200_000).astype(int).clip(2, 2048)
    sequence_of_row = fill_sequences(lengths, 2048)
    tokens, rows = np.bincount(sequence_of_row, weights=lengths), np.bincount(sequence_of_row)
    assert tokens.max() <= 2048 and tokens.mean() > 0.99 * 2048
    assert rows.min() > 0 and rows.max() < 5 * rows.mean()


def test_the_documents_of_a_text_start_again_in_the_same_windows(tmp_path):
    texts = [{"text": "abcdefghijklmnopq"[: 3 + number * 5 % 14]} for number in range(40)]
    plain, parted = (load(tmp_path, texts, seq_len=16, val_fraction=0.2, pack=pack) for pack in (False, True))
    end = plain.encoding.tokenizer.eos_id
    for theirs, ours in (
        [each.train_batch(0, 9) for each in (plain, parted)],
        map(next, (plain.val_batches(4), parted.val_batches(4))),
    ):
        assert torch.equal(theirs["input_ids"], ours["input_ids"])
        is_start = torch.nn.functional.pad(ours["input_ids"][:, :-1] == end, (1, 0), value=True)
        assert is_start[:, 1:].any() and torch.equal(ours["position_ids"] == 0, is_start)
        assert torch.equal(ours["labels"], theirs["labels"].masked_fill(is_start, -100))
        assert parted.count_tokens(ours) == theirs["input_ids"].numel()
    most = (parted.train_batch(0, parted.train_rows)["position_ids"] == 0).sum(1).max()
    assert parted.train.longest("starts") == most


def test_a_start_token_that_is_also_the_end_token_stays_with_its_document():
    starts = DocumentEnd(9, also_starts=True).starts_in(np.array([9, 1, 2, 9, 9, 3, 9]))
    assert np.flatnonzero(starts).tolist() == [0, 4]


@pytest.mark.parametrize(
    ("task", "record", "settings", "reason"),
    [
        (MaskedLM(), {"text": "a b c " * 9}, {}, "task=masked_lm: an encoder attends both ways"),
        (Seq2Seq(), {"prompt": "a", "completion": "b"}, {}, "task=seq2seq: each target"),
        (CausalLM(), {"text": "a b c " * 9}, {"tokenizer": "chars"}, "end token, and chars has none"),
    ],
)
def test_what_cannot_be_packed_is_refused_with_the_reason(tmp_path, task, record, settings, reason):
    with pytest.raises(ColoError, match=reason):
        load(tmp_path, [record] * 9, task, **settings)
