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
    config = getattr(module, "config", None)
    experts_used = getattr(config, "num_experts_per_tok", None)
    weights = 0.0
    for owner in module.modules():
        if not isinstance(owner, nn.Embedding):
            for weight in owner.parameters(recurse=False):
                if experts_used and weight.ndim == 3 and len(weight) == getattr(owner, "num_experts", None):
                    weights += experts_used * weight.shape[1:].numel()
                elif weight.ndim >= 2:
                    weights += weight.numel()
    width = sum(each.embed_dim for each in module.modules() if isinstance(each, nn.MultiheadAttention))
    if hasattr(config, "num_attention_heads"):
        width = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
    # A token passes through the encoder or the decoder, not both.
    return TokenCost(weights / 2 if getattr(config, "is_encoder_decoder", False) else weights, width)


def per_image(build: Callable[[], nn.Module], batch: dict[str, Tensor]) -> float | None:
    """Counted in a forward pass on meta; None for a model that cannot run there."""
    try:
        module = build().to("meta")
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            module(**{name: value.to("meta") for name, value in batch.items()})
    except RuntimeError:
        return None
    return 3 * counter.get_total_flops() / len(batch["labels"])
