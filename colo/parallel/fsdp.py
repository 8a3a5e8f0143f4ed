"""PyTorch's FSDP2, behind the same view as the other strategies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from colo import compat
from colo.comm import groups
from colo.comm.collectives import Group
from colo.errors import ColoError
from colo.parallel import blocks
from colo.parallel.weights import changes
from colo.parallel.weights.inventory import Inventory, install
from colo.parallel.weights.weight import ReadShare, Weight
from colo.planner.entry import Entry
from colo.planner.plan import Plan
from colo.precision import Precision
from colo.precision.stores import Memory, Store
from colo.tensor import ShardingSpec, rebuildable
from colo.tensor.hooks import replace_tensors, tensors_in
from colo.tensor.modules import find_blocks, tensor_at
from colo.tensor.rebuild import rebuild_for_backward

_CURE = "Use parallel=zero, which shards as much and follows any code."


class _ShardStore(Store):
    """Looks the shard up each time, because FSDP2 may move it into a padded buffer."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter

    @property
    def value(self) -> Tensor:  # type: ignore[override]
        return compat.local_tensor(self.parameter)


class FullyShardedModel:
    def __init__(
        self,
        model: nn.Module,
        inventory: Inventory,
        plan: Plan,
        read: ReadShare,
        precision: Precision,
        device: torch.device,
    ) -> None:
        self._model, self._entries, self._precision, self._device = model, inventory.weights, precision, device
        self._ranks = Group.world()
        mesh = plan.mesh
        shards = mesh.shape[mesh.active_axes[-1]]
        grid = groups.device_mesh((shards,) if shards == mesh.size else (mesh.size // shards, shards), device.type)
        mixed = precision.dtype is not torch.float32
        policy = MixedPrecisionPolicy(precision.dtype if mixed else None, torch.float32, cast_forward_inputs=False)
        self._units = _units(model, inventory)
        for module in model.modules():
            # FSDP2 cannot reduce a sparse gradient, and every other strategy makes it dense too.
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False
        specs = {name: ShardingSpec(mesh, plan.layouts[name].stored) for name in self._entries}
        # A unit at a time, so that a rank never has room for more than one whole. It reads only its own shards.
        for number, (path, entries) in enumerate(self._units.items()):
            unit, mine = model.get_submodule(path), []
            for entry in entries:
                mine.append(read(entry.name, specs[entry.name]))
                install(model, entry, nn.Parameter(torch.empty(entry.shape, device=device), entry.trainable))
            fully_shard(unit, mesh=grid, mp_policy=policy)
            for entry, shard in zip(entries, mine, strict=True):
                if shard.numel():
                    compat.local_tensor(tensor_at(model, entry.paths[0])).copy_(shard)
            unit.register_forward_pre_hook(functools.partial(self._before_gather, number), prepend=True)
            unit.register_forward_pre_hook(functools.partial(self._after_gather, entries))
            blocks.wrap_forward(unit, _InPlaceSafe(unit).run)
        self._sharded = {name: tensor_at(model, entry.paths[0]) for name, entry in self._entries.items()}
        self._installed = dict(model.named_parameters(remove_duplicate=False))
        self._gathered: dict[str, Tensor] = {}
        self.weights = {
            name: Weight(
                name,
                entry.shape,
                specs[name],
                entry.trainable,
                _ShardStore(self._sharded[name]),
                Memory(device),
            )
            for name, entry in self._entries.items()
        }

    def take_changes(self) -> None:
        for path in changes.replaced_weights(self._model, self._installed):
            raise changes.refusal_of_new_weight(path)

    def show_changes(self) -> None:
        pass  # the caller sees the fp32 shards themselves

    def allow_for(self, changed_weights: list[str], uses_data: bool) -> None:
        if changed_weights:
            raise changes.refusal_of_change_in_forward(changed_weights[0])

    def give_plain_weights(self, compiled: Mapping[str, nn.Module]) -> None:
        """FSDP2 casts every weight. Vectors compute in fp32, and so do matrices where bf16 products are emulated."""
        if self._precision.dtype is torch.float32:
            return
        emulated = self._precision.is_emulated(self._device.type)
        for path, entries in self._units.items():
            wide = [p.removeprefix(f"{path}.") for e in entries if emulated or not e.matrix for p in e.paths]
            blocks.substitute_weights(self._model.get_submodule(path), wide, lambda w: rebuildable(w.float(), w.float))

    @contextmanager
    def running(self, training: bool, lowered: bool) -> Iterator[None]:
        for parameter in self._sharded.values():
            parameter.grad = None
        try:
            yield
        except BaseException:
            compat.reset_fsdp(self._model)
            raise
        finally:
            for path in self._units:
                self._model.get_submodule(path).reshard()  # type: ignore[operator]
        for name, parameter in self._sharded.items():
            if parameter.grad is not None:
                self.weights[name].grad, parameter.grad = compat.local_tensor(parameter.grad), None

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._precision.autocast(self._device.type))
            stack.enter_context(rebuild_for_backward())
            try:
                yield
            except RuntimeError as error:
                if "DTensor" not in str(error):
                    raise
                raise ColoError(
                    f"parallel=fsdp cannot follow a weight that is used outside its block. {_CURE}"
                ) from error
        self._agree_on_unit(len(self._units) - 1)

    def forwards_done(self) -> None:
        pass

    def backward(self, outputs: list[Tensor], grads: list[Tensor], deferred: list[Any] | None = None) -> None:
        self._agree_on_weights(outputs)
        # FSDP2 averages over the ranks, and the runner has already weighted each one.
        torch.autograd.backward(outputs, [grad * self._ranks.size for grad in grads])

    def _after_gather(self, entries: list[Entry], unit: nn.Module, args: Any) -> None:
        self._gathered.update({entry.name: tensor_at(self._model, entry.paths[0]) for entry in entries})

    def _before_gather(self, number: int, unit: nn.Module, args: Any) -> None:
        if not compat.in_backward():
            self._agree_on_unit(number)

    def _agree_on_unit(self, number: int) -> None:
        """FSDP2 hangs, or mixes blocks up, when ranks run different ones."""
        highest, negated_lowest = self._ranks.maximum(torch.tensor([number, -number])).tolist()
        if highest != -negated_lowest:
            path = list(self._units)[-negated_lowest]
            raise ColoError(f"Only some ranks' batches use {path} here, which parallel=fsdp cannot follow. {_CURE}")

    def _agree_on_weights(self, outputs: list[Tensor]) -> None:
        reached, names = _leaves(outputs), list(self._sharded)
        used = torch.tensor([id(self._gathered.get(name)) in reached for name in names], dtype=torch.uint8)
        if (differs := self._ranks.differs(used).nonzero()).numel():
            name = names[int(differs[0])]
            raise ColoError(f"Only some ranks' batches use {name}, which parallel=fsdp cannot follow. {_CURE}")


class _InPlaceSafe:
    """Lets a unit change its inputs and results in place, as it may without FSDP2.

    FSDP2 hands a unit views of its inputs, which autograd forbids changing. It also hooks the unit's results to gather
    the weights for backward, and a view loses its hook when it is changed.
    """

    def __init__(self, unit: nn.Module) -> None:
        self._originals: list[Tensor] = []
        self._changing: set[int] | None = None  # which inputs the unit changes. Until that is known, all are copied
        unit.register_forward_pre_hook(self._remember, prepend=True, with_kwargs=True)

    def _remember(self, unit: nn.Module, args: Any, kwargs: Any) -> None:
        self._originals = list(tensors_in((args, kwargs)))

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        originals, self._originals = self._originals, []
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        inputs, copies = list(tensors_in((args, kwargs))), {}
        for position, tensor in enumerate(inputs):
            if tensor.requires_grad and (self._changing is None or position in self._changing):
                copies[position] = tensor.clone()
        stand_ins = {id(inputs[position]): copy for position, copy in copies.items()}
        result = forward(*replace_tensors(args, stand_ins), **replace_tensors(kwargs, stand_ins))

        changed = {position for position, copy in copies.items() if compat.version_of(copy)}
        self._changing = changed | (self._changing or set())
        for position in changed if originals else ():
            originals[position].copy_(copies[position])  # the caller may read it again
        views = [tensor for tensor in tensors_in(result) if tensor.requires_grad and compat.is_view(tensor)]
        if views and (isinstance(result, Tensor) or type(result) in (tuple, list, dict)):
            return replace_tensors(result, {id(view): view.clone() for view in views})
        return result


def _units(model: nn.Module, inventory: Inventory) -> dict[str, list[Entry]]:
    """Each block that shares no weight with the outside, then the root with the rest."""
    units: dict[str, list[Entry]] = {}
    rest = dict(inventory.weights)
    for path in find_blocks(model):
        inside = {e.name: [p.startswith(f"{path}.") for p in e.paths] for e in rest.values()}
        if all(all(flags) or not any(flags) for flags in inside.values()):
            units[path] = [rest.pop(name) for name, flags in inside.items() if any(flags)]
    return {**units, "": list(rest.values())}


def _leaves(outputs: list[Tensor]) -> set[int]:
    """The ids of the tensors that backward will give a gradient."""
    nodes = {output.grad_fn for output in outputs}
    frontier = list(nodes)
    while frontier:
        for earlier, _ in getattr(frontier.pop(), "next_functions", ()):
            if earlier not in nodes:
                nodes.add(earlier)
                frontier.append(earlier)
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}  # type: ignore[union-attr]
