"""A rank reads only its share of a checkpoint."""

import pickle
import sys
from functools import partial

import psutil
import pytest
import torch
from safetensors.torch import save_file

from colo.comm import mesh
from colo.models import HuggingFace
from colo.tensor import REPLICATED, Mesh, Shard, ShardingSpec, spec
from tests.models.helpers import family, scrambled

needs_counters = pytest.mark.skipif(sys.platform != "linux", reason="counts the bytes that the process reads")
MESH = Mesh((3, 2))


def bytes_read(work):
    process = psutil.Process()
    before = process.io_counters().read_chars
    result = work()
    return result, process.io_counters().read_chars - before


def become(monkeypatch, rank):
    for module in (mesh, spec):
        monkeypatch.setattr(module, "world_rank", lambda: rank)


def layouts(weight):
    last = weight.ndim - 1
    yield from [(Shard(0), Shard(0)), (Shard(0), Shard(last)), (Shard(last // 2), REPLICATED)]
    if weight.shape[last] % 4 == 0:
        yield REPLICATED, Shard(last, (2, 1, 1))


@needs_counters
@pytest.mark.parametrize("name", ["llama", "mixtral", "resnet"])
def test_a_share_is_the_whole_weights_own_and_takes_only_its_bytes(tmp_path, monkeypatch, name):
    task, model = family(name)
    scrambled(model).bfloat16().save_pretrained(tmp_path, max_shard_size="50KB")
    built = HuggingFace(str(tmp_path)).build(task, None, 0)
    for rank in (0, 5):
        become(monkeypatch, rank)
        for key, weight in model.named_parameters():
            for layout in layouts(weight):
                where = ShardingSpec(MESH, layout)
                share, count = bytes_read(partial(built.weights.read_share, key, where))
                assert share.dtype == torch.float32 and torch.equal(share, where.shard(weight.detach().float())), key
                assert count < 2 * share.numel() + 200, key  # reading the counter counts too


@pytest.mark.parametrize("stored", ["in a pickle", "nowhere"])
def test_a_share_of_any_other_weight_is_the_whole_weights_own(tmp_path, monkeypatch, stored):
    task, model = family("llama")
    model.config.save_pretrained(tmp_path)
    if stored == "in a pickle":
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    weights = HuggingFace(str(tmp_path)).build(task, None, 0).weights
    become(monkeypatch, 3)
    for layout in layouts(model.lm_head.weight):
        where = ShardingSpec(MESH, layout)
        assert torch.equal(weights.read_share("lm_head.weight", where), where.shard(weights("lm_head.weight")))


@pytest.mark.parametrize(
    ("convert", "is_followed"),
    [
        (lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=-1), True),
        (lambda a, b: torch.chunk(torch.transpose(a, dim0=0, dim1=1).contiguous(), 2, dim=0)[1], True),
        (lambda a, b: torch.cat([a, b], 1).split([5, 7], dim=1)[1], True),
        (lambda a, b: torch.stack([a.flip(0), b]), False),
        (lambda a, b: torch.stack([a.mul_(2), b]), False),
        (lambda a, b: (a[0].zero_(), torch.stack([a, b]))[1], False),
    ],
)
def test_a_conversion_is_followed_only_if_it_just_moves_blocks(convert, is_followed):
    from colo.models.boxes import BoxTracer

    def read(tensor, box):
        return tensor[tuple(slice(each.start, each.stop) for each in box)]

    stored, tracer = [torch.randn(4, 6), torch.randn(4, 6)], BoxTracer()
    metas = [tracer.stored(each.to("meta"), partial(read, each)) for each in stored]
    with tracer:
        result = convert(*metas)
    assert (tracer.reader(result) is not None) == is_followed
    if is_followed:
        box = tuple(range(1, size) for size in result.shape)
        assert torch.equal(tracer.reader(result)(box), read(convert(*stored), box))


@needs_counters
@pytest.mark.parametrize("alike", [True, False])
def test_a_rank_does_not_compare_tied_weights_again(tmp_path, alike):
    task, model = family("llama", vocab_size=70_000, hidden_size=64)
    model.config.save_pretrained(tmp_path)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state["lm_head.weight"][-1, -1] += not alike
    save_file(state, tmp_path / "model.safetensors")
    source = HuggingFace(str(tmp_path))
    source.build(task, None, 0)
    on_a_rank = pickle.loads(pickle.dumps(source))
    built, count = bytes_read(lambda: on_a_rank.build(task, None, 0))
    assert (built.module.lm_head.weight is built.module.model.embed_tokens.weight) == alike
    assert count < state["lm_head.weight"].nbytes / 4
