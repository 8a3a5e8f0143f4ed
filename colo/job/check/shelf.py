"""Tensors kept in a file, so that they take up neither a GPU's memory nor the host's."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor

from colo.errors import ColoError


class Shelf:
    """The file has no name, so it goes when the process ends, however it ends. The kernel caches what it can."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: dict[Hashable, tuple[int, torch.Size, torch.dtype]] = {}  # each key's offset, shape and dtype
        self._end = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise self._cannot_write(error) from None

    def __len__(self) -> int:
        return len(self._places)

    def put(self, key: Hashable, tensor: Tensor) -> None:
        """A tensor that is like the key's last one takes its place in the file."""
        tensor = tensor.detach().cpu().contiguous()
        if key not in self._places or self._places[key][1:] != (tensor.shape, tensor.dtype):
            self._places[key] = self._end, tensor.shape, tensor.dtype
            self._end += tensor.nbytes
        offset, unwritten = self._places[key][0], _bytes_of(tensor)
        try:
            while unwritten.nbytes:
                count = os.pwrite(self._file.fileno(), unwritten, offset)
                offset, unwritten = offset + count, unwritten[count:]
        except OSError as error:
            raise self._cannot_write(error) from None

    def get(self, key: Hashable) -> Tensor:
        """A copy, on the CPU."""
        offset, shape, dtype = self._places[key]
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        unread = _bytes_of(tensor)
        while unread.nbytes:
            if not (count := os.preadv(self._file.fileno(), [unread], offset)):
                raise ColoError(f"The check's temporary file in {self._folder} was cut short. Check that disk.")
            offset, unread = offset + count, unread[count:]
        return tensor

    def close(self) -> None:
        self._file.close()

    def _cannot_write(self, error: OSError) -> ColoError:
        return ColoError(
            f"The check keeps the plain model in a temporary file in {self._folder}, which cannot take "
            f"{self._end / 2**30:.1f} GiB: {error.strerror}. Make room there, or choose another hydra.run.dir."
        )


def _bytes_of(tensor: Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(b"")
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
