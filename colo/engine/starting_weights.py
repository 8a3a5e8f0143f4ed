"""Where each weight and buffer gets its first value: from the model as it was built, or from the caller's source."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from colo.comm.collectives import Group
from colo.errors import ColoError
from colo.parallel.weights.digest import digest_term
from colo.parallel.weights.inventory import Inventory, install
from colo.parallel.weights.weight import Weight, WeightOrigin
from colo.tensor import ShardingSpec
from colo.tensor.modules import tensor_at
from colo.tensor.shard import WeightSource


@runtime_checkable
class _ModelFiles(Protocol):
    """The source of a Hugging Face model's weights, which knows the ones that its files hold as they are."""

    conversions: list[Any] | None  # None unless it reads a model's own files, which outlast a run
    new_names: list[str]  # the weights that those files lack, in whole or in part


def starting_values(
    model: nn.Module, inventory: Inventory, source: Callable[[str], Tensor] | None, seed: int, device: torch.device
) -> StartingValues:
    """Collective: move buffers to the device, and return what this rank alone can read weights with."""
    reader = StartingValues(model, inventory, source, seed, device)
    for entry in (*inventory.weights.values(), *inventory.buffers.values()):
        tensor = tensor_at(model, entry.paths[0])
        if tensor.is_meta:
            continue
        # Ranks that built the model for real may have drawn different values. As in PyTorch's DDP, rank 0's count.
        Group.world().broadcast(tensor.detach(), 0)
        if entry.trainable:
            # This tensor is about to be replaced, so a gradient that reaches it would be lost.
            tensor.register_hook(functools.partial(_refuse_stale, entry.name))
    for name, entry in inventory.buffers.items():
        install(model, entry, reader.whole(name).to(device, copy=True))
    return reader


class StartingValues:
    """A tensor on the meta device is read from the source. Any other already holds its value."""

    def __init__(
        self,
        model: nn.Module,
        inventory: Inventory,
        source: Callable[[str], Tensor] | None,
        seed: int,
        device: torch.device,
    ) -> None:
        self._model = model
        self._derived = inventory.derived
        self._entries = {**inventory.weights, **inventory.buffers}
        self._source = source
        self._seed = seed
        self._device = device
        self._digests: dict[str, int] = {}  # this rank's terms, for the frozen weights that are as the files have them
        # The source knows only plain weights. A reparameterization's tensors, "<weight>.<part>", are made from those.
        self._part_of: dict[str, tuple[str, str]] = {}
        for name, derived in inventory.derived.items():
            for part in derived.parts:
                self._part_of[f"{name}.{part}"] = name, part
        # A weight's parts are asked for one after another.
        self._latest_name: str | None = None
        self._latest_parts: dict[str, Tensor] = {}
        self._plain_parts: set[str] = set()  # those that are the source's weight itself, as LoRA's base is

    def whole(self, name: str) -> Tensor:
        present = self._present(name)
        if not present.is_meta:
            return present
        if self._source is None:
            raise ColoError(f"{name} is on the meta device. Pass weights=<a function from a name to its tensor>.")
        tensor = self._part(name, self._source) if name in self._part_of else self._source(name)
        if tensor.shape != present.shape:
            raise ColoError(f"{name} has shape {tuple(present.shape)}, but {tuple(tensor.shape)} was read for it.")
        return tensor

    def share(self, name: str, spec: ShardingSpec) -> Tensor:
        """This rank's shard in fp32. A `WeightSource` reads only that much of a file."""
        is_from_source = self._present(name).is_meta
        if is_from_source and name not in self._part_of and isinstance(self._source, WeightSource):
            shard = self._source.read_share(name, spec).float()
        else:
            shard = spec.shard(self.whole(name)).float()
        entry = self._entries[name]
        if is_from_source and not (entry.trainable or entry.in_frozen_model) and self._is_in_files(name):
            self._digests[name] = digest_term(shard, spec, entry.shape, self._device)
        return shard

    def note_origins(self, weights: Mapping[str, Weight]) -> None:
        """Once they are stored: mark the weights that a later run can read again."""
        for name, in_files in self._digests.items():
            weight = weights[name]
            as_stored = in_files
            if not weight.store.in_place:
                as_stored = digest_term(weight.read(), weight.spec, weight.shape, self._device)
            weight.origin = WeightOrigin(in_files, as_stored)

    def _is_in_files(self, name: str) -> bool:
        """What is drawn at random or computed does not count, since another machine may get other bits."""
        if not isinstance(self._source, _ModelFiles) or self._source.conversions is None:
            return False
        if name in self._part_of:
            return name in self._plain_parts and self._part_of[name][0] not in self._source.new_names
        return name not in self._source.new_names

    def _present(self, name: str) -> Tensor:
        return tensor_at(self._model, self._entries[name].paths[0]).detach()

    def _part(self, name: str, source: Callable[[str], Tensor]) -> Tensor:
        weight, part = self._part_of[name]
        if weight != self._latest_name:
            plain = source(weight).float()
            self._latest_parts = self._derived[weight].make(plain, self._seed)
            self._latest_name = weight
            for each, tensor in self._latest_parts.items():
                if tensor.is_set_to(plain):
                    self._plain_parts.add(f"{weight}.{each}")
        return self._latest_parts[part]


def _refuse_stale(name: str, grad: Tensor) -> None:
    raise ColoError(
        f"The model reaches {name} through a reference of its own, such as a list, which still holds the weight from "
        "before it was sharded. Read it from its module in forward, or keep it in an nn.ParameterList."
    )
