"""Where colo keeps what it can make again."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """``$COLO_CACHE_DIR``, or ``colo`` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "colo"
    return Path(os.environ.get("COLO_CACHE_DIR") or default).expanduser()
