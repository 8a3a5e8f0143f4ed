"""Checkpoints on disk: their names, their manifest, the check for damage, and pruning.

A checkpoint is written as `step-N.partial` and renamed once every rank's files and the manifest are on disk, so a
folder named `step-N` was whole at some time. The manifest's sizes and checksums tell whether it still is.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colo.errors import ColoError

# Format 2 may leave out frozen weights, or hold an average of the weights. A checkpoint with neither is still format 1.
FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
BEST = "best"  # beside the `step-N` folders, under `checkpoint.best`
_NAME = re.compile(r"step-(\d+)")


class Damaged(Exception):
    """A checkpoint's file is missing or is not as it was written. The message names the file."""


@dataclass(frozen=True)
class Checkpoint:
    """A `step-N` folder, and the content of its checkpoint.json."""

    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> Checkpoint:
        """Reads the manifest and checks that every file has its size, which is quick for any model."""
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            version = int(manifest["format_version"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{path / MANIFEST} cannot be read ({error})") from None
        if version > FORMAT_VERSION:
            raise ColoError(
                f"{path} has format_version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade colo."
            )
        if manifest.pop("crc32", None) != _manifest_checksum(manifest):
            raise Damaged(f"{path / MANIFEST} does not match its checksum")
        for name, entry in manifest["files"].items():
            file = path / name
            if not file.is_file():
                raise Damaged(f"{file} is missing")
            size = file.stat().st_size
            if size != entry["bytes"]:
                raise Damaged(f"{file} has {size} bytes in place of {entry['bytes']}")
        return cls(path, manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def run_dir(self) -> Path:
        return self.path.parent.parent

    def damage(self, rank: int = 0, ranks: int = 1) -> str | None:
        """Reads this rank's share of the files, and names the first that has changed."""
        for name, entry in sorted(self.manifest["files"].items())[rank::ranks]:
            try:
                if describe_files(self.path, [name])[name] != entry:
                    return f"{self.path / name} does not match its checksum"
            except OSError as error:
                return f"{self.path / name} cannot be read ({error.strerror})"
        return None


def checkpoint_path(root: Path, step: int) -> Path:
    return root / f"step-{step:06d}"


def partial_path(path: Path) -> Path:
    """Where a folder is written until it is whole."""
    return path.with_name(f"{path.name}.partial")


def list_checkpoints(root: Path) -> list[tuple[int, Path]]:
    """The steps and folders under `root`, newest first."""
    found = []
    for path in root.glob("step-*"):
        if match := _NAME.fullmatch(path.name):
            found.append((int(match[1]), path))
    return sorted(found, reverse=True)


def describe_files(folder: Path, names: Iterable[str]) -> dict[str, dict[str, int]]:
    """The manifest's entry for each of these files: its size and its CRC-32."""
    files = {}
    for name in names:
        size = checksum = 0
        with (folder / name).open("rb") as file:
            while block := file.read(2**20):
                size += len(block)
                checksum = zlib.crc32(block, checksum)
        files[name] = {"bytes": size, "crc32": checksum}
    return files


def commit(path: Path, content: dict[str, Any], files: dict[str, dict[str, int]]) -> None:
    """Turns the partial folder of `path` into a checkpoint, whose manifest holds `content` and lists `files`."""
    partial = partial_path(path)
    for name in files:
        if not (partial / name).exists():
            raise ColoError(
                f"Another rank wrote {partial / name}, but rank 0 cannot see it. "
                "Put hydra.run.dir on a file system that all hosts share."
            )
    # Through JSON and back first, so that the checksum is that of what a reader will see.
    manifest = json.loads(json.dumps({"format_version": 1, **content, "files": files}, default=str))
    (partial / MANIFEST).write_text(json.dumps({**manifest, "crc32": _manifest_checksum(manifest)}, indent=1))
    sync(partial / MANIFEST)
    publish(partial, path)


def publish(partial: Path, path: Path) -> None:
    """Renames a finished folder into place, so that `path` is never seen half written."""
    sync(partial)
    old = _set_aside(path) if path.exists() else None
    partial.rename(path)
    sync(path.parent)
    if old is not None:
        shutil.rmtree(old, ignore_errors=True)


def prune(root: Path, saved_step: int, keep: int | None) -> None:
    """Keeps the newest `keep` checkpoints up to `saved_step`, or all of them for None, and removes the others."""
    kept = 0
    for step, path in list_checkpoints(root):
        # A run resumes from its newest whole checkpoint, so any that is ahead of the run was damaged.
        is_ahead = step > saved_step
        if is_ahead or kept == keep:
            shutil.rmtree(_set_aside(path), ignore_errors=True)
        else:
            kept += 1


def remove_leftovers(root: Path) -> None:
    """Removes what a run that was killed while it saved or pruned has left behind."""
    for path in [*root.glob("step-*.partial"), *root.glob("step-*.removed")]:
        shutil.rmtree(path, ignore_errors=True)


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _set_aside(path: Path) -> Path:
    """Renames a folder before its removal, so that a kill cannot leave half of it under a checkpoint's name."""
    aside = path.with_name(f"{path.name}.removed")
    shutil.rmtree(aside, ignore_errors=True)
    return path.rename(aside)


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
