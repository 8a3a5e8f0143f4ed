import pytest
from PIL import Image

from colo.tasks import CausalLM, ImageClassification, MaskedLM, Seq2Seq, TextClassification
from colo.tasks.preview import show_corpus
from tests.cli_harness import run_cli
from tests.data.helpers import load, write_jsonl


@pytest.mark.parametrize(
    "task, records, row, figures",
    [
        (
            CausalLM(),
            [{"prompt": "2+2=", "completion": "4"}, {"prompt": "a", "completion": "b"}],
            "2+2=⟦4<|end|>⟧",
            (2, 9, 4),
        ),
        (CausalLM(), [{"text": "a\x1bc"}], "a⟦\\x1bc<|end|>⟧", (1, 4, 3)),
        (CausalLM(), [{"input_ids": [5, 6, 7], "labels": [5, -100, 7]}], " 5 6 ⟦ 7 ⟧", (1, 3, 1)),
        (MaskedLM(), [{"input_ids": [5, 6], "labels": [9, -100]}], "⟦ 9 ⟧ 6 ", (1, 2, 1)),
        (Seq2Seq(), [{"source": "ab", "target": "c"}], "ab<|end|> -> ⟦c<|end|>⟧", (1, 5, 2)),
        (TextClassification(), [{"text": "ab", "label": "x"}, {"text": "c", "label": "y"}], "ab -> ⟦x⟧", (2, 3, 2)),
    ],
    ids=range(6),
)
def test_the_preview_marks_the_targets_and_counts_them(tmp_path, capsys, task, records, row, figures):
    shown = show_corpus(load(write_jsonl(tmp_path / "a.jsonl", records), task))["train"]
    assert row in capsys.readouterr().out.splitlines()
    assert (shown["rows"], shown["tokens"], shown["targets"]) == figures


def test_the_preview_of_images_counts_each_class(tmp_path, capsys):
    for name in ("cat/a.png", "dog/a.png", "dog/b.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.linear_gradient("L").save(tmp_path / name)
    shown = show_corpus(load(tmp_path, ImageClassification(image_size=4)))
    assert shown == {"train": {"rows": 3, "classes": {"cat": 1, "dog": 2}}}
    assert "An image of [3, 4, 4]" in capsys.readouterr().out


def test_mode_data_starts_no_rank_and_leaves_no_run(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": "p" * size, "completion": "c"} for size in (1, 2, 3, 9)])
    settings = ["mode=data", "mesh=8x8", "data.path=a.jsonl", "data.shuffle=false", "data.val_fraction=0.25"]
    result = run_cli(*settings, cwd=tmp_path)
    assert result.returncode == 0, result.output
    assert (
        "train: 3 rows, 12 tokens, 6 targets\n  tokens in a row: shortest 3, median 4, p95 5, longest 5"
        in result.output
    )
    assert "val: 1 rows, 11 tokens, 2 targets" in result.output
    assert not list(tmp_path.glob("outputs/*/*"))
