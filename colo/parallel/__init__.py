"""Strategies that spread a model over a mesh, and places for its state to rest."""

from colo.parallel.strategies import DDP, FSDP, Auto, TensorParallel, Zero
from colo.parallel.weights.offload import DiskOffload, HostOffload

__all__ = ["DDP", "FSDP", "Auto", "DiskOffload", "HostOffload", "TensorParallel", "Zero"]
