"""Grey images that are stored in 16 or 32 bits, brought down to the 256 levels that models are given.

Such a file does not say which level is white. It may use 8, 12 or all of its bits, or floats from 0 to 1. So the range
is taken from the data, and from all images together, so that a dark one stays darker than a bright one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

_USUAL_BITS = (8, 10, 12, 16)


@dataclass(frozen=True)
class GreyRange:
    """The lowest and the highest level that some images hold. It always includes 0."""

    lowest: float = 0.0
    highest: float = 0.0

    def including(self, levels: np.ndarray) -> "GreyRange":
        return GreyRange(min(self.lowest, float(levels.min())), max(self.highest, float(levels.max())))

    def to_bytes(self, levels: np.ndarray) -> np.ndarray:
        scaled = (levels - self.lowest) * (256 / self._full_scale())
        return scaled.clip(0, 255).astype(np.uint8)

    def _full_scale(self) -> float:
        span = self.highest - self.lowest
        if span <= 1:
            return 1  # floats from 0 to 1, or a mask
        if span <= 2 and self.lowest < 0:
            return 2  # floats from -1 to 1
        bits = int(span).bit_length()
        return 2 ** next((usual for usual in _USUAL_BITS if usual >= bits), bits)


def is_wide(image: Any) -> bool:
    """Whether a Pillow image is grey with more than 8 bits. Pillow's own conversion would clip it to 0..255."""
    return image.mode == "F" or image.mode.startswith("I")


def levels_of(image: Any) -> np.ndarray:
    """A wide image's levels, as [height, width]. A pixel with no value is 0."""
    return np.nan_to_num(np.asarray(image, np.float64), nan=0.0, posinf=0.0, neginf=0.0)
