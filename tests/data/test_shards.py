"""Token shards are read as the ids that they hold, where they lie."""

import gzip
import pickle
from unittest import mock

import numpy as np
import pytest
import torch

from colo.comm.peers import SharedError
from colo.data import Data, shards
from colo.errors import ColoError
from colo.job import get_ready
from colo.job.trainer import train
from colo.models import Tiny
from colo.tasks import MaskedLM, TextClassification
from tests.data.helpers import epoch, load, write_jsonl
from tests.data.training import assert_trains_as_plainly, on_each_layout
from tests.harness import run_on_ranks
from tests.job import jobs

# As bytes, these are valid text.
IDS = np.random.default_rng(0).integers(32, 127, 100)
ROWS = IDS[:96].reshape(12, 8).tolist()


def llm_c(ids, magic=20240520, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, len(ids)
    return header.tobytes() + ids.astype(dtype).tobytes()


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.astype("<u2").tobytes())
    return path


def save(path, array):
    np.save(path, array)
    return path


def test_every_kind_of_shard_gives_the_same_rows_and_fingerprint(tmp_path):
    for number, piece in enumerate(np.split(IDS, [3, 50])):
        write(tmp_path / "pieces" / f"{number}.bin", piece)
    write(tmp_path / "pieces" / "meta.json", b"{}")
    sources = [
        (write(tmp_path / "bare.bin", IDS), {}),
        (write(tmp_path / "LOUD.BIN", IDS), {"streaming": True}),
        (write(tmp_path / "headless.npy", IDS), {}),
        (write(tmp_path / "bytes.bin", IDS.astype("u1").tobytes()), {"token_dtype": "uint8"}),
        (write(tmp_path / "wide.bin", IDS.astype("<i8").tobytes()), {"token_dtype": "int64"}),
        (write(tmp_path / "gpt2.bin", llm_c(IDS)), {}),
        (write(tmp_path / "llama3.bin", llm_c(IDS, 20240801, "<u4")), {}),
        (save(tmp_path / "int64.npy", IDS), {}),
        (save(tmp_path / "big_endian.npy", IDS.astype(">u4").reshape(2, 50)), {}),
        (tmp_path / "pieces", {}),
        (tmp_path / "pieces" / "*.bin", {}),
    ]
    corpora = [load(path, seq_len=8, cache_dir=str(tmp_path / "cache"), **more) for path, more in sources]
    for corpus in corpora:
        batch = epoch(pickle.loads(pickle.dumps(corpus)))
        assert batch["input_ids"].tolist() == batch["labels"].tolist() == ROWS
        assert corpus.fingerprint() == corpora[0].fingerprint()
    assert not (tmp_path / "cache").exists()
    assert load(write(tmp_path / "other.bin", IDS[::-1]), seq_len=8).fingerprint() != corpora[0].fingerprint()


def test_an_array_of_rows_keeps_its_rows(tmp_path):
    assert epoch(load(save(tmp_path / "rows.npy", np.array(ROWS))))["input_ids"].tolist() == ROWS


@pytest.mark.parametrize("names", [("train.bin", "val.bin"), ("web_train_000001.bin", "web_val_000000.bin")])
def test_the_folders_of_nanogpt_and_llm_c_are_divided_by_their_shards(tmp_path, names):
    write(tmp_path / names[0], IDS[:80])
    write(tmp_path / names[1], IDS[80:])
    for name in ("input.txt", "meta.pkl", "prepare.py", "readme.md"):
        write(tmp_path / name, b"not the data")
    corpus = load(tmp_path, seq_len=8, val_fraction=None)
    assert epoch(corpus)["input_ids"].tolist() == ROWS[:10]
    assert next(corpus.val_batches(9))["input_ids"].tolist() == ROWS[10:]


def test_a_stray_array_does_not_displace_a_folders_records(tmp_path, caplog):
    write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3]}])
    save(tmp_path / "embeddings.npy", np.zeros((2, 2)))
    assert epoch(load(tmp_path))["input_ids"].tolist() == [[1, 2, 3]]
    assert "embeddings.npy is passed over" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("odd.bin", b"abc", "odd length of 3 bytes"),
        ("empty.bin", b"", "no tokens"),
        ("short.bin", IDS[:7], "7 tokens, which do not fill one row"),
        ("large.bin", np.append(IDS, 131), r"large.bin, at token 100, holds the id 131.* 0 to 130"),
        ("wide.bin", IDS.astype("<u4").tobytes(), "token_dtype=uint32"),
        ("wider.bin", IDS.astype("<i8").tobytes(), "token_dtype=int64"),
        ("cut.bin", llm_c(IDS)[:-2], "header gives 100 tokens"),
        ("packed.bin.gz", gzip.compress(b"ab"), "Decompress"),
        ("pytorch_model.bin", b"PK\x03\x04abcd", "zip archive"),
        ("cut.npy", b"\x93NUMPY\x01\x00\x76", "not a whole NumPy file"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value[-5:] else "",
)
def test_a_bad_shard_is_refused_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(ColoError, match=cause):
        load(write(tmp_path / name, content), model=Tiny(vocab_size=131), seq_len=8)


def test_other_arrays_tasks_and_company_are_refused(tmp_path):
    arrays = {
        "float64": IDS / 2,
        "id -100": np.append(IDS, -100),
        "id 4294967297": np.append(IDS, 2**32 + 1),
        "Fortran": np.asfortranarray(ROWS),
        "object": np.array([[1], [2, 3]], object),
    }
    for cause, array in arrays.items():
        with pytest.raises(ColoError, match=cause):
            load(save(tmp_path / "array.npy", array))
    shard = write(tmp_path / "set" / "a.bin", IDS)
    with pytest.raises(ColoError, match="cannot train on"):
        load(shard, TextClassification())
    with pytest.raises(ColoError, match="special tokens"):
        load(shard, MaskedLM())
    assert epoch(load(shard, MaskedLM(), tokenizer="bytes"))["labels"].ne(-100).sum() == 15
    write(tmp_path / "set" / "b.txt", b"text")
    with pytest.raises(ColoError, match=r"b\.txt is no token shard"):
        load(tmp_path / "set" / "*")
    with pytest.raises(ColoError, match="token_dtype=float16"):
        Data(token_dtype="float16")


def test_a_huge_shard_is_sampled_from_end_to_end_and_pickles_small(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SPAN_TOKENS", 64)
    with (tmp_path / "huge.bin").open("wb") as stream:
        stream.seek(10**10 - 2)
        stream.write((300).to_bytes(2, "little"))
    with mock.patch.object(np, "memmap", side_effect=np.memmap) as memmap:
        corpus = load(tmp_path / "huge.bin", seq_len=100)
    assert sum(call.args[-1][0] for call in memmap.call_args_list) == shards.SPANS * 64
    assert (corpus.train_rows, corpus.largest_id) == (5 * 10**7, 300)
    assert corpus.train_batch(5 * 10**7 - 1, 1)["input_ids"].tolist() == [[0] * 99 + [300]]
    assert len(pickle.dumps(corpus)) < 5000


def _message_of_failure(ready):
    with pytest.raises(SharedError) as caught:
        train(ready)
    return str(caught.value)


def test_an_id_that_the_sample_missed_stops_every_rank_before_its_step(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SPANS", 2)
    monkeypatch.setattr(shards, "SPAN_TOKENS", 8)
    ids = IDS.copy()
    ids[0], ids[60] = 130, 131  # the second is in the second step, and only rank 1 reads it
    data = Data(path=str(write(tmp_path / "late.bin", ids)), seq_len=8, shuffle=False, val_fraction=0)
    monkeypatch.setattr("colo.data.id_limit._LEAST_VOCABULARY", 1)
    ready = get_ready(jobs.make_job(tmp_path / "run", data, mesh=2))
    first, second = run_on_ranks(2, _message_of_failure, ready)
    assert first == second and "late.bin, at token 60, holds the id 131" in first
    assert jobs.summary_of(tmp_path / "run")["error"] == first

    # A model that states no vocabulary is asked for its embedding.
    ready.corpus.fit_to(torch.nn.Embedding(132, 1))
    assert ready.corpus.train_batch(7, 1)["input_ids"].max() == 131


@on_each_layout
def test_training_on_shards_matches_a_plain_loop(tmp_path, layout):
    write(tmp_path / "data" / "train.bin", llm_c(IDS))
    write(tmp_path / "data" / "val.bin", IDS[1:41])
    data = Data(path=str(tmp_path / "data"), seq_len=8, shuffle=False)
    assert_trains_as_plainly(tmp_path / "run", data, ROWS + ROWS[:4], IDS[1:41].reshape(5, 8).tolist(), layout)
