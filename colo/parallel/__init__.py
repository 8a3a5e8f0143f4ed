"""Strategies that spread a model over a mesh, and the code that holds its weights while it trains.

Start with `strategies` for what a user chooses between, and then `managed`, which runs every strategy but `fsdp`.
`weights` has its parts: fetching, prefetching and the reduction of gradients. `lowering` turns a plan's graph into code
for this rank. `blocks` and `recomputation` change how a block of an eager model runs. `updates` serves the
optimizers that need whole matrices.
"""

from colo.parallel.strategies import DDP, FSDP, Auto, ContextParallel, ExpertParallel, Manual, TensorParallel, Zero
from colo.parallel.weights.offload import DiskOffload, HostOffload

__all__ = [
    "DDP",
    "FSDP",
    "Auto",
    "ContextParallel",
    "DiskOffload",
    "ExpertParallel",
    "HostOffload",
    "Manual",
    "TensorParallel",
    "Zero",
]
