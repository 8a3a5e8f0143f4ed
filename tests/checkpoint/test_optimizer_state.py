"""Optimizers that keep more than tensors resume on the path of an unbroken plain loop."""

import collections
from functools import partial

import pytest
import torch
import transformers

from colo.checkpoint import CheckpointSettings, folder
from colo.optim import Constant
from colo.parallel import Zero
from colo.pipeline import OneFOneB
from tests.job import jobs
from tests.job.jobs import assert_matches, exported, make_data, make_job, metrics, run


def with_gradients(group):
    return [weight for weight in group["params"] if weight.grad is not None]


class Counting(torch.optim.Optimizer):
    """SGD whose step shrinks with a count of steps, which it keeps in `place`."""

    elementwise = True

    def __init__(self, parameters, place, lr=0.5, gain=1.0):
        super().__init__(parameters, {"lr": lr, "gain": gain, "shape": lambda count: count**-0.5})
        self.place, self.count, self.history, self.generator = place, 0, [], torch.Generator().manual_seed(1)

    @torch.no_grad()
    def step(self):
        self.count += 1
        self.history.append(torch.rand((), generator=self.generator).item())
        self.state["count"] = self.state.get("count", 0) + 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["tensor"] = group.get("tensor", torch.zeros(())) + 1
            for weight in with_gradients(group):
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                counts = {
                    "weight": state["count"],
                    "group": group["count"],
                    "group tensor": group["tensor"].item(),
                    "optimizer": self.count,
                    "draws": 1 + sum(self.history),
                    "shared state": self.state["count"],
                }
                weight.sub_(weight.grad, alpha=group["lr"] * group["gain"] * group["shape"](counts[self.place]))


class Averaging(torch.optim.Optimizer):
    """Steps by the mean of the last three gradients, which it keeps deep inside its state."""

    elementwise = True

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in with_gradients(group):
                recent = self.state[weight].setdefault("a/b", {0.9: collections.deque(maxlen=3)})[0.9]
                recent.append(weight.grad.clone())
                weight.sub_(sum(recent) / len(recent), alpha=group["lr"])


class Wrapper(torch.optim.Optimizer):
    """Has its state in another optimizer, as Lookahead does."""

    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters, lr=0.3, momentum=0.9)
        super().__init__(self.inner.param_groups, self.inner.defaults)

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


SHARDED, STAGES = {"mesh": 2, "parallel": Zero()}, {"mesh": 2, "pipeline": OneFOneB()}
CASES = {
    "adafactor": (partial(transformers.Adafactor, lr=0.01, relative_step=False), {}, {}),
    "a count for each weight": (partial(Counting, place="weight"), STAGES, {}),
    "a count in the group": (partial(Counting, place="group"), SHARDED, STAGES),
    "a tensor in the group": (partial(Counting, place="group tensor"), {}, {}),
    "a count on the optimizer": (partial(Counting, place="optimizer"), {}, {}),
    "a generator and a list on the optimizer": (partial(Counting, place="draws"), {}, {}),
    "a count of no weight": (partial(Counting, place="shared state"), {}, {}),
    "tensors in containers": (Averaging, SHARDED, STAGES),
    "a wrapper": (Wrapper, {}, {}),
}


@pytest.mark.parametrize(("optimizer", "before", "after"), CASES.values(), ids=CASES)
def test_three_steps_and_three_more_match_an_unbroken_plain_loop(tmp_path, optimizer, before, after):
    data, first, second = make_data(tmp_path), tmp_path / "first", tmp_path / "second"
    run(make_job(first, data, optim=optimizer, every=3, **before))
    run(make_job(second, data, optim=optimizer, resume=str(first / "checkpoints/step-000003"), **after))
    model, losses, _ = jobs.plain_training(6, optimizer)
    assert_matches(metrics(second, "loss"), losses)
    assert_matches(exported(second), dict(model.state_dict()))


class Hoarding(Counting):
    """Keeps its last gradients in the group, where nothing says which weight's shard each one is."""

    def step(self):
        super().step()
        for group in self.param_groups:
            group["last"] = [weight.grad.clone() for weight in with_gradients(group)]


def test_shards_that_are_kept_in_a_group_are_reported_and_a_resumed_run_inherits_that(tmp_path):
    job = partial(make_job, data=make_data(tmp_path), optim=partial(Hoarding, place="group"))
    assert run(job(tmp_path / "whole", steps=1))["differences"] == []
    (difference,) = run(job(tmp_path / "sharded", steps=2, **SHARDED))["differences"]
    assert "differs from one device" in difference and "'last'" in difference
    assert run(job(tmp_path / "sharded", steps=3))["differences"] == [difference]


def test_an_optimizer_that_finds_its_own_rate_trains_and_resumes(tmp_path):
    data = make_data(tmp_path)
    for steps in (2, 4):
        run(make_job(tmp_path, data, optim=transformers.Adafactor, steps=steps, clip_norm=None))
    torch.manual_seed(0)
    model, rows = jobs.Net(), jobs.make_rows(16)
    optimizer = transformers.Adafactor(model.parameters())
    for step in range(4):
        optimizer.zero_grad()
        jobs.plain_loss(model, rows[4 * step : 4 * step + 4]).backward()
        optimizer.step()
    assert_matches(exported(tmp_path), dict(model.state_dict()))


@pytest.mark.parametrize("setting", ["lr", "gain"])
def test_a_groups_settings_come_from_the_resumed_runs_own_config(tmp_path, setting):
    job = partial(make_job, tmp_path, make_data(tmp_path), lr_schedule=Constant())
    run(job(optim=partial(Counting, place="group"), steps=2))
    before = exported(tmp_path)
    run(job(optim=partial(Counting, place="group", **{setting: 0.0}), steps=4))
    torch.testing.assert_close(exported(tmp_path), before, rtol=0, atol=0)


def test_a_checkpoint_with_only_tensors_warns_unless_the_optimizer_is_torchs(tmp_path, monkeypatch, caplog):
    def as_the_first_release(path, content, files, commit=folder.commit):
        commit(path, content, {name: entry for name, entry in files.items() if name != "optimizer.pickle"})

    monkeypatch.setattr(folder, "commit", as_the_first_release)
    job = partial(make_job, data=make_data(tmp_path), checkpoint=CheckpointSettings())
    for steps in (1, 2):
        run(job(tmp_path / "torch", steps=steps))
    assert "differs" not in caplog.text
    for steps in (1, 2):
        run(job(tmp_path / "own", steps=steps, optim=partial(Counting, place="group")))
    assert "If Counting keeps other state" in caplog.text
