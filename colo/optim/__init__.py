"""What the `optim` and `lr_schedule` sections of a config build.

Start at `optimizers.py`, whose factories make torch's optimizers. `schedules.py` has the learning-rate schedules, each
a pure function of the step.
"""

from colo.optim.optimizers import SGD, AdamW
from colo.optim.schedules import Constant, Cosine, Linear, Schedule

__all__ = ["SGD", "AdamW", "Constant", "Cosine", "Linear", "Schedule"]
