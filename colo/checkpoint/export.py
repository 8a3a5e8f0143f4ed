"""export/: the trained model as plain safetensors for other programs, gathered and written one tensor at a time.

Gathering a tensor is collective, but only rank 0 writes. So the weights are a lazy stream that every rank walks through
in step. On rank 0 it is rounded to `export.dtype`, converted to the stored names and cut into files, and no stage holds
a tensor longer than it must: a model that fits on no single rank can still be exported.
"""

from __future__ import annotations

import logging
import math
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from colo.checkpoint.folder import partial_path, publish
from colo.checkpoint.safetensors_files import write_weights
from colo.comm.peers import Peers
from colo.errors import ColoError
from colo.models import BuiltModel
from colo.models.huggingface import BuiltOnOwnWeights
from colo.models.saving import NamedTensors, WeightFormat
from colo.reparam import LoRA, lora

if TYPE_CHECKING:
    from colo.engine import Engine

logger = logging.getLogger(__name__)

# By the names that `precision` has for them, and by those of config.json.
_DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
_UNITS = {"": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


@dataclass(frozen=True)
class ExportSettings:
    """The `export.*` keys. `max_shard_size` is a number of bytes, or a size such as 500MB."""

    dtype: str = "fp32"
    max_shard_size: int | str = "5GB"

    def __post_init__(self) -> None:
        if self.dtype not in _DTYPES:
            raise ColoError(f"export.dtype={self.dtype} is not known. Use one of: fp32, bf16, fp16.")
        _bytes_in(self.max_shard_size)


def export_model(engine: Engine, built: BuiltModel, folder: Path, settings: ExportSettings, peers: Peers) -> None:
    """Collective. Rank 0 writes the folder, which replaces an earlier export only once it is whole."""
    adapter_tensors = None
    if isinstance(engine.setup.reparam, LoRA) and isinstance(built, BuiltOnOwnWeights):
        logger.warning(
            "The export has the merged weights and no adapter, because PEFT could not load the model that this run "
            "started from. To get one, export that model with train.steps=0, and start from that run."
        )
    elif isinstance(engine.setup.reparam, LoRA):
        adapter_tensors = _adapter_tensors(engine, built)
    tensors = engine.full_tensors(fold=True)  # lazy: each is gathered when it is asked for
    partial = partial_path(folder)

    def write() -> None:
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            _write_model(partial, built, tensors, engine.aliases, settings)
            if adapter_tensors is not None:
                # In a folder of its own. Beside the weights, from_pretrained would load the adapter in their place.
                _write_adapter(partial / "adapter", engine, built, adapter_tensors)
            publish(partial, folder)
        except Exception as error:
            shutil.rmtree(partial, ignore_errors=True)
            reason = _disk_trouble(error)
            if reason is None:
                raise
            raise ColoError(
                f"{folder} could not be written: {reason}. Free some space or fix the folder, then run again "
                "in the same folder to export the last checkpoint."
            ) from None
        finally:
            _drain(tensors)  # after a failure, the other ranks are still waiting in the next gather

    if peers.rank != 0:
        _drain(tensors)
    peers.on_first(write)


def _write_model(
    folder: Path, built: BuiltModel, tensors: NamedTensors, aliases: dict[str, str], settings: ExportSettings
) -> None:
    """Writes the config, the tokenizer and the weights. `aliases` maps a tied weight's other names to its first."""
    dtype = _DTYPES[settings.dtype]
    built.save_assets(folder)
    weight_format = built._weight_format()
    if dtype != torch.float32:
        weight_format.record_dtype(folder, dtype)
        tensors = _narrowed(tensors, dtype, weight_format)
    shard_bytes = _bytes_in(settings.max_shard_size) if weight_format.has_shards else math.inf
    write_weights(folder, weight_format.convert(tensors, aliases), weight_format.names, shard_bytes)


def _narrowed(tensors: NamedTensors, dtype: torch.dtype, weight_format: WeightFormat) -> NamedTensors:
    """Rounds the floating-point tensors to a 16-bit `dtype`."""
    for name, tensor in tensors:
        if tensor.is_floating_point() and not weight_format.stays_fp32(name, dtype):
            rounded = tensor.to(dtype)
            overflows = rounded.isinf() & tensor.isfinite()
            # The lowest fp32 number is how masks spell minus infinity.
            if (overflows & (tensor != torch.finfo(tensor.dtype).min)).any():
                raise ColoError(
                    f"{name} holds {tensor[overflows].abs().max():.3g}, which is too large for export.dtype. "
                    "Run again in the same folder with export.dtype=bf16 or fp32 to export the last checkpoint."
                )
            tensor = rounded
            del rounded, overflows
        yield name, tensor
        del tensor  # or it would live on while the next one is gathered


def _adapter_tensors(engine: Engine, built: BuiltModel) -> dict[str, Tensor]:
    """Collective. The whole tensors that go into a LoRA adapter, which are few enough to hold at once."""
    wanted = lora.tensor_names(engine.model, built._adapter_base())
    return {name: tensor for name, tensor in engine.full_tensors() if name in wanted}


def _write_adapter(folder: Path, engine: Engine, built: BuiltModel, tensors: dict[str, Tensor]) -> None:
    """Writes the adapter and its tokenizer. If PEFT cannot express it, there is a warning and no folder."""
    if lora.write_adapter(folder, engine.model, tensors, built._adapter_base()):
        built._save_adapter_assets(folder)


def _drain(tensors: Iterator[tuple[str, Tensor]]) -> None:
    """Gathering is collective, so a rank with no use for the tensors still has to ask for each."""
    while next(tensors, None) is not None:
        pass


def _disk_trouble(error: Exception) -> str | None:
    """What the system said, if that is what the error is about. The tokenizers library raises a bare Exception."""
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if found := re.search(r"(.*) \(os error \d+\)", str(error)):
        return found[1]
    return None


def _bytes_in(size: int | str) -> int:
    """The number of bytes in a size such as 500MB, 1.5GiB or 4096."""
    parsed = re.fullmatch(r"(\d+(?:\.\d+)?) *([A-Z]*)", str(size).upper())
    if parsed is None or parsed[2] not in _UNITS or float(parsed[1]) == 0:
        raise ColoError(f"export.max_shard_size={size} is not a size. Use a number of bytes, or one like 500MB or 5GB.")
    return math.ceil(float(parsed[1]) * _UNITS[parsed[2]])
