"""How step time and memory grow with the batch (accumulated), with the layers, and over a long run."""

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
    runs, long_workload = make_runs(options, ["llama-deep"]), workloads.find(options.long_workload)
    study = Study(options)
    for run in runs:
        study.report(heading(run), _growth(study, run, options.factor))
    if options.long_steps > 0:
        run = replace(runs[0], workload=long_workload, steps=options.long_steps)
        study.report(heading(run), _drift(study, run))


def _growth(study: Study, run: Run, factor: int) -> str:
    workload = run.workload
    layers = factor * workload.model_config().num_hidden_layers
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
    return table(
        ["", "Step, s", "Peak MiB per rank", "Arithmetic grows by", "Time grows by", "Memory grows by"],
        (
            [name, f"{time:.3g}", f"{memory:,.0f}"]
            + [f"{ratio:.2f}" for ratio in (flops / base_flops, time / base_time, memory / base_memory)]
            for name, (flops, time, memory) in figures.items()
        ),
    )


def _drift(study: Study, run: Run) -> str:
    measured = study.measure("", run)
    memory, length = measured.memory_mib[run.warmup :], -(-run.steps // 5)
    return table(
        ["Steps", "Step, s", "MiB per rank after a step"],
        (
            [
                f"{start + 1} to {min(start + length, run.steps)}",
                f"{median(measured.step_s[start : start + length]):.3g}",
                f"{median(memory[start : start + length]):,.1f}",
            ]
            for start in range(0, run.steps, length)
        ),
    )


if __name__ == "__main__":
    main()
