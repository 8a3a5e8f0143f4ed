"""Which line of colo or of the model is behind the operator that is running."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from types import FrameType

import torch

# Modules that only pass a call on.
_MACHINERY = (
    *("torch.", "contextlib", "benchmarks.pretend_cuda", "benchmarks.dry_run"),
    *("tests.gpu.strict_gpu", "tests.gpu.nccl"),
    *("colo.compat", "colo.comm.pool", "colo.tensor.hooks", "colo.pipeline.host_values"),
)


def current_site() -> str:
    """The innermost line outside torch. torch's own backward has none, and goes by the name of its autograd node."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_MACHINERY):
        frame = frame.f_back
    if frame is None:
        node = torch._C._current_autograd_node()
        return "backward" if node is None else node.name()
    return f"{_short(frame.f_code.co_filename)}:{frame.f_lineno}"


@functools.cache
def _short(path: str) -> str:
    return "/".join(Path(path).parts[-2:])
