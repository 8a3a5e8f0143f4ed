"""The output projection that a plan fuses with its cross-entropy."""

from unittest import mock

import pytest
import torch

from colo.parallel import Auto
from colo.planner.search.nodes import Gathering, OperatorNode
from tests.harness import run_on_ranks
from tests.parity import assert_matches, start
from tests.planner.forcing import forced
from tests.reference import make_batch, make_model


def test_a_label_outside_the_vocabulary_is_an_error_in_the_fused_head():
    batch = make_batch("stack")
    engine = start(make_model("stack"), batch)
    with pytest.raises(RuntimeError, match="outside the classes"):
        engine.step({**batch, "labels": batch["input_ids"] + 30})


def test_the_fused_head_in_several_chunks_matches_one_process():
    with mock.patch("colo.kernels.loss_head.chunk_rows", return_value=7):
        assert_matches(make_model("stack"), [make_batch("stack")] * 2, micro_batches=2, evaluate=make_batch("stack", 5))


def _with_unlike_chunks(gathering):
    def batch(targets_of_second_rank):
        ids = make_batch("stack", 2, seed=targets_of_second_rank)["input_ids"]
        return {
            "input_ids": ids,
            "labels": ids.masked_fill(torch.arange(9) > torch.tensor([[8], [targets_of_second_rank]]), -100),
        }

    with (
        mock.patch("colo.kernels.loss_head.chunk_rows", return_value=5),
        forced(lambda node: _data_parallel(node, gathering)),
    ):
        engine = assert_matches(
            make_model("stack"), [batch(8), batch(3), batch(8)], mesh=2, parallel=Auto(bucket_mb=1e-4)
        )
    assert engine.plan.layouts["head.weight"].gathered_axes


def _data_parallel(node, gathering):
    if isinstance(node, OperatorNode):
        return node.preferring(node.data_parallel_fit)
    return node.preferring(lambda mode: mode.gathering != gathering)


@pytest.mark.parametrize("gathering", [Gathering.ONCE, Gathering.PER_USE])
def test_ranks_whose_heads_have_different_numbers_of_chunks_stay_in_step(gathering):
    run_on_ranks(2, _with_unlike_chunks, gathering)
