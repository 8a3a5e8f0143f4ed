"""Blocks and losses written as people write them. Each takes x [rows, length, width] and a mask [rows, length]."""

import random

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

CLASSES = 7
BLOCKS, LOSSES = {}, {}


def _register(table, limits):
    def register(kind):
        kind.limits = frozenset(limits)
        table[kind.__name__] = kind
        return kind

    return register


def block(*limits):
    """What may excuse a block from matching.

    "graph": it cannot be captured. "cut": its result depends on how the batch is cut. "weights": it changes a weight or
    runs autograd. "fsdp": FSDP2 cannot follow it. "rows": it needs two rows. "16 bits": it fails under autocast.
    "fsdp in 16 bits": it reads weights during backward, when FSDP2 has them in another dtype.
    """
    return _register(BLOCKS, limits)


def loss(*limits):
    return _register(LOSSES, limits)


class Base(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width, self.a = width, nn.Linear(width, width)
        self.build(width)

    def build(self, width):
        pass


@block()
class Mlp(Base):
    def build(self, width):
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 10), nn.Linear(10, width, bias=False)

    def forward(self, x, mask):
        return x + self.down(F.gelu(self.up(self.norm(x))))


@block()
class Attention(Base):
    def build(self, width):
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x, mask):
        q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        seen = F.scaled_dot_product_attention(q, k, v, attn_mask=mask.bool()[:, None, None])
        return x + self.a(seen.transpose(1, 2).flatten(2))


@block()
class Twice(Base):
    def forward(self, x, mask):
        return self.a(self.a(x).tanh())


@block()
class Transposed(Base):
    def forward(self, x, mask):
        return self.a(x).sigmoid() @ self.a.weight + self.a.weight[0]


@block()
class Frozen(Base):
    def build(self, width):
        self.fixed = nn.Linear(width, width).requires_grad_(False)

    def forward(self, x, mask):
        return self.a(self.fixed(x))


@block()
class Unused(Base):
    def build(self, width):
        self.spare = nn.Linear(width, 3)

    def forward(self, x, mask):
        return self.a(x) * mask[..., None]


@block()
class Listed(Base):
    def build(self, width):
        self.parts = nn.ParameterList(torch.randn(width // 2, width) / 3 for _ in range(2))

    def forward(self, x, mask):
        return F.linear(x, weight=torch.cat(list(self.parts)), bias=self.a.bias)


@block()
class InPlaceInput(Base):
    def forward(self, x, mask):
        return self.a(x.mul_(0.9))


@block()
class InPlaceSlices(Base):
    def forward(self, x, mask):
        y = self.a(x)
        y[..., :2] *= 2
        y[:, 0] = 0.5
        return y


@block()
class InPlaceResidual(Base):
    def forward(self, x, mask):
        x += self.a(x * 2).tanh()
        return x


@block()
class Views(Base):
    def forward(self, x, mask):
        rows, length, _ = x.shape
        y = self.a(x.transpose(0, 1).reshape(-1, self.width)).view(length, rows, 2, -1)
        return y.flip(2).permute(1, 0, 2, 3).flatten(2) + x.roll(1, 1)


@block()
class LastToken(Base):
    def forward(self, x, mask):
        y = self.a(x)
        return y + y.take_along_dim(mask.sum(1).long().view(-1, 1, 1) - 1, 1)


@block()
class IndexedRows(Base):
    def forward(self, x, mask):
        y = self.a(x)
        return y + y[torch.arange(len(x)), mask.sum(1).long() - 1][:, None]


@block()
class Pooled(Base):
    def forward(self, x, mask):
        mean = (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return x.cumsum(1) / 3 + self.a(mean + x.amax(1))[:, None]


@block()
class Convolved(Base):
    def build(self, width):
        self.conv, self.norm = nn.Conv1d(width, width, 3, padding=1, groups=2), nn.GroupNorm(2, width)

    def forward(self, x, mask):
        return self.norm(self.conv(x.mT)).mT


@block()
class RowsAsGroups(Base):
    def build(self, width):
        self.kernel = nn.Parameter(torch.randn(width, 1, 3) / 2)

    def forward(self, x, mask):
        rows, length, width = x.shape
        y = F.conv1d(x.mT.reshape(1, -1, length), self.kernel.repeat(rows, 1, 1), padding=1, groups=rows * width)
        return y.view(rows, width, length).mT


@block()
class ByLength(Base):
    def forward(self, x, mask):
        return self.a(x) if x.shape[1] > 4 else x.tanh() * self.a.bias


@block("fsdp in 16 bits")
class Checkpointed(Base):
    def forward(self, x, mask):
        return torch.utils.checkpoint.checkpoint(lambda x: self.a(x).tanh(), x * 1, use_reentrant=False)


@block()
class Detached(Base):
    def forward(self, x, mask):
        y = self.a(x)
        with torch.no_grad():
            scale = y.abs().mean(-1, keepdim=True) + 1
        return y / scale + (y.tanh() - y).detach()


@block()
class PlainTensor(Base):
    """The loop anneals its temperature."""

    def build(self, width):
        self.temperature, self.settings, self.act = torch.tensor(1.0), {"gain": 1.0}, nn.Tanh()

    def forward(self, x, mask):
        return self.act(self.a(x) / self.temperature) * self.settings["gain"]

    def between_steps(self, step):
        if step == 0:
            self.temperature = self.temperature * 2
        else:
            self.settings["gain"], self.act = 0.5, nn.Softsign()


@block()
class HookedLater(Base):
    def forward(self, x, mask):
        return self.a(x)

    def between_steps(self, step):
        if step == 0:
            self.a.register_forward_hook(lambda module, inputs, output: output / 2)


@block()
class ClampedByLoop(Base):
    def forward(self, x, mask):
        return self.a(x)

    def between_steps(self, step):
        if not self.a.weight.is_meta:
            self.a.weight.data.clamp_(-0.2, 0.2)


@block()
class KeptInEval(Base):
    def build(self, width):
        self.norm, self.drop = nn.BatchNorm1d(width).eval(), nn.Dropout(0.5).eval()

    def forward(self, x, mask):
        return self.drop(self.norm(self.a(x).mT).mT)


@block()
class CachedMask(Base):
    def build(self, width):
        self.cache = {}

    def forward(self, x, mask):
        if "ramp" not in self.cache:
            self.cache["ramp"] = torch.linspace(0.5, 1, self.width)
        return self.a(x) * self.cache["ramp"]


@block("cut")
class Counter(Base):
    def build(self, width):
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, mask):
        if self.training:
            self.calls += 1
        return self.a(x) * (1 + self.calls / 4)


@block("cut")
class AssignedAverage(Base):
    def build(self, width):
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, x, mask):
        y = self.a(x)
        if self.training:
            self.mean = 0.7 * self.mean + 0.3 * y.detach().mean((0, 1))
        return y - self.mean


@block("cut", "16 bits")
class DataAverage(AssignedAverage):
    def forward(self, x, mask):
        y = self.a(x)
        if self.training:
            self.mean.data.lerp_(y.detach().mean((0, 1)), 0.3)
        return y - self.mean


@block("cut", "graph")
class DataScale(AssignedAverage):
    """Backward sees the buffer's new value."""

    def forward(self, x, mask):
        y = self.a(x) * self.mean + x
        if self.training:
            self.mean.data = self.mean.data + 0.25
        return y


@block("cut", "rows")
class BatchNormed(Base):
    def build(self, width):
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x, mask):
        return self.norm(self.a(x).mT).mT


@block("cut", "graph", "16 bits")
class SpectralNormed(Base):
    def build(self, width):
        nn.utils.parametrizations.spectral_norm(self.a)

    def forward(self, x, mask):
        return self.a(x)


@block("graph")
class ClampedActivation(Base):
    def forward(self, x, mask):
        y = self.a(x)
        y.data.clamp_(-0.3, 0.3)
        return self.a(y)


@block("graph")
class AssignedActivation(Base):
    def forward(self, x, mask):
        y = self.a(x) * 1
        y.data = y.data.tanh()
        return y


@block("graph")
class Selected(Base):
    def forward(self, x, mask):
        y = torch.zeros_like(x)
        y[mask.bool()] = self.a(x[mask.bool()]).to(y.dtype)
        return y + x


@block("graph")
class PythonRandom(Base):
    def build(self, width):
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x, mask):
        return self.a(x) * (1 + 0 * random.random())


@block("graph", "cut")
class PythonCounter(Base):
    def build(self, width):
        self.calls = 0

    def forward(self, x, mask):
        self.calls += self.training
        return self.a(x) * (1 + self.calls / 4)


@block("graph", "cut")
class Queue(Base):
    def build(self, width):
        self.seen = []

    def forward(self, x, mask):
        if self.training:
            self.seen.append(1.0)
        return self.a(x) / (1 + len(self.seen))


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad / 2


@block("graph")
class OwnBackward(Base):
    def forward(self, x, mask):
        return x + self.a(_Reversed.apply(x))


@block("graph", "weights")
class MaskedWeight(Base):
    def forward(self, x, mask):
        self.a.weight.data *= torch.ones(self.width, self.width).tril()
        return self.a(x)


@block("graph", "weights")
class AssignedWeight(Base):
    def forward(self, x, mask):
        self.a.weight.data = self.a.weight.data.clamp(-0.3, 0.3)
        return self.a(x)


@block("graph", "weights", "cut")
class DecayedWeight(Base):
    def forward(self, x, mask):
        with torch.no_grad():
            self.a.bias.mul_(0.5)
        return self.a(x)


@block("graph", "weights", "cut")
class Renormed(Base):
    def build(self, width):
        self.table = nn.Embedding(9, width, max_norm=1.0)

    def forward(self, x, mask):
        return self.a(x) + self.table(mask.sum(1).long())[:, None]


@block()
class Sparse(Base):
    def build(self, width):
        self.table = nn.Embedding(9, width, sparse=True)

    def forward(self, x, mask):
        return self.a(x) + self.table(mask.sum(1).long())[:, None]


@loss()
def cross_entropy(logits, labels, mask):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@loss()
def classes_second(logits, labels, mask):
    return F.cross_entropy(logits.mT, labels, label_smoothing=0.1)


@loss()
def by_hand(logits, labels, mask):
    picked = logits.float().log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return -(picked * mask).sum() / mask.sum()


@loss()
def with_z_loss(logits, labels, mask):
    return cross_entropy(logits, labels, mask) + 0.01 * (logits.logsumexp(-1).square() * mask).sum() / mask.sum()


@loss("cut")
def class_weights(logits, labels, mask):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), weight=torch.arange(1.0, CLASSES + 1))


@loss("cut")
def other_ignored_index(logits, labels, mask):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten().clamp(min=-1) // 6 + 1, ignore_index=0) + (
        F.cross_entropy(logits.flatten(0, 1), labels.flatten().clamp(min=0), ignore_index=CLASSES - 1)
    )


@loss("cut")
def in_batch_negatives(logits, labels, mask):
    pooled = logits.mean(1)
    return F.cross_entropy(pooled @ pooled.flip(1).T, torch.arange(len(pooled))) + cross_entropy(logits, labels, mask)


@loss("cut")
def summed(logits, labels, mask):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / 20


@loss("cut")
def root(logits, labels, mask):
    return by_hand(logits * 4, labels, mask).sqrt()
