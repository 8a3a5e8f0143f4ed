"""Reading one box of a converted weight without making the whole of it.

transformers converts some checkpoints as it loads them: it stacks the experts of a layer, or cuts a fused matrix in
three. `BoxTracer` watches such a conversion run on meta tensors, and works out which stored elements each box needs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Box: TypeAlias = tuple[range, ...]  # a rectangular block of a tensor, as the indices of each dim; never empty
ReadBox: TypeAlias = Callable[[Box], Tensor]
_Readers: TypeAlias = dict[Tensor, ReadBox]  # for each meta tensor, how to read a box of what it stands for


class BoxTracer(TorchFunctionMode):
    """Follows tensors through the functions that only move blocks of them about."""

    def __init__(self) -> None:
        super().__init__()
        self._readers: _Readers = {}
        self._lost = False  # whether the conversion has done something that cannot be followed

    def stored(self, meta: Tensor, read: ReadBox) -> Tensor:
        """Declares that `meta` stands for a tensor of the checkpoint, and returns it."""
        self._readers[meta] = read
        return meta

    def reader(self, result: Tensor) -> ReadBox | None:
        """How to read a box of `result`. None if the conversion did more than move blocks, and needs whole tensors."""
        if self._lost:
            return None
        return self._readers.get(result)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        follow = _FOLLOWERS.get(function)
        if follow is not None:
            try:
                follow(self._readers, result, *args, **kwargs)
            except (KeyError, TypeError):  # an operand that is not followed, or an unusual form of the call
                self._lost = True
        elif function is Tensor.__setitem__ or isinstance(result, Tensor):
            # It may have changed a followed tensor in place, or made a view through which to do so.
            touches_followed = bool(args) and isinstance(args[0], Tensor) and args[0] in self._readers
            self._lost |= touches_followed
        return result


# Each follower takes the arguments of the torch function that it is named after, and adds a reader for its result.


def _follow_stack(readers: _Readers, result: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> None:
    part_readers = [readers[tensor] for tensor in tensors]
    dim %= result.ndim

    def read(box: Box) -> Tensor:
        within_part = box[:dim] + box[dim + 1 :]
        return torch.stack([part_readers[index](within_part) for index in box[dim]], dim)

    readers[result] = read


def _follow_cat(readers: _Readers, result: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> None:
    parts = [(readers[tensor], tensor.shape[dim]) for tensor in tensors]
    dim %= result.ndim

    def read(box: Box) -> Tensor:
        pieces = []
        start = 0  # of each part in the result
        for read_part, size in parts:
            overlap = range(max(box[dim].start - start, 0), min(box[dim].stop - start, size))
            if overlap:
                pieces.append(read_part(_with_indices(box, dim, overlap)))
            start += size
        return torch.cat(pieces, dim)

    readers[result] = read


def _follow_split(readers: _Readers, results: Any, tensor: Tensor, sizes: Any, dim: int = 0) -> None:
    read_whole = readers[tensor]
    dim %= tensor.ndim

    def read(start: int, box: Box) -> Tensor:
        shifted = range(box[dim].start + start, box[dim].stop + start)
        return read_whole(_with_indices(box, dim, shifted))

    start = 0
    for result in results:
        readers[result] = partial(read, start)
        start += result.shape[dim]


def _follow_transpose(readers: _Readers, result: Tensor, tensor: Tensor, dim0: int, dim1: int) -> None:
    read_original = readers[tensor]

    def read(box: Box) -> Tensor:
        swapped = list(box)
        swapped[dim0], swapped[dim1] = box[dim1], box[dim0]
        return read_original(tuple(swapped)).transpose(dim0, dim1)

    readers[result] = read


def _follow_copy(readers: _Readers, result: Tensor, tensor: Tensor) -> None:
    readers[result] = readers[tensor]


def _with_indices(box: Box, dim: int, indices: range) -> Box:
    return (*box[:dim], indices, *box[dim + 1 :])


_FOLLOWERS: dict[Any, Callable[..., None]] = {
    torch.stack: _follow_stack,
    torch.cat: _follow_cat,
    torch.chunk: _follow_split,
    torch.split: _follow_split,
    torch.transpose: _follow_transpose,
    Tensor.chunk: _follow_split,
    Tensor.split: _follow_split,
    Tensor.transpose: _follow_transpose,
    Tensor.contiguous: _follow_copy,
}
