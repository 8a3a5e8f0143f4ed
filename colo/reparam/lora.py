"""Low-rank adaptation."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from colo.errors import ColoError
from colo.reparam import adapter
from colo.reparam.base import Reparameterization
from colo.reparam.derived import Parts
from colo.reparam.norms import widen
from colo.reparam.weights import OwnedWeight, as_targets, find_weights, is_conv1d, matching, suggest

logger = logging.getLogger(__name__)


class LoRA(Reparameterization):
    """weight = base + (alpha / rank) * b @ a, where only `a` and `b` train and `b` starts at zero.

    Every other parameter is frozen, except in the modules that `heads` names, which train in full. By default those are
    the layers that a Hugging Face model adds to its base model for a task other than language modelling.

    With `experts`, each expert of a mixture is adapted too, as a matrix of its own.
    """

    _freezes_the_rest = True
    experts = _is_stack = False  # for a model that an earlier release has pickled

    def __init__(
        self,
        targets: str | Iterable[str] | None = None,
        rank: int = 8,
        alpha: float = 16,
        heads: str | Iterable[str] | None = None,
        experts: bool = False,
    ) -> None:
        super().__init__(targets)
        if type(rank) is not int or rank < 1:
            raise ColoError(f"reparam.rank is {rank!r}. Use a whole number, 1 or more.")
        if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
            raise ColoError(f"reparam.alpha is {alpha!r}. Use a positive number, such as twice the rank.")
        self.rank = rank
        self.alpha = alpha
        self.heads = as_targets(heads, "reparam.heads")
        self.experts = experts
        self._is_stack = False  # of a layer's experts, each of which has factors of its own
        self._inputs_first = False  # whether the weight is stored as [inputs, outputs], as in GPT-2's Conv1D

    def make(self, weight: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        """`a` is [rank, inputs] and `b` is [outputs, rank]. A kernel's inputs are its channels times its taps."""
        stack, matrix = (weight.shape[:1], weight.shape[1:]) if self._is_stack else ((), weight.shape)
        if self._inputs_first:
            inputs, outputs = matrix
        else:
            outputs, inputs = matrix[0], matrix[1:].numel()
        bound = inputs**-0.5  # as nn.Linear and PEFT initialise
        a = torch.empty(*stack, self.rank, inputs, device="cpu").uniform_(-bound, bound, generator=generator)
        return {"base": weight, "a": a.to(weight), "b": weight.new_zeros(*stack, outputs, self.rank)}

    def compute(self, parts: Mapping[str, Tensor]) -> Tensor:
        """The sum is taken in fp32, so that a 16-bit weight is rounded only once."""
        base = parts["base"]
        a = widen(parts["a"])
        b = widen(parts["b"]) * (self.alpha / self.rank)
        update = a.mT @ b.mT if self._inputs_first else b @ a
        return (base + update.reshape(base.shape)).to(base.dtype)

    @staticmethod
    def adapter_names(model: nn.Module) -> set[str]:
        """Return the names of the tensors that `save_adapter` needs: the factors, and what changes outside them."""
        return tensor_names(model, adapter.AdapterBase())

    @staticmethod
    def save_adapter(
        folder: str | Path, model: nn.Module, tensors: Mapping[str, Tensor] | None = None, base_model: str | None = None
    ) -> bool:
        """Write an adapter that PEFT loads, or warn and return False if PEFT could not.

        `tensors` holds the whole tensors that `adapter_names` lists. Without it, they are read from the model.
        `base_model` is the hub id or folder that `AutoPeftModel` and its kin load the adapter onto.
        """
        if tensors is None:
            own = model.state_dict()
            for weight, _ in _adapted(model):
                assert isinstance(weight.value, Parts)
                for part, tensor in weight.value.named_parameters():
                    own[f"{weight.name}.{part}"] = tensor
            tensors = own
        return write_adapter(Path(folder), model, tensors, adapter.AdapterBase(base_model))

    def _fitted_to(self, weight: OwnedWeight) -> Self:
        """Refuses a vector, and notes which way round the layer stores its matrix."""
        assert isinstance(weight.value, Tensor)
        if weight.value.ndim < 2:
            raise ColoError(
                f"LoRA needs a matrix, but '{weight.name}' has shape {list(weight.value.shape)}. "
                "Leave it out of reparam.targets; to train it, name its module in reparam.heads."
            )
        module = weight.owners[0].module
        self._is_stack = self.experts and _is_stack_of_experts(weight)
        self._inputs_first = getattr(module, "is_transposed", False) if self._is_stack else is_conv1d(module)
        return self

    def _spared(self, model: nn.Module, weights: Sequence[OwnedWeight]) -> set[str]:
        heads = self._head_paths(model, weights)
        return {weight.name for weight in weights if _has_owner_inside(weight, heads)}

    def _trains(self, part: str, weight: nn.Parameter) -> bool:
        return part != "base"

    def _reason_to_skip(self, weight: OwnedWeight) -> str | None:
        if reason := super()._reason_to_skip(weight):
            return reason
        if not adapter.can_express(weight) and not (self.experts and _is_stack_of_experts(weight)):
            return "is not in a layer that PEFT adapts"
        return None

    def _head_paths(self, model: nn.Module, weights: Sequence[OwnedWeight]) -> set[str]:
        """The paths of the modules that train in full."""
        if self.heads is None:
            return _task_heads(model)
        module_paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
        paths: set[str] = set()
        for head in self.heads:
            found = matching(head, module_paths)
            if not found:
                raise ColoError(f"reparam.heads has '{head}', which matches no module. {suggest(head, weights)}")
            paths |= found
        return paths


def tensor_names(model: nn.Module, base: adapter.AdapterBase) -> set[str]:
    """The names of the tensors that `write_adapter` needs."""
    names = set(adapter.whole_tensors(model, _whole_modules(model), base).values())
    for weight, _ in _adapted(model):
        names |= {f"{weight.name}.a", f"{weight.name}.b"}
    return names


def write_adapter(folder: Path, model: nn.Module, tensors: Mapping[str, Tensor], base: adapter.AdapterBase) -> bool:
    """`LoRA.save_adapter`, for a caller that knows more of the base model than its name."""
    adapted = _adapted(model)
    if not adapted:
        raise ColoError("This model has no LoRA weights to save. Apply LoRA to it first.")
    if name := _beyond_peft(model):
        logger.warning("No adapter is written, because PEFT cannot express how '%s' is derived.", name)
        return False
    if missing := sorted(tensor_names(model, base) - set(tensors)):
        raise ColoError(f"The adapter lacks {len(missing)} tensors, such as '{missing[0]}'. See LoRA.adapter_names.")
    updates = []
    for weight, lora in adapted:
        a, b = tensors[f"{weight.name}.a"], tensors[f"{weight.name}.b"]
        updates.append(adapter.LowRankUpdate(weight, a, b, lora.alpha))
    adapter.write(folder, model, updates, _whole_modules(model), tensors, base)
    return True


def _is_stack_of_experts(weight: OwnedWeight) -> bool:
    """[experts, rows, columns], in a module that says how many experts it has."""
    shape = weight.value.shape if isinstance(weight.value, Tensor) else ()
    return len(shape) == 3 and shape[0] == getattr(weight.owners[0].module, "num_experts", None)


def _task_heads(model: nn.Module) -> set[str]:
    """The paths of the layers that a Hugging Face model adds to its base model, unless they predict tokens."""
    # Asked by attribute, so that a model without transformers does not pay for importing it.
    base = getattr(model, "base_model", model)
    language_head = getattr(model, "get_output_embeddings", None)
    if base is model or language_head is None or language_head() is not None:
        return set()
    heads = {id(child) for child in model.children() if child is not base}
    # A pooler serves only the head, and checkpoints trained on masked words have none.
    heads.add(id(getattr(base, "pooler", None)))
    return {path for path, module in model.named_modules() if id(module) in heads}


def _adapted(model: nn.Module) -> list[tuple[OwnedWeight, LoRA]]:
    """Each weight that has LoRA, with the settings that it was given."""
    adapted = []
    for weight in find_weights(model):
        if isinstance(weight.value, Parts) and isinstance(weight.value._kind, LoRA):
            adapted.append((weight, weight.value._kind))
    return adapted


def _whole_modules(model: nn.Module) -> list[str]:
    """Return the modules that training changes directly: those with a trainable parameter or running statistics."""
    trained = set()
    for weight in find_weights(model):
        if isinstance(weight.value, nn.Parameter) and weight.value.requires_grad:
            for owner in weight.owners:
                trained.add(id(owner.module))

    paths: list[str] = []
    for path, module in model.named_modules():
        changes = id(module) in trained or getattr(module, "track_running_stats", False)
        if changes and not _is_inside(path, paths):
            paths.append(path)
    return paths


def _is_inside(name: str, paths: Iterable[str]) -> bool:
    """Whether `name` lies below one of these modules. The empty path is the whole model."""
    return any(not path or name.startswith(f"{path}.") for path in paths)


def _has_owner_inside(weight: OwnedWeight, paths: Collection[str]) -> bool:
    return any(_is_inside(owner.name, paths) for owner in weight.owners)


def _beyond_peft(model: nn.Module) -> str | None:
    """Return a derived weight that an adapter cannot hold. PEFT either adapts a module or replaces it, never both."""
    whole = _whole_modules(model)
    for weight in find_weights(model):
        if not isinstance(weight.value, Parts):
            continue
        fits = isinstance(weight.value._kind, LoRA) and adapter.can_express(weight)
        if not fits or _has_owner_inside(weight, whole):
            return weight.name
    return None
