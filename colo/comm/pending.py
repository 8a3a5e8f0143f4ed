"""The handle that an asynchronous collective returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


class Pending:
    """Communication that is under way.

    ``works`` are torch.distributed's handles. Once they are done, ``finish`` makes the results from what has arrived.
    """

    def __init__(self, works: Iterable[Any], finish: Callable[[], list[Tensor]]) -> None:
        self._works = list(works)
        self._finish = finish

    def wait(self) -> list[Tensor]:
        """The results. Call it only once."""
        for work in self._works:
            work.wait()
        results = self._finish()
        # Both hold the buffers, which must not live as long as this handle does.
        del self._works, self._finish
        return results
