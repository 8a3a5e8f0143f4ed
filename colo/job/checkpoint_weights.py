"""A checkpoint's weights as a model's starting values: those that its run would have exported at that step.

They differ from the stored tensors in three ways. The average is preferred where there is one. A frozen weight that
the checkpoint left out comes from the run's own starting point. A reparameterized weight is folded from its parts.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from colo.checkpoint.folder import MANIFEST, Checkpoint, Damaged
from colo.checkpoint.shards import ShardReader
from colo.data.cache import digest_of
from colo.errors import ColoError
from colo.models.boxes import Box, ReadBox
from colo.models.files import StoredTensor, WeightFiles
from colo.models.stored import add_low_rank, slices_of, whole_box
from colo.models.weights import StartingWeights
from colo.reparam import SpectralNorm, WeightNorm
from colo.reparam.weights import TRANSPOSED_CONVOLUTIONS, is_conv1d
from colo.tensor import LocalShard

EXPORT_IT = "Export it with `resume=<the checkpoint> train.steps=0`, and start from that run's folder."

_AVERAGE = "average/"
# The parts that each reparameterization stores as "<weight>.<part>". The first has the weight's shape.
_PARTS = {
    "LoRA": ("base", "a", "b"),
    "WeightNorm": ("direction", "magnitude"),
    "SpectralNorm": ("original", "u", "v"),
}


def open_checkpoint(path: Path) -> Checkpoint:
    try:
        return Checkpoint.open(path)
    except Damaged as error:
        raise ColoError(f"The checkpoint to start from is damaged: {error}. Name another.") from None


def require_intact_weights(checkpoint: Checkpoint) -> None:
    """Checks the checksums of the files that hold weights. Most of a checkpoint is the optimizer's, and is not read."""
    _require_intact(checkpoint, {".metadata"})
    places = dcp.FileSystemReader(checkpoint.path).read_metadata().storage_data
    _require_intact(checkpoint, {place.relative_path for index, place in places.items() if _is_weight(index.fqn)})


def _require_intact(checkpoint: Checkpoint, names: set[str]) -> None:
    files = {name: entry for name, entry in checkpoint.manifest["files"].items() if name in names}
    if damage := replace(checkpoint, manifest={"files": files}).damage():
        raise ColoError(f"The checkpoint to start from is damaged: {damage}. Name another.")


def _is_weight(key: str) -> bool:
    """Whatever else a checkpoint holds has a slash in its key, which no attribute's path has."""
    return "/" not in key.removeprefix(_AVERAGE)


class CheckpointWeights(WeightFiles):
    """The weights and buffers by the model's own names. Making it reads only the checkpoint's index.

    `earlier()` gives the run's module before any reparameterization, and its starting weights if they can be had. It
    is called only if something was left out or has to be folded.
    """

    has_names_in_memory = True

    def __init__(self, checkpoint: Checkpoint, earlier: Callable[[], tuple[nn.Module, StartingWeights | None]]) -> None:
        super().__init__([])
        self.paths = [checkpoint.path / MANIFEST]
        self._checkpoint = checkpoint
        self._find_earlier = earlier
        self._shards = ShardReader(checkpoint.path)
        self._readers: dict[str, ReadBox] = {}
        self._reparam: dict[str, Any] = checkpoint.manifest["identity"]["config"].get("reparam") or {}

        for key in sorted(self._shards.tensors, key=lambda key: key.startswith(_AVERAGE)):  # so that an average wins
            if _is_weight(key):
                saved = self._shards.tensors[key]
                self._add(
                    key.removeprefix(_AVERAGE), saved.size, partial(self._read_saved, key), saved.properties.dtype
                )
        for key in checkpoint.manifest.get("left_out") or ():
            if key not in self.entries:
                self._add_left_out(key)
        if self._reparam:
            self._fold_all()

    def read(self, key: str, box: Box | None = None) -> Tensor:
        tensor = self._readers[key](whole_box(self.entries[key].shape) if box is None else box)
        return tensor.float() if tensor.is_floating_point() else tensor

    def digest(self) -> str:
        return digest_of(self._checkpoint.manifest["files"])

    @cached_property
    def _earlier(self) -> tuple[nn.Module, StartingWeights | None]:
        return self._find_earlier()

    def _add(self, name: str, shape: Any, read: ReadBox, dtype: torch.dtype = torch.float32) -> None:
        self.entries[name] = StoredTensor(self.paths[0], tuple(shape), dtype)
        self._readers[name] = read

    def _read_saved(self, key: str, box: Box) -> Tensor:
        saved = self._shards.tensors[key]
        window = _BoxToRead(tuple(saved.size), saved.properties.dtype, box)
        self._shards.read_into(key, cast(LocalShard, window))
        return window.values

    def _add_left_out(self, key: str) -> None:
        """A frozen weight is as the run began with it. So is the `base` under a LoRA, and a frozen `original`."""
        module, weights = self._earlier
        parameters = dict(module.named_parameters(remove_duplicate=False))
        name = key if key in parameters else key.removesuffix(".base").removesuffix(".original")
        if weights is None or name not in parameters:
            raise ColoError(f"{self._checkpoint.path} leaves out {key}, which only its own run can find. {EXPORT_IT}")
        self._add(key, parameters[name].shape, partial(weights.read_box, name))

    def _fold_all(self) -> None:
        """Replaces the parts of each reparameterized weight by the weight."""
        target = str(self._reparam.get("_target_"))
        kind = target.rpartition(".")[2]
        if not target.startswith("colo.") or kind not in _PARTS:
            raise ColoError(f"{self._checkpoint.path} was trained under {target}, which only a run folds. {EXPORT_IT}")
        main = _PARTS[kind][0]
        for key in list(self.entries):
            name = key.removesuffix(f".{main}")
            keys = {part: f"{name}.{part}" for part in _PARTS[kind]}
            if not all(each in self.entries for each in keys.values()):
                continue
            shape = self.entries[key].shape
            parts = {part: (self._readers.pop(each), self.entries.pop(each).shape) for part, each in keys.items()}
            fold = self._fold_lora if kind == "LoRA" else partial(self._fold_norm, kind)
            self._add(name, shape, partial(fold, parts, self._layer_of(name)))

    def _layer_of(self, name: str) -> nn.Module | None:
        """The module that holds a weight. Its class tells which way round the weight is stored."""
        module, _ = self._earlier
        with suppress(AttributeError):  # a custom model may have lost the layer since, and then does not read it
            return module.get_submodule(name.rpartition(".")[0])
        return None

    def _fold_lora(self, parts: dict[str, tuple[ReadBox, tuple[int, ...]]], layer: Any, box: Box) -> Tensor:
        """Reads only this box of the base weight."""
        read_base, shape = parts["base"]
        a = _whole(*parts["a"])  # [rank, inputs]
        b = _whole(*parts["b"])  # [outputs, rank]
        if a.ndim == 3:  # a stack of experts, with factors for each
            left, right = (a.mT, b.mT) if getattr(layer, "is_transposed", False) else (b, a)
            experts, rows, columns = slices_of(box)
            update = left[experts, rows] @ right[experts, :, columns]
            return read_base(box).float() + update * (self._reparam.get("alpha", 16) / a.shape[1])
        left, right = (a.t(), b.t()) if is_conv1d(layer) else (b, a.view(-1, *shape[1:]))
        return add_low_rank(read_base(box).float(), box, left, right, self._reparam.get("alpha", 16) / len(a))

    def _fold_norm(self, kind: str, parts: dict[str, tuple[ReadBox, tuple[int, ...]]], layer: Any, box: Box) -> Tensor:
        """A norm spans ranks, so the whole weight is made."""
        tensors = {part: _whole(read, shape) for part, (read, shape) in parts.items()}
        if kind == "WeightNorm":
            return WeightNorm(dim=self._reparam.get("dim", 0)).compute(tensors)[slices_of(box)]
        dim = self._reparam.get("dim")
        if dim is None:
            dim = int(isinstance(layer, TRANSPOSED_CONVOLUTIONS) and tensors["original"].ndim > 1)
        return SpectralNorm(dim=dim).compute(tensors)[slices_of(box)]


def _whole(read: ReadBox, shape: tuple[int, ...]) -> Tensor:
    return read(whole_box(shape)).float()


class _BoxToRead:
    """One box of a tensor, with as much of `LocalShard` as `ShardReader` asks for."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, box: Box) -> None:
        self.shape = shape
        self.dtype = dtype
        self.local_shape = tuple(len(indices) for indices in box)
        self.boxes = [(tuple(indices.start for indices in box), (slice(None),) * len(box))]
        self.values = torch.empty(self.local_shape, dtype=dtype)

    def write(self, values: Tensor) -> None:
        self.values = values
