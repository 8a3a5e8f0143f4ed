"""Take two steps of a job on its ranks, and the same two in plain PyTorch."""

import torch

from colo.engine.setup import Setup
from colo.job import Job, TrainSettings, get_ready
from colo.optim import SGD, Constant
from tests.harness import run_on_ranks
from tests.parity import CLUSTER, close

ROWS, RATE = 6, 0.2
LAYOUTS = {
    "ddp": {"mesh": 2, "parallel": "ddp", "micro_batches": 2},
    "zero": {"mesh": 2, "parallel": "zero", "recompute": True},
    "tp": {"mesh": "1x2", "parallel": "tp"},
    "pipeline": {"mesh": 2, "pipeline": "1f1b"},
    "fsdp": {"mesh": 2, "parallel": "fsdp"},
    "auto": {"mesh": "2x2"},
}


def job_for(folder, model, task, data, layout, train=None, **settings):
    setup = Setup(cluster=CLUSTER, device="cpu", **LAYOUTS.get(layout, {"parallel": "ddp"}) | settings)
    train = TrainSettings(**{"steps": 2, "batch_size": ROWS, "log_every": 1, "sample": False, **(train or {})})
    parts = {"optim": SGD(lr=RATE, momentum=0.0), "lr_schedule": Constant(), "run_dir": folder / "run"}
    return Job(setup=setup, model=model, task=task, data=data, train=train, **parts)


def _two_steps(ready):
    engine = ready.start_engine(ready.build_model())
    start, steps = engine.state_dict(), []
    for position in (0, ROWS):
        result = engine.backward(ready.corpus.train_batch(position, ROWS))
        gradients = {name: gradient for name, gradient in engine.full_gradients() if gradient is not None}
        steps.append((result.loss.item(), gradients, {name: each.item() for name, each in result.metrics.items()}))
        engine.update()
    assert not engine.differences
    return start, steps


def two_steps(job):
    """The `Ready`, the starting weights, and each step's loss, gradients and metrics."""
    ready = get_ready(job)
    ranks = job.setup.mesh.size
    return ready, *(_two_steps(ready) if ranks == 1 else run_on_ranks(ranks, _two_steps, ready)[0])


def assert_steps_match(steps, parameters, loss_at):
    """`loss_at(step)` is the oracle's loss, and `parameters` are those that it trains, under colo's names."""
    for number, (loss, gradients, _) in enumerate(steps):
        expected = loss_at(number)
        close(loss, expected.item(), f"loss of step {number}")
        found = torch.autograd.grad(expected, list(parameters.values()))
        close(gradients, dict(zip(parameters, found, strict=True)), f"gradients of step {number}")
        with torch.no_grad():
            for parameter, gradient in zip(parameters.values(), found, strict=True):
                parameter -= RATE * gradient
