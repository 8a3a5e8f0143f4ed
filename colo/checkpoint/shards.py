"""Local shards to and from PyTorch's distributed checkpoint format (DCP), one shard at a time.

DCP stores a tensor as any number of rectangular boxes, each with its offsets in the whole. colo uses its writer and
reader but not its collective planning, since `division` already tells each rank what to write.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from colo.checkpoint.division import boxes_to_write
from colo.checkpoint.folder import describe_files
from colo.errors import ColoError
from colo.tensor import LocalShard

# DCP holds every tensor of a file in memory until it closes that file, so a rank writes many small ones.
_FILE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class PieceToWrite:
    """One box of one tensor, and how to get its values."""

    item: dcp.WriteItem
    fetch: Callable[[], torch.Tensor]

    def copied(self) -> PieceToWrite:
        """The same piece in host memory of its own, safe to write while training goes on."""
        copy = self.fetch().detach().to("cpu", copy=True)
        return PieceToWrite(self.item, lambda: copy)


@dataclass(frozen=True)
class WrittenPieces:
    """What one rank has written: its boxes, where each lies, and its files' sizes and checksums."""

    items: list[dcp.WriteItem]
    results: list[WriteResult]
    files: dict[str, dict[str, int]]


def pieces_of(shards: Mapping[str, LocalShard]) -> Iterator[PieceToWrite]:
    """The pieces that this rank has to write. Nothing is read yet."""
    for box in boxes_to_write(shards):
        shard = shards[box.key]
        chunk = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
        data = TensorWriteData(chunk, TensorProperties(dtype=shard.dtype), torch.Size(shard.shape))
        item = dcp.WriteItem(MetadataIndex(box.key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
        yield PieceToWrite(item, partial(_read_box, shard, box.slices))


def write_pieces(pieces: list[PieceToWrite], folder: Path, rank: int) -> WrittenPieces:
    """Writes this rank's files, and talks to no other rank.

    `dcp.save` would send the plans to rank 0 and back, and then the whole checkpoint's metadata to every rank.
    """
    # Copying ahead would touch CUDA from the background thread.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    planner = _SavePlanner(pieces)
    # An empty plan, made only for the object through which the writer is told how to name its files.
    (plan,) = writer.prepare_global_plan([writer.prepare_local_plan(dcp.SavePlan([]))])
    items = [piece.item for piece in pieces]
    results = []
    for number, in_file in enumerate(_per_file(items)):
        prefix = f"__{rank}_{number}_"
        naming = dataclasses.replace(plan.storage_data, prefix=prefix)
        try:
            results += writer.write_data(dcp.SavePlan(in_file, naming), planner).wait()
        except (OSError, RuntimeError) as error:
            cause = _system_error_behind(error)
            if cause is None:
                raise
            raise OSError(cause.errno, cause.strerror, str(folder / f"{prefix}0.distcp")) from None
    names = sorted({result.storage_data.relative_path for result in results})
    return WrittenPieces(items, results, describe_files(folder, names))


def write_metadata(folder: Path, written: list[WrittenPieces]) -> None:
    """On one rank, once all have written: the index through which DCP finds each box."""
    _, metadata = create_default_global_save_plan([dcp.SavePlan(each.items) for each in written], False)
    for key, saved in metadata.state_dict_metadata.items():
        assert isinstance(saved, dcp.TensorStorageMetadata)
        count = sum(chunk.sizes.numel() for chunk in saved.chunks)
        if count != saved.size.numel():
            raise ColoError(f"The ranks wrote {count} elements of {key}, of shape {list(saved.size)}. Report this.")
    dcp.FileSystemWriter(folder).finish(metadata, [each.results for each in written])


class ShardReader:
    """Reads any part of any tensor, whatever layout wrote it. Ranks read independently."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reader = dcp.FileSystemReader(folder)
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, is_coordinator=False)
        self.tensors: dict[str, Any] = metadata.state_dict_metadata  # each saved tensor's shape, dtype and boxes

    def read_into(self, key: str, shard: LocalShard) -> None:
        """Fills `shard` from the saved boxes of `key` that overlap it."""
        if not math.prod(shard.shape):
            return
        saved = self.tensors.get(key)
        if saved is None or tuple(saved.size) != tuple(shard.shape):
            found = "no such tensor" if saved is None else f"the shape {list(saved.size)}"
            raise ColoError(
                f"This model's {key} has the shape {list(shard.shape)}, but {self._folder} has {found}. "
                "Resume with the model that made the checkpoint."
            )
        local = torch.empty(tuple(shard.local_shape), dtype=shard.dtype)
        for chunk, slices in _boxes(shard):
            items = create_read_items_for_chunk_list(key, saved, [chunk])
            self._reader.read_data(dcp.LoadPlan(items), _LoadPlanner(local[slices])).wait()
        shard.write(local)


def _system_error_behind(error: BaseException | None) -> OSError | None:
    """torch.save reports a failed write as a RuntimeError that says nothing of the disk. This finds the cause."""
    while error is not None:
        if isinstance(error, OSError):
            return error
        error = error.__context__
    return None


def _boxes(shard: LocalShard) -> Iterator[tuple[ChunkStorageMetadata, tuple[slice, ...]]]:
    """Each box of the shard as DCP describes it in the whole tensor, with its place in the shard."""
    shape_only = torch.empty(tuple(shard.local_shape), device="meta")
    for offsets, slices in shard.boxes:
        yield ChunkStorageMetadata(torch.Size(offsets), shape_only[slices].shape), slices


def _read_box(shard: LocalShard, slices: tuple[slice, ...]) -> torch.Tensor:
    return shard.read()[slices]


def _per_file(items: list[dcp.WriteItem]) -> list[list[dcp.WriteItem]]:
    """The items in order, cut into files of at most `_FILE_BYTES`. A larger item has a file to itself."""
    files: list[list[dcp.WriteItem]] = []
    room = 0
    for item in items:
        assert item.tensor_data is not None
        size = item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        if size > room or not files:
            files.append([])
            room = _FILE_BYTES
        files[-1].append(item)
        room -= size
    return files


class _SavePlanner(dcp.DefaultSavePlanner):
    """Gives DCP's writer each piece's values only when it comes to write them."""

    def __init__(self, pieces: list[PieceToWrite]) -> None:
        super().__init__()
        self._pieces = {piece.item.index: piece for piece in pieces}

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self._pieces[write_item.index].fetch()


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Has DCP's reader put whatever it reads into one box."""

    def __init__(self, box: torch.Tensor) -> None:
        super().__init__()
        self._box = box

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._box
