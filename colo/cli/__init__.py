"""The command line: `python train.py` and `colo-train`. This is the only package that knows of Hydra.

Start at `command.py`, which goes from the arguments to a launched job. `config/` turns overrides into a `Job`, and
`sweep.py` keeps track of the jobs of a `--multirun`.
"""

from colo.cli.entry import main

__all__ = ["main"]
