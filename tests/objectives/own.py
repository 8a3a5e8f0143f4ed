"""A user's own dataset, collate functions, model and callbacks."""

import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn


class Series:
    """Rows of unequal length, with noise from all three global generators. Each read is noted in `log`."""

    def __init__(self, rows=20, log=None, fails_at=None):
        self.values = [torch.randn(2 + row % 7, 3) for row in range(rows)]
        self.log, self.fails_at = log, fails_at

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        if torch.distributed.is_initialized() and self.log:
            with open(f"{self.log}.{torch.distributed.get_rank()}", "a") as log:
                log.write(f"{index}\n")
        if index == self.fails_at:
            raise KeyError("a lost row")
        noise = torch.randn(()) + np.random.normal() + random.random()
        return {"x": self.values[index] + 0.1 * noise, "row": index}


def pad(rows):
    """Time comes first, and `scale` is shared by all rows."""
    x = nn.utils.rnn.pad_sequence([row["x"] for row in rows])
    return {"x": x, "row": torch.tensor([row["row"] for row in rows]), "scale": torch.tensor([1.0, 2.0, 3.0])}


def pad_with_noise(rows):
    batch = pad(rows)
    return batch | {"x": batch["x"] + torch.randn_like(batch["x"])}


def pad_and_mix(rows):
    batch = pad(rows)
    return batch | {"x": batch["x"] + batch["x"].roll(1, 1)}


def pad_badly(rows):
    if any(row["row"] == 17 for row in rows):
        raise KeyError("a lost row")
    return pad(rows)


def join(rows):
    return torch.cat([row["x"] for row in rows])


class Reader(nn.Module):
    """Its mean runs over the padding too, so it tells how far a batch was padded."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, row, scale):
        predicted = self.layers(x * scale).mean(0)[:, 0]
        return {"loss": (predicted - row / 10).square().mean(), "mean_row": row.float().mean()}


class Diary:
    """Notes each event, and counts the steps that it has seen in all its runs."""

    def __init__(self, stop_at=None, kill_at=None, fail_at=None):
        self.stop_at, self.kill_at, self.fail_at = stop_at, kill_at, fail_at
        self.seen = 0

    def note(self, run, *event):
        with open(run.folder / f"events.{run.rank}", "a") as file:
            file.write(json.dumps([*event, run.step]) + "\n")

    def on_start(self, run):
        run.folder.mkdir(parents=True, exist_ok=True)
        self.note(run, "start")

    def on_step(self, run, result):
        self.seen += 1
        self.note(run, "step")
        if run.step % 2 == 0:
            run.log(seen=self.seen, twice=2 * result.loss)
        if run.step == self.stop_at and run.rank == 1:
            run.stop()
        if run.step == self.fail_at and run.rank == 1:
            raise KeyError("a lost row")
        if run.step == self.kill_at and run.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_evaluation(self, run, figures):
        self.note(run, "evaluation")
        run.log(val_score=-abs(run.step - 2) - run.rank)

    def on_save(self, run, path):
        self.note(run, "save", Path(path, ".metadata").is_file())

    def on_end(self, run):
        self.note(run, "end")
        run.log(last_word=7)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]
