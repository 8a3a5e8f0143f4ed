"""A sharded model's weights and buffers, seen whole or by shard under the model's own names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from colo.comm.collectives import Group
from colo.errors import ColoError
from colo.parallel.weights.inventory import Inventory
from colo.parallel.weights.replicas import require_equal_replicas
from colo.parallel.weights.weight import Weight
from colo.planner.plan import Plan
from colo.tensor import LocalShard, ShardingSpec
from colo.tensor.conversion import gather_full
from colo.tensor.modules import tensor_at


class State:
    """Gathers, loads and lists the model's tensors.

    Every method is collective, and ranks must consume iterators alike.
    """

    def __init__(
        self, model: nn.Module, inventory: Inventory, plan: Plan, weights: Mapping[str, Weight], device: torch.device
    ) -> None:
        self._model = model
        self._inventory = inventory
        self._plan = plan
        self._weights = weights  # under a pipeline, only those of this rank's stages
        self._device = device
        self._across_stages = Group.over(plan.mesh, (0,) if plan.positions > 1 else ())
        self._whole = ShardingSpec.split(plan.mesh)

    def full_tensors(self, fold: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Each whole weight and saved buffer, on the CPU. ``fold`` gives derived weights in place of their parts."""
        require_equal_replicas(self._weights, self._plan)
        self.agree_on_buffers()
        derived = self._inventory.derived if fold else {}
        owners = {}
        for name, weight in derived.items():
            for part in weight.parts:
                owners[f"{name}.{part}"] = name
        # A derived weight comes in the place of its first part, so that a layer's weights stay together.
        names = [owners.get(name, name) for name in (*self._inventory.saved_weights, *self._inventory.saved_buffers)]
        for name in dict.fromkeys(names):
            if name in derived:
                yield name, derived[name].compute(self._full_parts(name)).cpu()
            else:
                yield name, self._full(name).to("cpu", copy=True)

    def full_gradients(self) -> Iterator[tuple[str, Tensor | None]]:
        """Each whole gradient, on the CPU. None for a weight that has none."""
        for name in self._inventory.saved_weights:
            gradient = self._weights[name].grad if name in self._weights else None
            # Only a stage that holds the weight knows whether it has a gradient.
            exists = self._across_stages.broadcast(torch.tensor(gradient is not None), self._plan.holders(name)[0])
            if exists:
                yield name, self._gather(name, gradient).to("cpu", copy=True)
            else:
                yield name, None

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Take this rank's share of each whole tensor. All names and shapes are checked before any is written."""
        shapes = {name: self._inventory.weights[name].shape for name in self._inventory.saved_weights}
        for name in self._inventory.saved_buffers:
            shapes[name] = self._inventory.buffers[name].shape
        given = {self._inventory.aliases.get(name, name): tensor for name, tensor in tensors.items()}
        for name in sorted(shapes.keys() | given.keys()):
            wanted = shapes.get(name, "absent")
            found = tuple(given[name].shape) if name in given else "absent"
            if wanted != found:
                raise ColoError(f"{name} is {wanted} in the model, but {found} in the state dict.")
        for name, shard in self._shards().items():
            shard.write(shard.spec.shard(given[name].detach()))

    def shards(self) -> dict[str, LocalShard]:
        """This rank's share of each weight and saved buffer, once the replicas are known to agree."""
        require_equal_replicas(self._weights, self._plan)
        return self._shards()

    def _shards(self) -> dict[str, LocalShard]:
        self.agree_on_buffers()
        shards = {name: self._weights[name].shard() for name in self._inventory.saved_weights if name in self._weights}
        for name, buffer in self.saved_buffers().items():
            shards[name] = LocalShard.of(buffer, self._whole, tuple(buffer.shape))
        return shards

    def saved_buffers(self) -> dict[str, Tensor]:
        """This rank's own copies of the buffers that a checkpoint holds. Unlike the other methods, it is local."""
        return {name: self._buffer(name) for name in self._inventory.saved_buffers}

    def advance_buffers(self) -> None:
        """Advance the buffers of reparameterizations, such as spectral norm's vectors.

        This happens once for each update, and never in forward, where recomputation would advance them again.
        """
        for name, weight in self._inventory.derived.items():
            if weight.advance:
                for part, value in weight.advance(self._full_parts(name)).items():
                    self._buffer(f"{name}.{part}").copy_(value)

    def agree_on_buffers(self) -> None:
        """Give all ranks the saved buffers of one.

        Running statistics differ between data ranks, and only one stage updates them. Its first rank is copied.
        """
        for name in self._inventory.saved_buffers:
            Group.world().broadcast(self._buffer(name), self._plan.holders(name)[0] * self._plan.stage_mesh.size)

    def _buffer(self, name: str) -> Tensor:
        return tensor_at(self._model, self._inventory.buffers[name].paths[0])

    def _full(self, name: str) -> Tensor:
        if name in self._inventory.buffers:
            return self._buffer(name)
        return self._gather(name, self._weights[name].read() if name in self._weights else None)

    def _full_parts(self, name: str) -> dict[str, Tensor]:
        return {part: self._full(f"{name}.{part}") for part in self._inventory.derived[name].parts}

    def _gather(self, name: str, local: Tensor | None) -> Tensor:
        """A stage that holds the weight gathers it, and sends it to the ranks of other stages, which pass None."""
        shape = self._inventory.weights[name].shape
        if local is None:
            whole = torch.empty(shape, device=self._device)
        else:
            whole = gather_full(local.to(self._device), self._weights[name].spec, shape)
        return self._across_stages.broadcast(whole, self._plan.holders(name)[0])
