"""Random changes to training images. A row's seed decides them all, so they are the same on any mesh."""

import io
import math
from collections.abc import Collection
from typing import Any

import numpy as np
import xxhash

from colo.data.cache import Arrays
from colo.data.images import ImageFormat

CHANGES = ("crop", "shift", "flip", "vertical_flip", "color", "erase")  # in the order in which they are made

_TRIES = 10
_CROP_RATIO = 4 / 3
_SHIFT = 1 / 8  # of a side: CIFAR's 4 pixels of 32
_COLOR_STRENGTH = 0.4
_ERASE_CHANCE, _ERASE_AREAS, _ERASE_RATIO = 0.25, (0.02, 1 / 3), 3.3


def store_original(image: Any, image_format: ImageFormat) -> np.ndarray:
    """The whole image as a file's bytes, to crop from. Its shorter side is at most twice the model's longer one."""
    from PIL import Image

    side = max(image_format.shape[1:])
    scale = 2 * side / min(image.size)
    if scale < 1:
        image = image.resize([round(length * scale) for length in image.size], Image.Resampling.BILINEAR)
    if image_format.reverses_channels:
        image = Image.merge("RGB", image.split()[::-1])
    file = io.BytesIO()
    # JPEG would blur a small image, and cannot hold a very long one.
    if min(image.size) <= 128 or max(image.size) >= 2**15:
        image.save(file, "PNG", compress_level=1, icc_profile=None)
    else:
        image.save(file, "JPEG", quality=95, subsampling=0)
    return np.frombuffer(file.getvalue(), np.uint8)


def augmented(
    row: Arrays, shape: tuple[int, int, int], changes: Collection[str], crop_area: float, seed: str
) -> np.ndarray:
    """A cached image with these changes, as [channels * height * width] levels."""
    # NumPy keeps RandomState's streams the same in every release, which a resumed run relies on.
    random = np.random.RandomState(np.frombuffer(xxhash.xxh3_128_digest(seed.encode()), "<u4"))
    levels = row["pixel_values"].reshape(shape)
    if "crop" in changes:
        levels = _resized_crop(row["original"], shape, crop_area, random)
    if "shift" in changes:
        levels = _shift(levels, random)
    if "flip" in changes and random.random_sample() < 0.5:
        levels = levels[:, :, ::-1]
    if "vertical_flip" in changes and random.random_sample() < 0.5:
        levels = levels[:, ::-1]
    if "color" in changes:
        levels = _jitter_color(levels, random)
    if "erase" in changes and random.random_sample() < _ERASE_CHANCE:
        levels = _erase(levels, random)
    return levels.ravel()


def _random_box(
    width: int, height: int, areas: tuple[float, float], ratio: float, random: np.random.RandomState
) -> tuple[int, int, int, int] | None:
    """Left, top, right and bottom, as torchvision draws them. None if no draw fits the image."""
    for _ in range(_TRIES):
        area = width * height * random.uniform(*areas)
        aspect = math.exp(random.uniform(-math.log(ratio), math.log(ratio)))
        box_width, box_height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < box_width <= width and 0 < box_height <= height:
            left, top = random.randint(width - box_width + 1), random.randint(height - box_height + 1)
            return left, top, left + box_width, top + box_height
    return None


def _resized_crop(
    original: np.ndarray, shape: tuple[int, int, int], least_area: float, random: np.random.RandomState
) -> np.ndarray:
    from PIL import Image

    _, height, width = shape
    with Image.open(io.BytesIO(original.tobytes())) as image:
        box = _random_box(image.width, image.height, (least_area, 1), _CROP_RATIO, random)
        resized = image.resize((width, height), Image.Resampling.BILINEAR, box or _middle(image.width, image.height))
    return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)


def _middle(width: int, height: int) -> tuple[int, int, int, int]:
    """The largest box in the middle that is no more oblong than a crop may be."""
    box_width, box_height = min(width, round(height * _CROP_RATIO)), min(height, round(width * _CROP_RATIO))
    left, top = (width - box_width) // 2, (height - box_height) // 2
    return left, top, left + box_width, top + box_height


def _shift(levels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Pads with black, and crops back to the same size."""
    _, height, width = levels.shape
    rows, columns = round(height * _SHIFT), round(width * _SHIFT)
    padded = np.pad(levels, ((0, 0), (rows, rows), (columns, columns)))
    top, left = random.randint(2 * rows + 1), random.randint(2 * columns + 1)
    return padded[:, top : top + height, left : left + width]


def _jitter_color(levels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Scales brightness, contrast and saturation: the distance from black, from the mean, and from a pixel's grey."""
    brightness, contrast, saturation = random.uniform(1 - _COLOR_STRENGTH, 1 + _COLOR_STRENGTH, 3).tolist()
    values = (levels.astype(np.float32) * brightness).clip(0, 255)
    mean = float(values.mean(dtype=np.float64))
    values = (mean + (values - mean) * contrast).clip(0, 255)
    grey = values.mean(0, keepdims=True)
    return np.rint(grey + (values - grey) * saturation).clip(0, 255).astype(np.uint8)


def _erase(levels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Fills a box with noise."""
    _, height, width = levels.shape
    erased = levels.copy()
    if box := _random_box(width, height, _ERASE_AREAS, _ERASE_RATIO, random):
        left, top, right, bottom = box
        patch = erased[:, top:bottom, left:right]
        patch[...] = random.randint(256, size=patch.shape)
    return erased
