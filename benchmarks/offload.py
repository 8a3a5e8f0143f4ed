"""Train with offload=disk under a memory limit smaller than the weights plus optimizer state, and fail without it.

The limit is RLIMIT_DATA, which needs no privileges. It counts all of a rank's private memory, the interpreter's
included, but not pages of mapped files, which the kernel can write back and drop. The peak RSS does count those.
"""

import re
import sys
from statistics import median

from benchmarks.options import add_settings, heading, make_parser, make_runs, table
from benchmarks.processes import Failed
from benchmarks.runs import MIB, Run
from benchmarks.studies import Study

_BYTES_PER_WEIGHT = 12  # fp32, and AdamW's two moments
_OUT_OF_MEMORY = re.compile(r"MemoryError|allocate memory|bad_alloc")


def main() -> int:
    parser = make_parser("benchmarks.offload", __doc__, steps=2, ranks=1)
    add_settings(parser)
    parser.add_argument("--share", type=float, default=0.8, help="limit / a rank's state (default: %(default)s)")
    parser.set_defaults(device="cpu", batch_size=1, seq_len=64, warmup=1)
    options = parser.parse_args()
    if not 0 < options.share < 1 or options.device != "cpu" or sys.platform != "linux":
        parser.error("this needs Linux, --device cpu, and a --share between 0 and 1")
    runs = make_runs(options, ["smollm2"])
    study = Study(options)
    shown = [_compare(study, run, options.share) for run in runs]
    return 0 if all(shown) else 1


def _compare(study: Study, run: Run, share: float) -> bool:
    """Whether the job trains with offload, and runs out of memory without it."""
    state_mib = _BYTES_PER_WEIGHT * run.workload.empty_model().num_parameters() / run.ranks / MIB
    outcomes = []
    failures = {}
    for offload in ("disk", "none"):
        try:
            measured = study.attempt(f"parallel=zero offload={offload}", run, data_limit_mib=share * state_mib)
        except Failed as failure:
            failures[offload] = str(failure)
            outcome = f"fails: {failure}"
        else:
            outcome = (
                f"trains: loss {measured.losses[0]:.3f} to {measured.losses[-1]:.3f}, "
                f"{median(measured.step_s):.3g} s a step, peak RSS {measured.peak_memory_mib:,.0f} MiB"
            )
        outcomes.append([f"offload={offload}", outcome])
    sizes = f"Weights plus optimizer state: {state_mib:,.0f} MiB per rank. Limit: {share * state_mib:,.0f} MiB."
    study.report(heading(run), sizes, table(["", "Under the limit"], outcomes))
    return "disk" not in failures and bool(_OUT_OF_MEMORY.search(failures.get("none", "")))


if __name__ == "__main__":
    sys.exit(main())
