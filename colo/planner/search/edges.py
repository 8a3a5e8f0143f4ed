"""The tensors between decisions. Where a reader wants another layout than the source gives, a conversion is paid."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from colo.planner.graph import Value
from colo.planner.search.nodes import Choice, Choices, Node
from colo.tensor.spec import Layout


@dataclass(frozen=True)
class Port:
    """One input or output of a node. Its layout depends on the node's choice."""

    node: Node
    index: int
    is_input: bool

    def layout(self, choice: Choice) -> Layout:
        if self.is_input:
            return self.node.option(choice).inputs[self.index]
        return self.node.output(choice, self.index)


# The graph's own inputs and results are no node's, and have a fixed layout.
End: TypeAlias = Port | Layout


@dataclass(eq=False)
class Edge:
    """A value, its source and all who read it. Like a node, it stands for that value in each repeated block."""

    value: Value
    source: End
    readers: list[End]
    segments: tuple[int, ...]  # for each value that this stands for, the segment where it is converted
    is_weight: bool  # or a view of one. No operator is charged for keeping it, so a converted copy is charged here


def layout_at(end: End, choices: Choices) -> Layout:
    if isinstance(end, Port):
        return end.layout(choices[end.node])
    return end
