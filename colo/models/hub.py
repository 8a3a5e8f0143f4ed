"""Fetching a model's or an adapter's files from the hub, into the hub's own cache."""

import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from textwrap import shorten

from colo.errors import ColoError

logger = logging.getLogger(__name__)

# First the config and the tokenizer are downloaded, and later the weights in the first form found.
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.spm", "*.codes", "*.tiktoken"]
MODEL_WEIGHTS = (["model.safetensors", "model-*.safetensors", "model.safetensors-*"], ["pytorch_model*.bin"])


def download(name: str, patterns: list[str], revision: str | None, progress: bool = False) -> Path:
    """Fetches the top-level files that fit `patterns`, and returns their folder."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if progress else disable_progress_bars():
            folder = snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise ColoError(
            f"model.name={name} is no folder in {Path.cwd()}, and cannot be fetched from the hub "
            f"({shorten(str(error), 200)}). Check the name and the network; for a gated model, "
            "run `hf auth login`."
        ) from None
    return Path(folder)


def download_weights(name: str, snapshot: Path, forms: Sequence[list[str]]) -> bool:
    """Adds the weights to a snapshot's folder, in the first of these forms that the hub has. False if it has none."""
    is_cached = any(has_any(snapshot, patterns) for patterns in forms)
    if not is_cached:
        logger.info("Downloading the weights of %s.", name)
    for patterns in forms:
        # A snapshot's folder is named after its commit, so the weights are those of the config already read.
        download(name, patterns, snapshot.name, progress=not is_cached and sys.stderr.isatty())
        if has_any(snapshot, patterns):
            return True
    return False


def has_any(folder: Path, patterns: list[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)
