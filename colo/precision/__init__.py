"""16-bit weights with exact fp32 updates."""

from colo.precision.casters import BF16, FP16, FP32, BF16Master, Precision

__all__ = ["BF16", "FP16", "FP32", "BF16Master", "Precision"]
