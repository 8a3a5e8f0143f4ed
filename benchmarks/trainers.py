"""Fine-tune a pretrained chat model with colo's whole trainer and with a peer's, on the same rows, ranks and batches.

`dpo` is against TRL's DPOTrainer, and `lora` against transformers' Trainer with PEFT. The trainers take their steps in
turn. The rows are generated: questions of arithmetic, whose preferred answer is the right one, worked out in full.
"""

import argparse
import json
import pickle
import random
import shlex
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.comparison import quartiles
from benchmarks.options import positive, progress, save, table
from benchmarks.processes import Failed, Turns, run_on_ranks, take_turns, wait_for_turn
from benchmarks.runs import MIB, peak_bytes
from benchmarks.variants import job_from

_RATES = {"dpo": 2e-6, "lora": 2e-4}
_TARGETS = {"dpo": (1.0, 0.7), "lora": (1.5, 0.6)}  # the least speed, and the most memory, over the peer's
_HELD_OUT = 32
_WARMUP = 2
_TIMEOUT_S = 1800


@dataclass
class Stopwatch:
    """A callback of either trainer. It times each step, from one turn's start, and then waits for the next turn."""

    device: str
    step_s: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    targets: list[float] = field(default_factory=list)  # of each step. Only colo's are counted
    figures: dict[str, float] = field(default_factory=dict)
    peak_mib: float = 0.0
    started_at: float = 0.0

    def on_step(self, _: Any = None, result: Any = None) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.step_s.append(time.monotonic() - self.started_at)
        if result is not None:
            self.losses.append(float(result.loss))
            self.targets.append(float(result.targets))
        self.peak_mib = peak_bytes(torch.device(self.device)) / MIB
        wait_for_turn()
        self.started_at = time.monotonic()


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.trainers", description=__doc__)
    add = parser.add_argument
    add("job", choices=list(_RATES))
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--ranks", type=positive, default=2, help="default: %(default)s")
    add("--batch-size", type=positive, default=8, help="global (default: %(default)s)")
    add("--steps", type=positive, default=10, help="timed steps (default: %(default)s)")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() else "cpu")
    add("--colo", nargs="+", default=[""], metavar="SETTINGS", help="variants of colo, as train.py's overrides")
    add("--recompute", action="store_true", help="give the peer gradient checkpointing, as TRL does by default")
    add("--out", type=Path, default=Path("outputs", "benchmarks", time.strftime("%Y-%m-%d_%H-%M-%S")))
    parser.set_defaults(command="benchmarks.trainers")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    rows = _generate(options.job, options.batch_size * (_WARMUP + options.steps) + _HELD_OUT)
    for name, part in (("train", rows[_HELD_OUT:]), ("val", rows[:_HELD_OUT])):
        (options.out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))

    peer = "TRL" if options.job == "dpo" else "Trainer with PEFT"
    work = {f"colo {text}".strip(): _colo(options, text, number) for number, text in enumerate(options.colo)}
    work[peer] = _on_ranks(options, partial(_peer, options, rows[_HELD_OUT:]), options.ranks)
    results: Any = take_turns(work)
    for name, result in results.items():
        if isinstance(result, Failed):
            progress(f"{name} could not run: {result}. See {options.out / 'ranks.log'}.")
            return 1
    return _report(options, results, peer)


def _report(options: argparse.Namespace, results: dict[str, list[Stopwatch]], peer: str) -> int:
    """Prints and saves the table. Returns 0 if the first variant of colo meets the targets."""
    step_s = {
        name: list(map(max, zip(*(each.step_s for each in ranks), strict=True))) for name, ranks in results.items()
    }
    peak_mib = {name: max(each.peak_mib for each in ranks) for name, ranks in results.items()}

    # Speed is in targets a second. The peer has the batches of the first variant, and a later one may pack its own.
    peers_targets = next(iter(results.values()))[0].targets
    lines, figures = [], {}
    for name, ranks in results.items():
        work = sum((ranks[0].targets or peers_targets)[_WARMUP:]) / sum(peers_targets[_WARMUP:])
        speeds = [work * theirs / ours for theirs, ours in zip(step_s[peer], step_s[name], strict=True)][_WARMUP:]
        speed, memory = statistics.median(speeds), peak_mib[name] / peak_mib[peer]
        figures[name] = {"speed": speed, "memory": memory, "step_s": step_s[name], "losses": ranks[0].losses}
        figures[name]["speed_quartiles"] = quartiles(speeds)
        spread = "{:.2f} to {:.2f}".format(*quartiles(speeds))
        held_out = ", ".join(f"{key} {value:.3g}" for key, value in ranks[0].figures.items())
        seconds = f"{statistics.median(step_s[name][_WARMUP:]):.2f}"
        last_loss = f"{ranks[0].losses[-1]:.4f}"
        lines.append([name, seconds, f"{speed:.2f} ({spread})", f"{peak_mib[name]:,.0f}", f"{memory:.2f}", last_loss])
        lines[-1].append(held_out)
    header = ["", "Step, s", "Speed (quartiles)", "Peak MiB per rank", "Memory", "Last loss", "Held out"]
    print(save(options, [table(header, lines)], figures))
    first = next(iter(figures.values()))
    least_speed, most_memory = _TARGETS[options.job]
    return 0 if first["speed"] >= least_speed and first["memory"] <= most_memory else 1


def _generate(job: str, count: int) -> list[dict[str, Any]]:
    """Rows of varied length. The rejected answer makes a slip in its first sum, and carries it through."""
    draw = random.Random(0)
    rows = []
    for _ in range(count):
        numbers = [draw.randint(2, 60) for _ in range(draw.randint(2, 7))]
        question = [{"role": "user", "content": f"What is {' plus '.join(map(str, numbers))}?"}]
        right, wrong = ([{"role": "assistant", "content": _worked(numbers, slip)}] for slip in (0, draw.randint(1, 9)))
        rows.append({"prompt": question, "chosen": right, "rejected": wrong})
    return rows if job == "dpo" else [{"messages": row["prompt"] + row["chosen"]} for row in rows]


def _worked(numbers: list[int], slip: int) -> str:
    total, steps = numbers[0], []
    for place, number in enumerate(numbers[1:]):
        result = total + number + (0 if place else slip)
        steps.append(f"{total} plus {number} is {result}.")
        total = result
    return f"{' '.join(steps)} So the answer is {total}."


def _on_ranks(options: argparse.Namespace, function: Callable[[], Any], ranks: int, **more: Any) -> Turns[list[Any]]:
    return run_on_ranks(function, ranks, options.device, options.out / "ranks.log", _TIMEOUT_S, **more)


def _colo(options: argparse.Namespace, settings: str, number: int) -> Turns[list[Stopwatch]]:
    """As under train.py, a process of its own reads the data and plans."""
    shared = {
        "model": "hf",
        "model.name": options.model,
        "data.path": options.out / "train.jsonl",
        "data.val_path": options.out / "val.jsonl",
        "data.shuffle": False,
        "mesh": options.ranks,
        "device": options.device,
        "precision": "bf16" if options.device == "cuda" else "fp32",
        "train.batch_size": options.batch_size,
        "train.steps": _WARMUP + options.steps,
        "train.sample": False,
        "optim.lr": _RATES[options.job],
        "optim.weight_decay": 0.0,
        "lr_schedule": "constant",
        "checkpoint.enabled": False,
        "logger": "none",
    }
    own = {"task": "dpo"} if options.job == "dpo" else {"reparam": "lora"}
    overrides = [f"{key}={value}" for key, value in (shared | own).items()] + shlex.split(settings)

    def plan() -> bytes:
        from colo.job import get_ready

        job = job_from(overrides, options.out / f"colo-{number}")
        job.callbacks["stopwatch"] = Stopwatch(options.device)
        return pickle.dumps(get_ready(job))

    def train(pickled: bytes) -> Stopwatch:
        from colo.job.trainer import train
        from colo.launch.tuning import tune_cpu_rank

        ready = pickle.loads(pickled)
        if options.device == "cpu" and ready.job.tune_cpu:
            tune_cpu_rank(offload=False)
        summary = train(ready)
        stopwatch = ready.job.callbacks["stopwatch"]
        shown = ("initial_val_loss", "val_loss", "val_accuracy", "val_margin")
        stopwatch.figures = {name: summary[name] for name in shown if summary.get(name) is not None}
        return stopwatch

    (pickled,) = yield from _on_ranks(options, plan, 1, grouped=False)
    return (yield from _on_ranks(options, partial(train, pickled), options.ranks))


def _peer(options: argparse.Namespace, rows: list[dict[str, Any]]) -> Stopwatch:
    stopwatch = Stopwatch(options.device)

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stopwatch.on_step()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            stopwatch.losses += [logs["loss"]] if "loss" in logs else []

    settings = {
        "output_dir": options.out / "peer",
        "use_cpu": options.device == "cpu",
        "bf16": options.device == "cuda",
        "ddp_backend": "gloo" if options.device == "cpu" else None,
        "ddp_find_unused_parameters": False,
        "gradient_checkpointing": options.recompute,
        "per_device_train_batch_size": options.batch_size // options.ranks,
        "max_steps": _WARMUP + options.steps,
        "learning_rate": _RATES[options.job],
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    make_trainer = _trl_trainer if options.job == "dpo" else _peft_trainer
    trainer = make_trainer(options.model, rows, settings)
    trainer.add_callback(Callback())
    trainer.train()
    return stopwatch


def _load(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)


def _trl_trainer(name: str, rows: list[dict[str, Any]], settings: dict[str, Any]) -> Any:
    import datasets
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    data = datasets.Dataset.from_list(rows)
    return trl.DPOTrainer(_load(name), _load(name), trl.DPOConfig(**settings), None, data, processing_class=tokenizer)


def _peft_trainer(name: str, rows: list[dict[str, Any]], settings: dict[str, Any]) -> Any:
    """With colo's defaults for LoRA, and the loss on the answers alone."""
    import peft

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encode = partial(tokenizer.apply_chat_template, return_dict=False)
    encoded = []
    for row in rows:
        ids = encode(row["messages"])
        prompt = len(encode(row["messages"][:-1], add_generation_prompt=True))
        encoded.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    model = peft.get_peft_model(_load(name), peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    return transformers.Trainer(model, transformers.TrainingArguments(**settings), collate, encoded)


if __name__ == "__main__":
    sys.exit(main())
