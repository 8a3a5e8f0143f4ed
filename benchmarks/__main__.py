"""Train the same model with colo and with each peer, in turn and repeatedly, and compare speed and memory."""

import argparse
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


def _parse_options() -> argparse.Namespace:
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
    if not options.colo and not options.peers:
        parser.error("there is nothing to run: name a peer or a variant of colo")
    return options


def main() -> int:
    options = _parse_options()
    runs = make_runs(options, workloads.DEFAULTS[options.device])
    settings = {variants.label(text): text for text in options.colo}  # by the contender's name
    flops_per_s, gpu_notes = _survey_machine(runs[0])

    comparisons: list[Comparison] = []
    for run in runs:
        # In a process of its own, since this one must run no tensor operation before it forks.
        (flops_per_step,) = finish(run_on_ranks(run.workload.flops_per_step, 1, "cpu", run.log, run.timeout_s))
        comparison = Comparison(run, _contenders(run, settings, options.peers), flops_per_step, flops_per_s)
        comparisons.append(comparison)
        for repeat in range(options.repeats):
            for heat in comparison.heats(options.together):
                results = take_turns({one.name: _measure(one, run, settings) for one in heat})
                comparison.record(heat, results)
                for name, result in results.items():
                    progress(f"{run.workload.name} {repeat + 1}/{options.repeats}  {name}: {_outcome(result)}")
                sections = gpu_notes + [each.markdown() for each in comparisons]
                text = save(options, sections, [each.to_dict() for each in comparisons])
    print(text)
    progress(f"Saved in {options.out}")
    return 0 if all(comparison.is_sound() for comparison in comparisons) else 1


def _contenders(run: Run, settings: dict[str, str], peers: list[str]) -> list[Contender]:
    """colo's variants, and then the chosen peers in the order of `PEERS`."""
    contenders = []
    for name, text in settings.items():
        contenders.append(Contender(name, is_peer=False, bf16=run.bf16 or "precision=bf16" in text))
    for name in PEERS:
        if name in peers:
            contenders.append(Contender(name, is_peer=True, bf16=run.bf16))
    return contenders


def _survey_machine(run: Run) -> tuple[float, list[str]]:
    """The matrix-product rate of all the ranks together, and a paragraph that names the GPU if there is one."""

    def on_rank() -> tuple[float, list[str]]:
        notes = []
        if run.device == "cuda":
            notes.append(f"GPU: {torch.cuda.get_device_name()}.")
        return matrix_product_rate(run.device, run.bf16), notes

    results = finish(run_on_ranks(on_rank, run.ranks, run.device, run.log, run.timeout_s))
    _, first_ranks_notes = results[0]
    return sum(rate for rate, _ in results), first_ranks_notes


def _outcome(result: Measurement | Failed) -> str:
    if isinstance(result, Failed):
        return f"could not run: {result}"
    return f"{statistics.median(result.step_s):.3g} s a step, {result.peak_memory_mib:,.0f} MiB"


def _measure(contender: Contender, run: Run, settings: dict[str, str]) -> Turns[Measurement]:
    if not contender.is_peer:
        return (yield from variants.measure(settings[contender.name], run))
    if contender.name == "pytorch":
        run = dataclasses.replace(run, ranks=1)
    started_at = time.monotonic()
    on_rank = partial(train, run, PEERS[contender.name])
    records = yield from run_on_ranks(on_rank, run.ranks, run.device, run.log, run.timeout_s)
    return Measurement.of(records, run, started_at)


if __name__ == "__main__":
    sys.exit(main())
