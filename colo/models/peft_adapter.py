"""Reading a LoRA adapter that PEFT wrote, so as to merge it into its base model's weights.

Its tensors say which layers it adapts. Its config is read only for the scale, and for the features under which the
adapted model is more than a sum of weights, which are refused.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from colo.data.cache import digest_of
from colo.errors import ColoError
from colo.models.boxes import Box
from colo.models.files import WeightFiles
from colo.models.stored import StoredWeight, add_low_rank, whole_box
from colo.reparam.weights import is_conv1d

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MERGE_IT_YOURSELF = "Merge it with PEFT's merge_and_unload(), save the result, and name that folder."

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
# The settings that are reproduced, or that have no bearing on the trained weights. Any other must be off.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "init_lora_weights", "eva_config"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "merge_weights"),
}
# The other initialisations, such as PiSSA, also change the base model's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "orthogonal", "eva", "mica", "nora")


def read_adapter_config(folder: Path, name: str) -> dict[str, Any]:
    """adapter_config.json, if it describes an adapter that can be merged. `name` is for messages."""
    try:
        config = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ColoError(f"{folder / ADAPTER_CONFIG} cannot be read ({error}). Fetch it again.") from None
    if config.get("peft_type") != "LORA":
        raise ColoError(f"{name} has peft_type={config.get('peft_type')}, and only LORA is read. {MERGE_IT_YOURSELF}")
    features = [key for key, value in config.items() if value and key not in _UNDERSTOOD]
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
        features.insert(0, f"init_lora_weights={config['init_lora_weights']}")
    if features:
        raise ColoError(f"The adapter {name} uses {', '.join(features)}, which colo cannot merge. {MERGE_IT_YOURSELF}")
    if not config.get("base_model_name_or_path"):
        raise ColoError(
            f"The adapter {name} names no base model. Set base_model_name_or_path in its {ADAPTER_CONFIG}, or, if a "
            "run of colo wrote it, name that run's folder."
        )
    return config


@dataclass
class AdaptedLayer:
    """One layer's tensors in the adapter's file."""

    path: str  # of the module, as PEFT named it
    keys: dict[str, str] = field(default_factory=dict)  # by role: A, B and, under DoRA, magnitude_vector


class PeftAdapter:
    """The content of an adapter's file, by the names of the weights that it changes. Making it reads no tensor."""

    def __init__(self, name: str, config: dict[str, Any], files: WeightFiles) -> None:
        self.name = name
        self.files = files
        self.layers: dict[str, AdaptedLayer] = {}
        self.whole: dict[str, str] = {}  # the key of each tensor that replaces the base model's
        self._config = config
        for key in files.entries:
            inner = key.removeprefix(_PREFIX)
            if factor := _FACTOR.fullmatch(inner):
                layer = self.layers.setdefault(f"{factor[1]}.weight", AdaptedLayer(factor[1]))
                layer.keys[factor[2].removeprefix("embedding_")] = key
            elif ".lora_" in inner:
                raise ColoError(f"The adapter {name} holds {key}, which colo cannot merge. {MERGE_IT_YOURSELF}")
            elif ".original_module." not in inner:  # PEFT's unused copy of a module that it has replaced
                self.whole[re.sub(r"\.(base_layer|modules_to_save)\.", ".", inner)] = key
        if not self.layers:
            raise ColoError(f"{files.paths[0]} holds no LoRA factors. Save the adapter again with save_pretrained.")

    def digest(self) -> str:
        """Tells adapters apart: by their tensors, and by the settings that scale them."""
        scaling = [self._config.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
        return digest_of([self.files.digest(), scaling])

    def replaces_module(self, key: str) -> bool:
        """Whether this tensor is in a module of which PEFT makes a copy, which is then tied to nothing."""
        endings = [*(self._config.get("modules_to_save") or ()), *(self._config.get("modules_to_tie") or ())]
        return any(f"{ending}." in key for ending in endings)

    def vocab_size(self, config: Any) -> int | None:
        """The rows of the token embedding, if the adapter holds it. Tokens are often added for a fine-tune."""
        from transformers import AutoModel

        matrices = {name: key for name, key in self.whole.items() if len(self.files.entries[key].shape) == 2}
        if not matrices or not hasattr(config.get_text_config(), "vocab_size"):
            return None
        try:
            with torch.device("meta"):
                model = AutoModel.from_config(config, trust_remote_code=False)
            embedding = model.get_input_embeddings()
        except (ValueError, NotImplementedError):  # the size of its tensors is still checked when they are matched
            return None
        for path, module in model.named_modules(remove_duplicate=False):
            for name, key in matrices.items():
                if module is embedding and f".{name}".endswith(f".{path}.weight"):
                    return self.files.entries[key].shape[0]
        return None

    def merged(self, layer: AdaptedLayer, module: nn.Module, base: StoredWeight) -> StoredWeight:
        """The weight of `module` with the layer's update added."""
        # An embedding and GPT-2's Conv1D store [inputs, outputs]. Like PEFT, this goes by the layer and not the config.
        inputs_first = isinstance(module, nn.Embedding) or is_conv1d(module)
        rank = self._checked_rank(layer, base.shape, inputs_first)
        scale = self._alpha(layer.path) / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

        def update(part: Tensor, box: Box) -> Tensor:
            a = self.files.read(layer.keys["A"])  # [rank, inputs, *kernel]
            b = self.files.read(layer.keys["B"]).flatten(1)  # [outputs, rank]
            left, right = (a.t(), b.t()) if inputs_first else (b, a)
            return add_low_rank(part, box, left, right, scale)

        def read() -> Tensor:
            return update(base.read(), whole_box(base.shape))

        if "magnitude_vector" in layer.keys:
            return StoredWeight(base.shape, partial(self._rescaled, read, layer, int(inputs_first)), None)
        read_base = base.read_box
        if read_base is None:
            return StoredWeight(base.shape, read, None, base.is_grown)
        return StoredWeight(base.shape, read, lambda box: update(read_base(box), box))

    def _rescaled(self, read: Callable[[], Tensor], layer: AdaptedLayer, output_dim: int) -> Tensor:
        """DoRA: each output's weights get the length that the adapter has learnt."""
        weight = read().double()
        norm = torch.linalg.vector_norm(weight, dim=[d for d in range(weight.ndim) if d != output_dim], keepdim=True)
        magnitude = self.files.read(layer.keys["magnitude_vector"]).view(norm.shape)
        return (weight * (magnitude / norm)).float()

    def _alpha(self, path: str) -> float:
        """By PEFT's rule: the first pattern that fits the end of the path."""
        for pattern, alpha in (self._config.get("alpha_pattern") or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", path):
                return alpha
        return self._config.get("lora_alpha", 8)

    def _checked_rank(self, layer: AdaptedLayer, shape: tuple[int, ...], inputs_first: bool) -> int:
        """The factors' rank, if they make an update of this shape."""
        needed = {"A", "B", "magnitude_vector"} if self._config.get("use_dora") else {"A", "B"}
        if layer.keys.keys() != needed:
            raise ColoError(
                f"The adapter {self.name} should hold {', '.join(sorted(needed))} for {layer.path}, but holds "
                f"{', '.join(sorted(layer.keys))}. Save it again with save_pretrained."
            )
        a, b = (self.files.entries[layer.keys[role]].shape for role in "AB")
        made = (*b[:1], *a[1:])
        if inputs_first:
            made = made[::-1]
        if made != shape or a[:1] != (math.prod(b[1:]),):
            raise ColoError(
                f"The adapter {self.name} has factors of {list(b)} and {list(a)} for {layer.path}, whose weight is "
                f"{list(shape)}. Check base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        return a[0]
