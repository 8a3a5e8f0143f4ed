"""A small model, its data, jobs that train it, and the same training in plain PyTorch."""

import dataclasses
import json
import math
import os
import resource
import signal
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from colo.checkpoint import CheckpointSettings
from colo.data import Data
from colo.engine.setup import Setup
from colo.job import Job, TrainSettings, get_ready
from colo.job.trainer import train
from colo.models import Custom
from colo.optim import AdamW, Cosine
from colo.parallel import DDP
from colo.precision import FP32
from colo.tasks import CausalLM
from colo.tensor import Mesh
from tests.harness import run_on_ranks

VOCAB, BATCH = 131, 4


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.drop(self.down(F.gelu(self.up(self.norm(x)))))


class Net(nn.Module):
    """A language model with a tied head, a buffer, and sizes that do not divide evenly."""

    def __init__(self, width=12, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(2))
        self.head = nn.Linear(width, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.2)
        self.register_buffer("gain", torch.rand(width) + 0.5)

    def forward(self, input_ids, labels, attention_mask=None):
        x = self.embed(input_ids) * self.gain
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Troubled(Net):
    """Meets the trouble that $TROUBLE names, as "<kind> <step>". With the rows in file order, it knows the step."""

    def __init__(self):
        super().__init__()
        self.kind, step = os.environ.get("TROUBLE", "none 0").split()
        self.step = int(step)
        if self.kind in ("kill-in-save", "full-disk"):
            sys.addaudithook(self.on_audit)

    def on_audit(self, event, args):
        if event == "open" and f"step-{self.step:06d}.partial/" in str(args[0]):
            if self.kind == "full-disk":
                resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))
            elif ".metadata" in str(args[0]):
                os.killpg(0, signal.SIGKILL)

    def forward(self, input_ids, labels, attention_mask=None):
        loss = super().forward(input_ids, labels)
        if self.kind == "slow" and Path("slow").exists():
            time.sleep(0.3)
        if not self.training or self.step * BATCH not in input_ids[:, 0]:
            return loss
        if self.kind == "slow":
            Path("pid").write_text(str(os.getpid()))
            Path("pid").rename("slow")
        if self.kind == "raise":
            raise ValueError("a bad row")
        if self.kind == "pause":
            Path("paused").touch()
            time.sleep(600)
        if self.kind == "nan-gradient":
            return loss + (self.blocks[0].up.bias * 0).sum().sqrt()
        return loss * math.nan if self.kind == "nan-loss" else loss


def make_rows(count, seed=0):
    """Rows of unequal length. Row i, from 1, starts with the token i."""
    generator = torch.Generator().manual_seed(seed)
    return [[i, *torch.randint(VOCAB, (3 + i % 5,), generator=generator).tolist()] for i in range(1, count + 1)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return str(path)


def make_data(folder, rows=120, val_rows=0, shuffle=False):
    path = write_rows(folder / "train.jsonl", make_rows(rows))
    if not val_rows:
        return Data(path=path, val_fraction=0, shuffle=shuffle, seq_len=16)
    val_path = write_rows(folder / "val.jsonl", make_rows(val_rows, seed=1))
    return Data(path=path, val_path=val_path, shuffle=shuffle, seq_len=16)


def make_job(run_dir, data, *, net=Net, dropout=None, mesh=1, every=None, keep=None, **settings):
    """`settings` may be those of Setup, TrainSettings or Job."""

    def pick(kind, **defaults):
        names = {field.name for field in dataclasses.fields(kind)}
        return kind(**defaults | {name: settings.pop(name) for name in list(settings) if name in names})

    return pick(
        Job,
        setup=pick(Setup, mesh=Mesh.parse(mesh), parallel=DDP(), precision=FP32(), clip_norm=1.0, device="cpu"),
        train=pick(TrainSettings, steps=6, batch_size=BATCH, log_every=1, sample=False),
        model=Custom(partial(net, dropout=dropout) if dropout else net),
        task=CausalLM(),
        data=data,
        optim=AdamW(lr=0.01),
        lr_schedule=Cosine(),
        run_dir=run_dir,
        checkpoint=CheckpointSettings(every=every, keep=keep),
    )


def run(job, entry=train):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as on the ranks; a second thread only spins on a model this small
    try:
        ready, ranks = get_ready(job), job.setup.mesh.size
        return entry(ready) if ranks == 1 else run_on_ranks(ranks, entry, ready)[0]
    finally:
        torch.set_num_threads(threads)


def cli_args(folder, *more):
    data = make_data(folder)
    model = ("model=custom", "model._target_=tests.job.jobs.Troubled", "parallel=ddp", "device=cpu", "logger=none")
    rows = (f"data.path={data.path}", "data.val_fraction=0", "data.shuffle=false", "data.seq_len=16")
    loop = (f"train.batch_size={BATCH}", "train.log_every=1", "optim.lr=0.01", f"hydra.run.dir={folder / 'run'}")
    return (*model, *rows, *loop, *more)


def metrics(run_dir, key=None):
    rows = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    return rows if key is None else [row[key] for row in rows]


def summary_of(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def exported(run_dir):
    return load_file(run_dir / "export" / "model.safetensors")


def saved_names(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def plain_loss(model, rows):
    pad = partial(nn.utils.rnn.pad_sequence, [torch.tensor(row) for row in rows], batch_first=True)
    return model(pad(padding_value=0), pad(padding_value=-100))


def plain_training(steps, make_optimizer=None, rows=None):
    """What `make_job`'s defaults ask for, with no colo code. Returns the model, the losses and the norms."""
    torch.manual_seed(0)
    model, rows = Net(), rows or make_rows(120)
    optimizer = (make_optimizer or partial(torch.optim.AdamW, lr=0.01))(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses, norms = [], []
    for step in range(steps):
        optimizer.zero_grad()
        loss = plain_loss(model, rows[step * BATCH : (step + 1) * BATCH])
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        scheduler.step()
    return model, losses, norms


def assert_matches(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-5)
