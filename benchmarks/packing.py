"""Train on chat rows of widely varied length with and without data.pack, and compare the targets learnt a second.

Both runs are the ordinary command. Their batches hold about the same number of real tokens.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.options import positive, table
from colo.data import Data
from colo.models import Tiny
from colo.tasks import CausalLM, load_corpus

TARGET = 1.5
_WARMUP = 2
_SEED = 0


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.packing", description=__doc__)
    add = parser.add_argument
    add("--seq-len", type=positive, default=1024, help="default: %(default)s")
    add("--sequences", type=positive, default=2, help="in a packed batch (default: %(default)s)")
    add("--steps", type=positive, default=16, help="timed steps in each run (default: %(default)s)")
    add("--colo", default="model.hidden_size=256 model.layers=4", help="train.py's overrides (default: %(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mean_length = _write_chat(folder / "chat.jsonl", options.seq_len)
        rows = round(options.sequences * options.seq_len / mean_length)
        padded = _measure(options, folder, pack=False, batch_size=rows)
        packed = _measure(options, folder, pack=True, batch_size=options.sequences)

    lines = []
    for label, (filled, rate) in ((f"{rows} padded rows", padded), (f"{options.sequences} packed sequences", packed)):
        lines.append([label, f"{filled:.0%}", f"{rate:,.0f}", f"{rate / padded[1]:.2f}"])
    print(table(["Batch", "Real tokens", "Targets a second", "Speed"], lines))
    return 0 if packed[1] >= TARGET * padded[1] else 1


def _write_chat(path: Path, longest: int) -> float:
    """Conversations whose lengths are log-normal, as those of published sets are. Returns their mean, in bytes."""
    random = np.random.default_rng(_SEED)
    lengths = random.lognormal(np.log(longest / 6), 0.9, 4000).astype(int).clip(40, longest)
    with path.open("w") as file:
        for length in lengths.tolist():
            # The plain chat format adds about 20 tokens.
            text = "".join(random.choice(list("etaoin shrdlu"), length - 24))
            question, answer = f"Q{text[: len(text) // 3]}?", f"A{text[len(text) // 3 :]}."
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": messages}) + "\n")
    return float(lengths.mean())


def _measure(options: argparse.Namespace, folder: Path, pack: bool, batch_size: int) -> tuple[float, float]:
    """The share of the timed batches that is not padding, and their targets a second."""
    run_dir = folder / f"pack-{pack}"
    data = {"path": str(folder / "chat.jsonl"), "cache_dir": str(folder / "cache"), "tokenizer": "bytes"}
    sizes = {"seq_len": options.seq_len, "val_fraction": 0, "pack": pack}
    overrides = [f"data.{key}={value}" for key, value in (data | sizes).items()]
    overrides += [f"train.batch_size={batch_size}", f"train.steps={_WARMUP + options.steps}", f"seed={_SEED}"]
    overrides += ["train.log_every=1", "train.sample=false", "logger=none", f"hydra.run.dir={run_dir}"]
    command = [sys.executable, str(Path(__file__).parents[1] / "train.py"), *overrides, *shlex.split(options.colo)]
    subprocess.run(command, check=True, stdout=sys.stderr)

    corpus = load_corpus(Data(**data, **sizes), CausalLM(), Tiny(), _SEED)
    seconds = targets = tokens = places = 0
    for line in (run_dir / "metrics.jsonl").read_text().splitlines()[_WARMUP:]:
        row = json.loads(line)
        batch = corpus.train_batch((row["step"] - 1) * batch_size, batch_size)
        seconds += row["step_s"]
        targets += int(corpus.task.count_targets(batch).sum())
        tokens += corpus.count_tokens(batch)
        places += batch["input_ids"].numel()
    return tokens / places, targets / seconds


if __name__ == "__main__":
    sys.exit(main())
