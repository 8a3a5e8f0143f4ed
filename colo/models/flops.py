"""A model's arithmetic per token or image, for MFU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode


@dataclass(frozen=True)
class TokenCost:
    """The weights that each token is multiplied by, and the summed width of the attention layers that it passes."""

    weights: float
    attention_width: float

    def per_token(self, seq_len: int) -> float:
        """The usual estimate (PaLM, appendix B)."""
        return 6 * self.weights + 12 * self.attention_width * seq_len


def token_cost(module: nn.Module) -> TokenCost:
    """Works on any module. Where there is a Hugging Face config, it tells of experts and attention."""
    config = getattr(module, "config", None)
    weights: float = _weights_per_token(module, getattr(config, "num_experts_per_tok", None))
    if getattr(config, "is_encoder_decoder", False):
        weights /= 2  # a token passes through the encoder or the decoder, not both

    if hasattr(config, "num_attention_heads"):
        width = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
    else:
        width = sum(each.embed_dim for each in module.modules() if isinstance(each, nn.MultiheadAttention))
    return TokenCost(weights, width)


def _weights_per_token(module: nn.Module, experts_per_token: int | None) -> float:
    """The elements of the matrices that a token is multiplied by. An embedding is only looked up."""
    count = 0.0
    for owner in module.modules():
        if isinstance(owner, nn.Embedding):
            continue
        for weight in owner.parameters(recurse=False):
            # A layer's experts are stacked as [experts, rows, columns], and a token visits only some.
            is_stack_of_experts = weight.ndim == 3 and len(weight) == getattr(owner, "num_experts", None)
            if experts_per_token and is_stack_of_experts:
                count += experts_per_token * weight.shape[1:].numel()
            elif weight.ndim >= 2:
                count += weight.numel()
    return count


def per_image(build: Callable[[], nn.Module], batch: dict[str, Tensor]) -> float | None:
    """FLOPs for one image, counted in a forward pass on meta. None for a model that cannot run there."""
    try:
        module = build().to("meta")
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            module(**{name: value.to("meta") for name, value in batch.items()})
    except RuntimeError:
        return None
    # Backward costs twice what forward does.
    return 3 * counter.get_total_flops() / len(batch["labels"])
