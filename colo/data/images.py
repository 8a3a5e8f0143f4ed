"""Images: cached as bytes at the model's size, and normalised when a batch is made."""

import io
import json
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from colo.data.rows import Row
from colo.errors import ColoError


def image_path(row: Row) -> Path | None:
    """The file that a row points to. A table's paths start from the table's folder."""
    value = row.values["image"]
    if isinstance(value, dict) and not value.get("bytes"):
        value = value.get("path")
    if isinstance(value, str):
        beside = Path(row.where.rpartition(", line ")[0] or row.where.rpartition(", row ")[0]).parent / value.strip()
        return beside if beside.exists() else Path(value.strip()).expanduser()
    return value if isinstance(value, Path) else None


def open_image(row: Row, channels: int) -> Any:
    from PIL import Image, ImageOps

    value = row.values["image"]
    content = value.get("bytes") if isinstance(value, dict) else value
    try:
        with Image.open(image_path(row) or io.BytesIO(content or b"")) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):
                # Pillow would clip 16-bit levels to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("L" if channels == 1 else "RGB")
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise row.error(f"the image cannot be read ({error}). Replace or remove it.") from None


@dataclass
class ImageFormat:
    """`black` and `white` are each channel's values, as the model sees them, for the levels 0 and 255."""

    shape: tuple[int, int, int]
    black: tuple[float, ...]
    white: tuple[float, ...]
    processor_config: dict[str, Any] | None = None

    @classmethod
    def plain(cls, channels: int, height: int, width: int) -> "ImageFormat":
        return cls((channels, height, width), (-1.0,) * channels, (1.0,) * channels)

    @classmethod
    def of_processor(cls, folder: str, channels: int) -> "ImageFormat":
        from PIL import Image

        processor = _load_processor(folder)
        mode = "L" if channels == 1 else "RGB"
        black, white = (
            np.asarray(processor(Image.new(mode, size, colour))["pixel_values"][0])
            for size, colour in (((64, 48), "black"), ((48, 64), "white"))
        )
        if black.shape != white.shape or black.ndim != 3:
            raise ColoError(
                f"The image processor in {folder} gives images of varying shape, which cannot form a batch. "
                "Give its preprocessor_config.json a fixed height and width."
            )
        depth, height, width = black.shape
        low, high = (tuple(image[:, height // 2, width // 2].tolist()) for image in (black, white))
        return cls((depth, height, width), low, high, json.loads(processor.to_json_string()))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_processor"}

    @cached_property
    def _processor(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            return _load_processor(folder)

    def _range(self) -> tuple[np.ndarray, np.ndarray]:
        black, white = (np.array(levels, np.float32).reshape(-1, 1, 1) for levels in (self.black, self.white))
        return black, (white - black) / 255

    def to_levels(self, image: Any) -> np.ndarray:
        from PIL import Image

        if self.processor_config is None:
            resized = image.resize(self.shape[:0:-1], Image.Resampling.BILINEAR)
            return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1).ravel()
        # Undoing the processor's normalisation keeps its resizing and cropping in a quarter of the space.
        black, step = self._range()
        pixels = np.asarray(self._processor(image)["pixel_values"][0])
        return np.rint((pixels - black) / step).clip(0, 255).astype(np.uint8).ravel()

    def to_pixel_values(self, levels: np.ndarray) -> np.ndarray:
        black, step = self._range()
        return levels.reshape(-1, *self.shape).astype(np.float32) * step + black

    def save(self, folder: Path) -> None:
        channels, height, width = self.shape
        config = self.processor_config or {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": height, "width": width},
            "image_mean": [0.5] * channels,
            "image_std": [0.5] * channels,
            "do_convert_rgb": channels == 3,
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(config, indent=2))


def _load_processor(folder: str) -> Any:
    from transformers import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise ColoError(
            f"The image processor in {folder} cannot be loaded: {shorten(str(error), 300)} "
            "Set task.image_size to use plain resizing in its place."
        ) from None
