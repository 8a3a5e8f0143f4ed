"""PyTorch's FSDP2, behind the same view as the other strategies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from colo import compat
from colo.comm import groups
from colo.comm.collectives import Group
from colo.errors import ColoError
from colo.parallel import blocks
from colo.parallel.fsdp_guards import USE_ZERO, InPlaceSafe, require_same_unit, require_same_weights
from colo.parallel.recomputation import following_data_writes
from colo.parallel.weights import changes
from colo.parallel.weights.inventory import Inventory, install
from colo.parallel.weights.weight import ReadShare, Weight
from colo.planner.entry import Entry
from colo.planner.plan import Plan
from colo.precision import Precision
from colo.precision.stores import Memory, Store
from colo.tensor import Mesh, ShardingSpec, rebuildable
from colo.tensor.modules import find_blocks, tensor_at, wrap_forward
from colo.tensor.rebuild import rebuild_for_backward


class _ShardStore(Store):
    """Looks the shard up each time, because FSDP2 may move it into a padded buffer."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter

    @property
    def value(self) -> Tensor:  # type: ignore[override]
        return compat.local_tensor(self.parameter)


class FullyShardedModel:
    """A `ShardedModel` whose weights FSDP2 gathers, and whose gradients it reduces, a unit at a time.

    A unit is a module that `fully_shard` is called on: each block, and then the whole model.
    """

    def __init__(
        self,
        model: nn.Module,
        inventory: Inventory,
        plan: Plan,
        read: ReadShare,
        precision: Precision,
        device: torch.device,
    ) -> None:
        self._model = model
        self._precision = precision
        self._device = device
        self._ranks = Group.world()
        self._uses_data = False
        self._units = _units(model, inventory)
        self._unit_paths = list(self._units)
        # The whole tensor that stands in each weight's place while its unit runs, once that has run.
        self._gathered: dict[str, Tensor | None] = dict.fromkeys(inventory.weights)

        for module in model.modules():
            # FSDP2 cannot reduce a sparse gradient, and every other strategy makes it dense too.
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False
        specs = {name: ShardingSpec(plan.mesh, plan.layouts[name].stored) for name in inventory.weights}
        device_mesh = _device_mesh(plan.mesh, device)
        # A unit at a time, so that a rank never has room for more than one whole. It reads only its own shards.
        for number, path in enumerate(self._units):
            self._shard_unit(path, lambda entry: read(entry.name, specs[entry.name]), device_mesh)
            self._guard_unit(number, path)

        self._installed = dict(model.named_parameters(remove_duplicate=False))
        self._parameters: dict[str, Tensor] = {}  # DTensors
        self.weights: dict[str, Weight] = {}
        for name, entry in inventory.weights.items():
            self._parameters[name] = tensor_at(model, entry.paths[0])
            store = _ShardStore(self._parameters[name])
            self.weights[name] = Weight(name, entry.shape, specs[name], entry.trainable, store, Memory(device))
        self._storages = {name: compat.storage_id(parameter) for name, parameter in self._parameters.items()}

    def take_changes(self) -> None:
        for path in changes.replaced_weights(self._model, self._installed):
            raise changes.refusal_of_new_weight(path)
        for name, parameter in self._parameters.items():
            # Assigning to a DTensor's `.data` changes only its outer storage, and its shard keeps the old values.
            if compat.storage_id(parameter) != self._storages[name]:
                raise ColoError(
                    f"The loop assigned to the .data of {name}, which FSDP2 ignores. Write to it with .data.copy_(), "
                    "or use parallel=zero."
                )

    def show_changes(self) -> None:
        pass  # the caller sees the fp32 shards themselves

    def allow_for(self, changed_weights: list[str], uses_data: bool) -> None:
        if changed_weights:
            raise changes.refusal_of_change_in_forward(changed_weights[0])
        self._uses_data = uses_data

    def give_plain_weights(self, compiled: Mapping[str, nn.Module]) -> None:
        """Wrap each unit's forward, once blocks are compiled. A compiler would trace the wrappers for each call."""
        for path in self._units:
            unit = self._model.get_submodule(path)
            wrap_forward(unit, InPlaceSafe(unit).run)
        if self._precision.dtype is not torch.float32:
            self._cast_weights_back()

    def _cast_weights_back(self) -> None:
        """FSDP2 casts every weight. Vectors compute in fp32, and so do matrices where bf16 products are emulated."""
        is_emulated = self._precision.is_emulated(self._device.type)
        for unit_path, entries in self._units.items():
            fp32_paths = []
            for entry in entries:
                if is_emulated or not entry.matrix:
                    fp32_paths += [path.removeprefix(f"{unit_path}.") for path in entry.paths]
            blocks.substitute_weights(self._model.get_submodule(unit_path), fp32_paths, _in_fp32)

    @contextmanager
    def running(self, training: bool, lowered: bool) -> Iterator[None]:
        for parameter in self._parameters.values():
            parameter.grad = None
        try:
            yield
        except BaseException:
            compat.reset_fsdp(self._model)
            raise
        finally:
            for path in self._units:
                self._model.get_submodule(path).reshard()  # type: ignore[operator]
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                self.weights[name].grad = compat.local_tensor(parameter.grad)
                parameter.grad = None

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        with (
            self._precision.autocast(self._device.type),
            rebuild_for_backward(),
            following_data_writes(self._uses_data),
        ):
            try:
                yield
            except RuntimeError as error:
                if "DTensor" not in str(error):
                    raise
                raise ColoError(
                    f"parallel=fsdp cannot follow a weight that is used outside its block. {USE_ZERO}"
                ) from error
        # A rank that has finished must still meet one that is about to run another block.
        require_same_unit(self._ranks, len(self._units) - 1, self._unit_paths)

    def forwards_done(self) -> None:
        pass  # FSDP2 reduces after every backward pass

    def backward(
        self, outputs: list[Tensor], grads: list[Tensor], deferred: list[Callable[[], None]] | None = None
    ) -> None:
        require_same_weights(self._ranks, self._gathered, outputs)
        # FSDP2 averages over the ranks, and the runner has already weighted each one.
        torch.autograd.backward(outputs, [grad * self._ranks.size for grad in grads])

    def _shard_unit(self, path: str, read_shard: Callable[[Entry], Tensor], device_mesh: DeviceMesh) -> None:
        entries = self._units[path]
        shards = []
        for entry in entries:
            shards.append(read_shard(entry))
            install(self._model, entry, nn.Parameter(torch.empty(entry.shape, device=self._device), entry.trainable))
        param_dtype = None if self._precision.dtype is torch.float32 else self._precision.dtype
        policy = MixedPrecisionPolicy(param_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        fully_shard(self._model.get_submodule(path), mesh=device_mesh, mp_policy=policy)
        for entry, shard in zip(entries, shards, strict=True):
            if shard.numel():
                compat.local_tensor(tensor_at(self._model, entry.paths[0])).copy_(shard)

    def _guard_unit(self, number: int, path: str) -> None:
        """FSDP2 gathers in a forward pre-hook of its own, so one of these goes before it and one after."""
        unit = self._model.get_submodule(path)
        unit.register_forward_pre_hook(functools.partial(self._before_gather, number), prepend=True)
        unit.register_forward_pre_hook(functools.partial(self._after_gather, self._units[path]))

    def _before_gather(self, number: int, unit: nn.Module, args: Any) -> None:
        if not compat.in_backward():
            require_same_unit(self._ranks, number, self._unit_paths)

    def _after_gather(self, entries: list[Entry], unit: nn.Module, args: Any) -> None:
        for entry in entries:
            self._gathered[entry.name] = tensor_at(self._model, entry.paths[0])


def _device_mesh(mesh: Mesh, device: torch.device) -> DeviceMesh:
    """(shards,), or (replicas, shards) where other axes than the last have more than one rank."""
    shards = mesh.shape[mesh.active_axes[-1]]
    if shards == mesh.size:
        return groups.device_mesh((shards,), device.type)
    return groups.device_mesh((mesh.size // shards, shards), device.type)


def _units(model: nn.Module, inventory: Inventory) -> dict[str, list[Entry]]:
    """By path: each block that shares no weight with the outside, then the root with the rest."""
    units: dict[str, list[Entry]] = {}
    rest = dict(inventory.weights)
    for block_path in find_blocks(model):
        inside = []
        is_tied_to_outside = False
        for entry in rest.values():
            paths_inside = sum(path.startswith(f"{block_path}.") for path in entry.paths)
            if paths_inside == len(entry.paths):
                inside.append(entry.name)
            elif paths_inside:
                is_tied_to_outside = True
        if not is_tied_to_outside:
            units[block_path] = [rest.pop(name) for name in inside]
    units[""] = list(rest.values())
    return units


def _in_fp32(weight: Tensor) -> Tensor:
    """A cast that backward makes again, so that autograd does not keep it."""
    return rebuildable(weight.float(), weight.float)
