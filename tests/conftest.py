"""Keeps the tests off the network and out of the user's caches and accounts."""

import os
import shutil
import tempfile

from colo.launch.forking import freeze_until_exit

# Set on import, not in a fixture: libraries read these as they load, and rank servers start before any fixture runs.
_HOME = tempfile.mkdtemp(prefix="colo-tests-")
for _name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[_name]
os.environ.update(
    COLO_CACHE_DIR=f"{_HOME}/colo",
    XDG_CACHE_HOME=_HOME,
    HF_HOME=f"{_HOME}/huggingface",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_CACHE_DIR=f"{_HOME}/wandb",
    WANDB_CONFIG_DIR=f"{_HOME}/wandb",
    WANDB_DATA_DIR=f"{_HOME}/wandb",
)


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


def pytest_collection_finish():
    # Otherwise each full collection walks all that torch and transformers made on import.
    freeze_until_exit()
