"""The names and shapes that a model's weights have in its export.

A transformers model is not stored as it is held in memory. Loading renames some weights, stacks a layer's experts and
cuts fused matrices, and `save_pretrained` undoes all that. Other programs read only the stored form.
"""

from __future__ import annotations

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from colo.models.conversions import match_keys
from colo.models.skeleton import persistent_buffers

logger = logging.getLogger(__name__)

NamedTensors: TypeAlias = Iterator[tuple[str, Tensor]]

# What a conversion raises when it is given only some of its tensors, or cannot run on meta.
_CONVERSION_ERRORS = (RuntimeError, ValueError, LookupError, NotImplementedError)


class WeightFormat:
    """The form that `load_state_dict` wants: the module's own names, with a tied weight under each of its names."""

    has_shards = False
    """Whether the readers of this form can follow an index of several files."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)  # every name that `convert` may give

    def convert(self, tensors: NamedTensors, aliases: Mapping[str, str]) -> NamedTensors:
        """`tensors` has each weight once. `aliases` maps a tied weight's other names to the one that it comes under."""
        other_names = defaultdict(list)
        for alias, name in aliases.items():
            other_names[name].append(alias)
        for name, tensor in tensors:
            for each in (name, *other_names[name]):
                yield each, tensor
            del tensor  # or it would live on while the next one is gathered

    def stays_fp32(self, name: str, dtype: torch.dtype) -> bool:
        """Whether the model keeps this tensor in fp32 when the others are `dtype`."""
        return False

    def record_dtype(self, folder: Path, dtype: torch.dtype) -> None:
        """Tells the readers of an export that its weights are `dtype`, if this form has a place for that."""


class PretrainedFormat(WeightFormat):
    """What `save_pretrained` writes, by transformers' own conversions, but with few tensors in memory at a time.

    `model` is on meta. `conversions` are those that loading it used, or None if it was not loaded from files.
    """

    has_shards = True

    def __init__(self, model: Any, conversions: list[Any] | None) -> None:
        self._model = model
        model._weight_conversions = conversions  # where from_pretrained leaves them for save_pretrained
        # Meta tensors by name, in each of the two forms.
        self._in_memory = _tensors_to_save(model)
        self._stored = self._revert_on_meta(self._in_memory)
        if not self._loads_again(self._stored):
            logger.warning(
                "transformers cannot turn this model's weights back into their stored form, so the export has them "
                "under their names in memory. Other programs may not find them all."
            )
            model._weight_conversions = []
            self._stored = self._in_memory
        super().__init__(list(self._stored))

    def convert(self, tensors: NamedTensors, aliases: Mapping[str, str]) -> NamedTensors:
        """Holds tensors back only until they make whole stored ones, as q, k and v do for a fused matrix."""
        held: dict[str, Tensor] = {}
        missing = set(self._stored)
        for name, tensor in super().convert(tensors, aliases):
            if name in self._in_memory:
                held[name] = tensor
            del tensor
            if held and self._is_complete(held):
                stored = self._revert(held)
                held = {}
                for key in list(stored):
                    missing.discard(key)
                    yield key, stored.pop(key)
        if missing:
            raise RuntimeError(f"The export would lack {len(missing)} weights, such as {min(missing)}.")

    def stays_fp32(self, name: str, dtype: torch.dtype) -> bool:
        """By the lists that `from_pretrained` follows: one for both 16-bit types, and one for fp16 alone."""
        patterns = list(self._model._keep_in_fp32_modules_strict or ())
        if dtype == torch.float16:
            patterns += self._model._keep_in_fp32_modules or ()
        return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)

    def record_dtype(self, folder: Path, dtype: torch.dtype) -> None:
        """Edits config.json, from which `from_pretrained` takes its default dtype."""

        def with_dtype(section: dict[str, Any]) -> dict[str, Any]:
            if "dtype" in section:
                section["dtype"] = str(dtype).removeprefix("torch.")
            return section

        path = folder / "config.json"
        config = json.loads(path.read_bytes(), object_hook=with_dtype)  # a vision tower has a section of its own
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")

    def _revert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """These tensors in their stored form."""
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self._model, tensors))

    def _revert_on_meta(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The shapes that these tensors are stored in. Empty if they cannot be converted."""
        try:
            return self._revert({name: tensor.to("meta") for name, tensor in tensors.items()})
        except _CONVERSION_ERRORS:
            return {}

    def _is_complete(self, held: Mapping[str, Tensor]) -> bool:
        """Whether these tensors make whole stored ones.

        A conversion that lacks one of its inputs fails, or gives another name or shape than the whole model does.
        """
        made = self._revert_on_meta(held)
        for key, tensor in made.items():
            if key not in self._stored or tensor.shape != self._stored[key].shape:
                return False
        return bool(made)

    def _loads_again(self, stored: Mapping[str, Tensor]) -> bool:
        """Whether `from_pretrained` would find every weight among these. Not all conversions can be undone."""
        loaded: dict[str, Tensor] = {}
        try:
            for recipe in match_keys(stored, self._model).recipes:
                loaded |= recipe.run(stored.__getitem__, self._model)
        except _CONVERSION_ERRORS:
            return False
        for name, tensor in self._in_memory.items():
            if name not in loaded or loaded[name].shape != tensor.shape:
                return False
        return True


def _tensors_to_save(model: Any) -> dict[str, Tensor]:
    """The parameters and persistent buffers on meta, without those that loading makes for itself."""
    tensors = dict(model.named_parameters(remove_duplicate=False)) | persistent_buffers(model)
    kept = {}
    for name, tensor in tensors.items():
        is_tied_again = tensors.get(model.all_tied_weights_keys.get(name)) is tensor
        is_computed_again = name in (model._keys_to_ignore_on_save or ()) and not tensor.requires_grad
        if not (is_tied_again or is_computed_again):
            kept[name] = tensor.detach().to("meta")
    return kept
