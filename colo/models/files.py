"""A checkpoint's tensors, read one at a time from safetensors or PyTorch files, sharded or not."""

import io
import itertools
import json
import logging
import math
import pickle
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from colo.errors import ColoError
from colo.models.boxes import Box
from colo.models.stored import slices_of, whole_box

logger = logging.getLogger(__name__)

SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".gguf", ".h5", ".msgpack", ".onnx", ".pt", ".pth", ".ckpt"}
_MAX_HEADER_BYTES = 10**8


@dataclass(frozen=True)
class StoredTensor:
    """Where one tensor lies, and what it is."""

    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int | None = None  # of its first byte in a safetensors file; None in a PyTorch file


def find_weight_files(folder: Path) -> list[Path]:
    """The files that `from_pretrained` would read; none for a folder with no weights."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            try:
                shards = set(json.loads(index.read_text())["weight_map"].values())
            except (ValueError, KeyError) as error:
                raise _damaged(index, error) from None
            return [folder / shard for shard in sorted(shards)]
    # Weights in another format must not pass for no weights, or the run would start at random.
    for path in sorted(folder.iterdir()):
        if path.suffix in _WEIGHT_SUFFIXES and path.name != "training_args.bin":
            raise ColoError(
                f"{folder} holds {path.name}, but no model.safetensors or pytorch_model.bin, and no index of shards. "
                "Save the model with save_pretrained, or set model.pretrained=false to start from random weights."
            )
    return []


def _damaged(path: Path, reason: object) -> ColoError:
    """The error for an unreadable file. A clone without Git LFS has small text files in place of the weights."""
    return ColoError(
        f"{path} is missing or damaged ({str(reason)[:200]}). Fetch it again; in a git clone, run `git lfs pull`."
    )


class WeightFiles:
    """The tensors of a checkpoint, by key. Making it reads only the files' headers."""

    has_names_in_memory = False
    """Whether the keys are a model's own names, and not the stored form that transformers converts."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.entries: dict[str, StoredTensor] = {}
        for path in paths:
            try:
                if path.suffix == ".safetensors":
                    self.entries |= _index_safetensors(path)
                else:
                    self.entries |= _index_pickle(path)
            except (OSError, ValueError, KeyError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise _damaged(path, error) from None

    def describe(self, key: str) -> Tensor:
        """A meta tensor of the stored shape."""
        return torch.empty(self.entries[key].shape, device="meta")

    def read(self, key: str, box: Box | None = None) -> Tensor:
        """A tensor, or one box of it, in memory of its own, and in fp32 if it is floating point."""
        entry = self.entries[key]
        dtype = torch.float32 if entry.dtype.is_floating_point else entry.dtype
        if box is None:
            box = whole_box(entry.shape)
        if entry.offset is None:
            return _load_pickle(entry.path)[key][slices_of(box)].to(dtype, copy=True)
        return _read_from_safetensors(key, entry, box).to(dtype)

    def digest(self) -> str:
        """Tells checkpoints apart by samples from all over their files, without reading them through."""
        digest = xxhash.xxh3_64()
        for path in self.paths:
            size = path.stat().st_size
            with path.open("rb") as stream:
                for offset in range(0, size, max(4096, size // 256)):
                    stream.seek(offset)
                    digest.update(stream.read(4096))
        return digest.hexdigest()


def _read_from_safetensors(key: str, entry: StoredTensor, box: Box) -> Tensor:
    """Reads the box's bytes and no others, straight into a new tensor.

    safetensors' own reader maps the whole file, which counts against a rank's RSS and its memory limit.
    """
    assert entry.offset is not None
    tensor = torch.empty([len(indices) for indices in box], dtype=entry.dtype)
    if not tensor.numel():
        return tensor
    target = tensor.view(-1).view(torch.uint8).numpy().data
    filled = 0
    with io.FileIO(entry.path) as stream:  # unbuffered: a buffer would take in other ranks' columns
        for start, length in _runs(entry.shape, box):
            stream.seek(entry.offset + start * entry.dtype.itemsize)
            end = filled + length * entry.dtype.itemsize
            while filled < end:  # one call reads 2 GiB at most
                count = stream.readinto(target[filled:end])
                if not count:
                    raise _damaged(entry.path, f"it ends inside {key}")
                filled += count
    return tensor


def _runs(shape: tuple[int, ...], box: Box) -> Iterator[tuple[int, int]]:
    """The start and length, in elements, of each unbroken stretch that a box takes up in a row-major tensor."""
    cut_dims = [dim for dim, size in enumerate(shape) if len(box[dim]) < size]
    if not cut_dims:
        yield 0, math.prod(shape)
        return
    # The dims after the last cut one are whole, so a stretch spans them. Each index of the earlier dims starts one.
    last = cut_dims[-1]
    strides = [math.prod(shape[dim + 1 :]) for dim in range(last + 1)]
    for corner in itertools.product(*box[:last], [box[last].start]):
        start = sum(index * stride for index, stride in zip(corner, strides, strict=True))
        yield start, len(box[last]) * strides[last]


def _index_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The file is 8 bytes for the header's length, the JSON header, and then the tensors' bytes."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > min(size, _MAX_HEADER_BYTES):
            raise ValueError("it has no safetensors header")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    entries = {}
    for key, info in header.items():
        if info["dtype"] not in SAFETENSORS_DTYPES:
            raise ColoError(f"{path} holds {key} as {info['dtype']}, which is quantized. Use an unquantized model.")
        dtype = SAFETENSORS_DTYPES[info["dtype"]]
        start, stop = info["data_offsets"]
        if 8 + length + stop > size or stop - start != math.prod(info["shape"]) * dtype.itemsize:
            raise ValueError(f"{key} does not fit in its {size:,} bytes")
        entries[key] = StoredTensor(path, tuple(info["shape"]), dtype, 8 + length + start)
    return entries


def _load_pickle(path: Path) -> dict[str, Tensor]:
    """Maps the file where its format allows, so that only the tensors that are touched are read."""
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _index_pickle(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a `torch.save` file. It has no header, so it is loaded to see what it holds."""
    tensors = _load_pickle(path)
    if not zipfile.is_zipfile(path):
        logger.warning(
            "%s is in the format of PyTorch 1.5 and earlier, which has to be read whole for each tensor. "
            "Load it and call save_pretrained once to make that quick.",
            path,
        )
    entries = {}
    for key, tensor in tensors.items():
        if isinstance(tensor, Tensor):
            entries[key] = StoredTensor(path, tuple(tensor.shape), tensor.dtype)
    return entries
