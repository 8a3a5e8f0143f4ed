import multiprocessing
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from colo.data import Data, limits, text
from colo.data.cache import cached
from colo.data.order import permute
from colo.errors import ColoError
from colo.models import Tiny
from colo.tasks import CausalLM, ImageClassification, TextClassification, encode, example_batch
from tests.data.helpers import END, WORDS, epoch, load, save_tokenizer, write_jsonl


@pytest.fixture
def numbered(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [row, 1]} for row in range(20)])


def numbers(batch):
    return batch["input_ids"][:, 0].tolist()


@pytest.mark.parametrize("count", [1, 2, 3, 63, 64, 65, 1000, 4097])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(permute(np.arange(count), count, "key")) == list(range(count))


def test_the_shuffle_favours_no_place():
    counts = np.bincount([permute(np.arange(1), 5, str(key))[0] for key in range(300)], minlength=5)
    assert ((counts - 60) ** 2 / 60).sum() < 18.5  # chi-squared with 4 degrees of freedom, p = 0.001
    assert abs(np.corrcoef(np.arange(5000), permute(np.arange(5000), 5000, "key"))[0, 1]) < 0.05


def test_without_shuffling_rows_come_in_file_order_and_wrap_round(numbered):
    assert numbers(load(numbered).train_batch(16, 8)) == [16, 17, 18, 19, 0, 1, 2, 3]


def test_each_epoch_has_every_row_in_an_order_of_its_own(numbered):
    stream = numbers(load(numbered, shuffle=True).train_batch(0, 60))
    epochs = [stream[:20], stream[20:40], stream[40:]]
    assert all(sorted(each) == list(range(20)) for each in epochs)
    assert len({*map(tuple, epochs), tuple(range(20))}) == 4
    assert stream != numbers(load(numbered, shuffle=True, seed=1).train_batch(0, 60))


def test_the_stream_is_the_same_from_any_position_at_any_batch_size(numbered):
    corpus = load(numbered, shuffle=True)
    copy = pickle.loads(pickle.dumps(corpus))
    pieces = [numbers(copy.train_batch(position, 7)) for position in reversed(range(0, 49, 7))]
    assert [row for piece in reversed(pieces) for row in piece] == numbers(corpus.train_batch(0, 49))


@pytest.mark.parametrize("shuffle", [False, True])
def test_validation_rows_are_apart_come_once_and_ignore_the_seed(numbered, shuffle):
    corpora = [load(numbered, shuffle=shuffle, val_fraction=0.35, seed=seed) for seed in (0, 1)]
    held = [[row for batch in corpus.val_batches(4) for row in numbers(batch)] for corpus in corpora]
    assert held[0] == held[1] and len(held[0]) == corpora[0].val_rows == 7
    assert sorted(held[0] + numbers(epoch(corpora[0]))) == list(range(20))
    assert (held[0] == list(range(13, 20))) == (not shuffle)


def test_packed_text_holds_out_its_end(tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghijklmnopqrst")
    corpus = load(tmp_path / "a.txt", seq_len=4, val_fraction=0.2, shuffle=True)
    (batch,) = corpus.val_batches(8)
    assert batch.keys() == {"input_ids", "labels"} and batch["labels"] is not batch["input_ids"]
    assert bytes(batch["labels"][0].tolist()) == b"qrst"


def test_text_that_does_not_fill_a_row_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("abc")
    with pytest.raises(ColoError, match=r"5 tokens.*64"):
        load(tmp_path / "a.txt", seq_len=64)


def test_the_default_corpus_is_real_text_with_no_path():
    corpus = load(None, val_fraction=None)
    assert corpus.train_rows > 1000 and corpus.val_rows > 0
    assert b"statement" in bytes(corpus.train_batch(0, 50)["input_ids"].flatten().tolist())
    assert len(pickle.dumps(corpus)) < 4000


def test_chars_has_exactly_the_characters_of_the_text(tmp_path):
    (tmp_path / "a.txt").write_text("béb a\n", encoding="utf-8")
    corpus = load(tmp_path / "a.txt", tokenizer="chars")
    assert corpus.encoding.tokenizer.vocab_size == 5
    assert epoch(corpus)["input_ids"].tolist() == [[3, 4, 3, 1, 2, 0]]


@pytest.mark.parametrize("marks_start", [False, True])
def test_a_long_text_gets_the_tokens_that_it_would_get_whole(tmp_path, monkeypatch, marks_start):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", 300 - 240 * marks_start, marks_start=marks_start)
    monkeypatch.setattr(text, "PIECE_CHARS", 37)
    (tmp_path / "a.txt").write_text(WORDS * 20)
    expected = [*tokenizer(WORDS * 20).input_ids, tokenizer.eos_token_id]
    for path in (tmp_path / "a.txt", write_jsonl(tmp_path / "a.jsonl", [{"text": WORDS * 20}])):
        corpus = load(path, tokenizer=str(tmp_path / "tokenizer"), seq_len=len(expected))
        assert epoch(corpus)["input_ids"].tolist() == [expected]


def test_a_second_load_encodes_nothing(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "abcdef"}])
    first = epoch(load(path, seq_len=2))
    monkeypatch.setattr(encode, "pack", None)
    assert torch.equal(epoch(load(path.rename(tmp_path / "b.jsonl"), seq_len=2))["input_ids"], first["input_ids"])


def test_a_store_of_facts_and_no_rows_is_made_once(tmp_path):
    scans = []
    for _ in range(2):
        cached(tmp_path, "alphabet", lambda facts: scans.append(facts) or [])
    assert len(scans) == 1


def test_an_edit_at_the_same_size_and_time_rebuilds_the_cache(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "abc"}])
    before, status = load(path), path.stat()
    write_jsonl(path, [{"text": "abd"}])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = load(path)
    assert epoch(after)["input_ids"].tolist() == [[*b"abd", END]]
    assert after.fingerprint() != before.fingerprint()


def test_the_fingerprint_follows_the_rows_and_not_the_file(tmp_path):
    (tmp_path / "a.csv").write_text("Text\r\nabc\r\n")
    assert load(tmp_path / "a.csv").fingerprint() == load(write_jsonl(tmp_path / "b.jsonl", ["abc"])).fingerprint()


def test_another_tokenizer_in_the_same_folder_rebuilds_the_cache(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": WORDS}])
    for size in (265, 300):
        tokenizer = save_tokenizer(tmp_path / "tokenizer", size)
        corpus = load(path, tokenizer=str(tmp_path / "tokenizer"))
        assert epoch(corpus)["input_ids"].tolist() == [[*tokenizer(WORDS).input_ids, 1]]


@pytest.mark.parametrize("damage", [b"", b"xyz\xff"])
def test_a_damaged_cache_is_rebuilt(tmp_path, damage):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "abc"}])
    (load(path, cache_dir=str(tmp_path / "cache")).train.store.folder / "input_ids.values").write_bytes(damage)
    assert epoch(load(path, cache_dir=str(tmp_path / "cache")))["input_ids"].tolist() == [[*b"abc", END]]


def _fill_cache(root, barrier, results):
    def rows(facts):
        with (root / "builders").open("a") as log:
            log.write("x")
        for row in range(5000):
            yield {"ids": np.array([row])}

    barrier.wait()
    results.put(cached(root, "key", rows).values("ids").tolist() == list(range(5000)))


def test_jobs_on_a_cold_cache_build_it_once(tmp_path):
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(3), context.Queue()
    jobs = [context.Process(target=_fill_cache, args=(tmp_path, barrier, results)) for _ in range(3)]
    for job in jobs:
        job.start()
    assert [results.get(timeout=60) for _ in jobs] == [True] * 3
    for job in jobs:
        job.join()
    assert (tmp_path / "builders").read_text() == "x"


def test_a_failed_encoding_leaves_no_store(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "abc"}, {"text": []}])
    with pytest.raises(ColoError, match="line 2"):
        load(path, cache_dir=str(tmp_path / "cache"))
    assert not [entry for entry in (tmp_path / "cache").iterdir() if entry.is_dir()]


def test_a_cache_that_cannot_be_written_names_the_cure(numbered):
    with pytest.raises(ColoError, match=r"data\.cache_dir"):
        load(numbered, cache_dir=str(numbered / "inside a file"))


@pytest.mark.parametrize("suffix", ["txt", "json"])
def test_heap_memory_does_not_grow_with_the_corpus(tmp_path, suffix):
    peaks = []
    for megabytes in (2, 12):
        path = tmp_path / f"{megabytes}.{suffix}"
        path.write_text("[" + ",".join(['{"text": "' + "a few words " * 830 + '"}'] * 100 * megabytes) + "]")
        tracemalloc.start()
        load(path, shuffle=True).train_batch(10**6, 8)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**19


def test_the_example_batch_is_as_long_as_any_row(tmp_path):
    train = write_jsonl(tmp_path / "a.jsonl", [{"text": "ab", "label": 0}, {"text": "abcd", "label": 1}])
    val = write_jsonl(tmp_path / "b.jsonl", [{"text": "abcdefg", "label": 1}])
    corpus = load(train, TextClassification(), val_path=str(val))
    shapes = {name: tuple(value.shape) for name, value in corpus.example_batch(5).items()}
    assert shapes == {"input_ids": (5, 7), "attention_mask": (5, 7), "labels": (5,)}
    assert corpus.seq_len == 7 and corpus.count_tokens(epoch(corpus)) == 6


def test_ids_that_the_model_lacks_are_refused(tmp_path):
    with pytest.raises(ColoError, match=r"up to 255.*vocabulary is 100"):
        load(write_jsonl(tmp_path / "a.jsonl", [{"text": "abc"}]), model=Tiny(vocab_size=100))


@pytest.mark.parametrize(
    "setting", [{"val_fraction": 1}, {"val_fraction": -0.1}, {"seq_len": 1}, {"delimiter": "ab"}, {"encoding": "x"}]
)
def test_an_impossible_setting_is_refused_by_name(setting):
    with pytest.raises(ColoError, match=f"data.{next(iter(setting))}"):
        Data(**setting)


def test_a_size_past_its_limit_is_refused_before_any_memory_is_taken(numbered, monkeypatch):
    with pytest.raises(ColoError, match=r"data\.seq_len=100000000 is past the limit"):
        Data(seq_len=10**8)
    with pytest.raises(ColoError, match=r"task\.image_size=100000 is past the limit"):
        ImageClassification(image_size=10**5)
    with pytest.raises(ColoError, match=r"train\.batch_size=1000000000 is past the limit"):
        load(numbered).example_batch(10**9)

    # A row of 2 ids takes 48 bytes, with its labels and its mask.
    monkeypatch.setattr(limits, "memory_bytes", lambda: 2 * 48 * 100)
    assert len(load(numbered).example_batch(100)["input_ids"]) == 100
    with pytest.raises(ColoError, match=r"101 rows.*Lower train\.batch_size"):
        load(numbered).example_batch(101)
    with pytest.raises(ColoError, match=r"100 rows.*data\.seq_len"):
        example_batch(Data(), CausalLM(), Tiny(), 100)
