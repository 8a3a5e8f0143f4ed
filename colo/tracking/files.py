"""The JSON files of a run folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


def write_text(path: Path, text: str) -> None:
    """Atomic, since other programs read these files while the run goes on."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8", errors="replace")
    partial.replace(path)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or unreadable, as it may be for a run that failed."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl, without a line that a kill cut short."""
    path = run_dir / "metrics.jsonl"
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue
    return rows


class MetricsFile:
    """metrics.jsonl: one line per step, starting with the history that a resumed run inherits."""

    def __init__(self, run_dir: Path, history: list[dict[str, Any]]) -> None:
        self.rows = history
        self._path = run_dir / "metrics.jsonl"
        self._rewrite()

    def add(self, row: dict[str, Any]) -> None:
        if self.rows and self.rows[-1]["step"] == row["step"]:
            self.rows[-1] |= row
            self._rewrite()
            return
        self.rows.append(row)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def _rewrite(self) -> None:
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in self.rows))
