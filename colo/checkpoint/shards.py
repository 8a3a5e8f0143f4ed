"""Local shards to and from PyTorch's distributed checkpoint format (DCP), one shard at a time."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections import Counter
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

from colo.errors import ColoError
from colo.peers import Peers
from colo.tensor import LocalShard

_FILE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Piece:
    """One box of one tensor, and how to get its values."""

    item: dcp.WriteItem
    fetch: Callable[[], torch.Tensor]

    def copied(self) -> Piece:
        """The same piece in host memory of its own, safe to write while training goes on."""
        copy = self.fetch().detach().to("cpu", copy=True)
        return Piece(self.item, lambda: copy)


def pieces_of(shards: Mapping[str, LocalShard]) -> Iterator[Piece]:
    """The pieces that this rank has to write. Nothing is read yet."""
    for key, shard in shards.items():
        if not shard.primary:
            continue
        for chunk, slices in _boxes(shard):
            data = TensorWriteData(chunk, TensorProperties(dtype=shard.dtype), torch.Size(shard.shape))
            item = dcp.WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
            yield Piece(item, partial(_read_box, shard, slices))


def write_pieces(pieces: list[Piece], folder: Path, peers: Peers) -> list[str]:
    """Collective. Returns the names of the files that this rank wrote. A failure on one rank raises on all."""
    writer = _Writer(folder)
    try:
        dcp.save(
            {}, storage_writer=writer, planner=_SavePlanner(pieces), process_group=peers.group, no_dist=peers.size == 1
        )
    except dcp.CheckpointException as failure:
        error = next(iter(failure.failures.values()))[0]
        raise error from None
    return writer.files


class ShardReader:
    """Reads any part of any tensor, whatever layout wrote it. Ranks read independently."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reader = dcp.FileSystemReader(folder)
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, is_coordinator=False)
        self.tensors: dict[str, Any] = metadata.state_dict_metadata

    def read_into(self, key: str, shard: LocalShard) -> None:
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


def _boxes(shard: LocalShard) -> Iterator[tuple[ChunkStorageMetadata, tuple[slice, ...]]]:
    shape_only = torch.empty(tuple(shard.local_shape), device="meta")
    for offsets, slices in shard.boxes:
        yield ChunkStorageMetadata(torch.Size(offsets), shape_only[slices].shape), slices


def _read_box(shard: LocalShard, slices: tuple[slice, ...]) -> torch.Tensor:
    return shard.read()[slices]


def _elements(item: dcp.WriteItem) -> int:
    assert item.tensor_data is not None
    return item.tensor_data.chunk.sizes.numel()


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: list[Piece]) -> None:
        super().__init__()
        self._pieces = {piece.item.index: piece for piece in pieces}

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan([piece.item for piece in self._pieces.values()])

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        # Each pipeline stage that shares a tied weight offers all of it, perhaps split in another way. A stage's
        # ranks are adjacent, so taking pieces in rank order until the tensor is whole keeps the first stage's.
        covered: Counter[str] = Counter()
        plans = []
        for plan in all_plans:
            items = []
            for item in plan.items:
                assert item.tensor_data is not None
                if covered[item.index.fqn] < item.tensor_data.size.numel():
                    covered[item.index.fqn] += _elements(item)
                    items.append(item)
            plans.append(dataclasses.replace(plan, items=items))
        plans, metadata = create_default_global_save_plan(plans)
        for key, saved in metadata.state_dict_metadata.items():
            assert isinstance(saved, dcp.TensorStorageMetadata)
            if covered[key] != saved.size.numel():
                raise RuntimeError(f"The ranks hold {covered[key]} elements of {key}, of shape {list(saved.size)}.")
        return plans, metadata

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self._pieces[write_item.index].fetch()


class _Writer(dcp.FileSystemWriter):
    """Writes many small files, because DCP holds every tensor of a file in memory until it closes that file."""

    def __init__(self, folder: Path) -> None:
        # Copying ahead would touch CUDA from the background thread.
        super().__init__(folder, per_thread_copy_ahead=0)
        self.files: list[str] = []

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future:
        results = []
        for number, items in enumerate(_per_file(plan.items)):
            prefix = f"{plan.storage_data.prefix}{number}_"
            part = dataclasses.replace(
                plan, items=items, storage_data=dataclasses.replace(plan.storage_data, prefix=prefix)
            )
            try:
                results += super().write_data(part, planner).wait()
            except (OSError, RuntimeError) as error:
                # torch.save reports a failed write as a RuntimeError that says nothing of the disk.
                cause: BaseException | None = error
                while cause is not None and not isinstance(cause, OSError):
                    cause = cause.__context__
                if cause is None:
                    raise
                raise OSError(cause.errno, cause.strerror, str(Path(self.path, f"{prefix}0.distcp"))) from None
        self.files = sorted({result.storage_data.relative_path for result in results})
        done: torch.futures.Future = torch.futures.Future()
        done.set_result(results)
        return done


def _per_file(items: list[dcp.WriteItem]) -> list[list[dcp.WriteItem]]:
    files: list[list[dcp.WriteItem]] = []
    room = 0
    for item in items:
        assert item.tensor_data is not None
        size = _elements(item) * item.tensor_data.properties.dtype.itemsize
        if size > room or not files:
            files.append([])
            room = _FILE_BYTES
        files[-1].append(item)
        room -= size
    return files


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, box: torch.Tensor) -> None:
        super().__init__()
        self._box = box

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._box


# DCP warns of a single process even when told of it. The save may be on a thread, where catch_warnings is unsafe.
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized", UserWarning)
