"""The parameters that the model holds in place of its own, and how they are kept in step with the managed weights."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from colo import compat
from colo.comm.mesh import world_rank
from colo.errors import ColoError
from colo.parallel.weights import changes
from colo.parallel.weights.inventory import Inventory, install
from colo.parallel.weights.managed_weight import ManagedWeight
from colo.parallel.weights.weight import ReadShare
from colo.planner.entry import Entry
from colo.planner.plan import Plan
from colo.precision import Precision
from colo.precision.stores import Memory
from colo.tensor import ColoParameter, ShardingSpec
from colo.tensor.modules import put
from colo.tensor.python_state import Contents


class ManagedParameters:
    """Gives each weight of this rank's stages a store, and the model a `ColoParameter` that shares its memory.

    The weights of other stages become meta tensors.
    """

    def __init__(
        self, model: nn.Module, inventory: Inventory, plan: Plan, read: ReadShare, precision: Precision, memory: Memory
    ) -> None:
        self._model = model
        self._entries = inventory.weights
        self.weights: dict[str, ManagedWeight] = {}
        self.parameters: dict[str, ColoParameter] = {}

        specs = _specs_on_this_rank(inventory, plan)
        memory.reserve(_transferred_bytes(inventory, specs, precision))
        for name, entry in inventory.weights.items():
            if name not in specs:
                install(model, entry, nn.Parameter(torch.empty(entry.shape, device="meta"), entry.trainable))
                continue
            spec = specs[name]
            # The frozen weights under an adapter are never updated, and need no fp32 master value.
            keeps_master = entry.is_exact(exact_frozen=not inventory.derived)
            store = precision.store(spec.local_shape(entry.shape), entry.matrix, keeps_master, memory)
            weight = ManagedWeight(name, entry.shape, spec, entry.trainable, store, memory, layout=plan.layouts[name])
            weight.write(read(name, spec))
            self.weights[name] = weight
            self.parameters[name] = _parameter_for(weight, entry)
            install(model, entry, self.parameters[name])
        self._installed = dict(model.named_parameters(remove_duplicate=False))
        self._note_modules()

    def _note_modules(self) -> None:
        self._modules = list(self._model.modules())
        self._held = Contents(compat.parameters_and_children(self._modules))

    def weights_at(self, paths: list[str]) -> list[ManagedWeight]:
        found = []
        for name, entry in self._entries.items():
            if set(entry.paths).intersection(paths):
                found.append(self.weights[name])
        return found

    def take_changes(self) -> None:
        """Store what the caller has done to the parameters: changed them in place, replaced them or set `.data`."""
        for weight in self.weights.values():
            weight.store_master_copy()
        # Walking the model by name takes ten times as long as seeing that each module holds the same objects.
        if not self._held.are_those_of(compat.parameters_and_children(self._modules)):
            for path, new in changes.replaced_weights(self._model, self._installed).items():
                self._take_replacement(path, new)
            self._note_modules()
        self._take_assigned_data()

    def begin_step(self, allows_gradient_hooks: bool) -> None:
        """Clear each `.grad`, and refuse what the caller has set on a parameter and the step would ignore."""
        with compat.subclasses_disabled():
            for name, parameter in self.parameters.items():
                parameter.grad = None
                if parameter.requires_grad != self.weights[name].trainable:
                    raise _refusal_of_setting(name, "frozen or thawed")
                if not allows_gradient_hooks and compat.has_gradient_hooks(parameter):
                    raise _refusal_of_setting(name, "given a gradient hook")

    def _take_replacement(self, path: str, new: Tensor) -> None:
        """The caller has put another tensor in the place of a frozen weight, perhaps with its whole module."""
        entry = next(entry for entry in self._entries.values() if path in entry.paths)
        weight = self.weights.get(entry.name)  # None if another stage holds it
        if isinstance(new, ColoParameter):
            if weight is None or new.spec != weight.spec or new.full_shape != entry.shape:
                raise changes.refusal_of_new_weight(path)
            weight.write(new.detach().float())
        elif new.shape != entry.shape or len(entry.paths) > 1:
            raise changes.refusal_of_new_weight(path)
        elif weight is not None:
            weight.write(weight.spec.shard(new.detach()).float())
        put(self._model, path, self._installed[path])

    def _take_assigned_data(self) -> None:
        """After ``weight.data = other`` the parameter has left the memory that the optimizer updates."""
        with compat.subclasses_disabled():
            for name, parameter in self.parameters.items():
                weight = self.weights[name]
                if parameter.data_ptr() == weight.store.value.data_ptr():
                    continue
                if parameter.shape != weight.store.value.shape:
                    raise changes.refusal_of_new_weight(name)
                weight.write(parameter.detach())
                parameter.data = weight.store.value


def _specs_on_this_rank(inventory: Inventory, plan: Plan) -> dict[str, ShardingSpec]:
    """How each weight that this rank's stages hold is stored."""
    position = world_rank() // plan.stage_mesh.size
    specs = {}
    for name in inventory.weights:
        if position in plan.holders(name):
            specs[name] = ShardingSpec(plan.stage_mesh, plan.layouts[name].stored)
    return specs


def _transferred_bytes(inventory: Inventory, specs: Mapping[str, ShardingSpec], precision: Precision) -> list[int]:
    """The size of each tensor that offload would move in a step: a shard as operators read it, and its gradient."""
    sizes = []
    for name, spec in specs.items():
        entry = inventory.weights[name]
        count = math.prod(spec.local_shape(entry.shape))
        dtype = precision.dtype if entry.matrix else torch.float32
        sizes.append(count * dtype.itemsize)
        if entry.trainable:
            sizes.append(count * torch.float32.itemsize)
    return sizes


def _parameter_for(weight: ManagedWeight, entry: Entry) -> ColoParameter:
    if weight.store.in_place:
        return ColoParameter(weight.store.value, weight.spec, weight.shape, weight.trainable, entry.paths)
    return changes.NarrowParameter.of(weight, entry.paths)


def _refusal_of_setting(name: str, what: str) -> ColoError:
    return ColoError(
        f"{name} was {what} after prepare, which the engine would ignore. "
        "Choose what trains before prepare, or use an optimizer group."
    )
