"""One run: what it is made of, and the loop that trains it.

Start with `job`, which holds a run's components, and then read `trainer`, the loop. It works on a `run`, and leaves
the rest to `evaluation`, `best`, `samples`, `divergence`, `records`, `profiling`, `stopping` and `ending`. `check` is
`mode=check`.
"""

from colo.job.job import Job, Ready, get_ready, show_data, show_plan
from colo.job.settings import TrainSettings

__all__ = ["Job", "Ready", "TrainSettings", "get_ready", "show_data", "show_plan"]
