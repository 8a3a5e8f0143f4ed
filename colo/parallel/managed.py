"""A model whose parameters are ColoParameters: the runtime of `ddp`, `zero`, offload and solved plans."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from colo import compat
from colo.comm import groups
from colo.comm.collectives import Group
from colo.comm.mesh import world_rank
from colo.errors import ColoError
from colo.parallel import blocks
from colo.parallel.weights import changes
from colo.parallel.weights.collectives import ManagedWeight, WeightCollectives, in_buckets
from colo.parallel.weights.fetch_on_use import FetchOnUse
from colo.parallel.weights.fetcher import Fetcher
from colo.parallel.weights.inventory import Inventory, install
from colo.parallel.weights.weight import ReadShare, Weight
from colo.planner.plan import Plan
from colo.precision import Precision
from colo.precision.stores import Memory
from colo.tensor import ColoParameter, ShardingSpec, hooks, use_hooks
from colo.tensor.modules import put
from colo.tensor.rebuild import rebuild_for_backward


class ManagedModel:
    def __init__(
        self,
        model: nn.Module,
        inventory: Inventory,
        plan: Plan,
        read: ReadShare,
        precision: Precision,
        memory: Memory,
        device: torch.device,
        bucket_mb: float,
    ) -> None:
        self._model, self._precision, self._device, self._plan = model, precision, device, plan
        self._entries = inventory.weights
        self._parameters: dict[str, ColoParameter] = {}
        managed: dict[str, ManagedWeight] = {}
        position = world_rank() // plan.stage_mesh.size
        specs = {
            name: ShardingSpec(plan.stage_mesh, plan.layouts[name].stored)
            for name in inventory.weights
            if position in plan.holders(name)
        }
        memory.reserve(_travelling_bytes(inventory, specs, precision))
        for name, entry in inventory.weights.items():
            if name not in specs:
                install(model, entry, nn.Parameter(torch.empty(entry.shape, device="meta"), entry.trainable))
                continue
            layout, spec = plan.layouts[name], specs[name]
            exact = entry.trainable or not inventory.derived
            store = precision.store(spec.local_shape(entry.shape), entry.matrix, exact, memory)
            managed[name] = ManagedWeight(name, entry.shape, spec, entry.trainable, store, memory, layout=layout)
            managed[name].write(read(name, spec))
            self._parameters[name] = _parameter_for(managed[name], entry.paths)
            install(model, entry, self._parameters[name])
        self.weights: dict[str, Weight] = dict(managed)
        self._managed = managed
        self._installed = dict(model.named_parameters(remove_duplicate=False))
        self._changed_in_forward: list[ManagedWeight] = []
        eager = plan.program is None
        self._traffic = WeightCollectives(
            list(managed.values()), plan.stage_mesh, device, int(bucket_mb * 2**20), eager
        )
        by_parameter = {id(self._parameters[name]): weight for name, weight in managed.items()}
        self.fetcher = Fetcher(self._traffic, device, precision.is_emulated(device.type))
        # As many as a block has between two of its collectives.
        self.fetcher.most_waiting = 4 if plan.split_when_used else 0
        self._hook = FetchOnUse(by_parameter, self.fetcher)
        self._calls_fetcher = False
        gathers = any(weight.layout.gathered_axes for weight in managed.values())
        converts = gathers or memory.offloaded or precision.dtype is not torch.float32
        self._copies = converts or bool(inventory.derived)
        # An eager model whose weights rest as they are used needs no hook, and so can do all that plain PyTorch can.
        self._fetches = converts or not eager
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and not self._fetches:
                parameter.register_post_accumulate_grad_hook(functools.partial(self._accumulated, managed[name]))
        if device.type != "cpu" and plan.mesh.size > 1:
            groups.connect(plan.stage_mesh)
            seats = range(plan.stage_mesh.size)
            groups.make_groups(self._sharers(plan.holders(name), seat) for name in plan.layouts for seat in seats)

    def take_changes(self) -> None:
        for weight in self._managed.values():
            weight.take_back()
        for path, new in changes.replaced_weights(self._model, self._installed).items():
            self._take_values(path, new)
        self._take_assigned_data()

    def show_changes(self) -> None:
        for weight in self._managed.values():
            if weight.loan is not None:
                weight.loan.copy_(weight.read())

    def allow_for(self, changed_weights: list[str], uses_data: bool) -> None:
        # Where weights are fetched, `FetchOnUse` has already refused any change that it could not follow.
        changed = (name for name, entry in self._entries.items() if set(entry.paths).intersection(changed_weights))
        self._changed_in_forward = [self._managed[name] for name in changed]
        if uses_data:
            self.fetcher.distrust_versions()

    @contextmanager
    def running(self, training: bool, lowered: bool) -> Iterator[None]:
        self._traffic.begin(training)
        self.fetcher.begin(training)
        self._hook.begin(gives_whole=self._plan.program is not None and not lowered)
        with compat.subclasses_disabled():
            self._check_parameters()
        # A lowered graph needs no hook to find its weights. But the caller's own hooks must see them being used.
        self._calls_fetcher = lowered and not hooks.any_active()
        with use_hooks(self._hook) if self._fetches and not self._calls_fetcher else nullcontext():
            yield
        with torch.no_grad():
            self.fetcher.prefetcher.finish()
            if training:
                with compat.subclasses_disabled():
                    self._collect_strays()
            self._traffic.finish(training)
            if training:
                self._sum_across_stages()
            self.take_changes()
            # Each rank has changed these by its own rows. As with buffers, the first rank's count.
            for weight in self._changed_in_forward:
                Group.world().broadcast(weight.store.value, 0)

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._precision.autocast(self._device.type))
            if self._copies and torch.is_grad_enabled():
                stack.enter_context(rebuild_for_backward())
            self.fetcher.in_forward = True
            yield
        self.fetcher.in_forward = False
        self._hook.check_unchanged()

    def forwards_done(self) -> None:
        self._traffic.forwards_done()

    def backward(self, outputs: list[Tensor], grads: list[Tensor], deferred: list[Any] | None = None) -> None:
        self.fetcher.deferred = deferred
        torch.autograd.backward(outputs, grads)
        self.fetcher.catch_up()
        self.fetcher.deferred = None

    def give_plain_weights(self, compiled: Mapping[str, nn.Module]) -> None:
        """Hooks cannot follow a compiled block, so its weights are fetched ahead of it."""
        for block in compiled.values() if self._fetches else ():
            paths = [path for path, _ in block.named_parameters(remove_duplicate=False)]
            blocks.substitute_weights(block, paths, self._hook.fetch_ahead)

    def operand(self, name: str, hooked: bool = True) -> ManagedWeight | Tensor:
        """A weight for a lowered graph: itself, or its parameter where hooks are to see how it is used."""
        return self._parameters[name] if hooked and not self._calls_fetcher else self._managed[name]

    def _take_values(self, path: str, new: Tensor) -> None:
        """The caller has put another tensor in the place of a frozen weight, perhaps with its whole module."""
        entry = next(entry for entry in self._entries.values() if path in entry.paths)
        weight = self._managed.get(entry.name)
        is_shard = isinstance(new, ColoParameter)
        if is_shard and weight and new.spec == weight.spec and new.full_shape == entry.shape:  # type: ignore[attr-defined]
            weight.write(new.detach().float())
        elif is_shard or new.shape != entry.shape or len(entry.paths) > 1:
            raise changes.refusal_of_new_weight(path)
        elif weight:
            weight.write(weight.spec.shard(new.detach()).float())
        put(self._model, path, self._installed[path])

    def _take_assigned_data(self) -> None:
        """After ``weight.data = other`` the parameter has left the memory that the optimizer updates."""
        with compat.subclasses_disabled():
            for name, parameter in self._parameters.items():
                weight = self._managed[name]
                if parameter.data_ptr() != weight.store.value.data_ptr():
                    if parameter.shape != weight.store.value.shape:
                        raise changes.refusal_of_new_weight(name)
                    weight.write(parameter.detach())
                    parameter.data = weight.store.value

    def _check_parameters(self) -> None:
        for name, parameter in self._parameters.items():
            parameter.grad = None
            toggled = parameter.requires_grad != self._managed[name].trainable
            if toggled or (self._fetches and compat.has_gradient_hooks(parameter)):
                raise ColoError(
                    f"{name} was {'frozen or thawed' if toggled else 'given a gradient hook'} after prepare, which "
                    "the engine would ignore. Choose what trains before prepare, or use an optimizer group."
                )

    def _accumulated(self, weight: ManagedWeight, parameter: Tensor) -> None:
        self._take_grad(weight, parameter)
        weight.open_uses = 1
        self._traffic.gradient_added(weight)

    def _take_grad(self, weight: ManagedWeight, parameter: Tensor) -> None:
        assert parameter.grad is not None
        grad, parameter.grad = parameter.grad.to_dense().float().contiguous(), None
        weight.unreduced = grad if weight.unreduced is None else weight.unreduced.add_(grad)

    def _collect_strays(self) -> None:
        """Code that hooks cannot see, such as TorchScript or a C++ extension, leaves its gradient in `.grad`."""
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                if self._managed[name].layout.gathered_axes:
                    raise ColoError(f"{name} is used by code that saw only this rank's shard of it. Use parallel=ddp.")
                self._take_grad(self._managed[name], parameter)

    def _sharers(self, holders: tuple[int, ...], seat: int) -> tuple[int, ...]:
        return tuple(holder * self._plan.stage_mesh.size + seat for holder in holders)

    def _sum_across_stages(self) -> None:
        shared = (w for w in self._managed.values() if w.trainable and len(self._plan.holders(w.name)) > 1)
        for holders, bucket in sorted(in_buckets(shared, lambda w: self._plan.holders(w.name)), key=lambda b: b[0]):
            self._traffic.sum_grads(bucket, Group(self._sharers(holders, world_rank() % self._plan.stage_mesh.size)))


def _parameter_for(weight: ManagedWeight, paths: tuple[str, ...]) -> ColoParameter:
    arguments = weight.store.value, weight.spec, weight.shape, weight.trainable, paths
    if weight.store.in_place:
        return ColoParameter(*arguments)
    parameter = changes.NarrowParameter(*arguments)
    parameter.exact = weight.lend  # type: ignore[attr-defined]
    return parameter


def _travelling_bytes(inventory: Inventory, specs: Mapping[str, ShardingSpec], precision: Precision) -> list[int]:
    """Of each weight as operators read it, and of each gradient."""
    sizes = []
    for name, spec in specs.items():
        entry = inventory.weights[name]
        count = math.prod(spec.local_shape(entry.shape))
        sizes.append(count * (precision.dtype.itemsize if entry.matrix else 4))
        if entry.trainable:
            sizes.append(count * 4)
    return sizes
