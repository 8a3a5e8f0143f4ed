"""Trains on a corpus under each layout, and compares with a plain loop over rows that the test lists itself."""

from functools import partial

import pytest
import torch

from colo.optim import SGD, Constant
from colo.parallel import DDP, TensorParallel, Zero
from colo.pipeline import OneFOneB
from tests.job import jobs

LAYOUTS = {
    "ddp": {"mesh": 2, "parallel": DDP()},
    "zero": {"mesh": 2, "parallel": Zero()},
    "tp": {"mesh": "1x2", "parallel": TensorParallel()},
    "pipeline": {"mesh": 2, "pipeline": OneFOneB(), "micro_batches": 2},
}
on_each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def assert_trains_as_plainly(run_dir, data, rows, val_rows, layout):
    steps = len(rows) // jobs.BATCH
    summary = jobs.run(jobs.make_job(run_dir, data, optim=SGD(lr=0.5, momentum=0.9), steps=steps, **layout))
    model, losses, norms = jobs.plain_training(steps, partial(torch.optim.SGD, lr=0.5, momentum=0.9), rows)
    trained = [row for row in jobs.metrics(run_dir) if "grad_norm" in row]
    jobs.assert_matches([row["loss"] for row in trained], losses)
    jobs.assert_matches([row["grad_norm"] for row in trained], norms)
    jobs.assert_matches(jobs.exported(run_dir), dict(model.state_dict()))
    jobs.assert_matches(summary["val_loss"], jobs.plain_loss(model, val_rows).item())


def assert_resumes_on_other_meshes(folder, data, stops=(3, 8, 12)):
    """A run that stops twice, and goes on under another layout each time, ends as an unbroken one."""
    settings = {"optim": SGD(lr=0.5), "lr_schedule": Constant(), "eval_at_start": False}
    jobs.run(jobs.make_job(folder / "unbroken", data, steps=stops[-1], **settings))
    for steps, layout in zip(stops, (LAYOUTS["zero"], {}, LAYOUTS["pipeline"]), strict=True):
        jobs.run(jobs.make_job(folder / "broken", data, steps=steps, **settings, **layout))
    assert jobs.metrics(folder / "broken", "tokens") == jobs.metrics(folder / "unbroken", "tokens")
    jobs.assert_matches(jobs.metrics(folder / "broken", "loss"), jobs.metrics(folder / "unbroken", "loss"))
    jobs.assert_matches(jobs.exported(folder / "broken"), jobs.exported(folder / "unbroken"))


def unpadded_rows(batch):
    if "attention_mask" not in batch:
        return batch["input_ids"].tolist()
    return [ids[mask == 1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
