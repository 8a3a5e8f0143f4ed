"""Images: cached as bytes at the model's size, and normalised when a batch is made."""

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from colo.data.cells import parsed_if_text
from colo.data.grey_levels import GreyRange, is_wide, levels_of
from colo.data.rows import Row
from colo.errors import ColoError


def _image_value(row: Row) -> Any:
    """A path or the bytes of a file. `datasets` keeps either in an object: {"bytes": ..., "path": ...}."""
    value = parsed_if_text(row.values["image"])
    if isinstance(value, dict):
        return value.get("bytes") or value.get("path")
    return value


def image_path(row: Row) -> Path | None:
    """The file that a row points to, unless it holds the image itself. A table's paths start from its folder."""
    value = _image_value(row)
    if not isinstance(value, str):
        return value if isinstance(value, Path) else None
    name, folder = value.strip(), row.folder or Path()
    # Windows parts folders by backslashes.
    for path in (folder / name, folder / name.replace("\\", "/")):
        if path.exists():
            return path
    return Path(name).expanduser()


@contextmanager
def _opened(row: Row) -> Iterator[Any]:
    """The row's image, of which Pillow reads only the header until it is asked for pixels."""
    from PIL import Image

    try:
        with Image.open(image_path(row) or io.BytesIO(_image_value(row) or b"")) as file:
            yield file
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise row.error(f"the image cannot be read ({error}). Replace or remove it.") from None


def wide_levels(row: Row) -> np.ndarray | None:
    """The levels of a grey image of more than 8 bits, or None for any other image."""
    with _opened(row) as file:
        return levels_of(file) if is_wide(file) else None


def open_image(row: Row, channels: int, grey_range: GreyRange | None = None) -> Any:
    """The image the right way up, in 8 bits. A wide grey one is scaled by `grey_range`, or else by its own range."""
    from PIL import Image, ImageOps

    with _opened(row) as file:
        image = ImageOps.exif_transpose(file)
        if is_wide(image):
            levels = levels_of(image)
            image = Image.fromarray((grey_range or GreyRange().including(levels)).to_bytes(levels))
        return image.convert(_pillow_mode(channels))


def is_blank(image: Any) -> bool:
    """Whether an image is all of one colour."""
    return image.getcolors(maxcolors=1) is not None


def _pillow_mode(channels: int) -> str:
    return "L" if channels == 1 else "RGB"


@dataclass
class ImageFormat:
    """How images are brought to the size and the range of values that a model takes."""

    shape: tuple[int, int, int]  # channels, height, width
    # Each channel's value, as the model sees it, for the levels 0 and 255.
    black: tuple[float, ...]
    white: tuple[float, ...]
    processor_config: dict[str, Any] | None = None  # None for a plain resize
    grey_range: GreyRange | None = None  # that of the data's wide grey images

    @classmethod
    def plain(cls, channels: int, height: int, width: int) -> "ImageFormat":
        return cls((channels, height, width), (-1.0,) * channels, (1.0,) * channels)

    @classmethod
    def of_processor(cls, folder: str, channels: int) -> "ImageFormat":
        """Learns what a Hugging Face image processor does from a black and a white image, of different shapes."""
        from PIL import Image

        processor = _load_processor(folder)
        black = _process(processor, Image.new(_pillow_mode(channels), (64, 48), "black"))
        white = _process(processor, Image.new(_pillow_mode(channels), (48, 64), "white"))
        if black.shape != white.shape or black.ndim != 3:
            raise ColoError(
                f"The image processor in {folder} gives images of varying shape, which cannot form a batch. "
                "Give its preprocessor_config.json a fixed height and width."
            )
        depth, height, width = black.shape
        # The centre, since a processor may pad the edges.
        low, high = (tuple(image[:, height // 2, width // 2].tolist()) for image in (black, white))
        return cls((depth, height, width), low, high, json.loads(processor.to_json_string()))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_processor"}

    @cached_property
    def _processor(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            return _load_processor(folder)

    @cached_property
    def reverses_channels(self) -> bool:
        """Whether the model takes blue first, as a few processors arrange."""
        from PIL import Image

        if self.shape[0] != 3:
            return False
        red, _, blue = self.to_levels(Image.new("RGB", (64, 64), "red")).reshape(3, -1).mean(1)
        return bool(blue > red)

    def _black_and_step(self) -> tuple[np.ndarray, np.ndarray]:
        """The value of level 0, and what each level adds to it, both as [channels, 1, 1]."""
        black = np.array(self.black, np.float32).reshape(-1, 1, 1)
        white = np.array(self.white, np.float32).reshape(-1, 1, 1)
        return black, (white - black) / 255

    def to_levels(self, image: Any) -> np.ndarray:
        """A Pillow image as the bytes that are cached: [channels * height * width]."""
        from PIL import Image

        if self.processor_config is None:
            _, height, width = self.shape
            resized = image.resize((width, height), Image.Resampling.BILINEAR)
            return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1).ravel()
        # Undoing the processor's normalisation keeps its resizing and cropping in a quarter of the space.
        black, step = self._black_and_step()
        levels = (_process(self._processor, image) - black) / step
        return np.rint(levels).clip(0, 255).astype(np.uint8).ravel()

    def to_pixel_values(self, levels: np.ndarray) -> np.ndarray:
        """Cached rows as the model's input: [rows, channels, height, width]."""
        black, step = self._black_and_step()
        return levels.reshape(-1, *self.shape).astype(np.float32) * step + black

    def save(self, folder: Path) -> None:
        """Writes an image processor that does the same."""
        channels, height, width = self.shape
        config = self.processor_config or {
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": height, "width": width},
            "image_mean": [0.5] * channels,
            "image_std": [0.5] * channels,
            "do_convert_rgb": channels == 3,
        }
        (folder / "preprocessor_config.json").write_text(json.dumps(config, indent=2))


def _process(processor: Any, image: Any) -> np.ndarray:
    return np.asarray(processor(image)["pixel_values"][0])


def _load_processor(folder: str) -> Any:
    from transformers import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise ColoError(
            f"The image processor in {folder} cannot be loaded: {shorten(str(error), 300)} "
            "Set task.image_size to use plain resizing in its place."
        ) from None
