"""Writing LoRA's factors in PEFT's format.

colo adds the update to a weight, and PEFT adds it to a layer's output. So each weight's factors are given to every
layer that holds it, in the shapes of that kind of layer.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import parametrize

from colo import compat
from colo.reparam.weights import CONVOLUTIONS, OwnedWeight, find_weights, is_conv1d, join

_PREFIX = "base_model.model"  # where a PeftModel keeps the model that it wraps
_PEFT_HEADS = ("classifier", "score")  # PEFT expects a sequence classifier's adapter to hold these modules whole


@dataclass(frozen=True)
class AdapterBase:
    """The model that an adapter is loaded onto."""

    name: str | None = None  # a hub id or a folder
    revision: str | None = None
    new_names: tuple[str, ...] = ()
    """The weights that training did not start from as `name` has them, such as a grown embedding. Frozen or not, the
    adapter must hold them."""


class LowRankUpdate(NamedTuple):
    """What is added to one weight: (alpha / rank) * b @ a, transposed if its first owner is a Conv1D."""

    weight: OwnedWeight
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    alpha: float


def can_express(weight: OwnedWeight) -> bool:
    """Whether PEFT, which wraps a layer's forward, can add the same update wherever this weight is used."""
    return all(attribute == "weight" and _is_adaptable(module) for _, module, attribute in weight.owners)


def whole_tensors(model: nn.Module, whole_modules: Sequence[str], base: AdapterBase) -> dict[str, str]:
    """What the adapter holds besides the factors. Each key in its file maps to the tensor's name in the engine.

    The two differ for a tied weight, which the engine has under its first name only, and for an adapted one.
    """
    names = {}
    first_names = {}  # of each weight, by all its names
    for weight in find_weights(model):
        for owner in weight.owners:
            first_names[owner.name] = weight.name
            if weight.name not in base.new_names:
                continue
            if isinstance(weight.value, nn.Parameter):
                names[owner.name] = weight.name
            else:
                # PEFT keeps a layer that it adapts as `base_layer` of its own wrapper.
                names[join(owner.path, "base_layer", owner.attribute)] = f"{weight.name}.base"
    for path in whole_modules:
        for key in model.get_submodule(path).state_dict():
            name = join(path, key)
            names[name] = first_names.get(name, name)
    return names


def write(
    folder: Path,
    model: nn.Module,
    updates: Sequence[LowRankUpdate],
    whole_modules: Sequence[str],
    tensors: Mapping[str, Tensor],
    base: AdapterBase,
) -> None:
    """Writes adapter_model.safetensors and adapter_config.json. `tensors` has those that `whole_tensors` names."""
    import safetensors.torch

    modules = dict(model.named_modules())
    state = {key: tensors[name] for key, name in whole_tensors(model, whole_modules, base).items()}
    # PEFT knows nothing of ties, so each module that shares a weight gets its own copy of the factors.
    layers = {}
    for update in updates:
        for owner in update.weight.owners:
            if owner.path in modules:
                layers[owner.path] = update
                for key, factor in _factors(owner.module, update).items():
                    state[join(owner.path, key)] = factor

    copies = {join(_PREFIX, key): tensor.detach().cpu().contiguous().clone() for key, tensor in state.items()}
    config = {
        **_lora_settings(modules, layers),
        "modules_to_save": list(whole_modules) or None,
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        **_loader_settings(model, whole_modules),
    }
    folder.mkdir(parents=True, exist_ok=True)
    # Not `save_file`, whose file only its owner can read.
    (folder / "adapter_model.safetensors").write_bytes(safetensors.torch.save(copies, metadata={"format": "pt"}))
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _is_adaptable(module: nn.Module) -> bool:
    """Whether PEFT has a LoRA wrapper for this kind of layer that computes the same update."""
    if isinstance(module, CONVOLUTIONS):
        return module.groups == 1
    if compat.is_attention_output_projection(module):
        return False  # its forward is never called
    return isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)


def _factors(module: nn.Module, update: LowRankUpdate) -> dict[str, Tensor]:
    """The factors under PEFT's names and in its shapes, which depend on the kind of layer."""
    # The stored weight [rows, columns] changes by left [rows, rank] @ right [rank, columns].
    left, right = update.b, update.a
    if is_conv1d(update.weight.owners[0].module):
        left, right = update.a.t(), update.b.t()

    if isinstance(module, nn.Embedding):
        return {"lora_embedding_A": left.t(), "lora_embedding_B": right.t()}
    if is_conv1d(module):
        return {"lora_A.weight": left.t(), "lora_B.weight": right.t()}
    if isinstance(module, CONVOLUTIONS):
        # Two convolutions: [rank, inputs, *kernel], and then [outputs, rank, 1, ...].
        right = right.reshape(-1, module.in_channels, *module.kernel_size)
        left = left.reshape(*left.shape, *[1] * len(module.kernel_size))
    return {"lora_A.weight": right, "lora_B.weight": left}


def _lora_settings(modules: Mapping[str, nn.Module], layers: Mapping[str, LowRankUpdate]) -> dict[str, Any]:
    """PEFT has one rank and one alpha, and a pattern for each layer that differs."""
    usual = Counter((len(update.a), update.alpha) for update in layers.values())
    (rank, alpha), _ = usual.most_common(1)[0]
    rank_pattern, alpha_pattern = {}, {}
    for path, update in layers.items():
        if len(update.a) != rank:
            rank_pattern[f"^{re.escape(path)}"] = len(update.a)
        if update.alpha != alpha:
            alpha_pattern[f"^{re.escape(path)}"] = update.alpha

    # PEFT takes a listed name as an ending too. Other readers of adapters want a list, so a regex is the last resort.
    endings = tuple(f".{path}" for path in layers)
    target_modules: list[str] | str = list(layers)
    if any(path.endswith(endings) for path in modules if path not in layers):
        target_modules = "|".join(map(re.escape, layers))
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": target_modules,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "fan_in_fan_out": any(is_conv1d(modules[path]) for path in layers),
        "inference_mode": True,
    }


def _loader_settings(model: Any, whole_modules: Sequence[str]) -> dict[str, Any]:
    """What tells `AutoPeftModel` and its kin how to construct the base model: a task, or else the class itself."""
    transformers = sys.modules.get("transformers")  # a model of its kind would have imported it
    if transformers is None or not isinstance(model, transformers.PreTrainedModel):
        return {}
    model_class: Any = parametrize.type_before_parametrizations(model)
    if model_class.__name__.startswith("FSDP"):
        # FSDP2 moves a module to a subclass of its own making, which no other program could import.
        model_class = model_class.__bases__[-1]

    if model.can_generate():
        return {"task_type": "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"}
    heads = [path for path, _ in model.named_modules() if path.endswith(_PEFT_HEADS)]
    if model_class.__name__.endswith("ForSequenceClassification") and set(heads) <= set(whole_modules):
        return {"task_type": "SEQ_CLS"}
    return {"auto_mapping": {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}}
