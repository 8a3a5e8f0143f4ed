"""Tables as pandas, `datasets`, R and spreadsheets save them."""

import contextlib
import csv

import numpy as np
import pandas
import pytest

from colo.errors import ColoError
from colo.tasks import TextClassification
from tests.data.helpers import END, epoch, labelled_texts, load

PAIRS = [('Café, "au" lait', "1"), ("C:\\new; folder", "0"), ("two\nlines", "1")]
FRAME = pandas.DataFrame([(text, int(label)) for text, label in PAIRS], columns=["text", "label"])
NAMED_ROWS = FRAME.set_axis(["x", "y", "z"])
RETYPED = FRAME.astype({"text": "category", "label": float})


def classify(path, **settings):
    return labelled_texts(load(path, TextClassification(), **settings))


def as_dataset():
    import datasets

    return datasets.Dataset.from_pandas(FRAME)


SAVERS = {
    **{
        f"{orient}.json": lambda path, orient=orient: FRAME.to_json(path, orient=orient)
        for orient in ("columns", "index", "records", "split", "table")
    },
    "named columns.json": NAMED_ROWS.to_json,
    "named index.json": lambda path: NAMED_ROWS.to_json(path, orient="index"),
    "lines.jl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "lines.jsonl.txt": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "index.csv": FRAME.to_csv,
    "unlabelled index.csv": lambda path: FRAME.to_csv(path, index_label=False),
    "windows.csv": lambda path: FRAME.to_csv(path, lineterminator="\r\r\n", encoding="utf-8-sig"),
    "german.csv": lambda path: RETYPED.to_csv(path, sep=";", decimal=","),
    "quoted.tsv": lambda path: FRAME.to_csv(path, sep="\t", quoting=csv.QUOTE_NONNUMERIC),
    "unicode text.txt": lambda path: FRAME.to_csv(path, sep="\t", encoding="utf-16", index=False),
    "index.parquet": NAMED_ROWS.to_parquet,
    "retyped.parquet": RETYPED.to_parquet,
    "bytes.parquet": lambda path: FRAME.assign(text=FRAME.text.str.encode("utf-8")).to_parquet(path),
    "capitals.PARQUET": FRAME.rename(columns=lambda name: f" {name.title()}").to_parquet,
    "frame.feather": FRAME.to_feather,
    "datasets.csv": lambda path: as_dataset().to_csv(path, batch_size=2),
    "datasets.jsonl": lambda path: as_dataset().to_json(path, batch_size=2),
    "datasets.parquet": lambda path: as_dataset().to_parquet(path, batch_size=2),
    "folder of saved splits": lambda path: [as_dataset().save_to_disk(path / split) for split in ("train", "test")],
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_table_reads_the_same_however_pandas_or_datasets_saved_it(tmp_path, name):
    SAVERS[name](tmp_path / name)
    assert classify(tmp_path / name) == PAIRS


def written_by_r(sep, quote='\\"', row_names=True, corner=()):
    lines = [[*corner, '"text"', '"label"']]
    for number, (text, label) in enumerate(PAIRS, 1):
        lines.append([f'"{number}"'] * row_names + ['"' + text.replace('"', quote) + '"', label])
    return "".join(sep.join(cells) + "\n" for cells in lines)


@pytest.mark.parametrize(
    "name, content",
    [
        ("write.table.txt", written_by_r(" ")),
        ("tabs.tsv", written_by_r("\t")),
        ("commas.csv", written_by_r(",")),
        ("no row names.tsv", written_by_r("\t", row_names=False)),
        ("write.csv", written_by_r(",", '""', corner=['""'])),
        ("write.csv2.csv", written_by_r(";", '""', corner=['""'])),
    ],
    ids=range(6),
)
def test_a_table_reads_the_same_however_r_saved_it(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert classify(tmp_path / name) == PAIRS


def test_a_stray_comma_in_every_row_is_not_taken_for_row_names(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nwell, good,1\nno, bad,0\n")
    with pytest.raises(ColoError, match="line 2: 3 cells"):
        classify(tmp_path / "a.csv")


def test_a_second_header_is_no_row_and_may_not_move_the_columns(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,1\n Text ,LABEL,\nb,0\n")
    assert classify(tmp_path / "a.csv") == [("a", "1"), ("b", "0")]
    (tmp_path / "a.csv").write_text("text,label\na,1\nlabel,text\n0,b\n")
    with pytest.raises(ColoError, match="line 3: a second header"):
        classify(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", "Text\n\nid,text\n1,a\n2,b\n"),
        ("a.csv", "Text;\nBy the editor;\n;\nid;text\n1;a\n2;b\n"),
        ("a.csv", "Text\n\ntext\na\nb\n"),
        ("a.txt", "id\ttext\n1\ta\n2\tb\n"),
        ("a.jl", '{"text": "a"}\n{"text": "b"}\n'),
        ("a", '[\n  {"text": "a"},\n  {"text": "b"}\n]'),
    ],
    ids=range(6),
)
def test_a_files_layout_is_never_trained_on_as_text(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert epoch(load(tmp_path / name))["input_ids"].tolist() == [[*b"a", END, *b"b", END]]


@pytest.mark.parametrize(
    "content", ["Dear reader, text\nis all, or, nearly.\n", '{"a": 1}\n', "[1] A note.\n", "text\na\n"]
)
def test_text_that_only_resembles_records_stays_text(tmp_path, content):
    (tmp_path / "a.txt").write_text(content)
    assert epoch(load(tmp_path / "a.txt"))["input_ids"].tolist() == [[*content.encode(), END]]


def test_ids_are_read_as_numpy_prints_them_unless_it_left_some_out(tmp_path):
    ids = np.arange(40)
    pandas.DataFrame({"input_ids": [ids], "labels": [np.where(ids < 9, -100, ids)]}).to_csv(tmp_path / "a.csv")
    assert epoch(load(tmp_path / "a.csv"))["labels"].tolist() == [[-100] * 9 + list(range(9, 40))]
    pandas.DataFrame({"input_ids": [np.ones(2000, int)]}).to_csv(tmp_path / "a.csv")
    with pytest.raises(ColoError, match="in place of its middle"):
        load(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "content, rows",
    [
        ("Reviews, 2024\n\ntext;label\nyes, good;1\nno, bad;0\n", [("yes, good", "1"), ("no, bad", "0")]),
        ("text\tlabel\nwell, 'so', good\t1\nno, 'not', bad\t0\n", [("well, 'so', good", "1"), ("no, 'not', bad", "0")]),
    ],
    ids=["a title", "apostrophes"],
)
def test_the_header_tells_the_delimiter_where_the_standard_librarys_sniffer_errs(tmp_path, content, rows):
    """This is why `table_header.py` exists."""
    with contextlib.suppress(csv.Error):  # it gives up, or picks the comma
        assert csv.Sniffer().sniff(content, delimiters=",\t;|").delimiter == ","
    (tmp_path / "a.csv").write_text(content)
    assert classify(tmp_path / "a.csv") == rows
