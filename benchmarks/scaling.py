"""How step time and memory grow with the batch (accumulated), with the layers, and over a long run."""

import math
from dataclasses import replace
from statistics import median

from benchmarks import workloads
from benchmarks.options import add_settings, heading, make_parser, make_runs, positive, table
from benchmarks.runs import Run
from benchmarks.studies import Study


def main() -> None:
    parser = make_parser("benchmarks.scaling", __doc__, steps=3)
    add_settings(parser)
    parser.add_argument("--factor", type=positive, default=10, help="default: %(default)s")
    parser.add_argument("--long-steps", type=int, default=2000, help="0 skips the long run (default: %(default)s)")
    parser.add_argument("--long-workload", default="tiny", help="default: %(default)s")
    options = parser.parse_args()
    runs = make_runs(options, ["llama-deep"])
    long_workload = workloads.find(options.long_workload)
    study = Study(options)
    for run in runs:
        study.report(heading(run), _growth(study, run, options.factor))
    if options.long_steps > 0:
        run = replace(runs[0], workload=long_workload, steps=options.long_steps)
        study.report(heading(run), _drift(study, run))


def _growth(study: Study, run: Run, factor: int) -> str:
    """A table of the workload as it is, with more rows, and with more layers."""
    workload = run.workload
    layers = factor * workload.model_config().num_hidden_layers
    # Each case's workload, and its number of micro-batches.
    cases = {
        "As it is": (workload, 1),
        f"{factor} times the batch": (replace(workload, batch_size=factor * workload.batch_size), factor),
        f"{factor} times the layers": (replace(workload, config=workload.config | {"num_hidden_layers": layers}), 1),
    }
    figures = {}
    for name, (grown, micro_batches) in cases.items():
        measured = study.measure(f"train.micro_batches={micro_batches}", replace(run, workload=grown))
        figures[name] = grown.flops_per_step(), median(measured.step_s), measured.peak_memory_mib
    base_flops, base_time, base_memory = figures["As it is"]
    rows = []
    for name, (flops, time, memory) in figures.items():
        ratios = [f"{flops / base_flops:.2f}", f"{time / base_time:.2f}", f"{memory / base_memory:.2f}"]
        rows.append([name, f"{time:.3g}", f"{memory:,.0f}", *ratios])
    return table(["", "Step, s", "Peak MiB per rank", "Arithmetic grows by", "Time grows by", "Memory grows by"], rows)


def _drift(study: Study, run: Run) -> str:
    """A table of time and memory in each fifth of a long run."""
    measured = study.measure("", run)
    memory_mib = measured.memory_mib[run.warmup :]
    length = math.ceil(run.steps / 5)
    rows = []
    for start in range(0, run.steps, length):
        end = min(start + length, run.steps)
        step_s = median(measured.step_s[start:end])
        rows.append([f"{start + 1} to {end}", f"{step_s:.3g}", f"{median(memory_mib[start:end]):,.1f}"])
    return table(["Steps", "Step, s", "MiB per rank after a step"], rows)


if __name__ == "__main__":
    main()
