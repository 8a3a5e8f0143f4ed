"""Tensors kept in a file, so that they take up neither a GPU's memory nor the host's."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from colo.errors import ColoError


@dataclass(frozen=True)
class _ShelfEntry:
    offset: int  # in bytes
    shape: torch.Size
    dtype: torch.dtype


class Shelf:
    """Tensors by key, in one temporary file in `folder`.

    The file has no name, so it goes when the process ends, however it ends. The kernel caches what it can.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[Hashable, _ShelfEntry] = {}
        self._end = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise self._cannot_write(error) from None

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, key: Hashable, tensor: Tensor) -> None:
        """Store a tensor. If the key already has one of that shape and dtype, it is overwritten in place."""
        tensor = tensor.detach().cpu().contiguous()
        entry = self._entries.get(key)
        if entry is None or entry.shape != tensor.shape or entry.dtype != tensor.dtype:
            entry = _ShelfEntry(self._end, tensor.shape, tensor.dtype)
            self._entries[key] = entry
            self._end += tensor.nbytes
        offset = entry.offset
        unwritten = _bytes_of(tensor)
        try:
            # One call moves at most 2 GiB.
            while unwritten.nbytes:
                count = os.pwrite(self._file.fileno(), unwritten, offset)
                offset += count
                unwritten = unwritten[count:]
        except OSError as error:
            raise self._cannot_write(error) from None

    def get(self, key: Hashable) -> Tensor:
        """A copy of the key's tensor, on the CPU."""
        entry = self._entries[key]
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        offset = entry.offset
        unread = _bytes_of(tensor)
        while unread.nbytes:
            count = os.preadv(self._file.fileno(), [unread], offset)
            if count == 0:
                raise ColoError(f"The check's temporary file in {self._folder} was cut short. Check that disk.")
            offset += count
            unread = unread[count:]
        return tensor

    def close(self) -> None:
        self._file.close()

    def _cannot_write(self, error: OSError) -> ColoError:
        return ColoError(
            f"The check keeps the plain model in a temporary file in {self._folder}, which cannot take "
            f"{self._end / 2**30:.1f} GiB: {error.strerror}. Make room there, or choose another hydra.run.dir."
        )


def _bytes_of(tensor: Tensor) -> memoryview:
    """A contiguous CPU tensor's own memory, which can be written to."""
    if not tensor.numel():
        return memoryview(b"")
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
