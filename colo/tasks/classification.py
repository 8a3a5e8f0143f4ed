"""Classification of texts and of images."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from colo.data.augment import CHANGES, augmented, store_original
from colo.data.cache import Arrays
from colo.data.corpus import Encoding, is_training_seed
from colo.data.images import ImageFormat, is_blank, open_image
from colo.data.limits import MAX_IMAGE_SIDE
from colo.data.rows import Form, Row
from colo.errors import ColoError
from colo.tasks import encode
from colo.tasks.base import Batch, ModelLimits, Tally, Task, logits_of, tokenizer_of
from colo.tasks.labels import read_label

_USUAL_IMAGE_SIDE = 224


def _count_correct(output: Any, batch: Batch) -> dict[str, Tensor]:
    logits = logits_of(output)
    if logits is None:
        return {}
    return {"accuracy": (logits.argmax(-1) == batch["labels"]).sum()}


@dataclass(frozen=True)
class TextClassification(Task):
    """One class for a text, or for a pair of texts."""

    name = "text_classification"
    classifies = True
    metrics = staticmethod(_count_correct)
    forms = (
        Form("texts", ("text", "label"), ("text_pair",), {"label": ("labels",)}),
        Form("ids", ("input_ids", "label"), ("attention_mask",), {"label": ("labels",)}),
    )

    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        are_pairs = None  # as the first row is
        for batch in encode.batched(rows):
            for row, (inputs, is_cut) in zip(batch, self._inputs(batch, encoding), strict=True):
                is_pair = "text_pair" in row.values
                if are_pairs is None:
                    are_pairs = is_pair
                if is_pair != are_pairs:
                    raise row.error("some rows have a 'text_pair' and some do not. Give it to all or to none.")
                if is_cut:
                    tally.note("truncated", row)
                if not len(inputs["input_ids"]):
                    tally.note("empty", row)
                    continue
                arrays = {name: np.array(ids, np.int32) for name, ids in inputs.items()}
                yield arrays | {"labels": read_label(row, tally)}

    def _inputs(self, rows: list[Row], encoding: Encoding) -> Iterator[tuple[Mapping[str, Any], bool]]:
        """Each row's inputs to the model, and whether they had to be cut."""
        limit = encoding.seq_len
        if encoding.kind == "ids":
            for row in rows:
                ids = encode.read_ids(row, "input_ids", encoding)
                ids = ids[encode.unpadded(row, len(ids))]
                yield {"input_ids": ids[:limit]}, len(ids) > limit
            return
        tokenizer = tokenizer_of(encoding)
        for row, ids in zip(rows, encode.encode_texts(rows, "text", encoding), strict=True):
            if "text_pair" in row.values:
                first, second = encode.head(row, "text", encoding), encode.head(row, "text_pair", encoding)
                yield tokenizer.encode_pair(first, second, limit)
            elif ids.size:
                whole, is_cut = encode.enclose_within(ids, tokenizer.prefix, tokenizer.suffix, limit)
                yield {"input_ids": whole}, is_cut
            else:
                yield {"input_ids": []}, False

    def collate(self, rows: Sequence[Arrays], encoding: Encoding, seeds: Sequence[str]) -> Batch:
        batch = super().collate(rows, encoding, seeds)
        return batch | {"labels": batch["labels"].squeeze(1)}  # [rows]

    def blank_row(self, encoding: Encoding) -> Arrays:
        return {**super().blank_row(encoding), "labels": np.zeros(1, np.int64)}


@dataclass(frozen=True)
class ImageClassification(Task):
    """One class for an image. `image_size` replaces the model's image processor with a plain resize to a square.

    `augment` lists the random changes to training images, and `True` means `crop` and `flip`. A crop takes at least
    `crop_area` of the image.
    """

    image_size: int | None = None
    augment: bool | tuple[str, ...] = False
    crop_area: float = 0.08

    name = "image_classification"
    classifies = True
    metrics = staticmethod(_count_correct)
    forms = (Form("image", ("image", "label"), (), {"image": ("img", "file_name"), "label": ("labels",)}),)

    def __post_init__(self) -> None:
        if self.image_size is not None and self.image_size < 1:
            raise ColoError(f"task.image_size={self.image_size} is not a size. Give a side in pixels, such as 224.")
        if self.image_size is not None and self.image_size > MAX_IMAGE_SIDE:
            raise ColoError(f"task.image_size={self.image_size} is past the limit of {MAX_IMAGE_SIDE:,}. Lower it.")
        if not isinstance(self.augment, bool):
            object.__setattr__(self, "augment", tuple(self.augment))
        if unknown := [name for name in self._changes if name not in CHANGES]:
            raise ColoError(f"task.augment has {unknown[0]!r}, which is not known. Choose from: {', '.join(CHANGES)}.")
        if not 0 < self.crop_area <= 1:
            raise ColoError(f"task.crop_area={self.crop_area} is not a share of an image. Use above 0, and at most 1.")

    @property
    def _changes(self) -> tuple[str, ...]:
        if isinstance(self.augment, bool):
            return ("crop", "flip") if self.augment else ()
        return self.augment

    def recipe(self) -> object:
        return "with originals" if "crop" in self._changes else None

    def image_format(self, limits: ModelLimits, first: Row | None) -> ImageFormat:
        """The user's size, or else the model's processor or size, or else the size of a small `first` image."""
        if limits.channels not in (1, 3):
            raise ColoError(f"The model takes {limits.channels} channels, but images are read as 1 (grey) or 3 (RGB).")
        if self.image_size:
            return ImageFormat.plain(limits.channels, self.image_size, self.image_size)
        if limits.image_processor:
            return ImageFormat.of_processor(limits.image_processor, limits.channels)
        if limits.image_size:
            return ImageFormat.plain(limits.channels, *limits.image_size)
        if first is not None:
            width, height = open_image(first, limits.channels).size
            if max(width, height) <= _USUAL_IMAGE_SIDE:
                return ImageFormat.plain(limits.channels, height, width)
        return ImageFormat.plain(limits.channels, _USUAL_IMAGE_SIDE, _USUAL_IMAGE_SIDE)

    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        image_format = _format_of(encoding)
        channels = image_format.shape[0]
        for row in rows:
            image = open_image(row, channels, image_format.grey_range)
            if is_blank(image):
                # A folder may mix grey images that use 8 bits of their 16 with some that use all.
                image = open_image(row, channels)
                tally.note("blank_image" if is_blank(image) else "dark_image", row)
            arrays = {"pixel_values": image_format.to_levels(image), "labels": read_label(row, tally)}
            if "crop" in self._changes:
                arrays["original"] = store_original(image, image_format)
            yield arrays

    def collate(self, rows: Sequence[Arrays], encoding: Encoding, seeds: Sequence[str]) -> Batch:
        image_format = _format_of(encoding)
        levels = []
        for row, seed in zip(rows, seeds, strict=True):
            if self._changes and is_training_seed(seed):
                levels.append(augmented(row, image_format.shape, self._changes, self.crop_area, seed))
            else:
                levels.append(row["pixel_values"])
        pixels = image_format.to_pixel_values(np.stack(levels))
        labels = [int(row["labels"][0]) for row in rows]
        return {"pixel_values": torch.from_numpy(pixels), "labels": torch.tensor(labels)}

    def blank_row(self, encoding: Encoding) -> Arrays:
        return {"pixel_values": np.zeros(_format_of(encoding).shape, np.uint8), "labels": np.zeros(1, np.int64)}

    def count_tokens(self, batch: Batch) -> int:
        """An image counts as one."""
        return len(batch["labels"])


def _format_of(encoding: Encoding) -> ImageFormat:
    assert encoding.image is not None, "an image task's encoding has an image format"
    return encoding.image
