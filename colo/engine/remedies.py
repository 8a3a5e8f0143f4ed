"""What to do about a model whose batch must not be cut: keep it whole if the layout was colo's choice, or else warn."""

from __future__ import annotations

import logging

from colo.engine.programs import Programs
from colo.engine.rehearsal import Findings
from colo.engine.setup import Setup
from colo.parallel import Auto
from colo.planner.plan import Plan

logger = logging.getLogger(__name__)

_STATE_BYTES = 16  # for each element of a weight: itself, its gradient and Adam's two moments


def remedy(findings: Findings, rows: int, setup: Setup, plan: Plan, programs: Programs | None) -> str | None:
    """Collective. Changes the plan where that mends the run, and otherwise returns the warning."""
    was_chosen = isinstance(setup.parallel, Auto) and not setup.pipeline and setup.micro_batches in (None, 1)
    if not was_chosen:
        cure = "Use parallel=auto with pipeline=none and train.micro_batches=1, which keeps the batch whole."
    elif programs and programs.keep_batch_whole():
        _note(plan, f"{findings.figures()}, so the batch stays whole.")
        return None
    elif not programs and _fits_on_each_rank(findings, rows, plan):
        plan.whole_batch, plan.micro_batches = True, 1
        _note(plan, f"{findings.figures()}, so every rank computes the whole batch. parallel=ddp splits it anyway.")
        return None
    else:
        cure = "The whole batch does not fit at once. Use a smaller one, or raise parallel.memory_gb."
    return (
        f"This run differs from one device, because it cuts each batch into pieces and the model's result depends on "
        f"the cut. {findings.figures()}. {cure} If the loss is only a mean with other weights, such as class weights "
        "or another ignored index, pass targets=<a function that gives each row's weight> to prepare instead."
    )


def _fits_on_each_rank(findings: Findings, rows: int, plan: Plan) -> bool:
    """Whether one rank could hold its state and the activations of all rows, by a generous bound."""
    state_bytes = _STATE_BYTES * sum(entry.numel for entry in plan.entries.values())
    if plan.parallel != "ddp":
        state_bytes //= plan.mesh.size
    return state_bytes + rows * findings.bytes_a_row <= (plan.budget_bytes or 0)


def _note(plan: Plan, text: str) -> None:
    logger.warning("%s", text)
    plan.note = f"{plan.note} {text}" if plan.note else text
