"""Small models, and the three kinds written out in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn

from colo.reparam import LoRA, SpectralNorm, WeightNorm

KINDS = {"weight_norm": WeightNorm, "spectral_norm": SpectralNorm, "lora": LoRA}
VOCAB = 13


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.conv = nn.Conv1d(8, 8, 3, padding=1)
        self.up = nn.Linear(8, 11)
        self.down = nn.Linear(11, 8, bias=False)

    def forward(self, x):
        mixed = self.conv(self.norm(x).transpose(1, 2)).transpose(1, 2)
        return x + self.down(torch.tanh(self.up(mixed)))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 8)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(8, VOCAB, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels=None):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def tied():
    torch.manual_seed(0)
    return Tied()


def token_ids(seed=0, rows=4):
    return torch.randint(1, VOCAB, (rows, 6), generator=torch.Generator().manual_seed(seed))


def disturb(model):
    """Move everything trainable away from its start, as training would."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
    return model
