"""The sequence split between ranks, and masks as rules, against plain PyTorch."""

import copy
import itertools
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

import colo
from colo.comm.collectives import Group
from colo.kernels import attention_tiles
from colo.kernels.attention import attention
from colo.kernels.context import SequenceSplit
from colo.parallel import Manual
from tests.grids import exhaustive, pairs
from tests.harness import run_on_ranks
from tests.parity import assert_matches, close, plan_of, start
from tests.reference import VOCABULARY, make_batch, make_model


def windowed(window=4, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = {"vocab_size": VOCABULARY, "num_key_value_heads": 1, "use_cache": False, "initializer_range": 0.1}
    return hf.MistralForCausalLM(hf.MistralConfig(**sizes | text | changes, sliding_window=window))


def attention_strategies(plan):
    return {names[-1] for name, names in plan["operators"].items() if name.endswith(":attention")}


def _matches(name, settings, padded=False):
    # At a length of 5, the last of four ranks has no position.
    shapes = (4, 13), (3, 5), (2, 17)
    batches = [make_batch(name, *shape, seed=seed, padded=padded) for seed, shape in enumerate(shapes)]
    engine = assert_matches(make_model(name), batches, clip_norm=0.2, evaluate=batches[1], **settings)
    assert not engine.differences
    return engine.plan.to_dict()


@pytest.mark.parametrize(("name", "mesh"), pairs(["llama", "gpt2", windowed], ["1x3", "2x2", "1x4"]))
def test_a_model_matches_with_the_sequence_split_at_lengths_that_do_not_divide(name, mesh):
    settings = {"mesh": mesh, "parallel": "cp"}
    plan = run_on_ranks(colo.Mesh.parse(mesh).size, _matches, name, settings, mesh == "2x2")[0]
    assert attention_strategies(plan) == {"split the sequence"} and plan["fallbacks"] == []
    products = {names[-1] for name, names in plan["operators"].items() if ":linear" in name}
    assert products == {"split dim 1"}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"mesh": "2x2", "parallel": "cp", "pipeline": "1f1b", "recompute": True}),
        exhaustive("llama", {"mesh": "2x2", "parallel": Manual(axes=["context", "tensor"])}),
        exhaustive("llama", {"mesh": "2x2", "parallel": Manual(axes=["context", "context"])}),
        exhaustive("llama", {"mesh": "2x2", "parallel": Manual(axes=["shard", "context"]), "micro_batches": 2}),
        ("gpt2", {"mesh": "2x2", "parallel": Manual(axes=["shard", "tensor"]), "recompute": "selective"}),
        exhaustive("llama", {"mesh": "2x2", "parallel": "cp", "pipeline": "zero_bubble", "recompute": "selective"}),
        exhaustive("bert", {"mesh": "1x3", "parallel": "cp"}),
        exhaustive("t5", {"mesh": "1x2", "parallel": "cp"}),
    ],
    ids=str,
)
def test_the_split_combines_with_others_and_serves_encoders(name, settings):
    run_on_ranks(colo.Mesh.parse(settings["mesh"]).size, _matches, name, settings)


def plain_attention(query, key, value, causal, window, key_mask, lengths):
    length = query.shape[2]
    distance = torch.arange(length)[:, None] - torch.arange(length)
    allowed = ((distance >= 0) | (not causal)) & (distance < (window or length))
    if key_mask is not None:
        allowed = allowed & key_mask[:, None, None]
    if lengths is not None:
        rows = torch.stack([torch.repeat_interleave(each) for each in lengths])
        allowed = allowed & (rows[:, None, :, None] == rows[:, None, None])
    return F.scaled_dot_product_attention(query, key, value, allowed, enable_gqa=True)


def every_rule_matches(device="cpu", dtype=torch.float32, **tolerance):
    group, length = Group.world(), 23
    own = SequenceSplit.of(group, [group.size], length, False).runs[group.index]
    own = slice(own.start, own.stop)
    torch.manual_seed(0)
    padding = torch.arange(length) >= torch.tensor([[0], [9]])  # on the left, so that some queries see no key at all
    rules = [(False, None, None, None), (False, None, padding, None)]
    for window, key_mask in itertools.product([None, 1, 3, 7, 20], [None, padding]):
        rules.append((True, window, key_mask, None))
    rules += [(True, window, None, torch.tensor([[5, 11, 7], [22, 1, 0]])) for window in (None, 4)]
    for (causal, window, key_mask, lengths), tile in itertools.product(rules, [4, 64]):
        operands = [torch.randn(2, heads, length, width) for heads, width in ((6, 8), (2, 8), (2, 4))]
        operands = [operand.to(dtype).float().requires_grad_() for operand in operands]
        grad = torch.randn(2, 6, length, 4)
        expected = plain_attention(*operands, causal, window, key_mask, lengths)
        expected = expected, *torch.autograd.grad(expected, operands, grad)

        parts = [operand.detach()[:, :, own].to(device, dtype).requires_grad_() for operand in operands]
        key_mask, lengths = (each if each is None else each.to(device) for each in (key_mask, lengths))
        split = (group, [group.size], length) if group.size > 1 else ()
        with mock.patch.object(attention_tiles, "TILE", tile):
            result = attention(*parts, None, 0.0, causal, None, lengths, window, key_mask, None, *split)
            found = result, *torch.autograd.grad(result, parts, grad[:, :, own].to(device, dtype))
        what = f"causal {causal}, window {window}, padding {key_mask is not None}, tiles of {tile}"
        close([each.float().cpu() for each in found], [each[:, :, own] for each in expected], what, **tolerance)


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_attention_under_every_rule_gives_the_result_and_gradients_of_a_whole_mask(ranks):
    run_on_ranks(ranks, every_rule_matches)


def _with_dropout():
    """With the values as one-hot positions, the result shows which scores were dropped."""
    group, length = Group.world(), 12
    own = slice(6 * group.index, 6 * group.index + 6)
    torch.manual_seed(0)
    query, key = (torch.randn(1, 2, length, length, requires_grad=True) for _ in range(2))
    value, grad = torch.eye(length).expand(1, 2, -1, -1).clone().requires_grad_(), torch.randn(1, 2, length, length)
    parts = [operand.detach()[:, :, own].requires_grad_() for operand in (query, key, value)]
    result = attention(*parts, None, 0.25, True, None, group=group, axis_sizes=[2], length=length)
    found = torch.autograd.grad(result, parts, grad[:, :, own])

    kept = torch.cat(list(group.stack(result.detach().contiguous())), 2) > 0
    scores = (query @ key.mT / length**0.5).masked_fill(torch.ones(length, length).triu(1) > 0, -torch.inf)
    expected = torch.autograd.grad((scores.softmax(-1) * kept / 0.75) @ value, (query, key, value), grad)
    close(found, tuple(each[:, :, own] for each in expected), "gradients")
    assert 0.6 < kept.sum() / (2 * 78) < 0.9


def test_backward_drops_the_scores_that_forward_dropped():
    run_on_ranks(2, _with_dropout)


def _scores_computed():
    counted = 0
    real = attention_tiles.TiledAttention._kernel

    def kernel(self, query, key, value, bias, causal):
        nonlocal counted
        counted += query.shape[2] * key.shape[2] / (2 if causal else 1)
        return real(self, query, key, value, bias, causal)

    x = torch.randn(1, 1, 16, 8)
    with mock.patch.object(attention_tiles.TiledAttention, "_kernel", kernel):
        attention(x, x, x, None, 0.0, True, None, group=Group.world(), axis_sizes=[4], length=64)
    return counted


def test_the_ranks_share_causal_attention_equally():
    assert run_on_ranks(4, _scores_computed) == [64 * 64 / 2 / 4] * 4


class _Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return result


def _with_documents(batch):
    return batch | {"position_ids": (torch.arange(batch["labels"].shape[1]) % 7).expand_as(batch["labels"]).clone()}


@pytest.mark.parametrize("kind", ["padding", "documents"])
def test_a_mask_of_a_window_and_of_the_batch_is_never_built(kind):
    def make(length):
        return (
            make_batch("llama", 2, length, padded=True)
            if kind == "padding"
            else _with_documents(make_batch("llama", 2, length))
        )

    model, batch = make_model(windowed, window=100, num_hidden_layers=1), make(300)
    plain = copy.deepcopy(model)
    with mock.patch.object(attention_tiles, "TILE", 32):
        engine = start(model, make(8))
        with _Largest() as largest:
            engine.backward(batch)
    plain(**batch).loss.backward()
    close(dict(engine.full_gradients()), {name: each.grad for name, each in plain.named_parameters()}, "gradients")
    assert largest.elements < 300 * 300

    # A whole mask at this length would take 256 GiB.
    plan = plan_of(
        make_model(windowed, window=100, num_hidden_layers=1),
        make(2**19),
        mesh=2,
        parallel=Manual(axes=["context"], memory_gb=4),
    )
    assert plan.estimate.memory_bytes < 2**32


class _Activations(TorchDispatchMode):
    """The most bytes at once in the tensors that are made meanwhile."""

    def __init__(self):
        super().__init__()
        self.alive, self.most_bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {each.untyped_storage() for each in args if type(each) is torch.Tensor}
        for made in result if isinstance(result, tuple | list) else [result]:
            if type(made) is torch.Tensor and made.untyped_storage() not in given:
                self.alive.add(made.untyped_storage())
        self.most_bytes = max(self.most_bytes, sum(storage.nbytes() for storage in self.alive))
        return result


def _kept_for_backward(name, settings):
    batch = make_batch(name, 8, 512)
    batch["labels"] = batch["input_ids"]
    engine = start(make_model(name, num_hidden_layers=4), batch, **settings)
    engine.step(batch)
    with _Activations() as activations:
        engine.backward(batch)
    return activations.most_bytes


@pytest.mark.parametrize("name", ["gpt2", exhaustive("llama")])
def test_each_of_four_ranks_keeps_little_more_than_a_quarter_of_the_activations(name):
    whole = _kept_for_backward(name, {})
    parts = run_on_ranks(
        4, _kept_for_backward, name, {"mesh": "1x4", "parallel": Manual(axes=["replicate", "context"], memory_gb=4)}
    )
    assert 0.2 * whole < max(parts) < 0.35 * whole


def test_a_model_without_a_sequence_is_refused():
    with pytest.raises(colo.ColoError, match="no sequence to split"):
        plan_of(make_model("resnet"), make_batch("resnet"), mesh="1x2", parallel="cp")


@pytest.mark.parametrize(
    ("axes", "layout"),
    [
        (["replicate", "zero1"], "G,G, stored R,S0 and gathered once"),
        (["shard", "replicate"], "G,G, stored S0,R"),
        (["replicate", "tensor"], "G,S0"),
    ],
)
def test_each_axis_takes_the_role_that_it_is_given(axes, layout):
    plan = plan_of(
        make_model("stack"), make_batch("stack"), mesh="2x2", parallel=Manual(axes=axes), targets="next_token"
    )
    assert str(plan.layouts["blocks.0.up.weight"]) == layout
