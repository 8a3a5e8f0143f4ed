"""Eager ranks agree on the order of their collectives, with few messages."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from colo.comm.collectives import Group
from colo.parallel import DDP, Zero
from tests.harness import run_on_ranks
from tests.parity import assert_matches, start
from tests.reference import make_batch, make_model


def _maximum():
    values = torch.randperm(24, generator=torch.Generator().manual_seed(0)).view(8, 3)[: dist.get_world_size()]
    with mock.patch.object(dist, "isend", wraps=dist.isend) as send:
        assert torch.equal(Group.world().maximum(values[dist.get_rank()]), values.amax(0))
    return send.call_count


@pytest.mark.parametrize(("ranks", "messages"), [(2, 1), (3, 2), (8, 3)])
def test_a_negotiation_takes_a_logarithmic_number_of_messages(ranks, messages):
    assert max(run_on_ranks(ranks, _maximum)) == messages


def _counting_maximum():
    return mock.patch.object(Group, "maximum", autospec=True, side_effect=Group.maximum)


def _negotiations():
    """In the passes of the start-up check, and in each step."""
    batch = make_batch("stack")
    with _counting_maximum() as at_start:
        engine = start(make_model("stack"), batch, mesh="2", parallel=Zero(bucket_mb=1e-3))
    in_steps = []
    for _ in range(5):
        with _counting_maximum() as maximum:
            engine.step(batch)
        in_steps.append(maximum.call_count)
        engine.evaluate(batch)
    return at_start.call_count, in_steps


def test_a_steady_step_negotiates_once():
    at_start, in_steps = run_on_ranks(2, _negotiations)[0]
    assert at_start > 20 and in_steps[3:] == [1, 1]


class Routed(nn.Module):
    """Each row runs the layers that it names, in that order."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x, route):
        losses = []
        for row, numbers in zip(x, route.tolist(), strict=True):
            for number in numbers:
                row = self.layers[number](row).sin() if number >= 0 else row
            losses.append(row.sum())
        return torch.stack(losses).mean()


def _diverging(parallel):
    torch.manual_seed(0)
    generator, usual = random.Random(0), [0, 1, 2]
    # After each change, enough usual steps for the usual requests to be replayed again.
    changes = [[[0, 1, -1]] * 3, [usual, usual, [0, 3, 2]], [[2, 1, 0], usual, [0, -1, -1]]]
    changes += [[generator.choices(range(4), k=3) for _ in range(3)] for _ in range(2)]
    routes = [route for change in changes for route in (*[[usual] * 3] * 4, change)]
    batches = [{"x": torch.randn(3, 4), "route": torch.tensor(route)} for route in routes]

    def optimizer(named):  # its decay and momentum would move a weight that was given a gradient of zero
        return torch.optim.SGD([weight for _, weight in named], lr=0.01, momentum=0.5, weight_decay=0.1)

    assert_matches(Routed(), batches, optimizer, mesh="3", parallel=parallel)


@pytest.mark.parametrize("parallel", [DDP(bucket_mb=1e-4), Zero(bucket_mb=1e-4), Zero()], ids=str)
def test_ranks_that_diverge_from_replayed_requests_still_match_one_process(parallel):
    run_on_ranks(3, _diverging, parallel)
