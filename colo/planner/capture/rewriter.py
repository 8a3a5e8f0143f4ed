"""Apply a rule to each operator of a graph, and the helpers with which rules match patterns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from colo.planner.capture.builder import Builder, made_by
from colo.planner.graph import Graph, Operator, Value, substitute


class Rewriter(Builder):
    """Builds a graph's operators anew, in one pass. A rule builds its replacements with it."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self._uses = Counter(graph.results)
        for operator in graph.operators:
            self._uses.update(operator.inputs)
        self._replacements: dict[Value, Value] = {}

    def sole_use(self, value: Any, *targets: str) -> Operator | None:
        """As `made_by`, if nothing else reads the value. Only then does fusing it away save its work and memory."""
        if isinstance(value, Value) and self._uses[value] <= 1:
            return made_by(value, *targets)
        return None

    def apply(self, rule: Rule) -> None:
        graph = self.graph
        for operator in graph.operators:
            operator.arguments = substitute(operator.arguments, self._current)
            self.module = operator.module
            self.block = operator.block
            self.autocasts = operator.autocasts
            replacement = rule(self, operator)
            if replacement is None:
                self.operators.append(operator)
            else:
                self._replacements[operator.output] = replacement
                self._uses[replacement] = self._uses[operator.output]
        graph.outputs = substitute(graph.outputs, self._current)
        graph.updates = substitute(graph.updates, self._current)
        graph.operators = self.operators
        graph.operators = graph.needed_for(graph.results)

    def _current(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return self._replacements.get(argument, argument)
        return argument


# A rule returns a value to replace the operator's output, or None to keep the operator.
Rule = Callable[[Rewriter, Operator], Value | None]


def rewrite(graph: Graph, rule: Rule) -> None:
    """Offer each operator to a rule, in order, and then drop those that no result depends on."""
    Rewriter(graph).apply(rule)


def either_order(operator: Operator | None) -> list[tuple[Any, Any]]:
    """The operands of a plain addition or multiplication, both ways round. There are none if nothing matched."""
    if operator is None or operator.arguments.get("alpha", 1) != 1:
        return []
    return [(operator["self"], operator["other"]), (operator["other"], operator["self"])]


def last_dim_range(part: Value, whole: Any) -> tuple[int, int] | None:
    """The start and the end, if ``part`` is ``whole[..., start:end]`` with fixed numbers."""
    cut = made_by(part, "aten.slice")
    if not cut or cut["self"] is not whole or cut["dim"] % part.ndim != part.ndim - 1 or cut["step"] != 1:
        return None
    if not all(isinstance(number, int | None) for number in (cut["start"], cut["end"], whole.shape[-1])):
        return None
    start, end, _ = slice(cut["start"], cut["end"]).indices(whole.shape[-1])
    return start, end
