"""Hold the planner's predictions to measurements that others published on real GPUs."""

import argparse
import csv
import logging
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.calibration_runs import GIB, Prediction, Row, predict_published, predict_ultrascale
from benchmarks.options import progress, table
from benchmarks.processes import cores

_USUAL_BATCH = "256"  # the other batches of the sweep answer other questions


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).with_name("measurements"))
    parser.add_argument("--only", choices=["published", "ultrascale"], help="default: each file that the folder has")
    parser.add_argument("--sample", type=int, default=300, help="runs of the sweep whose memory is priced")
    parser.add_argument("--cluster", nargs="*", default=[], metavar="KEY=VALUE", help="to try other constants")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    changes = {key: float(value) for key, _, value in (text.partition("=") for text in options.cluster)}
    reports = {"published": _published, "ultrascale": _ultrascale}
    found = [name for name in reports if options.only in (None, name) and (options.folder / f"{name}.csv").is_file()]
    if not found:
        parser.error(f"{options.folder} has neither published.csv nor ultrascale.csv")
    for name in found:
        with (options.folder / f"{name}.csv").open(newline="", encoding="utf-8-sig") as file:
            print(reports[name](list(csv.DictReader(file)), changes, options.sample), end="\n\n", flush=True)


def _predictions(
    predict: Callable[..., Prediction | None], rows: Sequence[Row], changes: dict[str, float]
) -> list[Any]:
    """Neighbouring rows go to one process, which captures their model once."""
    progress(f"Pricing {len(rows)} runs")
    with ProcessPoolExecutor(cores()) as pool:
        return list(pool.map(predict, rows, [changes] * len(rows), chunksize=math.ceil(len(rows) / cores() / 8)))


def _published(rows: list[Row], changes: dict[str, float], _sample: int) -> str:
    rows = [row for row in rows if row["precision"] == "bf16"]
    lines = []
    errors: dict[bool, list[float]] = {False: [], True: []}
    for row, found in zip(rows, _predictions(predict_published, rows, changes), strict=True):
        measured = float(row["tokens_per_s_per_gpu"])
        is_held_out = bool(
            row["experts"]
        )  # their trainers have fused kernels for experts, so nothing is fitted to them
        if found is None:
            lines.append([row["id"], is_held_out, f"{measured:,.0f}", "does not fit", "", "", ""])
            errors[is_held_out].append(math.inf)
            continue
        error = found.tokens_per_s_per_gpu / measured - 1
        errors[is_held_out].append(abs(error))
        speed = f"{measured:,.0f}", f"{found.tokens_per_s_per_gpu:,.0f}", f"{error:+.0%}"
        lines.append([row["id"], is_held_out, *speed, f"{found.memory_bytes / GIB:.0f}", found.recomputed])
    header = [
        "Run",
        "Left out of the fit",
        "Tokens a second a GPU",
        "Predicted",
        "Error",
        "Predicted GiB",
        "Blocks recomputed",
    ]
    groups = {"All": errors[False] + errors[True], "Fitted": errors[False], "Left out": errors[True]}
    summary = [
        f"{name}: {len(sizes)} runs, median error {statistics.median(sizes):.0%}, worst {max(sizes):.0%}."
        for name, sizes in groups.items()
        if sizes
    ]
    return "\n\n".join(["## Tuned runs in bf16", table(header, lines), " ".join(summary)])


def _ultrascale(rows: list[Row], changes: dict[str, float], sample: int) -> str:
    rows = [row for row in rows if row["global_batch"] == _USUAL_BATCH]
    timed = [row for row in rows if row["outcome"] == "success" and not row["flag"]]
    sampled = random.Random(0).sample(rows, min(sample, len(rows)))
    wanted = sorted({id(row): row for row in timed + sampled}.values(), key=lambda row: (row["model"], row["tp"]))
    predicted = dict(zip(map(id, wanted), _predictions(predict_ultrascale, wanted, changes), strict=True))

    groups = defaultdict(list)
    for row in timed:
        if predicted[id(row)]:
            groups[row["model"], int(row["hosts"])].append(row)
    lines, shares = [], []
    for (model, hosts), runs in sorted(groups.items()):
        if len(runs) > 1:
            liked = max(runs, key=lambda row: predicted[id(row)].tokens_per_s_per_gpu)
            best = max(runs, key=_measured)
            shares.append(_measured(liked) / _measured(best))
            lines.append([model, hosts, len(runs), _layout(liked), _layout(best), f"{shares[-1]:.0%}"])
    header = ["Model", "Hosts", "Runs", "The planner's favourite", "The fastest", "Share of its speed"]
    ratios = [predicted[id(row)].tokens_per_s_per_gpu / _measured(row) for runs in groups.values() for row in runs]
    ranking = (
        f"The favourite has {statistics.mean(shares):.1%} of the best measured speed, on average over {len(shares)} "
        f"groups. Predicted speed is {statistics.median(ratios):.2f} times the measured at the median."
    )
    return "\n\n".join(["## The sweep", table(header, lines), ranking, _memory(sampled, predicted)])


def _memory(rows: list[Row], predicted: dict[int, Prediction | None]) -> str:
    def fits(row: Row, with_allowance: bool) -> bool:
        found = predicted[id(row)]
        return found is not None and found.memory_bytes + with_allowance * _allowance(row) <= found.budget_bytes

    sentences = []
    for with_allowance, name in ((False, "As colo would run them"), (True, "With that trainer's logits and state")):
        said_to_fit = [row for row in rows if fits(row, with_allowance)]
        failed = sum(row["outcome"] == "oom" for row in said_to_fit)
        missed = sum(row["outcome"] == "success" and not fits(row, with_allowance) for row in rows)
        sentences.append(
            f"{name}, {len(said_to_fit)} of {len(rows)} sampled runs fit. Of those {failed} ran out of memory "
            f"({failed / max(len(said_to_fit), 1):.1%}), and {missed} others did not."
        )
    return " ".join(sentences)


def _allowance(row: Row) -> float:
    """The bytes that the sweep's trainer needs beyond colo's.

    It makes a micro-batch's logits whole, in bf16 and twice in fp32, where colo makes a chunk at a time. It keeps a
    bf16 weight and its bf16 gradient beside the fp32 ones, where colo's bf16 weight is half of the fp32 one.
    """
    tensor, stages = int(row["tp"]), int(row["pp"])
    logits = int(row["micro_batch"]) * int(row["seq_len"]) * int(row["vocab"]) / tensor
    hidden = int(row["hidden"])
    attention = 2 * hidden * hidden * (1 + int(row["kv_heads"]) / int(row["heads"]))
    weights = int(row["layers"]) * (attention + 3 * hidden * int(row["intermediate"])) / stages / tensor
    return 10 * logits + 4 * weights


def _measured(row: Row) -> float:
    return float(row["tokens_per_s_per_gpu"])


def _layout(row: Row) -> str:
    return "dp {dp}, tp {tp}, pp {pp}, ZeRO-{zero_stage}, {micro_batch} rows".format(**row)


if __name__ == "__main__":
    main()
