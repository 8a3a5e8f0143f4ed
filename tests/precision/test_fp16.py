"""fp16 with a dynamic loss scale."""

import copy
import dataclasses
import json

import pytest
import torch
from torch import nn

import colo
from colo.precision import FP16
from tests.harness import run_on_ranks
from tests.job import jobs
from tests.parity import start
from tests.precision.test_updates import Dot
from tests.reference import adamw, make_batch, make_model, sgd, train_plainly


def _close_to_fp32(name, settings):
    model, batch = make_model(name), make_batch(name, 6, padded=name == "gpt2")
    plain = copy.deepcopy(model)
    before = copy.deepcopy(plain.state_dict())
    ((loss, norm),), gradients = train_plainly(plain, [batch], clip_norm=0.2)
    engine = start(model, batch, precision=FP16(initial_scale=4096), clip_norm=0.2, **settings)
    result = engine.backward(batch)
    error = sum((gradient - gradients[key]).square().sum() for key, gradient in engine.full_gradients()).sqrt()
    # fp16 keeps 11 bits, so a gradient that is right differs by about a thousandth, and one in fp32 by nothing.
    assert 1e-5 < error / norm < 0.004
    assert (result.loss.item(), result.grad_norm.item()) == pytest.approx((loss, norm), rel=1e-3)
    engine.update()
    ours, theirs = (
        torch.cat([(after[key] - before[key]).flatten() for key in before])
        for after in (engine.state_dict(), plain.state_dict())
    )
    assert (ours - theirs).norm() < 0.004 * theirs.norm()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {"parallel": "ddp", "micro_batches": 2}),
        ("llama", {"parallel": "fsdp"}),
        ("llama", {"parallel": "zero", "offload": "disk", "recompute": True}),
        ("gpt2", {"parallel": "tp"}),
        ("llama", {"parallel": "auto", "pipeline": "zero_bubble"}),
    ],
)
def test_fp16_gradients_and_clipped_updates_are_close_to_fp32(name, settings):
    run_on_ranks(2, _close_to_fp32, name, {"mesh": "2", **settings})


class Faint(nn.Linear):
    def forward(self, x):
        return 1e-7 * super().forward(x).float().mean()


def test_the_scale_saves_gradients_that_fp16_cannot_hold():
    torch.manual_seed(0)
    model, batch, norms = Faint(8, 8, bias=False), {"x": torch.rand(4, 8)}, []
    ((_, expected),), _ = train_plainly(copy.deepcopy(model), [batch])
    for scale in (1, 65536):
        engine = colo.prepare(copy.deepcopy(model), sgd, precision=FP16(initial_scale=scale), device="cpu")
        norms.append(engine.step(batch).grad_norm.item())
    assert norms == [0, pytest.approx(expected, rel=1e-3)]


class Product(Dot):
    def forward(self, x):
        return nn.functional.linear(x, self.weight).float().sum((1, 2)).mean()


def _overflows_on_one_rank(parallel):
    """The scale of each step, and the weights, beside those of torch's GradScaler."""
    plain = Product(torch.zeros(2, 2))
    engine = colo.prepare(copy.deepcopy(plain), adamw, precision=FP16(256, 2), parallel=parallel, device="cpu")
    optimizer, scaler = adamw(plain.named_parameters()), torch.amp.GradScaler("cpu", 256, growth_interval=2)
    for size in (1, 1, 1, 4096, 1, 1, 1):
        batch = {"x": torch.tensor([[[1.0, 0.0]], [[0.0, size]]])}
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(plain(**batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        # colo's products give an fp32 gradient for the weight, so only one for an activation can overflow.
        engine.step(batch if size == 1 else {"x": batch["x"] * torch.tensor([1, torch.inf])[:, None, None]})
        assert engine.loss_scale.value.item() == scaler.get_scale()
    torch.testing.assert_close(engine.state_dict()["weight"], plain.weight.detach(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("parallel", ["ddp", "zero", "fsdp"])
def test_all_ranks_skip_a_step_and_move_the_scale_as_grad_scaler_does(parallel):
    run_on_ranks(2, _overflows_on_one_rank, parallel)


def test_a_run_survives_overflows_and_resumes_with_its_scale(tmp_path):
    data, precision = jobs.make_data(tmp_path), FP16(initial_scale=2**24, growth_interval=3)
    whole = jobs.make_job(tmp_path / "whole", data, precision=precision, steps=14, every=9)
    jobs.run(whole)
    jobs.run(
        dataclasses.replace(whole, run_dir=tmp_path / "resumed", resume=str(whole.run_dir / "checkpoints/step-000009"))
    )
    rows = jobs.metrics(whole.run_dir)
    scales = [row["loss_scale"] for row in rows]
    assert scales[:2] == [2**23, 2**22] and "grad_norm" not in rows[0] and max(scales[9:]) > scales[8]
    assert jobs.metrics(tmp_path / "resumed", "loss_scale") == scales
    torch.testing.assert_close(jobs.exported(tmp_path / "resumed"), jobs.exported(whole.run_dir), rtol=0, atol=0)
    json.dumps(rows, allow_nan=False)


def test_a_gradient_that_no_scale_makes_finite_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TROUBLE", "nan-gradient 1")
    job = jobs.make_job(tmp_path, jobs.make_data(tmp_path, rows=4), net=jobs.Troubled, precision=FP16(4), steps=30)
    with pytest.raises(colo.ColoError, match="Step 10 has a loss of"):
        jobs.run(job)
