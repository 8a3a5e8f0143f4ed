"""`mesh=auto`: choose the mesh, the pipeline, the micro-batches and, as a last resort, offload.

`meshes` prices a sketch of each mesh. The best few are then planned in full, just as if the user had typed them, so a
plan's command gives that very plan again.
"""

from __future__ import annotations

from torch import nn

from colo.comm.mesh import AutoMesh, Mesh
from colo.engine import meshes
from colo.engine.graphs import Graphs
from colo.engine.meshes import Candidate
from colo.engine.plan_builder import PlanBuilder
from colo.engine.plan_requests import PlanInputs
from colo.errors import ColoError
from colo.parallel import Auto, DiskOffload, HostOffload
from colo.planner import Plan
from colo.planner.explain import size_text, time_text
from colo.planner.graph import CaptureError
from colo.planner.plan_data import Rival

_FINALISTS = 3
_CONTENDER = 1.06  # the full plan may beat its sketch by about so much more than another's does
_RUNNERS_UP = 5
_WORTH_ADVICE = 1.2


def choose(model: nn.Module, inputs: PlanInputs, graphs: Graphs, predict: bool) -> Plan:
    setup = inputs.setup
    assert isinstance(setup.mesh, AutoMesh)
    if setup.parallel.plan:
        raise ColoError(
            "parallel.plan was made for one mesh, so it cannot go with mesh=auto. Use the overrides in its `command`."
        )
    on_one_axis = {"mesh": Mesh(setup.mesh.shape), "devices": None}
    try:
        found = _ranked(inputs, graphs) if inputs.batch is not None else None
    except CaptureError:
        found = None
    if found is None:  # the builder says why, and falls back if it can
        return PlanBuilder(model, inputs.with_setup(**on_one_axis), graphs).build(predict)

    note = None
    if not found:
        found, note = _with_offload(inputs, graphs)
    builders = {}
    for candidate in found[:_FINALISTS]:
        if candidate.step_s <= _CONTENDER * found[0].step_s:
            builder = PlanBuilder(model, candidate.inputs, graphs)
            builders[builder.build(predict=False, prices=True)] = builder
    plan = min(builders, key=lambda each: each.estimate.step_s if each.estimate else 0.0)
    if predict:
        plan.alternatives = builders[plan].alternatives()

    rivals = [
        Rival(each.command, each.estimate.step_s, each.estimate.memory_bytes) for each in builders if each.estimate
    ]
    rivals += [candidate.as_rival() for candidate in found[len(builders) :]]
    others = [rival for rival in rivals if rival.overrides != plan.command]
    plan.runners_up = sorted(others, key=lambda rival: rival.step_s)[:_RUNNERS_UP]
    plan.note = " ".join(filter(None, [note, plan.note])) or None
    return plan


def advice_on(plan: Plan, inputs: PlanInputs, graphs: Graphs) -> str | None:
    """A line on another mesh for the same devices, if one is a fifth faster than the one that was given."""
    setup = inputs.setup
    if not plan.program or not plan.estimate or plan.mesh.size == 1 or setup.parallel.plan:
        return None
    faster = meshes.candidates(_left_open(inputs), graphs, plan.estimate.step_s / _WORTH_ADVICE)
    best = min(faster, key=lambda candidate: candidate.step_s, default=None)
    if best is None:
        return None
    gain = plan.estimate.step_s / best.step_s - 1
    return (
        f"{best.as_rival().overrides} is predicted to be {gain:.0%} faster, at {time_text(best.step_s)} a step. "
        "mesh=auto finds such layouts."
    )


def devices_that_would_fit(inputs: PlanInputs, graphs: Graphs) -> str:
    """A sentence for a refusal."""
    inputs = _left_open(inputs)
    devices = meshes.fewest_devices(inputs, graphs)
    if devices is None:
        return f"Nor would up to {meshes.MOST_DEVICES:,} devices do."
    return f"It would fit with mesh=auto devices={devices}."


def _left_open(inputs: PlanInputs) -> PlanInputs:
    """With the mesh to be chosen. The pipeline, the roles and the micro-batches belonged to the old one."""
    setup = inputs.setup
    if isinstance(setup.mesh, AutoMesh):
        return inputs
    parallel = setup.parallel
    if isinstance(parallel, Auto):
        parallel = Auto(memory_gb=parallel.memory_gb, reduce_in_bf16=parallel.reduce_in_bf16)
    recompute = setup.recompute if isinstance(setup.parallel, Auto) else setup.recomputes
    mesh = AutoMesh((setup.mesh.size,))
    return inputs.with_setup(mesh=mesh, pipeline=None, parallel=parallel, micro_batches=None, recompute=recompute)


def _ranked(inputs: PlanInputs, graphs: Graphs) -> list[Candidate]:
    return sorted(meshes.candidates(inputs, graphs), key=lambda candidate: candidate.step_s)


def _with_offload(inputs: PlanInputs, graphs: Graphs) -> tuple[list[Candidate], str]:
    """For a model that fits in no other way. Refuses one that does not fit in this way either."""
    setup = inputs.setup
    assert isinstance(setup.mesh, AutoMesh)
    room = f"{setup.mesh.size} devices with {size_text(inputs.budget_bytes)} each"
    more = devices_that_would_fit(inputs, graphs)
    if not setup.offload and "offload" not in setup.mesh.ruled_out and setup.parallel.name != "fsdp":
        offload = DiskOffload() if inputs.cluster.device == "cpu" else HostOffload()
        if found := _ranked(inputs.with_setup(offload=offload), graphs):
            return found, f"On {room}, only offload={offload.name} makes it fit, which is slow. {more}"
    raise ColoError(
        f"No layout of parallel={setup.parallel.name} fits on {room}. {more} "
        "Or use shorter rows, precision=bf16 or reparam=lora, or leave more settings to the planner."
    )
