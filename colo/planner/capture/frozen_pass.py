"""Run a frozen model's blocks beside those of the model that trains, and not all before them.

A pipeline cuts the graph in its order. In this one, each stage gets its share of both models. Where the two share their
weights, as under LoRA, each weight is then needed by one stage only.
"""

from __future__ import annotations

import itertools
import math

from colo.planner.graph import Graph, Operator, Value


def interleave_frozen_pass(graph: Graph) -> None:
    """Reorder a tidy graph in place, if it starts with such a pass."""
    varying = [op for op in graph.operators if op.output.varies]
    in_blocks = [op for op in varying if op.block]
    if not in_blocks:
        return
    trained = set(graph.needed_for(in_blocks[-1].outputs))
    frozen = list(itertools.takewhile(lambda op: op not in trained, varying))
    rest = varying[len(frozen) :]
    if not any(op.block for op in frozen) or any(op.output.requires_grad for op in frozen):
        return
    weights = _weights_of(frozen)
    if not any(weight.in_frozen_model for weight in weights) and weights.isdisjoint(_weights_of(rest)):
        return  # a second model of the user's own, at whose modules a pipeline may have been told to cut

    # What comes before the frozen pass's first block follows the same of the other pass, and so does each block.
    order = [op for op in graph.operators if not op.output.varies]
    frozen_runs, trained_runs = _runs(frozen), _runs(rest)
    tail = trained_runs.pop() if not trained_runs[-1][0].block else []
    frozen_tail = frozen_runs.pop() if not frozen_runs[-1][0].block else []
    done = 0
    for number, run in enumerate(trained_runs, 1):
        due = math.ceil(number * len(frozen_runs) / len(trained_runs))
        order += run + [op for each in frozen_runs[done:due] for op in each]
        done = due
    graph.operators = order + frozen_tail + tail


def _runs(operators: list[Operator]) -> list[list[Operator]]:
    """Each call of a block, and each stretch between blocks."""
    return [list(run) for _, run in itertools.groupby(operators, key=lambda op: op.block)]


def _weights_of(operators: list[Operator]) -> set[Value]:
    return {value for op in operators for value in op.inputs if value.kind == "weight"}
