"""The JSON files of a run folder, and what happens when the disk has no room for them."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from colo.errors import ColoError

FORMAT_VERSION = 1
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LONGEST_ERROR = 1000  # in characters, so that the summary still fits in one block of the disk


class CannotWrite(ColoError):
    """A file of the run could not be written, most often because the disk is full."""

    @classmethod
    def because(cls, error: OSError, path: object) -> CannotWrite:
        return cls(
            f"{path} could not be written: {error.strerror}. "
            "Free some space or fix the folder, then run again in the same folder."
        )


@contextmanager
def explaining_a_full_disk(run_dir: Path) -> Iterator[None]:
    """Turn a full disk anywhere in the block into a message. Other errors may be bugs, and keep their traceback."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise CannotWrite.because(error, error.filename or f"A file of the run in {run_dir}") from None


def write_text(path: Path, text: str) -> None:
    """Replace the file in one move, since other programs read these files while the run goes on."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise CannotWrite.because(error, path) from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content`, with the `format_version` added."""
    write_text(path, _json_text(content))


def write_summary(run_dir: Path, summary: dict[str, Any]) -> None:
    """Write summary.json even on a full disk, where a status of `running` would otherwise stand for good.

    A new file needs a new block, but the old file owns one already. So the last resort is to overwrite it in place.
    """
    path = run_dir / "summary.json"
    try:
        write_json(path, summary)
    except CannotWrite as refusal:
        short = dict(summary)
        short.pop("sample", None)
        if "error" in short:
            short["error"] = short["error"][:_LONGEST_ERROR]
        try:
            with path.open("r+", encoding="utf-8") as file:
                file.write(_json_text(short))
                file.truncate()
        except OSError:
            raise refusal from None


def _json_text(content: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n"


def read_json(path: Path) -> dict[str, Any]:
    """The file's content. It is empty if the file is missing or unreadable, as it may be for a run that failed."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl."""
    return _read_lines(run_dir / "metrics.jsonl")


def read_samples(run_dir: Path) -> list[dict[str, Any]]:
    """The rows of samples.jsonl, each with a `step`, a `prompt` and a `completion`."""
    return _read_lines(run_dir / "samples.jsonl")


def _read_lines(path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON Lines file, without a line that a kill cut short."""
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


class MetricsFile:
    """metrics.jsonl: one line per step, starting with the history that a resumed run inherits."""

    def __init__(self, run_dir: Path, history: list[dict[str, Any]]) -> None:
        self.rows = history
        self._path = run_dir / "metrics.jsonl"
        self._rewrite()

    def has_step(self, step: int) -> bool:
        """Whether the last row is this step's."""
        return bool(self.rows) and self.rows[-1]["step"] == step

    def add(self, row: dict[str, Any]) -> None:
        """Append a row, or add its figures to the last row if that is of the same step."""
        if self.has_step(row["step"]):
            self.rows[-1] |= row
            self._rewrite()
        else:
            self.rows.append(row)
            _append(self._path, _as_lines([row]))

    def _rewrite(self) -> None:
        write_text(self._path, _as_lines(self.rows))


class SamplesFile:
    """samples.jsonl: one line for each prompt at each evaluation. A run without samples has no such file."""

    def __init__(self, run_dir: Path, history: list[dict[str, Any]]) -> None:
        self.rows = history
        self._path = run_dir / "samples.jsonl"
        if history:
            write_text(self._path, _as_lines(history))
        else:
            self._path.unlink(missing_ok=True)  # an earlier run's

    def add(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        """Append a step's prompts and completions. They replace those of an earlier evaluation at the same step."""
        new = [{"step": step, "prompt": prompt, "completion": completion} for prompt, completion in samples]
        if self.rows and self.rows[-1]["step"] == step:
            self.rows = [row for row in self.rows if row["step"] != step] + new
            write_text(self._path, _as_lines(self.rows))
        else:
            self.rows += new
            _append(self._path, _as_lines(new))


def _as_lines(rows: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def _append(path: Path, lines: str) -> None:
    size_before = None
    try:
        with path.open("a", encoding="utf-8") as file:
            size_before = file.tell()
            file.write(lines)
    except OSError as error:
        if size_before is not None:
            with suppress(OSError):
                os.truncate(path, size_before)  # other readers would trip over half a line
        raise CannotWrite.because(error, path) from None
