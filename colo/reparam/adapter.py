"""Write LoRA's factors in PEFT's format."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from colo.reparam.weights import CONVOLUTIONS, Weight, find_weights, is_conv1d, join

_PREFIX = "base_model.model"


class Update(NamedTuple):
    """What is added to one weight: (alpha / rank) * b @ a, transposed if its first owner is a Conv1D."""

    weight: Weight
    a: Tensor
    b: Tensor
    alpha: float


def can_express(weight: Weight) -> bool:
    """Whether PEFT, which wraps a layer's forward, can add the same update wherever this weight is used."""
    return all(attribute == "weight" and _is_adaptable(module) for _, module, attribute in weight.owners)


def whole_tensors(model: nn.Module, paths: Sequence[str]) -> dict[str, str]:
    """Map the state of these modules to the names that it is exported under, which differ for a tied weight."""
    first = {owner.name: weight.name for weight in find_weights(model) for owner in weight.owners}
    names = [join(path, key) for path in paths for key in model.get_submodule(path).state_dict()]
    return {name: first.get(name, name) for name in names}


def write(
    folder: Path,
    model: nn.Module,
    updates: Sequence[Update],
    whole_modules: Sequence[str],
    tensors: Mapping[str, Tensor],
    base_model: str | None,
) -> None:
    from safetensors.torch import save_file

    modules = dict(model.named_modules())
    # PEFT knows nothing of ties, so each module that shares a weight gets its own copy of the factors.
    layers = {owner.path: update for update in updates for owner in update.weight.owners if owner.path in modules}
    state = {name: tensors[first] for name, first in whole_tensors(model, whole_modules).items()}
    for path, update in layers.items():
        state |= {join(path, key): factor for key, factor in _factors(modules[path], update).items()}
    folder.mkdir(parents=True, exist_ok=True)
    copies = {join(_PREFIX, name): tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}
    save_file(copies, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = _config(modules, layers) | {
        "modules_to_save": list(whole_modules) or None,
        "base_model_name_or_path": base_model,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _is_adaptable(module: nn.Module) -> bool:
    if isinstance(module, CONVOLUTIONS):
        return module.groups == 1
    # This is nn.MultiheadAttention's output projection, whose forward is never called.
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return False
    return isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)


def _factors(module: nn.Module, update: Update) -> dict[str, Tensor]:
    # The stored weight changes by left @ right.
    left, right = (update.a.t(), update.b.t()) if is_conv1d(update.weight.owners[0].module) else (update.b, update.a)
    if isinstance(module, nn.Embedding):
        return {"lora_embedding_A": left.t(), "lora_embedding_B": right.t()}
    if is_conv1d(module):
        return {"lora_A.weight": left.t(), "lora_B.weight": right.t()}
    if isinstance(module, CONVOLUTIONS):
        right = right.reshape(-1, module.in_channels, *module.kernel_size)
        left = left.reshape(*left.shape, *(1 for _ in module.kernel_size))
    return {"lora_A.weight": right, "lora_B.weight": left}


def _config(modules: Mapping[str, nn.Module], layers: Mapping[str, Update]) -> dict[str, Any]:
    settings = {path: (len(update.a), update.alpha) for path, update in layers.items()}
    rank, alpha = Counter(settings.values()).most_common(1)[0][0]
    # PEFT takes a listed name as an ending too. Other readers of adapters want a list, so a regex is the last resort.
    endings = tuple(f".{path}" for path in layers)
    overreaches = any(path.endswith(endings) for path in modules if path not in layers)
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": "|".join(map(re.escape, layers)) if overreaches else list(layers),
        "rank_pattern": {f"^{re.escape(path)}": own for path, (own, _) in settings.items() if own != rank},
        "alpha_pattern": {f"^{re.escape(path)}": own for path, (_, own) in settings.items() if own != alpha},
        "fan_in_fan_out": any(is_conv1d(modules[path]) for path in layers),
        "inference_mode": True,
    }
