"""The records that `Pricing` returns. All seconds and bytes are those of the rank that has the most to do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from colo.planner.layouts import WeightLayout
from colo.tensor.moves import Move
from colo.tensor.spec import Layout


class Transfer(NamedTuple):
    """One collective along one mesh axis. Its size is that of the larger of its input and its output."""

    move: Move
    axis: int
    size_bytes: float
    seconds: float
    backward: bool


def total_seconds(transfers: Sequence[Transfer], backward: bool) -> float:
    """Of those in one of the two passes."""
    return math.fsum(transfer.seconds for transfer in transfers if transfer.backward == backward)


class Footprint(NamedTuple):
    """The bytes that one pass of an operator needs."""

    activation: float = 0.0
    weight: float = 0.0
    input_gradient: float = 0.0


@dataclass
class Cost:
    """The time that something takes, and its transfers.

    On a CPU all of it is in the first three. A GPU also has two things that go on beside its own work: the host queues
    that work, and weights and gradients travel in the background.
    """

    forward_s: float = 0.0  # for each micro-batch
    backward_s: float = 0.0  # for each micro-batch
    step_s: float = 0.0  # once a step
    deferrable_s: float = 0.0  # the part of backward that a zero-bubble schedule can put off
    host_s: float = 0.0  # for each pass over a micro-batch
    background_forward_s: float = 0.0
    background_backward_s: float = 0.0
    background_first_s: float = 0.0  # beside a step's first forward pass
    background_last_s: float = 0.0  # beside its last backward pass
    is_repeated: bool = True  # whether a block that is recomputed runs this forward again
    transfers: list[Transfer] = field(default_factory=list)  # for each micro-batch
    step_transfers: list[Transfer] = field(default_factory=list)  # once a step


@dataclass
class Resharding(Cost):
    """The conversion of a value to another layout, and of its gradient back."""

    copy_bytes: float = 0.0  # of the converted value, where it is not a view of the original


@dataclass(kw_only=True)
class PricedStrategy(Cost):
    """An operator under one strategy for each mesh axis."""

    name: str
    inputs: list[Layout]
    outputs: list[Layout]
    forward_memory: Footprint  # its activation is what stays for backward
    backward_memory: Footprint  # its activation is the outputs' gradients and any workspace
    output_bytes: float


@dataclass(kw_only=True)
class PricedWeight(Cost):
    """A weight in one layout: gathering it, reducing its gradient, updating it, and the memory that all this needs."""

    layout: WeightLayout
    # The stored shard's state.
    weight_bytes: float
    gradient_bytes: float
    optimizer_bytes: float  # with the average of the weight, if there is one
    owned_bytes: float  # optimizer state beyond that, on the rank that keeps all of this weight's
    # What exists for a part of a step.
    kept_bytes: float  # the gathered weight, from its first use in a step to its last
    unreduced_bytes: float  # its gradient, between micro-batches
    gathered_bytes: float  # the gathered weight and the prefetched bucket, only while it is in use
    recomputing_bytes: float  # the gathered weight, from its block's recomputation to its backward
    reducing_bytes: float  # the collective's buffers, only while its gradient is reduced
    updating_bytes: float  # whole copies on the rank that owns it, only while it is updated
