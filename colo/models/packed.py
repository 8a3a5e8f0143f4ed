"""Make a model's attention keep to the rows of packed sequences, through `packed_attention`.

A transformers model gets an attention implementation of colo's, by that library's own interface. In any other model,
each call of `scaled_dot_product_attention(..., is_causal=True)` is replaced. A mask that a model makes or reads for
itself is left as it is. Nothing here proves that the rows are apart: `colo.job.leaks` tests the result.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from colo import compat
from colo.errors import ColoError
from colo.kernels.packed_attention import packed_attention, row_lengths
from colo.tasks.packing import is_real
from colo.tensor.modules import find_blocks, wrap_forward

_IMPLEMENTATION = "colo_packed"
_LEAST_SLOTS = 3  # the test for leaks puts a row between two others

# The rows of the forward pass that is running. Only code outside the blocks reads it, and hands it to them as an
# argument, since a block may be compiled, or run again in backward.
_lengths: ContextVar[Tensor | None] = ContextVar("lengths", default=None)


def keep_rows_apart(model: nn.Module, most_rows: int, pad_id: int) -> list[str]:
    """Changes the model in place, for batches that have `position_ids`. Returns what the user should hear."""
    from transformers import PreTrainedModel

    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    switched = [part for part in parts if _switch_implementation(part)]
    if not switched and parts and parts[0] is model:
        return [
            f"{type(model).__name__} computes attention in a way of its own, so packed rows are kept apart by a mask "
            "of data.seq_len squared, and no work between rows is skipped. A lower data.seq_len may be faster."
        ]

    slots = max(most_rows + 1, _LEAST_SLOTS)  # the padding is a row too
    intercepts = not switched
    if intercepts:
        for block in find_blocks(model).values():
            _intercept_in_block(block)
    positions = inspect.signature(model.forward).parameters.get("position_ids")
    needs_positions = positions is not None and positions.default is positions.empty

    def run(forward: Callable[..., Any], /, *args: Any, **batch: Any) -> Any:
        # Generation has positions too, of one text in each sequence, but no labels.
        if batch.get("position_ids") is None or "labels" not in batch:
            if needs_positions and batch.get("position_ids") is None:
                batch["position_ids"] = torch.ones_like(batch["input_ids"]).cumsum(1) - 1
            return forward(*args, **batch)
        if switched and batch.get("output_router_logits", routes_with_a_loss(model)):
            # The router's balancing loss is a mean over the tokens that this mask has.
            batch["attention_mask"] = is_real(batch, pad_id).long()
        lengths = row_lengths(batch["position_ids"], slots)
        with ExitStack() as stack:
            stack.callback(_lengths.reset, _lengths.set(lengths))
            if intercepts:
                stack.enter_context(_CausalByRow(lengths))
            return forward(*args, **batch)

    wrap_forward(model, run)
    return []


def routes_with_a_loss(model: nn.Module) -> bool:
    """Whether this is a transformers model that adds a loss for balancing its experts."""
    return bool(getattr(getattr(model, "config", None), "output_router_logits", False))


def _switch_implementation(model: Any) -> bool:
    """Whether the model now uses `_attend`. It can if torch's own attention serves it: with no soft cap or sinks."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, _make_mask)
    text = model.config.get_text_config()
    if compat.attention_implementation(text) == "sdpa":
        model.set_attn_implementation(_IMPLEMENTATION)
    return compat.attention_implementation(text) == _IMPLEMENTATION


class _UnbuiltMask:
    """Stands for a causal mask on its way to `_attend`. A model that reads it gets the tensor that it asked for."""

    def __init__(self, lengths: Tensor, sliding_window: int | None, arguments: dict[str, Any]) -> None:
        self.lengths = lengths
        self.sliding_window = sliding_window
        self.arguments = arguments

    def build(self) -> Tensor:
        from transformers.masking_utils import sdpa_mask

        mask = sdpa_mask(**{**self.arguments, "allow_is_causal_skip": False})
        assert mask is not None
        return mask

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.build(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.build()[index]

    def __invert__(self) -> Tensor:
        return ~self.build()

    def __and__(self, other: Any) -> Tensor:
        return self.build() & other

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def built(item: Any) -> Any:
            if type(item) in (list, tuple):
                return type(item)(map(built, item))
            return item.build() if isinstance(item, cls) else item

        return function(*built(args), **{name: built(item) for name, item in (kwargs or {}).items()})


def _make_mask(**arguments: Any) -> _UnbuiltMask | Tensor | None:
    """transformers calls this once for each kind of layer, in place of its `sdpa_mask`."""
    from transformers.masking_utils import sdpa_mask

    lengths = _lengths.get()
    # It asks for `use_vmap` where the model has added a rule of its own to the mask.
    is_only_causal = "allow_is_bidirectional_skip" not in arguments and not arguments.get("use_vmap")
    if lengths is None or not is_only_causal:
        return sdpa_mask(**arguments)
    local_size = arguments.get("local_size")
    is_chunked = local_size is not None and local_size == getattr(arguments["config"], "attention_chunk_size", None)
    if is_chunked and arguments["q_length"] > local_size:
        return sdpa_mask(**arguments)
    return _UnbuiltMask(lengths, local_size, arguments)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """transformers calls this in each layer, in place of its `sdpa_attention_forward`."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    mask = attention_mask
    if isinstance(mask, _UnbuiltMask):
        if options.get("position_bias") is None and options.get("softcap") is None:
            dropout, scale = options.get("dropout", 0.0), options.get("scaling")
            result = packed_attention(query, key, value, mask.lengths, mask.sliding_window, dropout, scale)
            return result.transpose(1, 2).contiguous(), None
        mask = mask.build()
    return sdpa_attention_forward(module, query, key, value, mask, **options)


class _CausalByRow(TorchFunctionMode):
    """While this is on, causal attention over whole sequences keeps to their rows."""

    def __init__(self, lengths: Tensor) -> None:
        super().__init__()
        self.lengths = lengths

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is compat.SCALED_DOT_PRODUCT_ATTENTION:
            result = self._attention(*args, **(kwargs or {}))
            if result is not None:
                return result
        return function(*args, **(kwargs or {}))

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        """None for a call that is not of that kind."""
        if attn_mask is not None or not is_causal or query.ndim not in (3, 4):
            return None
        if query.shape[0] != self.lengths.shape[0] or query.shape[-2] != key.shape[-2]:
            return None
        if not torch.compiler.is_compiling() and compat.in_autograd_function():
            raise ColoError(
                "The model recomputes its attention with its own checkpoint, which would run it again without the "
                "bounds of the packed rows. Take that out and use train.recompute=true, or leave data.pack=false."
            )
        if query.ndim == 3:  # one head
            operands = query[:, None], key[:, None], value[:, None]
            return packed_attention(*operands, self.lengths, None, dropout_p, scale).squeeze(1)
        return packed_attention(query, key, value, self.lengths, None, dropout_p, scale)


def _intercept_in_block(block: nn.Module) -> None:
    """Gives the block a `_CausalByRow` of its own, inside whatever compiles or recomputes it later."""
    suspended: list[ExitStack] = []

    def hand_over(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        # The model's mode is put aside, so that the block's first run finds what a second one would.
        suspended.append(ExitStack())
        suspended[-1].enter_context(compat.mode_suspended(_CausalByRow))
        return args, {**kwargs, "packed_lengths": _lengths.get()}

    def take_back(*_: Any) -> None:
        if suspended:  # an earlier hook may have failed before `hand_over`
            suspended.pop().close()

    block.register_forward_pre_hook(hand_over, with_kwargs=True)
    block.register_forward_hook(take_back, always_call=True)
    wrap_forward(block, _run_block)


def _run_block(forward: Callable[..., Any], /, *args: Any, packed_lengths: Tensor | None = None, **kwargs: Any) -> Any:
    if packed_lengths is None:
        return forward(*args, **kwargs)
    with _CausalByRow(packed_lengths):
        return forward(*args, **kwargs)
