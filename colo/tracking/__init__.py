"""What a run tells its user: the run folder's files, the terminal, Weights & Biases and the reports.

Start at `tracker.py`, which hands each row of metrics to `files.py`, `progress.py` and `wandb_run.py`. The trainer
gets a row's figures from `meter.py` and `memory.py`. `report.py` writes a run's page, out of `page.py` and `charts.py`.
For a sweep, `ranking.py` orders the jobs, and `sweep_report.py` and `results_csv.py` write them down.
"""

from colo.tracking.sweep_report import SweepRun, write_sweep_report
from colo.tracking.wandb_run import WandB

__all__ = ["SweepRun", "WandB", "write_sweep_report"]
