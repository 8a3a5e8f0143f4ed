"""Checkpoints that resume on any layout, and the export of a trained model."""

from colo.checkpoint.checkpointer import CheckpointSettings
from colo.checkpoint.export import ExportSettings
from colo.checkpoint.resume import differing_keys

__all__ = ["CheckpointSettings", "ExportSettings", "differing_keys"]
