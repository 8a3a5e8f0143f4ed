"""Pipeline schedules: the first stage's activation memory, and throughput against ddp on the same ranks."""

from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.options import add_settings, heading, make_parser, make_runs, positive, table
from benchmarks.studies import Study

_DDP = "ddp"


def main() -> None:
    parser = make_parser("benchmarks.pipelines", __doc__, ranks=2)
    add_settings(parser)
    parser.add_argument("--schedules", nargs="+", default=["gpipe", "1f1b"], help="default: gpipe 1f1b")
    parser.add_argument("--micro-batches", type=positive, default=8, help="default: %(default)s")
    parser.add_argument("--repeats", type=positive, default=1, help="default: %(default)s")
    options = parser.parse_args()
    runs, study = make_runs(options, ["llama-deep"]), Study(options)
    settings = {name: f"pipeline={name} train.micro_batches={options.micro_batches}" for name in options.schedules}
    settings[_DDP] = "parallel=ddp"
    for run in runs:
        times: dict[str, list[float]] = {name: [] for name in settings}
        added = {}
        for repeat in range(options.repeats):
            for name, text in settings.items():
                measured: Any = study.measure(text, replace(run, trace_tensors=repeat == 0))
                times[name] += measured.step_s
                if repeat == 0:
                    added[name] = measured.peak_tensor_mib[0] - measured.resting_tensor_mib[0]
        first = options.schedules[0]
        rows = [
            [
                name,
                f"{median(times[name]):.3g}",
                f"{median(times[_DDP]) / median(times[name]):.0%}",
                f"{added[name]:,.1f}",
                f"{added[name] / added[first]:.2f}",
            ]
            for name in settings
        ]
        study.report(
            heading(run),
            table(["", "Step, s", "Throughput vs ddp", "First rank's activations, MiB", f"vs {first}"], rows),
            "Activations are a step's peak tensor memory less that at its start, so they include temporaries.",
        )


if __name__ == "__main__":
    main()
