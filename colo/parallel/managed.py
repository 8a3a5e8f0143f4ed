"""A model whose weights colo gathers and reduces itself: the runtime of `ddp`, `zero`, offload and solved plans.

A gradient reaches `ManagedWeight.unreduced_grad` in one of two ways:

- Where weights are sharded, offloaded or in 16 bits, or a plan's graph runs, they are fetched. The `Fetcher` gives each
  operator its weight, and autograd hands the gradient back to it.
- Otherwise, as under `ddp` in fp32, operators read the parameter itself. Autograd fills `.grad`, and a hook takes it.

From there the `GradientReducer` sums it over the ranks into `Weight.grad`, which the optimizer reads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from colo import compat
from colo.comm import groups
from colo.comm.collectives import Group
from colo.comm.mesh import world_rank
from colo.errors import ColoError
from colo.parallel import blocks
from colo.parallel.recomputation import following_data_writes
from colo.parallel.strategies import Parallel
from colo.parallel.weights.collectives import WeightCollectives
from colo.parallel.weights.fetch_on_use import FetchOnUse
from colo.parallel.weights.fetcher import Fetcher
from colo.parallel.weights.inventory import Inventory
from colo.parallel.weights.managed_weight import ManagedWeight, group_by
from colo.parallel.weights.parameters import ManagedParameters
from colo.parallel.weights.weight import ReadShare, Weight
from colo.planner.plan import Plan
from colo.precision import Precision
from colo.precision.stores import Memory
from colo.tensor import hooks, use_hooks
from colo.tensor.rebuild import rebuild_for_backward

# As many linear layers as a tensor-parallel block has between two of its collectives.
_DELAYED_WEIGHT_GRADIENTS = 4


class ManagedModel:
    """A `ShardedModel`. The runner calls `running` around a step, and `forward_pass` and `backward` within it."""

    def __init__(
        self,
        model: nn.Module,
        inventory: Inventory,
        plan: Plan,
        read: ReadShare,
        precision: Precision,
        memory: Memory,
        device: torch.device,
        parallel: Parallel,
    ) -> None:
        self._plan = plan
        self._precision = precision
        self._device = device
        self._installed = ManagedParameters(model, inventory, plan, read, precision, memory)
        self._managed = self._installed.weights
        self._parameters = self._installed.parameters
        self.weights: dict[str, Weight] = dict(self._managed)
        self._changed_in_forward: list[ManagedWeight] = []
        self._uses_data = False

        is_eager = plan.program is None
        self._collectives = WeightCollectives(
            list(self._managed.values()),
            plan.stage_mesh,
            device,
            int(parallel.bucket_mb * 2**20),
            negotiate=is_eager,
            reduce_in_bf16=parallel.reduce_in_bf16,
        )
        self.fetcher = Fetcher(
            self._collectives,
            device,
            bf16_activations=precision.is_emulated(device.type),
            max_delayed=_DELAYED_WEIGHT_GRADIENTS if plan.split_when_used else 0,
        )
        by_parameter = {id(self._parameters[name]): weight for name, weight in self._managed.items()}
        self._hook = FetchOnUse(by_parameter, self.fetcher)
        self._graph_calls_fetcher = False

        is_sharded = any(weight.layout.gathered_axes for weight in self._managed.values())
        used_as_stored = not is_sharded and not memory.offloaded and precision.dtype is torch.float32
        self._operators_see_copies = not used_as_stored or bool(inventory.derived)
        # An eager model whose weights are used as they are stored needs no op hook, and can do all that PyTorch can.
        self._fetches = not (is_eager and used_as_stored)
        if not self._fetches:
            self._hook_parameter_grads()
        if device.type != "cpu" and plan.mesh.size > 1:
            self._make_process_groups()

    @contextmanager
    def reducing_in_fp32(self) -> Iterator[None]:
        """For the start-up check, which would take the rounding of `reduce_in_bf16` for a fault of the model."""
        reducer = self._collectives.reducer
        in_bf16, reducer.in_bf16 = reducer.in_bf16, False
        try:
            yield
        finally:
            reducer.in_bf16 = in_bf16

    # One step

    @contextmanager
    def running(self, training: bool, lowered: bool) -> Iterator[None]:
        """Around all passes of a step. When it ends, every `Weight.grad` is reduced."""
        self._collectives.begin_step(training)
        self.fetcher.begin_step(training)
        self._hook.begin_step(gives_whole=self._plan.program is not None and not lowered)
        self._installed.begin_step(allows_gradient_hooks=not self._fetches)
        # A lowered graph needs no hook to find its weights. But the caller's own hooks must see them being used.
        self._graph_calls_fetcher = lowered and not hooks.any_active()
        before = [weight.store.value.detach().clone() for weight in self._changed_in_forward]
        with ExitStack() as stack:
            if self._fetches and not self._graph_calls_fetcher:
                stack.enter_context(use_hooks(self._hook))
            yield
        with torch.no_grad():
            self._finish_step(training)
            for weight, earlier in zip(self._changed_in_forward, before, strict=True):
                _merge_changes(weight.store.value, earlier)

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._precision.autocast(self._device.type))
            stack.enter_context(following_data_writes(self._uses_data))
            if self._operators_see_copies and torch.is_grad_enabled():
                # Or autograd would keep every gathered weight alive until backward.
                stack.enter_context(rebuild_for_backward())
            self.fetcher.in_forward = True
            yield
        self.fetcher.in_forward = False
        self._hook.check_unchanged()

    def forwards_done(self) -> None:
        self._collectives.reducer.forwards_done()

    def backward(
        self, outputs: list[Tensor], grads: list[Tensor], deferred: list[Callable[[], None]] | None = None
    ) -> None:
        self.fetcher.deferred = deferred
        torch.autograd.backward(outputs, grads)
        self.fetcher.run_delayed()
        self.fetcher.deferred = None

    def _finish_step(self, training: bool) -> None:
        self.fetcher.finish_step()
        if training:
            self._collect_stray_grads()
        self._collectives.finish_step(training)
        if training:
            self._sum_across_stages()
        self.take_changes()

    # What the caller does to the weights

    def take_changes(self) -> None:
        self._installed.take_changes()

    def show_changes(self) -> None:
        for weight in self._managed.values():
            weight.refresh_master_copy()

    def allow_for(self, changed_weights: list[str], uses_data: bool) -> None:
        # Where weights are fetched, `FetchOnUse` has already refused any change that it could not follow.
        self._changed_in_forward = self._installed.weights_at(changed_weights)
        self._uses_data = uses_data
        if uses_data:
            self.fetcher.distrust_versions()

    # Weights for code that op hooks do not follow

    def give_plain_weights(self, compiled: Mapping[str, nn.Module]) -> None:
        """Hooks cannot follow a compiled block, so its weights are fetched ahead of it."""
        if not self._fetches:
            return
        for block in compiled.values():
            paths = [path for path, _ in block.named_parameters(remove_duplicate=False)]
            blocks.substitute_weights(block, paths, self._hook.fetch_ahead)

    def operand(self, name: str, hooked: bool = True) -> ManagedWeight | Tensor:
        """A weight for a lowered graph: itself, or its parameter where hooks are to see how it is used."""
        if hooked and not self._graph_calls_fetcher:
            return self._parameters[name]
        return self._managed[name]

    # Gradients that autograd leaves in `.grad`

    def _hook_parameter_grads(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                hook = functools.partial(self._after_grad_accumulated, self._managed[name])
                parameter.register_post_accumulate_grad_hook(hook)

    def _after_grad_accumulated(self, weight: ManagedWeight, parameter: Tensor) -> None:
        _move_grad(parameter, weight)
        weight.pending_uses = 1  # autograd has summed all uses in this pass, so they count as one
        self._collectives.gradient_added(weight)

    def _collect_stray_grads(self) -> None:
        """Code that hooks cannot see, such as TorchScript or a C++ extension, leaves its gradient in `.grad`."""
        with compat.subclasses_disabled():
            for name, parameter in self._parameters.items():
                if parameter.grad is None:
                    continue
                if self._managed[name].layout.gathered_axes:
                    raise ColoError(f"{name} is used by code that saw only this rank's shard of it. Use parallel=ddp.")
                _move_grad(parameter, self._managed[name])

    # Weights that several stages of a pipeline hold, such as tied embeddings

    def _sum_across_stages(self) -> None:
        plan = self._plan
        trained = [weight for weight in self._managed.values() if weight.trainable]
        by_holders = group_by(trained, lambda weight: plan.holders(weight.name))
        # Sorted, since stages hold different weights and must still meet in one order.
        for holders in sorted(by_holders):
            if len(holders) > 1:
                group = Group(self._ranks_across_stages(holders, world_rank() % plan.stage_mesh.size))
                self._collectives.reducer.all_reduce(by_holders[holders], group)

    def _ranks_across_stages(self, positions: tuple[int, ...], rank_in_stage: int) -> tuple[int, ...]:
        """The ranks that have the same place in the stage's mesh at each of these positions of the pipeline."""
        return tuple(position * self._plan.stage_mesh.size + rank_in_stage for position in positions)

    def _make_process_groups(self) -> None:
        """Collective: all ranks must make every NCCL group together, so none can wait for its first use."""
        plan = self._plan
        groups.connect(plan.stage_mesh)
        rank_sets = []
        for holders in {plan.holders(name) for name in plan.layouts}:
            for rank_in_stage in range(plan.stage_mesh.size):
                rank_sets.append(self._ranks_across_stages(holders, rank_in_stage))
        groups.make_groups(rank_sets)


def _merge_changes(value: Tensor, earlier: Tensor) -> None:
    """Collective. Make the replicas of a weight that forward has changed equal again, in place.

    Each rank has changed it by its own rows, as an embedding with ``max_norm`` rescales the vectors that it looks up.
    An element gets the mean over the ranks that changed it, in fp64, so that it is exact where they agree.
    """
    changed = value != earlier
    terms = torch.stack([value.double().where(changed, 0.0), changed.double()])
    total, count = Group.world().all_reduce([terms]).wait()[0]
    value.copy_((total / count).where(count > 0, earlier))


def _move_grad(parameter: Tensor, weight: ManagedWeight) -> None:
    """Add the parameter's `.grad` to the weight's unreduced gradient, and clear it."""
    assert parameter.grad is not None
    grad = parameter.grad.to_dense().float().contiguous()
    parameter.grad = None
    if weight.unreduced_grad is None:
        weight.unreduced_grad = grad
    else:
        weight.unreduced_grad.add_(grad)
