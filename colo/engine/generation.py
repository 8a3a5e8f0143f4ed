"""Write text with a sharded model, a token at a time.

Every rank keeps all rows' ids on its host. For each token, one of the `decoders` gives some ranks the logits of some
rows, `token_choice` picks from those, and one small message tells all ranks. So they also stop together.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from colo.comm.collectives import Group
from colo.engine.decoders import CachedDecoder, PlainDecoder, Texts, is_hugging_face, keywords_of
from colo.engine.passes import Passes
from colo.engine.token_choice import Sampling, logits_rules
from colo.errors import ColoError
from colo.planner.plan import Plan
from colo.tensor import Shard


def trained_length(example_batch: Any, plan: Plan) -> int | None:
    """The length of the example's rows, unless the plan's graph has shown that the model takes any."""
    ids = example_batch.get("input_ids") if isinstance(example_batch, Mapping) else None
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        return None
    if plan.program and len(plan.program.graph.example.bindings) > 1:  # a symbol besides that of the rows
        return None
    return ids.shape[1]


class Generation:
    """One call of `Engine.generate`."""

    def __init__(
        self, model: nn.Module, plan: Plan, passes: Passes, seed: tuple[int, int], trained_length: int | None
    ) -> None:
        self._model = model
        self._plan = plan
        self._passes = passes
        self._seed = seed
        self._trained_length = trained_length
        # Only a Hugging Face model has these.
        self._settings: Any = getattr(model, "generation_config", None) if is_hugging_face(model) else None
        self._config: Any = model.config if is_hugging_face(model) else None
        if self._config is not None and self._settings is None:
            raise ColoError(f"{type(model).__name__} does not write text. Generate with a causal or seq2seq model.")

    def run(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        max_new_tokens: int,
        sampling: Sampling,
        stop_token_ids: int | Sequence[int] | None,
        pad_token_id: int | None,
    ) -> Tensor:
        """Collective."""
        prompts, mask = _checked_prompts(input_ids, attention_mask, max_new_tokens)
        stops, pad = self._stops_and_padding(stop_token_ids, pad_token_id)
        texts = self._start(prompts, mask)
        longest = int(texts.mask.sum(1).max()) + max_new_tokens
        self._check_limits(prompts, mask, longest)
        decoder = self._decoder(len(prompts), longest)
        rules = logits_rules(self._settings, texts.ids.shape[1], max_new_tokens)

        written = [texts.ids if texts.source else prompts]
        has_stopped = torch.zeros(len(prompts), dtype=torch.bool)
        for step in range(max_new_tokens):
            tokens = torch.zeros(len(prompts), dtype=torch.long)
            for rows, logits in decoder.next_logits(texts):
                scores = logits.float()
                for rule in rules:
                    scores = rule(texts.ids[rows.start : rows.stop].to(scores.device), scores)
                tokens[rows.start : rows.stop] = sampling.choose(scores, rows, step).cpu()
            # One rank has answered for each row, and the others have left it 0.
            tokens = Group.world().maximum(tokens)
            # A row that has stopped runs on unseen, since the padding need not be an id that the model knows.
            texts.append(tokens)
            written.append(tokens.masked_fill(has_stopped, pad)[:, None])
            has_stopped |= torch.isin(tokens, stops)
            if has_stopped.all():
                break
        return torch.cat(written, 1)

    def _stops_and_padding(self, stop_token_ids: int | Sequence[int] | None, pad: int | None) -> tuple[Tensor, int]:
        if stop_token_ids is None:
            stop_token_ids = getattr(self._settings, "eos_token_id", None)
        if isinstance(stop_token_ids, int):
            stop_token_ids = [stop_token_ids]
        stops = [] if stop_token_ids is None else list(stop_token_ids)
        if pad is None:
            pad = getattr(self._settings, "pad_token_id", None)
        if pad is None:
            pad = stops[0] if stops else 0
        return torch.tensor(stops, dtype=torch.long), pad

    def _start(self, prompts: Tensor, mask: Tensor) -> Texts:
        if self._config is None or not self._config.is_encoder_decoder:
            order = mask.argsort(dim=1, stable=True)  # the padding first, and then the tokens as they come
            return Texts(prompts.gather(1, order), mask.gather(1, order), source={})
        candidates = self._settings.decoder_start_token_id, self._settings.bos_token_id
        start = next((token for token in candidates if token is not None), None)
        if start is None:
            raise ColoError("The model's generation_config has no decoder_start_token_id to start from. Set one.")
        ids = torch.full((len(prompts), 1), start)
        return Texts(ids, torch.ones_like(ids), source={"input_ids": prompts, "attention_mask": mask})

    def _check_limits(self, prompts: Tensor, mask: Tensor, longest: int) -> None:
        """A failed lookup would end only the ranks that made it, and leave the others waiting."""
        if self._config is None:
            return
        model: Any = self._model
        table = model.get_input_embeddings()
        if isinstance(table, nn.Embedding) and prompts.max() >= (known := table.num_embeddings):
            raise ColoError(f"input_ids holds {int(prompts.max())}, but the model knows only {known} ids.")
        text = self._config.get_text_config()
        positions = getattr(text, "max_position_embeddings", None) or 0
        needed = max(longest - 1, int(mask.sum(1).max()))  # the last new token is never read
        if 0 < positions < needed and not getattr(text, "rope_parameters", None):  # rotary positions have no end
            raise ColoError(
                f"The longest text would need {needed} positions, but the model has {positions}. "
                "Use shorter prompts, or a lower max_new_tokens."
            )

    def _decoder(self, rows: int, longest: int) -> CachedDecoder | PlainDecoder:
        plan = self._plan
        # A graph has no cache. The model's own forward can run in its place wherever weights are used whole.
        splits_weights = any(isinstance(each, Shard) for layout in plan.layouts.values() for each in layout.used)
        has_cache = self._config is not None and "cache" in keywords_of(self._model)
        if has_cache and not plan.pipeline and not splits_weights:
            # Under a graph's plan the ranks do not negotiate their gathers, so they must then run the same rows.
            gathers = any(layout.gathered_axes for layout in plan.layouts.values())
            data_ranks = plan.stage_mesh.size if plan.program and not gathers else plan.data_ranks
            return CachedDecoder(self._model, self._passes, self._seed, rows, data_ranks)
        if self._config is not None:
            return PlainDecoder(self._model, plan, self._passes, self._seed, longest - 1, width=None)
        # A custom model may know no other length than it trains on, and may give no logits for a row's last position.
        width = self._trained_length if self._trained_length and longest <= self._trained_length else None
        return PlainDecoder(self._model, plan, self._passes, self._seed, longest, width)


def _checked_prompts(input_ids: Tensor, attention_mask: Tensor | None, max_new_tokens: int) -> tuple[Tensor, Tensor]:
    """The ids and their mask of ones and zeros, as int64 on the CPU."""
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.is_floating_point():
        raise ColoError("input_ids must be a tensor of integers, as [rows, length]. Give one prompt as ids[None].")
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise ColoError(f"max_new_tokens={max_new_tokens} must be a whole number, 1 or more.")
    prompts = input_ids.cpu().long()
    mask = torch.ones_like(prompts) if attention_mask is None else attention_mask.cpu().ne(0).long()
    if mask.shape != prompts.shape:
        raise ColoError(f"attention_mask has shape {list(mask.shape)}, but input_ids has {list(prompts.shape)}.")
    if not prompts.numel() or not mask.any(1).all():
        raise ColoError("A prompt is empty. Each row needs at least one token, such as the start token.")
    if prompts.min() < 0:
        raise ColoError(f"input_ids holds {int(prompts.min())}. Pad the prompts with an id that the model knows.")
    return prompts, mask
