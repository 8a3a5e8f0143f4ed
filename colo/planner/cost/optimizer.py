"""What an optimizer asks of the update, beyond elementwise work on shards. It is both priced and followed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

# How many elements one rank takes in at a time, as the owner of whole matrices. A larger matrix goes alone.
ROUND_ELEMENTS = 1 << 26
# For each of those under Muon, in bf16: what is sent and received, the batch, two iterates and two Gram matrices.
_ORTHOGONALIZING_BYTES = 7 * 2


@dataclass(frozen=True)
class OptimizerNeeds:
    """The defaults are those of AdamW."""

    takes_a_few_weights: bool = True  # whether a step may be several calls, each on a few weights
    needs_whole_weights: bool = False  # whether a sharded weight is gathered on an owner, which keeps its state
    averages: bool = False  # whether there is an average of the weights
    # Under Muon: the work to orthogonalise each of its weights, their elements in all, and those of the largest matrix.
    matrix_flops: Mapping[str, int] = field(default_factory=dict)
    matrix_elements: int = 0
    largest_matrix: int = 0

    def state_tensors(self, name: str, usual: int) -> int:
        """How many fp32 tensors like a weight's shard are kept for it. Muon keeps only a momentum."""
        of_optimizer = 1 if name in self.matrix_flops else usual
        return of_optimizer + self.averages

    def orthogonalizing_bytes(self, ranks: int) -> int:
        """The temporary memory of the fullest of Muon's owners."""
        share = min(self.matrix_elements // ranks + self.largest_matrix, self.matrix_elements, ROUND_ELEMENTS)
        return _ORTHOGONALIZING_BYTES * max(share, self.largest_matrix)
