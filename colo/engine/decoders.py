"""The two ways to get each row's next logits from a sharded model: with a key-value cache, and without."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from colo.comm.mesh import world_rank
from colo.engine.passes import Passes
from colo.engine.tracing import Wanted
from colo.errors import ColoError
from colo.pipeline import batches
from colo.pipeline.micro_batches import WholeBatch, split_batch
from colo.pipeline.outputs import logits_at
from colo.planner.plan import Plan

_LEAST_WIDTH = 16


@dataclass
class Texts:
    """All rows as far as they are written, on the host of every rank."""

    ids: Tensor  # [rows, length]: what the decoder has seen and written, padded on the left
    mask: Tensor  # [rows, length]: 0 for that padding
    source: dict[str, Tensor]  # an encoder's `input_ids` and `attention_mask`. Empty for a decoder-only model

    def append(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)
        self.mask = F.pad(self.mask, (0, 1), value=1)


def is_hugging_face(model: nn.Module) -> bool:
    return hasattr(model, "can_generate")


def keywords_of(model: nn.Module) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(model.forward).parameters)


class CachedDecoder:
    """Runs a Hugging Face model's own forward on the newest token of each row, as its own `generate` would."""

    def __init__(self, model: nn.Module, passes: Passes, seed: tuple[int, int], rows: int, data_ranks: int) -> None:
        """``data_ranks`` share out the rows, and each keeps the cache of its own."""
        self._model: Any = model
        self._passes = passes
        self._seed = seed
        self._keywords = keywords_of(model)
        rank = world_rank()
        (micro_batch,) = split_batch(np.ones(rows), data_ranks, rank % data_ranks, 1, exact_count=False).mine
        self._rows = micro_batch.rows
        self._answers = rank < data_ranks and micro_batch.share > 0
        self._is_first = True
        self._cache: Any = None
        self._encoder_outputs: Any = None

    def next_logits(self, texts: Texts) -> list[tuple[range, Tensor]]:
        """Collective. The runs of rows that this rank answers for, each with its logits [rows, vocabulary]."""
        rows = slice(self._rows.start, self._rows.stop)
        source = {name: values[rows] for name, values in texts.source.items()}
        own = Texts(texts.ids[rows], texts.mask[rows], source)
        (logits,) = self._passes.run_own_forward(self._forward, [own], self._seed)
        return [(self._rows, logits)] if self._answers else []

    def _forward(self, texts: Texts) -> Tensor:
        given: dict[str, Any] = {"attention_mask": texts.source.get("attention_mask", texts.mask), "use_cache": True}
        if "position_ids" in self._keywords and not texts.source:
            given["position_ids"] = (texts.mask.cumsum(1) - 1).clamp(min=0)
        if "logits_to_keep" in self._keywords:
            given["logits_to_keep"] = 1
        unread = None if self._cache is None else 1  # None is all of the tokens
        inputs = self._model.prepare_inputs_for_generation(
            texts.ids, next_sequence_length=unread, cache=self._cache, is_first_iteration=self._is_first, **given
        )
        # The encoder runs inside the first call, and not apart: FSDP2 gathers its weights only in the model's forward.
        if texts.source and self._is_first:
            inputs["input_ids"] = texts.source["input_ids"]
        elif texts.source:
            inputs["encoder_outputs"] = self._encoder_outputs
        if getattr(self._model.config, "output_router_logits", False):
            inputs["output_router_logits"] = False  # the balancing loss fails on one token with the mask of all
        output = self._model(**inputs, return_dict=True)

        self._cache = output.get("cache")
        if texts.source and self._is_first:
            from transformers.modeling_outputs import BaseModelOutput

            self._encoder_outputs = BaseModelOutput(last_hidden_state=output.encoder_last_hidden_state)
        self._is_first = False
        return output.logits[:, -1]


class PlainDecoder:
    """Runs whole rows for each token, through the plan's graphs where there are any.

    Rows are padded on the right, where a causal model cannot see it, so it needs neither a mask nor positions.
    """

    def __init__(
        self, model: nn.Module, plan: Plan, passes: Passes, seed: tuple[int, int], longest: int, width: int | None
    ) -> None:
        """No row gets longer than ``longest``. ``width`` is the length of row that the model may insist on."""
        self._model = model
        self._passes = passes
        self._seed = seed
        self._longest = longest
        self._width = width
        self._keywords = keywords_of(model)
        # Several ranks may end with the same logits. The first of them answers.
        self._answers = world_rank() % plan.stage_mesh.size < plan.data_ranks

    def next_logits(self, texts: Texts) -> list[tuple[range, Tensor]]:
        """As `CachedDecoder.next_logits`."""
        lengths = texts.mask.sum(1)
        inputs = self._inputs(texts, lengths)
        pair = inputs, lengths - 1
        leaves, paths, _ = batches.flatten(pair)
        dims = {path: 0 for leaf, path in zip(leaves, paths, strict=True) if isinstance(leaf, Tensor)}
        batch = WholeBatch(pair, np.ones(len(lengths)), dims)
        split = self._passes.split_batch(batch.counts, training=False)

        work = self._passes.lowered(batch, split, Wanted.NEXT_LOGITS)
        if work is None:
            parts = [batch.take(micro_batch.rows) for micro_batch in split.mine]
            results = self._passes.run_own_forward(functools.partial(logits_at, self._model), parts, self._seed)
        else:
            results = [outputs["logits"] for outputs in self._passes.run_lowered(work, self._seed)]
        if not (results and self._answers):
            return []
        return [(part.rows, logits) for part, logits in zip(split.mine, results, strict=True) if part.share]

    def _inputs(self, texts: Texts, lengths: Tensor) -> dict[str, Any]:
        # Widths double, so that a long text has few shapes. One graph serves them all, but each is lowered once.
        # A custom model may give no logits for a row's last position, so its rows get one to spare.
        needed = int(lengths.max()) + (0 if is_hugging_face(self._model) else 1)
        doubled = max(_LEAST_WIDTH, 1 << (needed - 1).bit_length())
        width = self._width or max(2, min(doubled, self._longest))
        # [rows, width]: each row's tokens from the start, and then its last one again.
        columns = torch.arange(width) + (texts.ids.shape[1] - lengths)[:, None]
        ids = texts.ids.gather(1, columns.clamp(max=texts.ids.shape[1] - 1))

        inputs: dict[str, Any] = {**texts.source, "decoder_input_ids": ids} if texts.source else {"input_ids": ids}
        if "use_cache" in self._keywords:
            inputs["use_cache"] = False
        return self._with_training_inputs(inputs, ids)

    def _with_training_inputs(self, inputs: dict[str, Any], ids: Tensor) -> dict[str, Any]:
        """A forward that is written for training may need all that a training batch has."""
        takes_any = any(keyword.kind is keyword.VAR_KEYWORD for keyword in self._keywords.values())
        # Without labels, some custom models give logits for the last position only.
        if not is_hugging_face(self._model) and (takes_any or "labels" in self._keywords):
            inputs["labels"] = ids.clone()
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        for name, values in {"labels": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}.items():
            if name in self._keywords and self._keywords[name].default is inspect.Parameter.empty:
                inputs.setdefault(name, values.clone(memory_format=torch.contiguous_format))
        try:
            inspect.signature(self._model.forward).bind(**inputs)
        except TypeError as error:
            raise ColoError(
                f"{type(self._model).__name__}.forward cannot be called to generate: {error}. "
                "It must take `input_ids`, and may need only `labels`, `attention_mask` and `position_ids` besides."
            ) from None
        return inputs
