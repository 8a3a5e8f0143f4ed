"""From the logits of a row's last position to its next token."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from colo.errors import ColoError
from colo.tensor.seeds import derive


@dataclass(frozen=True)
class Sampling:
    """The likeliest token at a ``temperature`` of 0, and otherwise a draw from the ``top_k`` likeliest or from all."""

    temperature: float
    top_k: int | None
    seed: int

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ColoError(f"temperature={self.temperature} must be 0, for the likeliest tokens, or more.")
        if self.top_k is not None and self.top_k < 1:
            raise ColoError(f"top_k={self.top_k} must be 1 or more, or None to draw from all tokens.")

    def choose(self, logits: Tensor, rows: range, step: int) -> Tensor:
        """[rows], from the fp32 logits [rows, vocabulary] of these rows of the global batch."""
        if not self.temperature:
            return logits.argmax(-1)
        if self.top_k is not None and self.top_k < logits.shape[1]:
            lowest_kept = logits.topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < lowest_kept, -math.inf)
        # A row's draw follows from its place in the global batch, so it is the same on every layout and device.
        draws = [derive(self.seed, row, step) % 2**53 / 2**53 for row in rows]
        cumulative = (logits.double() / self.temperature).softmax(-1).cumsum(-1)
        thresholds = torch.tensor(draws, dtype=torch.float64, device=logits.device)[:, None] * cumulative[:, -1:]
        return (cumulative[:, :-1] <= thresholds).sum(-1)


def logits_rules(config: Any, start_length: int, max_new_tokens: int) -> list[Any]:
    """What a Hugging Face `generation_config` does to the logits even in greedy decoding, in transformers' order.

    Each is called with the ids so far and the logits. ``start_length`` is the number of ids before the first new one.
    """
    if config is None:
        return []
    import transformers

    rules: list[Any] = []
    if config.repetition_penalty not in (None, 1.0):
        rules.append(transformers.RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty)))
    if config.no_repeat_ngram_size:
        rules.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if config.forced_bos_token_id is not None:
        rules.append(transformers.ForcedBOSTokenLogitsProcessor(config.forced_bos_token_id))
    if config.forced_eos_token_id is not None:
        length = start_length + max_new_tokens
        rules.append(transformers.ForcedEOSTokenLogitsProcessor(length, config.forced_eos_token_id))
    return rules
