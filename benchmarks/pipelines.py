"""Pipeline schedules: the first stage's activation memory, and throughput against ddp on the same ranks."""

import argparse
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.options import add_settings, heading, make_parser, make_runs, positive, table
from benchmarks.runs import Run
from benchmarks.studies import Study

_DDP = "ddp"


def main() -> None:
    parser = make_parser("benchmarks.pipelines", __doc__, ranks=2)
    add_settings(parser)
    parser.add_argument("--schedules", nargs="+", default=["gpipe", "1f1b"], help="default: gpipe 1f1b")
    parser.add_argument("--micro-batches", type=positive, default=8, help="default: %(default)s")
    parser.add_argument("--repeats", type=positive, default=1, help="default: %(default)s")
    options = parser.parse_args()
    runs = make_runs(options, ["llama-deep"])
    study = Study(options)
    for run in runs:
        study.report(
            heading(run),
            _compare(study, run, options),
            "Activations are a step's peak tensor memory less that at its start, so they include temporaries.",
        )


def _compare(study: Study, run: Run, options: argparse.Namespace) -> str:
    settings = {name: f"pipeline={name} train.micro_batches={options.micro_batches}" for name in options.schedules}
    settings[_DDP] = "parallel=ddp"
    times: dict[str, list[float]] = {name: [] for name in settings}
    activations_mib = {}  # on the first rank
    for repeat in range(options.repeats):
        for name, text in settings.items():
            measured: Any = study.measure(text, replace(run, trace_tensors=repeat == 0))
            times[name] += measured.step_s
            if repeat == 0:
                activations_mib[name] = measured.peak_tensor_mib[0] - measured.resting_tensor_mib[0]

    first = options.schedules[0]
    rows = []
    for name in settings:
        step_s = median(times[name])
        throughput = median(times[_DDP]) / step_s
        mib = activations_mib[name]
        rows.append([name, f"{step_s:.3g}", f"{throughput:.0%}", f"{mib:,.1f}", f"{mib / activations_mib[first]:.2f}"])
    return table(["", "Step, s", "Throughput vs ddp", "First rank's activations, MiB", f"vs {first}"], rows)


if __name__ == "__main__":
    main()
