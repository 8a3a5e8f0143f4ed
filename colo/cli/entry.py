"""The program's entry point. It imports the rest of colo late, so that Ctrl-C during the imports exits quietly."""

from __future__ import annotations

import os
import signal
import sys
from typing import NoReturn

from colo.launch.forking import lasting_imports


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its code."""
    # As `python -m` does, so that model._target_ can name a file in the current folder. Last, so that it hides nothing.
    sys.path.append(os.getcwd())
    try:
        # With the garbage collector off, which takes a third off the time.
        with lasting_imports():
            from colo.cli.command import run
        exit_code = run(sys.argv[1:])
    except KeyboardInterrupt:
        exit_code = 128 + signal.SIGINT
    sys.exit(exit_code)
