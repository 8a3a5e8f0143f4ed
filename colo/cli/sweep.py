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
# The table's columns, in order. One that no job has is left out.
_METRICS = ("val_loss", "val_accuracy", "loss", "step_s", "peak_memory_mib", "predicted_step_s", "predicted_memory_mib")


@dataclass
class JobOutcome:
    """How one job of a sweep ended: a row of the closing table."""

    number: int
    name: str
    folder: str
    status: str = "finished"  # or skipped, failed, interrupted
    error: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    def record(self, summary: dict[str, Any]) -> None:
        """Keep the table's metrics from a run's summary, or from its plan."""
        for name in _METRICS:
            if summary.get(name) is not None:
                self.metrics[name] = summary[name]

    @property
    def objective(self) -> float:
        """The value that a sweeper minimises.

        It is infinite for a failed job. A search then steers away from it, where an exception would end the search.
        """
        for name in _OBJECTIVES:
            if name in self.metrics:
                return self.metrics[name]
        return math.inf


@dataclass(frozen=True)
class Sweep:
    """One pass over a sweep's folder.

    Each job leaves its outcome there in a file, because a launcher plugin may run it in another process or on another
    host. `close` collects the files.
    """

    folder: Path
    command_id: str  # tells this pass's files from those of another over the same folder

    @property
    def group(self) -> str:
        """The W&B group. It follows from the folder's whole path, so a rerun joins it and no other sweep does."""
        path_hash = hashlib.sha256(bytes(self.folder.resolve())).hexdigest()
        return f"{self.folder.name[:100]}-{path_hash[:4]}"

    @contextlib.contextmanager
    def job(self, number: int, name: str, folder: Path) -> Iterator[JobOutcome]:
        """Surrounds one job. An error in it is reported and swallowed, while a stop signal passes through."""
        outcome = JobOutcome(number, name, str(folder))
        print(f"\n== Job {number}: {name}", flush=True)
        (folder / "error.txt").unlink(missing_ok=True)
        try:
            yield outcome
        except Exception as error:
            outcome.status = "failed"
            if isinstance(error, ColoError | Crashed):
                outcome.error = str(error)
            else:
                outcome.error = f"{error!r}\n\n{traceback.format_exc().rstrip()}"
            print(f"Error in job {number}: {outcome.error}", file=sys.stderr, flush=True)
            with contextlib.suppress(OSError):
                (folder / "error.txt").write_text(f"{outcome.error}\n")
        except BaseException:
            outcome.status = "interrupted"
            raise
        finally:
            if outcome.status == "skipped":
                print(f"Skipped: it has already finished in {folder}", flush=True)
            (self.folder / f".job-{self.command_id}-{number}.json").write_text(json.dumps(asdict(outcome)))

    def close(self) -> bool:
        """Print the table and write the report. Returns whether every job succeeded."""
        outcomes = self._collect_outcomes()
        if not outcomes:
            return False
        counts = Counter(outcome.status for outcome in outcomes)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        print(f"\n{_table(outcomes)}\n\n{tally}.")

        runs = []
        for outcome in outcomes:
            status = "finished" if outcome.status == "skipped" else outcome.status
            runs.append(SweepRun(outcome.name, Path(outcome.folder), status, outcome.error))
        print(f"Report: {write_sweep_report(self.folder, runs)}", flush=True)

        if counts["failed"] or counts["interrupted"]:
            same_folder = shlex.quote(f"hydra.sweep.dir={self.folder}")
            print(f"To go on without redoing what has finished, repeat the command with {same_folder}")
            return False
        return True

    def _collect_outcomes(self) -> list[JobOutcome]:
        """Read and remove the files that this pass's jobs left. The best job comes first."""
        outcomes = []
        for path in self.folder.glob(f".job-{self.command_id}-*.json"):
            outcomes.append(JobOutcome(**json.loads(path.read_text())))
            path.unlink()
        return sorted(outcomes, key=lambda outcome: (outcome.objective, outcome.number))


def finished_summary(run_dir: Path) -> dict[str, Any] | None:
    """The summary of the run in this folder, if it ran to its end."""
    summary = read_json(run_dir / "summary.json")
    if summary.get("status") == "finished":
        return summary
    return None


def _table(outcomes: list[JobOutcome]) -> str:
    """A row for each job, in aligned columns. The last column has no heading, and holds why a job failed."""
    metrics = []
    for name in _METRICS:
        if any(name in outcome.metrics for outcome in outcomes):
            metrics.append(name)

    rows = [["job", "overrides", "status", *metrics, ""]]
    for outcome in outcomes:
        row = [str(outcome.number), outcome.name, outcome.status]
        for name in metrics:
            row.append(f"{outcome.metrics[name]:.5g}" if name in outcome.metrics else "-")
        row.append(_first_sentence(outcome.error or ""))
        rows.append(row)

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = map(str.ljust, row, widths)
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _first_sentence(message: str) -> str:
    first_line = message.partition("\n")[0]
    return first_line.partition(". ")[0]
