"""train.compile under each kind of runtime. Inductor takes minutes here, so the graphs run as traced."""

import functools
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from colo.pipeline import OneFOneB
from tests.harness import run_on_ranks
from tests.parity import assert_matches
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
        {"parallel": "fsdp"},
        {"parallel": "tp", "recompute": True},
        {"parallel": "ddp", "pipeline": OneFOneB(cuts=["model.layers.1"]), "micro_batches": 2},
    ],
    ids=lambda settings: settings["parallel"],
)
def test_compiled_blocks_match_one_process_and_more_of_them_need_no_more_compiling(settings):
    for fewer, more in run_on_ranks(2, _compiled, {"mesh": "2", **settings}):
        assert 0 < fewer == more
