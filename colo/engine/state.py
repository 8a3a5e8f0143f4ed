"""A sharded model's weights and buffers, seen whole or by shard under the model's own names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from colo.comm.collectives import Group
from colo.errors import ColoError
from colo.parallel.weights.inventory import Inventory, install
from colo.parallel.weights.replicas import require_equal_replicas
from colo.parallel.weights.weight import ReadShare, Weight
from colo.planner.plan import Plan
from colo.tensor import LocalShard, ShardingSpec
from colo.tensor.conversion import gather_full
from colo.tensor.modules import tensor_at
from colo.tensor.shard import WeightSource


def weight_reader(
    model: nn.Module, inventory: Inventory, source: Callable[[str], Tensor] | None, seed: int, device: torch.device
) -> ReadShare:
    """Collective: move buffers to the device, and return a function that this rank alone can read weights with."""
    part_of = {f"{name}.{part}": (name, part) for name, derived in inventory.derived.items() for part in derived.parts}
    entries = {**inventory.weights, **inventory.buffers}

    @functools.lru_cache(maxsize=1)
    def parts(name: str) -> dict[str, Tensor]:
        assert source is not None
        return inventory.derived[name].make(source(name).float(), seed)

    def read(name: str) -> Tensor:
        present = tensor_at(model, entries[name].paths[0]).detach()
        if not present.is_meta:
            return present
        if source is None:
            raise ColoError(f"{name} is on the meta device. Pass weights=<a function from a name to its tensor>.")
        tensor = parts(part_of[name][0])[part_of[name][1]] if name in part_of else source(name)
        if tensor.shape != present.shape:
            raise ColoError(f"{name} has shape {tuple(present.shape)}, but {tuple(tensor.shape)} was read for it.")
        return tensor

    # Ranks that built the model for real may have drawn different values. As in PyTorch's DDP, rank 0's count.
    for entry in entries.values():
        if not (tensor := tensor_at(model, entry.paths[0]).detach()).is_meta:
            Group.world().broadcast(tensor, 0)
            if entry.trainable:
                tensor_at(model, entry.paths[0]).register_hook(functools.partial(_refuse_stale, entry.name))
    for name, entry in inventory.buffers.items():
        install(model, entry, read(name).to(device, copy=True))

    def read_share(name: str, spec: ShardingSpec) -> Tensor:
        is_from_source = tensor_at(model, entries[name].paths[0]).is_meta and name not in part_of
        if is_from_source and isinstance(source, WeightSource):
            return source.read_share(name, spec).float()
        return spec.shard(read(name)).float()

    return read_share


def _refuse_stale(name: str, grad: Tensor) -> None:
    raise ColoError(
        f"The model reaches {name} through a reference of its own, such as a list, which still holds the weight from "
        "before it was sharded. Read it from its module in forward, or keep it in an nn.ParameterList."
    )


class State:
    """Every method is collective, and ranks must consume iterators alike."""

    def __init__(
        self, model: nn.Module, inventory: Inventory, plan: Plan, weights: Mapping[str, Weight], device: torch.device
    ) -> None:
        self._model, self._inventory, self._plan, self._weights, self._device = model, inventory, plan, weights, device
        self._across_stages = Group.over(plan.mesh, (0,) if plan.positions > 1 else ())
        self._whole = ShardingSpec.split(plan.mesh)

    def full_tensors(self, fold: bool = False) -> Iterator[tuple[str, Tensor]]:
        require_equal_replicas(self._weights, self._plan)
        self.agree_on_buffers()
        derived = self._inventory.derived if fold else {}
        owners = {f"{name}.{part}": name for name, weight in derived.items() for part in weight.parts}
        # A derived weight comes in the place of its first part, so that a layer's weights stay together.
        names = [owners.get(name, name) for name in (*self._inventory.weights, *self._inventory.saved_buffers)]
        for name in dict.fromkeys(names):
            if name in derived:
                weight = derived[name]
                yield name, weight.compute({part: self._full(f"{name}.{part}") for part in weight.parts}).cpu()
            else:
                yield name, self._full(name).to("cpu", copy=True)

    def full_gradients(self) -> Iterator[tuple[str, Tensor | None]]:
        for name in self._inventory.weights:
            grad = self._weights[name].grad if name in self._weights else None
            exists = self._across_stages.broadcast(torch.tensor(grad is not None), self._plan.holders(name)[0])
            yield name, self._gather(name, grad).to("cpu", copy=True) if exists else None

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        shapes = {name: entry.shape for name, entry in self._inventory.weights.items()}
        shapes |= {name: self._inventory.buffers[name].shape for name in self._inventory.saved_buffers}
        given = {self._inventory.aliases.get(name, name): tensor for name, tensor in tensors.items()}
        for name in sorted(shapes.keys() | given.keys()):
            wanted, found = shapes.get(name, "absent"), tuple(given[name].shape) if name in given else "absent"
            if wanted != found:
                raise ColoError(f"{name} is {wanted} in the model, but {found} in the state dict.")
        for name, shard in self._shards().items():
            shard.write(shard.spec.shard(given[name].detach()))

    def shards(self) -> dict[str, LocalShard]:
        require_equal_replicas(self._weights, self._plan)
        return self._shards()

    def _shards(self) -> dict[str, LocalShard]:
        self.agree_on_buffers()
        buffers = self.saved_buffers()
        shards = {name: weight.shard() for name, weight in self._weights.items()}
        return shards | {name: LocalShard.of(b, self._whole, tuple(b.shape)) for name, b in buffers.items()}

    def saved_buffers(self) -> dict[str, Tensor]:
        """This rank's own copies of the buffers that a checkpoint holds. Unlike the other methods, it is local."""
        return {name: self._buffer(name) for name in self._inventory.saved_buffers}

    def advance_buffers(self) -> None:
        """Once for each update, and never in forward, where recomputation would advance them again."""
        for name, weight in self._inventory.derived.items():
            if weight.advance:
                parts = {part: self._full(f"{name}.{part}") for part in weight.parts}
                for part, value in weight.advance(parts).items():
                    self._buffer(f"{name}.{part}").copy_(value)

    def agree_on_buffers(self) -> None:
        """Running statistics differ between data ranks, and only one stage updates them. Its first rank's count."""
        for name in self._inventory.saved_buffers:
            Group.world().broadcast(self._buffer(name), self._plan.holders(name)[0] * self._plan.stage_mesh.size)

    def _buffer(self, name: str) -> Tensor:
        return tensor_at(self._model, self._inventory.buffers[name].paths[0])

    def _full(self, name: str) -> Tensor:
        if name in self._inventory.buffers:
            return self._buffer(name)
        return self._gather(name, self._weights[name].read() if name in self._weights else None)

    def _gather(self, name: str, local: Tensor | None) -> Tensor:
        shape = self._inventory.weights[name].shape
        if local is None:
            whole = torch.empty(shape, device=self._device)
        else:
            whole = gather_full(local.to(self._device), self._weights[name].spec, shape)
        return self._across_stages.broadcast(whole, self._plan.holders(name)[0])
