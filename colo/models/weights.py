"""The starting value of each weight of a Hugging Face model: what `from_pretrained` would give, one at a time.

Making `StartingWeights` reads only headers and buffers. It works out, for each weight, which keys of the checkpoint
make it and how. The engine then asks for one weight or one shard at a time, so no rank ever holds the whole model.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from colo.errors import ColoError
from colo.models.boxes import ReadBox
from colo.models.conversions import WeightRecipe, match_keys
from colo.models.files import WeightFiles
from colo.models.skeleton import Blueprint, Initializer, persistent_buffers, untie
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

    @property
    def folder(self) -> Path:
        return self.files.paths[0].parent


@dataclass(frozen=True)
class _FromCheckpoint:
    """How one of the model's weights is made from the checkpoint."""

    recipe: WeightRecipe
    shape: tuple[int, ...]  # in the model
    read_box: ReadBox | None  # None if it can only be made whole
    grown_dim: int | None = None  # the vocabulary's dim, if the model has more tokens than the checkpoint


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
        self._pretrained = pretrained
        self._stored: dict[str, _FromCheckpoint] = {}
        if pretrained is not None:
            resized, unused = self._match(model, pretrained, new_head)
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
        assert self._pretrained is not None
        stored = self._stored[name]
        model = self._initializer.model if stored.recipe.converter else None
        tensor = stored.recipe.run(self._pretrained.files.read, model)[name]
        if stored.grown_dim is not None:
            tensor = _grow(tensor, stored.grown_dim, stored.shape[stored.grown_dim])
        return tensor.contiguous()

    def _match(self, model: Any, pretrained: PretrainedFiles, new_head: bool) -> tuple[list[str], list[str]]:
        """Finds how each weight is made. Returns the names of the heads to make anew, and the unused keys."""
        recipes, unused, self.conversions = match_keys(pretrained.files.entries, model)
        wanted = model.state_dict()
        in_body = _body_names(model)
        resized = []
        for recipe in recipes:
            try:
                described, tracer = recipe.trace(pretrained.files, model)
            except (RuntimeError, ValueError, KeyError) as error:
                raise ColoError(f"The checkpoint in {pretrained.folder} cannot make {recipe.name}: {error}") from None
            for name, tensor in described.items():
                if name not in wanted:
                    unused.append(name)
                    continue
                shape = tuple(wanted[name].shape)
                if tensor.shape == shape:
                    self._stored[name] = _FromCheckpoint(recipe, shape, tracer.reader(tensor))
                elif new_head and name not in in_body:
                    resized.append(name)
                elif (dim := _grown_dim(tensor.shape, shape, pretrained.vocab_size, model.config)) is not None:
                    self._stored[name] = _FromCheckpoint(recipe, shape, None, dim)
                else:
                    raise ColoError(
                        f"{name} is {list(tensor.shape)} in the checkpoint in {pretrained.folder}, but the config "
                        f"makes it {list(shape)}. Use the checkpoint's own config, or model.pretrained=false."
                    )
        if not in_body & self._stored.keys():
            raise ColoError(
                f"No weight of {type(model).__name__}'s body is in the checkpoint in {pretrained.folder}, which holds "
                f"{_some(unused or self._stored)}. Check that its config.json belongs to it."
            )
        return resized, unused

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
        missing, grown = [], []
        for name, names in all_names.items():
            found = [self._stored[each] for each in names if each in self._stored]
            if not found and name not in resized:
                missing.append(name)
            elif found and found[0].grown_dim is not None:
                grown.append(name)
        self.new_names = [*missing, *resized, *grown]

        if missing:
            self.notices.append(f"Not in the checkpoint, so newly initialised: {_some(missing)}.")
        if resized:
            self.notices.append(f"Made anew for {model.config.num_labels} classes: {_some(resized)}.")
        if grown:
            self.notices.append(
                f"Grown to {model.config.get_text_config().vocab_size} tokens, each new one starting as the mean of "
                f"the others: {_some(grown)}. Under reparam=lora they learn only if reparam.heads names their modules."
            )
        harmless = [*(model._keys_to_ignore_on_load_unexpected or ()), *_ALWAYS_IGNORED]
        surprising = []
        for key in unused:
            if not any(re.search(pattern, key) for pattern in harmless):
                surprising.append(key)
        if surprising:
            self.notices.append(f"In the checkpoint, but not used by {type(model).__name__}: {_some(surprising)}.")


def _grown_dim(stored: tuple[int, ...], wanted: tuple[int, ...], stored_tokens: int | None, config: Any) -> int | None:
    """The dim in which a tensor is short by just the tokens that `config` has added, if it differs in nothing else."""
    if stored_tokens is None or len(stored) != len(wanted):
        return None
    tokens = config.get_text_config().vocab_size
    differing = [dim for dim in range(len(wanted)) if stored[dim] != wanted[dim]]
    if len(differing) != 1 or tokens <= stored_tokens:
        return None
    (dim,) = differing
    if stored[dim] == stored_tokens and wanted[dim] == tokens:
        return dim
    return None


def _grow(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Appends copies of the mean, around which `resize_token_embeddings` also draws its new rows.

    A new token's logit is then the mean of the others, so it takes hardly any probability from what the model knows.
    """
    # One thread's order of summing, whatever the rank's thread count, so that all replicas get the same bits.
    mean = torch.from_numpy(tensor.numpy().mean(dim, dtype="float64", keepdims=True)).to(tensor.dtype)
    return torch.cat([tensor, mean.repeat_interleave(size - tensor.shape[dim], dim)], dim)


def _some(names: Iterable[str]) -> str:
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
