"""What every contender trains: a model's shape, its initial weights, and a stream of batches."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

LEARNING_RATE = 3e-4
WEIGHT_DECAY = 0.01
CLIP_NORM = 1.0


@dataclass(frozen=True)
class Workload:
    """A causal language model, as the content of its config.json, and the size of a global batch."""

    name: str
    config: dict[str, Any]
    batch_size: int
    seq_len: int

    @property
    def tokens(self) -> int:
        return self.batch_size * self.seq_len

    def __str__(self) -> str:
        return f"{self.name}, batch {self.batch_size} x {self.seq_len}"

    def model_config(self) -> Any:
        config = transformers.AutoConfig.for_model(**self.config)
        config.use_cache = False
        # With dropout, no two contenders would learn the same thing.
        dropouts = [key for key, value in vars(config).items() if "drop" in key and isinstance(value, float)]
        config.update(dict.fromkeys(dropouts, 0.0))
        return config

    def empty_model(self) -> Any:
        """The model with its parameters on meta and real buffers."""

        def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            if parameter.is_meta:
                return parameter  # a tied weight is registered twice, and must stay one
            return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

        with nn.modules.module.register_module_parameter_registration_hook(to_meta):
            model = transformers.AutoModelForCausalLM.from_config(self.model_config(), dtype=torch.float32)
        return model.train()

    def model(self) -> Any:
        """The model with its initial weights. Swapping them in keeps tied weights tied."""
        model = self.empty_model()
        for name, parameter in model.named_parameters():
            torch.utils.swap_tensors(parameter, nn.Parameter(initial_weight(name, parameter.shape)))
        return model

    def batch(self, step: int) -> dict[str, Tensor]:
        """Tokens whose frequencies fall off as words' do, so that there is something to learn."""
        uniform = torch.rand(self.batch_size, self.seq_len, generator=torch.Generator().manual_seed(step))
        ids = (self.config["vocab_size"] ** uniform).long() - 1
        return {"input_ids": ids, "labels": ids.clone()}

    def flops_per_step(self) -> float:
        """The arithmetic of forward and backward, through each matrix and through the causal half of attention."""
        config = self.model_config()
        matrix_elements = 0
        for module in self.empty_model().modules():
            if isinstance(module, nn.Embedding):
                continue  # a look-up multiplies nothing
            for parameter in module.parameters(recurse=False):
                if parameter.ndim == 3:  # stacked experts, of which a token meets only those that it chooses
                    matrix_elements += config.num_experts_per_tok * parameter[0].numel()
                elif parameter.ndim > 1:
                    matrix_elements += parameter.numel()
        attention = config.num_hidden_layers * self.seq_len * config.hidden_size
        # A multiplication and an addition for each, in one product of forward and two of backward.
        return 6.0 * self.tokens * (matrix_elements + attention)


def initial_weight(name: str, shape: torch.Size) -> Tensor:
    """A weight's starting value. It follows from the name, so every contender can make it in any order."""
    if len(shape) >= 2:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shape).normal_(std=0.02, generator=generator)
    if name.endswith("bias"):
        return torch.zeros(shape)
    return torch.ones(shape)


def _llama(vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, tied: bool) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
    }


_SMALL_MIXTURE = _llama(2048, 256, 768, 4, 4, 2, tied=False) | {
    "model_type": "qwen3_moe",
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 384,
    "norm_topk_prob": True,
}
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tiny", _llama(256, 64, 128, 2, 4, 2, tied=True), 8, 32),
        Workload("llama-deep", _llama(16384, 384, 1024, 6, 6, 2, tied=True), 8, 256),
        Workload("llama-wide", _llama(4096, 1024, 2816, 4, 16, 4, tied=False), 2, 64),
        Workload("moe-small", _SMALL_MIXTURE, 8, 256),
        Workload("smollm2", _llama(49152, 576, 1536, 30, 9, 3, tied=True), 2, 256),
        Workload("smollm2-long", _llama(49152, 576, 1536, 30, 9, 3, tied=True), 16, 2048),
        Workload("llama-1b", _llama(128256, 2048, 8192, 16, 32, 8, tied=True), 8, 1024),
    )
}
DEFAULTS = {"cpu": ["llama-deep", "llama-wide", "smollm2", "moe-small"], "cuda": ["smollm2-long", "llama-1b"]}


def find(name: str) -> Workload:
    """Return a workload by its name, or make one from a folder that holds a causal language model's config.json."""
    if name in WORKLOADS:
        return WORKLOADS[name]
    try:
        config = json.loads((Path(name) / "config.json").read_text())
        workload = Workload(Path(name).resolve().name, config, 8, 256)
        # The file may leave the vocabulary's size to the model's default, and `batch` needs it.
        return Workload(workload.name, config | {"vocab_size": workload.model_config().vocab_size}, 8, 256)
    except (OSError, ValueError, TypeError) as error:
        raise SystemExit(
            f"'{name}' is neither a workload ({', '.join(WORKLOADS)}) nor a folder with a usable config.json: {error}"
        ) from None
