"""Classification of texts and of images."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from colo.data.augment import CHANGES, augmented, store_original
from colo.data.cache import Arrays
from colo.data.corpus import Corpus, Encoding, is_training_seed
from colo.data.images import ImageFormat, is_blank, open_image
from colo.data.limits import MAX_IMAGE_SIDE
from colo.data.rows import Form, Row
from colo.errors import ColoError
from colo.tasks import encode, figures
from colo.tasks.base import Batch, ModelLimits, Tally, Task, tokenizer_of
from colo.tasks.labels import LabelSetReader, as_number, look_like_scores, read_label, read_score

logger = logging.getLogger(__name__)

_USUAL_IMAGE_SIDE = 224
_KINDS = ("single_label", "regression", "multi_label")


@dataclass(frozen=True)
class TextClassification(Task):
    """For a text or a pair of texts, one class, a score (`regression`), or any number of classes (`multi_label`)."""

    kind: str = "single_label"

    name = "text_classification"
    classifies = True
    metrics = staticmethod(figures.count_correct)
    forms = (
        Form("texts", ("text", "label"), ("text_pair",), {"label": ("labels",)}),
        Form("ids", ("input_ids", "label"), ("attention_mask",), {"label": ("labels",)}),
    )

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise ColoError(f"task.kind={self.kind} is not known. Use one of: {', '.join(_KINDS)}.")

    def forms_to_read(self) -> tuple[Form, ...]:
        """A score may be in a column of that name, and a set of labels in `tags`."""
        if self.kind == "single_label":
            return self.forms
        names = ("labels", "score", "target", "rating") if self.kind == "regression" else ("labels", "tags")
        return tuple(replace(form, other_names={"label": names}) for form in self.forms)

    def recipe(self) -> object:
        return None if self.kind == "single_label" else self.kind

    def encode(self, rows: Iterable[Row], encoding: Encoding, tally: Tally) -> Iterator[Arrays]:
        are_pairs = None  # as the first row is
        read: Callable[[Row, Tally], np.ndarray] = read_score if self.kind == "regression" else read_label
        if self.kind == "multi_label":
            read = LabelSetReader()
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
                yield arrays | {"labels": read(row, tally)}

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
        """The labels are classes [rows], scores [rows], or ones and zeros [rows, classes]."""
        batch = super().collate(rows, encoding, seeds)
        if self.kind == "regression":
            return batch | {"labels": torch.tensor([float(row["labels"][0]) for row in rows])}
        if self.kind == "multi_label":
            is_label = batch["labels"][:, :, None] == torch.arange(encoding.class_count)
            return batch | {"labels": is_label.any(1).float()}
        return batch | {"labels": batch["labels"].squeeze(1)}

    def count_targets(self, batch: Batch) -> Tensor:
        return torch.ones(len(batch["labels"]), dtype=torch.long)

    def check_labels(self, corpus: Corpus) -> None:
        """Warns of classes that look like scores."""
        if self.kind == "single_label" and look_like_scores(corpus.label_names or ()):
            names = corpus.label_names or ()
            logger.warning(
                "The labels look like scores, from %s to %s, and are taken as %d unrelated classes. "
                "To predict a score, set task.kind=regression.",
                *(min(names, key=as_number), max(names, key=as_number), len(names)),
            )

    def metrics_for(self, corpus: Corpus) -> Any:
        if self.kind == "regression":
            centre = float(corpus.example_batch(64)["labels"].median())
            return functools.partial(figures.sum_moments, centre=centre)
        return figures.count_label_sets if self.kind == "multi_label" else self.metrics

    def figures(self, means: dict[str, float]) -> dict[str, float]:
        if "_error2" in means:
            return figures.regression_figures(means)
        return figures.f1_figures(means) if "_both" in means else {}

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
    metrics = staticmethod(figures.count_correct)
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
