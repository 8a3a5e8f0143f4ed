"""Tiny models, batches for them, and the plain single-process PyTorch loop that every layout must match."""

import functools

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

hf.logging.set_verbosity_error()
VOCABULARY = 65
_TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {**_TEXT, **_SIZES, "num_key_value_heads": 2, "initializer_range": 0.1}
_ENCODER = {**_SIZES, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.1}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(12), nn.Linear(12, 20), nn.Linear(20, 12)

    def forward(self, x):
        return x + self.down(torch.relu_(self.up(self.norm(x))))


def next_token_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].reshape(-1, logits.shape[-1]), labels[:, 1:].reshape(-1))


class Awkward(nn.Module):
    """Uses its weights in every way that module hooks miss, and has a value that skips the blocks."""

    def __init__(self, blocks=3):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 12, padding_idx=3)
        self.halves = nn.ParameterList(torch.randn(6, 12) / 3 for _ in range(2))
        self.twice, self.unused, self.borrowed = nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 12)
        self.table = nn.Parameter(torch.randn(3, 12))
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))

    def forward(self, input_ids, labels, attention_mask=None):
        first = self.embed(input_ids) / 3
        x = self.twice(torch.tanh(self.twice(first))) @ torch.cat(list(self.halves)).T
        for block in self.blocks:
            x = block(x)
        x = F.linear(x, weight=self.borrowed.weight, bias=self.borrowed.bias) + self.table[1] + first
        return next_token_loss(x @ self.embed.weight.T / self.embed.weight.shape[1], labels)


class Stack(nn.Module):
    """A plain custom model."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 12), nn.Linear(12, VOCABULARY)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))

    def forward(self, input_ids, labels, attention_mask=None):
        return {"loss": next_token_loss(self.head(self.blocks(self.embed(input_ids))), labels)}


def _gpt2(**options):
    quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "initializer_range": 0.1}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**{**_TEXT, **quiet, "n_embd": 32, "n_layer": 2, "n_head": 4, **options}))


def _t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_decoder_layers": 1, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(**_TEXT, **sizes, dropout_rate=0.0, decoder_start_token_id=0))


MODELS = {
    "llama": lambda **o: hf.LlamaForCausalLM(hf.LlamaConfig(**{**_DECODER, **o}, tie_word_embeddings=True)),
    "qwen2": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**_DECODER)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**_DECODER, num_local_experts=4)),
    "gpt2": _gpt2,
    "bert": lambda **o: hf.BertForMaskedLM(hf.BertConfig(**{**_ENCODER, **_TEXT, **o}, max_position_embeddings=32)),
    "t5": _t5,
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**_ENCODER, image_size=16, patch_size=8, num_labels=3)),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 12], depths=[1, 1], layer_type="basic", num_labels=3)
    ),
    "awkward": Awkward,
    "stack": Stack,
}
for _name in ("Llama", "Qwen2", "Mixtral"):  # so that forked ranks need not import them
    getattr(hf, f"{_name}ForCausalLM")
_LOADED = hf.GPT2LMHeadModel, hf.BertForMaskedLM, hf.T5ForConditionalGeneration, hf.ViTForImageClassification


def make_model(name, **options):
    """``name`` is a key of MODELS, or a class."""
    torch.manual_seed(0)
    model = MODELS.get(name, name)(**options).train()
    with torch.no_grad():
        # Zero biases and unit scales would hide mistakes in how they are split.
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.add_(torch.randn_like(weight) * 0.05)
    return model


def make_batch(name, rows=8, length=9, seed=0, padded=False):
    """Rows have very different numbers of targets."""
    generator = torch.Generator().manual_seed(seed)
    draw = functools.partial(torch.randint, generator=generator)
    if name in ("vit", "resnet"):
        size = 16 if name == "vit" else 32
        return {"pixel_values": torch.randn(rows, 3, size, size, generator=generator), "labels": draw(3, (rows,))}
    ids, positions = draw(VOCABULARY, (rows, length)), torch.arange(length)
    labels = ids.masked_fill(positions >= draw(2, length + 1, (rows, 1)), -100)
    batch = {"input_ids": ids, "labels": labels[:, :-2].contiguous() if name == "t5" else labels}
    if padded or name in ("bert", "t5"):
        batch["attention_mask"] = (labels != -100).long()
    return batch


def sgd(named, lr=0.1):
    return torch.optim.SGD([weight for _, weight in named], lr=lr, momentum=0.5, weight_decay=0.01)


def adamw(named):
    return torch.optim.AdamW([weight for _, weight in named], lr=1e-3, fused=True)


def loss_of(output):
    return output if isinstance(output, torch.Tensor) else output["loss"]


def train_plainly(model, batches, optimizer=sgd, clip_norm=None):
    """Each step's loss and gradient norm, and the first step's gradients. The model is left trained."""
    optimizer = optimizer([(name, weight) for name, weight in model.named_parameters() if weight.requires_grad])
    history, first = [], None
    for batch in batches:
        model.zero_grad()
        loss = loss_of(model(**batch))
        loss.backward()
        first = first or {name: w.grad if w.grad is None else w.grad.clone() for name, w in model.named_parameters()}
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm or float("inf"))
        optimizer.step()
        history.append((loss.item(), norm.item()))
    return history, first
