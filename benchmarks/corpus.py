"""How the cost of preparing a corpus grows with its size, and what a second run costs.

    python -m benchmarks.corpus --megabytes 100 1000
    python -m benchmarks.corpus --megabytes 5 50 --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

Each figure comes from a fresh process. Heap is anonymous memory above its level before loading, sampled every 5 ms;
it needs Linux. The text is Python's documentation, repeated.
"""

import argparse
import json
import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics


def write_corpus(path: Path, megabytes: int) -> None:
    text = "\n".join(topics.values())
    if path.suffix == ".jsonl":
        documents = [text[start : start + 2000] for start in range(0, len(text), 2000)]
        text = "".join(json.dumps({"text": document}) + "\n" for document in documents)
    block = text.encode()
    with path.open("wb") as stream:
        for _ in range(max(1, round(megabytes * 1e6 / len(block)))):
            stream.write(block)


def heap_mib() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def measure(path: Path, tokenizer: str) -> tuple[float, float, float]:
    """CPU seconds, wall seconds and peak heap to load the corpus and draw 100 shuffled batches."""
    from colo.data import Data
    from colo.models import Tiny
    from colo.tasks import CausalLM, load_corpus

    data = Data(path=str(path), tokenizer=tokenizer, cache_dir=str(path.parent / "cache"))
    # A first, small corpus pays for the imports.
    load_corpus(Data(tokenizer=tokenizer, cache_dir=data.cache_dir), CausalLM(), Tiny(), seed=0)
    levels = [heap_mib()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            levels.append(heap_mib())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    cpu_start = time.process_time()
    wall_start = time.perf_counter()
    corpus = load_corpus(data, CausalLM(), Tiny(), seed=0)
    for step in range(100):
        corpus.train_batch(16 * step, 16)
    cpu = time.process_time() - cpu_start
    wall = time.perf_counter() - wall_start
    done.set()
    watcher.join()
    return cpu, wall, max(levels) - levels[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--format", choices=["jsonl", "txt"], default="jsonl")
    args = parser.parse_args()
    print("| MB | Run | CPU s | Wall s | Heap MiB |\n|---|---|---|---|---|")
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"corpus.{args.format}"
            write_corpus(path, megabytes)
            for run in ("first", "second"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    cpu, wall, heap = pool.submit(measure, path, args.tokenizer).result()
                print(f"| {megabytes} | {run} | {cpu:.1f} | {wall:.1f} | {heap:.0f} |", flush=True)


if __name__ == "__main__":
    main()
