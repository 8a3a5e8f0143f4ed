"""Measure each of colo's targets for speed, memory and start-up, and say which hold. It runs the other commands."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.options import progress, save, table
from colo import compat

_ROOT = Path(__file__).parents[1]
_DDP = "ddp accelerate fabric"
_NANOGPT_LOSS = 1.886  # the validation loss of nanoGPT's CPU recipe on Tiny Shakespeare
_POLL_S = 0.05


class Figure(NamedTuple):
    what: str
    value: float
    target: float
    higher_is_better: bool
    spread: tuple[float, ...] = ()

    @property
    def holds(self) -> bool:
        return self.value >= self.target if self.higher_is_better else self.value <= self.target


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.targets", description=__doc__)
    parser.add_argument("--only", nargs="+", help="some of: deep bf16 compiled wide moe memory lora speedrun start")
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare, without which speedrun is left out")
    parser.add_argument("--out", type=Path, default=Path("outputs", "benchmarks", time.strftime("%Y-%m-%d_%H-%M-%S")))
    parser.set_defaults(command="benchmarks.targets")
    options = parser.parse_args()
    measures = _measures(options.text)
    if unknown := set(options.only or ()) - set(measures):
        parser.error(f"{', '.join(unknown)} cannot be measured here. There are: {', '.join(measures)}")

    figures: list[Figure] = []
    for name in options.only or measures:
        progress(f"Measuring {name}")
        figures += measures[name](options.out.absolute() / name)
        lines = table(["", "Measured (quartiles)", "Target", ""], map(_cells, figures))
        text = save(options, [lines], [figure._asdict() for figure in figures])
    print(text)
    return 0 if all(figure.holds for figure in figures) else 1


def _measures(text: Path | None) -> dict[str, Callable[[Path], Iterator[Figure]]]:
    """Those that this machine can make. Without bf16 instructions, the compiled row is in fp32."""
    precision = "bf16" if compat.cpu_has_bf16() else "fp32"
    measures: dict[str, Any] = {"deep": partial(_against, "llama-deep", _DDP, "", 1.25, None)}
    if precision == "bf16":
        measures["bf16"] = partial(_against, "llama-deep", "ddp", "--precision bf16", 1.3, None)
    measures["compiled"] = partial(_against, "llama-deep", "ddp", f"--precision {precision} --compile", 1.3, None)
    measures["wide"] = partial(_against, "llama-wide", "ddp accelerate megatron", "", 1.5, None)
    measures["moe"] = partial(_against, "moe-small", "ddp accelerate fsdp2", "", 1.3, 0.7)
    measures["memory"] = partial(_against, "smollm2", "ddp megatron", "--steps 3", None, 0.55)
    measures["lora"] = _lora
    if text:
        measures["speedrun"] = partial(_speedrun, text.absolute())
    return measures | {"start": _start}


def _results(command: str, out: Path) -> Any:
    subprocess.run(
        [sys.executable, "-m", *shlex.split(command), "--out", out], cwd=_ROOT, stdout=sys.stderr, check=False
    )
    return json.loads((out / "results.json").read_text())["results"]


def _against(
    workload: str, peers: str, flags: str, speed: float | None, memory: float | None, out: Path
) -> Iterator[Figure]:
    command = f"benchmarks --device cpu --workloads {workload} --peers {peers} --repeats 1 --together 3 --steps 12"
    (comparison,) = _results(f"{command} {flags}", out)
    colo, *others = comparison["summary"]
    if colo["name"] != "colo" or not others or colo["agrees"] is False:
        raise SystemExit(f"On {workload}, a contender failed or learned something else. See {out}.")
    if speed:
        fastest = min(others, key=lambda row: row["time_vs_first"])
        what = f"{workload} {flags}".strip() + f": speed against {fastest['name']}"
        yield Figure(what, fastest["time_vs_first"], speed, True, fastest["time_vs_first_quartiles"])
    if memory:
        yield Figure(f"{workload}: memory against the leanest peer", colo["memory_vs_leanest_peer"], memory, False)


def _lora(out: Path) -> Iterator[Figure]:
    packed = "data.pack=true data.seq_len=448 train.batch_size=2"  # about as many tokens as the 8 rows have
    *variants, _ = _results(f"benchmarks.trainers lora --device cpu --steps 6 --colo '' '{packed}'", out).values()
    for name, colo in zip(("LoRA", "LoRA, packed"), variants, strict=True):
        yield Figure(f"{name}: speed against Trainer with PEFT", colo["speed"], 1.5, True, colo["speed_quartiles"])
        yield Figure(f"{name}: memory against it", colo["memory"], 0.6, False)


def _speedrun(text: Path, out: Path) -> Iterator[Figure]:
    def is_reached(row: dict[str, Any]) -> bool:
        return row.get("val_loss", _NANOGPT_LOSS + 1) <= _NANOGPT_LOSS

    with tempfile.TemporaryDirectory() as cache:
        seconds = _seconds_until(is_reached, ["experiment=speedrun", f"data.path={text}"], out, cache)
    yield Figure(f"Seconds to a validation loss of {_NANOGPT_LOSS}", seconds, 45, False)


def _start(out: Path) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        for when, target in (("first", 12), ("second", 7)):
            seconds = _seconds_until(lambda _: True, ["mesh=2x4", "precision=bf16"], out / when, cache)
            yield Figure(f"mesh=2x4 precision=bf16: seconds to the first step, the {when} time", seconds, target, False)


def _seconds_until(is_reached: Callable[[dict[str, Any]], bool], overrides: list[str], out: Path, cache: str) -> float:
    """From the command to such a line of its metrics, or infinity if the run ends without one."""
    command = [sys.executable, "train.py", *overrides, "device=cpu", f"hydra.run.dir={out}"]
    environment = os.environ | {"COLO_CACHE_DIR": cache, "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    started_at = time.monotonic()
    with subprocess.Popen(command, cwd=_ROOT, env=environment, stdout=sys.stderr) as process:
        while True:
            has_ended = process.poll() is not None
            with suppress(FileNotFoundError):
                whole_lines = (out / "metrics.jsonl").read_text().split("\n")[:-1]
                if any(is_reached(json.loads(line)) for line in whole_lines):
                    seconds = time.monotonic() - started_at
                    process.send_signal(signal.SIGTERM)
                    return seconds
            if has_ended:
                return float("inf")
            time.sleep(_POLL_S)


def _cells(figure: Figure) -> list[str]:
    spread = " ({:.2f} to {:.2f})".format(*figure.spread) if figure.spread else ""
    bound = "or more" if figure.higher_is_better else "or less"
    return [
        figure.what,
        f"{figure.value:.3g}{spread}",
        f"{figure.target} {bound}",
        "holds" if figure.holds else "missed",
    ]


if __name__ == "__main__":
    sys.exit(main())
