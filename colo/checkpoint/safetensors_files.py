"""Writing safetensors files from a stream of tensors. `safetensors.torch.save_file` needs them all at once."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from colo.models.files import SAFETENSORS_DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_DTYPES.items()} | {torch.complex64: "C64"}
_ENTRY_BYTES = 192  # a header entry apart from its name: the keys, two 20-digit offsets and a shape


def write_weights(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], names: Sequence[str], shard_bytes: float
) -> None:
    """Writes model.safetensors, or numbered shards and their index, under the file names that transformers uses.

    A shard holds at most `shard_bytes` of tensors, unless one tensor alone is larger.
    """
    stream = _ShardStream(iter(tensors), shard_bytes)
    shards: list[tuple[Path, dict[str, int]]] = []  # each file, with the bytes of each tensor in it
    while stream.has_more():
        # The final name holds the number of shards, which is not known yet.
        path = folder / f"shard-{len(shards)}"
        shards.append((path, write_safetensors(path, stream.next_shard(), names)))
    if len(shards) == 1:
        shards[0][0].rename(folder / "model.safetensors")
        return

    weight_map: dict[str, str] = {}
    total_size = 0
    for number, (path, sizes) in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        path.rename(folder / file_name)
        weight_map |= dict.fromkeys(sizes, file_name)
        total_size += sum(sizes.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def write_safetensors(path: Path, tensors: Iterable[tuple[str, Tensor]], names: Iterable[str]) -> dict[str, int]:
    """Writes one file, and returns the size in bytes of each tensor in it. `names` has every name that may come.

    A file is 8 bytes for the header's length, the JSON header, and the tensors end to end. The header may end in
    spaces, so room is left for it and it is filled in last.
    """
    room = _ENTRY_BYTES + sum(len(json.dumps(name)) + _ENTRY_BYTES for name in names)
    room += -room % 8  # so that the tensors start on an 8-byte boundary
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    sizes = {}
    with path.open("wb") as file:
        file.seek(8 + room)
        end = 0
        for name, tensor in tensors:
            start, end = end, end + tensor.nbytes
            sizes[name] = tensor.nbytes
            header[name] = {
                "dtype": _DTYPE_NAMES[tensor.dtype],
                "shape": list(tensor.shape),
                "data_offsets": [start, end],
            }
            if tensor.numel():
                file.write(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
            del tensor  # or it would live on while the next one is gathered
        text = json.dumps(header, separators=(",", ":")).encode()
        if len(text) > room:
            raise RuntimeError(f"The header of {path} needs {len(text)} bytes, and {room} were left for it.")
        file.seek(0)
        file.write(struct.pack("<Q", room) + text.ljust(room))
        file.flush()
        os.fsync(file.fileno())
    return sizes


class _ShardStream:
    """Cuts a stream of named tensors into shards. The tensor that does not fit in one waits here for the next."""

    def __init__(self, tensors: Iterator[tuple[str, Tensor]], shard_bytes: float) -> None:
        self._tensors = tensors
        self._shard_bytes = shard_bytes
        self._waiting: list[tuple[str, Tensor]] = []  # at most one

    def has_more(self) -> bool:
        """Whether a tensor is left. Finding out takes the next one from the stream, which may gather it."""
        if not self._waiting and (following := next(self._tensors, None)):
            self._waiting.append(following)
        return bool(self._waiting)

    def next_shard(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors of one shard. It takes at least one, however large."""
        filled = 0
        while self.has_more():
            size = self._waiting[0][1].nbytes
            if filled and filled + size > self._shard_bytes:
                return
            filled += size
            yield self._waiting.pop()
