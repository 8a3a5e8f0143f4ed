"""Which of a checkpoint's keys make which of the model's weights, by transformers' own rules."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from colo.models.boxes import BoxTracer
from colo.models.files import WeightFiles


@dataclass
class WeightRecipe:
    """The checkpoint's keys that make one weight or several, with transformers' converter where one is needed."""

    name: str  # of the first weight that it makes
    converter: Any
    keys: list[tuple[str, str | None]] = field(default_factory=list)  # each with the converter's pattern that it fits

    @classmethod
    def unconverted(cls, name: str, key: str) -> "WeightRecipe":
        return cls(name, None, [(key, None)])

    def run(self, read: Callable[[str], Tensor], model: Any) -> dict[str, Tensor]:
        """The weights by name, made from what `read(key)` gives."""
        if self.converter is None:
            only_key, _ = self.keys[0]
            return {self.name: read(only_key)}
        converter = copy.deepcopy(self.converter)  # it collects its inputs, and other recipes share it
        for key, pattern in self.keys:
            converter.add_tensor(self.name, key, pattern, partial(read, key))
        weights = {}
        for name, made in converter.convert(self.name, model=model, config=model.config).items():
            weights[name] = made[0] if isinstance(made, list) else made
        return weights

    def trace(self, files: WeightFiles, model: Any) -> tuple[dict[str, Tensor], BoxTracer]:
        """Runs on meta tensors, and reads nothing. The tracer can then read any box of a result."""
        tracer = BoxTracer()

        def describe(key: str) -> Tensor:
            return tracer.stored(files.describe(key), partial(files.read, key))

        with tracer:
            return self.run(describe, model), tracer


class MatchedKeys(NamedTuple):
    """A checkpoint's keys, sorted by what becomes of them."""

    recipes: list[WeightRecipe]
    unused: list[str]  # the keys that the model has no place for
    conversions: list[Any]  # transformers' renamings and converters that some key needed


def names_in_memory(keys: Iterable[str], model: Any) -> dict[str, str]:
    """The model's name for each key that it has a place for, where the keys are another model's names in memory.

    Such tensors need no conversion. That model may have had another head, or an earlier transformers' names.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    wanted = model.state_dict()
    names = {}
    for key in keys:
        for tried in ([], renamings):
            name, _ = rename_source_key(key, tried, [], model.base_model_prefix, wanted)
            if name in wanted:
                names[key] = name
                break
    return names


def match_keys(keys: Iterable[str], model: Any) -> MatchedKeys:
    """Matches as `from_pretrained` does, without reading a tensor."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    converter_of: dict[str | None, Any] = {}
    for converter in converters:
        converter_of |= dict.fromkeys(converter.source_patterns, converter)

    wanted = model.state_dict()
    prefix = model.base_model_prefix
    recipes: dict[str, WeightRecipe] = {}
    unused = []
    # In natural order, so that expert 10 is stacked after expert 9.
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            # It is stored under its name in memory, which a renaming has spoilt.
            name, pattern = rename_source_key(key, [], [], prefix, wanted)
        if name not in wanted:
            unused.append(key)
            continue
        recipe = recipes.setdefault(name, WeightRecipe(name, converter_of.get(pattern)))
        recipe.keys.append((key, pattern))
    used_conversions = [each for each in conversions if each.was_used()]
    return MatchedKeys(list(recipes.values()), unused, used_conversions)
