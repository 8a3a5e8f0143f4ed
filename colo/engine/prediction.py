"""A model's outputs for a global batch, whole on every rank.

Data ranks and micro-batches each run some of the rows, and their outputs are joined. An output does not say which of
its dims counts rows, so the parts are made to differ in size, and the dim that follows their sizes is the one. Where
some output has no such dim, as a matrix of rows against rows has not, every rank runs the whole batch instead.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from colo.comm.collectives import Group
from colo.comm.mesh import world_rank
from colo.comm.peers import Peers
from colo.comm.split import Split
from colo.engine.passes import Passes
from colo.engine.tracing import Wanted
from colo.errors import ColoError
from colo.pipeline import batches, nests
from colo.pipeline.micro_batches import BatchSplit, MicroBatch, WholeBatch, micro_batch_bounds
from colo.pipeline.objective import Objective
from colo.pipeline.outputs import outputs_of
from colo.planner.plan import Plan


class _PartOutline(NamedTuple):
    """What all ranks are told of one part's outputs."""

    rows: int
    paths: list[str]
    kinds: list[Any]  # of each leaf, what must be alike in all parts: a tensor's dtype and ndim, or any other value
    shapes: list[tuple[int, ...]]  # of each tensor
    are_floats: list[bool]  # of each tensor


class Prediction:
    """One call of `Engine.predict`. Every method is collective."""

    def __init__(
        self, objective: Objective, plan: Plan, passes: Passes, device: torch.device, seed: tuple[int, int]
    ) -> None:
        self._objective = objective
        self._plan = plan
        self._passes = passes
        self._device = device
        self._seed = seed
        mesh = plan.stage_mesh
        self._data_ranks = Group.over(mesh, mesh.active_axes if plan.data_ranks > 1 else ())

    def run(self, batch: Any, dims: Mapping[str, int | None]) -> Any:
        rows = batches.batch_size(batch, dims)
        if not rows:
            raise ColoError("The batch has no rows to predict for. Pass at least one.")
        whole = WholeBatch(batch, np.ones(rows), dims)
        parts = _unequal_parts(rows, self._plan.data_ranks, self._plan.micro_batches)
        real = [part for of_rank in parts for part in of_rank if part]
        if len(real) > 1:
            mine = parts[self._data_ranks.index]
            # A rank must join the others' collectives even where it has no rows, so it runs the first part's again.
            outputs = self._outputs(whole, [part or real[0] for part in mine], real)
            own = [(part, output) for part, output in zip(mine, outputs, strict=True) if part]
            outlines = self._outlines(own)
            if (row_dims := _row_dims(outlines)) is not None:
                return self._joined(whole, parts, own, outputs[0], row_dims)
        return self._outputs(whole, [range(rows)], [range(rows)])[0]

    def _outputs(self, batch: WholeBatch, mine: list[range], everyones: list[range]) -> list[Any]:
        """The model's result for each of this rank's parts, also on the earlier stages of a pipeline."""
        split = BatchSplit([MicroBatch(rows, 1.0) for rows in mine], sorted(set(map(len, everyones)), reverse=True))
        work = self._passes.lowered(batch, split, Wanted.OUTPUTS)
        if work is None:
            return self._passes.run_own_forward(self._own_forward, [batch.take(rows) for rows in mine], self._seed)

        plan = self._plan
        results = self._passes.run_lowered(work, self._seed) or [each.empty_outputs(self._device) for each in work]
        stages = Group.over(plan.mesh, (0,) if plan.pipeline else ())
        outputs = []
        for each, result in zip(work, results, strict=True):
            tensors = {name: stages.broadcast(_own_copy(tensor), stages.size - 1) for name, tensor in result.items()}
            outputs.append(each.as_model_gives(tensors))
        return outputs

    def _own_forward(self, batch: Any) -> Any:
        return nests.map_tensors(outputs_of(self._objective.model, batch), _own_copy)

    def _outlines(self, own: Sequence[tuple[range, Any]]) -> list[_PartOutline]:
        """Those of all ranks' parts."""
        outlines = [_outline_of(len(part), output) for part, output in own]
        if self._data_ranks.size == 1:
            return outlines
        # Every stage of a pipeline has the same, so the first one's ranks speak for all.
        is_first_stage = world_rank() < self._plan.stage_mesh.size
        return [outline for of_rank in Peers().gather(outlines if is_first_stage else []) for outline in of_rank]

    def _joined(
        self,
        batch: WholeBatch,
        parts: list[list[range]],
        own: Sequence[tuple[range, Any]],
        example: Any,
        row_dims: list[int | None],
    ) -> Any:
        """The outputs of all parts as one. ``example`` is any one part's, and ``row_dims`` is None for a scalar."""
        leaves, paths, rebuild = batches.flatten(example)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        own_leaves = [batches.flatten(output)[0] for _, output in own]
        ranges = tuple(((of_rank[0].start, of_rank[-1].stop - of_rank[0].start),) for of_rank in parts)
        weights = batch.counts
        if "loss" in paths or (isinstance(example, Tensor) and example.ndim == 0):
            weights = self._objective.counted(batch.batch, batches.SharedValues(batch.dims)).counts

        for place, dim in zip(places, row_dims, strict=True):
            pieces = [of_part[place] for of_part in own_leaves]
            if dim is None:
                leaves[place] = self._mean(leaves[place], pieces, [part for part, _ in own], weights)
                continue
            local = torch.cat([leaves[place].narrow(dim, 0, 0), *pieces], dim)
            if self._data_ranks.size > 1:
                local = self._data_ranks.all_gather([local], [Split(dim, ranges)]).wait()[0]
            leaves[place] = local
        return rebuild(leaves)

    def _mean(self, like: Tensor, scalars: list[Tensor], parts: list[range], weights: np.ndarray) -> Tensor:
        """Over all ranks' parts, each by its share of the rows' weights."""
        total = torch.zeros(1, dtype=torch.float64, device=self._device)
        if not weights.any():
            return torch.full_like(like, torch.nan)  # as a mean over no targets is
        for scalar, part in zip(scalars, parts, strict=True):
            if share := float(weights[part].sum() / weights.sum()):  # a part with no targets has a loss of NaN
                total += scalar.double() * share
        return self._data_ranks.all_reduce([total]).wait()[0][0].to(like.dtype)


def _own_copy(tensor: Tensor) -> Tensor:
    """A model may return a weight, a buffer or a view of one, which the next step would change under the caller."""
    is_narrow = tensor.dtype in (torch.bfloat16, torch.float16)
    dtype = torch.float32 if is_narrow else tensor.dtype
    return tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def _unequal_parts(rows: int, data_ranks: int, micro_batches: int) -> list[list[range]]:
    """For each data rank, its runs of rows. Some may be empty. If several are not, they have at least two sizes."""
    micro_batches = min(micro_batches, math.ceil(rows / data_ranks))
    sizes = np.diff(micro_batch_bounds(rows, data_ranks, micro_batches)).flatten()
    real = np.flatnonzero(sizes)
    if len(set(sizes[real])) == 1:
        sizes[real[0]] += 1
        sizes[real[-1]] -= 1
    runs = [range(start, stop) for start, stop in pairwise([0, *sizes.cumsum().tolist()])]
    return [runs[start : start + micro_batches] for start in range(0, len(runs), micro_batches)]


def _outline_of(rows: int, output: Any) -> _PartOutline:
    leaves, paths, _ = batches.flatten(output)
    kinds: list[Any] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            kinds.append((leaf.dtype, leaf.ndim))
        else:
            kinds.append(leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf)
    tensors = batches.tensors_in(output)
    shapes = [tuple(tensor.shape) for tensor in tensors]
    return _PartOutline(rows, paths, kinds, shapes, [tensor.is_floating_point() for tensor in tensors])


def _row_dims(parts: Sequence[_PartOutline]) -> list[int | None] | None:
    """The dim that counts rows in each tensor, or None for a scalar to average. None if the parts cannot be joined."""
    first = parts[0]
    if any((part.paths, part.kinds) != (first.paths, first.kinds) for part in parts):
        return None
    rows = tuple(part.rows for part in parts)
    dims: list[int | None] = []
    for place, is_float in enumerate(first.are_floats):
        shapes = [part.shapes[place] for part in parts]
        # For each dim that is not the same in all parts, its size in each.
        varying = {dim: sizes for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1}
        if list(varying.values()) == [rows]:
            dims.extend(varying)
        elif shapes[0] == () and is_float:
            dims.append(None)
        else:
            return None
    return dims
