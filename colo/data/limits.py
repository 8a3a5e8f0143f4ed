"""The largest batch that colo will try to build, so that a slip of the finger is refused before it fills the memory."""

import resource
from collections.abc import Mapping
from typing import Any

from colo.errors import ColoError
from colo.host.limits import memory_bytes

MAX_BATCH_ROWS = 2**20
MAX_SEQ_LEN = 2**24
MAX_IMAGE_SIDE = 2**13


def require_batch_fits(rows: int, one_row: Mapping[str, Any]) -> None:
    """Refuses a global batch that this host cannot hold. Planning builds one whole, however many ranks share it.

    `one_row` is a batch of the longest row alone.
    """
    if rows > MAX_BATCH_ROWS:
        raise ColoError(f"train.batch_size={rows} is past the limit of {MAX_BATCH_ROWS:,} rows. Lower it.")
    needed = rows * sum(tensor.nbytes for tensor in one_row.values())
    memory = _usable_bytes()
    # While a batch is built, its rows and their padded copy are both in memory.
    if 2 * needed > memory:
        raise ColoError(
            f"A batch of {rows:,} rows takes {needed / 2**30:,.1f} GiB, and the limit is half of the "
            f"{memory / 2**30:,.1f} GiB that this process may use. Lower train.batch_size, or the size of a row "
            "(data.seq_len or task.image_size)."
        )


def _usable_bytes() -> int:
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space == resource.RLIM_INFINITY:
        return memory_bytes()
    return min(memory_bytes(), address_space)
