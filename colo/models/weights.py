"""The starting value of each weight of a Hugging Face model: what `from_pretrained` would give, one at a time."""

import copy
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from colo.errors import ColoError
from colo.models.boxes import BoxTracer, ReadBox
from colo.models.files import WeightFiles
from colo.models.skeleton import Blueprint, Initializer, untie
from colo.tensor.shard import WeightSource, boxes_of
from colo.tensor.spec import ShardingSpec

_COMPARED_ELEMENTS = 2**22  # of two tied weights, at a time


@dataclass
class _Recipe:
    """The checkpoint's keys that make one weight or several, with transformers' converter where one is needed."""

    name: str
    converter: Any
    keys: list[tuple[str, str | None]] = field(default_factory=list)

    def run(self, read: Callable[[str], Tensor], model: Any) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: read(self.keys[0][0])}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys:
            converter.add_tensor(self.name, key, pattern, partial(read, key))
        made = converter.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def trace(self, files: WeightFiles, model: Any) -> tuple[dict[str, Tensor], BoxTracer]:
        """Runs on meta tensors, and reads nothing. The tracer can then read any box of a result."""
        tracer = BoxTracer()
        with tracer:
            return self.run(lambda key: tracer.stored(files.describe(key), partial(files.read, key)), model), tracer


def _match_keys(files: WeightFiles, model: Any) -> tuple[list[_Recipe], list[str]]:
    """The recipes for the model's weights, and the keys that it has no place for."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    wanted, prefix = model.state_dict(), model.base_model_prefix
    recipes: dict[str, _Recipe] = {}
    unused = []
    for key in sorted(files.entries, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = rename_source_key(key, [], [], prefix, wanted)
        if name in wanted:
            converter = by_pattern[pattern] if pattern else None
            recipes.setdefault(name, _Recipe(name, converter)).keys.append((key, pattern))
        else:
            unused.append(key)
    return list(recipes.values()), unused


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


class Weights(WeightSource):
    """`weights(name)` is a whole fp32 tensor: read from the checkpoint if that has it, and otherwise initialised.

    Making it loads `model`'s buffers, and unties any weights that the checkpoint holds with different values. Finding
    those means reading them, so the answers are kept in `known_ties`, which the caller may hand to a later build.
    """

    def __init__(
        self,
        model: Any,
        blueprint: Blueprint,
        files: WeightFiles | None,
        new_head: bool,
        known_ties: dict[tuple[str, str], bool] | None = None,
    ) -> None:
        self.blueprint, self.files = blueprint, files
        self.notices: list[str] = []
        self._recipes: dict[str, _Recipe] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._box_readers: dict[str, ReadBox | None] = {}
        if files is not None:
            in_body, resized, unused = self._match(model, files, new_head)
            self._untie(model, {} if known_ties is None else known_ties)
            self._load_buffers(model)
            self._report(model, files.paths[0].parent, in_body, resized, unused)
        self._names = _tied_names(model)
        self._buffers = {name: buffer.clone() for name, buffer in _persistent_buffers(model).items()}

    @cached_property
    def _initializer(self) -> Initializer:
        return Initializer(self.blueprint)

    def __call__(self, name: str) -> Tensor:
        if name in self._buffers:
            return self._buffers[name].clone()
        stored = self._stored_name(name)
        return self._read(stored) if stored else self._initializer(self._names[name][0])

    def read_share(self, name: str, spec: ShardingSpec) -> Tensor:
        """Reads only the share. A weight that is drawn at random, or converted in an unusual way, is made whole."""
        stored = None if name in self._buffers else self._stored_name(name)
        read_box = self._box_readers[stored] if stored else None
        if not stored or read_box is None or not math.prod(self._shapes[stored]):
            return super().read_share(name, spec)
        shape = self._shapes[stored]
        boxes = boxes_of(spec, shape)
        share = torch.empty(spec.local_shape(shape))
        for offsets, slices in boxes:
            sizes = share[slices].shape
            values = read_box(tuple(range(start, start + size) for start, size in zip(offsets, sizes, strict=True)))
            if len(boxes) == 1:
                return values.contiguous()
            share[slices] = values
        return share

    def _stored_name(self, name: str) -> str | None:
        """The name under which the checkpoint has this parameter, or one that is tied to it."""
        return next((each for each in self._names[name] if each in self._recipes), None)

    def _read(self, name: str) -> Tensor:
        assert self.files is not None
        recipe = self._recipes[name]
        model = self._initializer.model if recipe.converter else None
        return recipe.run(self.files.read, model)[name].contiguous()

    def _match(self, model: Any, files: WeightFiles, new_head: bool) -> tuple[set[str], list[str], list[str]]:
        """Finds each weight's recipe. Returns the names of the body's weights, of resized heads and of unused keys."""
        where = files.paths[0].parent
        recipes, unused = _match_keys(files, model)
        wanted = model.state_dict()
        body = set(map(id, model.base_model.parameters()))
        in_body = {name for name, weight in model.named_parameters(remove_duplicate=False) if id(weight) in body}
        resized = []
        for recipe in recipes:
            try:
                described, tracer = recipe.trace(files, model)
            except (RuntimeError, ValueError, KeyError) as error:
                raise ColoError(f"The checkpoint in {where} cannot make {recipe.name}: {error}") from None
            for name, tensor in described.items():
                if name not in wanted:
                    unused.append(name)
                elif tensor.shape == wanted[name].shape:
                    self._recipes[name], self._shapes[name] = recipe, tuple(tensor.shape)
                    self._box_readers[name] = tracer.reader(tensor)
                elif new_head and name not in in_body:
                    resized.append(name)
                else:
                    raise ColoError(
                        f"{name} is {list(tensor.shape)} in the checkpoint in {where}, but the config makes it "
                        f"{list(wanted[name].shape)}. Use the checkpoint's own config, or model.pretrained=false."
                    )
        return in_body, resized, unused

    def _untie(self, model: Any, known_ties: dict[tuple[str, str], bool]) -> None:
        for target, origin in list(model.all_tied_weights_keys.items()):
            if not {target, origin} <= self._recipes.keys():
                continue
            if (target, origin) not in known_ties:
                known_ties[target, origin] = self._are_equal(target, origin)
            if not known_ties[target, origin]:
                untie(model, target)
                self.blueprint.untied += (target,)
                self.notices.append(f"The checkpoint holds {target} and {origin} with different values: not tied.")

    def _are_equal(self, one: str, other: str) -> bool:
        """Compares a few rows at a time, which takes little memory and ends at the first difference."""
        shape, read_one, read_other = self._shapes[one], self._box_readers[one], self._box_readers[other]
        if read_one is None or read_other is None or shape != self._shapes[other] or math.prod(shape) <= 1:
            return torch.equal(self._read(one), self._read(other))
        rows = max(1, _COMPARED_ELEMENTS // math.prod(shape[1:]))
        for start in range(0, shape[0], rows):
            box = (range(start, min(start + rows, shape[0])), *map(range, shape[1:]))
            if not torch.equal(read_one(box), read_other(box)):
                return False
        return True

    @torch.no_grad()
    def _load_buffers(self, model: Any) -> None:
        for name, buffer in _persistent_buffers(model).items():
            if name in self._recipes:
                buffer.copy_(self._read(name))

    def _report(self, model: Any, where: object, in_body: set[str], resized: list[str], unused: list[str]) -> None:
        groups = {names[0]: names for names in _tied_names(model).values()}
        groups |= {name: [name] for name in _persistent_buffers(model)}
        missing = [name for name, names in groups.items() if not self._recipes.keys() & names and name not in resized]
        if not in_body & self._recipes.keys():
            raise ColoError(
                f"No weight of {type(model).__name__}'s body is in the checkpoint in {where}, which holds "
                f"{_some(unused or self._recipes)}. Check that its config.json belongs to it."
            )
        if missing:
            self.notices.append(f"Not in the checkpoint, so newly initialised: {_some(missing)}.")
        if resized:
            self.notices.append(f"Made anew for {model.config.num_labels} classes: {_some(resized)}.")
        harmless = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$", r"position_ids$"]
        if unused := [key for key in unused if not any(re.search(pattern, key) for pattern in harmless)]:
            self.notices.append(f"In the checkpoint, but not used by {type(model).__name__}: {_some(unused)}.")


def _tied_names(model: Any) -> dict[str, list[str]]:
    """For each parameter's name, all the names of that parameter."""
    groups: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), []).append(name)
    return {name: names for names in groups.values() for name in names}


def _persistent_buffers(model: Any) -> dict[str, Tensor]:
    saved = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name in saved}
