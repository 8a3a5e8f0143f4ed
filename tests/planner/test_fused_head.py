"""The output projection that a plan fuses with its cross-entropy."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from colo.kernels import loss_head
from colo.optim import SGD
from colo.parallel import Auto
from colo.planner.search.nodes import Gathering, OperatorNode
from tests.gpu.stand_in import run_on_gpus
from tests.harness import run_on_ranks
from tests.parity import assert_matches, start
from tests.planner.forcing import forced
from tests.reference import Stack, make_batch, make_model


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


class Relabelling(Stack):
    def __init__(self, relabel):
        super().__init__()
        self.relabel = relabel

    def forward(self, input_ids, labels):
        logits = self.head(self.embed(input_ids))
        return F.cross_entropy(logits.flatten(0, 1), RELABELLINGS[self.relabel](labels).flatten())


RELABELLINGS = {
    "shifted": lambda labels: F.pad(labels, (0, 1), value=-100)[:, 1:],
    "padded with a class": lambda labels: F.pad(labels, (0, 1), value=0)[:, 1:],
    "all made targets": lambda labels: labels.clamp(min=0),
}


def rows_projected(name, options, settings):
    """By the head of a GPU, of 8 rows of 32 positions in which a few have targets."""
    batches = [make_batch("llama", 8, 32, seed) for seed in range(2)]
    for batch in batches:
        batch["labels"][:, 7:] = -100
    batches[1]["labels"][-4:] = batches[1]["input_ids"][-4:]  # the last rank's rows are now full of targets
    with mock.patch.object(loss_head, "losses_and_gradient", wraps=loss_head.losses_and_gradient) as softmax:
        assert_matches(make_model(name, **options), batches, SGD(), device="cuda", **settings)
    return [len(call.args[0]) for call in softmax.call_args_list][-2:]


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("stack", {}, [64, 192]),
        (Relabelling, {"relabel": "shifted"}, [64, 192]),
        (Relabelling, {"relabel": "padded with a class"}, [256, 256]),
        (Relabelling, {"relabel": "all made targets"}, [256, 256]),
    ],
    ids=str,
)
def test_a_gpu_skips_the_rows_without_targets_where_the_host_can_count_them(name, options, rows):
    assert run_on_gpus(1, rows_projected, name, options, {"targets": "rows"}) == [rows]


def test_a_gpu_skips_no_row_whose_label_another_rank_has_loaded():
    assert run_on_gpus(2, rows_projected, "stack", {}, {"mesh": "2", "parallel": "tp"}) == [[256, 256]] * 2
