"""Make the planner take choices that it would not, and record the collectives that then run."""

import contextlib
import math
import random
from collections import Counter
from unittest import mock

import torch

from colo.comm.collectives import Group
from colo.engine import graphs as captures
from colo.engine import plan_builder
from colo.planner.search.search import Search, Solution


@contextlib.contextmanager
def forced(choose):
    """Replace the search by ``choose(node)``, which gives the index of a candidate for each mesh axis."""

    def best(search, budget, recomputed):
        accounts = search.accounts(recomputed or ())
        return Solution(accounts, {node: choose(node) for node in accounts.space.nodes})

    # However slow these choices are, their graph is to run.
    with mock.patch.object(Search, "best", best), mock.patch.object(plan_builder, "_WORTH_THE_GRAPH", math.inf):
        yield


def at_random(seed, allowed=lambda node, choice: True):
    """Give each node a random choice that is possible and ``allowed``."""
    generator = random.Random(seed)

    def choose(node):
        while True:
            choice = tuple(generator.randrange(len(candidates)) for candidates in node.candidates)
            if node.option(choice) and allowed(node, choice):
                return choice

    return forced(choose)


@contextlib.contextmanager
def one_capture():
    """Plans for the same model share a graph, since capture takes most of a test's time."""
    real = captures.graph_of
    graphs = []

    def graph_of(*args, **kwargs):
        if not graphs:
            graphs.append(real(*args, **kwargs))
        return graphs[0]

    with mock.patch.object(captures, "graph_of", graph_of):
        yield


@contextlib.contextmanager
def recorded(mesh):
    """Bytes by axis and collective, counted as the planner counts them: the larger side of each."""
    totals = Counter()

    def watch(method, move, size_of):
        real = getattr(Group, method)

        def call(group, *args, **kwargs):
            here = mesh.coordinates()
            axes = []  # that the group spans
            for axis in mesh.active_axes:
                if any(mesh.coordinates(rank)[axis] != here[axis] for rank in group.ranks):
                    axes.append(axis)
            size = size_of(*args, *kwargs.values())
            if move == "all-reduce" and args and args[0][0].dtype is torch.float64:
                axes = []  # the engine's own sum of the loss and the gradient norm
            for axis in reversed(axes):
                totals[axis, move] += size
                if move != "all-reduce":
                    size /= mesh.shape[axis]  # the planner takes the axes one at a time, each on a smaller shard
            return real(group, *args, **kwargs)

        return mock.patch.object(Group, method, call)

    def whole_bytes(parts, splits):
        return sum(part.new_empty(split.whole_shape(part)).nbytes for part, split in zip(parts, splits, strict=True))

    def larger_side(part, joined, cut):
        shape = joined.whole_shape(part)
        shape[cut.dim] = cut.part_shape(part, 0)[cut.dim]
        return max(part.nbytes, part.new_empty(shape).nbytes)

    with (
        watch("all_reduce", "all-reduce", lambda tensors: sum(t.nbytes for t in tensors)),
        watch("all_gather", "all-gather", whole_bytes),
        watch("reduce_scatter", "reduce-scatter", lambda tensors, _: sum(t.nbytes for t in tensors)),
        watch("all_to_all", "all-to-all", larger_side),
    ):
        yield totals
