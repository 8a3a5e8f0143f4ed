"""Start the Triton kernels of `layers_triton`. Each does in one pass over memory what takes torch several."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_TILE_ELEMENTS = 4096
_ELEMENTS_PER_WARP = 512  # 16 to a thread, which its registers can hold for each operand
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_is_turned_off = False


class Tile(NamedTuple):
    """The rows and columns of a matrix that one of Triton's programs holds at a time. Both are powers of two."""

    rows: int
    columns: int

    @staticmethod
    def across(width: int, whole: bool = False) -> Tile:
        """For a matrix of this width. Unless its rows must be ``whole``, a wide one takes several tiles."""
        columns = 1 << (width - 1).bit_length()
        if not whole:
            columns = min(columns, _TILE_ELEMENTS)
        return Tile(max(_TILE_ELEMENTS // columns, 1), columns)

    def count(self, rows: int) -> int:
        """How many it takes to cover so many rows."""
        return -(-rows // self.rows)


def suits(*operands: Tensor) -> bool:
    """Whether the kernels can take these. They cannot take a subclass, whose hooks would never run."""
    if torch.compiler.is_compiling():  # the compiler writes kernels of its own
        return False
    for operand in operands:
        if not (operand.is_cuda and type(operand) is Tensor and operand.dtype in _DTYPES and operand.numel()):
            return False
    return works()


def works() -> bool:
    """Triton may be missing, lack a C compiler, or not know this GPU."""
    return not _is_turned_off and _runs_here()


def turn_off() -> None:
    """For a rank whose peer cannot run the kernels. What both compute alike must be rounded alike."""
    global _is_turned_off
    _is_turned_off = True


@functools.cache
def _runs_here() -> bool:
    source, result = torch.ones(2, 1, device="cuda")
    try:
        launch("log_sum_exp", 1, Tile(1, 1), [source], [result], 1, 1)
    except Exception as error:
        logger.warning("Triton cannot run here (%s: %s), so a step takes more passes.", type(error).__name__, error)
        return False
    return True


def launch(
    name: str, programs: int, tile: Tile, reads: Sequence[Tensor | None], writes: Sequence[Tensor | None], *numbers: Any
) -> None:
    """The kernel's arguments are ``reads``, ``writes`` and ``numbers``. It is compiled without those that are None."""
    from colo.kernels import layers_triton  # Triton is slow to import, and a CPU's torch comes without it

    warps = min(max(tile.rows * tile.columns // _ELEMENTS_PER_WARP, 1), 16)
    kernel = getattr(layers_triton, name)[(programs,)]
    kernel(*reads, *writes, *numbers, ROWS=tile.rows, COLUMNS=tile.columns, num_warps=warps)


def as_matrix(x: Tensor) -> Tensor:
    """[..., width] as [rows, width], with each row in one piece. The rows may lie apart, as those of a slice do."""
    matrix = x.reshape(-1, x.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
