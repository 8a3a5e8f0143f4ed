"""Read an attention mask as a rule, so that neither planning nor a run builds a [queries, keys] tensor.

Models make their masks by broadcasting vectors: the queries' positions against the keys', or a row's padding. The mask
is taken apart into the conditions that it joins with "and". Only the vectors are ever computed, and only those that
follow from the sizes. The graph keeps what was found of each, and checks it again for each new size.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from colo.planner.capture.builder import made_by
from colo.planner.capture.rewriter import Rewriter
from colo.planner.graph import Graph, Operator, Value
from colo.planner.graph.mask_facts import MaskFact

_ANDS = ("aten.__and__.Tensor", "aten.bitwise_and.Tensor", "aten.logical_and", "aten.mul.Tensor")
# For `left ? right`: whether it bounds left - right from below, and how far from 0 the bound lies.
_ORDERS = {"aten.ge": (True, 0), "aten.gt": (True, 1), "aten.le": (False, 0), "aten.lt": (False, -1)}


@dataclass
class _Conditions:
    """What a query must have in order to see a key. A distance is the query's position less the key's."""

    least_distances: list[int] = field(default_factory=list)
    most_distances: list[int] = field(default_factory=list)
    key_masks: list[Value] = field(default_factory=list)
    documents: list[tuple[Value, Value]] = field(default_factory=list)  # the queries' and the keys'
    position_ids: set[Value] = field(default_factory=set)  # of the batch, where the distances are taken between those


class MaskReader:
    """Gives each attention of one graph the arguments that stand for its mask. Layers that share a mask share them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._arguments: dict[Value, dict[str, Any] | None] = {}

    def __call__(self, build: Rewriter, operator: Operator) -> None:
        mask = operator["mask"] if operator.target == "colo.attention" else None
        if not mask or operator["causal"] or mask.varies:
            return
        query, key = operator["query"], operator["key"]
        if query.ndim == 4 and query.shape[2] == key.shape[2] and mask.dtype is torch.bool:
            if mask not in self._arguments:
                self._arguments[mask] = self._as_rule(build, mask, query)
            if (arguments := self._arguments[mask]) is not None:
                operator.arguments.update(arguments)
                return

        kind = self._kind_of(mask, is_vector=False)
        if kind == "open":
            operator.arguments.update(mask=None, causal=False)
        elif kind == "causal" and mask.shape[-1] == key.shape[-2]:  # and not one that is broadcast
            operator.arguments.update(mask=None, causal=True)

    def _as_rule(self, build: Rewriter, mask: Value, query: Value) -> dict[str, Any] | None:
        found = _Conditions()
        rows, _, length, _ = query.shape
        if not self._read(mask, length, found) or len(found.key_masks) > 1 or len(found.documents) > 1:
            return None
        if not all(self._restarts_mark_the_documents(ids, found.documents) for ids in found.position_ids):
            return None
        causal = bool(found.least_distances)
        if max(found.least_distances, default=0) != 0 or min(found.most_distances, default=0) < 0:
            return None
        if found.most_distances and not causal:
            return None

        arguments: dict[str, Any] = {"mask": None, "causal": causal}
        if found.most_distances:
            arguments["sliding_window"] = min(found.most_distances) + 1

        def by_row(vector: Value, *middle: int) -> Value:
            own_rows = vector.shape[0] if vector.ndim == 4 else 1
            return build.expand(build.reshape(vector, (own_rows, *middle, length)), (rows, *middle, length))

        if found.key_masks:
            arguments["key_mask"] = by_row(found.key_masks[0])
        if found.documents:
            both = [build.cast(by_row(vector, 1), torch.long) for vector in found.documents[0]]
            arguments["documents"] = build.emit("aten.cat.default", (rows, 2, length), torch.long, tensors=both, dim=1)
        return arguments

    def _read(self, term: Value, length: Any, found: _Conditions) -> bool:
        """Adds a boolean term's conditions to ``found``. False if it has one that no rule can express."""
        term = _unexpanded(term)
        queries, keys = _last_two(term)
        if queries == 1 or keys == 1:
            if not term.from_batch:
                return self._kind_of(term) == "all 1"
            found.key_masks.append(term)
            return keys == length and _is_same_for_all_heads(term)
        if (queries, keys) != (length, length):
            return False
        if joined := made_by(term, *_ANDS):
            return all(each.dtype is torch.bool and self._read(each, length, found) for each in joined.inputs)
        if lower := made_by(term, "aten.tril"):
            found.least_distances.append(-lower["diagonal"])
            return isinstance(lower["diagonal"], int) and self._read(lower["self"], length, found)
        if filled := made_by(term, "aten.full"):
            return bool(filled["fill_value"])
        compared = made_by(term, "aten.eq", *_ORDERS)
        return compared is not None and len(compared.inputs) == 2 and self._read_comparison(compared, length, found)

    def _read_comparison(self, compared: Operator, length: Any, found: _Conditions) -> bool:
        left, right = map(_unexpanded, compared.inputs)
        left_is_query = _last_two(left) == (length, 1)
        of_queries, of_keys = (left, right) if left_is_query else (right, left)
        if (_last_two(of_queries), _last_two(of_keys)) != ((length, 1), (1, length)):
            return False

        if compared.family == "aten.eq" and (left.from_batch or right.from_batch):
            found.documents.append((of_queries, of_keys))
            return all(_is_same_for_all_heads(each) and not each.dtype.is_floating_point for each in (left, right))
        if compared.family == "aten.eq":
            kinds = [self._kind_of(each) or "" for each in (of_queries, of_keys)]
            return kinds[0] == kinds[1] and kinds[0].startswith("all ")

        (query_ids, first_query), (key_ids, first_key) = self._counting(of_queries), self._counting(of_keys)
        if first_query is None or first_key is None or query_ids is not key_ids:
            return False
        if query_ids:
            found.position_ids.add(query_ids)
        is_lower_bound, bound = _ORDERS[compared.family]
        if not left_is_query:
            is_lower_bound, bound = not is_lower_bound, -bound
        (found.least_distances if is_lower_bound else found.most_distances).append(bound - first_query + first_key)
        return True

    def _counting(self, vector: Value) -> tuple[Value | None, int | None]:
        """For a vector of positions plus a number: the batch's position ids, if it takes those, and that number."""
        if not vector.from_batch:
            kind = self._kind_of(vector) or ""
            return None, int(kind.split()[-1]) if kind.startswith("positions from ") else None
        number = 0
        while (step := made_by(vector, "aten.add", "aten.sub")) and isinstance(step["other"], int):
            number += step["other"] * step["alpha"] * (1 if step.family == "aten.add" else -1)
            vector = step["self"]
        ids = self._looked_up(vector)
        return ids, number if ids else None

    def _looked_up(self, vector: Value) -> Value | None:
        """The table [rows, length], if the vector is ``table[row, position]`` for all rows and positions in order."""
        look_up = made_by(vector, "aten.index")
        if not look_up or look_up["self"].ndim != 2 or len(look_up.inputs) != 3:
            return None
        table, rows, positions = look_up.inputs
        counted = made_by(rows, "aten.reshape")
        if not counted or not made_by(counted["self"], "aten.arange.default") or rows.shape[0] != table.shape[0]:
            return None
        return table if self._kind_of(positions) == "positions from 0" else None

    def _restarts_mark_the_documents(self, ids: Value, documents: list[tuple[Value, Value]]) -> bool:
        """Whether a document ends wherever the ids do not go up by 1. Within one, they are then as good as places."""
        tables = {self._looked_up(vector) for pair in documents for vector in pair}
        total = made_by(tables.pop(), "aten.cumsum") if len(tables) == 1 else None
        restarts = total and total["dim"] % 2 == 1 and made_by(total["self"], "aten.ne.Scalar")
        steps = restarts and restarts["other"] == 1 and made_by(restarts["self"], "aten.diff")
        if not steps or steps["append"] is not None:
            return False
        return steps["self"] is ids and steps["n"] == 1 and steps["dim"] % 2 == 1

    def _kind_of(self, value: Value, is_vector: bool = True) -> str | None:
        """The `MaskFact.kind` of a value that is computed from sizes and constants alone, and None for any other."""
        graph = self._graph
        if not value.producer or value.from_batch:
            return None
        for fact in graph.masks:
            if fact.value is value and fact.is_vector == is_vector:
                return fact.kind
        operators = graph.needed_for([value])
        if any(each.kind == "buffer" for op in operators for each in op.inputs):  # the caller's loop may change it
            return None
        graph.masks.append(MaskFact(operators, value, is_vector, graph.constants, graph.example))
        return graph.masks[-1].kind


def _last_two(value: Value) -> tuple[Any, ...]:
    """Its sizes along the queries and the keys, as it broadcasts."""
    return (1, 1, *value.shape)[-2:]


def _is_same_for_all_heads(vector: Value) -> bool:
    return vector.ndim < 3 or vector.shape[-3] == 1


def _unexpanded(value: Value) -> Value:
    """What a value broadcasts, through expands and through reshapes that only add leading dims."""
    while step := made_by(value, "aten.expand", "aten.reshape"):
        source = step["self"]
        if step.family == "aten.reshape" and value.shape != (1,) * (value.ndim - source.ndim) + source.shape:
            break
        value = source
    return value
