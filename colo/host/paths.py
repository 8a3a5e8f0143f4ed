"""Where colo keeps what it can make again."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """``$COLO_CACHE_DIR``, or ``colo`` in the user's cache folder."""
    chosen = os.environ.get("COLO_CACHE_DIR")
    if chosen:
        return Path(chosen).expanduser()
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(user_cache, "colo").expanduser()
