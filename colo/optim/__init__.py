"""What the `optim` and `lr_schedule` sections of a config build.

Start at `optimizers.py`, whose factories make torch's optimizers, with the parameter groups of `groups.py`. `muon.py`
has Muon, and `stock.py` makes a factory of any optimizer class. `schedules.py` has the learning-rate schedules, each a
pure function of the step.
"""

from colo.optim.muon import Muon
from colo.optim.optimizers import SGD, AdamW
from colo.optim.schedules import WSD, Constant, Cosine, Linear, Schedule

__all__ = ["SGD", "WSD", "AdamW", "Constant", "Cosine", "Linear", "Muon", "Schedule"]
