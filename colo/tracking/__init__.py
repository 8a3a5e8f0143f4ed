"""What a run tells its user: the run folder's files, the terminal, Weights & Biases and the reports.

Start at `tracker.py`, which hands each row of metrics to `files.py`, `progress.py` and `wandb_run.py`. The trainer
gets a row's figures from `meter.py` and `memory.py`. `report.py` writes the pages, out of `page.py` and `charts.py`.
"""

from colo.tracking.report import SweepRun, write_sweep_report
from colo.tracking.wandb_run import WandB

__all__ = ["SweepRun", "WandB", "write_sweep_report"]
