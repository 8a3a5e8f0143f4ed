"""What a graph assumes of its attention masks, and of the vectors that they are made of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from colo.planner.graph.operators import Operator, Value, substitute
from colo.planner.graph.sizes import Sizes
from colo.planner.graph.targets import as_call

_MOST_ELEMENTS = 2**25  # of any value that is computed in order to find out


class MaskFact:
    """The `kind` of a value that ``operators`` compute from sizes and constants alone, as found by running them.

    A vector is "all 1" or of another one number, or "positions from 0" or another start. A whole mask is "causal" or
    "open", which hides nothing. Anything else is "other", and so is what is too large to look at.
    """

    def __init__(
        self, operators: Sequence[Operator], value: Value, is_vector: bool, constants: Mapping[str, Tensor], at: Sizes
    ) -> None:
        self.operators = operators
        self.value = value
        self.is_vector = is_vector
        self._constants = constants
        self.kind = self._kind_at(at)

    def holds_for(self, sizes: Sizes) -> bool:
        """Nothing was built on a value of no known kind, so such a fact holds for any sizes."""
        return self.kind == "other" or self._kind_at(sizes) == self.kind

    def _kind_at(self, sizes: Sizes) -> str:
        sizes = sizes.with_rows(2)
        for operator in self.operators:
            if torch.Size(sizes.shape(operator.output)).numel() > _MOST_ELEMENTS:
                return "other"
        tensor = self._run(sizes)
        return _vector_kind(tensor) if self.is_vector else _mask_kind(tensor)

    def _run(self, sizes: Sizes) -> Tensor:
        computed: dict[Value, Tensor] = {}

        def concrete(argument: Any) -> Any:
            if not isinstance(argument, Value):
                return sizes(argument)
            if argument.producer:
                return computed[argument]
            return self._constants[argument.name]

        for operator in self.operators:
            args, kwargs = as_call(operator.function, substitute(operator.arguments, concrete))
            results = operator.function(*args, **kwargs)
            if isinstance(results, Tensor):
                results = [results]
            computed.update(zip(operator.outputs, results, strict=True))
        return computed[self.value]


def _vector_kind(vector: Tensor) -> str:
    """``vector`` is [..., length, 1] or [..., 1, length], or has fewer dims."""
    if vector.is_floating_point():
        return "other"
    rows = vector.long().reshape(-1, max((1, *vector.shape[-2:])))
    first = int(rows[0, 0])
    if (rows == first).all():
        return f"all {first}"
    return f"positions from {first}" if (rows == first + torch.arange(rows.shape[1])).all() else "other"


def _mask_kind(mask: Tensor) -> str:
    """``mask`` is [..., queries, keys]."""
    allowed = mask
    if mask.dtype is not torch.bool:
        allowed = mask == 0
        hidden = mask <= torch.finfo(mask.dtype).min / 2
        if not (allowed | hidden).all():  # it is a bias too
            return "other"
    if allowed.all():
        return "open"
    is_square = mask.ndim >= 2 and mask.shape[-1] == mask.shape[-2]
    if is_square and (allowed == torch.ones(mask.shape[-2:], dtype=torch.bool).tril()).all():
        return "causal"
    return "other"
