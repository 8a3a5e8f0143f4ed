import contextlib
import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from colo.comm import collectives
from colo.errors import ColoError
from colo.tensor import PARTIAL_SUM, REPLICATED, Conversion, Link, Mesh, Shard, ShardingSpec
from tests.grids import exhaustive
from tests.harness import run_on_ranks


def _expected(full, spec):
    """This rank's share, by torch.chunk alone."""
    for at, index, count in zip(spec.placements, spec.mesh.coordinates(), spec.mesh.shape, strict=True):
        if isinstance(at, Shard):
            sizes = [full.shape[at.dim] * share // sum(at.sections) for share in at.sections] or [full.shape[at.dim]]
            chunks = [
                [*part.chunk(count, at.dim), *[part.narrow(at.dim, 0, 0)] * count] for part in full.split(sizes, at.dim)
            ]
            full = torch.cat([parts[index] for parts in chunks], at.dim)
    return full


def _summed(local, spec):
    partial = [axis for axis, at in enumerate(spec.placements) if at is PARTIAL_SUM]
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, local)
    return sum(everyone[rank] for rank in spec.mesh.peers(partial))


def _random_conversions(shape, native, count):
    mesh, generator = Mesh(shape), random.Random(len(shape))
    with mock.patch.object(collectives, "uses_pairs", lambda _: False) if native else contextlib.nullcontext():
        for case in range(count):
            # The last dim is long enough for sections, and in some cases for messages of their own.
            size = (generator.randint(1, 7), generator.randint(1, 7), 3 * mesh.size * (4000 if case % 10 == 0 else 1))
            states = [REPLICATED, PARTIAL_SUM, Shard(0), Shard(0), Shard(1)]
            source, target = (
                ShardingSpec(mesh, generator.choices([*states, Shard(2, generator.choice([(), (2, 1)]))], k=mesh.ndim))
                for _ in range(2)
            )
            full = (torch.arange(math.prod(size)) % 1001).float().view(size)
            here = [
                (i, n)
                for i, n, at in zip(mesh.coordinates(), shape, source.placements, strict=True)
                if at is PARTIAL_SUM
            ]
            local = _expected(full, source) * math.prod(2 - n if i == 0 else 1 for i, n in here)
            before = local.clone()
            result = Conversion(source, target, size)(local)
            assert torch.equal(_summed(result, target), _expected(full, target)), (source, target, size)
            assert torch.equal(local, before)


@pytest.mark.parametrize("native", [False, True], ids=["pairs", "native"])
@pytest.mark.parametrize("shape", [(2,), (3,), (2, 2), (2, 1, 2), exhaustive((2, 2, 2))])
def test_conversion_between_random_specs_gives_each_rank_its_chunk(shape, native):
    run_on_ranks(math.prod(shape), _random_conversions, shape, native, 40)


def test_price_follows_each_axis_latency_and_bandwidth():
    mesh, links = Mesh((2, 4)), [Link(1e-3, 1e6), Link(1e-5, 1e9)]
    whole, slow, fast = (ShardingSpec.split(mesh, dims) for dims in ({}, {0: 0}, {0: 1}))
    assert Conversion(whole, slow, (1000,)).seconds(links) == 0
    assert Conversion(slow, whole, (1000,)).seconds(links) == pytest.approx(1e-3 + 2000 / 1e6)
    assert Conversion(fast, whole, (1000,)).seconds(links) == pytest.approx(3e-5 + 3000 / 1e9)


@pytest.mark.parametrize("text", ["0", "2x", "two", "1x1x1x1", "-2"])
def test_a_bad_mesh_is_refused(text):
    with pytest.raises(ColoError, match="is not a mesh"):
        Mesh.parse(text)
