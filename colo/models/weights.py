"""The starting value of each weight of a Hugging Face model: what `from_pretrained` would give, one at a time.

Making `StartingWeights` reads only headers and buffers. It works out, for each weight, which keys of the checkpoint
make it and how. The engine then asks for one weight or one shard at a time, so no rank ever holds the whole model.
"""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from colo.errors import ColoError
from colo.models import merging
from colo.models.boxes import Box
from colo.models.conversions import WeightRecipe, match_keys, names_in_memory
from colo.models.files import WeightFiles
from colo.models.peft_adapter import PeftAdapter
from colo.models.skeleton import Blueprint, Initializer, persistent_buffers, untie
from colo.models.stored import StoredWeight, grown, grown_dim, slices_of
from colo.tensor.shard import WeightSource, boxes_of
from colo.tensor.spec import ShardingSpec

_COMPARED_ELEMENTS = 2**22  # of two tied weights, at a time
_ALWAYS_IGNORED = (r"rotary_emb\.inv_freq$", r"position_ids$")  # buffers that older checkpoints hold


@dataclass(frozen=True)
class PretrainedFiles:
    """A checkpoint to start from."""

    files: WeightFiles
    vocab_size: int | None = None  # by its own config, which the user's may exceed
    known_ties: dict[tuple[str, str], bool] = field(default_factory=dict)
    """Which tied weights it holds alike. Finding out means reading both, so the answers serve later builds too."""
    adapter: PeftAdapter | None = None  # to merge into it
    adapter_vocab_size: int | None = None

    @property
    def folder(self) -> Path:
        return self.files.paths[0].parent


@dataclass
class _Matches:
    """What some files hold for a model."""

    stored: dict[str, StoredWeight] = field(default_factory=dict)
    resized: list[str] = field(default_factory=list)  # heads for another number of classes
    unused: list[str] = field(default_factory=list)


class StartingWeights(WeightSource):
    """`weights(name)` is a whole fp32 tensor: read from the checkpoint if that has it, and otherwise initialised.

    Making it loads `model`'s buffers, and unties any weights that the checkpoint holds with different values.
    With `new_head`, a weight outside the model's body may have another shape in the checkpoint, and is then made anew.
    """

    def __init__(self, model: Any, blueprint: Blueprint, pretrained: PretrainedFiles | None, new_head: bool) -> None:
        self.notices: list[str] = []
        self.conversions: list[Any] | None = None  # those of transformers that the checkpoint's keys needed
        self.new_names: list[str] = []  # the parameters that a checkpoint lacks, in whole or in part
        self._blueprint = blueprint
        self._stored: dict[str, StoredWeight] = {}
        if pretrained is not None:
            resized, unused = self._find_all(model, pretrained, new_head)
            self._untie(model, pretrained.known_ties)
            self._load_buffers(model)
            self._report(model, resized, unused)
        self._names = _tied_names(model)  # after untying
        self._buffers = {name: buffer.clone() for name, buffer in persistent_buffers(model).items()}

    def __call__(self, name: str) -> Tensor:
        if name in self._buffers:
            return self._buffers[name].clone()
        if stored_name := self._stored_name(name):
            return self._read(stored_name)
        return self._initializer(self._names[name][0])

    def read_share(self, name: str, spec: ShardingSpec) -> Tensor:
        """Reads only the share. A weight that is drawn at random, grown or converted unusually is made whole."""
        stored_name = self._stored_name(name)
        if stored_name is None:
            return super().read_share(name, spec)
        stored = self._stored[stored_name]
        if stored.read_box is None or not math.prod(stored.shape):
            return super().read_share(name, spec)

        boxes = boxes_of(spec, stored.shape)
        share = torch.empty(spec.local_shape(stored.shape))
        for offsets, slices in boxes:
            sizes = share[slices].shape
            box = tuple(range(start, start + size) for start, size in zip(offsets, sizes, strict=True))
            if len(boxes) == 1:
                return stored.read_box(box).contiguous()  # spares a copy
            share[slices] = stored.read_box(box)
        return share

    def read_box(self, name: str, box: Box) -> Tensor:
        """One box of a weight, under the same terms as `read_share`."""
        stored_name = self._stored_name(name)
        read_box = self._stored[stored_name].read_box if stored_name else None
        return read_box(box) if read_box else self(name)[slices_of(box)]

    @cached_property
    def _initializer(self) -> Initializer:
        return Initializer(self._blueprint)

    def _stored_name(self, name: str) -> str | None:
        """The name under which the checkpoint has this parameter, or one that is tied to it."""
        for each in self._names.get(name, ()):
            if each in self._stored:
                return each
        return None

    def _read(self, name: str) -> Tensor:
        """The whole of a weight that the checkpoint has, converted and grown as need be."""
        return self._stored[name].read().contiguous()

    def _convert(self, recipe: WeightRecipe, files: WeightFiles, name: str) -> Tensor:
        model = self._initializer.model if recipe.converter else None
        return recipe.run(files.read, model)[name]

    def _find_all(self, model: Any, pretrained: PretrainedFiles, new_head: bool) -> tuple[list[str], list[str]]:
        """Finds how each weight is made. Returns the names of the heads to make anew, and the unused keys."""
        keys = pretrained.files.entries
        if pretrained.files.has_names_in_memory:
            names = names_in_memory(keys, model)
            recipes = [WeightRecipe.unconverted(name, key) for key, name in names.items()]
            unused = [key for key in keys if key not in names]
        else:
            recipes, unused, self.conversions = match_keys(keys, model)

        own = _Matches()  # what an adapter holds whole
        if adapter := pretrained.adapter:
            names, own_unused = merging.place(adapter, adapter.whole, model)
            own_recipes = [WeightRecipe.unconverted(name, adapter.whole[key]) for key, name in names.items()]
            own = self._match(model, own_recipes, adapter.files, pretrained.adapter_vocab_size, new_head)
            unused += own_unused
        tied_names = _tied_names(model)
        replaced = {each for name in own.stored for each in tied_names.get(name, [name])}
        base = self._match(model, recipes, pretrained.files, pretrained.vocab_size, new_head, replaced)
        unused += base.unused
        if not _body_names(model) & base.stored.keys():
            raise ColoError(
                f"No weight of {type(model).__name__}'s body is in the checkpoint in {pretrained.folder}, which holds "
                f"{name_some(unused or base.stored)}. Check that its config.json belongs to it."
            )

        # A head that the adapter has for other classes is made anew, even if the base model's would fit.
        self._stored = {name: weight for name, weight in base.stored.items() if name not in own.resized}
        if adapter:
            unused += merging.merge(adapter, model, self._stored, own.stored, tied_names)
        return list(dict.fromkeys(own.resized + base.resized)), unused

    def _match(
        self,
        model: Any,
        recipes: list[WeightRecipe],
        files: WeightFiles,
        vocab_size: int | None,
        new_head: bool,
        replaced: Collection[str] = (),
    ) -> _Matches:
        """Checks the shapes that the recipes make. Those that are to be `replaced` need not fit."""
        folder = files.paths[0].parent
        wanted = model.state_dict()
        in_body = _body_names(model)
        matches = _Matches()
        for recipe in recipes:
            try:
                described, tracer = recipe.trace(files, model)
            except (RuntimeError, ValueError, KeyError) as error:
                raise ColoError(f"The checkpoint in {folder} cannot make {recipe.name}: {error}") from None
            for name, tensor in described.items():
                if name not in wanted:
                    matches.unused.append(name)
                    continue
                shape = tuple(wanted[name].shape)
                read = partial(self._convert, recipe, files, name)
                if tensor.shape == shape:
                    matches.stored[name] = StoredWeight(shape, read, tracer.reader(tensor))
                elif name in replaced:
                    continue
                elif new_head and name not in in_body:
                    matches.resized.append(name)
                elif (dim := grown_dim(tensor.shape, shape, vocab_size, model.config)) is not None:
                    matches.stored[name] = StoredWeight(shape, partial(grown, read, dim, shape[dim]), None, True)
                else:
                    raise ColoError(
                        f"{name} is {list(tensor.shape)} in the checkpoint in {folder}, but the config "
                        f"makes it {list(shape)}. Use the checkpoint's own config, or model.pretrained=false."
                    )
        return matches

    def _untie(self, model: Any, known_ties: dict[tuple[str, str], bool]) -> None:
        """Unties the weights that the config ties but the checkpoint holds with different values."""
        for target, origin in list(model.all_tied_weights_keys.items()):
            if target not in self._stored or origin not in self._stored:
                continue
            if (target, origin) not in known_ties:
                known_ties[target, origin] = self._are_equal(target, origin)
            if not known_ties[target, origin]:
                untie(model, target)
                self._blueprint.untied += (target,)
                self.notices.append(f"The checkpoint holds {target} and {origin} with different values: not tied.")

    def _are_equal(self, name: str, other_name: str) -> bool:
        """Compares a few rows at a time, which takes little memory and ends at the first difference."""
        one, other = self._stored[name], self._stored[other_name]
        shape = one.shape
        if one.read_box is None or other.read_box is None or shape != other.shape or math.prod(shape) <= 1:
            return torch.equal(self._read(name), self._read(other_name))
        rows = max(1, _COMPARED_ELEMENTS // math.prod(shape[1:]))
        for start in range(0, shape[0], rows):
            box = (range(start, min(start + rows, shape[0])), *map(range, shape[1:]))
            if not torch.equal(one.read_box(box), other.read_box(box)):
                return False
        return True

    @torch.no_grad()
    def _load_buffers(self, model: Any) -> None:
        """Buffers are real from the start, so they are filled in here and not on request."""
        for name, buffer in persistent_buffers(model).items():
            if name in self._stored:
                buffer.copy_(self._read(name))

    def _report(self, model: Any, resized: list[str], unused: list[str]) -> None:
        """Tells the user of every way in which the model does not start as the checkpoint."""
        # Each parameter and buffer once, under its first name, with all its names.
        all_names = {names[0]: names for names in _tied_names(model).values()}
        all_names |= {name: [name] for name in persistent_buffers(model)}
        missing, larger = [], []
        for name, names in all_names.items():
            found = [self._stored[each] for each in names if each in self._stored]
            if not found and name not in resized:
                missing.append(name)
            elif found and found[0].is_grown:
                larger.append(name)
        self.new_names = [*missing, *resized, *larger]

        if missing:
            self.notices.append(f"Not in the checkpoint, so newly initialised: {name_some(missing)}.")
        if resized:
            self.notices.append(f"Made anew for {model.config.num_labels} classes: {name_some(resized)}.")
        if larger:
            self.notices.append(
                f"Grown to {model.config.get_text_config().vocab_size} tokens, each new one starting as the mean of "
                f"the others: {name_some(larger)}. "
                "Under reparam=lora they learn only if reparam.heads names their modules."
            )
        harmless = [*(model._keys_to_ignore_on_load_unexpected or ()), *_ALWAYS_IGNORED]
        surprising = []
        for key in unused:
            if not any(re.search(pattern, key) for pattern in harmless):
                surprising.append(key)
        if surprising:
            self.notices.append(f"In the checkpoint, but not used by {type(model).__name__}: {name_some(surprising)}.")


def name_some(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    names = list(names)
    if len(names) <= 6:
        return ", ".join(names)
    return f"{', '.join(names[:6])} and {len(names) - 6} more"


def _body_names(model: Any) -> set[str]:
    """The names of the parameters that the model has without its task's head."""
    body = set(map(id, model.base_model.parameters()))
    return {name for name, weight in model.named_parameters(remove_duplicate=False) if id(weight) in body}


def _tied_names(model: Any) -> dict[str, list[str]]:
    """For each parameter's name, all the names of that parameter."""
    names_by_id: dict[int, list[str]] = {}
    tied = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        tied[name] = names_by_id.setdefault(id(parameter), [])
        tied[name].append(name)
    return tied
