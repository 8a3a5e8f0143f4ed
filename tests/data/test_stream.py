"""A stream gives the rows that the cache would, reads only as far as training has got, and resumes anywhere."""

import gzip
import json
import pickle
from collections import Counter
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
import torch

from colo.comm.peers import SharedError
from colo.data import Data, lanes, parts, tables
from colo.data.own_rows import OwnRows
from colo.errors import ColoError
from colo.models import Tiny
from colo.tasks import MaskedLM, Seq2Seq, TextClassification, streaming
from colo.tasks.preview import show_corpus
from colo.tasks.streaming import BlockEncoder
from tests.data.helpers import END, WORDS, epoch, load, save_tokenizer, write_jsonl
from tests.data.training import LAYOUTS, assert_resumes_on_other_meshes, assert_trains_as_plainly, unpadded_rows
from tests.grids import exhaustive
from tests.harness import run_on_ranks
from tests.job import jobs

TEXTS = [f"text {number} é{' la' * (number % 23)}" for number in range(300)]
RECORDS = [{"text": text} for text in TEXTS]
IDS = [[number // 100, number % 100, *[7] * (number % 5)] for number in range(400)]


@pytest.fixture(autouse=True)
def small_parts_and_blocks(monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 1000)
    monkeypatch.setattr(lanes, "BLOCK_CHARS", 200)


def stream(path, *args, **settings):
    return load(path, *args, streaming=True, **settings)


def rows_of(corpus, position, size):
    return unpadded_rows(corpus.train_batch(position, size))


def write_every_format(folder):
    lines = write_jsonl(folder / "a.jsonl", RECORDS).read_bytes()
    (folder / "windows.jsonl").write_bytes(b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n\r\n").rstrip())
    (folder / "returns.jsonl").write_bytes(lines.replace(b"\n", b"\r"))
    (folder / "wide.jsonl").write_bytes(lines.decode().encode("utf-16"))
    (folder / "lines.txt").write_bytes(lines)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    (folder / "list.jsonl").write_text(json.dumps(RECORDS, indent=1))
    (folder / "a.csv").write_text("id,text\n" + "".join(f"0,{text}\n" for text in TEXTS))
    (folder / "table.txt").write_text("id\ttext\n" + "".join(f"0\t{text}\n" for text in TEXTS))
    (folder / "prose.txt").write_bytes("\r\n".join(TEXTS).encode())
    (folder / "no_spaces.md").write_text("日本語" * 1500)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), folder / "a.parquet", row_group_size=70)
    return sorted(folder.iterdir())


def test_in_file_order_a_stream_gives_the_rows_of_the_cache_pass_after_pass(tmp_path):
    for path in [*write_every_format(tmp_path), tmp_path / "a.*"]:
        expected = unpadded_rows(epoch(load(path, seq_len=333)))
        assert rows_of(stream(path, seq_len=333), 0, 2 * len(expected)) == 2 * expected, path


def test_the_cuts_in_a_long_text_change_no_token_and_other_tasks_stream_too(tmp_path):
    save_tokenizer(tmp_path / "tokenizer", marks_start=True)
    (tmp_path / "long.txt").write_text(WORDS * 60)
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": text, "completion": text[:7]} for text in TEXTS[:40]])
    cases = [
        (tmp_path / "long.txt", None, {"tokenizer": str(tmp_path / "tokenizer")}),
        (tmp_path / "long.txt", MaskedLM(), {}),
        (pairs, None, {}),
        (pairs, Seq2Seq(), {}),
    ]
    for path, task, settings in cases:
        cached, streamed = load(path, task, **settings), stream(path, task, **settings)
        torch.testing.assert_close(streamed.train_batch(0, cached.train_rows), epoch(cached), rtol=0, atol=0)
        assert streamed.stop_token_ids == cached.stop_token_ids


def test_a_shuffled_pass_has_each_row_once_and_never_one_that_is_held_out(tmp_path):
    path = jobs.write_rows(tmp_path / "ids.jsonl", IDS)
    corpus = stream(path, shuffle=True, val_fraction=None, stream_lanes=3)
    assert unpadded_rows(next(corpus.val_batches(99))) == IDS[:20]
    first, second = rows_of(corpus, 0, 380), rows_of(corpus, 380, 380)
    assert sorted(first) == sorted(second) == IDS[20:]
    assert first != second != rows_of(stream(path, seed=1, shuffle=True, val_fraction=None, stream_lanes=3), 380, 380)
    assert max(first[:30]) > IDS[150] and not corpus.has_epochs
    assert show_corpus(corpus)["train"]["streamed"]


def test_a_stream_starts_without_reading_what_comes_later(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_LOOKED_AT", 2000)
    monkeypatch.setattr(tables, "_STREAM_SAMPLE", 50)
    lines = write_jsonl(tmp_path / "late.jsonl", RECORDS).read_text()
    (tmp_path / "late.jsonl").write_text(lines + "{broken\n")
    table = "text\tid\n" + "".join(f"{text}\t0\n" for text in TEXTS)
    (tmp_path / "late.tsv").write_text(table + '"a stray\t0\nquote"\t0\n')
    for name, cause in (("late.jsonl", r"from byte \d+, line \d+: this is not valid"), ("late.tsv", "line 302")):
        corpus = stream(tmp_path / name, seq_len=16, val_fraction=None)
        assert corpus.val_rows and corpus.example_batch(5000)["input_ids"].shape == (5000, 16)
        with pytest.raises(ColoError, match=cause):
            corpus.train_batch(0, 5000)


def _read_as_training_does(corpus, state, start, steps, size):
    """Each batch's rows, the state after each, and the number of records that this rank encoded."""
    corpus.restore(state)
    rows, states = [], []
    with mock.patch.object(BlockEncoder, "__call__", autospec=True, side_effect=BlockEncoder.__call__) as encode:
        for position in range(start, start + steps * size, size):
            batch = OwnRows(corpus.select_train(position, size), [range(size)], torch.device("cpu"))
            rows += unpadded_rows(batch.count(corpus.task.count_targets).take(range(size)))
            states.append(json.loads(json.dumps(corpus.state(position + size))))
    return rows, states, sum(len(call.args[1]) for call in encode.call_args_list)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "ids.jsonl"])
def test_a_resume_from_any_batch_encodes_only_what_is_near_it(tmp_path, name):
    write_every_format(tmp_path)
    jobs.write_rows(tmp_path / "ids.jsonl", IDS)
    corpus = stream(tmp_path / name, seq_len=250, shuffle=True, stream_lanes=3)
    size = 29 if name == "ids.jsonl" else 4
    rows, states, _ = _read_as_training_does(corpus, {}, 0, 32, size)
    assert any(state["group"]["pass"] for state in states)
    for step, state in enumerate(states[:-1], 1):
        again, _, encoded = _read_as_training_does(pickle.loads(pickle.dumps(corpus)), state, step * size, 1, size)
        assert again == rows[step * size : (step + 1) * size] and encoded < 130

    other = stream(tmp_path / "a.csv", seq_len=250)
    assert _read_as_training_does(other, states[9], 10 * size, 1, 1)[0] == rows_of(other, 0, 1)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"], ids=["many lanes", "one lane"])
def test_ranks_divide_the_encoding_between_them(tmp_path, name):
    write_every_format(tmp_path)
    corpus = stream(tmp_path / name, seq_len=50, shuffle=True, stream_lanes=4)
    rows, _, encoded = _read_as_training_does(corpus, {}, 0, 12, 50)
    for own_rows, _, own_encoded in run_on_ranks(2, _read_as_training_does, corpus, {}, 0, 12, 50):
        assert own_rows == rows and 0.35 < own_encoded / encoded < 0.65


def _message_of_failure(corpus):
    with pytest.raises(SharedError) as caught:
        _read_as_training_does(corpus, {}, 0, 50, 10)
    return str(caught.value)


def test_a_late_fault_reaches_every_rank(tmp_path):
    path = jobs.write_rows(tmp_path / "ids.jsonl", [*IDS[:99], [1, 300]])
    for model in (Tiny(vocab_size=131), Tiny()):
        first, second = run_on_ranks(2, _message_of_failure, stream(path, None, model))
        assert first == second and "300" in first and "ids.jsonl" in first


def test_training_on_a_stream_matches_a_plain_loop(tmp_path):
    rows, val_rows = jobs.make_rows(14), jobs.make_rows(3, seed=1)
    paths = jobs.write_rows(tmp_path / "a.jsonl", rows), jobs.write_rows(tmp_path / "b.jsonl", val_rows)
    data = Data(*paths, seq_len=16, shuffle=False, streaming=True)
    assert_trains_as_plainly(tmp_path / "run", data, rows + rows[:6], val_rows, LAYOUTS["tp"])


@pytest.mark.parametrize("mixed", [exhaustive(False), True], ids=["alone", "in a mixture"])
def test_a_stream_that_stops_twice_sees_the_rows_of_an_unbroken_run(tmp_path, mixed):
    path = jobs.write_rows(tmp_path / "ids.jsonl", IDS)
    source = {"path": path}
    if mixed:
        # The stream has no row in the first batch.
        cached = {"path": jobs.write_rows(tmp_path / "few.jsonl", jobs.make_rows(9)), "streaming": False, "weight": 8}
        source = {"mix": [cached, source]}
    assert_resumes_on_other_meshes(tmp_path, Data(**source, seq_len=16, streaming=True, stream_lanes=3))


def test_a_hub_dataset_is_streamed_and_one_on_disk_too(tmp_path, monkeypatch):
    import datasets

    (tmp_path / "hub").mkdir()
    for number in range(3):
        table = pyarrow.Table.from_pylist(RECORDS[100 * number : 100 * number + 100])
        pyarrow.parquet.write_table(table, tmp_path / "hub" / f"train-{number}.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["held"]}), tmp_path / "hub" / "validation-0.parquet")
    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "saved")
    load_dataset, asked = datasets.load_dataset, Counter()

    def from_hub(name, subset, **options):
        asked[name, subset, options["streaming"]] += 1
        return load_dataset(str(tmp_path / "hub"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_hub)
    expected = unpadded_rows(epoch(load(write_jsonl(tmp_path / "a.jsonl", RECORDS), seq_len=99)))
    corpus = pickle.loads(pickle.dumps(stream("someone/texts", seq_len=99, subset="en", val_fraction=None)))
    assert rows_of(corpus, 0, len(expected)) == expected
    assert unpadded_rows(next(corpus.val_batches(1))) == [[*b"held", END]]
    assert asked == {("someone/texts", "en", True): 2}
    assert rows_of(stream(tmp_path / "saved", seq_len=99), 0, len(expected)) == expected


def test_what_a_stream_cannot_do_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "short", "label": 0}])
    cases = {
        "numbers its classes": {"task": TextClassification()},
        "alphabet": {"tokenizer": "chars"},
        "data.pack=true": {"pack": True},
        "does not fill one row": {},
        "stream_lanes=0": {"stream_lanes": 0},
    }
    for cause, settings in cases.items():
        with pytest.raises(ColoError, match=cause):
            stream(path, **settings)
    with pytest.raises(ColoError, match=r"needs a data\.path"):
        stream(None)
    with pytest.raises(ColoError, match="a target to learn"):
        stream(write_jsonl(tmp_path / "b.jsonl", [{"prompt": "a long prompt", "completion": "b"}]), seq_len=4)
