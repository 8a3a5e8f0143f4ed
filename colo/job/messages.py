"""How the trainer describes a run to its user: the layout by name, and what to do after a divergence."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from colo.engine.setup import Setup
from colo.job.job import Job
from colo.optim import SGD, AdamW, Muon


def divergence_message(job: Job, what: str, rate: Any, saved: str, latest: Path | None, earlier: Path | None) -> str:
    """The error of a run that has met a non-finite number.

    `what` and `saved` are sentences on the bad step and on the save that followed. `rate` is the base learning rate,
    if the optimizer has one. `latest` is the newest checkpoint now, and `earlier` the newest before that save.
    """
    # A user's own optimizer may call its rate something else, or take it from its defaults.
    has_lr_key = isinstance(job.optim, AdamW | SGD | Muon) or "lr" in (job.config.get("optim") or {})
    if has_lr_key:
        rate_name = key = "optim.lr"
    else:
        rate_name = "the learning rate"
        key = "optim"
    if rate is not None:
        rate_name += f" (now {float(rate):g})"

    sentences = [
        f"Training stopped at a non-finite number. {what}",
        f"Lower {rate_name}, set lr_schedule.warmup_steps or train.clip_norm, or look for bad rows in the data.",
    ]
    if saved:
        sentences.append(saved)
    if latest:
        sentences.append(f"To go on from {latest} at a lower rate, add 'checkpoint.allow_changes=[{key}]'.")
    if earlier and earlier != latest:
        sentences.append(f"If the loss had already risen, use resume={earlier} in another hydra.run.dir.")
    return " ".join(sentences)


def layout_names(setup: Setup) -> dict[str, str]:
    """The components by the names that the command line has for them."""
    return {
        "mesh": str(setup.mesh),
        "parallel": _name_of(setup.parallel),
        "precision": _name_of(setup.precision),
        "pipeline": _name_of(setup.pipeline),
        "reparam": _name_of(setup.reparam),
        "offload": _name_of(setup.offload),
    }


def _name_of(component: Any) -> str:
    """A user's own component need not have a `name`. It then goes by its class: WeightNorm is weight_norm."""
    if component is None:
        return "none"
    if hasattr(component, "name"):
        return component.name
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", type(component).__name__).lower()
