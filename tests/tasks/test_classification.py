import csv

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from colo.errors import ColoError
from colo.models import HuggingFace
from colo.tasks import ImageClassification, TextClassification
from tests.data.helpers import END, epoch, load, write_jsonl


def with_labels(path, labels):
    return write_jsonl(path, [{"text": f"row {i}", "label": label} for i, label in enumerate(labels)])


@pytest.mark.parametrize(
    "labels, names, classes",
    [
        (["pos", "neg", " pos "], ("neg", "pos"), [1, 0, 1]),
        (["pos", "neg", "Pos.", "pos"], ("neg", "pos"), [1, 0, 1, 1]),
        (["A", "a"], ("A", "a"), [0, 1]),
        ([1, "0", 1.0, "1.0", "1.000E+00"], ("0", "1"), [1, 0, 1, 1, 1]),
        ([10, 2, 1], ("1", "2", "10"), [2, 1, 0]),
        ([1, -1], ("-1", "1"), [1, 0]),
        (["+1", "-1", 1, "+1.0", "\u22121"], ("-1", "1"), [1, 0, 1, 1, 0]),
        ([2, 0], ("0", "1", "2"), [2, 0]),
        ([True, False], ("false", "true"), [1, 0]),
    ],
)
def test_labels_are_numbered_in_order_of_their_names(tmp_path, labels, names, classes):
    corpus = load(with_labels(tmp_path / "a.jsonl", labels), TextClassification())
    assert (corpus.label_names, epoch(corpus)["labels"].tolist()) == (names, classes)


def test_a_stray_label_is_pointed_out(tmp_path, caplog):
    load(with_labels(tmp_path / "a.jsonl", ["a", "b", "a", "b", "Total"]), TextClassification())
    assert "line 5: only this row has the label 'Total'" in caplog.text


def test_validation_labels_take_the_training_rows_numbers(tmp_path):
    train = with_labels(tmp_path / "a.jsonl", ["ant", "bee", "cat"])
    corpus = load(train, TextClassification(), val_path=str(with_labels(tmp_path / "b.jsonl", ["cat", "bee"])))
    assert next(corpus.val_batches(9))["labels"].tolist() == [2, 1]
    with pytest.raises(ColoError, match=r"b\.jsonl, line 2: the label 'dog'.*ant, bee, cat"):
        load(train, TextClassification(), val_path=str(with_labels(tmp_path / "b.jsonl", ["cat", "dog"])))


@pytest.mark.parametrize("labels", [["no", "yes"], [1, 0]])
def test_a_classifiers_own_classes_keep_their_order(tmp_path, labels):
    config = transformers.BertConfig(id2label={0: "YES", 1: "NO"}, architectures=["BertForSequenceClassification"])
    config.save_pretrained(tmp_path / "model")
    corpus = load(with_labels(tmp_path / "a.jsonl", labels), TextClassification(), HuggingFace(str(tmp_path / "model")))
    assert (corpus.label_names, epoch(corpus)["labels"].tolist()) == (("YES", "NO"), [1, 0])


def test_a_single_class_is_refused(tmp_path):
    with pytest.raises(ColoError, match="two classes"):
        load(with_labels(tmp_path / "a.jsonl", ["x", "x"]), TextClassification())


def test_a_pair_of_texts_is_cut_from_the_longer(tmp_path):
    records = [{"a": "x" * 20, "b": "yy", "label": 0}, {"a": "x", "b": "y" * 20, "label": 1}]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    batch = epoch(load(path, TextClassification(), text_column="a", text_pair_column="b", seq_len=7))
    assert batch["input_ids"].tolist() == [[*b"xxxx", END, *b"yy"], [*b"x", END, *b"yyyyy"]]


def test_accuracy_counts_the_rows_that_are_right():
    batch, logits = {"labels": torch.tensor([0, 1, 1])}, torch.tensor([[2.0, 1], [2, 1], [0, 1]])
    assert TextClassification().metrics({"logits": logits}, batch) == {"accuracy": 2}
    assert TextClassification().count_targets(batch).tolist() == [1, 1, 1]


def picture(path, seed=0, size=(40, 50), mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).convert(mode).save(path)
    return path


@pytest.mark.parametrize(
    "processor",
    [
        lambda: transformers.ViTImageProcessorPil(size={"height": 16, "width": 24}),
        lambda: transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}, image_mean=[0.1, 0.5, 0.7]),
    ],
)
def test_an_image_folder_gives_what_the_models_processor_would(tmp_path, processor):
    processor().save_pretrained(tmp_path / "model")
    transformers.ResNetConfig().save_pretrained(tmp_path / "model")
    files = [
        picture(tmp_path / "images/cat/a.PNG", 0, mode="L"),
        picture(tmp_path / "images/cat/deeper/b.jpg", 1, size=(70, 30)),
        picture(tmp_path / "images/dog/c.png", 2, mode="RGBA"),
    ]
    (tmp_path / "images/dog/Thumbs.db").write_text("not an image")
    corpus = load(tmp_path / "images", ImageClassification(), HuggingFace(str(tmp_path / "model")))
    expected = processor()([Image.open(file).convert("RGB") for file in files], return_tensors="pt").pixel_values
    torch.testing.assert_close(epoch(corpus)["pixel_values"], expected)
    assert (corpus.label_names, epoch(corpus)["labels"].tolist()) == (("cat", "dog"), [0, 0, 1])


@pytest.mark.parametrize("train", ["train", "Training"])
def test_an_image_folder_may_hold_its_splits(tmp_path, train):
    for name in (f"{train}/cat/a", f"{train}/dog/a", f"{train}/dog/b", "val/dog/a"):
        picture(tmp_path / f"{name}.png")
    corpus = load(tmp_path, ImageClassification(), val_fraction=None)
    assert (corpus.train_rows, next(corpus.val_batches(4))["labels"].tolist()) == (3, [1])
    assert corpus.label_names == ("cat", "dog")


@pytest.mark.parametrize("stray", ["test/unlabelled", "extra/cat/a"])
def test_splits_are_never_taken_for_classes(tmp_path, stray):
    for name in ("train/cat/a", "train/dog/a", "test/dog/a", stray):
        picture(tmp_path / f"{name}.png")
    with pytest.raises(ColoError, match=f"{stray}.png is not at <split>/<class>/<image>"):
        load(tmp_path, ImageClassification())


def test_a_class_may_be_called_train(tmp_path):
    for name in ("bus/a", "train/a"):
        picture(tmp_path / f"{name}.png")
    assert load(tmp_path, ImageClassification()).label_names == ("bus", "train")


def test_a_table_may_point_to_images_and_notices_when_they_change(tmp_path):
    (tmp_path / "rows.csv").write_text("image,label\npics/a.png,cat\npics/b.png,dog\n")
    picture(tmp_path / "pics/b.png")
    for seed in (1, 2):
        levels = np.array(Image.open(picture(tmp_path / "pics/a.png", seed, size=(8, 8))))
        batch = epoch(load(tmp_path / "rows.csv", ImageClassification(image_size=8)))
        torch.testing.assert_close(batch["pixel_values"][0], torch.tensor(levels).permute(2, 0, 1) / 127.5 - 1)


def test_a_broken_or_unfiled_image_is_named(tmp_path):
    picture(tmp_path / "cat/a.png")
    broken = picture(tmp_path / "dog/b.png")
    broken.write_bytes(broken.read_bytes()[:200])
    with pytest.raises(ColoError, match=r"b\.png: the image cannot be read"):
        load(tmp_path, ImageClassification())
    picture(tmp_path / "loose.png")
    with pytest.raises(ColoError, match=r"loose\.png is in no class"):
        load(tmp_path, ImageClassification())


@pytest.mark.parametrize("labels", [[0, 1, 2, -1], [0, 1, -100], ["yes", "no", "NA"]])
def test_a_label_that_may_mean_none_is_pointed_out_and_can_be_left_out(tmp_path, caplog, labels):
    path = with_labels(tmp_path / "a.jsonl", labels * 2)
    assert len(load(path, TextClassification()).label_names) == len(labels)
    assert f"data.ignore_labels=['{labels[-1]}']" in caplog.text
    corpus = load(path, TextClassification(), ignore_labels=labels[-1:])
    assert [corpus.label_names[label] for label in epoch(corpus)["labels"]] == list(map(str, labels[:-1])) * 2
    assert f"2 of {2 * len(labels)} rows have no class" in caplog.text


@pytest.mark.parametrize("labels", [[-1, 1], [-2, -1, 0, 1, 2]])
def test_a_negative_label_on_a_scale_is_a_class(tmp_path, caplog, labels):
    assert len(load(with_labels(tmp_path / "a.jsonl", labels), TextClassification()).label_names) == len(labels)
    assert "ignore_labels" not in caplog.text


def test_rows_that_a_dataset_marks_as_unlabelled_are_left_out(tmp_path):
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["yes", "no"]))
    datasets.Dataset.from_dict({"text": list("abc"), "label": [-1, 1, 0]}, features).to_parquet(tmp_path / "a.parquet")
    corpus = load(tmp_path / "a.parquet", TextClassification())
    assert (corpus.label_names, epoch(corpus)["labels"].tolist()) == (("yes", "no"), [1, 0])


def grey_levels_seen(folder, *images):
    """Saves each pair of levels as an image of its own class, and returns the levels that the model gets."""
    for number, levels in enumerate(images):
        (folder / str(number)).mkdir()
        Image.fromarray(np.stack([levels, levels])).save(folder / f"{number}/a.tif")
    pixels = epoch(load(folder, ImageClassification(image_size=2)))["pixel_values"]
    return ((pixels[:, 0, 0] + 1) * 127.5).round().int().tolist()


@pytest.mark.parametrize(
    "dtype, black, unit",
    [
        ("uint16", 0, 1),
        ("int32", 0, 1),
        ("uint16", 0, 16),
        ("uint16", 0, 257),
        ("int32", 0, 2**16),
        ("int32", -1024, 16),
        ("float32", 0, 1 / 255),
        ("float32", 0, 1),
    ],
)
def test_wide_grey_images_keep_their_levels_and_a_dark_one_stays_dark(tmp_path, dtype, black, unit):
    bright, dark = ((black + unit * np.array([0, level])).astype(dtype) for level in (200, 10))
    assert grey_levels_seen(tmp_path, bright, dark) == [[0, 200], [0, 10]]


def test_an_image_that_would_be_or_is_blank_is_pointed_out(tmp_path, caplog):
    images = (np.array(levels, "uint16") for levels in ([0, 65535], [0, 200], [0, 0]))
    assert grey_levels_seen(tmp_path, *images) == [[0, 255], [0, 200], [0, 0]]
    assert "1 of 3 rows have a grey image" in caplog.text and "1 of 3 rows have an image that is all" in caplog.text


@pytest.mark.parametrize("train, held_out", [("train", "eval"), ("seg_train", "seg_test"), ("training_set", "test1")])
def test_held_out_images_are_no_class(tmp_path, train, held_out):
    for name in (f"{train}/cat/a", f"{train}/dog/a", f"{held_out}/dog/a"):
        picture(tmp_path / f"{name}.png")
    corpus = load(tmp_path, ImageClassification())
    assert (corpus.train_rows, corpus.label_names) == (2, ("cat", "dog"))


def test_images_are_found_from_a_table_that_windows_or_datasets_wrote(tmp_path):
    paths = [picture(tmp_path / f"pics/{seed}.png", seed, size=(4, 4)) for seed in range(2)]
    cells = ["pics\\0.png", str({"bytes": paths[1].read_bytes(), "path": "gone.png"})]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "label"), *zip(cells, "ab", strict=True)])
    expected = torch.tensor(np.stack([Image.open(path) for path in paths])).permute(0, 3, 1, 2) / 127.5 - 1
    torch.testing.assert_close(epoch(load(tmp_path / "rows.csv", ImageClassification(4)))["pixel_values"], expected)
