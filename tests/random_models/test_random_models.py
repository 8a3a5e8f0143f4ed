"""Small random models, written as people write them, on random layouts. `python -m tests.random_models` draws more."""

import pytest
import torch
from torch import nn

from tests.grids import exhaustive
from tests.harness import run_on_ranks
from tests.parity import assert_matches
from tests.random_models.draws import Draw, verdict

SHAPES = [(6, 5), (4, 5), (1, 2)]  # the second batch has as many rows as there are shared scales
PIPELINE = {"pipeline": "gpipe", "micro_batches": 2}


@pytest.mark.parametrize("seed", [*range(8), *map(exhaustive, range(8, 24))])
def test_a_random_model_matches_or_is_refused_or_warned_of_for_a_reason(seed):
    draw = Draw.of(seed)
    verdicts = run_on_ranks(draw.ranks, verdict, draw)
    assert len(set(verdicts)) == 1


@pytest.mark.parametrize(
    ("blocks", "loss", "settings", "expected"),
    [
        # A loss that is not the weighted mean of its pieces
        ("Mlp", "class_weights", {"parallel": "ddp"}, "warned"),
        ("Mlp", "other_ignored_index", {"parallel": "zero"}, "warned"),
        ("Mlp Mlp", "in_batch_negatives", {"parallel": "ddp", **PIPELINE}, "warned"),
        ("Mlp", "in_batch_negatives", {"parallel": "auto"}, "matches"),
        ("OwnBackward", "class_weights", {"parallel": "auto"}, "matches"),
        ("BatchNormed", "cross_entropy", {"parallel": "fsdp"}, "warned"),
        # A forward that changes a buffer, a weight or an activation
        ("AssignedAverage DataAverage", "cross_entropy", {"parallel": "tp"}, "matches"),
        ("ClampedActivation", "cross_entropy", {"parallel": "tp"}, "refused"),
        ("AssignedActivation DataScale", "cross_entropy", {"parallel": "auto"}, "matches"),
        ("MaskedWeight AssignedWeight", "cross_entropy", {"parallel": "ddp"}, "matches"),
        ("MaskedWeight", "cross_entropy", {"parallel": "zero"}, "refused"),
        ("AssignedWeight", "cross_entropy", {"parallel": "fsdp"}, "refused"),
        ("SpectralNormed Counter", "cross_entropy", {"mesh": "1", "parallel": "ddp", "recompute": True}, "matches"),
        ("DecayedWeight", "cross_entropy", {"mesh": "1", "parallel": "ddp", "recompute": True}, "refused"),
        # A loop that changes the model after it was captured
        ("PlainTensor HookedLater KeptInEval", "cross_entropy", {"parallel": "tp"}, "matches"),
        ("ClampedByLoop", "cross_entropy", {"parallel": "fsdp"}, "matches"),
        # What torch itself would fail on
        ("InPlaceInput Sparse", "by_hand", {"parallel": "fsdp", "recompute": True}, "matches"),
        ("LastToken ByLength", "by_hand", {"parallel": "auto", **PIPELINE}, "matches"),
    ],
)
def test_each_kind_of_odd_model_has_its_outcome(blocks, loss, settings, expected):
    settings = {"mesh": "2", "clip_norm": None, **settings}
    draw = Draw(seed=0, width=6, blocks=blocks.split(), loss=loss, tied=False, shapes=SHAPES, settings=settings)
    assert run_on_ranks(draw.ranks, verdict, draw) == [expected] * draw.ranks


@pytest.mark.parametrize(
    ("blocks", "settings"),
    [
        # The second batch leaves a rank with no rows, whose state must keep up.
        ("Counter PythonCounter", {"parallel": "ddp"}),
        ("SpectralNormed", {"parallel": "zero"}),
        # Backward sees what was assigned to the .data of a buffer that it needs.
        ("DataScale", {"parallel": "zero"}),
        ("DataScale", {"parallel": "fsdp", "recompute": True}),
        ("DataScale", {"parallel": "ddp", "recompute": True}),
    ],
)
def test_state_that_forward_changes_is_the_same_on_every_rank(blocks, settings):
    settings = {"mesh": "2", "clip_norm": None, **settings}
    shapes = [(6, 5), (1, 5), (7, 4)]
    draw = Draw(seed=0, width=6, blocks=blocks.split(), loss="by_hand", tied=False, shapes=shapes, settings=settings)
    assert run_on_ranks(2, verdict, draw) == ["matches"] * 2


class Rescaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids).sin().mean()


def _rescaled():
    torch.manual_seed(0)
    # The start-up check sees the same id on both ranks, and later each rank looks up its own.
    batches = [{"ids": torch.tensor(ids)} for ids in ([[0], [0]], [[1], [2]], [[2], [3]])]
    return assert_matches(Rescaled(5, 6, max_norm=1.0), batches, mesh="2", parallel="ddp").differences


def test_each_ranks_changes_to_a_weight_are_kept():
    assert run_on_ranks(2, _rescaled) == [[], []]
