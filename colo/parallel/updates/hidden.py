"""Which weights are hidden matrices, going by the model's structure and not by its names.

They are the matrices inside the model's blocks. That leaves out embeddings, the layer that reads the input, and the
head. A model that is a plain chain of layers has no such blocks, and there all but the first and the last are hidden.
"""

from __future__ import annotations

from torch import nn

from colo.optim.groups import WeightKind
from colo.parallel.weights.inventory import Inventory
from colo.precision.casters import is_matrix
from colo.reparam.weights import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from colo.tensor.modules import find_blocks, owner


def weight_kinds(model: nn.Module, inventory: Inventory) -> dict[str, WeightKind]:
    """The kind of each weight. The matrices among a derived weight's parts, such as LoRA's, follow that weight."""
    # The paths of the weights as their layers know them, and the weights or parts that stand for each.
    layer_paths = {name: entry.paths for name, entry in inventory.weights.items()}
    for name, derived in inventory.derived.items():
        for part in derived.parts:
            layer_paths[f"{name}.{part}"] = derived.aliases
    matrices: dict[tuple[str, ...], list[str]] = {}
    for name, entry in inventory.weights.items():
        module, _ = owner(model, layer_paths[name][0])
        if is_matrix(module, entry.shape) and not _is_stack_of_vectors(module, entry.shape):
            matrices.setdefault(layer_paths[name], []).append(name)

    kinds = dict.fromkeys(inventory.weights, WeightKind.OTHER)
    for paths in _inner_layers(model, list(matrices)):
        modules = [owner(model, path)[0] for path in paths]
        if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in modules):
            continue
        is_kernel = isinstance(modules[0], CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS)
        for name in matrices[paths]:
            is_stack = len(inventory.weights[name].shape) > 2 and not is_kernel
            kinds[name] = WeightKind.EXPERTS if is_stack else WeightKind.HIDDEN
    return kinds


def _inner_layers(model: nn.Module, matrices: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Of these matrices, each given by all its paths, those that lie between the model's input and its head."""
    # Every member of an nn.Sequential counts as a block, even a head. A true one has several matrices.
    prefixes = []
    for block in find_blocks(model):
        count = sum(any(path.startswith(f"{block}.") for path in paths) for paths in matrices)
        if count > 1:
            prefixes.append(f"{block}.")
    if not prefixes:
        return matrices[1:-1]
    blocks = tuple(prefixes)
    return [paths for paths in matrices if all(path.startswith(blocks) for path in paths)]


def _is_stack_of_vectors(module: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether this is a depthwise kernel, or the [experts, width] biases beside a stack of experts. Neither mixes."""
    if isinstance(module, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS):
        return module.groups == module.in_channels > 1
    if len(shape) != 2:
        return False
    for stack in module.parameters(recurse=False):
        if stack.ndim == 3 and shape[0] == stack.shape[0] and shape[1] in stack.shape[1:]:
            return True
    return False
