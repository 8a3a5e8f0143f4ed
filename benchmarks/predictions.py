"""The planner's predicted step time and tensor memory against measurement, and its choice against the others."""

from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.options import add_settings, heading, make_parser, make_runs, positive, table
from benchmarks.runs import Run
from benchmarks.studies import Study


def main() -> None:
    parser = make_parser("benchmarks.predictions", __doc__)
    add_settings(parser)
    parser.add_argument("--strategies", nargs="+", default=["auto", "ddp", "zero", "tp"], help="default: all four")
    parser.add_argument("--repeats", type=positive, default=1, help="default: %(default)s")
    options = parser.parse_args()
    runs = make_runs(options, ["llama-deep", "llama-wide"])
    study = Study(options)
    for run in runs:
        study.report(heading(run), _compare(study, run, options.strategies, options.repeats))


def _compare(study: Study, run: Run, strategies: list[str], repeats: int) -> str:
    times: dict[str, list[float]] = {name: [] for name in strategies}
    traced: dict[str, Any] = {}  # each strategy's first run, which follows its tensors
    for repeat in range(repeats):
        for name in times:
            measured = study.measure(f"parallel={name}", replace(run, trace_tensors=repeat == 0), predict=True)
            times[name] += measured.step_s
            traced.setdefault(name, measured)

    fastest_s = min(map(median, times.values()))
    rows = []
    for name, first_run in traced.items():
        step_s = median(times[name])
        time_cells = _against(step_s, first_run.plan["predicted_step_s"], ".3g")
        memory_cells = _against(max(first_run.peak_tensor_mib), first_run.plan["predicted_memory_mib"], ",.1f")
        rows.append([name, f"{step_s / fastest_s:.2f}", *time_cells, *memory_cells])
    header = ["", "Time vs fastest", "Step, s", "Predicted", "Error", "Peak tensor MiB", "Predicted", "Error"]
    return table(header, rows)


def _against(measured: float, predicted: float | None, style: str) -> list[str]:
    """Three cells: the measurement, the prediction and its error."""
    if predicted is None:
        return [format(measured, style), "none", ""]
    return [format(measured, style), format(predicted, style), f"{predicted / measured - 1:+.0%}"]


if __name__ == "__main__":
    main()
