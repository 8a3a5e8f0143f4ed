"""A sweep's bookkeeping: a job's failure is shown and noted but ends nothing, and a table closes the sweep."""

from __future__ import annotations

import contextlib
import difflib
import hashlib
import json
import shlex
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from colo.errors import ColoError
from colo.launch.processes import Crashed
from colo.tracking.files import read_json
from colo.tracking.ranking import JobOutcome, Ranking, SweepResults
from colo.tracking.results_csv import write_results
from colo.tracking.sweep_report import write_ranked_report

# The table's columns after the ranking metric, in order. One that no job has is left out.
_METRICS = ("val_loss", "val_accuracy", "loss", "step_s", "peak_memory_mib", "predicted_step_s", "predicted_memory_mib")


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
    def job(self, outcome: JobOutcome, ranking: Ranking) -> Iterator[None]:
        """Surrounds one job. An error in it is reported and swallowed, while a stop signal passes through."""
        number, folder = outcome.number, Path(outcome.folder)
        print(f"\n== Job {number}: {outcome.name}", flush=True)
        (folder / "error.txt").unlink(missing_ok=True)
        try:
            yield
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
            if not outcome.finished:
                _record_how_far_it_got(outcome)
            elif problem := _unknown_metric(ranking, [outcome]):
                print(f"Job {number} cannot be ranked. {problem}", file=sys.stderr, flush=True)
            note = {"outcome": asdict(outcome), "ranking": asdict(ranking)}
            (self.folder / f".job-{self.command_id}-{number}.json").write_text(json.dumps(note))

    def close(self) -> bool:
        """Print the tables, and write the report and results.csv. Returns whether every job succeeded and is ranked."""
        outcomes, ranking = self._collect_outcomes()
        if not outcomes:
            return False
        results = SweepResults(outcomes, ranking)
        counts = Counter(outcome.status for outcome in results.jobs)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        print(f"\n{_jobs_table(results)}\n")
        if results.groups:
            print(f"{_seeds_table(results)}\n")
        print(f"{tally}.")
        print(f"Report: {write_ranked_report(self.folder, results)}")
        print(f"Results: {write_results(self.folder, results)}", flush=True)

        problem = _unknown_metric(ranking, outcomes)
        if problem:
            print(f"Error: {problem}", file=sys.stderr, flush=True)
        if problem or counts["failed"] or counts["interrupted"]:
            same_folder = shlex.quote(f"hydra.sweep.dir={self.folder}")
            print(f"To go on without redoing what has finished, repeat the command with {same_folder}")
            return False
        return True

    def _collect_outcomes(self) -> tuple[list[JobOutcome], Ranking]:
        """Read and remove the files that this pass's jobs left. All of them hold the same ranking."""
        outcomes = []
        ranking = Ranking()
        for path in self.folder.glob(f".job-{self.command_id}-*.json"):
            note = json.loads(path.read_text())
            outcomes.append(JobOutcome(**note["outcome"]))
            ranking = Ranking(**note["ranking"])
            path.unlink()
        return outcomes, ranking


def finished_summary(run_dir: Path) -> dict[str, Any] | None:
    """The summary of the run in this folder, if it ran to its end."""
    summary = read_json(run_dir / "summary.json")
    if summary.get("status") == "finished":
        return summary
    return None


def _record_how_far_it_got(outcome: JobOutcome) -> None:
    """The last figures of a job that failed or was stopped. A finished summary in its folder is an earlier run's."""
    summary = read_json(Path(outcome.folder) / "summary.json")
    if summary.get("status") == outcome.status:
        outcome.record(summary)


def _unknown_metric(ranking: Ranking, outcomes: Sequence[JobOutcome]) -> str | None:
    """What to tell the user if some of these jobs have finished, and none of them has the metric that was named."""
    finished = [outcome for outcome in outcomes if outcome.finished]
    known = sorted({name for outcome in finished for name in outcome.metrics})
    if ranking.metric is None or ranking.metric in known or not finished:
        return None
    nearest = difflib.get_close_matches(ranking.metric, known, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    return f"sweep.metric={ranking.metric} is not among the results.{hint} They are: {', '.join(known) or 'none'}."


def _jobs_table(results: SweepResults) -> str:
    """A row for each job. The last column has no heading, and holds why a job failed."""
    metrics = results.columns(_METRICS)
    rows = [["job", "overrides", "status", *metrics, ""]]
    for job in results.jobs:
        figures = [_number(job.metrics.get(name)) for name in metrics]
        rows.append([str(job.number), job.name, job.status, *figures, _first_sentence(job.error or "")])
    return _aligned(rows)


def _seeds_table(results: SweepResults) -> str:
    """A row for each setting, with the ranking metric over its seeds."""
    metric = results.metric
    rows = [["over seeds", f"mean {metric}", "std", "seeds"]]
    for group in results.groups:
        rows.append([group.name, _number(group.mean(metric)), _number(group.spread(metric)), group.count(metric)])
    return _aligned(rows)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.5g}"


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = map(str.ljust, row, widths)
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _first_sentence(message: str) -> str:
    first_line = message.partition("\n")[0]
    return first_line.partition(". ")[0]
