"""Train the same model with colo and with each peer, in turn and repeatedly, and compare speed and memory."""

import dataclasses
import statistics
import sys
import time
from functools import partial

import torch

from benchmarks import variants, workloads
from benchmarks.comparison import Comparison, Contender
from benchmarks.options import make_parser, make_runs, positive, progress, save
from benchmarks.peers import PEERS
from benchmarks.processes import Failed, run_on_ranks
from benchmarks.runs import Measurement, Run, matrix_product_rate, train


def main() -> int:
    parser = make_parser("benchmarks", __doc__)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="default: all")
    parser.add_argument(
        "--colo",
        nargs="*",
        default=[""],
        metavar="SETTINGS",
        help="variants of colo, each as train.py's overrides, such as 'parallel=zero precision=bf16' (default: '')",
    )
    parser.add_argument("--repeats", type=positive, default=3, help="runs of each contender (default: %(default)s)")
    options = parser.parse_args()
    runs = make_runs(options, workloads.DEFAULTS[options.device])
    settings = {variants.label(text): text for text in options.colo}
    if not settings and not options.peers:
        parser.error("there is nothing to run: name a peer or a variant of colo")

    rate, gpu = _survey(runs[0])
    comparisons: list[Comparison] = []
    for run in runs:
        contenders = [Contender(name, False, run.bf16 or "precision=bf16" in text) for name, text in settings.items()]
        contenders += [Contender(name, True, run.bf16) for name in PEERS if name in options.peers]
        (flops,) = run_on_ranks(run.workload.flops_per_step, 1, "cpu", run.log, run.timeout_s)
        comparisons.append(Comparison(run, contenders, flops, rate))
        for repeat in range(options.repeats):
            # Every other round runs backwards, so that a machine that drifts favours nobody.
            for contender in [one for one in contenders[:: -1 if repeat % 2 else 1] if not one.failure]:
                outcome = _measure(contender, run, settings.get(contender.name))
                progress(f"{run.workload.name} {repeat + 1}/{options.repeats}  {contender.name}: {outcome}")
                sections = gpu + [comparison.markdown() for comparison in comparisons]
                text = save(options, sections, [comparison.to_dict() for comparison in comparisons])
    print(text)
    progress(f"Saved in {options.out}")
    return 0 if all(comparison.is_sound() for comparison in comparisons) else 1


def _survey(run: Run) -> tuple[float, list[str]]:
    def on_rank() -> tuple[float, list[str]]:
        gpu = [f"GPU: {torch.cuda.get_device_name()}."] if run.device == "cuda" else []
        return matrix_product_rate(run.device, run.bf16), gpu

    results = run_on_ranks(on_rank, run.ranks, run.device, run.log, run.timeout_s)
    return sum(rate for rate, _ in results), results[0][1]


def _measure(contender: Contender, run: Run, settings: str | None) -> str:
    try:
        measurement = _measure_peer(contender.name, run) if settings is None else variants.measure(settings, run)
    except Failed as failure:
        contender.failure = str(failure)
        return f"could not run: {failure}"
    contender.measurements.append(measurement)
    return f"{statistics.median(measurement.step_s):.3g} s a step, {measurement.peak_memory_mib:,.0f} MiB"


def _measure_peer(name: str, run: Run) -> Measurement:
    run = dataclasses.replace(run, ranks=1) if name == "pytorch" else run
    started_at = time.monotonic()
    records = run_on_ranks(partial(train, run, PEERS[name]), run.ranks, run.device, run.log, run.timeout_s)
    return Measurement.of(records, run, started_at)


if __name__ == "__main__":
    sys.exit(main())
