"""train.compile under each kind of runtime. Inductor takes minutes here, so the graphs run as traced."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from colo.kernels import attention
from colo.pipeline import OneFOneB, ZeroBubble
from colo.pipeline.runner import Runner
from colo.tensor import REPLICATED, Shard
from tests.grids import exhaustive
from tests.harness import run_on_ranks
from tests.parity import assert_matches, start
from tests.planner.forcing import forced
from tests.reference import make_batch, make_model


def _compiled(settings):
    graphs = []
    for layers in (2, 4):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        with mock.patch("torch.compile", functools.partial(torch.compile, backend=counter)):
            batches = [make_batch("llama", 4, seed=seed) for seed in range(2)]
            assert_matches(make_model("llama", num_hidden_layers=layers), batches, compile=True, **settings)
        graphs.append(counter.frame_count)
    return graphs


@pytest.mark.parametrize(
    "settings",
    [
        {"parallel": "zero", "recompute": True},
        exhaustive({"parallel": "fsdp"}),
        {"parallel": "tp", "recompute": True},
        exhaustive({"parallel": "ddp", "pipeline": OneFOneB(cuts=["model.layers.1"]), "micro_batches": 2}),
    ],
    ids=lambda settings: settings["parallel"],
)
def test_compiled_blocks_match_one_process_and_more_of_them_need_no_more_compiling(settings):
    for fewer, more in run_on_ranks(2, _compiled, {"mesh": "2", **settings}):
        assert 0 < fewer == more


@contextlib.contextmanager
def counted(backend="aot_eager"):
    """Counts compilations, and the calls of what they made."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    counter.calls = 0

    def compile_and_count(graph, inputs, **options):
        compiled = counter(graph, inputs)

        def call(*args):
            counter.calls += 1
            return compiled(*args)

        return call

    with mock.patch("torch.compile", functools.partial(torch.compile, backend=compile_and_count)):
        yield counter


def _varied_lengths(mesh):
    shapes = [(4, 9), (4, 12), (4, 7), (6, 30), (5, 11), (4, 64), (4, 9)]
    batches = [make_batch("llama", *shape, seed=shape[1], padded=True) for shape in shapes]
    with counted() as counter:
        assert_matches(make_model("llama"), batches, mesh=mesh, parallel="tp", compile=True, clip_norm=0.2)
    return counter.frame_count, counter.calls / len(batches)


def test_batches_of_varied_shapes_share_a_compilation_and_all_run_compiled():
    for compilations, calls_a_step in run_on_ranks(2, _varied_lengths, "1x2"):
        assert compilations <= 3 and calls_a_step == 2


class Dropping(nn.Module):
    """Under `tp` one of its dropouts is split, and the other is replicated."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return x + F.dropout(self.down(F.dropout(self.up(x), 0.5)), 0.25)


class Dropouts(nn.Sequential):
    def __init__(self):
        super().__init__(Dropping(), Dropping())

    def forward(self, x):
        return super().forward(x).square().mean()


def _column_then_row(node):
    """The usual tensor-parallel pair, with all else replicated."""
    if not hasattr(node, "op"):
        dim = {(64, 16): 0, (64,): 0, (16, 64): 1}.get(node.entry.shape)
        return node.preferring(lambda mode: mode != (REPLICATED if dim is None else Shard(dim), "whole"))
    wanted = "replicate"
    if node.op.target == "colo.linear":
        wanted = "split output features" if node.op.output.shape[-1] == 64 else "split input features"
    elif node.op.output.shape[-1:] == (64,):
        wanted = "split dim 1"
    return node.preferring(lambda strategy: strategy.name != wanted)


def _slope_along_gradient(name, backend, **settings):
    """The gradient's norm, and the slope of the loss along it. With the same masks in both passes they are equal."""
    if name is Dropouts:
        model = make_model(name)
        batch = {"x": torch.randn(8, 16, generator=torch.Generator().manual_seed(0))}
        planning = forced(_column_then_row)
    else:
        model = make_model(name, attention_dropout=0.3)
        batch = make_batch(name, 4)
        planning = contextlib.nullcontext()
    with counted(backend) as counter, planning:
        engine = start(model, batch, mesh="2", compile=True, **settings)
        norm = engine.backward(batch).grad_norm.item()
        calls = counter.calls
        weights = engine.state_dict()
        gradients = dict(engine.full_gradients())
        losses = []
        for step in (-0.01, 0.01):
            engine.load_state_dict({key: weights[key] + step * grad / norm for key, grad in gradients.items()})
            losses.append(engine.backward(batch).loss.item())
        engine.steps += 1
        assert abs(engine.backward(batch).loss.item() - losses[1]) > 1e-4, "the next step must draw other masks"
    return norm, (losses[1] - losses[0]) / 0.02, counter.frame_count, calls


def _dropout_case(name, settings):
    return _slope_along_gradient(name, "aot_eager", **settings)


@pytest.mark.parametrize(
    ("name", "settings", "passes"), [("llama", {"parallel": "tp"}, 1), (Dropouts, {"recompute": True}, 2)]
)
def test_a_split_block_with_dropout_is_one_graph_whose_gradient_is_that_of_its_loss(name, settings, passes):
    for norm, slope, compilations, calls in run_on_ranks(2, _dropout_case, name, settings):
        assert slope == pytest.approx(norm, rel=2e-3)
        assert compilations <= 2 and calls == 2 * passes


def _deferred_products():
    products = []
    real = Runner._weight_gradients

    def weight_gradients(runner, action):
        products.append(len(runner._in_flight[action.stage, action.micro_batch].deferred))
        real(runner, action)

    cuts = ["blocks.1", "blocks.2", "blocks.3"]
    with counted(), mock.patch.object(Runner, "_weight_gradients", weight_gradients):
        settings = {"mesh": "2", "pipeline": ZeroBubble(cuts=cuts), "micro_batches": 2, "compile": True}
        assert_matches(make_model("stack"), [make_batch("stack")] * 2, **settings)
    return products


def test_zero_bubble_puts_off_the_weight_gradients_of_compiled_blocks():
    for products in run_on_ranks(2, _deferred_products):
        assert products == [2] * 8


def _compilations_with_a_gpus_attention(parallel):
    model, batch = make_model("llama", num_hidden_layers=1), make_batch("llama")
    counts = []
    with counted() as counter:
        engine = start(model, batch, parallel=parallel, compile=True)
        for _ in range(3):
            with attention.in_model_code():
                assert F.scaled_dot_product_attention.__name__  # which a process's first compilation asks for
                engine.step(batch)
            counts.append(counter.frame_count)
    return counts


@pytest.mark.parametrize("parallel", ["auto", "ddp"])
def test_the_function_that_stands_in_for_attention_on_a_gpu_compiles_once_into_one_graph(parallel):
    assert _compilations_with_a_gpus_attention(parallel) == [1, 1, 1]
