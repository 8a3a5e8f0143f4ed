"""A model that gets into trouble on request, and commands that train it."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from colo.comm import pool
from colo.engine import Engine
from colo.models import Tiny

VOCAB = 16


class Bigram(nn.Module):
    """On `rank`, its `at`-th training step meets `trouble`. Each rank leaves a note of its process in the cwd."""

    def __init__(self, trouble: str = "", rank: int = 1, at: int = 2, inner: nn.Module | None = None):
        super().__init__()
        self.embed, self.inner, self.head = nn.Embedding(VOCAB, 8), inner or nn.Identity(), nn.Linear(8, VOCAB)
        self.trouble, self.rank, self.at, self.calls = os.environ.get("TROUBLE", trouble), rank, at, 0
        if self.trouble == "slow-start":
            Path("troubled").touch()
            time.sleep(600)

    def forward(self, input_ids, labels):
        if self.training and dist.is_initialized():
            self.calls += 1
            if self.calls == 1:
                leave_note()
            if self.calls >= self.at and dist.get_rank() == self.rank:
                meet(self.trouble)
        logits = self.head(self.inner(self.embed(input_ids)))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class HangingTiny(Tiny):
    """Rank 1 never begins its second step. A pipeline runs a captured graph, so `forward` is no place to hang."""

    def build(self, *args):
        step = Engine.step

        def step_or_hang(engine, batch):
            if engine.steps == 1 and dist.get_rank() == 1:
                time.sleep(600)
            return step(engine, batch)

        Engine.step = step_or_hang
        return super().build(*args)


def note_reads():
    """From now on this process lists each data or cache file that it opens, in a file named after its rank."""

    def on_event(event, args):
        if event == "open" and str(args[0]).endswith((".jsonl", ".values")) and "metrics" not in str(args[0]):
            mapping = "numpy" in sys._getframe(1).f_code.co_filename
            with open(f"reads{os.environ['RANK']}", "a") as notes:
                notes.write("" if mapping else f"{args[0]}\n")

    sys.addaudithook(on_event)


def handle_warnings_as_submitit_does():
    """Its handler requeues the job and exits. This one notes the checkpoints that the requeued job would find."""

    def requeue(number, frame):
        Path("requeued").write_text(" ".join(path.name for path in Path().glob("**/checkpoints/*")))
        sys.exit(77)

    signal.signal(signal.SIGUSR2, requeue)


def leave_note():
    listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    note = {"pid": os.getpid(), "threads": torch.get_num_threads(), "listening": listening}
    # Memory from the pool is not torch's own, so torch cannot resize it.
    note["pooled"] = not pool.empty((2**16,), torch.empty(0)).untyped_storage().resizable()
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(note))


def meet(trouble):
    if trouble:
        Path("troubled").touch()
    if trouble == "raise":
        raise ValueError("the first cause")
    if trouble == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if trouble == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if trouble == "hang":
        time.sleep(600)
    if trouble == "crawl":
        time.sleep(0.1)
    while trouble == "wait" and not Path("go").exists():
        time.sleep(0.02)


def write_rows(path, seed=0):
    rows = torch.randint(VOCAB, (40, 8), generator=torch.Generator().manual_seed(seed)).tolist()
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def command(folder, *more):
    """To be run with `cwd=folder`: its data path is relative."""
    if not (folder / "rows.jsonl").exists():
        write_rows(folder / "rows.jsonl")
    model = ("model=custom", "model._target_=tests.cli.jobs.Bigram", "parallel=ddp", "device=cpu")
    loop = ("train.steps=3", "train.batch_size=4", "train.micro_batches=1", "train.log_every=1", "train.sample=false")
    logger = () if any(arg.startswith("logger") for arg in more) else ("logger=none",)
    return (*model, "data.path=rows.jsonl", "data.val_fraction=0.1", *loop, *logger, *more)


def after_calling(function, folder):
    """An override with which the command's own process calls a function of this module before it starts the job."""
    (folder / "hooked.py").write_text(f"from tests.cli.jobs import Bigram, {function}\n{function}()\n")
    return "model._target_=hooked.Bigram"


def note(folder, rank):
    return json.loads((folder / f"rank{rank}.json").read_text())


def summary(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def losses(run_dir):
    return [json.loads(line)["loss"] for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def assert_same_losses(actual, expected):
    torch.testing.assert_close(losses(actual), losses(expected), rtol=1e-5, atol=2e-5)
