"""Checkpoints that resume on any layout, and the export of a trained model.

Start with `checkpointer`, which saves and restores a run. It asks `division` which part each rank writes, `shards` to
write it in PyTorch's DCP format, and `folder` to make the result appear whole or not at all. `left_out` spares it the
frozen weights. `resume` and `branching` decide which checkpoints a run may continue from, and `rescue` keeps the good
steps of one that diverged. `export` writes the finished model for other programs.
"""

from colo.checkpoint.checkpointer import CheckpointSettings
from colo.checkpoint.export import ExportSettings
from colo.checkpoint.resume import differing_keys

__all__ = ["CheckpointSettings", "ExportSettings", "differing_keys"]
