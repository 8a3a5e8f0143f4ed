"""What the small commands share: a few runs of colo, each saved as it ends."""

import argparse
import dataclasses
import statistics
from typing import Any

from benchmarks import variants
from benchmarks.options import progress, save
from benchmarks.processes import Failed, finish
from benchmarks.runs import Measurement, Run


class Study:
    """The runs and the report of one command. ``how`` is passed on to `variants.measure`."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._sections: list[str] = []
        self._results: list[dict[str, Any]] = []

    def attempt(self, settings: str, run: Run, **how: Any) -> Measurement:
        """Run colo with these settings on top of the command line's. Raises `Failed`."""
        settings = f"{self._options.colo} {settings}".strip()
        result: dict[str, Any] = {"workload": dataclasses.asdict(run.workload), "settings": settings, **how}
        self._results.append(result)
        try:
            measurement = finish(variants.measure(settings, run, **how))
            result |= dataclasses.asdict(measurement)
        except Failed as failure:
            result["failure"] = str(failure)
            raise
        finally:
            save(self._options, self._sections, self._results)
        progress(f"{run.workload}  {variants.label(settings)}: {statistics.median(measurement.step_s):.3g} s a step")
        return measurement

    def measure(self, settings: str, run: Run, **how: Any) -> Measurement:
        """As `attempt`, but a failure ends the command."""
        try:
            return self.attempt(settings, run, **how)
        except Failed as failure:
            raise SystemExit(f"{variants.label(settings)} could not run: {failure} (see {run.log})") from None

    def report(self, *paragraphs: str) -> None:
        """Print these, and add them to results.md."""
        self._sections += paragraphs
        save(self._options, self._sections, self._results)
        print(*paragraphs, sep="\n\n", end="\n\n", flush=True)
