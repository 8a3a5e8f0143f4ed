"""Files that are named as validation or test data are not trained on, or the log says that they are."""

import pytest

from colo.tasks import TextClassification
from tests.data.helpers import labelled_texts, load, write_jsonl


def make(folder, names):
    """Each file's rows hold its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / f"{name}.jsonl", [{"text": name, "label": label} for label in "ab"])


def trained_on(path, **settings):
    return {text for text, _ in labelled_texts(load(path, TextClassification(), **settings))}


@pytest.mark.parametrize(
    "train, held_out",
    [
        (["train"], ["eval"]),
        (["Training Data"], ["Evaluation", "held-out"]),
        (["trainSet"], ["testset", "devData"]),
        (["train_test_split/train"], ["train_test_split/test"]),
        (["a/train_test_split/train", "b/train"], ["a/train_test_split/test"]),
        (["training_data/sst_train"], ["training_data/sst_test"]),
        (["train/a", "train/a_test_of_time"], ["test/a", "test/train"]),
        (["train/train-00000-of-00001"], ["train/test-00000-of-00001"]),
    ],
)
def test_held_out_files_are_not_trained_on(tmp_path, train, held_out):
    make(tmp_path, train + held_out)
    assert trained_on(tmp_path) == set(train)


def test_an_eval_file_is_the_validation_set(tmp_path):
    make(tmp_path, ["train", "eval"])
    (batch,) = load(tmp_path, TextClassification(), val_fraction=None).val_batches(4)
    assert batch["input_ids"].tolist() == [[*b"eval"]] * 2


@pytest.mark.parametrize(
    "names, pattern", [(["reviews", "test"], ""), (["dev", "test"], ""), (["train", "test"], "*.jsonl")]
)
def test_a_held_out_file_that_is_trained_on_is_named(tmp_path, caplog, names, pattern):
    make(tmp_path, names)
    assert trained_on(tmp_path / pattern) == set(names)
    assert "is trained on whole" in caplog.text


def test_a_folder_with_no_held_out_file_gets_no_warning(tmp_path, caplog):
    make(tmp_path / "test", ["latest", "contest", "interval"])
    assert len(trained_on(tmp_path / "test")) == 3
    assert "is trained on whole" not in caplog.text


def test_the_validation_file_is_not_trained_on_with_its_folder(tmp_path):
    make(tmp_path, ["june", "july"])
    assert trained_on(tmp_path, val_path=str(tmp_path / "july.jsonl")) == {"june"}
