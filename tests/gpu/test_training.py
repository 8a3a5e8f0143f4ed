"""The engine's CUDA branches under the stand-in, against plain PyTorch on the CPU."""

import contextlib
import copy
import json
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import colo
from benchmarks.pretend_cuda import gpu
from colo.kernels import triton_launch
from colo.optim import SGD, AdamW
from colo.precision import fused_adamw
from tests.cli_harness import TINY
from tests.gpu import train
from tests.gpu.stand_in import run_on_gpus
from tests.harness import run_on_ranks
from tests.parity import assert_matches, start
from tests.reference import make_batch, make_model, train_plainly

# Fused, as the command line's is. Any other optimizer makes the host wait to learn whether the gradient is finite.
sgd = SGD(momentum=0.5, weight_decay=0.01)


def _model_and_batches(name):
    """The second step is steady, and its rows do not divide evenly."""
    return make_model(name), [make_batch(name, 8), make_batch(name, 7, seed=1)]


def _run(function, name, settings, **options):
    settings = {"mesh": "2", **settings}
    return run_on_gpus(colo.Mesh.parse(settings["mesh"]).size, function, name, settings, **options)


def _shards(engine):
    """This rank's weights, keyed so that the replicas of a shard have the same key."""
    shards = {}
    for name, shard in engine.shards().items():
        place = shard.spec.mesh.coordinates()
        shards[name, tuple(place[axis] for axis in shard.spec.split_axes)] = shard.read().cpu()
    return shards


def assert_replicas_are_bit_equal(ranks):
    first_seen = {}
    for shards in ranks:
        for key, values in shards.items():
            assert torch.equal(first_seen.setdefault(key, values), values), f"the replicas of {key} differ"


def _matches_in_fp32(name, settings):
    model, batches = _model_and_batches(name)
    return _shards(assert_matches(model, batches, **{"optimizer": sgd, "device": "cuda", "clip_norm": 0.2, **settings}))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("awkward", {"parallel": "ddp", "micro_batches": 2}),
        ("stack", {"parallel": "fsdp"}),
        ("stack", {"parallel": "zero", "offload": "host"}),
        ("stack", {"parallel": "tp", "mesh": "2x2"}),
        ("awkward", {"pipeline": "1f1b", "micro_batches": 3}),
        ("stack", {"pipeline": "interleaved", "micro_batches": 2}),
        ("stack", {"pipeline": "zero_bubble", "micro_batches": 2}),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else value,
)
def test_fp32_matches_one_process_and_replicas_stay_bit_equal(name, settings):
    assert_replicas_are_bit_equal(_run(_matches_in_fp32, name, settings))


def _matches_under_adamw():
    settings = {"mesh": "2", "parallel": "zero", "optimizer": AdamW(), "weights_within": {"rtol": 1e-5, "atol": 1e-4}}
    _matches_in_fp32("awkward", settings)
    return gpu.current().triton_launches


def test_the_triton_update_matches_torchs_adamw():
    pytest.importorskip("triton")
    # colo falls back on torch's optimizer if its kernel fails, which would match too.
    assert min(run_on_gpus(2, _matches_under_adamw)) >= 2  # one in each step


def _relative_error(actual, expected):
    error = sum((actual[name] - values).square().sum() for name, values in expected.items())
    return (error / sum(values.square().sum() for values in expected.values())).sqrt().item()


def _close_in_16_bits(name, settings):
    model, batches = _model_and_batches(name)
    plain, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    _, gradients = train_plainly(plain, batches, sgd, clip_norm=0.2)
    engine = start(model, batches[0], sgd, device="cuda", clip_norm=0.2, **settings)
    engine.backward(batches[0])
    # bf16 keeps 8 bits, so a gradient that is right differs by about a percent, and one in fp32 by nothing.
    assert 1e-4 < _relative_error(dict(engine.full_gradients()), gradients) < 0.03
    engine.update()
    engine.step(batches[1])
    changes = [{key: end[key] - before[key] for key in before} for end in (engine.state_dict(), plain.state_dict())]
    assert _relative_error(*changes) < 0.03
    return _shards(engine)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"precision": "bf16", "parallel": "auto"}),
        ("stack", {"precision": "bf16", "parallel": "zero", "offload": "disk", "recompute": True}),
        ("stack", {"precision": "bf16_master", "pipeline": "gpipe", "micro_batches": 2}),
        ("stack", {"precision": "fp16", "parallel": "zero"}),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else value,
)
def test_16_bits_are_close_to_fp32_and_replicas_stay_bit_equal(name, settings):
    assert_replicas_are_bit_equal(_run(_close_in_16_bits, name, settings, noise=0.25))


def _command(arguments):
    dist.destroy_process_group()
    sys.argv[1:] = arguments
    with pytest.raises(SystemExit) as end:
        train.main()
    return end.value.code


def test_the_command_line_trains_and_lowers_its_loss(tmp_path):
    arguments = [*TINY, "mesh=2", "parallel=zero", "precision=bf16", "logger=none", f"hydra.run.dir={tmp_path}"]
    assert run_on_ranks(1, _command, arguments, pool="command line") == [0]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["val_loss"] < summary["initial_val_loss"]


def _when_one_rank_fails(module):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton_launch, "_is_turned_off", False))
        stack.enter_context(mock.patch.object(triton_launch, "_runs_here", triton_launch._runs_here.__wrapped__))
        if dist.get_rank():
            stack.enter_context(mock.patch(f"colo.kernels.{module}.launch", side_effect=RuntimeError("no compiler")))
        return fused_adamw.kernel_works(torch.device("cuda")), triton_launch.works()


@pytest.mark.parametrize(("module", "works"), [("update", (False, True)), ("triton_launch", (False, False))])
def test_a_kernel_that_fails_on_one_rank_is_used_on_none(module, works):
    pytest.importorskip("triton")
    assert run_on_gpus(2, _when_one_rank_fails, module) == [works] * 2
