"""The planner's predicted step time and tensor memory against measurement, and its choice against the others."""

from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.options import add_settings, heading, make_parser, make_runs, positive, table
from benchmarks.studies import Study


def main() -> None:
    parser = make_parser("benchmarks.predictions", __doc__)
    add_settings(parser)
    parser.add_argument("--strategies", nargs="+", default=["auto", "ddp", "zero", "tp"], help="default: all four")
    parser.add_argument("--repeats", type=positive, default=1, help="default: %(default)s")
    options = parser.parse_args()
    runs, study = make_runs(options, ["llama-deep", "llama-wide"]), Study(options)
    for run in runs:
        times: dict[str, list[float]] = {name: [] for name in options.strategies}
        traced: dict[str, Any] = {}
        for repeat in range(options.repeats):
            for name in times:
                measured = study.measure(f"parallel={name}", replace(run, trace_tensors=repeat == 0), predict=True)
                times[name] += measured.step_s
                traced.setdefault(name, measured)
        fastest = min(map(median, times.values()))
        rows = [
            [
                name,
                f"{median(times[name]) / fastest:.2f}",
                *_against(median(times[name]), measured.plan["predicted_step_s"], ".3g"),
                *_against(max(measured.peak_tensor_mib), measured.plan["predicted_memory_mib"], ",.1f"),
            ]
            for name, measured in traced.items()
        ]
        header = ["", "Time vs fastest", "Step, s", "Predicted", "Error", "Peak tensor MiB", "Predicted", "Error"]
        study.report(heading(run), table(header, rows))


def _against(measured: float, predicted: float | None, style: str) -> list[str]:
    if predicted is None:
        return [format(measured, style), "none", ""]
    return [format(measured, style), format(predicted, style), f"{predicted / measured - 1:+.0%}"]


if __name__ == "__main__":
    main()
