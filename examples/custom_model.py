"""A model of one's own: python train.py model=custom model._target_=examples.custom_model.GatedMixer model.width=32"""

import torch
import torch.nn.functional as F
from torch import nn


class GatedMixer(nn.Module):
    """Predicts the next token from the last few, with causal convolutions."""

    def __init__(self, vocab_size: int = 512, width: int = 64, layers: int = 2, window: int = 4) -> None:
        super().__init__()
        self.window = window
        self.embed = nn.Embedding(vocab_size, width)
        self.mixers = nn.ModuleList(nn.Conv1d(width, 2 * width, window) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        x = self.embed(input_ids).transpose(1, 2)
        for mixer in self.mixers:
            x = x + F.glu(mixer(F.pad(x, (self.window - 1, 0))), dim=1)
        logits = self.head(self.norm(x.transpose(1, 2)))
        # The mean over the targets, as Hugging Face's models give it: labels are not yet shifted, and -100 is ignored.
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return {"loss": loss, "logits": logits}
