import bz2
import csv
import gzip
import io
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from colo.data import json_files, rows, tables, text
from colo.errors import ColoError
from colo.tasks import TextClassification
from tests.data.helpers import END, epoch, labelled_texts, load, write_jsonl

PAIRS = [("Café au lait", "good"), ('two\nlines, "quoted"; here', "bad"), ("one\u2028line\x85still", "good")]
RECORDS = [{"text": text, "label": label} for text, label in PAIRS]


def classify(path, **settings):
    return labelled_texts(load(path, TextClassification(), **settings))


def table(cells, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows(cells)
    return out.getvalue()


CLEAN = {
    "jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "json": json.dumps(RECORDS, indent=2, ensure_ascii=False) + "\n",
    "csv": table([("text", "label"), *PAIRS]),
    "tsv": table([("text", "label"), *PAIRS], delimiter="\t"),
}
SAVED = {
    "clean": lambda name, text: (name, text.encode()),
    "byte-order mark": lambda name, text: (name, text.encode("utf-8-sig")),
    "utf-16": lambda name, text: (name, text.encode("utf-16")),
    "utf-16 big-endian": lambda name, text: (name, ("\ufeff" + text).encode("utf-16-be")),
    "crlf": lambda name, text: (name, text.replace("\n", "\r\n").encode()),
    "blank lines at the end": lambda name, text: (name, (text + "\n\n").encode()),
    "no final newline": lambda name, text: (name, text.rstrip("\n").encode()),
    "upper-case suffix": lambda name, text: (name.upper(), text.encode()),
    "gzip": lambda name, text: (name + ".GZ", gzip.compress(text.encode("utf-16"))),
    "bzip2": lambda name, text: (name + ".bz2", bz2.compress(text.encode())),
}


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("suffix", CLEAN)
def test_records_read_the_same_however_they_were_saved(tmp_path, suffix, how):
    assert classify(save(tmp_path, *SAVED[how](f"rows.{suffix}", CLEAN[suffix]))) == PAIRS


@pytest.mark.parametrize("how", SAVED)
def test_plain_text_gives_the_same_tokens_however_it_was_saved(tmp_path, how):
    story = "Café\u2028au lait\n\nand more\n"
    corpus = load(save(tmp_path, *SAVED[how]("story.txt", story)))
    assert epoch(corpus)["input_ids"].tolist() == [[*story.encode(), END]]


@pytest.mark.parametrize(
    "name, content",
    [
        ("blank.jsonl", "\n" + CLEAN["jsonl"].replace("}\n", "}\n\n  \n")),
        ("lines.json", CLEAN["jsonl"]),
        ("list.jsonl", CLEAN["json"]),
        ("wrapped.json", json.dumps({"version": 1, "data": RECORDS})),
        ("columns.json", json.dumps({key: [record[key] for record in RECORDS] for key in RECORDS[0]})),
        ("pandas.json", json.dumps({key: {i: each[key] for i, each in enumerate(RECORDS)} for key in RECORDS[0]})),
        ("keys.jsonl", CLEAN["jsonl"].replace('"text"', '" Text"')),
        ("semicolons.csv", table([("text", "label"), *PAIRS], delimiter=";")),
        ("tabs.csv", CLEAN["tsv"]),
        ("unicode_text.txt", CLEAN["tsv"]),
        ("title.csv", "Reviews, 2024\n\n" + CLEAN["csv"]),
        ("padded_title.csv", "Reviews;\n;\n" + table([("text", "label"), *PAIRS], delimiter=";")),
        ("excel.csv", "sep=|\n" + table([("text", "label"), *PAIRS], delimiter="|")),
        ("capitals.csv", table([("Text", "LABEL"), *PAIRS])),
        ("spaces.csv", table([(" text ", " label "), *PAIRS])),
        ("padded.csv", "id, label, text\n" + "".join(f"1, {label}, {table([[text]])}" for text, label in PAIRS)),
        (
            "padded_unless_quoted.csv",
            f'label, text\ngood, Café au lait\nbad,{table([PAIRS[1][:1]])}good,"{PAIRS[2][0]}"',
        ),
        ("index.csv", table([("", "label", "text"), *((i, label, text) for i, (text, label) in enumerate(PAIRS))])),
        ("empty_cells.csv", table([("text", "label", ""), ("", "", ""), *((*pair, "") for pair in PAIRS), ()])),
        ("joined.csv", table([("text", "label"), PAIRS[0], ("text", "label"), *PAIRS[1:]])),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_an_ordinary_file_gives_the_rows_of_a_clean_one(tmp_path, name, content):
    assert classify(save(tmp_path, name, content)) == PAIRS


@pytest.mark.parametrize("delimiter", ",\t")
def test_cells_stay_as_typed(tmp_path, delimiter):
    cells = ["null", "NA", "007", "1e3", "True", " lead", "a\nb", "x" * 200_000]
    pairs = [(cell, ["NA", "007"][i % 2]) for i, cell in enumerate(cells)]
    path = save(tmp_path, "rows.csv", table([("text", "label"), *pairs], delimiter=delimiter))
    assert classify(path, seq_len=200_000) == pairs


cell = st.text(st.sampled_from("ab ,;|\t\n\"'é\u2028"), min_size=1, max_size=8).filter(str.strip)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(cell, min_size=2, max_size=5), st.sampled_from(",;|"))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, cells, delimiter):
    pairs = [(text, "xy"[i % 2]) for i, text in enumerate(cells)]
    assert classify(save(tmp_path, "rows.csv", table([("text", "label"), *pairs], delimiter=delimiter))) == pairs


def test_a_json_list_is_read_whatever_the_block_boundaries(tmp_path, monkeypatch):
    for size in (1, 2, 7):
        monkeypatch.setattr(json_files, "_BLOCK_CHARS", size)
        content = json.dumps([{**record, "n": [1.5e10, None, size]} for record in RECORDS], indent=size % 2 or None)
        assert classify(save(tmp_path, "rows.json", content)) == PAIRS


def test_stray_quotes_in_tsv_do_not_swallow_rows(tmp_path):
    pairs = [('"an opening', "a"), ('"well" said', "b"), ("plain", "a")]
    content = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in pairs)
    assert classify(save(tmp_path, "rows.tsv", content)) == pairs


def test_tsv_with_two_whole_readings_is_refused_until_told(tmp_path):
    path = save(tmp_path, "rows.tsv", 'text\tlabel\n"one\ta\ntwo"\tb\nthree\ta\n')
    with pytest.raises(ColoError, match=r"line 2.*data\.quoted"):
        classify(path)
    assert classify(path, quoted=False) == [('"one', "a"), ('two"', "b"), ("three", "a")]
    assert classify(path, quoted=True) == [("one\ta\ntwo", "b"), ("three", "a")]


def test_a_tsv_with_every_cell_quoted_may_have_an_empty_row(tmp_path):
    cells = [("text", "label"), ("one", "a"), ("", ""), ("two", "b")]
    path = save(tmp_path, "rows.tsv", table(cells, delimiter="\t", quoting=csv.QUOTE_ALL))
    assert classify(path) == [("one", "a"), ("two", "b")]


def test_a_lone_column_keeps_its_commas(tmp_path):
    corpus = load(save(tmp_path, "rows.csv", 'text\none, two; three\n"four\nfive"\n'))
    assert epoch(corpus)["input_ids"].tolist() == [[*b"one, two; three", END, *b"four\nfive", END]]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.jsonl", '{"text": "a", "label": 0}\n\n{"text": "b", \n{"text": "c", "label": 1}\n', "not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": 0}\n\n[1, 2]\n', "must be an object"),
        ("a.jsonl", '{"text": "a", "label": 0}\n\n{"txet": "b", "label": 1}\n', "'txet'"),
        ("a.jsonl", '{"text": "a", "label": 0}\n\n{"text": ["b"], "label": 1}\n', "must be text"),
        ("a.jsonl", '{"text": "a", "label": 0}\n\n{"text": "\\ud83d", "label": 1}\n', "half of a character"),
        ("a.jsonl", '{"text": "a", "label": 0}\n\n{"text": "b", "label": null}\n', "no label"),
        ("a.jsonl", '{"text": "a", "label": 0}\n\n{"text": "b", "label": 0.25}\n', "score"),
        ("a.jsonl", '{"text": "a", "label": 0}\n\n' + "[" * 100_000, "not valid JSON"),
        ("a.json", '[\n{"text": "a", "label": 0},\n{"text": b, "label": 1}\n]', "not valid JSON"),
        ("a.json", '[\n{"text": "a", "label": 0},\n{"text": "b", "label": 1}', "not valid JSON"),
        ("a.csv", "text,label\na,0\nb, and c,1\n", "3 cells"),
        ("a.csv", "text,label\na,0\nb\n", "1 cells"),
        ("a.csv", 'text,label\na,0\n"b,1\nc,0\n', "quote"),
        ("a.tsv", "text\tlabel\na\t0\nb\tc\t1\n", "3 cells"),
        ("a.csv", "text,label\na,0\ncafé,1\n".encode("cp1252"), "data.encoding"),
    ],
    ids=range(15),
)
def test_a_broken_line_3_is_named_with_its_file(tmp_path, name, content, cause):
    with pytest.raises(ColoError, match=f"{name}, line 3: .*{cause}"):
        classify(save(tmp_path, name, content))


def test_a_named_encoding_is_used(tmp_path):
    path = save(tmp_path, "a.csv", "text,label\na,x\ncafé,y\n".encode("cp1252"))
    assert classify(path, encoding="cp1252") == [("a", "x"), ("café", "y")]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", "My reviews\nbody;stars\ngood;5\nbad;1\n"),
        ("a.jsonl", '{"body": "good", "stars": 5}\n{"body": "bad", "stars": 1}\n'),
    ],
)
def test_a_wrong_column_name_lists_the_columns_that_exist(tmp_path, name, content):
    path = save(tmp_path, name, content)
    with pytest.raises(ColoError, match=r"'body', 'stars'.*data\.text_column"):
        classify(path)
    with pytest.raises(ColoError, match=r"'body', 'stars'.*'bdy'"):
        classify(path, text_column="bdy", label_column="stars")
    assert classify(path, text_column="body", label_column="Stars") == [("good", "5"), ("bad", "1")]


def test_a_cell_that_says_text_is_not_taken_for_the_header(tmp_path):
    with pytest.raises(ColoError, match="'type', 'content'"):
        load(save(tmp_path, "a.csv", "type,content\ntext,hello\ntext,there\n"))


def test_two_columns_that_could_be_the_text_are_refused(tmp_path):
    with pytest.raises(ColoError, match="'Text' and 'TEXT'"):
        classify(save(tmp_path, "a.csv", "Text,TEXT,label\na,b,0\n"))


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", json.dumps({"text": "x" * 5000})),
        ("a.json", json.dumps([{"text": "x" * 500_000}])),
        ("a.csv", 'id,text\n1,"' + "never closed\n" * 500),
    ],
    ids=["jsonl", "json", "csv"],
)
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, name, content):
    for module in (rows, text, tables, json_files):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 1000)
    with pytest.raises(ColoError, match=r"line \d: .*limit of 1,000"):
        load(save(tmp_path, name, content))


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.txt", "", "no rows"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text,label\n,x\n,y\n", "text is empty in all 2 rows"),
        ("a.jsonl.gz", gzip.compress(CLEAN["jsonl"].encode())[:-12], "cannot be read"),
        ("a.parquet", "not parquet", "Parquet"),
        ("a.xlsx", "PK", "cannot read .xlsx"),
        ("a.dat", b"abcde\nf\0\1\2", "line 2: a zero byte"),
    ],
    ids=range(7),
)
def test_a_file_with_nothing_to_read_is_refused_by_name(tmp_path, name, content, cause):
    with pytest.raises(ColoError, match=f"{name}.*{cause}"):
        load(save(tmp_path, name, content))


def test_parquet_gives_the_same_rows(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet", row_group_size=2)
    assert classify(tmp_path / "a.parquet") == PAIRS
    with pytest.raises(ColoError, match="'text', 'label'"):
        classify(tmp_path / "a.parquet", text_column="body")


def test_a_folder_and_a_glob_read_their_files_in_order(tmp_path):
    folder = tmp_path / "corpus [v1]"
    (folder / "b").mkdir(parents=True)
    write_jsonl(folder / "a.jsonl", RECORDS[:1])
    save(folder / "b", "c.csv", table([("text", "label"), *PAIRS[1:]]))
    for name in ("README.md", ".DS_Store", "notes.xlsx"):
        save(folder, name, "not data")
    assert classify(folder) == PAIRS
    assert classify(f"{tmp_path}/*/**/*.csv") == PAIRS[1:]
    with pytest.raises(ColoError, match=re.escape("*.tsv matches no file")):
        classify(f"{tmp_path}/*.tsv")


def test_a_link_to_a_missing_file_is_refused_by_name(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", RECORDS)
    (tmp_path / "b.jsonl").symlink_to(tmp_path / "not fetched")
    with pytest.raises(ColoError, match=r"b\.jsonl cannot be read"):
        classify(tmp_path)


def test_a_folder_of_splits_does_not_train_on_its_test_rows(tmp_path):
    for name, records in {"train-00": RECORDS, "dev": RECORDS[:2], "test": RECORDS[:1]}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", records)
    corpus = load(tmp_path, TextClassification(), val_fraction=None)
    assert (labelled_texts(corpus), corpus.val_rows) == (PAIRS, 2)
    assert load(tmp_path, TextClassification(), val_split="test").val_rows == 1
    with pytest.raises(ColoError, match=r"no split 'extra'.*'dev'"):
        load(tmp_path, split="extra")


def test_a_folder_whose_test_rows_are_trained_on_says_why(tmp_path, caplog):
    for name in ("training", "testing"):
        write_jsonl(tmp_path / f"{name}.jsonl", RECORDS)
    assert classify(tmp_path) == PAIRS
    write_jsonl(tmp_path / "more.jsonl", RECORDS)
    assert classify(tmp_path) == PAIRS * 3
    assert "more.jsonl names no split" in caplog.text


def test_a_dataset_keeps_its_splits_and_its_class_order(tmp_path, monkeypatch):
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["good", "bad"]))
    train = datasets.Dataset.from_list(RECORDS).cast(features)
    datasets.DatasetDict(train=train, validation=train.select([1])).save_to_disk(tmp_path / "saved")
    asked = []

    def from_hub(*name, **options):
        asked.append(name)
        return datasets.load_from_disk(tmp_path / "saved")

    monkeypatch.setattr(datasets, "load_dataset", from_hub)
    for path in (tmp_path / "saved", "someone/reviews"):
        corpus = load(path, TextClassification(), val_fraction=None, subset="en")
        assert (labelled_texts(corpus), corpus.label_names) == (PAIRS, ("good", "bad"))
        assert [batch["labels"].tolist() for batch in corpus.val_batches(4)] == [[1]]
    assert asked == [("someone/reviews", "en")]


def test_datasets_small_enough_to_be_held_in_memory_do_not_share_a_cache(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "IN_MEMORY_MAX_SIZE", 10**9)
    for word in ("one", "two"):
        datasets.Dataset.from_dict({"text": [word]}).save_to_disk(tmp_path / word)
        assert epoch(load(tmp_path / word))["input_ids"].tolist() == [[*word.encode(), END]]
