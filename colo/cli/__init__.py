"""`python train.py` and `colo-train`."""

from __future__ import annotations

import os
import signal
import sys
from typing import NoReturn

from colo.launch.forking import lasting_imports

__all__ = ["main"]


def main() -> NoReturn:
    # As `python -m` does, so that model._target_ can name a file in the current folder. Last, so that it hides nothing.
    sys.path.append(os.getcwd())
    try:
        # Imported here, where Ctrl-C is caught, and with the collector off, which takes a third off the time.
        with lasting_imports():
            from colo.cli.command import run
        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    sys.exit(code)
