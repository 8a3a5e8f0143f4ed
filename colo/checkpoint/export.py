"""export/: the trained model as plain fp32 safetensors, written one tensor at a time."""

from __future__ import annotations

import json
import os
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from colo.checkpoint.folder import partial_path, publish
from colo.errors import ColoError
from colo.peers import Peers
from colo.reparam import LoRA

if TYPE_CHECKING:
    from colo.engine import Engine

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_ENTRY_BYTES = 192  # a header entry apart from its name: the keys, two 20-digit offsets and a shape


def export_model(
    engine: Engine,
    folder: Path,
    peers: Peers,
    *,
    names: list[str],
    save_assets: Callable[[Path], None],
    repeat_ties: bool,
    base_model: str | None,
) -> None:
    """Collective. `names` are the keys of the plain model's `state_dict()`.

    `from_pretrained` wants a tied weight once. `load_state_dict` wants it under every name: that is `repeat_ties`.
    """
    partial = partial_path(folder)
    lora = engine.setup.reparam if isinstance(engine.setup.reparam, LoRA) else None
    factors = _lora_factors(engine) if lora else {}
    tensors = engine.full_tensors(fold=True)

    def write() -> None:
        try:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            save_assets(partial)
            aliases = engine.aliases if repeat_ties else {}
            write_safetensors(partial / "model.safetensors", _with_aliases(tensors, aliases), names)
            if lora:
                # Beside the weights, from_pretrained would load the base model and this adapter in their place.
                lora.save_adapter(partial / "adapter", engine.model, factors, base_model)
            publish(partial, folder)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise ColoError(
                f"{folder} could not be written: {error.strerror}. Free some space or fix the folder, then run again "
                "in the same folder to export the last checkpoint."
            ) from None
        finally:
            _drain(tensors)

    if peers.rank != 0:
        _drain(tensors)
    peers.on_first(write)


def write_safetensors(path: Path, tensors: Iterable[tuple[str, torch.Tensor]], names: Iterable[str]) -> None:
    """Like `safetensors.torch.save_file`, which needs all tensors at once. `names` has every name that may come.

    The format puts its header first and lets it end in spaces, so room is left for it and it is filled in last.
    """
    room = _ENTRY_BYTES + sum(len(json.dumps(name)) + _ENTRY_BYTES for name in names)
    room += -room % 8
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    with path.open("wb") as file:
        file.seek(8 + room)
        end = 0
        for name, tensor in tensors:
            start, end = end, end + tensor.nbytes
            header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
            if tensor.numel():
                file.write(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
            # Or it would live on while the next one is gathered.
            del tensor
        text = json.dumps(header, separators=(",", ":")).encode()
        if len(text) > room:
            raise RuntimeError(f"The header of {path} needs {len(text)} bytes, and {room} were left for it.")
        file.seek(0)
        file.write(struct.pack("<Q", room) + text.ljust(room))
        file.flush()
        os.fsync(file.fileno())


def _with_aliases(
    tensors: Iterator[tuple[str, torch.Tensor]], aliases: dict[str, str]
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors:
        yield name, tensor
        for alias, first in aliases.items():
            if first == name:
                yield alias, tensor
        del tensor


def _lora_factors(engine: Engine) -> dict[str, torch.Tensor]:
    wanted = LoRA.adapter_names(engine.model)
    return {name: tensor.clone() for name, tensor in engine.full_tensors() if name in wanted}


def _drain(tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
    """Gathering is collective, so a rank with no use for the tensors still has to ask for each."""
    while next(tensors, None) is not None:
        pass
