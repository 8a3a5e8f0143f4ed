"""Translate the user's settings, and a saved plan if there is one, into a `Request` for the solver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from colo.engine.setup import Setup
from colo.parallel import DDP, Auto
from colo.parallel.strategies import Parallel
from colo.parallel.weights.inventory import Inventory
from colo.pipeline import batches
from colo.pipeline.timetable import Timetable
from colo.planner import Cluster, Pricing
from colo.planner.cost.optimizer import OptimizerNeeds
from colo.planner.graph import Sizes
from colo.planner.layouts import WeightLayout
from colo.planner.plan_file import Decisions
from colo.planner.search.problems import Request

_MOST_MICRO_BATCH_COUNTS = 10  # that the solver tries, each twice the one before


@dataclass(frozen=True, kw_only=True)
class PlanInputs:
    """What a plan is made for, apart from the model's code."""

    setup: Setup
    inventory: Inventory
    batch: Any  # an example of a global batch, or None
    cluster: Cluster
    optimizer_tensors: int  # of state, for each weight
    optimizer: OptimizerNeeds
    whole_weights: bool  # whether the optimizer must see all weights at once, which `auto` then must not split
    blocks: int  # how many the model has
    identity: str | None = None  # of the model and the task, if captures and plans may be remembered under it

    @property
    def trains(self) -> bool:
        """False for an engine that only evaluates."""
        return any(entry.trainable for entry in self.inventory.weights.values())

    @property
    def budget_bytes(self) -> float:
        """What one device may spend on tensors."""
        if self.setup.parallel.memory_gb:
            return 2**30 * self.setup.parallel.memory_gb
        return self.cluster.usable_bytes(self.setup.mesh.size)

    @property
    def exact_frozen(self) -> bool:
        """Whether frozen weights keep all 32 bits. Under a reparameterization such as LoRA they do not."""
        return not self.inventory.derived

    def with_setup(self, **changes: Any) -> PlanInputs:
        """Refuses settings that do not go together, as `Setup` does."""
        return replace(self, setup=replace(self.setup, **changes))

    def pricing(self, sizes: Sizes | None = None) -> Pricing:
        """Without the sizes of a batch, it can price only weights."""
        setup = self.setup
        # On a CPU the host's memory is the device's, so offloading to it frees nothing.
        offloaded = setup.offload is not None and (setup.offload.name == "disk" or self.cluster.device != "cpu")
        return Pricing(
            mesh=setup.stage_mesh,
            cluster=self.cluster,
            sizes=sizes or Sizes({}),
            precision=setup.precision,
            optimizer_tensors=self.optimizer_tensors,
            bucket_bytes=2**20 * setup.parallel.bucket_mb,
            offloaded=offloaded,
            forward_only=not self.trains,
            optimizer=self.optimizer,
            compiled=bool(setup.compile),
            offload_to_disk=setup.offload is not None and setup.offload.name == "disk",
            reduce_in_bf16=setup.parallel.reduce_in_bf16,
        )

    def layouts_under(self, parallel: Parallel) -> dict[str, WeightLayout]:
        """Each weight's layout where the solver does not choose it."""
        mesh = self.setup.stage_mesh
        return {name: parallel.layout(entry, mesh) for name, entry in self.inventory.weights.items()}


def request_for(
    inputs: PlanInputs,
    parallel: Parallel,
    saved: Decisions | None,
    sizes: Sizes,
    timetables: Sequence[Timetable] | None = None,
) -> Request:
    """``parallel`` may differ from the setup's: it is a saved plan's strategy, or one to compare with.

    For `ddp`, `zero` and `fsdp` the solver has no layouts to choose, and only cuts the stages and adds up the prices.
    """
    setup = inputs.setup
    return Request(
        entries=inputs.inventory.weights,
        pricing=inputs.pricing(sizes),
        timetables=timetables or _timetables(inputs, parallel, saved),
        budget_bytes=inputs.budget_bytes,
        time_limit_s=setup.parallel.time_limit_s,
        replicas=not isinstance(parallel, Auto),
        roles=None if saved else parallel.roles(setup.stage_mesh),
        exact_frozen=inputs.exact_frozen,
        cuts=_pinned_cuts(setup, saved),
        recomputed=_pinned_recomputation(setup, parallel, saved),
        keeps_attention=saved.keeps_attention if saved and not setup.recomputes else setup.recompute == "selective",
        layouts=_pinned_layouts(inputs, parallel, saved),
        strategies=saved.strategies if saved else {},
    )


def _pinned_cuts(setup: Setup, saved: Decisions | None) -> Sequence[str] | None:
    if saved:
        return saved.cuts
    if setup.pipeline:
        return setup.pipeline.cuts
    return None


def _pinned_recomputation(setup: Setup, parallel: Parallel, saved: Decisions | None) -> Callable[[str], bool] | None:
    """Whether a block of a given name is recomputed, or None if the solver decides."""
    if setup.recomputes:
        return lambda name: True
    if saved:
        return lambda name: name in saved.recomputed
    if isinstance(parallel, Auto) and setup.recompute != "never":
        return None
    return lambda name: False


def _pinned_layouts(inputs: PlanInputs, parallel: Parallel, saved: Decisions | None) -> dict[str, WeightLayout]:
    """The weight layouts that the solver may not change."""
    if saved:
        return saved.layouts
    if parallel.name == "auto" and inputs.whole_weights:
        return inputs.layouts_under(DDP())
    if isinstance(parallel, Auto):
        return {}
    return inputs.layouts_under(parallel)


def _timetables(inputs: PlanInputs, parallel: Parallel, saved: Decisions | None) -> list[Timetable]:
    """One for each number of micro-batches that the solver may take."""
    setup = inputs.setup
    timetables = []
    for count in _micro_batch_counts(inputs, parallel, saved):
        if setup.pipeline:
            timetables.append(setup.pipeline.timetable(setup.mesh.shape[0], count))
        else:
            timetables.append(Timetable.accumulation(count))
    return timetables


def _micro_batch_counts(inputs: PlanInputs, parallel: Parallel, saved: Decisions | None) -> list[int]:
    """The number that is set. Otherwise the default, and then its doublings, each of which saves more memory."""
    setup = inputs.setup
    rows = batches.batch_size(inputs.batch, setup.batch_dims)
    if setup.micro_batches:
        return [setup.micro_batches]
    if saved:
        return [saved.micro_batches]

    fewest = 1
    if setup.pipeline:
        data_ranks = setup.stage_mesh.size
        for role, ranks in zip(setup.parallel.roles(setup.stage_mesh) or (), setup.stage_mesh.shape, strict=False):
            if role in ("tensor", "context"):
                data_ranks //= ranks
        fewest = setup.pipeline.default_micro_batches(setup.mesh.shape[0], rows // data_ranks)
        if fewest % setup.mesh.shape[0]:
            return [fewest]  # an interleaved schedule may not accept its doublings
    if not isinstance(parallel, Auto) and not setup.parallel.memory_gb:
        return [fewest]  # there is no budget to meet

    counts = [fewest]
    while 2 * counts[-1] <= rows and len(counts) < _MOST_MICRO_BATCH_COUNTS:
        counts.append(2 * counts[-1])
    return counts
