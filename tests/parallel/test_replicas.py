"""Ranks that hold the same elements of a weight hold the same bits, whatever their kernels do."""

import pytest
import torch
import torch.distributed as dist

import colo
from tests.harness import run_on_ranks
from tests.parity import assert_matches, start
from tests.planner.forcing import forced
from tests.reference import adamw, make_batch, make_model


@torch.library.custom_op("colo_tests::unrepeatable", mutates_args=())
def unrepeatable(x: torch.Tensor) -> torch.Tensor:
    """The identity, with a backward that rounds differently on each rank, as one that adds with atomics does."""
    return x.clone()


unrepeatable.register_fake(torch.empty_like)
unrepeatable.register_autograd(lambda ctx, grad: grad * (1 + 2e-7 * dist.get_rank()))


def _noisy_model():
    model = make_model("stack")
    model.blocks[-1].register_forward_hook(lambda module, args, output: unrepeatable(output))
    return model


def _shards(engine):
    return {name: (shard.boxes, shard.read().clone()) for name, shard in engine.shards().items()}


def _noisy_steps(settings):
    batches = [make_batch("stack", seed=seed) for seed in range(3)]
    # Every operator runs replicated, so every rank computes each whole gradient itself.
    with forced(lambda node: (0,) * len(node.candidates)):
        engine = assert_matches(_noisy_model(), batches, **settings)
    return _shards(engine), engine.plan.to_dict()


@pytest.mark.parametrize(
    "settings", [{"mesh": "3"}, {"mesh": "2x2", "offload": "host"}, {"mesh": "2x2", "pipeline": "1f1b"}], ids=str
)
def test_replicas_stay_bit_equal_when_backward_is_not_repeatable_and_the_plan_pays_for_it(settings):
    ranks = run_on_ranks(colo.Mesh.parse(settings["mesh"]).size, _noisy_steps, settings)
    (first, plan), (second, _) = ranks[:2]
    assert all(set(layout["used"]) <= set("R,") for layout in plan["parameters"].values())
    assert first and all(torch.equal(tensor, second[name][1]) for name, (_, tensor) in first.items())
    assert sum(row["mib"] for row in plan["communication"] if row["collective"] == "all-reduce") > 0.005


def _one_bit_off(settings):
    batch = make_batch("llama")
    engine = start(make_model("llama"), batch, adamw, **settings)
    engine.step(batch)
    shards = engine.shards()
    if dist.get_rank() == dist.get_world_size() - 1:
        # One up and one down, which a plain sum would miss.
        tied = shards["model.embed_tokens.weight"].read().clone()
        tied.view(torch.int32)[0, :2] += torch.tensor([1, -1], dtype=torch.int32)
        shards["model.embed_tokens.weight"].write(tied)
    for save in (engine.shards, engine.state_dict):
        with pytest.raises(colo.ColoError, match=r"copies of model\.embed_tokens\.weight differ \(1 of 20"):
            save()


@pytest.mark.parametrize(
    "settings",
    [
        {"mesh": "3", "parallel": "ddp", "precision": "bf16"},
        {"mesh": "2x2", "parallel": "fsdp"},
        {"mesh": "2", "parallel": "ddp", "pipeline": "gpipe"},
    ],
    ids=str,
)
def test_a_save_finds_a_replica_that_is_one_bit_off(settings):
    run_on_ranks(colo.Mesh.parse(settings["mesh"]).size, _one_bit_off, settings)
