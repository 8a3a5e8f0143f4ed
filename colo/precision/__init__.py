"""Weights that the model sees in 16 bits, and that are still updated exactly in fp32.

Start with `casters`, which has the precisions that a user chooses between. Each gives a weight one of the `stores`,
which keep its exact value. `update` runs the optimizer on those values, through `fused_adamw` where a GPU can,
and then advances their `average`.
"""

from colo.precision.casters import BF16, FP16, FP32, BF16Master, Precision

__all__ = ["BF16", "FP16", "FP32", "BF16Master", "Precision"]
