"""What a run tells its user: the run folder's files, the terminal, Weights & Biases and the reports."""

from colo.tracking.report import SweepRun, write_sweep_report
from colo.tracking.wandb_run import WandB

__all__ = ["SweepRun", "WandB", "write_sweep_report"]
