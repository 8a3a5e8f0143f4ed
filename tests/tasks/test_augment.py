"""Training images are changed at random, by their position alone, and validation images never."""

import numpy as np
import pytest
import torch
from PIL import Image

from colo.data.augment import CHANGES, augmented, store_original
from colo.data.images import ImageFormat
from colo.errors import ColoError
from colo.tasks import ImageClassification
from tests.data.helpers import load


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for number in range(6):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(20, 24 + number, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "ab"[number % 2] / f"{number}.png")
    return folder


def corpus_of(photos, augment, seed=0):
    return load(photos, ImageClassification(16, augment), seed=seed, val_fraction=0.34)


@pytest.mark.parametrize("augment", [True, *([change] for change in CHANGES)], ids=str)
def test_only_training_rows_change_and_each_by_its_position(photos, augment):
    plain, corpus = corpus_of(photos, False), corpus_of(photos, augment)
    torch.testing.assert_close(next(corpus.val_batches(2)), next(plain.val_batches(2)), rtol=0, atol=0)
    torch.testing.assert_close(corpus.example_batch(3), plain.example_batch(3), rtol=0, atol=0)

    whole = corpus.train_batch(0, 32)
    pixels = whole["pixel_values"]
    assert torch.equal(whole["labels"], plain.train_batch(0, 32)["labels"])
    assert not torch.equal(pixels[:16], pixels[16:])  # the same images, in later epochs
    assert not torch.equal(pixels, corpus_of(photos, augment, seed=1).train_batch(0, 32)["pixel_values"])
    assert torch.equal(corpus.select_train(5, 9).batch(range(2, 6))["pixel_values"], pixels[7:11])


def test_half_of_the_images_are_mirrored(photos):
    plain, flipped = (corpus_of(photos, each).train_batch(0, 200)["pixel_values"] for each in (False, ["flip"]))
    is_mirrored = (flipped == plain.flip(3)).flatten(1).all(1)
    assert torch.equal(flipped[~is_mirrored], plain[~is_mirrored]) and 80 < is_mirrored.sum() < 120


def test_a_crop_is_a_box_of_the_whole_image_with_the_area_and_shape_asked_for():
    # Red is a pixel's column and green its row, so a crop tells where it came from.
    columns, rows = np.meshgrid(np.arange(250), np.arange(200))
    image = Image.fromarray(np.stack([columns, rows, 0 * rows], 2).astype(np.uint8))
    image_format = ImageFormat.plain(3, 100, 100)
    row = {"pixel_values": image_format.to_levels(image), "original": store_original(image, image_format)}
    boxes = []
    for position in range(100):
        red, green, _ = augmented(row, (3, 100, 100), ["crop"], 0.25, f"0/{position}").reshape(3, 100, 100)
        boxes.append([red[:, 0].mean(), red[:, -1].mean(), green[0].mean(), green[-1].mean()])
    left, right, top, bottom = np.array(boxes).T
    areas, ratios = (right - left) * (bottom - top) / (250 * 200), (right - left) / (bottom - top)
    assert 0.23 < areas.min() < 0.3 and areas.max() > 0.8
    assert 0.73 < ratios.min() < 0.85 and 1.25 < ratios.max() < 1.36
    assert left.min() < 5 and right.max() > 245


def test_a_crop_has_its_channels_in_the_order_of_the_models_processor(tmp_path):
    from transformers import MobileViTImageProcessorPil

    MobileViTImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8}).save_pretrained(tmp_path)
    image_format, image = ImageFormat.of_processor(str(tmp_path), 3), Image.new("RGB", (12, 12), (200, 90, 10))
    row = {"pixel_values": image_format.to_levels(image), "original": store_original(image, image_format)}
    assert row["pixel_values"][0] == 10
    assert augmented(row, (3, 8, 8), ["crop"], 0.5, "0/0").tolist() == row["pixel_values"].tolist()


def test_bad_settings_are_refused():
    with pytest.raises(ColoError, match="'rotate', which is not known"):
        ImageClassification(augment=["rotate"])
    with pytest.raises(ColoError, match="crop_area=0"):
        ImageClassification(crop_area=0)
