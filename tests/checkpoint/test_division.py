"""Ranks that hold the same tensors share the work of saving them."""

import json
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from colo.checkpoint import shards
from colo.job.trainer import train
from colo.tensor import REPLICATED, LocalShard, Mesh, Shard, ShardingSpec
from tests.job.jobs import Net, assert_matches, make_data, make_job, plain_training, run


def pieces_on(rank, mesh, tensors):
    """`tensors` gives each key's shape and layout."""
    with mock.patch.object(dist, "is_initialized", lambda: True), mock.patch.object(dist, "get_rank", lambda: rank):
        held = {}
        for key, (shape, layout) in tensors.items():
            spec = ShardingSpec(mesh, layout)
            held[key] = LocalShard.of(torch.empty(spec.local_shape(shape), device="meta"), spec, shape)
        return [piece.item for piece in shards.pieces_of(held)]


def test_512_replicas_write_equal_parts_in_few_pieces():
    shapes = [(128_256, 4096), (8, 14_336, 4096), (4096,), (), *[(14_336, 4096), (1024, 4096)] * 4]
    tensors = {str(number): (shape, (REPLICATED,)) for number, shape in enumerate(shapes)}
    pieces = [pieces_on(rank, Mesh((512,)), tensors) for rank in range(512)]
    elements = [sum(item.tensor_data.chunk.sizes.numel() for item in items) for items in pieces]
    assert sum(elements) == sum(torch.Size(shape).numel() for shape in shapes)
    assert max(elements) < 1.02 * sum(elements) / 512
    assert sum(map(len, pieces)) < len(shapes) + 512


def test_every_element_is_written_once_on_any_layout():
    layouts = [(REPLICATED, REPLICATED), (REPLICATED, Shard(1, (2, 1))), (Shard(0), REPLICATED), (Shard(0), Shard(0))]
    tensors = {f"{shape}{layout}": (shape, layout) for shape in [(7, 9), (1, 3), (0, 3)] for layout in layouts}
    times = {key: torch.zeros(shape) for key, (shape, _) in tensors.items()}
    for rank in range(6):
        for item in pieces_on(rank, Mesh((3, 2)), tensors):
            chunk = item.tensor_data.chunk
            box = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
            times[item.index.fqn][box] += 1
    assert all(count.eq(1).all() for count in times.values())


def _train_and_measure(ready):
    """The most bytes that any rank copied for a background save."""
    copied, sizes = shards.PieceToWrite.copied, [0]

    def copy_and_count(piece):
        copy = copied(piece)
        sizes.append(copy.fetch().untyped_storage().nbytes())
        return copy

    with mock.patch.object(shards.PieceToWrite, "copied", copy_and_count):
        train(ready)
    most = torch.tensor(sum(sizes))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return most.item()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_ddp_ranks_each_copy_and_write_half_of_a_checkpoint_that_torch_can_load(tmp_path):
    most_copied = run(make_job(tmp_path, make_data(tmp_path), mesh=2, steps=2, every=1), _train_and_measure)
    assert 0.45 < most_copied / sum(3 * weight.nbytes for weight in Net().parameters()) < 0.55
    folder = tmp_path / "checkpoints" / "step-000002"
    written = Counter()
    for name, file in json.loads((folder / "checkpoint.json").read_text())["files"].items():
        if name.endswith(".distcp"):
            written[name.split("_")[2]] += file["bytes"]
    assert written.keys() == {"0", "1"}
    expected = dict(plain_training(2)[0].named_parameters())
    loaded = {name: torch.empty_like(weight) for name, weight in expected.items()}
    dcp.load(loaded, checkpoint_id=folder, no_dist=True)
    assert_matches(loaded, expected)
