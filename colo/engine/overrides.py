"""A layout as the command line's overrides."""

from __future__ import annotations

from colo.engine.setup import Setup
from colo.parallel import Manual
from colo.pipeline import Interleaved


def overrides_of(setup: Setup, micro_batches: int) -> str:
    """The planner finds the rest again by itself, such as which blocks to recompute."""
    words = [f"mesh={setup.mesh}", f"parallel={setup.parallel.name}"]
    if isinstance(setup.parallel, Manual):
        words.append(f"parallel.axes=[{','.join(setup.parallel.axes)}]")
    if setup.pipeline:
        words.append(f"pipeline={setup.pipeline.name}")
    if isinstance(setup.pipeline, Interleaved) and setup.pipeline.stages_per_rank != Interleaved().stages_per_rank:
        words.append(f"pipeline.stages_per_rank={setup.pipeline.stages_per_rank}")
    words.append(f"train.micro_batches={micro_batches}")
    if setup.recompute:
        words.append(f"train.recompute={str(setup.recompute).lower()}")
    if setup.offload:
        words.append(f"offload={setup.offload.name}")
    return " ".join(words)
