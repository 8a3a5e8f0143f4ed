"""A sweep's bookkeeping: a job's failure is shown and noted but ends nothing, and a table closes the sweep."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import shlex
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from colo.errors import ColoError
from colo.launch.processes import Crashed
from colo.tracking import SweepRun, write_sweep_report
from colo.tracking.files import read_json

# The first of these that a job has is what it returns to the sweeper.
_OBJECTIVES = ("val_loss", "loss", "predicted_step_s")
_FIGURES = ("val_loss", "val_accuracy", "loss", "step_s", "peak_memory_mib", "predicted_step_s", "predicted_memory_mib")


@dataclass
class Outcome:
    number: int
    name: str
    folder: str
    status: str = "finished"  # or skipped, failed, interrupted
    error: str | None = None
    figures: dict[str, float] = field(default_factory=dict)

    def take(self, summary: dict[str, Any]) -> None:
        self.figures = {name: summary[name] for name in _FIGURES if summary.get(name) is not None}

    @property
    def objective(self) -> float:
        """Infinite for a failed job: a search then steers away from it, where an exception would end the search."""
        return next((self.figures[name] for name in _OBJECTIVES if name in self.figures), math.inf)


@dataclass(frozen=True)
class Sweep:
    folder: Path
    started: str  # tells this pass over the folder from a rerun

    @property
    def group(self) -> str:
        """The W&B group. It follows from the folder's whole path, so a rerun joins it and no other sweep does."""
        return f"{self.folder.name[:100]}-{hashlib.sha256(bytes(self.folder.resolve())).hexdigest()[:4]}"

    @contextlib.contextmanager
    def job(self, number: int, name: str, folder: Path) -> Iterator[Outcome]:
        outcome = Outcome(number, name, str(folder))
        print(f"\n== Job {number}: {name}", flush=True)
        (folder / "error.txt").unlink(missing_ok=True)
        try:
            yield outcome
        except Exception as error:
            known = isinstance(error, ColoError | Crashed)
            outcome.status = "failed"
            outcome.error = str(error) if known else f"{error!r}\n\n{traceback.format_exc().rstrip()}"
            print(f"Error in job {number}: {outcome.error}", file=sys.stderr, flush=True)
            with contextlib.suppress(OSError):
                (folder / "error.txt").write_text(f"{outcome.error}\n")
        except BaseException:
            outcome.status = "interrupted"
            raise
        finally:
            if outcome.status == "skipped":
                print(f"Skipped: it has already finished in {folder}", flush=True)
            # In files, because a launcher plugin may run the jobs in other processes or on other hosts.
            (self.folder / f".job-{self.started}-{number}.json").write_text(json.dumps(asdict(outcome)))

    def close(self) -> bool:
        """Prints the table and writes the report. Returns whether every job succeeded."""
        outcomes = []
        for path in self.folder.glob(f".job-{self.started}-*.json"):
            outcomes.append(Outcome(**json.loads(path.read_text())))
            path.unlink()
        if not outcomes:
            return False
        outcomes.sort(key=lambda outcome: (outcome.objective, outcome.number))
        counts = Counter(outcome.status for outcome in outcomes)
        print(f"\n{_table(outcomes)}\n\n{', '.join(f'{count} {status}' for status, count in counts.items())}.")
        runs = [
            SweepRun(each.name, Path(each.folder), "finished" if each.status == "skipped" else each.status, each.error)
            for each in outcomes
        ]
        print(f"Report: {write_sweep_report(self.folder, runs)}", flush=True)
        if counts["failed"] or counts["interrupted"]:
            same_folder = shlex.quote(f"hydra.sweep.dir={self.folder}")
            print(f"To go on without redoing what has finished, repeat the command with {same_folder}")
            return False
        return True


def finished_summary(run_dir: Path) -> dict[str, Any] | None:
    summary = read_json(run_dir / "summary.json")
    return summary if summary.get("status") == "finished" else None


def _table(outcomes: list[Outcome]) -> str:
    figures = [name for name in _FIGURES if any(name in outcome.figures for outcome in outcomes)]
    rows = [["job", "overrides", "status", *figures, ""]]
    for each in outcomes:
        numbers = [f"{each.figures[name]:.5g}" if name in each.figures else "-" for name in figures]
        cause = (each.error or "").partition("\n")[0].partition(". ")[0]
        rows.append([str(each.number), each.name, each.status, *numbers, cause])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
