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
from benchmarks.processes import Failed, Turns, finish, run_on_ranks, take_turns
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
    parser.add_argument(
        "--together",
        type=int,
        default=1,
        help="how many others are in memory and take turns with the first contender; 0 runs each alone (default: 1)",
    )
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
        (flops,) = finish(run_on_ranks(run.workload.flops_per_step, 1, "cpu", run.log, run.timeout_s))
        comparisons.append(Comparison(run, contenders, flops, rate))
        for repeat in range(options.repeats):
            for heat in comparisons[-1].heats(options.together):
                results = take_turns({one.name: _measure(one.name, run, settings.get(one.name)) for one in heat})
                comparisons[-1].record(heat, results)
                for name, result in results.items():
                    progress(f"{run.workload.name} {repeat + 1}/{options.repeats}  {name}: {_outcome(result)}")
                sections = gpu + [comparison.markdown() for comparison in comparisons]
                text = save(options, sections, [comparison.to_dict() for comparison in comparisons])
    print(text)
    progress(f"Saved in {options.out}")
    return 0 if all(comparison.is_sound() for comparison in comparisons) else 1


def _survey(run: Run) -> tuple[float, list[str]]:
    def on_rank() -> tuple[float, list[str]]:
        gpu = [f"GPU: {torch.cuda.get_device_name()}."] if run.device == "cuda" else []
        return matrix_product_rate(run.device, run.bf16), gpu

    results = finish(run_on_ranks(on_rank, run.ranks, run.device, run.log, run.timeout_s))
    return sum(rate for rate, _ in results), results[0][1]


def _outcome(result: Measurement | Failed) -> str:
    if isinstance(result, Failed):
        return f"could not run: {result}"
    return f"{statistics.median(result.step_s):.3g} s a step, {result.peak_memory_mib:,.0f} MiB"


def _measure(name: str, run: Run, settings: str | None) -> Turns[Measurement]:
    if settings is not None:
        return (yield from variants.measure(settings, run))
    run = dataclasses.replace(run, ranks=1) if name == "pytorch" else run
    started_at = time.monotonic()
    records = yield from run_on_ranks(partial(train, run, PEERS[name]), run.ranks, run.device, run.log, run.timeout_s)
    return Measurement.of(records, run, started_at)


if __name__ == "__main__":
    sys.exit(main())
