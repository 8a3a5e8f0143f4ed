"""The check on token ids that could not all be read before training: those of a large shard, or of a stream."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from colo.errors import ColoError

if TYPE_CHECKING:
    from torch import nn

_LEAST_VOCABULARY = 256  # that of a model which is sized by its data
_NO_LIMIT = 2**31


@dataclass
class IdLimit:
    """The number of ids that the model can embed. Past it, a GPU aborts and a split embedding may give zeros."""

    size: int = _NO_LIMIT
    # Set for a model that states no vocabulary: the largest id that was seen up front, by which it may size itself.
    largest_seen: int | None = None

    @classmethod
    def of(cls, vocab_size: int | None) -> IdLimit:
        return cls(vocab_size or _NO_LIMIT)

    def infer(self, largest_seen: int, tokenizer_size: int) -> None:
        """For a model that states no vocabulary, assumes one that is just large enough, until `fit_to` knows better."""
        self.largest_seen = largest_seen
        self.size = max(_LEAST_VOCABULARY, largest_seen + 1, tokenizer_size)

    def fit_to(self, module: nn.Module) -> None:
        from torch import nn

        if self.largest_seen is None:
            return
        rows = max((each.num_embeddings for each in module.modules() if isinstance(each, nn.Embedding)), default=0)
        # A model with no row for the ids that were seen may fold or hash them.
        self.size = rows if rows > self.largest_seen else _NO_LIMIT

    def first_outside(self, ids: np.ndarray) -> int | None:
        """The index of the first id that the model lacks, if any."""
        if not ids.size or (int(ids.min()) >= 0 and int(ids.max()) < self.size):
            return None
        return int(np.argmax((ids < 0) | (ids >= self.size)))

    def refusal(self, where: str, token_id: int, other_cause: str = "") -> ColoError:
        advice = "Use ids from this model's tokenizer, or a model with a larger vocabulary."
        if token_id < 0:
            advice = "Give ids alone, with no padding or labels among them."
        elif self.largest_seen is not None:
            advice = "If the model was sized by the ids that were seen at the start, set model.vocab_size."
        return ColoError(
            f"{where} holds the id {token_id}, but the model's vocabulary runs from 0 to {self.size - 1}. "
            f"{advice} {other_cause}".strip()
        )
